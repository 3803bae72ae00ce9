//! The command and all that it has started.
//!
//! That is its process group, and also the descendants that have moved to other groups of the same
//! session, as `timeout` and a shell's jobs do. Only `setsid` leaves the family.

use std::time::Duration;

use crate::sys::{self, Pid, Process, Signal};

/// How often to look for the end of members that are not our children.
pub const POLL: Duration = Duration::from_millis(20);

pub struct Family {
    /// Forgotten once seen empty, as its id may then be reused.
    group: Option<Pid>,
    /// Whether all our descendants come from the command.
    all_descendants: bool,
    killed: bool,
}

impl Family {
    pub fn new(group: Pid, all_descendants: bool) -> Self {
        Self { group: Some(group), all_descendants, killed: false }
    }

    fn members(&self) -> Option<Vec<Process>> {
        self.all_descendants.then(sys::descendants).flatten()
    }

    pub fn signal_group(&self, signal: Signal) {
        self.group.inspect(|group| sys::signal_group(*group, signal));
    }

    pub fn signal_all(&mut self, signal: Signal) {
        self.killed |= signal == Signal::SIGKILL;
        self.signal_group(signal);
        let members = self.members().into_iter().flatten();
        for stray in members.filter(|member| Some(member.group) != self.group) {
            sys::signal_process(stray.pid, signal);
        }
    }

    /// Call it after reaping the command, and after every reap from then on.
    pub fn is_gone(&mut self) -> bool {
        self.group = self.group.filter(|group| sys::group_exists(*group));
        if self.group.is_none() && !sys::has_children() {
            return true;
        }
        match self.members() {
            // A scan can miss a member that forks and exits. After KILL, what keeps the group in
            // being is a zombie whose parent has left the session.
            Some(members) => members.is_empty() && (self.group.is_none() || self.killed),
            None => self.group.is_none(),
        }
    }
}
