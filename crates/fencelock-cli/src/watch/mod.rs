//! `fencelock watch`.

mod changes;
mod screen;

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use fencelock::{Client, Status};
use tokio::sync::mpsc;

use crate::failure::Outcome;
use crate::store::Store;
use crate::sys::{Signal, Signals};

const PAUSE: Duration = Duration::from_millis(500);

/// Show locks, holders and waiters as they change
///
/// On a terminal it is a live table: the arrow keys scroll, and q quits. Piped, it prints a line
/// for each change. It looks twice a second, so it can miss a shorter hold.
#[derive(clap::Args)]
pub struct Args {
    /// Only names that start with this
    prefix: Option<String>,
    /// Print each change as a line of JSON, also on a terminal
    #[arg(long)]
    json: bool,
}

/// Each look at the store: the held locks, or why they could not be read.
type Looks = mpsc::Receiver<fencelock::Result<Vec<Status>>>;

impl Args {
    pub fn run(self, store: &Store) -> Outcome {
        let prefix = self.prefix.unwrap_or_default();
        // The screen has to be restored before these end us.
        let signals = (!self.json && io::stdout().is_terminal())
            .then(|| Signals::queue(&[Signal::SIGHUP, Signal::SIGINT, Signal::SIGTERM]))
            .transpose()?;
        crate::block_on(async {
            let client = store.connect().await?;
            let (sender, looks) = mpsc::channel(1);
            // What fails from the start, such as a denied command, is an error and not an outage.
            let _ = sender.send(Ok(client.list(&prefix).await?)).await;
            tokio::spawn(keep_looking(client, prefix.clone(), sender));
            match &signals {
                Some(signals) => screen::show(looks, &prefix, signals).await,
                None => changes::print(looks, self.json).await,
            }
        })
    }
}

async fn keep_looking(
    client: Client,
    prefix: String,
    looks: mpsc::Sender<fencelock::Result<Vec<Status>>>,
) {
    let mut pause = PAUSE;
    loop {
        tokio::time::sleep(pause).await;
        let started = Instant::now();
        let look = client.list(&prefix).await;
        // A large store spends a fifth of its time on us at most.
        pause = if look.is_ok() { PAUSE.max(started.elapsed() * 4) } else { PAUSE };
        if looks.send(look).await.is_err() {
            return;
        }
    }
}
