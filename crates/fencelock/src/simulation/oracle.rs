//! The promises, checked by one who sees every process at the same instant.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::node::DRIFT;
use super::plan::{Climate, Plan, ms};
use super::process::Process;
use super::world::World;
use crate::{ClaimId, Held, Loss, Mode, Token};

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
pub struct Breach {
    pub promise: Promise,
    what: String,
}

impl fmt::Debug for Breach {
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
    standing: Vec<(ClaimId, Mode, Duration)>,
}

/// A process in a contest.
#[derive(Clone, Default)]
struct Contender {
    waiting: usize,
    last_claim: Option<ClaimId>,
    /// By process: how much it was granted while this one waited in vain.
    overtaken: BTreeMap<usize, usize>,
}

pub struct Oracle {
    plan: Arc<Plan>,
    names: BTreeMap<String, History>,
    contenders: Vec<Contender>,
    /// When each claim was first sent.
    pub sent: BTreeMap<ClaimId, Duration>,
    data_was_lost: bool,
    tokens_may_fall: bool,
    pub last_traffic: Duration,
    pub guards: u64,
    pub losses: u64,
    /// The first.
    pub breach: Option<Breach>,
}

impl Oracle {
    pub fn new(plan: Arc<Plan>) -> Self {
        Self {
            names: BTreeMap::new(),
            contenders: vec![Contender::default(); plan.processes],
            sent: BTreeMap::new(),
            data_was_lost: false,
            tokens_may_fall: false,
            last_traffic: Duration::ZERO,
            guards: 0,
            losses: 0,
            breach: None,
            plan,
        }
    }

    pub fn fail(&mut self, promise: Promise, now: Duration, what: fmt::Arguments<'_>) {
        self.breach.get_or_insert_with(|| Breach { promise, what: format!("at {now:?}: {what}") });
    }

    pub fn hear_traffic(&mut self, now: Duration) {
        self.last_traffic = now;
    }

    /// The exceptions to `hold_at_least` and to rising tokens.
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
            for (_, mode, _) in history.standing.iter_mut().filter(|it| it.0 == held.claim()) {
                *mode = Mode::Shared;
            }
        }
    }

    /// A guard is valid from its start without a gap, so any overlap shows at a start.
    fn admit(&mut self, held: &Held, at_least: Duration, now: Duration) -> Option<Promise> {
        let (mode, token) = (held.mode(), Some(held.token()));
        let history = self.names.entry(held.name().into()).or_default();
        history.live.retain(|other| other.check().is_ok());
        history.standing.retain(|(.., until)| now < *until && !self.data_was_lost);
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
        } else if !has_room(&mut history.standing.iter().map(|(_, mode, _)| *mode)) {
            Some(Promise::HoldAtLeast)
        } else {
            None
        };
        history.live.push(held.clone());
        history.highest = history.highest.max(token);
        history.highest_exclusive = history.highest_exclusive.max(token.filter(|_| exclusive));
        let until = self.sent[&held.claim()] + at_least.div_f64(1.0 + DRIFT);
        history.standing.push((held.claim(), mode, until.saturating_sub(ms(1))));
        self.guards += 1;
        broken
    }

    /// A waiting process may see another have the turn that was under way, and one more. A turn is
    /// one exclusive claim, or a shared one for each task.
    fn overtakes(&mut self, process: usize, held: &Held) -> bool {
        let me = &mut self.contenders[process];
        me.waiting -= 1;
        me.overtaken.clear();
        if me.last_claim.replace(held.claim()) == Some(held.claim()) {
            return false;
        }
        let turn = self.plan.tasks;
        let others = self.contenders.iter_mut().enumerate();
        others.filter(|(index, other)| *index != process && other.waiting > 0).any(|(_, other)| {
            let had = other.overtaken.entry(process).or_default();
            *had += if held.mode() == Mode::Exclusive { turn } else { 1 };
            *had > 2 * turn
        })
    }
}

impl World {
    /// Checks a new guard, and watches it to its end. `limit` is when `hold_at_most` is over.
    pub fn see_guard(
        self: &Arc<Self>,
        process: &Arc<Process>,
        guard: &Held,
        at_least: Duration,
        limit: Duration,
    ) {
        self.note(format_args!("p{} holds {guard:?} as {:?}", process.index, guard.mode()));
        if self.plan.climate == Climate::Contest && self.oracle().overtakes(process.index, guard) {
            self.breach(Promise::Fairness, format_args!("{guard:?} overtakes once too often"));
        }
        for held in guard.each().filter(|held| held.check().is_ok()) {
            let broken = self.oracle().admit(&held, at_least, self.now());
            if let Some(promise) = broken {
                self.breach(promise, format_args!("by {held:?}"));
            }
            tokio::spawn(self.clone().watch(process.clone(), held, limit));
        }
    }

    async fn watch(self: Arc<Self>, process: Arc<Process>, held: Held, limit: Duration) {
        let was_fresh = held.valid_for() > held.lease() / 2;
        let (loss, deadline) = loop {
            let deadline = self.now() + held.valid_for();
            if deadline > limit && held.check().is_ok() {
                self.breach(Promise::HoldAtMost, format_args!("{held:?} lasts past {limit:?}"));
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
            self.breach(Promise::LossNotice, format_args!("{held:?} was due at {due:?}"));
        }
        if !matches!(loss, Loss::Released | Loss::HoldLimit) {
            self.oracle().losses += 1;
            if self.plan.climate != Climate::Storm && was_fresh {
                self.breach(Promise::Renewal, format_args!("{held:?}: {loss}"));
            }
        }
        tokio::time::sleep(held.lease() / 4).await;
        if held.check().is_ok() {
            self.breach(Promise::LossNotice, format_args!("{held:?} is valid again"));
        }
    }
}
