//! Fencing: the protected resource itself rejects a holder whose lock has passed to another.
//!
//! A holder can be paused past its lease and then write as if nothing had happened. Checking its
//! token at the write is not enough, because its successor may have read the old value and not yet
//! written. So the resource keeps a *mark*, the newest token that it has seen, and a holder
//! *enters* by raising the mark before it reads.
//!
//! | The data is in | Enter with | Feature |
//! |---|---|---|
//! | PostgreSQL, MySQL, MariaDB, SQLite | `Held::begin` | `postgres`, `mysql`, `sqlite` |
//! | The same, with another driver than sqlx | `statements::Statements::enter` | `statements` |
//! | Redis, Redis Cluster | `Held::enter_redis` | `redis` |
//!
//! The lock may come from any store. If that store's tokens fall below the marks, the first holder
//! that is turned away raises them again: see [`Held::report_fenced`].
//!
//! Old marks are pruned. The resource then keeps a *floor*, which is the highest token that it has
//! pruned, and a holder that is not above the floor gets in only if its store confirms it.

#[cfg(feature = "statements")]
mod attached;
mod options;
#[cfg(feature = "redis")]
pub(crate) mod redis;
#[cfg(feature = "sql")]
mod sql;
#[cfg(feature = "statements")]
pub mod statements;

pub use self::options::Fence;
#[cfg(feature = "redis")]
pub use self::redis::RedisFence;
#[cfg(feature = "sql")]
pub use self::sql::{Database, InTransaction, Transaction, begin, once, prune_once};
#[cfg(feature = "statements")]
pub use self::statements::keys::{Once, Recorded};
use crate::{Error, Held, Mode, Result};

/// So many of the newest marks are never pruned early, so a resource with few names has no floor.
const MARKS_KEPT: usize = 1000;

impl Held {
    fn may_enter(&self) -> Result<()> {
        if self.turns.iter().any(|turn| turn.claim().terms.mode != Mode::Exclusive) {
            return Err(Error::invalid(format_args!(
                "only an exclusive lock can fence, as the other holders of {:?} have tokens too",
                self.name()
            )));
        }
        self.check()
    }
}
