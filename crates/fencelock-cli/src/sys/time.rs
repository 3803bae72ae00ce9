//! Time that all processes share, and that goes on while the machine is suspended.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::time::Duration;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::timerfd::{ClockId, Expiration, TimerFd, TimerFlags, TimerSetTimeFlags};

/// The time since the machine started. `Moment::MAX` is never.
pub type Moment = Duration;

pub fn now() -> Moment {
    nix::time::ClockId::CLOCK_BOOTTIME.now().expect("Linux has this clock").into()
}

/// A timer that fires at once if the machine resumes after its time.
pub struct Alarm(TimerFd);

impl Alarm {
    pub fn new() -> io::Result<Self> {
        Ok(Self(TimerFd::new(ClockId::CLOCK_BOOTTIME, TimerFlags::TFD_CLOEXEC)?))
    }

    /// Sleeps until `until`, or until one of `inputs` can be read. It may return early.
    pub fn sleep(&self, until: Moment, inputs: &[BorrowedFd<'_>]) {
        // Zero would disarm the timer, and a day is within its range.
        let until = until.clamp(Duration::from_nanos(1), now() + Duration::from_secs(86_400));
        let at = Expiration::OneShot(until.into());
        if self.0.set(at, TimerSetTimeFlags::TFD_TIMER_ABSTIME).is_ok() {
            let all = inputs.iter().copied().chain([self.0.as_fd()]);
            let mut all: Vec<_> = all.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
            let _ = poll(&mut all, PollTimeout::NONE);
        }
    }
}
