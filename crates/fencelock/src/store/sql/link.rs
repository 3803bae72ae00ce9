//! One connection, which takes statements as text and gives rows as text.
//!
//! Nothing is prepared, so a pooler may serve each call from another backend, and several
//! statements share one round trip. Names travel in hexadecimal and ledgers percent-encoded, so no
//! user's text is ever part of a statement.

use std::str::FromStr;
use std::time::Duration;

use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use sqlx::{AssertSqlSafe, ColumnIndex, Database, Decode, Either, Executor, Row};

use crate::{Error, Result};

/// The longest pause after a conflict, for all but renewals.
pub(super) const PAUSE: Duration = Duration::from_millis(8);

/// What all the statements of one call gave.
#[derive(Debug, Default)]
pub(crate) struct Output {
    /// NULL is the empty string.
    pub rows: Vec<Vec<String>>,
    /// The rows that the last statement changed.
    pub affected: u64,
}

impl Output {
    /// Takes the last row, which has one cell.
    pub fn pop<T: FromStr>(&mut self) -> Result<T> {
        let value = self.rows.pop().and_then(|row| row.first()?.parse().ok());
        value.ok_or_else(garbled)
    }
}

pub(super) fn garbled() -> Error {
    Error::unavailable("the database gave an answer of the wrong shape")
}

/// Why a call failed.
#[derive(Debug)]
pub(super) enum Failure {
    /// It met another transaction, and was rolled back. The connection is fit to try again.
    Conflict,
    Error(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl Failure {
    /// Pauses for up to `longest` after a conflict, and passes on any other failure.
    pub async fn back_off(self, longest: Duration) -> Result<()> {
        if let Self::Error(error) = self {
            return Err(error);
        }
        tokio::time::sleep(longest.mul_f32(fastrand::f32())).await;
        Ok(())
    }
}

/// After a [`Failure::Error`] or a cancelled call it may be in a transaction, and must be dropped.
pub(super) trait Link: Send {
    fn run(&mut self, statements: String) -> BoxFuture<'_, Result<Output, Failure>>;
}

/// A link that tries again after a conflict, for statements that depend on no earlier read.
pub(super) struct Patient<'a>(pub &'a mut dyn Link);

impl Patient<'_> {
    pub async fn run(&mut self, statements: String) -> Result<Output> {
        loop {
            match self.0.run(statements.clone()).await {
                Ok(output) => return Ok(output),
                Err(failure) => failure.back_off(PAUSE).await?,
            }
        }
    }
}

pub(crate) async fn run<DB: Database>(
    connection: &mut DB::Connection,
    statements: String,
    affected: fn(&DB::QueryResult) -> u64,
) -> sqlx::Result<Output>
where
    for<'c> &'c mut DB::Connection: Executor<'c, Database = DB>,
    for<'r> String: Decode<'r, DB>,
    usize: ColumnIndex<DB::Row>,
{
    let mut output = Output::default();
    let mut results = connection.fetch_many(sqlx::raw_sql(AssertSqlSafe(statements)));
    while let Some(result) = results.try_next().await? {
        match result {
            Either::Left(done) => output.affected = affected(&done),
            Either::Right(row) => {
                let cell = |at| row.try_get_unchecked(at).map(Option::unwrap_or_default);
                output.rows.push((0..row.len()).map(cell).collect::<sqlx::Result<_>>()?);
            }
        }
    }
    Ok(output)
}
