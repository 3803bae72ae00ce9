//! The claim: the one thing that stores grant, renew and release.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use crate::name::Name;
use crate::{Error, Result};

const LEASES: RangeInclusive<Duration> = Duration::from_millis(50)..=Duration::from_secs(86_400);

/// How a name is held.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Mode {
    /// By one holder: a mutex, or the write side of a read-write lock.
    Exclusive,
    /// By any number of shared holders and no exclusive one: the read side.
    Shared,
    /// As one of this many permits: a semaphore.
    Permits(u32),
}

impl Mode {
    /// The error for asking in this mode for a name that is held as `held`, if the two disagree
    /// on what kind of thing the name is.
    pub(crate) fn check_kind(self, held: Self, name: &str) -> Result<()> {
        let kind = |mode| match mode {
            Self::Permits(n) => format!("a semaphore of {n} permits"),
            _ => "a lock".to_owned(),
        };
        match (self, held) {
            (Self::Exclusive | Self::Shared, Self::Exclusive | Self::Shared) => Ok(()),
            _ if self == held => Ok(()),
            _ => Err(Error::invalid(format_args!(
                "{name:?} is in use as {}, and was asked for as {}",
                kind(held),
                kind(self)
            ))),
        }
    }
}

/// The random id that tells one grant of a name from every other. It is written as 32 hexadecimal
/// digits. Different names that were granted together can have the same one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ClaimId {
    pub(crate) client: ClientId,
    pub(crate) serial: u64,
}

impl fmt::Display for ClaimId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:016x}", self.client, self.serial)
    }
}

impl fmt::Debug for ClaimId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl FromStr for ClaimId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match u128::from_str_radix(text, 16) {
            Ok(id) if text.len() == 32 => {
                Ok(Self { client: ClientId((id >> 64) as u64), serial: id as u64 })
            }
            _ => Err(Error::invalid(format_args!("{text:?} is not a claim id"))),
        }
    }
}

/// The random id of one client. With a name, it identifies a place in that name's queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ClientId(pub u64);

impl fmt::Display for ClientId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

/// What a request asks the store for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Terms {
    pub mode: Mode,
    pub lease: Duration,
    /// How long the grant must stand, whatever becomes of its holder.
    pub at_least: Duration,
    pub label: Option<Arc<str>>,
}

impl Terms {
    /// How long a fresh grant lasts without renewal.
    pub fn ttl(&self) -> Duration {
        self.lease.max(self.at_least)
    }
}

/// One attempt to hold a name, and the hold itself once granted.
#[derive(Clone, Debug)]
pub(crate) struct Claim {
    pub name: Name,
    pub id: ClaimId,
    pub terms: Terms,
}

pub(crate) fn check_lease(lease: Duration) -> Result<Duration> {
    if LEASES.contains(&lease) {
        return Ok(lease);
    }
    Err(Error::invalid(format_args!(
        "invalid lease of {}: it must be from 50ms to 24h",
        humantime::format_duration(lease)
    )))
}
