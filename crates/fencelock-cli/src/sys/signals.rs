//! Signals as data. They are blocked and read, never handled, so the command inherits the
//! dispositions that we were given, and PID 1 gets them too.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::task::Poll;
use std::{io, ptr};

use nix::libc;
use nix::sys::signal::{SigHandler, SigSet, SigmaskHow, Signal, kill, signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use super::Readable;

pub struct Signals {
    queue: SignalFd,
    original_mask: SigSet,
}

#[derive(Clone, Copy)]
pub struct Received {
    pub signal: Signal,
    /// The terminal sent it, so the rest of our process group has it too.
    pub from_terminal: bool,
}

fn is_ignored(signal: Signal) -> bool {
    let mut action = MaybeUninit::<libc::sigaction>::zeroed();
    // SAFETY: without a new action the call only writes `action`, for which zeroes are valid.
    unsafe {
        libc::sigaction(signal as i32, ptr::null(), action.as_mut_ptr());
        action.assume_init().sa_sigaction == libc::SIG_IGN
    }
}

impl Signals {
    /// Queues `wanted`, but for those that the caller ignores, as `nohup` does. Call it before
    /// starting threads, which inherit the mask.
    pub fn queue(wanted: &[Signal]) -> io::Result<Self> {
        // SAFETY: no handler is installed. If SIGCHLD were ignored, exit statuses would be lost.
        unsafe { signal(Signal::SIGCHLD, SigHandler::SigDfl) }?;
        let set: SigSet = wanted.iter().copied().filter(|signal| !is_ignored(*signal)).collect();
        Ok(Self {
            original_mask: set.thread_swap_mask(SigmaskHow::SIG_BLOCK)?,
            queue: SignalFd::with_flags(&set, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?,
        })
    }

    /// Leaves SIGKILL as the only signal that ends this process.
    pub fn block_all(&self) {
        let _ = SigSet::all().thread_block();
    }

    /// Restores the mask that we were started with, ahead of an `exec`.
    pub fn unblock(&self) {
        let _ = self.original_mask.thread_set_mask();
    }

    /// The next signal for this process, if there is one. It serves a forked child too.
    pub fn take(&self) -> Option<Received> {
        let info = self.queue.read_signal().ok()??;
        let signal = Signal::try_from(info.ssi_signo as i32).ok()?;
        Some(Received { signal, from_terminal: info.ssi_code == libc::SI_KERNEL })
    }

    pub fn inbox(&self) -> io::Result<Inbox<'_>> {
        Ok(Inbox(self, Readable::new(self)?))
    }

    /// Whether SIGCONT is queued.
    pub fn was_continued(&self) -> bool {
        let mut pending = *SigSet::empty().as_ref();
        // SAFETY: both calls are given an initialised set.
        unsafe {
            libc::sigpending(&mut pending) == 0 && libc::sigismember(&pending, libc::SIGCONT) == 1
        }
    }
}

impl AsFd for Signals {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.queue.as_fd()
    }
}

/// The queued signals, for a task.
pub struct Inbox<'a>(&'a Signals, Readable);

impl Inbox<'_> {
    pub async fn next(&self) -> Received {
        self.1.read(|| self.0.take().map_or(Poll::Pending, Poll::Ready)).await
    }
}

/// Lets a queued kind of signal stop or end this process, and if asked its whole group. PID 1 is
/// immune, and an orphaned group cannot be stopped so.
pub fn raise(signal: Signal, whole_group: bool) {
    let _ = kill(if whole_group { Pid::from_raw(0) } else { Pid::this() }, signal);
    let set = SigSet::from(signal);
    let _ = set.thread_unblock();
    let _ = set.thread_block();
}
