//! One connection, which takes statements as text and gives rows as text.
//!
//! Nothing is prepared, so a pooler may serve each call from another backend, and several
//! statements share one round trip. Names travel in hexadecimal and ledgers percent-encoded, so no
//! user's text is ever part of a statement.

use std::str::FromStr;

use futures_util::TryStreamExt;
use futures_util::future::BoxFuture;
use sqlx::{AssertSqlSafe, ColumnIndex, Database, Decode, Either, Executor, Row};

use crate::{Error, Result};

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
    Conflict(Error),
    Error(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Error(error)
    }
}

impl From<Failure> for Error {
    fn from((Failure::Conflict(error) | Failure::Error(error)): Failure) -> Self {
        error
    }
}

/// After a [`Failure::Error`] or a cancelled call it may be in a transaction, and must be dropped.
pub(super) trait Link: Send {
    fn run(&mut self, statements: String) -> BoxFuture<'_, Result<Output, Failure>>;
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
