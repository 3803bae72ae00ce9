//! What a client keeps of its place in the store's queue once that has been served.
//!
//! One claim cannot serve tasks that want different modes or leases. If each of them went to the back
//! of the store's queue, every grant would cost a hand-over between processes. So the tasks that were
//! waiting when the place was served ask with its rank, for as long as they could have had turns.

use super::local_queue::{LocalQueue, Waiter};
use super::{ClientState, RequestId};
use crate::Mode;
use crate::claim::Terms;
use crate::clock::Moment;

pub(super) struct ServedPlace {
    pub rank: u64,
    /// The requests before this one were waiting when the place was first served.
    first_newer: RequestId,
    /// When the time for turns ends.
    until: Moment,
    /// The terms of the latest claim that was granted at this rank.
    terms: Terms,
}

impl ServedPlace {
    /// Whether `head` may ask with the rank.
    pub fn covers<C>(&self, head: &Waiter<C>, now: Moment) -> bool {
        let may_follow = match (self.terms.mode, head.options.terms.mode) {
            // Readers that waited together enter together, and not one between any two writers.
            (Mode::Shared, Mode::Shared) => true,
            // A further permit would be taken from a process that has waited for longer.
            (Mode::Permits(_), _) => false,
            // A task with the same terms has found the claim's turns used up.
            _ => now < self.until && !head.options.is_served_by(&self.terms),
        };
        may_follow && head.id < self.first_newer && !head.is_swap()
    }
}

impl<C: Clone> ClientState<C> {
    /// Notes that the place of `rank` has been served with a claim, whose turns end at `turns_end`.
    pub(super) fn keep_rank(
        &mut self,
        queue: &mut LocalQueue<C>,
        rank: u64,
        terms: &Terms,
        turns_end: Moment,
    ) {
        let (first_newer, until) = match queue.served_place.take() {
            Some(earlier) => (earlier.first_newer, earlier.until.min(turns_end)),
            None => (self.new_request_id(), turns_end),
        };
        queue.served_place = Some(ServedPlace { rank, first_newer, until, terms: terms.clone() });
    }

    /// Holds back a writer that keeps the rank until the readers before it have released. If it
    /// asked sooner, it would be at the front of the store's queue for however long they take.
    pub(super) fn wait_for_own_readers(&mut self, queue: &mut LocalQueue<C>) {
        if let (Some(served), Some(head)) = (&queue.served_place, queue.head())
            && head.options.terms.mode == Mode::Exclusive
            && head.final_attempt.is_none()
            && served.covers(head, self.now)
        {
            self.pause(queue, served.until - self.now);
        }
    }
}
