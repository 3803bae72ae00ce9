//! Fenced transactions, on the user's own pool.

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use sqlx::{AssertSqlSafe, Pool};
use tokio::runtime::Handle;

use super::dialect::{Database, Fault};
use super::rejected;
use crate::{Error, ErrorKind, Held, Result};

/// The least time that a transaction may idle or wait, however short the lease.
const SHORTEST_LIMIT: Duration = Duration::from_secs(1);

/// A database transaction, used like sqlx's own: run queries on `&mut *tx`, then commit. Dropping
/// it rolls back.
#[must_use = "dropping a transaction rolls it back"]
pub struct Transaction<DB: Database> {
    /// Taken when it ends.
    inner: Option<sqlx::Transaction<'static, DB>>,
    pub(super) pool: Pool<DB>,
    /// What gives the session its own settings back.
    restore: Option<&'static str>,
}

/// Begins a transaction without a lock, for [`once`](super::once).
///
/// # Cancel safety
///
/// Dropping the future rolls back.
pub async fn begin<DB: Database>(pool: &Pool<DB>) -> Result<Transaction<DB>> {
    Transaction::open(pool, DB::BEGIN.into()).await.map_err(failed::<DB>)
}

impl Held {
    /// Begins a transaction that no older holder of the lock can follow or overlap.
    ///
    /// It raises each name's mark in `fencelock_marks`, which is created if need be, and keeps
    /// those rows locked until the end. PostgreSQL and MySQL end the transaction if it is idle for
    /// a whole lease, so that a paused holder does not block its successor.
    ///
    /// ```no_run
    /// # #[cfg(feature = "postgres")]
    /// # async fn sell(locks: fencelock::Client, pool: sqlx::PgPool) -> Result<(), Box<dyn std::error::Error>> {
    /// let guard = locks.lock("stock:42").await?;
    /// let mut tx = guard.begin(&pool).await?;
    /// sqlx::query("UPDATE stock SET units = units - 1 WHERE id = 42").execute(&mut *tx).await?;
    /// tx.commit().await?;
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// `Fenced` if a newer holder has been here, which also loses the lock. `Lost` if it was lost
    /// already. `Busy` if an earlier holder's transaction is still open after a lease. `Invalid`
    /// unless the lock is exclusive. `Denied` or `Unavailable` as the database answers.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future rolls back.
    pub async fn begin<DB: Database>(&self, pool: &Pool<DB>) -> Result<Transaction<DB>> {
        self.begin_with(pool, DB::BEGIN).await
    }

    /// As [`begin`](Held::begin), with another opening statement, such as
    /// `BEGIN ISOLATION LEVEL SERIALIZABLE`.
    pub async fn begin_with<DB: Database>(
        &self,
        pool: &Pool<DB>,
        statement: &'static str,
    ) -> Result<Transaction<DB>> {
        let (limit, started) = (self.lease().max(SHORTEST_LIMIT), Instant::now());
        let mut has_created = false;
        loop {
            self.may_enter()?;
            let mut error = match self.enter(pool, statement, limit).await {
                Ok(transaction) => return Ok(transaction),
                Err(error) => error,
            };
            if fault::<DB>(&error) == Fault::NoTable && !has_created {
                let create = async { DB::run(&mut *pool.acquire().await?, DB::create()).await };
                let Err(cause) = create.await else {
                    has_created = true;
                    continue;
                };
                error = cause;
            }
            match fault::<DB>(&error) {
                Fault::Conflict if started.elapsed() < limit => {
                    tokio::time::sleep(Duration::from_millis(fastrand::u64(1..10))).await;
                }
                Fault::Conflict | Fault::Blocked => return Err(self.blocked(started.elapsed())),
                Fault::Fenced => return Err(self.fenced(pool).await),
                _ => return Err(failed::<DB>(error)),
            }
        }
    }

    async fn enter<DB: Database>(
        &self,
        pool: &Pool<DB>,
        begin: &str,
        limit: Duration,
    ) -> sqlx::Result<Transaction<DB>> {
        let row = |held: Self| {
            let name = DB::WORDS.bytes(&hex::encode(held.name()));
            format!("({name}, {}, '{}')", held.token(), held.claim())
        };
        let entry = DB::enter(&self.each().map(row).collect::<Vec<_>>().join(","), limit);
        if DB::ENTERS_AT_BEGIN {
            return Transaction::open(pool, format!("{begin}\n; {entry}")).await;
        }
        let mut transaction = Transaction::open(pool, begin.into()).await?;
        transaction.restore = DB::RESTORE;
        DB::run(&mut *transaction, entry).await?;
        Ok(transaction)
    }

    fn blocked(&self, waited: Duration) -> Error {
        Error::new(
            ErrorKind::Busy,
            format_args!(
                "the fence of {:?} is busy: after {waited:.1?} another transaction is still open, \
                 perhaps that of an earlier holder that is paused",
                self.name()
            ),
        )
    }

    /// Finds out which name was turned away, and by what token.
    async fn fenced<DB: Database>(&self, pool: &Pool<DB>) -> Error {
        let mut culprit = (&self.turns[0], None);
        for turn in &self.turns {
            let claim = &turn.grant.claim;
            let query = format!(
                "SELECT token FROM fencelock_marks WHERE name = {} \
                 AND (token > {token} OR token = {token} AND claim <> '{}')",
                DB::WORDS.bytes(&hex::encode(claim.name.as_bytes())),
                claim.id,
                token = turn.token,
            );
            let read = async { DB::run(&mut *pool.acquire().await?, query).await };
            if let Some(mark) = read.await.ok().and_then(|mut output| output.pop().ok()) {
                culprit = (turn, Some(mark));
                break;
            }
        }
        rejected(culprit.0, culprit.1, "run DELETE FROM fencelock_marks")
    }
}

pub(super) fn fault<DB: Database>(error: &sqlx::Error) -> Fault {
    error.as_database_error().map_or(Fault::Other, DB::fault)
}

pub(super) fn failed<DB: Database>(error: sqlx::Error) -> Error {
    match fault::<DB>(&error) {
        Fault::Denied => Error::denied(format_args!(
            "{error}; the fence needs the tables of fencelock's schema/{}-fence.sql",
            DB::WORDS.kind
        )),
        _ => Error::new(ErrorKind::Unavailable, format_args!("the database failed: {error}")),
    }
}

impl<DB: Database> Transaction<DB> {
    async fn open(pool: &Pool<DB>, statement: String) -> sqlx::Result<Self> {
        let own = pool.clone();
        let begin = async move { own.begin_with(AssertSqlSafe(statement)).await };
        let inner = match DB::BEGIN_IS_CANCEL_SAFE {
            true => begin.await?,
            // Or the pool's next user would find a transaction open, and never commit it.
            false => tokio::spawn(begin).await.map_err(std::io::Error::from)??,
        };
        Ok(Self { inner: Some(inner), pool: pool.clone(), restore: None })
    }

    /// The sqlx transaction inside, for code that asks for one.
    pub fn as_sqlx(&mut self) -> &mut sqlx::Transaction<'static, DB> {
        self.inner.as_mut().expect("it is taken only at the end")
    }

    /// Commits. It is safe even if the lock has been lost meanwhile: no successor has entered.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the transaction may or may not have been committed.
    pub async fn commit(mut self) -> sqlx::Result<()> {
        let Some(restore) = self.restore else {
            return self.inner.take().expect("it is taken only at the end").commit().await;
        };
        // One round trip for both. The driver's rollback on drop then finds nothing to undo.
        DB::run(&mut *self, format!("COMMIT; {restore}")).await?;
        self.restore = None;
        Ok(())
    }

    /// Rolls back, and waits for that.
    ///
    /// # Cancel safety
    ///
    /// The transaction is rolled back all the same.
    pub async fn rollback(mut self) -> sqlx::Result<()> {
        if let Some(restore) = self.restore {
            DB::run(&mut *self, restore.into()).await?;
        }
        self.inner.take().expect("it is taken only at the end").rollback().await
    }
}

impl<DB: Database> Drop for Transaction<DB> {
    fn drop(&mut self) {
        if let (Some(mut inner), Some(restore), Ok(runtime)) =
            (self.inner.take(), self.restore, Handle::try_current())
        {
            runtime.spawn(async move { DB::run(&mut *inner, restore.into()).await });
        }
    }
}

impl<DB: Database> Deref for Transaction<DB> {
    type Target = DB::Connection;

    fn deref(&self) -> &DB::Connection {
        self.inner.as_ref().expect("it is taken only at the end")
    }
}

impl<DB: Database> DerefMut for Transaction<DB> {
    fn deref_mut(&mut self) -> &mut DB::Connection {
        self.as_sqlx()
    }
}

impl<DB: Database> fmt::Debug for Transaction<DB> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").finish_non_exhaustive()
    }
}
