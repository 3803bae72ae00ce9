//! What differs from database to database.

use std::time::Duration;

use futures_util::future::BoxFuture;

use super::link::{Failure, Link, Output, Patient};
use super::row::Change;
use super::words::Words;
use crate::Result;
use crate::doctor::Finding;

/// How long a client may keep rows locked while it is silent. MySQL counts in whole seconds.
pub(super) const SILENCE: Duration = Duration::from_secs(1);

/// What became of a list of changes.
pub(super) struct Swapped {
    pub applied: Vec<bool>,
    /// The first token of each grant among them.
    pub token: u64,
}

/// A finding, and the word of `?accept=` without which it makes the store be refused.
pub(super) type Check = (Finding, Option<&'static str>);

pub(super) trait Dialect: Send + Sync + 'static {
    fn words(&self) -> &'static Words;

    fn connect(&self) -> BoxFuture<'_, Result<Box<dyn Link>, Failure>>;

    /// Statements that create the tables, and that any number of clients may run at once.
    fn create(&self) -> String;

    /// A query for the rows of `keys`. With `hold`, it opens a transaction that keeps them locked.
    fn read(&self, keys: &[String], hold: bool) -> String;

    /// Statements that apply `changes`, which are in byte order, and commit. With `held`, they end
    /// the transaction of [`read`](Self::read), and there may be no changes.
    fn swap(&self, changes: &[Change], held: bool) -> String;

    /// Reads the output of [`swap`](Self::swap).
    fn swapped(&self, changes: &[Change], held: bool, output: Output) -> Result<Swapped>;

    /// Checks the server's version and settings.
    fn check<'a>(&'a self, link: &'a mut Patient<'_>) -> BoxFuture<'a, Result<Vec<Check>>>;

    /// Findings that cost too much to gather at every start.
    fn examine(&self) -> BoxFuture<'_, Vec<Finding>> {
        Box::pin(async { Vec::new() })
    }

    /// Starts to pass on wake-ups, if the database has them. It is called whenever a name is busy.
    fn listen(&self) {}

    /// Whether wake-ups arrive at present.
    fn is_listening(&self) -> bool {
        false
    }
}
