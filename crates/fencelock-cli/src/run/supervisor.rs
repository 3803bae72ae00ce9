//! The `fencelock` process's side of a run: it passes deadlines and signals to the keeper.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::pin::pin;
use std::time::Duration;

use fencelock::Held;
use tokio::time::sleep;

use super::command::Grants;
use super::countdown::Deadline;
use super::family::{self, Family};
use super::job_control::JobControl;
use super::keeper::{self, Ending};
use super::lease::Lease;
use super::link::{Link, Order, Report};
use super::{Args, Exit};
use crate::failure::{self, Failure, Outcome};
use crate::sys::Signal::{self, *};
use crate::sys::{self, Inbox, Pid, Readable, Received, Signals, Terminal};

pub const SIGNALS: [Signal; 13] = [
    SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGALRM, SIGWINCH, SIGTSTP, SIGTTIN,
    SIGTTOU, SIGCONT, SIGCHLD,
];

/// The keeper process, as its parent sees it. Dropping it dismisses the keeper.
pub struct Keeper {
    /// `None` once reaped.
    pid: Option<Pid>,
    link: Link,
    /// False if we were started by `exec` in a process that had children.
    only_child: bool,
}

impl Keeper {
    pub fn fork(args: &Args, signals: &Signals, terminal: Option<&Terminal>) -> io::Result<Self> {
        let only_child = !sys::has_children();
        let (ours, theirs) = Link::pair()?;
        let mut ours = Some(ours);
        let pid = sys::fork_group(|| {
            // Or else the keeper would never see the link close.
            ours = None;
            keeper::main(args, theirs, signals, terminal)
        })?;
        Ok(Self { pid: Some(pid), link: ours.expect("only the child drops it"), only_child })
    }

    /// Reaps every child, as PID 1 must, and keeps the keeper awake.
    fn reap(&mut self) {
        while let Some((pid, status)) = sys::reap() {
            match status.stopped_signal() {
                _ if Some(pid) != self.pid => {}
                Some(_) => sys::signal_process(pid, SIGCONT),
                None => self.pid = None,
            }
        }
    }

    pub fn forward(&self, signal: Signal) {
        self.link.send(&Order::Signal(signal as i32));
    }

    /// Does the work of a keeper that has died.
    async fn replace(&mut self, group: Pid) {
        let mut family = Family::new(group, self.only_child);
        loop {
            family.signal_all(SIGKILL);
            sleep(family::POLL).await;
            self.reap();
            if family.is_gone() {
                return;
            }
        }
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        self.link.close();
        if let Some(pid) = self.pid {
            sys::signal_process(pid, SIGCONT);
            sys::wait_for(pid);
        }
    }
}

pub struct Supervisor<'a> {
    reports: Readable,
    inbox: Inbox<'a>,
    keeper: Keeper,
    signals: &'a Signals,
    terminal: Option<&'a Terminal>,
    interrupt: Option<Received>,
}

impl<'a> Supervisor<'a> {
    pub fn new(
        keeper: Keeper,
        signals: &'a Signals,
        terminal: Option<&'a Terminal>,
    ) -> io::Result<Self> {
        Ok(Self {
            reports: Readable::new(&keeper.link)?,
            inbox: signals.inbox()?,
            keeper,
            signals,
            terminal,
            interrupt: None,
        })
    }

    pub fn terminal(&self) -> Option<&'a Terminal> {
        self.terminal
    }

    /// The last SIGINT that was forwarded.
    pub fn interrupt(&self) -> Option<Received> {
        self.interrupt
    }

    /// Before the command starts, signals act as they would on any program.
    pub async fn unless_signalled<T>(&mut self, work: impl Future<Output = T>) -> Result<T, Exit> {
        let mut work = pin!(work);
        loop {
            let Received { signal, from_terminal } = tokio::select! {
                biased;
                received = self.inbox.next() => received,
                done = &mut work => return Ok(done),
            };
            match signal {
                SIGCHLD => self.keeper.reap(),
                SIGCONT | SIGWINCH => {}
                SIGTSTP | SIGTTIN | SIGTTOU => sys::raise(signal, false),
                SIGINT if from_terminal => return Err(Exit::Interrupted { whole_group: false }),
                _ => return Err(Exit::Status(128 + signal as u8)),
            }
        }
    }

    /// Has the command run, and returns when it and all that it started have gone.
    pub async fn supervise(
        &mut self,
        grants: Grants,
        held: Option<&Held>,
        kill_after: Duration,
    ) -> Outcome<Ending> {
        sys::adopt_orphans();
        let mut job = JobControl::new(self.terminal, self.signals, held);
        let mut lock = held.map(|held| Lease::new(held, kill_after));
        let deadline = lock.as_ref().map_or(Deadline::NEVER, |lock| lock.deadline);
        self.keeper.link.send(&Order::Start { grants, deadline, lend_terminal: job.lends() });
        loop {
            let link = &mut self.keeper.link;
            let report = self.reports.read(|| link.receive());
            tokio::select! {
                biased;
                report = report => match report {
                    Some(Report::Started(group)) => job.group = Some(Pid::from_raw(group)),
                    Some(Report::Stopped(signal)) => job.command_stopped(signal, &self.keeper),
                    Some(Report::Ended(ending)) => return Ok(ending),
                    None => break,
                },
                Some(deadline) = async { lock.as_mut()?.next_deadline().await } => {
                    self.keeper.link.send(&Order::Deadline(deadline));
                }
                received = self.inbox.next() => self.pass_on(received, &mut job),
            }
        }
        if let Some(group) = job.group {
            self.keeper.replace(group).await;
            job.take_terminal_home();
        }
        Err(Failure::new(
            failure::SYSTEM,
            "the keeper process has died; the command is not running",
        ))
    }

    fn pass_on(&mut self, received: Received, job: &mut JobControl<'_>) {
        let signal = received.signal;
        match signal {
            SIGCHLD => self.keeper.reap(),
            SIGCONT => job.resume(&self.keeper),
            SIGTSTP | SIGTTIN | SIGTTOU => job.asked_to_stop(signal, &self.keeper),
            SIGHUP | SIGINT | SIGQUIT | SIGTERM => {
                self.interrupt = Some(received).filter(|_| signal == SIGINT).or(self.interrupt);
                self.keeper.forward(signal);
                // A stopped command would not act on it.
                self.keeper.forward(SIGCONT);
            }
            _ => self.keeper.forward(signal),
        }
    }
}
