//! What a client keeps of its place in the store's queue once that has been served.
//!
//! One claim cannot serve tasks that want different modes or leases. If each of them went to the back
//! of the store's queue, every grant would cost a hand-over between processes. So the tasks that were
//! waiting when the place was served ask with its rank, for as long as they could have had turns.

use super::local_queue::{LocalQueue, Waiter};
use super::{ClientState, RequestId};
use crate::claim::Claim;
use crate::clock::Moment;
use crate::{ClaimId, Mode};

pub(super) struct ServedPlace {
    pub rank: u64,
    /// The requests before this one were waiting when the place was first served.
    first_newer: RequestId,
    /// When the time for turns ends.
    until: Moment,
    /// The latest claim that was granted at this rank.
    claim: Claim,
    is_released: bool,
}

impl ServedPlace {
    /// Whether `head` may ask with the rank.
    pub fn covers<C>(&self, head: &Waiter<C>, now: Moment) -> bool {
        let may_follow = match (self.claim.terms.mode, head.options.terms.mode) {
            // Readers that waited together enter together, and not one between any two writers.
            (Mode::Shared, Mode::Shared) => true,
            // A further permit would be taken from a process that has waited for longer.
            (Mode::Permits(_), _) => false,
            // A task with the same terms has found the claim's turns used up.
            _ if head.options.is_served_by(&self.claim.terms) => false,
            // Before the release it would be at the front of the queue for however long the hold is.
            _ => self.is_released && now < self.until,
        };
        may_follow && head.id < self.first_newer && !head.is_swap()
    }

    pub fn note_release(&mut self, claim: ClaimId) {
        self.is_released |= claim == self.claim.id;
    }
}

impl<C: Clone> ClientState<C> {
    /// Notes that the place of `rank` has been served with `claim`, whose turns end at `turns_end`.
    pub(super) fn keep_rank(
        &mut self,
        queue: &mut LocalQueue<C>,
        rank: u64,
        claim: Claim,
        turns_end: Moment,
    ) {
        let (first_newer, until) = match queue.served_place.take() {
            Some(earlier) => (earlier.first_newer, earlier.until.min(turns_end)),
            None => (self.new_request_id(), turns_end),
        };
        queue.served_place =
            Some(ServedPlace { rank, first_newer, until, claim, is_released: false });
    }

    /// Gives the readers that have just been let in one round trip's time to finish, so that the
    /// writer behind them can keep the rank. A longer pause would let other processes overtake it.
    pub(super) fn let_readers_finish(&mut self, queue: &mut LocalQueue<C>) {
        if let (Some(served), Some(head)) = (&queue.served_place, queue.head())
            && head.options.terms.mode == Mode::Exclusive
            && head.final_attempt.is_none()
            && head.id < served.first_newer
            && let Some(round_trip) = self.round_trip(&queue.name)
        {
            self.pause(queue, round_trip.min(served.until - self.now));
        }
    }
}
