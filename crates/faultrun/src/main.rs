//! Worker processes move money between accounts under locks, on real servers that this command
//! starts on loopback and then mistreats. A checker reads what happened.

mod check;
mod crew;
mod fault;
mod history;
mod inflict;
mod report;
mod run;
mod site;
mod soak;
mod timeline;
mod worker;

use std::path::PathBuf;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::Parser;

use self::fault::Fault;
use self::site::Store;
use self::worker::Recipe;

/// Exits with 0 if every promise held, 1 if one did not, and 2 if the run could not be made.
#[derive(Debug, Parser)]
struct Options {
    /// The servers to start.
    store: Store,
    /// Decides the faults, their order and their targets. Real timing varies all the same.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// For how long new faults begin.
    #[arg(long, default_value = "1m", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Inflicts only these, instead of all that suit the store.
    #[arg(long, value_delimiter = ',')]
    faults: Vec<Fault>,
    /// How the workers lock. The others are controls, and have no token to fence with.
    #[arg(long, default_value = "fencelock")]
    lock: Recipe,
    /// A control: the hazards to give as the URL's `accept`.
    #[arg(long)]
    accept: Option<String>,
    /// A control: workers check their guard, then write without the fence.
    #[arg(long)]
    no_fence: bool,
    /// Inflicts nothing; locks ever-new names, and watches memory, descriptors and the store's size.
    #[arg(long, conflicts_with_all = ["faults", "lock", "no_fence"])]
    soak: bool,
    /// How many more tasks each worker has, over many accounts, to fill its batches.
    #[arg(long, default_value_t = 16)]
    crowd: usize,
    /// The lease in seconds: 1, or 2 on ZooKeeper, or 10 in a soak, unless given.
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..=10))]
    lease: Option<u64>,
    /// How many replicas a Sentinel primary has.
    #[arg(long, default_value_t = 2)]
    replicas: usize,
    /// Each task's rest between two locks.
    #[arg(long, default_value = "5ms", value_parser = humantime::parse_duration)]
    rest: Duration,
    /// Where to draw the first failing stretch.
    #[arg(long, default_value = "timeline.svg")]
    timeline: PathBuf,
    /// Prints the outcome as JSON.
    #[arg(long)]
    json: bool,
}

fn passes() -> Result<bool> {
    if let Ok(job) = std::env::var(worker::JOB) {
        return worker::serve(serde_json::from_str(&job)?).map(|()| true);
    }
    let options = Options::parse();
    ensure!(options.lock.runs_on(options.store), "that lock does not run on that store");
    for fault in &options.faults {
        ensure!(fault.suits(options.store), "{fault} cannot be inflicted on that store");
    }
    if options.soak { soak::run(&options) } else { run::run(&options) }
}

fn main() -> ExitCode {
    match passes() {
        Ok(passed) => ExitCode::from(u8::from(!passed)),
        Err(error) => {
            eprintln!("faultrun: {error:#}");
            ExitCode::from(2)
        }
    }
}
