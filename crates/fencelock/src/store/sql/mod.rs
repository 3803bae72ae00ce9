//! Locks in the rows of PostgreSQL, MySQL, MariaDB or SQLite.
//!
//! A name in use has one row, with its [`Ledger`](super::ledger::Ledger) and a version. A client
//! reads the rows of a batch, applies the rules, and *swaps*: one call writes each row whose
//! version is unchanged, draws the tokens and commits. The database never waits for the client in
//! between, so a client that is stopped or cut off blocks nobody. An uncontended acquire or release
//! guesses the row and needs no read. Only a client that keeps losing the race for a row locks it
//! across a round trip, under a limit that the server enforces.

mod dialect;
mod findings;
mod hints;
mod job;
pub(crate) mod link;
#[cfg(feature = "postgres")]
mod listener;
#[cfg(feature = "mysql")]
pub(super) mod mysql;
mod pool;
#[cfg(feature = "postgres")]
pub(super) mod postgres;
mod row;
mod schema;
#[cfg(any(feature = "mysql", feature = "sqlite"))]
mod script;
#[cfg(any(feature = "mysql", feature = "postgres"))]
mod server;
mod settle;
#[cfg(feature = "sqlite")]
pub(super) mod sqlite;
pub(crate) mod words;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use self::dialect::Dialect;
use self::hints::Hints;
use self::job::Job;
use self::link::{PAUSE, Patient, garbled};
use self::pool::Pool;
use self::row::Row;
use self::settle::Jobs;
use super::{Answer, Answers, Batch, Capacity, Context, Renew, Renewal, Store};
use crate::doctor::Finding;
use crate::name::Name;
use crate::{Holder, Result, Revoke, Status};

const LIST_PAGE: usize = 5000;
const SWEEP_PAGE: usize = 256;
/// How many times the URL's timeout a start may take, as it may have to create the tables.
const START: u32 = 3;

struct Shared {
    dialect: Box<dyn Dialect>,
    context: Context,
    /// The hazards of `?accept=`.
    accepted: Vec<String>,
    flights: usize,
    /// Connections on the application's runtime, and on the watchdog's.
    foreground: Pool,
    background: Pool,
    has_seen_tables: AtomicBool,
    hints: Hints,
    swept: Mutex<Instant>,
}

#[derive(Clone)]
struct SqlStore {
    shared: Arc<Shared>,
    in_background: bool,
}

fn open(
    dialect: impl Dialect,
    flights: usize,
    accepted: Vec<String>,
    context: Context,
) -> Arc<dyn Store> {
    let shared = Arc::new(Shared {
        dialect: Box::new(dialect),
        context,
        accepted,
        flights,
        foreground: Pool::new(flights + 1, PAUSE),
        // Renewals come back sooner after a conflict, and never wait for a connection: the
        // watchdog limits its own calls.
        background: Pool::new(64, Duration::from_millis(1)),
        has_seen_tables: AtomicBool::new(false),
        hints: Hints::default(),
        swept: Mutex::new(Instant::now()),
    });
    Arc::new(SqlStore { shared, in_background: false })
}

impl SqlStore {
    fn pool(&self) -> &Pool {
        if self.in_background { &self.shared.background } else { &self.shared.foreground }
    }

    /// Runs a query that changes nothing, and gives its rows with the database's time.
    async fn query(&self, query: &str) -> Result<(Vec<Vec<String>>, u64)> {
        let (shared, pool) = (&*self.shared, self.pool());
        let statements = format!("{query}; SELECT {}", shared.dialect.words().now);
        let call = async {
            let mut lent = pool.lend(shared).await?;
            Patient(&mut lent).run(statements).await.inspect(|_| lent.give_back())
        };
        let mut output = shared.within(1, call).await?;
        let now = output.pop()?;
        Ok((output.rows, now))
    }

    /// Deletes a page of the rows that dead clients left, and says whether there may be more.
    async fn sweep(&self) -> bool {
        let words = self.shared.dialect.words();
        let query = format!(
            "SELECT {} FROM fencelock_locks WHERE expires <= (SELECT {}) LIMIT {SWEEP_PAGE}",
            words.key, words.now
        );
        let Ok((rows, _)) = self.query(&query).await else { return false };
        let name = |row: &Vec<String>| Name::new(&row::name_of(&row[0])?).ok();
        let jobs: Jobs = rows.iter().filter_map(name).map(|name| (name, Job::default())).collect();
        let full = jobs.len() == SWEEP_PAGE;
        !jobs.is_empty() && self.settle(jobs).await.is_settled() && full
    }

    /// Sweeps once in a lease at most, and only while locks are being taken.
    fn sweep_if_due(&self) {
        let Shared { context, swept, .. } = &*self.shared;
        let mut swept = swept.lock();
        if swept.elapsed() >= context.lease.max(Duration::from_secs(1)) {
            *swept = Instant::now();
            let (store, until) = (self.in_background(), *swept + context.lease);
            context
                .background
                .spawn(async move { while store.sweep().await && Instant::now() < until {} });
        }
    }

    fn in_background(&self) -> Self {
        Self { shared: self.shared.clone(), in_background: true }
    }

    async fn start(&self) -> Result<()> {
        let mut lent = self.pool().lend(&self.shared).await?;
        let checks = self.shared.dialect.check(&mut Patient(&mut lent)).await?;
        lent.give_back();
        findings::refuse(checks, &self.shared.accepted)
    }
}

fn status(cells: &[String], now: u64) -> Result<Status> {
    let (name, Row { mut ledger, .. }) = Row::parse(cells)?;
    ledger.advance(now);
    Ok(ledger.status(now, &name))
}

impl Store for SqlStore {
    fn kind(&self) -> &'static str {
        self.shared.dialect.words().kind
    }

    fn twin(&self) -> Arc<dyn Store> {
        Arc::new(self.in_background())
    }

    fn ready(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async {
            self.shared.within(START, self.start()).await?;
            // Where every process is short-lived, nobody else would.
            self.sweep().await;
            Ok(())
        })
    }

    fn capacity(&self) -> Capacity {
        Capacity { batch: 128, flights: self.shared.flights }
    }

    fn apply<'a>(&'a self, batch: &'a Batch) -> BoxFuture<'a, Answers> {
        Box::pin(async {
            let mut jobs = Jobs::new();
            for name in &batch.leaves {
                jobs.entry(name.clone()).or_default().leave = true;
            }
            for release in &batch.releases {
                jobs.entry(release.name.clone()).or_default().releases.push(release.clone());
            }
            for acquire in &batch.acquires {
                jobs.entry(acquire.claim.name.clone()).or_default().acquire = Some(acquire.clone());
            }
            let mut work = self.settle(jobs).await;
            let mut answers = Answers::default();
            for release in &batch.releases {
                let outcome = work.outcome(&release.name);
                answers
                    .releases
                    .push(outcome.and_then(|it| it.released.pop_front().ok_or_else(garbled)));
            }
            for acquire in &batch.acquires {
                let outcome = work.outcome(&acquire.claim.name);
                let answer = outcome.and_then(|it| it.answer.take().ok_or_else(garbled)?);
                match answer {
                    Ok(Answer::Busy { place, .. }) if place.rank.is_some() => {
                        self.shared.dialect.listen();
                    }
                    Ok(Answer::Granted { .. }) => self.sweep_if_due(),
                    _ => {}
                }
                answers.acquires.push(answer);
            }
            answers
        })
    }

    fn renew<'a>(&'a self, claims: &'a [Renew]) -> BoxFuture<'a, Vec<Result<Renewal>>> {
        Box::pin(async move {
            let mut jobs = Jobs::new();
            for renew in claims {
                jobs.entry(renew.claim.name.clone()).or_default().renewals.push(renew.clone());
            }
            let mut work = self.settle(jobs).await;
            let renewal = |renew: &Renew| {
                work.outcome(&renew.claim.name)?.renewed.pop_front().ok_or_else(garbled)
            };
            claims.iter().map(renewal).collect()
        })
    }

    fn inspect<'a>(&'a self, name: &'a Name) -> BoxFuture<'a, Result<Status>> {
        Box::pin(async move {
            let query = self.shared.dialect.read(&[hex::encode(name.as_bytes())], false);
            let (rows, now) = self.query(&query).await?;
            let free = || Ok(Status { name: name.to_string(), ..Status::default() });
            rows.first().map_or_else(free, |cells| status(cells, now))
        })
    }

    fn list<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Vec<Status>>> {
        Box::pin(async move {
            let words = self.shared.dialect.words();
            let mut from = hex::encode(prefix);
            // No UTF-8 has the byte FF.
            let end = words.bytes(&format!("{from}ff"));
            let mut held = Vec::new();
            loop {
                let query = format!(
                    "{} fencelock_locks WHERE name >= {} AND name < {end} \
                     ORDER BY name LIMIT {LIST_PAGE}",
                    words.select(),
                    words.bytes(&from)
                );
                let (rows, now) = self.query(&query).await?;
                let statuses = rows.iter().filter_map(|cells| status(cells, now).ok());
                held.extend(statuses.filter(Status::is_held));
                match rows.get(LIST_PAGE - 1) {
                    Some(last) => from = format!("{}00", last[0]),
                    None => return Ok(held),
                }
            }
        })
    }

    fn revoke<'a>(&'a self, name: &'a Name, how: Revoke) -> BoxFuture<'a, Result<Vec<Holder>>> {
        Box::pin(async move {
            let job = Job { revoke: Some(how), ..Job::default() };
            let mut work = self.settle([(name.clone(), job)].into()).await;
            let outcome = work.outcome(name)?;
            outcome.answer.take().transpose()?;
            Ok(std::mem::take(&mut outcome.revoked))
        })
    }

    fn diagnose<'a>(&'a self, _: Option<&'a Name>) -> BoxFuture<'a, Vec<Finding>> {
        Box::pin(findings::diagnose(&self.shared))
    }
}
