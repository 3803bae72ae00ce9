//! `fencelock run`.
//!
//! Three processes take part, each in a process group of its own:
//!
//! ```text
//! fencelock    holds and renews the lock, takes signals, minds the terminal    (supervisor)
//! └ keeper     starts the command, and stops it by the last deadline it was told    (keeper)
//!   └ command
//! ```
//!
//! The keeper is the command's parent. So the command never runs without a process that knows its
//! group and its deadline, and the id of that group cannot be reused unseen. If either of the first
//! two dies, the other kills the command.

mod args;
mod command;
mod countdown;
mod family;
mod job_control;
mod keeper;
mod lease;
mod link;
mod nesting;
mod supervisor;
mod waiting;

use std::mem::ManuallyDrop;
use std::time::Duration;

use fencelock::{Client, ErrorKind};

pub use self::args::Args;
use self::command::Grants;
use self::countdown::Cause;
use self::keeper::Ending;
use self::supervisor::{Keeper, Supervisor};
use crate::failure::{self, Failure, Outcome};
use crate::store::Store;
use crate::sys::{self, Signal, Signals, Terminal};

/// How long the store gets, at the end, to hear that we have left.
const FAREWELL: Duration = Duration::from_secs(1);

/// How this process is to end.
enum Exit {
    Status(u8),
    /// By SIGINT, which is what makes a shell abandon its loop or script after Ctrl-C.
    Interrupted {
        whole_group: bool,
    },
    /// By becoming the command, as enclosing runs hold every name.
    Exec(Grants),
}

impl Args {
    pub fn run(self, store: &Store) -> Outcome {
        store.url()?;
        let signals = Signals::queue(&supervisor::SIGNALS)?;
        let terminal = Terminal::open();
        // Now, as a fork is sound only until the lock client starts its threads.
        let keeper = Keeper::fork(&self, &signals, terminal.as_ref())?;
        let exit = crate::block_on(async {
            let mut supervisor = Supervisor::new(keeper, &signals, terminal.as_ref())?;
            let client = match supervisor.unless_signalled(store.connect()).await {
                Ok(client) => client?,
                Err(exit) => return Ok(exit),
            };
            let exit = self.lock_and_run(&client, &mut supervisor).await;
            // What fails here lapses within a lease, and the library has warned of it.
            let _ = client.close(FAREWELL).await;
            exit
        })?;
        match exit {
            Exit::Status(status) => Ok(status),
            Exit::Interrupted { whole_group } => {
                sys::raise(Signal::SIGINT, whole_group);
                Ok(128 + Signal::SIGINT as u8)
            }
            Exit::Exec(grants) => Err(command::exec(&self, &grants, &signals)),
        }
    }

    async fn lock_and_run(
        &self,
        client: &Client,
        supervisor: &mut Supervisor<'_>,
    ) -> Outcome<Exit> {
        let terminal = supervisor.terminal();
        let acquire = async {
            let grants = nesting::enter(self, client).await?;
            let names = self.names.iter().map(String::as_str);
            let names: Vec<_> = names.filter(|name| !grants.has(name)).collect();
            let guard = match names.is_empty() {
                true => None,
                false => Some(waiting::acquire(self, client, &names, terminal).await?),
            };
            Outcome::Ok((grants, guard))
        };
        let (mut grants, guard) = match supervisor.unless_signalled(acquire).await {
            Ok(acquired) => acquired?,
            Err(exit) => return Ok(exit),
        };
        match &guard {
            Some(guard) => grants.add(guard),
            None if self.at_most.is_none() => return Ok(Exit::Exec(grants)),
            None => {}
        }

        // A panic must not release the lock ahead of the command's end.
        let guard = ManuallyDrop::new(guard);
        let ending = supervisor.supervise(grants, guard.as_deref(), self.kill_after).await;
        let (guard, ending) = (ManuallyDrop::into_inner(guard), ending?);
        if let Some(guard) = guard {
            if ending.cause == Some(Cause::Loss) {
                let loss =
                    guard.check().err().map(|error| error.to_string()).unwrap_or_else(|| {
                        format!("lock {:?} is lost: no renewal was confirmed in time", guard.name())
                    });
                return Err(Failure::new(failure::LOST, loss + "; the command was stopped"));
            }
            // The release is the last word on whether the lock outlasted the command.
            if let Err(error) = guard.release().await
                && matches!(error.kind(), ErrorKind::Lost(_))
            {
                return Err(Failure::new(failure::LOST, format!("{error}; the command had ended")));
            }
        }
        self.exit(&ending, supervisor)
    }

    fn exit(&self, ending: &Ending, supervisor: &Supervisor<'_>) -> Outcome<Exit> {
        if let (Some(Cause::TimeLimit), Some(limit)) = (ending.cause, self.at_most) {
            let limit = humantime::format_duration(limit);
            let message = format!("--at-most {limit} was reached; the command was stopped");
            return Err(Failure::new(failure::TIME_LIMIT, message));
        }
        let interrupted = ending.signal() == Some(Signal::SIGINT as i32);
        Ok(match supervisor.interrupt() {
            Some(ours) if interrupted && ours.from_terminal => {
                Exit::Interrupted { whole_group: false }
            }
            // Ctrl-C went to the command alone, so the script around us has yet to hear of it.
            None if interrupted && ending.had_terminal => Exit::Interrupted { whole_group: true },
            _ => Exit::Status(ending.exit_status()),
        })
    }
}
