//! A worker process: a few tasks that lock, and write their spans to standard output.

mod locks;
mod teller;

use std::io::Write;
use std::ops::Range;
use std::time::Duration;

use anyhow::{Result, bail};
use futures_util::future::try_join_all;
use rustix::process::{Signal, set_parent_process_death_signal};
use serde::{Deserialize, Serialize};
use tokio::time::{sleep, timeout};

pub use self::locks::Recipe;
use self::locks::{Locks, connect};
use self::teller::Teller;
use crate::Options;
use crate::history::Span;
use crate::site::Site;

/// The environment variable that makes this program a worker.
pub const JOB: &str = "FAULTRUN_JOB";
pub const ACCOUNTS: Range<usize> = 0..CROWD_ACCOUNTS.end;
/// Held for much of a lease at a time, so that every fault finds a holder in mid-transfer.
pub const SLOW_ACCOUNTS: Range<usize> = 0..6;
/// Held briefly and often.
pub const BUSY_ACCOUNTS: Range<usize> = 6..12;
/// So many that few wait for them.
const CROWD_ACCOUNTS: Range<usize> = 12..140;
const BUSY_TASKS: usize = 4;

pub fn lock_name(account: usize) -> String {
    format!("account:{account:03}")
}

pub fn balance_key(account: usize) -> String {
    format!("balance:{account}")
}

#[derive(Debug, Deserialize, Serialize)]
pub struct Job {
    pub index: usize,
    pub seed: u64,
    pub url: String,
    /// A soak has none.
    pub bank: Option<String>,
    recipe: Recipe,
    fence: bool,
    crowd: usize,
    lease: Duration,
    rest: Duration,
}

impl Job {
    pub fn new(options: &Options, site: &Site, index: usize, seed: u64) -> Self {
        Self {
            index,
            seed,
            url: site.url(options.accept.as_deref()),
            bank: None,
            recipe: options.lock,
            fence: !options.no_fence,
            crowd: options.crowd,
            lease: site.lease,
            rest: options.rest,
        }
    }
}

fn record(spans: &[Span]) -> Result<()> {
    let line = format!("\n{}\n", serde_json::to_string(spans)?);
    Ok(std::io::stdout().write_all(line.as_bytes())?)
}

#[tokio::main(flavor = "current_thread")]
pub async fn serve(job: Job) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let Some(bank) = &job.bank else { return soak(&job).await };
    let (locks, mut random) = (Locks::open(&job).await?, fastrand::Rng::with_seed(job.seed));
    let config =
        redis::AsyncConnectionConfig::new().set_connection_timeout(None).set_response_timeout(None);
    let bank =
        locks::redis_client(bank)?.get_multiplexed_async_connection_with_config(&config).await?;
    let teller = |task| {
        let accounts = match task {
            0 => SLOW_ACCOUNTS,
            1..=BUSY_TASKS => BUSY_ACCOUNTS,
            _ => CROWD_ACCOUNTS,
        };
        Teller::new(&job, &locks, bank.clone(), accounts, random.fork()).work()
    };
    let stood_down = tokio::task::spawn_blocking(|| std::io::stdin().lines().count());
    tokio::select! {
        failed = try_join_all((0..=BUSY_TASKS + job.crowd).map(teller)) => if let Err(error) = failed {
            // Returning would wait for the thread that reads standard input.
            eprintln!("worker {}: {error:#}", job.index);
            std::process::exit(2);
        },
        _ = stood_down => {}
    }
    std::future::pending().await
}

/// Takes each name once, in every way, while one lock stays held.
async fn soak(job: &Job) -> Result<()> {
    let client = &connect(&job.url).await?;
    let kept = client.lock("kept").wait_forever().await?;
    let task = |task| async move {
        for round in 0_u64.. {
            let request = client.lock(format!("soak:{task}:{round}"));
            let request = if round % 3 == 0 { request.shared() } else { request };
            if round % 16 == 0 {
                let _cancelled = timeout(Duration::ZERO, request).await;
            } else if let Ok(guard) = request.await {
                record(&[Span::default()])?;
                if round % 2 == 0 {
                    let _ = guard.release().await;
                }
            }
            sleep(job.rest).await;
        }
        anyhow::Ok(())
    };
    tokio::select! {
        failed = try_join_all((0..BUSY_TASKS + job.crowd).map(task)) => failed.map(drop),
        loss = kept.lost() => bail!("the lock that was to be kept is lost: {loss}"),
    }
}
