//! What one client knows about one name.

use std::collections::VecDeque;
use std::sync::Arc;

use smallvec::SmallVec;

use super::releases::PendingRelease;
use super::retry::Failures;
use super::served_place::ServedPlace;
use super::{Grant, LockOptions, RequestId};
use crate::clock::Moment;
use crate::name::Name;
use crate::store::Place;

/// The tasks of this client that wait for a name, in order of arrival.
///
/// Only the first of them, the head, is shown to the store, so the store's load does not grow with
/// their number. A name is in at most one batch at a time, which keeps its releases ahead of its
/// next attempt on any store.
pub(super) struct LocalQueue<C> {
    pub name: Name,
    waiters: VecDeque<Waiter<C>>,
    /// How many of the waiters have timed out.
    timed_out: usize,
    /// The exclusive grant that a task of this client holds.
    pub exclusive: Option<Arc<Grant>>,
    /// A grant under which a task may be able to start a turn at once: a shared one, or an idle one.
    pub open: Option<Arc<Grant>>,
    /// How many turns have started without the store since its latest grant.
    pub turns_passed: usize,
    /// Whether a task that has just been given an earlier name is about to ask for this one.
    pub is_expected: bool,
    pub releases: SmallVec<PendingRelease<C>, 1>,
    /// Set while the store may have a place for this client in the name's queue.
    pub place: Option<Place>,
    /// The place before that, while further tasks may ask with its rank.
    pub served_place: Option<ServedPlace>,
    /// How many attempts have been sent.
    pub attempts: u64,
    /// Whether the name may have become free since the last attempt was sent.
    pub may_be_free: bool,
    /// While the name is pausing between attempts, the key of its retry timer.
    pub pause: Option<(Moment, u64)>,
    /// Whether the name is in line for a batch, or in a batch that is in flight.
    pub is_sending: bool,
    pub failures: Failures,
}

pub(super) struct Waiter<C> {
    pub id: RequestId,
    pub options: LockOptions,
    pub caller: C,
    /// Set once it has timed out: the number of the attempt whose answer it gets.
    pub final_attempt: Option<u64>,
    /// Whether an attempt has been sent for it.
    pub was_sent: bool,
}

impl<C> LocalQueue<C> {
    pub fn new(name: Name, exclusive: Option<Arc<Grant>>) -> Box<Self> {
        Box::new(Self {
            name,
            waiters: VecDeque::new(),
            timed_out: 0,
            exclusive,
            open: None,
            turns_passed: 0,
            is_expected: false,
            releases: SmallVec::new(),
            place: None,
            served_place: None,
            attempts: 0,
            may_be_free: false,
            pause: None,
            is_sending: false,
            failures: Failures::default(),
        })
    }

    pub fn head(&self) -> Option<&Waiter<C>> {
        self.waiters.front()
    }

    pub fn head_mut(&mut self) -> Option<&mut Waiter<C>> {
        self.waiters.front_mut()
    }

    pub fn waiters(&self) -> &VecDeque<Waiter<C>> {
        &self.waiters
    }

    pub fn options_mut(&mut self) -> impl Iterator<Item = &mut LockOptions> {
        self.waiters.iter_mut().map(|waiter| &mut waiter.options)
    }

    /// Adds a waiter at the end. A swap goes ahead of all but earlier swaps, as it needs no room.
    pub fn push(&mut self, waiter: Waiter<C>) {
        // Most names only ever have one waiter.
        if self.waiters.is_empty() {
            self.waiters.reserve_exact(1);
        }
        if waiter.is_swap() {
            self.waiters.insert(self.waiters.partition_point(Waiter::is_swap), waiter);
        } else {
            self.waiters.push_back(waiter);
        }
    }

    fn position(&self, id: RequestId) -> Option<usize> {
        if self.head()?.id == id {
            return Some(0);
        }
        // Behind the swaps, the ids rise.
        let mut swaps = self.waiters.iter().take_while(|one| one.is_swap());
        let later = || self.waiters.partition_point(|one| one.is_swap() || one.id < id);
        let at = swaps.position(|one| one.id == id).unwrap_or_else(later);
        self.waiters.get(at).is_some_and(|one| one.id == id).then_some(at)
    }

    pub fn pop_head(&mut self) -> Option<Waiter<C>> {
        self.remove_at(0)
    }

    pub fn remove(&mut self, id: RequestId) -> Option<Waiter<C>> {
        self.remove_at(self.position(id)?)
    }

    fn remove_at(&mut self, position: usize) -> Option<Waiter<C>> {
        let waiter = self.waiters.remove(position)?;
        self.timed_out -= usize::from(waiter.final_attempt.is_some());
        if self.waiters.is_empty() {
            self.waiters = VecDeque::new();
            self.failures = Failures::default();
        }
        Some(waiter)
    }

    /// Lets the next attempt decide a waiter's request. Returns false if it has been answered.
    pub fn time_out(&mut self, id: RequestId) -> bool {
        let Some(at) = self.position(id) else { return false };
        let earlier = self.waiters[at].final_attempt.replace(self.attempts + 1);
        self.timed_out += usize::from(earlier.is_none());
        true
    }

    pub fn has_timed_out_waiters(&self) -> bool {
        self.timed_out > 0
    }

    /// Whether any waiter would wait longer, so that a place in the store's queue is of use.
    pub fn has_patient_waiters(&self) -> bool {
        self.timed_out < self.waiters.len()
    }

    /// The grant of another task of this client that keeps the head out. While there is one, the
    /// store would only answer busy.
    pub fn blocking_grant(&self, now: Moment) -> Option<&Arc<Grant>> {
        let is_swap = self.head().is_some_and(Waiter::is_swap);
        let grant = self.exclusive.as_ref()?;
        (!is_swap && grant.check(now).is_ok()).then_some(grant)
    }

    pub fn wants_attempt(&self, now: Moment) -> bool {
        !self.waiters.is_empty() && self.pause.is_none() && self.blocking_grant(now).is_none()
    }

    pub fn wants_to_leave(&self) -> bool {
        self.waiters.is_empty() && self.place.is_some()
    }

    pub fn has_something_to_send(&self, now: Moment) -> bool {
        let is_due = |release: &PendingRelease<C>| self.pause.is_none() || !release.has_failed();
        self.releases.iter().any(is_due) || self.wants_to_leave() || self.wants_attempt(now)
    }

    /// Whether it has more to remember than an exclusive grant that serves one turn.
    pub fn is_needed(&self) -> bool {
        self.is_sending
            || !self.waiters.is_empty()
            || self.exclusive.as_ref().is_some_and(|grant| grant.block_size() > 1)
            || self.open.is_some()
            || !self.releases.is_empty()
    }
}
