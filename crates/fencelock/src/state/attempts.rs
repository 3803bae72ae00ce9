//! An attempt is one acquire, sent for the head of a name's queue. This is what each answer means.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use super::grant::GrantId;
use super::local_queue::{LocalQueue, Waiter};
use super::releases::PendingRelease;
use super::retry::{Retry, Sent};
use super::{ClientState, Event, Grant, Swap};
use crate::backoff::Backoff;
use crate::claim::Claim;
use crate::clock::Moment;
use crate::store::{Acquire, Answer, Place};
use crate::{ClaimId, Error, ErrorKind, Holder, Mode, Result, Token};

/// The longest time between two attempts, in case a wake-up was lost.
const SLOWEST_POLL: Duration = Duration::from_secs(1);

impl<C> LocalQueue<C> {
    /// The attempt to send for the head, with the claim id `id` unless it is a swap.
    pub(super) fn start_attempt(
        &mut self,
        id: ClaimId,
        is_looping: bool,
        now: Moment,
    ) -> Option<Acquire> {
        if self.place.is_none() {
            let head = self.head()?;
            let is_covered = self.served_place.as_ref().is_some_and(|it| it.covers(head, now));
            self.served_place.take_if(|_| !is_covered);
            self.place =
                self.served_place.as_ref().map(|it| Place { rank: Some(it.rank), misses: 0 });
        }
        let tokens = self.tokens_wanted(is_looping);
        let head = self.head_mut()?;
        head.was_sent = true;
        let (id, options) = (head.swap_id(id.client).unwrap_or(id), &head.options);
        let (terms, replaces) = (options.terms.clone(), options.swap.as_ref().map(Swap::old_claim));
        let resumes = matches!(options.swap, Some(Swap::Resume(_)));
        let keeps_old = matches!(options.swap, Some(Swap::DetachReader(_)));
        if self.has_patient_waiters() && replaces.is_none() {
            self.place.get_or_insert_default();
        }
        self.attempts += 1;
        self.may_be_free = false;
        Some(Acquire {
            claim: Claim { name: self.name.clone(), id, terms },
            tokens,
            place: self.place.filter(|_| replaces.is_none()),
            replaces,
            resumes,
            keeps_old,
        })
    }

    /// The head, if it asks for what `acquire` did. It can have changed while that was in flight.
    fn head_for(&self, acquire: &Acquire) -> Option<&Waiter<C>> {
        let id = acquire.claim.id;
        self.head().filter(|head| {
            head.options.is_served_by(&acquire.claim.terms)
                && head.swap_id(id.client) == acquire.replaces.map(|_| id)
        })
    }
}

impl<C: Clone> ClientState<C> {
    pub(super) fn attempt_answered(
        &mut self,
        queue: &mut LocalQueue<C>,
        acquire: &Acquire,
        answer: Result<Answer>,
        sent: Sent,
    ) {
        match answer {
            Ok(Answer::Granted { token, tokens, others_wait }) => {
                let block = token..=Token(token.get() + u64::from(tokens.max(1)) - 1);
                self.attempt_granted(queue, acquire, block, others_wait, sent);
            }
            Ok(Answer::Busy { retry, place, holder }) => {
                self.attempt_busy(queue, acquire, retry, place, holder);
            }
            Err(error) => {
                if error.outcome_unknown() {
                    self.release_unwanted(queue, acquire);
                }
                if is_retried(&error, sent) || queue.head_for(acquire).is_some() {
                    self.attempt_failed(queue, error, sent);
                }
            }
        }
    }

    fn attempt_granted(
        &mut self,
        queue: &mut LocalQueue<C>,
        acquire: &Acquire,
        block: RangeInclusive<Token>,
        others_wait: bool,
        sent: Sent,
    ) {
        let lease = acquire.claim.terms.lease.min(self.config.longest_lease);
        let valid_until = self.valid_until(sent.at, lease);
        if self.now >= valid_until {
            self.release_unwanted(queue, acquire);
            let error = Error::unavailable("its answer took longer than the lease");
            return self.attempt_failed(queue, error, sent);
        }
        // A grant ends the place that it was asked for with.
        let served_place = queue.place.take_if(|_| acquire.place.is_some());
        let Some(head) = queue.head_for(acquire) else {
            return self.release_unwanted(queue, acquire);
        };

        let (token, spare) = (*block.start(), self.spare_turns(queue, &block, others_wait));
        let (swap, turns_end) = (head.options.swap.clone(), spare.as_ref().map(|it| it.until));
        let (id, claim) = (GrantId(self.next_serial()), acquire.claim.clone());
        let grant = Arc::new(Grant::new(id, claim, lease, block, self.now, valid_until));
        self.keep(&grant, sent.at, spare);
        if let Some(swap) = swap {
            self.finish_swap(queue, &swap, &grant);
        }
        (queue.failures, queue.turns_passed) = (Default::default(), 0);
        self.end_pause(queue);
        self.start_turn(queue, &grant, token);
        if let Some(Place { rank: Some(rank), .. }) = served_place {
            self.keep_rank(queue, rank, acquire.claim.clone(), turns_end.unwrap_or(self.now));
        }

        match acquire.claim.terms.mode {
            Mode::Exclusive => queue.exclusive = Some(grant),
            Mode::Shared if turns_end.is_some() => {
                self.open(queue, &grant);
                self.admit(queue);
                self.let_readers_finish(queue);
            }
            _ => {}
        }
    }

    fn attempt_busy(
        &mut self,
        queue: &mut LocalQueue<C>,
        acquire: &Acquire,
        retry: Duration,
        place: Place,
        holder: Option<Arc<Holder>>,
    ) {
        if acquire.place.is_some() {
            queue.place = Some(place);
        }
        queue.failures = Default::default();
        let Some(head) = queue.head_for(acquire) else { return };
        let busy = || Error::busy(&acquire.claim.name, holder);
        if acquire.replaces.is_some() {
            return self.refuse(queue, head.id, busy());
        }
        self.refuse_timed_out(queue, queue.attempts, busy);

        // The answer stands for those who are left only if it was asked for with them in mind.
        let is_current = !queue.may_be_free
            && acquire.place.is_some()
            && !queue.has_timed_out_waiters()
            && queue.head_for(acquire).is_some();
        if is_current {
            // A place lasts one lease, so asking three times in a lease keeps it.
            let slowest = Backoff::constant(SLOWEST_POLL.min(acquire.claim.terms.lease / 3));
            let pause = retry.min(slowest.pause(1, &mut self.random));
            self.pause(queue, pause);
        }
    }

    pub(super) fn attempt_failed(&mut self, queue: &mut LocalQueue<C>, error: Error, sent: Sent) {
        let Some(head) = queue.head().map(|head| head.id) else { return };
        if !is_retried(&error, sent) {
            // The tasks behind the head may have asked for something that the store does allow.
            return self.refuse(queue, head, error);
        }
        let retry = queue.failures.record(&error, sent, self.now, &mut self.random);
        let Retry::After { pause, begins_outage } = retry else { return };
        self.refuse_timed_out(queue, u64::MAX, || error.clone());
        if queue.head().is_some() {
            if begins_outage {
                self.report(&queue.name, Event::StillWaiting(error));
            }
            self.pause(queue, pause);
        }
    }

    /// Releases a claim that the store has, or may have, and that no task will get. A swap's is
    /// left to [`abandon_swap`](Self::abandon_swap), as a later attempt may get it.
    pub(super) fn release_unwanted(&mut self, queue: &mut LocalQueue<C>, acquire: &Acquire) {
        if acquire.replaces.is_none() {
            queue.releases.push(PendingRelease::new(&acquire.claim, self.now, self.now));
        }
    }
}

/// Whether waiting can mend a failed attempt.
fn is_retried(error: &Error, sent: Sent) -> bool {
    error.kind() == ErrorKind::Unavailable || sent.is_dispatchers_fault(error)
}
