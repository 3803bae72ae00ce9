//! Idempotency keys, committed with the work that they stand for.

use std::time::Duration;

use sqlx::{ConnectOptions, Connection, Pool};

use super::dialect::{Database, Fault};
use super::sql::{Transaction, failed, fault};
use crate::name::plain_text;
use crate::{Error, Result};

const PRUNE_PAGE: usize = 1000;

/// Whether a key was new.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "the work must be skipped for a duplicate"]
pub enum Once {
    /// Do the work. The key counts as used once the transaction commits.
    First,
    /// The work was committed before. The transaction can go on.
    Duplicate,
}

/// An open transaction: a [`Transaction`] of this module, or one of sqlx.
pub trait InTransaction: Send {
    /// Its database.
    type Database: Database;

    /// Its connection, and its pool if that is known.
    #[doc(hidden)]
    fn parts(&mut self) -> (&mut ConnectionOf<Self>, Option<Pool<Self::Database>>);
}

type ConnectionOf<T> = <<T as InTransaction>::Database as sqlx::Database>::Connection;

impl<DB: Database> InTransaction for Transaction<DB> {
    type Database = DB;

    fn parts(&mut self) -> (&mut DB::Connection, Option<Pool<DB>>) {
        let pool = self.pool.clone();
        (self, Some(pool))
    }
}

impl<DB: Database> InTransaction for sqlx::Transaction<'_, DB> {
    type Database = DB;

    fn parts(&mut self) -> (&mut DB::Connection, Option<Pool<DB>>) {
        (self, None)
    }
}

/// Records `key` in the transaction, and says whether it was new. It needs no lock: a transaction
/// that comes with the same key waits for this one to end.
///
/// A key is 1 to 512 bytes without control characters, and is kept until [`prune_once`] removes
/// it. The table `fencelock_once` is created if need be. On MySQL that would commit the
/// transaction, so there it takes one from [`begin`](super::begin) or
/// [`Held::begin`](crate::Held::begin), which can open a second connection.
///
/// ```no_run
/// # #[cfg(feature = "postgres")]
/// # async fn pay(pool: sqlx::PgPool) -> Result<(), Box<dyn std::error::Error>> {
/// use fencelock::fence::{self, Once};
///
/// let mut tx = fence::begin(&pool).await?;
/// if fence::once(&mut tx, "payment:7").await? == Once::First {
///     sqlx::query("UPDATE account SET cents = cents + 500").execute(&mut *tx).await?;
/// }
/// tx.commit().await?;
/// # Ok(())
/// # }
/// ```
///
/// # Errors
///
/// `Invalid` for a bad key. After `Denied` or `Unavailable`, start the transaction again.
///
/// # Cancel safety
///
/// If the future is dropped, the key may have been recorded: roll back.
pub async fn once<DB: Database>(
    transaction: &mut impl InTransaction<Database = DB>,
    key: &str,
) -> Result<Once> {
    if plain_text("idempotency key", key)?.is_empty() {
        return Err(Error::invalid("invalid idempotency key: it is empty"));
    }
    let (connection, pool) = transaction.parts();
    let record =
        DB::record(&format!("({}, {})", DB::WORDS.bytes(&hex::encode(key)), DB::WORDS.now));
    let mut recorded = DB::run(connection, record.clone()).await;
    if recorded.as_ref().is_err_and(|error| fault::<DB>(error) == Fault::NoTable) {
        let pool = pool.ok_or_else(|| {
            Error::invalid(
                "the table fencelock_once is missing, and creating it would commit this \
                 transaction; begin with fencelock::fence::begin, or run schema/mysql-fence.sql",
            )
        })?;
        create_aside(&pool).await.map_err(failed::<DB>)?;
        recorded = DB::run(connection, record).await;
    }
    let is_new = recorded.map_err(failed::<DB>)?.affected > 0;
    Ok(if is_new { Once::First } else { Once::Duplicate })
}

/// Outside the pool, all of whose connections may be waiting for this.
async fn create_aside<DB: Database>(pool: &Pool<DB>) -> sqlx::Result<()> {
    let mut connection = pool.connect_options().connect().await?;
    DB::run(&mut connection, DB::create()).await?;
    connection.close().await
}

/// Removes the keys of [`once`] that are older than `retention`, by the database's clock, and
/// returns their number. A request that is repeated after that counts as new.
///
/// # Cancel safety
///
/// It commits a page at a time, so dropping the future leaves the rest for the next call.
pub async fn prune_once<DB: Database>(pool: &Pool<DB>, retention: Duration) -> Result<u64> {
    match prune(pool, retention).await {
        Err(error) if fault::<DB>(&error) == Fault::NoTable => Ok(0),
        pruned => pruned.map_err(failed::<DB>),
    }
}

async fn prune<DB: Database>(pool: &Pool<DB>, retention: Duration) -> sqlx::Result<u64> {
    let words = DB::WORDS;
    let retention = i64::try_from(retention.as_micros()).unwrap_or(i64::MAX);
    let old = format!("created <= {} - {retention}", words.now);
    let mut connection = pool.acquire().await?;
    let (mut after, mut pruned) = (words.bytes(""), 0);
    loop {
        // A DELETE that searched by itself would, on MySQL, lock every key that it passed.
        let page = format!(
            "SELECT {} FROM fencelock_once WHERE name > {after} AND {old} \
             ORDER BY name LIMIT {PRUNE_PAGE}",
            words.key
        );
        let rows = DB::run(&mut *connection, page).await?.rows;
        let names: Vec<_> = rows.iter().map(|row| words.bytes(&row[0])).collect();
        let Some(last) = names.last() else { return Ok(pruned) };
        after.clone_from(last);
        let names = names.join(",");
        let delete = format!("DELETE FROM fencelock_once WHERE name IN ({names}) AND {old}");
        pruned += DB::run(&mut *connection, delete).await?.affected;
    }
}
