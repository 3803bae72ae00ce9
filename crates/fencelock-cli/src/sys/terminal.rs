//! The controlling terminal. Changing it from the background needs SIGTTOU to be blocked.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileTypeExt;

use nix::sys::termios::{SetArg, Termios, tcgetattr, tcsetattr};
use nix::unistd::{Pid, getpgrp, tcgetpgrp, tcsetpgrp};

pub struct Terminal {
    device: File,
    /// The process group that `fencelock` was started in.
    home: Pid,
}

impl Terminal {
    /// `None` where there is no terminal, as under cron.
    pub fn open() -> Option<Self> {
        Some(Self { device: File::open("/dev/tty").ok()?, home: getpgrp() })
    }

    pub fn foreground(&self) -> Option<Pid> {
        tcgetpgrp(&self.device).ok()
    }

    pub fn is_home(&self) -> bool {
        self.foreground() == Some(self.home)
    }

    pub fn lend(&self, group: Pid) {
        let _ = tcsetpgrp(&self.device, group);
    }

    pub fn take_home(&self) {
        self.lend(self.home);
    }

    pub fn modes(&self) -> Option<Termios> {
        tcgetattr(&self.device).ok()
    }

    pub fn set_modes(&self, modes: &Termios) {
        let _ = tcsetattr(&self.device, SetArg::TCSANOW, modes);
    }
}

/// Whether a stream leads to another process. Some shells make pipelines of sockets.
pub fn is_pipe(stream: impl AsFd) -> bool {
    let metadata = stream.as_fd().try_clone_to_owned().and_then(|fd| File::from(fd).metadata());
    metadata.is_ok_and(|it| it.file_type().is_fifo() || it.file_type().is_socket())
}
