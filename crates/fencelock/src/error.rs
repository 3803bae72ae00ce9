//! Errors, named for what the caller can do about them.

use std::fmt;
use std::sync::Arc;

/// A result whose error is fencelock's, unless given.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Match on [`Error::kind`]; the text is for people and never holds a password.
#[derive(Clone)]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
    changed_nothing: bool,
}

/// What the caller can do about an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Somebody else has the lock. Try later, or skip the work. An outage is never reported so.
    Busy,
    /// The lock was held and no longer is. Stop the work.
    Lost(Loss),
    /// The resource has seen a newer holder. Stop the work; nothing was written.
    Fenced,
    /// The store did not answer, or cannot grant locks just now. Try later.
    Unavailable,
    /// The store refused the credentials or a command. Fix the account.
    Denied,
    /// The store is set up in a way that could admit two holders. Fix it, or accept the hazard.
    UnsafeStore,
    /// A URL, name, duration or request is wrong. Fix the call.
    Invalid,
    /// This store cannot do that soundly. Use another.
    Unsupported,
    /// The client was closed.
    Closed,
}

/// Why a guard stopped being valid.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Loss {
    /// No renewal was confirmed in time: the store was out of reach, or this process was paused.
    Expired,
    /// The store no longer has the claim: it was deleted, evicted or forgotten.
    Gone,
    /// An operator revoked the lock.
    Revoked,
    /// The request's `hold_at_most` was reached.
    HoldLimit,
    /// A fenced resource has seen a newer holder.
    Fenced,
    /// The client was closed while the guard lived.
    Closed,
    /// The guard was released or dropped. Only a [`Held`](crate::Held) that outlives it sees this.
    Released,
}

impl Error {
    pub(crate) fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string().into(), changed_nothing: false }
    }

    pub(crate) fn busy(name: &str) -> Self {
        Self::new(ErrorKind::Busy, format_args!("lock {name:?} is busy"))
    }

    pub(crate) fn lost(name: &str, loss: Loss) -> Self {
        Self::new(ErrorKind::Lost(loss), format_args!("lock {name:?} is lost: {loss}"))
    }

    pub(crate) fn unavailable(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unavailable, format_args!("store unavailable: {cause}"))
    }

    pub(crate) fn denied(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Denied, format_args!("access denied: {cause}"))
    }

    pub(crate) fn unsafe_store(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::UnsafeStore, format_args!("unsafe store: {cause}"))
    }

    pub(crate) fn invalid(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Invalid, cause).changed_nothing()
    }

    pub(crate) fn unsupported(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Unsupported, cause).changed_nothing()
    }

    pub(crate) fn closed() -> Self {
        Self::new(ErrorKind::Closed, "the lock client is closed")
    }

    /// Marks a failure that is known to have left the store as it was, so that no release follows.
    pub(crate) fn changed_nothing(self) -> Self {
        Self { changed_nothing: true, ..self }
    }

    pub(crate) fn outcome_unknown(&self) -> bool {
        !self.changed_nothing
    }

    /// What the caller can do about it.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// Whether somebody else has the lock.
    pub fn is_busy(&self) -> bool {
        self.kind == ErrorKind::Busy
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

impl std::error::Error for Error {}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Expired => "its lease ran out before a renewal was confirmed",
            Self::Gone => "the store no longer has it",
            Self::Revoked => "it was revoked",
            Self::HoldLimit => "it was held for the longest time allowed",
            Self::Fenced => "the resource has seen a newer holder",
            Self::Closed => "the client was closed",
            Self::Released => "it was released",
        })
    }
}
