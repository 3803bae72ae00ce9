//! One name inside one client: its local queue, its turns, and its place in the store's queue.
//!
//! Tasks queue here in order of arrival, and only the head is shown to the store, so the store's
//! load does not grow with their number. A gate has at most one batch in flight, which keeps its
//! releases ahead of its next acquire on any store.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use tokio::sync::oneshot;

use super::grant::Grant;
use crate::claim::{Claim, Terms};
use crate::clock::Moment;
use crate::store::{Acquire, Place};
use crate::telemetry::Meters;
use crate::{ClaimId, Error, Mode, Result, Token};

/// The most holders that one grant serves before it goes back to the store.
const TURNS: u32 = 128;

/// What a task asks for.
#[derive(Clone, Debug)]
pub(crate) struct Want {
    pub terms: Terms,
    pub at_most: Option<Duration>,
    /// When the `hold_at_most` that a downgrade inherits is over.
    pub limit: Moment,
    /// The exclusive claim that a downgrade gives up.
    pub replaces: Option<ClaimId>,
}

impl Want {
    fn takes_turns(&self) -> bool {
        self.terms.mode == Mode::Exclusive
            && self.terms.at_least.is_zero()
            && self.at_most.is_none()
    }
}

pub(super) type Ticket = (Arc<Grant>, Token);

pub(super) struct Waiter {
    /// Rises along the queue.
    pub serial: i64,
    pub want: Want,
    pub meters: Arc<Meters>,
    /// Set when its wait is over: the number of the look whose answer decides.
    pub last_look: Option<u64>,
    pub reply: oneshot::Sender<Result<Ticket>>,
}

/// An exclusive grant that a task of this client holds.
pub(super) struct Holding {
    pub grant: Arc<Grant>,
    /// The tokens left for further turns.
    pub spare: std::ops::Range<u64>,
    pub turns_end: Moment,
}

#[derive(Default)]
pub(super) struct Gate {
    waiters: VecDeque<Waiter>,
    /// How many waiters have a `last_look`.
    impatient: usize,
    pub holding: Option<Holding>,
    pub releases: SmallVec<[Arc<Grant>; 1]>,
    /// Set while the store may have a place for this client.
    pub place: Option<Place>,
    /// Readers up to this serial were waiting when the place was served, and share its rank.
    pub rank_shared_until: i64,
    /// When to look again. With `None` the head looks as soon as it can.
    pub next_look: Option<(Moment, i64)>,
    /// A wake-up came after the look in flight was sent.
    pub woken: bool,
    pub looks: u64,
    /// In a lane, or in flight.
    pub active: bool,
    /// The last look's error, and how many in a row have failed.
    pub failure: Option<(Error, u32)>,
}

impl Gate {
    pub fn head(&self) -> Option<&Waiter> {
        self.waiters.front()
    }

    pub fn push(&mut self, waiter: Waiter) {
        match waiter.want.replaces {
            Some(_) => self.waiters.push_front(waiter),
            None => self.waiters.push_back(waiter),
        }
    }

    fn position(&self, serial: i64) -> Option<usize> {
        self.waiters.binary_search_by_key(&serial, |waiter| waiter.serial).ok()
    }

    pub fn remove(&mut self, serial: i64) -> Option<Waiter> {
        let waiter = self.waiters.remove(self.position(serial)?)?;
        self.impatient -= usize::from(waiter.last_look.is_some());
        if self.waiters.is_empty() {
            self.waiters = VecDeque::new();
            self.failure = None;
        }
        Some(waiter)
    }

    pub fn answer_head(&mut self, answer: Result<Ticket>) {
        if let Some(head) =
            self.head().map(|head| head.serial).and_then(|serial| self.remove(serial))
        {
            // A waiter leaves the queue before it drops its receiver, so this cannot fail.
            let _ = head.reply.send(answer);
        }
    }

    /// Lets the next look decide a waiter's fate. Returns whether it is still waiting.
    pub fn end_wait(&mut self, serial: i64) -> bool {
        let Some(at) = self.position(serial) else { return false };
        self.waiters[at].last_look = Some(self.looks + 1);
        self.impatient += 1;
        true
    }

    pub fn has_impatient(&self) -> bool {
        self.impatient > 0
    }

    /// Fails the waiters whose last look was `look` or an earlier one.
    pub fn fail_impatient(&mut self, look: u64, error: impl Fn() -> Error) {
        if self.has_impatient() {
            self.fail(|waiter| waiter.last_look.is_some_and(|last| last <= look), &error());
        }
    }

    pub fn fail(&mut self, chosen: impl Fn(&Waiter) -> bool, error: &Error) {
        let serials =
            self.waiters.iter().filter(|waiter| chosen(waiter)).map(|waiter| waiter.serial);
        for serial in serials.collect::<Vec<_>>() {
            if let Some(waiter) = self.remove(serial) {
                let _ = waiter.reply.send(Err(error.clone()));
            }
        }
    }

    /// Whether a valid guard of this client keeps the head out, so that asking the store is idle.
    pub fn held_here(&self, now: Moment) -> bool {
        self.holding.as_ref().is_some_and(|holding| holding.grant.check(now).is_ok())
            && self.head().is_none_or(|head| head.want.replaces.is_none())
    }

    pub fn wants_look(&self, now: Moment) -> bool {
        !self.waiters.is_empty() && self.next_look.is_none() && !self.held_here(now)
    }

    pub fn wants_leave(&self) -> bool {
        self.waiters.is_empty() && self.place.is_some()
    }

    pub fn is_unused(&self) -> bool {
        !self.active && self.waiters.is_empty() && self.holding.is_none()
    }

    /// The head's look, made by `claim` from its terms.
    pub fn look(&mut self, claim: impl FnOnce(Terms) -> Claim) -> Option<Acquire> {
        let head = self.waiters.front()?;
        if self.impatient < self.waiters.len() && head.want.replaces.is_none() {
            self.place.get_or_insert_default();
        }
        self.looks += 1;
        self.woken = false;
        Some(Acquire {
            claim: claim(head.want.terms.clone()),
            tokens: if head.want.takes_turns() && self.waiters.len() > 1 { TURNS } else { 1 },
            place: self.place.filter(|_| head.want.replaces.is_none()),
            replaces: head.want.replaces,
        })
    }

    /// Hands the holder's grant straight to the head, with the next token, if the rules allow.
    pub fn pass_turn(&mut self, grant: &Arc<Grant>, now: Moment) -> bool {
        let (Some(holding), Some(head)) = (&mut self.holding, self.waiters.front()) else {
            return false;
        };
        let terms = &grant.claim.terms;
        let may_pass = Arc::ptr_eq(&holding.grant, grant)
            && now < holding.turns_end
            && head.want.takes_turns()
            && head.want.terms == *terms
            && grant.check(now).is_ok_and(|left| left > terms.lease / 2);
        let Some(token) = may_pass.then(|| holding.spare.next()).flatten() else { return false };
        self.answer_head(Ok((grant.clone(), Token(token))));
        true
    }
}
