//! A wall clock that a test can move, through libfaketime.

use std::fs;
use std::process::Command;
use std::sync::{Arc, Mutex};

use crate::dir::{self, Dir};
use crate::program::{self, Janitor};

const OFFSET_FILE: &str = "FAKETIME_TIMESTAMP_FILE";

/// A wall clock at an offset from the real one. Monotonic clocks are left alone.
///
/// Give it to a server's builder, or [`apply`](Self::apply) it to any command. Clones are the
/// same clock, and a change takes effect at once in running processes.
#[derive(Clone, Debug)]
pub struct Clock(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    dir: Dir,
    offset: Mutex<f64>,
}

impl Clock {
    /// A clock that is `seconds` ahead, or behind if negative.
    pub fn offset_by(seconds: f64) -> Self {
        let clock = Self(Arc::new(Shared { dir: Dir::new(), offset: Mutex::new(0.0) }));
        clock.step(seconds);
        clock
    }

    /// Jumps `seconds` ahead, or back if negative.
    pub fn step(&self, seconds: f64) {
        let mut offset = self.0.offset.lock().unwrap();
        *offset += seconds;
        // By renaming, so that no reader sees half a file.
        let next = self.0.dir.join("next");
        dir::write(&next, format!("{:+.6}\n", *offset));
        dir::set_mode(&next, 0o644);
        fs::rename(next, self.0.dir.join("offset")).expect("set the clock");
    }

    /// How many seconds the clock is ahead.
    pub fn offset(&self) -> f64 {
        *self.0.offset.lock().unwrap()
    }

    /// Makes a dynamically linked program read this clock.
    pub fn apply(&self, command: &mut Command) {
        let library = program::under_any("/usr/lib", "faketime/libfaketimeMT.so.1")
            .pop()
            .unwrap_or_else(|| program::missing("libfaketime".as_ref(), "faketime"));
        command
            // jemalloc reads the clock while it starts, and libfaketime allocates while it
            // starts: a deadlock. Naming libc here puts its allocator ahead of jemalloc.
            .env("LD_PRELOAD", format!("{} libc.so.6", library.display()))
            .env(OFFSET_FILE, self.0.dir.join("offset"))
            .env("FAKETIME_NO_CACHE", "1")
            .env("FAKETIME_DONT_FAKE_MONOTONIC", "1");
    }
}

/// Removes the shared memory that libfaketime leaves behind when its process is killed.
pub(crate) fn janitor(command: &Command, pid: u32) -> Option<Janitor> {
    let script = "rm -f /dev/shm/faketime_shm_$1 /dev/shm/sem.faketime_sem_$1";
    let is_on_clock = command.get_envs().any(|(name, _)| name == OFFSET_FILE);
    is_on_clock.then(|| Janitor::new(script, pid.to_string()))
}
