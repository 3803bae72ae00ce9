//! The resource's side of a lock: it turns away a holder that has been overtaken.
//!
//! A holder can be paused past its lease and then write as if nothing had happened. Checking its
//! token at the write is not enough: its successor may have read the old value and not written yet.
//! So a holder raises the resource's *mark* as it enters, before it reads.
//!
//! | The data is in | Enter with | Feature |
//! |---|---|---|
//! | PostgreSQL, MySQL, MariaDB, SQLite | `Held::begin` | `postgres`, `mysql`, `sqlite` |
//! | Redis, Redis Cluster | `Held::enter_redis` | `redis` |
//!
//! The lock may come from any store.

#[cfg(feature = "sql")]
mod dialect;
#[cfg(feature = "sql")]
mod once;
#[cfg(feature = "redis")]
mod redis;
#[cfg(feature = "sql")]
mod sql;

use std::fmt::Display;

#[cfg(feature = "redis")]
pub use self::redis::RedisFence;
#[cfg(feature = "sql")]
pub use self::{
    dialect::Database,
    once::{InTransaction, Once, once, prune_once},
    sql::{Transaction, begin},
};
use crate::engine::Turn;
use crate::{Error, ErrorKind, Held, Loss, Mode, Result};

impl Held {
    fn may_enter(&self) -> Result<()> {
        if self.turns.iter().any(|turn| turn.grant.claim.terms.mode != Mode::Exclusive) {
            return Err(Error::invalid(format_args!(
                "only an exclusive lock can fence, as the other holders of {:?} have tokens too",
                self.name()
            )));
        }
        self.check()
    }
}

/// Loses the lock, and says why. `mark` is the resource's token, if it told.
fn rejected(turn: &Turn, mark: Option<u64>, reset: impl Display) -> Error {
    turn.grant.meters.fence_rejections.increment(1);
    turn.lose(Loss::Fenced);
    let (name, token) = (&turn.grant.claim.name, turn.token);
    let cause = match mark {
        Some(mark) if mark > token.get() => format!(
            "has seen token {mark}. If that is because the locks moved to a store with smaller \
             tokens, stop all holders and {reset}"
        ),
        Some(mark) if mark == token.get() => "has seen that token from another claim".to_owned(),
        _ => "no longer has its mark".to_owned(),
    };
    let message =
        format!("lock {name:?} is fenced: its token is {token}, and the resource {cause}");
    Error::new(ErrorKind::Fenced, message)
}
