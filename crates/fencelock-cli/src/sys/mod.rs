//! Every system call that the standard library lacks. What is particular to Linux is here alone:
//! `signalfd`, `timerfd`, `prctl` and /proc.

#![allow(unsafe_code)]

#[cfg(not(target_os = "linux"))]
compile_error!("the fencelock command supports only Linux; the library is portable");

mod process;
mod readable;
mod signals;
mod terminal;
mod time;

pub use nix::sys::signal::Signal;
pub use nix::unistd::Pid;

pub use self::process::*;
pub use self::readable::Readable;
pub use self::signals::{Inbox, Received, Signals, raise};
pub use self::terminal::{Terminal, is_pipe};
pub use self::time::{Alarm, Moment, now};
