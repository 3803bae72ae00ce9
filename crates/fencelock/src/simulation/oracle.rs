//! The promises, checked with a view of every process at the same instant.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::node::DRIFT;
use super::plan::{Plan, Scenario, ms};
use super::process::Process;
use super::world::World;
use crate::{ClaimId, Held, Loss, Mode, Ticket, Token};

/// How late a timer may fire.
const SLACK: Duration = ms(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Promise {
    Exclusion,
    LossNotice,
    RisingTokens,
    NoGhost,
    Fairness,
    BoundedMemory,
    /// With the store in reach and the process running, a lock is not lost.
    Renewal,
    HoldAtMost,
    HoldAtLeast,
    NoPanic,
}

#[derive(Clone)]
pub struct Violation {
    pub promise: Promise,
    what: String,
}

impl fmt::Debug for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} {}", self.promise, self.what)
    }
}

#[derive(Default)]
struct History {
    /// The guards that may still be valid.
    live: Vec<Held>,
    highest: Option<Token>,
    highest_exclusive: Option<Token>,
    /// What `hold_at_least` has promised: by which claim, in which mode, until when.
    min_holds: Vec<(ClaimId, Mode, Duration)>,
}

/// A process in the contention scenario.
#[derive(Clone, Default)]
struct Contender {
    waiting: usize,
    last_claim: Option<ClaimId>,
    /// For each other process, how many of its places were served while this one waited.
    overtaken: BTreeMap<usize, usize>,
    /// How many of its waiting tasks were waiting when its latest place was served.
    waited_together: usize,
}

pub struct Oracle {
    names: BTreeMap<String, History>,
    contenders: Vec<Contender>,
    /// When each claim was first sent.
    pub sent: BTreeMap<ClaimId, Duration>,
    data_was_lost: bool,
    tokens_may_fall: bool,
    pub last_traffic: Duration,
    pub guards: u64,
    pub losses: u64,
    /// The first violation, as later ones may only follow from it.
    pub violation: Option<Violation>,
}

impl Oracle {
    pub fn new(plan: &Plan) -> Self {
        Self {
            names: BTreeMap::new(),
            contenders: vec![Contender::default(); plan.processes],
            sent: BTreeMap::new(),
            data_was_lost: false,
            tokens_may_fall: false,
            last_traffic: Duration::ZERO,
            guards: 0,
            losses: 0,
            violation: None,
        }
    }

    pub fn fail(&mut self, promise: Promise, now: Duration, what: fmt::Arguments<'_>) {
        self.violation
            .get_or_insert_with(|| Violation { promise, what: format!("at {now:?}: {what}") });
    }

    pub fn note_traffic(&mut self, now: Duration) {
        self.last_traffic = now;
    }

    /// A server that loses its data cannot keep `hold_at_least`. If its clock is behind the last
    /// token, tokens may also fall.
    pub fn excuse_lost_data(&mut self, clock_is_behind: bool) {
        self.data_was_lost = true;
        self.tokens_may_fall |= clock_is_behind;
    }

    pub fn begin_wait(&mut self, process: usize) {
        self.contenders[process].waiting += 1;
    }

    /// From now on the guard's claims keep only writers out.
    pub fn begin_downgrade(&mut self, guard: &Held) {
        for held in guard.each() {
            let history = self.names.entry(held.name().into()).or_default();
            for (_, mode, _) in history.min_holds.iter_mut().filter(|it| it.0 == held.claim()) {
                *mode = Mode::Shared;
            }
        }
    }

    /// A ticket keeps others out as `hold_at_least` does.
    pub fn note_ticket(&mut self, ticket: &Ticket, ttl: Duration) {
        for (name, claim) in &ticket.claims {
            let until = self.end_of_hold(*claim, ttl);
            let history = self.names.entry(name.to_string()).or_default();
            history.min_holds.push((*claim, ticket.mode, until));
        }
    }

    /// From now on the ticket may be used up.
    pub fn begin_resume(&mut self, ticket: &Ticket) {
        for (name, claim) in &ticket.claims {
            let history = self.names.entry(name.to_string()).or_default();
            history.min_holds.retain(|(other, ..)| other != claim);
        }
    }

    fn end_of_hold(&self, claim: ClaimId, at_least: Duration) -> Duration {
        (self.sent[&claim] + at_least.div_f64(1.0 + DRIFT)).saturating_sub(ms(1))
    }

    /// Returns the promise that a new guard breaks, if any. A guard is valid without a gap, so any
    /// overlap shows when the later one starts.
    fn check_start(&mut self, held: &Held, at_least: Duration, now: Duration) -> Option<Promise> {
        let (mode, token) = (held.mode(), Some(held.token()));
        let until = self.end_of_hold(held.claim(), at_least);
        let history = self.names.entry(held.name().into()).or_default();
        history.live.retain(|other| other.check().is_ok());
        history.min_holds.retain(|(.., until)| now < *until && !self.data_was_lost);
        let has_room = |others: &mut dyn Iterator<Item = Mode>| match mode {
            Mode::Exclusive => others.count() == 0,
            Mode::Shared => others.filter(|other| *other != mode).count() == 0,
            Mode::Permits(permits) => others.count() < permits as usize,
        };
        let exclusive = mode == Mode::Exclusive;
        let floor = if exclusive { history.highest } else { history.highest_exclusive };
        let broken = if !has_room(&mut history.live.iter().map(Held::mode)) {
            Some(Promise::Exclusion)
        } else if token <= floor && !self.tokens_may_fall {
            Some(Promise::RisingTokens)
        } else if !has_room(&mut history.min_holds.iter().map(|(_, mode, _)| *mode)) {
            Some(Promise::HoldAtLeast)
        } else {
            None
        };
        history.live.push(held.clone());
        history.highest = history.highest.max(token);
        history.highest_exclusive = history.highest_exclusive.max(token.filter(|_| exclusive));
        history.min_holds.push((held.claim(), mode, until));
        self.guards += 1;
        broken
    }

    /// A waiting process may see another be served in the place that was under way, and in one more.
    /// A place serves the tasks that were waiting at its first grant, and any that share a claim
    /// with one of those.
    fn overtakes(&mut self, process: usize, held: &Held) -> bool {
        let me = &mut self.contenders[process];
        me.waiting -= 1;
        me.overtaken.clear();
        let has_waited_too = me.waited_together > 0;
        me.waited_together -= usize::from(has_waited_too);
        if me.last_claim.replace(held.claim()) == Some(held.claim()) || has_waited_too {
            return false;
        }
        me.waited_together = me.waiting;
        let others = self.contenders.iter_mut().enumerate();
        others.filter(|(index, other)| *index != process && other.waiting > 0).any(|(_, other)| {
            let had = other.overtaken.entry(process).or_default();
            *had += 1;
            *had > 2
        })
    }
}

impl World {
    /// Checks a new guard, and watches it to its end. `limit` is when `hold_at_most` is over.
    pub fn check_guard(
        self: &Arc<Self>,
        process: &Arc<Process>,
        guard: &Held,
        at_least: Duration,
        limit: Duration,
    ) {
        self.note(format_args!("p{} holds {guard:?} as {:?}", process.index, guard.mode()));
        if self.plan.scenario == Scenario::Contention
            && self.oracle().overtakes(process.index, guard)
        {
            self.report_violation(
                Promise::Fairness,
                format_args!("{guard:?} overtakes once too often"),
            );
        }
        for held in guard.each().filter(|held| held.check().is_ok()) {
            let broken = self.oracle().check_start(&held, at_least, self.now());
            if let Some(promise) = broken {
                self.report_violation(promise, format_args!("by {held:?}"));
            }
            tokio::spawn(self.clone().watch(process.clone(), held, limit));
        }
    }

    async fn watch(self: Arc<Self>, process: Arc<Process>, held: Held, limit: Duration) {
        let was_fresh = held.valid_for() > held.lease() / 2;
        let (loss, deadline) = loop {
            let deadline = self.now() + held.valid_for();
            if deadline > limit && held.check().is_ok() {
                self.report_violation(
                    Promise::HoldAtMost,
                    format_args!("{held:?} lasts past {limit:?}"),
                );
            }
            if let Ok(loss) = timeout(held.valid_for() + SLACK, held.lost()).await {
                break (loss, deadline);
            }
        };
        self.note(format_args!("p{} ends {held:?}: {loss:?}", process.index));
        // Unless the watchdog told of the loss, it was this task's own timer that found it.
        let due = match loss {
            Loss::Expired => deadline,
            Loss::HoldLimit => limit,
            _ => self.now(),
        };
        if self.now() >= due + SLACK && !process.was_paused(due) {
            self.report_violation(Promise::LossNotice, format_args!("{held:?} was due at {due:?}"));
        }
        if !matches!(loss, Loss::Released | Loss::HoldLimit) {
            self.oracle().losses += 1;
            if self.plan.scenario != Scenario::AllFaults && was_fresh {
                self.report_violation(Promise::Renewal, format_args!("{held:?}: {loss}"));
            }
        }
        tokio::time::sleep(held.lease() / 4).await;
        if held.check().is_ok() {
            self.report_violation(Promise::LossNotice, format_args!("{held:?} is valid again"));
        }
    }
}
