//! The work done under the lock. It loses updates unless the lock excludes.

use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::Result;
use memmap2::MmapRaw;
use redis::AsyncCommands;
use redis::aio::MultiplexedConnection;

use super::locks::connect;
use crate::job::{Job, Section};

#[derive(Clone)]
pub enum Work {
    Nothing,
    Memory(MappedCounter),
    Redis(MultiplexedConnection, String),
}

impl Work {
    pub async fn open(job: &Job) -> Result<Self> {
        Ok(match job.section {
            // A transaction is opened through the guard, so it is part of the lock's driver.
            Section::Nothing | Section::Transaction => Self::Nothing,
            Section::Memory => Self::Memory(MappedCounter::open(&job.counter)?),
            Section::Redis => Self::Redis(connect(&job.addresses[0]).await?, job.counter.clone()),
        })
    }

    pub async fn run(&mut self) -> Result<()> {
        match self {
            Self::Nothing => {}
            Self::Memory(counter) => counter.add_one(),
            Self::Redis(redis, key) => {
                let value: u64 = redis.get(&*key).await?;
                () = redis.set(&*key, value + 1).await?;
            }
        }
        Ok(())
    }
}

/// A counter in a file that every worker maps.
#[derive(Clone)]
pub struct MappedCounter(Arc<MmapRaw>);

impl MappedCounter {
    pub fn open(path: &str) -> Result<Self> {
        let page = MmapRaw::map_raw(&File::options().read(true).write(true).open(path)?)?;
        anyhow::ensure!(page.len() == size_of::<u64>(), "{path} is not a counter");
        Ok(Self(Arc::new(page)))
    }

    /// In two steps on purpose.
    #[expect(unsafe_code, reason = "memory that is shared between processes has no safe wrapper")]
    pub fn add_one(&self) {
        // SAFETY: the mapping is page-aligned, as long as a u64, and outlives this borrow.
        // While workers run, they alone touch it, and only atomically.
        let counter = unsafe { AtomicU64::from_ptr(self.0.as_mut_ptr().cast()) };
        counter.store(counter.load(Ordering::Acquire) + 1, Ordering::Release);
    }
}
