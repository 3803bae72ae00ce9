//! The worker for the contenders that are written in Rust.

mod cycle;
mod fence;
mod locks;
mod scale;
mod section;
mod sql;

use std::io::{self, Write};

use anyhow::{Context, Result, bail};
use serde::Serialize;
use tokio::runtime::Builder;

use crate::job::{Activity, Job, Library, Report, Section, Topology};
use cycle::cycle;

pub fn serve(threads: Option<usize>) -> Result<()> {
    let mut builder = if threads == Some(1) {
        Builder::new_current_thread()
    } else {
        Builder::new_multi_thread()
    };
    if let Some(threads) = threads {
        builder.worker_threads(threads);
    }
    let runtime = builder.enable_all().build()?;
    while let Some(line) = receive()? {
        let job: Job = serde_json::from_str(&line)?;
        let report = match job.library {
            Library::FencelockBlocking => cycle::blocking(&job),
            _ => runtime.block_on(run(&job)),
        };
        send(&report.with_context(|| format!("{:?} failed", job.library))?)?;
    }
    Ok(())
}

async fn run(job: &Job) -> Result<Report> {
    match (job.library, job.topology) {
        (Library::Fencelock | Library::FencelockFenced, _) => run_fencelock(job).await,
        (Library::Rslock, _) => cycle(job, vec![locks::rslock(job)?; job.tasks]).await,
        (Library::SetNx, _) => cycle(job, vec![locks::SetNx::connect(job).await?; job.tasks]).await,
        (Library::NoLock, _) => cycle(job, vec![locks::NoLock; job.tasks]).await,
        (Library::Advisory, Topology::Postgres) => {
            cycle(job, sql::sessions::<sqlx::PgConnection>(job).await?).await
        }
        (Library::Advisory, Topology::Mysql) => {
            cycle(job, sql::sessions::<sqlx::MySqlConnection>(job).await?).await
        }
        (library, topology) => bail!("this worker has no {library:?} for {topology:?}"),
    }
}

async fn run_fencelock(job: &Job) -> Result<Report> {
    let client = fencelock::connect(&job.url).await?;
    // Whatever the client sets up on first use is then done.
    client.lock(&job.name).await?.release().await?;
    let report = match job.activity {
        Activity::Hold => scale::hold(job, &client).await,
        Activity::Queue => scale::queue(job, &client).await,
        _ if job.section == Section::Transaction => fence::transactions(job, &client).await,
        _ => cycle(job, vec![client.clone(); job.tasks]).await,
    }?;
    client.close(testbed::PATIENCE).await?;
    Ok(report)
}

/// Says that this worker is ready, and waits until all are.
fn await_the_start() -> Result<()> {
    send(&"ready")?;
    receive()?.map(drop).context("the harness has gone")
}

fn receive() -> Result<Option<String>> {
    Ok(io::stdin().lines().next().transpose()?)
}

fn send(message: &impl Serialize) -> Result<()> {
    Ok(writeln!(io::stdout(), "{}", serde_json::to_string(message)?)?)
}
