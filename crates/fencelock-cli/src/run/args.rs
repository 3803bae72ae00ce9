//! The options of `fencelock run`.

use std::ffi::OsString;
use std::time::Duration;

use clap::ValueHint;
use fencelock::{Client, Mode, Request};

use crate::failure;

/// Run a command while holding a lock
///
/// For example: fencelock run -w 30s backup -- ./backup.sh --full
///
/// The command gets FENCELOCK_NAME and FENCELOCK_TOKEN, and for each name in the order given
/// FENCELOCK_NAME_1, FENCELOCK_TOKEN_1 and so on. If the lock is about to be lost, the command and
/// all that it started get TERM, then KILL, before anybody else can have the lock.
///
/// DUR is a time such as 500ms, 2s or 1m30s, or a number of seconds.
#[derive(clap::Args)]
#[command(after_long_help = failure::HELP)]
pub struct Args {
    /// Give up at once if the lock is busy
    #[arg(short, long, visible_alias = "nonblock", conflicts_with = "wait")]
    no_wait: bool,
    /// Give up after this long [default: never]
    #[arg(short, long, value_name = "DUR", value_parser = duration, allow_negative_numbers = true)]
    wait: Option<Duration>,
    /// The exit status on giving up [default: 75]
    #[arg(short = 'E', long, value_name = "N")]
    pub busy_exit_code: Option<u8>,
    /// Share the lock with other shared holders
    #[arg(short, long, conflicts_with = "permits")]
    shared: bool,
    /// Let up to N holders in at once
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(1..))]
    permits: Option<u32>,
    /// How long the lock outlives a dead holder [default: the URL's, or 10s]
    #[arg(long, value_name = "DUR", value_parser = duration, allow_negative_numbers = true)]
    lease: Option<Duration>,
    /// Keep others out for this long, even if the command ends sooner
    #[arg(long, value_name = "DUR", value_parser = duration, allow_negative_numbers = true)]
    at_least: Option<Duration>,
    /// Stop the command after this long, and exit with 124
    #[arg(long, value_name = "DUR", value_parser = limit, allow_negative_numbers = true)]
    pub at_most: Option<Duration>,
    /// The time from TERM to KILL; on a loss, a third of the lease at most
    #[arg(short, long, value_name = "DUR", value_parser = duration, allow_negative_numbers = true)]
    #[arg(default_value = "5s")]
    pub kill_after: Duration,
    /// Text that `status` shows beside this holder
    #[arg(long, value_name = "TEXT")]
    label: Option<String>,
    /// The lock's name; several are taken together or not at all
    #[arg(value_name = "NAME", required = true)]
    pub names: Vec<String>,
    /// The command and its arguments, after --
    #[arg(last = true, required = true, value_hint = ValueHint::CommandName)]
    pub command: Vec<OsString>,
}

fn duration(text: &str) -> Result<Duration, &'static str> {
    let parsed = match text.trim().parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text.trim()).ok(),
    };
    parsed.ok_or("expected a duration such as 500ms, 2s, 1m30s or 0.5")
}

fn limit(text: &str) -> Result<Duration, &'static str> {
    Some(duration(text)?).filter(|limit| !limit.is_zero()).ok_or("it must be more than zero")
}

impl Args {
    pub fn mode(&self) -> Mode {
        match self.permits {
            Some(permits) => Mode::Permits(permits),
            None if self.shared => Mode::Shared,
            None => Mode::Exclusive,
        }
    }

    pub fn wait(&self) -> Duration {
        if self.no_wait { Duration::ZERO } else { self.wait.unwrap_or(Duration::MAX) }
    }

    /// `--at-most` is not the request's hold limit, which would end the lock before the command.
    pub fn request(&self, client: &Client, names: &[&str]) -> Request {
        let request = client
            .lock_all(names)
            .wait(self.wait())
            .lease(self.lease.unwrap_or_else(|| client.lease()))
            .hold_at_least(self.at_least.unwrap_or_default())
            .label(self.label.as_deref().unwrap_or_default());
        match self.mode() {
            Mode::Exclusive => request,
            Mode::Shared => request.shared(),
            Mode::Permits(permits) => request.permits(permits),
        }
    }
}
