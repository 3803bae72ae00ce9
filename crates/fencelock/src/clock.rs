//! The clock that leases are measured on.

use std::ops::{Add, Sub};
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use tokio::runtime::Handle;

// `std::time::Instant` stands still while a Linux machine is suspended, and the store's clock does not.
#[cfg(any(target_os = "linux", target_os = "android"))]
const COUNTS_SUSPEND: ClockId = ClockId::Boottime;
#[cfg(not(any(target_os = "linux", target_os = "android")))]
const COUNTS_SUSPEND: ClockId = ClockId::Monotonic;

/// Nanoseconds on a [`Clock`]. Arithmetic saturates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Moment(u64);

impl Moment {
    pub const NEVER: Self = Self(u64::MAX);

    /// The last multiple of `step`, so that timers set at about the same time fire together.
    pub fn floor(self, step: Duration) -> Self {
        Self(self.0 - self.0 % nanos(step).max(1))
    }
}

fn nanos(duration: Duration) -> u64 {
    duration.as_nanos().try_into().unwrap_or(u64::MAX)
}

impl Add<Duration> for Moment {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(nanos(duration)))
    }
}

impl Sub for Moment {
    type Output = Duration;

    fn sub(self, earlier: Self) -> Duration {
        Duration::from_nanos(self.0.saturating_sub(earlier.0))
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Clock {
    Machine,
    /// A runtime's own time, which a test can pause and advance.
    Runtime(Handle, tokio::time::Instant),
}

impl Clock {
    pub fn of_this_runtime() -> Self {
        Self::Runtime(Handle::current(), tokio::time::Instant::now())
    }

    pub fn now(&self) -> Moment {
        match self {
            Self::Machine => {
                let time = clock_gettime(COUNTS_SUSPEND);
                Moment(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
            }
            Self::Runtime(handle, start) => {
                let _inside = handle.enter();
                Moment(nanos(start.elapsed()))
            }
        }
    }
}
