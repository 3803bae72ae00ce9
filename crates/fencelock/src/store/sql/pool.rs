//! The connections of one runtime. A call takes one, and gives it back only if it ended cleanly.
//!
//! sqlx's pool would cost a round trip at each return, and would take back a connection whose
//! call was cancelled in the middle of a transaction.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::timeout;

use super::link::{Failure, Link, Output, PAUSE, Patient};
use super::{Shared, schema};
use crate::{Error, ErrorKind, Result};

/// A connection that has been idle for longer may have been dropped unseen by a firewall.
const IDLE: Duration = Duration::from_secs(60);

pub(super) struct Pool {
    idle: Mutex<Vec<(Instant, Box<dyn Link>)>>,
    room: Semaphore,
    /// The longest pause after a conflict.
    pub pause: Duration,
}

/// A connection on loan. If its first call fails, as when it was closed while idle or the tables
/// have gone, that call is sent again on a new one.
pub(super) struct Lent<'a> {
    link: Box<dyn Link>,
    may_be_stale: bool,
    /// Whether a call was sent twice, so that the first may have been applied unseen.
    pub has_resent: bool,
    shared: &'a Shared,
    loan: Loan<'a>,
}

struct Loan<'a> {
    pool: &'a Pool,
    ended_well: bool,
    _room: SemaphorePermit<'a>,
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        // What broke or hung one connection has most likely done so to the others.
        if !self.ended_well {
            self.pool.idle.lock().clear();
        }
    }
}

impl Lent<'_> {
    pub fn give_back(mut self) {
        self.loan.ended_well = true;
        self.loan.pool.idle.lock().push((Instant::now(), self.link));
    }
}

impl Link for Lent<'_> {
    fn run(&mut self, statements: String) -> BoxFuture<'_, Result<Output, Failure>> {
        if !std::mem::take(&mut self.may_be_stale) {
            return self.link.run(statements);
        }
        Box::pin(async {
            match self.link.run(statements.clone()).await {
                Err(Failure::Error(error)) if error.kind() == ErrorKind::Unavailable => {
                    self.loan.pool.idle.lock().clear();
                    (self.link, self.has_resent) = (self.shared.open().await?, true);
                    self.link.run(statements).await
                }
                output => output,
            }
        })
    }
}

impl Pool {
    pub fn new(size: usize, pause: Duration) -> Self {
        Self { idle: Mutex::default(), room: Semaphore::new(size), pause }
    }

    pub async fn lend<'a>(&'a self, shared: &'a Shared) -> Result<Lent<'a>> {
        let room = self.room.acquire().await.map_err(|_| Error::closed())?;
        let reused = {
            let mut idle = self.idle.lock();
            idle.retain(|(since, _)| since.elapsed() < IDLE);
            idle.pop()
        };
        let may_be_stale = reused.is_some() || shared.has_seen_tables.load(Relaxed);
        let link = match reused {
            Some((_, link)) => Ok(link),
            // A renewal that has to connect first has no time to spare for checks.
            None if may_be_stale => shared.connect().await,
            None => shared.open().await,
        };
        let link = link.map_err(Error::changed_nothing)?;
        let loan = Loan { pool: self, ended_well: false, _room: room };
        Ok(Lent { link, may_be_stale, has_resent: false, shared, loan })
    }
}

impl Shared {
    pub async fn connect(&self) -> Result<Box<dyn Link>> {
        let attempts = async {
            loop {
                match self.dialect.connect().await {
                    Ok(link) => return Ok(link),
                    Err(failure) => failure.back_off(PAUSE).await?,
                }
            }
        };
        self.within(1, attempts).await
    }

    /// Connects and checks the tables, so that a database that was emptied gets them again.
    async fn open(&self) -> Result<Box<dyn Link>> {
        let mut link = self.connect().await?;
        schema::prepare(&*self.dialect, &mut Patient(&mut *link)).await?;
        self.has_seen_tables.store(true, Relaxed);
        Ok(link)
    }

    /// Gives `call` so many times the URL's timeout.
    pub async fn within<T>(&self, times: u32, call: impl Future<Output = Result<T>>) -> Result<T> {
        let limit = self.context.timeout * times;
        timeout(limit, call).await.unwrap_or_else(|_| {
            let cause = match self.dialect.words().kind {
                "sqlite" => "the SQLite file stayed locked by another writer for",
                _ => "the database did not answer within",
            };
            Err(Error::unavailable(format_args!("{cause} {}", humantime::format_duration(limit))))
        })
    }
}
