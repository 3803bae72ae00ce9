//! From gates to a batch, and from its answers back to the gates.

use std::sync::Arc;
use std::time::Duration;

use super::gate::{Gate, Holding};
use super::grant::Grant;
use super::schedule::{Farewell, Schedule};
use super::table::{Agenda, Table};
use crate::claim::Claim;
use crate::clock::Moment;
use crate::name::Name;
use crate::store::{Acquire, Answer, Answers, Batch, Place};
use crate::{ClaimId, Error, ErrorKind, Mode, Result, Token};

/// The longest time between two looks, in case a wake-up was lost.
const SLOW_LOOK: Duration = Duration::from_secs(1);
/// A first failure that comes sooner than this is a stale connection more often than an outage.
pub(super) const QUICK_FAILURE: Duration = Duration::from_millis(250);

/// A batch on its way.
pub(super) struct Flight {
    pub batch: Batch,
    route: usize,
    sent: Moment,
    /// The grant behind each release.
    grants: Vec<Arc<Grant>>,
    /// The gates that sent no acquire.
    others: Vec<Name>,
}

impl Flight {
    pub fn len(&self) -> usize {
        self.batch.acquires.len() + self.others.len()
    }
}

impl Table {
    /// Starts the looks that are due, and says when the next one is.
    pub fn start_due_looks(&mut self, now: Moment) -> Moment {
        while let Some((&(due, _), name)) = self.agenda.looks.first_key_value() {
            if due > now {
                return due;
            }
            self.with_gate(&name.clone(), now, |gate, agenda, _| agenda.look_now(gate));
        }
        Moment::NEVER
    }

    pub fn take_flight(&mut self, now: Moment) -> Option<Flight> {
        let (route, names) = self.agenda.lanes.take()?;
        let (mut batch, mut grants, mut others) = (Batch::default(), Vec::new(), Vec::new());
        // The names are distinct, so one id serves them all, and a store can write their claims alike.
        let id = ClaimId { client: self.agenda.client, serial: self.agenda.next_serial() as u64 };
        for name in names {
            let Some(gate) = self.gates.get_mut(&name) else { continue };
            for grant in gate.releases.drain(..) {
                if let Some(release) = grant.release(now) {
                    batch.releases.push(release);
                    grants.push(grant);
                }
            }
            if gate.wants_look(now) {
                batch.acquires.extend(gate.look(|terms| Claim { name, id, terms }));
                continue;
            }
            if gate.wants_leave() {
                gate.place = None;
                batch.leaves.push(name.clone());
            }
            others.push(name);
        }
        Some(Flight { batch, route, sent: now, grants, others })
    }

    pub fn land(&mut self, flight: Flight, answers: Answers, now: Moment) {
        self.agenda.lanes.landed(flight.route);
        for (grant, outcome) in flight.grants.iter().zip(answers.releases) {
            self.schedule.released(grant, outcome, now);
        }
        for name in flight.others {
            self.with_gate(&name, now, |gate, _, _| gate.active = false);
        }
        for (acquire, answer) in flight.batch.acquires.into_iter().zip(answers.acquires) {
            let name = acquire.claim.name.clone();
            let meters = match self.gates.get(&name).and_then(|gate| gate.head()) {
                Some(head) => head.meters.clone(),
                None => self.telemetry.meters(&name, now),
            };
            self.with_gate(&name, now, |gate, agenda, schedule| {
                gate.active = false;
                let look = Look { gate, agenda, schedule, acquire, meters, sent: flight.sent, now };
                look.answered(answer);
            });
        }
    }
}

/// A look whose answer has come.
struct Look<'a> {
    gate: &'a mut Gate,
    agenda: &'a mut Agenda,
    schedule: &'a mut Schedule,
    acquire: Acquire,
    meters: Arc<crate::telemetry::Meters>,
    sent: Moment,
    now: Moment,
}

impl Look<'_> {
    fn answered(mut self, answer: Result<Answer>) {
        match answer {
            Ok(Answer::Granted { token, tokens }) => self.granted(token, tokens),
            Ok(Answer::Busy { retry, place }) => self.busy(retry, place),
            Err(error) => {
                if error.outcome_unknown() {
                    self.give_back();
                }
                self.failed(error);
            }
        }
    }

    /// Whether the task that is first now would have sent this same look.
    fn suits_head(&self) -> bool {
        self.gate.head().is_some_and(|head| {
            head.want.terms == self.acquire.claim.terms
                && head.want.replaces == self.acquire.replaces
        })
    }

    fn granted(mut self, token: Token, tokens: u32) {
        let lease = self.acquire.claim.terms.lease;
        let until = self.sent + lease.saturating_sub(self.agenda.store.margin(lease));
        if self.now >= until {
            self.give_back();
            return self.failed(Error::unavailable("its answer took longer than the lease"));
        }
        let served = self.acquire.place.and(self.gate.place);
        if served.is_some() {
            self.gate.place = None;
        }
        if !self.suits_head() {
            return self.give_back();
        }
        let Self { gate, agenda, schedule, acquire, meters, sent, now } = self;
        let at_most = gate.head().and_then(|head| head.want.at_most);
        let inherited = gate.head().map_or(Moment::NEVER, |head| head.want.limit);
        let limit = at_most.map_or(inherited, |at_most| now + at_most);
        let mode = acquire.claim.terms.mode;
        let grant = Arc::new(Grant::new(acquire.claim, meters, now, until, limit));
        if acquire.replaces.is_some() {
            grant.mark_used();
        }
        schedule.renew_after(&grant, sent);
        if let Some(old) = gate.holding.take_if(|old| Some(old.grant.claim.id) == acquire.replaces)
        {
            schedule.forget(&old.grant, now);
        }
        gate.failure = None;
        gate.answer_head(Ok((grant.clone(), token)));
        agenda.look_now(gate);

        if mode == Mode::Exclusive {
            // Turns last long enough to outweigh the two round trips of a hand-over.
            let turns =
                ((now - sent) * 16).clamp(Duration::from_millis(2), Duration::from_millis(50));
            let tokens = if at_most.is_some() { 1 } else { tokens };
            let spare = token.get() + 1..token.get() + u64::from(tokens);
            gate.holding = Some(Holding { grant, spare, turns_end: now + turns });
        } else if let (Mode::Shared, Some(Place { rank: Some(rank), .. })) = (mode, served) {
            // Readers that waited together enter together, rather than one between any two writers.
            if gate.rank_shared_until == 0 {
                gate.rank_shared_until = agenda.next_serial();
            }
            match gate.head() {
                Some(next)
                    if next.want.terms.mode == mode && next.serial < gate.rank_shared_until =>
                {
                    gate.place = Some(Place { rank: Some(rank), misses: 0 });
                }
                _ => gate.rank_shared_until = 0,
            }
        }
    }

    /// Releases a claim that the store has, or may have, and that no task will get.
    fn give_back(&mut self) {
        let (claim, meters) = (self.acquire.claim.clone(), self.meters.clone());
        let grant = Arc::new(Grant::new(claim, meters, self.now, Moment::NEVER, Moment::NEVER));
        if self.acquire.replaces.is_some() {
            grant.mark_used();
        }
        self.schedule.release(&grant, Farewell::Unused, self.now);
        self.gate.releases.push(grant);
    }

    fn busy(mut self, retry: Duration, place: Place) {
        if self.acquire.replaces.is_some() {
            // A minority of Redlock's nodes may have made the swap.
            self.give_back();
        }
        if self.acquire.place.is_some() {
            self.gate.place = Some(place);
        }
        self.gate.failure = None;
        let (name, suits) = (&self.acquire.claim.name, self.suits_head());
        if !suits {
            return;
        }
        if self.acquire.replaces.is_some() {
            return self.gate.answer_head(Err(Error::busy(name)));
        }
        self.gate.fail_impatient(self.gate.looks, || Error::busy(name));
        let unplaced = self.acquire.place.is_none();
        if !(self.gate.woken || unplaced || self.gate.has_impatient() || !self.suits_head()) {
            // Often enough to keep the place, which lasts one lease.
            let slow = self.jitter(SLOW_LOOK.min(self.acquire.claim.terms.lease / 3));
            self.look_after(retry.min(slow));
        }
    }

    fn failed(mut self, error: Error) {
        if error.kind() != ErrorKind::Unavailable {
            // Waiting does not mend it. The tasks behind the head may have asked for something else.
            if self.suits_head() {
                self.gate.answer_head(Err(error));
            }
            return;
        }
        let failures = self.gate.failure.take().map_or(1, |(_, failures)| failures + 1);
        if failures == 1 && self.now - self.sent < QUICK_FAILURE {
            self.gate.failure = Some((error, failures));
            return;
        }
        self.gate.fail_impatient(u64::MAX, || error.clone());
        if self.gate.head().is_some() {
            if failures == 2 {
                tracing::warn!(name = ?self.acquire.claim.name, "still waiting: {error}");
            }
            self.gate.failure = Some((error, failures));
            let pause = self.jitter(Duration::from_millis(5 << failures.min(6)));
            self.look_after(pause);
        }
    }

    fn jitter(&mut self, most: Duration) -> Duration {
        most.mul_f32(0.5 + self.agenda.random.f32() / 2.0)
    }

    fn look_after(&mut self, pause: Duration) {
        self.agenda.look_at(&self.acquire.claim.name, self.gate, self.now + pause);
    }
}
