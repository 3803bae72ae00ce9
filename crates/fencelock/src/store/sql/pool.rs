//! The connections of one runtime. A call takes one, and gives it back only if it ended cleanly.
//!
//! sqlx's pool would cost a round trip at each return, and would take back a connection whose
//! call was cancelled in the middle of a transaction.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};
use tokio::time::{sleep, timeout};

use super::link::{Failure, Link};
use super::{Shared, schema};
use crate::{Error, Result};

/// A connection that has been idle for longer may have been dropped unseen by a firewall.
const IDLE: Duration = Duration::from_secs(60);

pub(super) struct Pool {
    idle: Mutex<Vec<(Instant, Box<dyn Link>)>>,
    room: Semaphore,
    /// The longest pause after a conflict.
    patience: Duration,
}

pub(super) struct Lent<'a> {
    pub link: Box<dyn Link>,
    pub is_reused: bool,
    pool: &'a Pool,
    _room: SemaphorePermit<'a>,
}

impl Lent<'_> {
    pub fn give_back(self) {
        self.pool.idle.lock().push((Instant::now(), self.link));
    }
}

impl Pool {
    pub fn new(size: usize, patience: Duration) -> Self {
        Self { idle: Mutex::default(), room: Semaphore::new(size), patience }
    }

    /// Each new connection checks the tables, so a database that was emptied gets them again.
    pub async fn lend(&self, shared: &Shared) -> Result<Lent<'_>> {
        let room = self.room.acquire().await.map_err(|_| Error::closed())?;
        let reused = {
            let mut idle = self.idle.lock();
            idle.retain(|(since, _)| since.elapsed() < IDLE);
            idle.pop()
        };
        let is_reused = reused.is_some();
        let link = match reused {
            Some((_, link)) => link,
            None => self.open(shared).await.map_err(Error::changed_nothing)?,
        };
        Ok(Lent { link, is_reused, pool: self, _room: room })
    }

    async fn open(&self, shared: &Shared) -> Result<Box<dyn Link>> {
        let mut link = shared.connect().await?;
        while let Err(failure) = schema::prepare(&*shared.dialect, &mut *link).await {
            self.back_off(failure).await?;
        }
        Ok(link)
    }

    /// Pauses after a conflict, and passes on any other failure.
    pub async fn back_off(&self, failure: Failure) -> Result<()> {
        match failure {
            Failure::Conflict(_) => {
                sleep(self.patience.mul_f32(fastrand::f32())).await;
                Ok(())
            }
            Failure::Error(error) => {
                // What broke one connection has most likely broken the others.
                self.idle.lock().clear();
                Err(error)
            }
        }
    }
}

impl Shared {
    pub async fn connect(&self) -> Result<Box<dyn Link>> {
        self.within(1, async { Ok(self.dialect.connect().await?) }).await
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
