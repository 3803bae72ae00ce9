//! What happened: who held what when, and which faults were inflicted.
//!
//! All processes run on one host, so times are on its monotonic clock.

use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

use crate::fault::{Excuse, Fault};

pub fn now() -> Duration {
    clock_gettime(ClockId::Monotonic).try_into().expect("the clock is not negative")
}

/// A time throughout which a guard is known to have been valid.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Span {
    pub worker: usize,
    pub account: usize,
    pub shared: bool,
    pub token: Option<u64>,
    pub from: Duration,
    pub until: Duration,
    /// Of a transfer's two spans, the first tells how it ended.
    pub transfer: Option<Transfer>,
}

#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq, Serialize)]
pub enum Transfer {
    Committed,
    /// The worker knew that it had lost a lock, and did not write.
    Abandoned,
    /// The bank turned it away.
    Fenced,
}

/// One fault, from its start until the workers were served again.
#[derive(Clone, Debug)]
pub struct Episode {
    pub fault: Fault,
    pub excuse: Excuse,
    pub began: Duration,
    pub healed: Duration,
    /// From healing until each busy account had been granted again.
    pub recovery: Option<Duration>,
    pub ended: Duration,
    /// How much the sum of all accounts changed.
    pub money: i64,
}
