//! Makes two process groups, ours and the command's, act as one job of the user's shell.
//!
//! Only one group can have the terminal. The command gets it at the start, unless we are in a
//! pipeline, where a pager may want it. From then on it goes to whichever side reaches for it: the
//! kernel stops that side with SIGTTIN or SIGTTOU, and we hand it over and continue it.

use std::io::{self, IsTerminal};

use fencelock::Held;

use super::supervisor::Keeper;
use crate::output;
use crate::sys::Signal::{self, SIGCONT, SIGHUP, SIGTSTP, SIGTTIN, SIGTTOU};
use crate::sys::{self, Pid, Signals, Terminal};

pub struct JobControl<'a> {
    terminal: Option<&'a Terminal>,
    signals: &'a Signals,
    held: Option<&'a Held>,
    /// The command's.
    pub group: Option<Pid>,
    command_wants_terminal: bool,
    /// We passed on a stop signal, and stop when the command has.
    stopping: bool,
    hung_up: bool,
}

impl<'a> JobControl<'a> {
    pub fn new(
        terminal: Option<&'a Terminal>,
        signals: &'a Signals,
        held: Option<&'a Held>,
    ) -> Self {
        let command_wants_terminal = terminal.is_some()
            && io::stdin().is_terminal()
            && !sys::is_pipe(io::stdout())
            && !sys::is_pipe(io::stderr());
        Self {
            terminal,
            signals,
            held,
            group: None,
            command_wants_terminal,
            stopping: false,
            hung_up: false,
        }
    }

    /// Whether the terminal is ours to lend, and wanted.
    pub fn lends(&self) -> bool {
        self.command_wants_terminal && self.terminal.is_some_and(Terminal::is_home)
    }

    /// Returns whether the command had it.
    pub fn take_terminal_home(&self) -> bool {
        let lent = self.terminal.filter(|it| self.group.is_some() && it.foreground() == self.group);
        lent.map(Terminal::take_home).is_some()
    }

    pub fn resume(&mut self, keeper: &Keeper) {
        self.stopping = false;
        if let (true, Some(terminal), Some(group)) = (self.lends(), self.terminal, self.group) {
            terminal.lend(group);
        }
        keeper.forward(SIGCONT);
    }

    /// Our own group got a stop signal.
    pub fn asked_to_stop(&mut self, signal: Signal, keeper: &Keeper) {
        if signal != SIGTSTP && self.take_terminal_home() {
            self.command_wants_terminal = false;
            sys::signal_group(Pid::from_raw(0), SIGCONT);
        } else {
            self.stopping = true;
            keeper.forward(SIGTSTP);
        }
    }

    pub fn command_stopped(&mut self, signal: i32, keeper: &Keeper) {
        let had_terminal = self.take_terminal_home();
        match (Signal::try_from(signal), self.terminal) {
            (Ok(signal @ (SIGTTIN | SIGTTOU)), Some(terminal)) => {
                self.command_wants_terminal = true;
                if terminal.is_home() {
                    self.resume(keeper);
                } else if !self.suspend(signal, true) && !std::mem::replace(&mut self.hung_up, true)
                {
                    // No shell is left to continue us. The kernel does this to an orphaned job.
                    keeper.forward(SIGHUP);
                    keeper.forward(SIGCONT);
                }
            }
            // Somebody has paused the command alone. It keeps its lock.
            _ if !had_terminal && !self.stopping => {}
            _ => {
                let stopped = self.suspend(SIGTSTP, had_terminal);
                if !stopped {
                    self.resume(keeper);
                }
            }
        }
    }

    /// Stops until SIGCONT, which is then queued. False if we cannot be stopped.
    fn suspend(&self, signal: Signal, whole_group: bool) -> bool {
        if let (Some(held), true) = (self.held, io::stderr().is_terminal()) {
            output::say(&format!(
                "a stopped job cannot renew {:?}; resume it at once, or the command is ended",
                held.name()
            ));
        }
        sys::raise(signal, whole_group);
        self.signals.was_continued()
    }
}
