//! The keeper process. It has one thread, talks to no store, and waits for nothing but its next
//! deadline, so whatever becomes of the supervisor, the command ends in time.

use std::io;
use std::os::fd::AsFd;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::task::Poll;

use serde::{Deserialize, Serialize};

use super::Args;
use super::command::{self, Grants};
use super::countdown::{Cause, Countdown, Deadline};
use super::family::{self, Family};
use super::link::{Link, Order, Report};
use crate::failure::{self, Failure};
use crate::sys::{self, Alarm, Moment, Pid, Signal, Signals, Terminal};

#[derive(Default, Serialize, Deserialize)]
pub struct Ending {
    wait_status: i32,
    pub cause: Option<Cause>,
    pub had_terminal: bool,
}

impl Ending {
    pub fn signal(&self) -> Option<i32> {
        ExitStatus::from_raw(self.wait_status).signal()
    }

    /// As a shell gives it.
    pub fn exit_status(&self) -> u8 {
        let code = ExitStatus::from_raw(self.wait_status).code();
        code.unwrap_or_else(|| 128 + self.signal().unwrap_or_default()) as u8
    }
}

struct Keeper<'a> {
    args: &'a Args,
    link: Link,
    signals: &'a Signals,
    terminal: Option<&'a Terminal>,
    alarm: Alarm,
}

/// The whole life of the keeper process.
pub fn main(args: &Args, link: Link, signals: &Signals, terminal: Option<&Terminal>) -> u8 {
    signals.block_all();
    // `pkill -9 fencelock` must not take the keeper too.
    sys::rename(c"lock-keeper");
    sys::adopt_orphans();
    let kept =
        Alarm::new().and_then(|alarm| Keeper { args, link, signals, terminal, alarm }.keep());
    kept.map_or_else(|error| Failure::from(error).report(), |()| 0)
}

impl Keeper<'_> {
    fn keep(mut self) -> io::Result<()> {
        let (grants, deadline, lend_terminal) = loop {
            match self.link.receive() {
                Poll::Ready(Some(Order::Start { grants, deadline, lend_terminal })) => {
                    break (grants, deadline, lend_terminal);
                }
                Poll::Ready(_) => return Ok(()),
                Poll::Pending => self.alarm.sleep(Moment::MAX, &[self.link.as_fd()]),
            }
        };
        // In the background the modes are those of the shell's line editor.
        let modes = self.terminal.filter(|it| it.is_home()).and_then(Terminal::modes);
        let group = self.start(&grants, deadline, lend_terminal)?;
        let mut ending = self.watch(group, deadline);

        // The foreground can also be a job of a shell that was the command.
        let abandoned = |it: Pid| it == group || !sys::group_exists(it);
        if let Some(terminal) = self.terminal.filter(|it| it.foreground().is_some_and(abandoned)) {
            ending.had_terminal = true;
            // An editor that was killed could not undo its raw mode.
            if let Some(modes) = modes.filter(|_| ending.signal().is_some()) {
                terminal.set_modes(&modes);
            }
            terminal.take_home();
        }
        self.link.send(&Report::Ended(ending));
        Ok(())
    }

    /// Forks without waiting for the `exec`, which can hang on a network file system.
    fn start(&self, grants: &Grants, deadline: Deadline, lend_terminal: bool) -> io::Result<Pid> {
        let keeper = Pid::this();
        sys::fork_group(|| {
            if !sys::die_with(keeper) || sys::now() >= deadline.term {
                return failure::LOST;
            }
            // From here, so that the supervisor knows the group even if the keeper dies now.
            self.link.offer(&Report::Started(Pid::this().as_raw()));
            if let Some(terminal) = self.terminal.filter(|_| lend_terminal) {
                terminal.lend(Pid::this());
            }
            command::exec(self.args, grants, self.signals).report()
        })
    }

    /// Returns when the whole family has gone.
    fn watch(&mut self, command: Pid, deadline: Deadline) -> Ending {
        let Args { at_most, kill_after, .. } = *self.args;
        let mut countdown = Countdown::new(sys::now(), deadline, at_most, kill_after);
        let mut family = Family::new(command, true);
        let (mut ended, mut supervised) = (None, true);
        loop {
            let mut forward = Vec::new();
            while supervised && let Poll::Ready(order) = self.link.receive() {
                match order {
                    Some(Order::Deadline(deadline)) => countdown.lock = deadline,
                    Some(Order::Signal(signal)) => forward.extend(Signal::try_from(signal)),
                    _ => {
                        supervised = false;
                        countdown.lock = Deadline { term: Moment::ZERO, kill: Moment::ZERO };
                    }
                }
            }
            while self.signals.take().is_some() {}
            while let Some((pid, status)) = sys::reap() {
                match status.stopped_signal() {
                    _ if pid != command || ended.is_some() => {}
                    Some(signal) => self.link.offer(&Report::Stopped(signal)),
                    None => {
                        ended = Some(status);
                        countdown.command_ended(sys::now());
                    }
                }
            }
            // The clock is read last: an end counts as in time only if it was seen in time.
            let finished = ended.filter(|_| family.is_gone());
            let now = sys::now();
            let due = countdown.step(now);
            if let Some(status) = finished {
                let (wait_status, cause) = (status.into_raw(), countdown.cause);
                return Ending { wait_status, cause, had_terminal: false };
            }
            if let Some(signal) = due {
                family.signal_all(signal);
            }
            // A stopped process acts on TERM only when it runs again.
            if due == Some(Signal::SIGTERM) {
                family.signal_all(Signal::SIGCONT);
            }
            // After the deadline's signal, so that a late CONT wakes nothing.
            forward.into_iter().for_each(|signal| family.signal_group(signal));

            let polling = ended.is_some() || due == Some(Signal::SIGKILL);
            let until =
                countdown.next(now).min(if polling { now + family::POLL } else { Moment::MAX });
            let inputs = [self.signals.as_fd(), self.link.as_fd()];
            self.alarm.sleep(until, if supervised { &inputs } else { &inputs[..1] });
        }
    }
}
