//! Serving several tasks with one grant, and no round trip in between.
//!
//! Under contention a grant reserves a block of tokens. For a short time each further task that is
//! first in the local queue gets a *turn* with the next one. A reader joins those that are inside.
//! Any other task follows the holder before it.
//!
//! A grant that nobody holds is usually released at once. It stays *idle* for a moment in two cases:
//!
//! - The client is in a loop, and other clients queue for the name. A newcomer is then busy whether
//!   or not the store has the release, so the task need not wait for it. If the task asks again
//!   before the dispatcher has run, it takes another turn.
//! - It belongs to a request for several names, and an earlier name has just passed to a task that
//!   wants this one next.

use std::ops::{Range, RangeInclusive};
use std::sync::Arc;
use std::time::Duration;

use super::local_queue::LocalQueue;
use super::{ClientState, Effect, Grant, OwnerId, ReleaseKind, TurnState};
use crate::clock::Moment;
use crate::name::Name;
use crate::{Loss, Mode, Result, Token};

/// The sizes of a block. Unused tokens bring Redis's counter closer to the limit at which it gives
/// no blocks at all, so an attempt asks for only twice what it expects to use.
const SMALLEST_BLOCK: usize = 16;
const LARGEST_BLOCK: usize = 512;
/// A grant serves turns for this many round trips, which outweighs the two that a hand-over to
/// another client costs. The time is kept between the next two bounds. The lower one allows for
/// waking the other process, which on a fast network takes longer than a round trip.
const ROUND_TRIPS_OF_TURNS: u32 = 16;
const SHORTEST_TURNS: Duration = Duration::from_millis(4);
const LONGEST_TURNS: Duration = Duration::from_millis(50);
/// A client whose next request follows a release this soon is taken to be in a loop.
const LOOP: Duration = Duration::from_micros(200);
/// The watchdog releases a grant that has been idle for this long.
const LONGEST_IDLE: Duration = Duration::from_millis(2);

/// What is left of a grant for further tasks of this client.
pub(super) struct SpareTurns {
    tokens: Range<u64>,
    /// After this no turn starts, so that other clients get theirs.
    pub until: Moment,
    /// Whether other clients were in the store's queue at the grant.
    others_wait: bool,
    /// While nobody holds the grant, when it is released at the latest.
    pub idle_until: Moment,
}

/// Tells whether the application asks for a lock as soon as it has released one.
#[derive(Default)]
pub(super) struct Pace {
    released_at: Option<Moment>,
    pub is_looping: bool,
}

impl Pace {
    pub fn note_request(&mut self, now: Moment) {
        if let Some(released_at) = self.released_at.take() {
            self.is_looping = now - released_at < LOOP;
        }
    }
}

impl<C> LocalQueue<C> {
    /// How many tokens to reserve with the head's grant.
    pub(super) fn tokens_wanted(&self, is_looping: bool) -> u32 {
        let Some(head) = self.head().filter(|head| head.options.can_take_turns()) else { return 1 };
        let may_follow_itself = is_looping && self.place.is_some_and(|place| place.rank.is_some());
        let followers =
            (self.waiters().len() - 1).max(self.turns_passed).max(may_follow_itself.into());
        let block =
            if followers > 0 { (2 * followers).clamp(SMALLEST_BLOCK, LARGEST_BLOCK) } else { 1 };
        head.options.least_tokens.max(block as u32)
    }
}

impl<C: Clone> ClientState<C> {
    pub(super) fn round_trip(&self, name: &Name) -> Option<Duration> {
        self.routes.all().get((self.config.route)(name))?.health.round_trip
    }

    /// What is left of a grant with the tokens of `block` once the head has had its turn.
    pub(super) fn spare_turns(
        &self,
        queue: &LocalQueue<C>,
        block: &RangeInclusive<Token>,
        others_wait: bool,
    ) -> Option<Box<SpareTurns>> {
        let (head, tokens) =
            (&queue.head()?.options, block.start().get() + 1..block.end().get() + 1);
        if !head.can_take_turns() || tokens.is_empty() && !others_wait {
            return None;
        }
        let time = self.round_trip(&queue.name)? * ROUND_TRIPS_OF_TURNS;
        // A task that follows itself overtakes those who have waited for longer.
        let time = if queue.waiters().len() == 1 && head.least_tokens == 1 {
            (time / 2).clamp(SHORTEST_TURNS / 4, LONGEST_TURNS / 2)
        } else {
            time.clamp(SHORTEST_TURNS, LONGEST_TURNS)
        };
        Some(Box::new(SpareTurns {
            tokens,
            until: self.now + time,
            others_wait,
            idle_until: self.now,
        }))
    }

    /// Answers the head with a turn, and every other request of the same owner.
    pub(super) fn start_turn(
        &mut self,
        queue: &mut LocalQueue<C>,
        grant: &Arc<Grant>,
        token: Token,
    ) {
        let Some(head) = queue.pop_head() else { return };
        // A swap cannot be asked for again, so it is never withdrawn.
        let accept_by = if head.is_swap() { Moment::NEVER } else { grant.accept_by(self.now) };
        let options = head.options;
        let limit = match (options.old_turn(), options.at_most) {
            (Some(old), _) => old.limit,
            (None, Some(at_most)) => self.now + at_most,
            (None, None) => Moment::NEVER,
        };
        let is_shown =
            token == *grant.tokens.start() && options.terms.label == grant.claim.terms.label;
        if !is_shown && let Some(kept) = self.grants.get_mut(&grant.id) {
            self.grant_timers.show_holders_soon(kept, self.now);
        }
        let turn = TurnState::new(grant, token, options.terms.label, limit, accept_by);
        let nested = options.owner.map(|owner| self.owners.start_holding(owner, &turn));
        self.add_holder(turn, head.caller);
        for id in nested.into_iter().flatten() {
            if let Some(nested) = queue.remove(id) {
                self.try_reenter(&queue.name, &nested.options, nested.caller);
            }
        }
    }

    /// Gives the head the next turn under `grant`, if that is fair and safe.
    fn pass_turn(&mut self, queue: &mut LocalQueue<C>, grant: &Arc<Grant>) -> bool {
        let options = queue.head().map(|head| &head.options);
        if !options.is_some_and(|it| it.can_take_turns() && it.is_served_by(&grant.claim.terms)) {
            return false;
        }
        let token = (self.grants.get_mut(&grant.id).and_then(|kept| kept.spare.as_mut()))
            .filter(|spare| self.now < spare.until)
            .filter(|_| grant.check(self.now).is_ok_and(|left| left > grant.lease / 2))
            .filter(|_| grant.stop().is_none())
            .and_then(|spare| spare.tokens.next());
        let Some(token) = token else { return false };
        queue.turns_passed += 1;
        self.start_turn(queue, grant, Token(token));
        true
    }

    /// Lets waiting tasks in under the name's open grant. It follows every change of a queue.
    pub(super) fn admit(&mut self, queue: &mut LocalQueue<C>) {
        while queue.head().is_some()
            && let Some(grant) = queue.open.take()
        {
            if !self.pass_turn(queue, &grant) {
                self.release_if_idle(queue, &grant);
            } else if grant.claim.terms.mode == Mode::Shared {
                queue.open = Some(grant);
            }
        }
    }

    /// Makes `grant` the one that the name's next task is offered.
    pub(super) fn open(&mut self, queue: &mut LocalQueue<C>, grant: &Arc<Grant>) {
        if let Some(other) = queue.open.replace(grant.clone()).filter(|it| it.id != grant.id) {
            self.release_if_idle(queue, &other);
        }
    }

    /// A task is done with its turn. When a grant's last holder is, the grant passes to the next
    /// task, stays idle, or goes back to the store.
    pub(super) fn end_turn(
        &mut self,
        turn: &Arc<TurnState>,
        owner: Option<OwnerId>,
        kind: ReleaseKind,
        caller: C,
    ) {
        self.has_released = true;
        if let Some(owner) = owner {
            self.owners.leave(owner, turn);
        }
        if !self.remove_holder(turn, kind) {
            return self.tell_released(caller, Ok(()));
        }
        let grant = &turn.grant;
        self.with_queue(&grant.claim.name, |state, queue| {
            let is_expected = std::mem::take(&mut queue.is_expected);
            let next_wants = queue.head().and_then(|head| head.options.all_names.clone());
            if state.pass_turn(queue, grant) {
                for name in
                    next_wants.iter().flat_map(|names| &**names).filter(|it| **it > queue.name)
                {
                    state.queues.entry(name.clone()).and_modify(|later| later.is_expected = true);
                }
            } else if !state.keep_idle(queue, grant, is_expected) {
                let is_trusted = kind == ReleaseKind::Used && turn.end(state.now) == Loss::Released;
                return state.release_grant(queue, grant, Some(caller), is_trusted);
            }
            state.tell_released(caller, Ok(()));
        });
    }

    pub(super) fn tell_released(&mut self, caller: C, outcome: Result<()>) {
        self.pace.released_at = Some(self.now);
        self.effects.push(Effect::Released(caller, outcome));
    }

    /// Keeps a grant without a holder, in the cases that the module describes. Returns whether it did.
    fn keep_idle(
        &mut self,
        queue: &mut LocalQueue<C>,
        grant: &Arc<Grant>,
        is_expected: bool,
    ) -> bool {
        let Some(kept) = self.grants.get_mut(&grant.id) else { return false };
        let Some(spare) = &mut kept.spare else { return false };
        let is_expected = is_expected && self.now < spare.until && !spare.tokens.is_empty();
        // After a longer hold, those who waited at the grant may have given up.
        let is_unnoticed =
            self.pace.is_looping && spare.others_wait && self.now < spare.until + LONGEST_TURNS;
        if !(is_expected || is_unnoticed) || self.is_closed || grant.check(self.now).is_err() {
            return false;
        }
        spare.idle_until = self.now + LONGEST_IDLE;
        self.grant_timers.fire_by(kept, self.now + LONGEST_IDLE);
        if !is_expected && self.idle.last().is_none_or(|last| last.id != grant.id) {
            self.idle.push(grant.clone());
        }
        self.open(queue, grant);
        true
    }

    fn release_if_idle(&mut self, queue: &mut LocalQueue<C>, grant: &Arc<Grant>) {
        if self.grants.get(&grant.id).is_some_and(|kept| kept.holders.is_empty()) {
            self.release_grant(queue, grant, None, true);
        }
    }

    /// Releases those of `grants` that nobody holds.
    pub(super) fn release_idle_grants(&mut self, grants: Vec<Arc<Grant>>) {
        for grant in grants {
            if self.turns_of(&grant).next().is_none() {
                self.with_queue(&grant.claim.name, |state, queue| {
                    state.release_if_idle(queue, &grant)
                });
            }
        }
    }

    /// Releases a grant whose time without a holder is over.
    pub(super) fn release_unheld_grant(&mut self, grant: &Arc<Grant>) {
        if self.idle.iter().any(|idle| idle.id == grant.id) {
            self.note_dispatcher_stalled();
        }
        self.with_queue(&grant.claim.name, |state, queue| {
            state.release_grant(queue, grant, None, false);
        });
    }
}
