//! Waiting for the lock, and telling a person at a terminal for whom.

use std::convert::Infallible;
use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use fencelock::{Client, Guard, Holder};
use tokio::time::sleep;

use super::Args;
use crate::failure::{self, Failure, Outcome};
use crate::sys::Terminal;
use crate::{output, view};

/// A shorter wait shows nothing.
const PATIENCE: Duration = Duration::from_millis(300);
const REFRESH: Duration = Duration::from_secs(1);

pub async fn acquire(
    args: &Args,
    client: &Client,
    names: &[&str],
    terminal: Option<&Terminal>,
) -> Outcome<Guard> {
    let terminal = terminal.filter(|_| io::stderr().is_terminal());
    let acquired = tokio::select! {
        biased;
        acquired = args.request(client, names).into_future() => acquired,
        never = show_progress(client, names, terminal) => match never {},
    };
    let error = match acquired {
        Err(error) if error.is_busy() => error,
        other => return Ok(other?),
    };
    let status = args.busy_exit_code.unwrap_or(failure::BUSY);
    // With -n or -E a busy lock is expected, and cron would mail every word.
    if terminal.is_none() && (args.wait().is_zero() || args.busy_exit_code.is_some()) {
        return Err(Failure::silent(status));
    }
    Err(match obstacle(client, names).await {
        Some(obstacle) => Failure::new(status, format!("busy: {obstacle}")),
        None => Failure::new(status, error),
    })
}

async fn show_progress(client: &Client, names: &[&str], terminal: Option<&Terminal>) -> Infallible {
    struct Clear;
    impl Drop for Clear {
        fn drop(&mut self) {
            output::clear_progress();
        }
    }

    let Some(terminal) = terminal else { return std::future::pending().await };
    let (_clear, started) = (Clear, Instant::now());
    sleep(PATIENCE).await;
    loop {
        if terminal.is_home() {
            let obstacle = obstacle(client, names).await;
            let obstacle =
                obstacle.unwrap_or_else(|| "the store has not granted it yet".to_owned());
            let waited = view::brief(started.elapsed());
            output::show_progress(&format!("waiting {waited}: {obstacle}"));
        }
        sleep(REFRESH).await;
    }
}

/// The first of `names` that another process holds, and by whom.
async fn obstacle(client: &Client, names: &[&str]) -> Option<String> {
    let is_us = |holder: &Holder| {
        holder.pid == Some(std::process::id())
            && holder.host.as_ref().is_some_and(|host| crate::sys::is_this_host(host))
    };
    let mut names = names.to_vec();
    names.sort_unstable();
    for name in names {
        let holders = client.status(name).await.ok()?.holders;
        let Some(first) = holders.first().filter(|_| !holders.iter().any(is_us)) else { continue };
        let since = first.held_for.map(|time| format!(" for {}", view::brief(time)));
        let others = (holders.len() > 1).then(|| format!(" and {} more", holders.len() - 1));
        let (since, others) = (since.unwrap_or_default(), others.unwrap_or_default());
        return Some(format!("{name:?} is held{since} by {}{others}", view::describe(first)));
    }
    None
}
