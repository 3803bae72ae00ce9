//! One simulated server: ledgers, a token counter and a clock of its own.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::plan::{Plan, Safeguard, ms};
use crate::claim::ClientId;
use crate::name::Name;
use crate::store::ledger::{Ledger, micros};
use crate::store::{Acquire, Answer, Answers, Batch, Identity, Release, Renew, Renewal};
use crate::{ClaimId, Error, Result, Token};

const WINDOW: Duration = ms(50);
const EPOCH: u64 = 1_800_000_000_000_000;
/// How much faster or slower than the clients' clocks a node's may run. The margin allows 5%.
pub const DRIFT: f64 = 0.045;

pub struct Node {
    plan: Arc<Plan>,
    offset: u64,
    rate: f64,
    /// On its own clock.
    now: u64,
    grants_from: u64,
    pub counter: u64,
    pub down: bool,
    ledgers: BTreeMap<Name, Ledger>,
    /// Without a queue, those who hear of a release.
    listeners: BTreeSet<(Name, ClientId)>,
    /// Wake-ups to be sent.
    pub outbox: Vec<(Name, ClientId)>,
}

impl Node {
    pub fn new(plan: &Arc<Plan>, random: &mut fastrand::Rng) -> Self {
        Self {
            plan: plan.clone(),
            offset: EPOCH + random.u64(..=micros(plan.skew)),
            rate: 1.0 + DRIFT * [-1.0, 0.0, 1.0, random.f64()][random.usize(..4)],
            now: 0,
            grants_from: 0,
            counter: 0,
            down: false,
            ledgers: BTreeMap::new(),
            listeners: BTreeSet::new(),
            outbox: Vec::new(),
        }
    }

    /// Sets its clock from the true time.
    pub fn at(&mut self, time: Duration) -> &mut Self {
        self.now = self.offset + micros(time.mul_f64(self.rate));
        self
    }

    /// Loses all data, and returns what its clock will read when the grace is over.
    pub fn restart_empty(&mut self) -> u64 {
        let over = self.now + micros(self.plan.lease);
        self.grants_from = if self.plan.has(Safeguard::RestartGrace) { over } else { 0 };
        self.counter = 0;
        self.ledgers.clear();
        over
    }

    fn check_grace(&self) -> Result<()> {
        match self.now < self.grants_from {
            true => Err(Error::unavailable("it has just started").changed_nothing()),
            false => Ok(()),
        }
    }

    fn update<T>(&mut self, name: &Name, change: impl FnOnce(&mut Ledger, &mut u64) -> T) -> T {
        let ledger = self.ledgers.entry(name.clone()).or_default();
        ledger.advance(self.now);
        let result = change(ledger, &mut self.counter);
        self.outbox.extend(ledger.call_head(self.now).map(|client| (name.clone(), client)));
        result
    }

    pub fn apply(&mut self, who: &Identity, batch: &Batch) -> Answers {
        for name in &batch.leaves {
            self.update(name, |ledger, _| ledger.leave(who.client));
        }
        let mut answers = Answers::default();
        for release in &batch.releases {
            answers.releases.push(Ok(self.release(release)));
            self.outbox.extend(self.listeners.extract_if(.., |(name, _)| *name == release.name));
        }
        answers.acquires.extend(batch.acquires.iter().map(|acquire| self.acquire(who, acquire)));
        answers
    }

    pub fn release(&mut self, release: &Release) -> bool {
        let (now, off) = (self.now, self.plan.off);
        self.update(&release.name, |ledger, _| match off {
            Some(Safeguard::Release) => true,
            Some(Safeguard::ClaimId) => ledger.holders.pop().is_some(),
            _ => ledger.release(now, release),
        })
    }

    fn acquire(&mut self, who: &Identity, acquire: &Acquire) -> Result<Answer> {
        self.check_grace()?;
        let (now, mut acquire) = (self.now, acquire.clone());
        if self.plan.is_redlock() || !self.plan.has(Safeguard::Queue) {
            let listener = acquire.place.take().map(|_| (acquire.claim.name.clone(), who.client));
            self.listeners.extend(listener);
        }
        if !self.plan.has(Safeguard::Expiry) {
            acquire.claim.terms.at_least = Duration::from_secs(86_400);
        }
        let floor = if self.plan.has(Safeguard::ClockFloor) { now } else { 0 };
        self.update(&acquire.claim.name, |ledger, counter| {
            ledger.acquire(now, who, &acquire, WINDOW, || {
                let last = floor.max(*counter);
                *counter = last + u64::from(acquire.tokens);
                Ok((Token(last + 1), acquire.tokens))
            })
        })
    }

    pub fn renew(&mut self, renew: &Renew) -> Result<Renewal> {
        let now = self.now;
        match self.update(&renew.claim.name, |ledger, _| ledger.renew(now, renew)) {
            Renewal::Gone if self.plan.is_redlock() => self.check_grace().map(|()| Renewal::Gone),
            renewal => Ok(renewal),
        }
    }

    pub fn seal(&mut self, acquire: &Acquire, last: Token) -> bool {
        if self.plan.has(Safeguard::RoundTwo) {
            self.counter = self.counter.max(last.get());
        }
        self.has(&acquire.claim.name, acquire.claim.id)
    }

    /// Has the name's holders told, at their next renewal, to stop.
    pub fn revoke(&mut self, name: &Name) {
        let now = self.now;
        self.update(name, |ledger, _| ledger.revoke(now, crate::Revoke::Gracefully));
    }

    pub fn has(&self, name: &Name, claim: ClaimId) -> bool {
        let mut holders = self.ledgers.get(name).into_iter().flat_map(|ledger| &ledger.holders);
        holders.any(|holder| holder.id == claim && holder.until > self.now)
    }

    /// Whether a claim or a place has yet to lapse.
    pub fn keeps_anything(&self) -> bool {
        self.ledgers.values().any(|ledger| ledger.expiry().is_some_and(|end| end > self.now))
    }
}
