//! A release is sent until the store confirms it, or until the claim has lapsed anyway.

use std::sync::Arc;

use super::local_queue::LocalQueue;
use super::retry::{Failures, Retry, Sent};
use super::{ClientState, Event, Grant};
use crate::claim::Claim;
use crate::clock::Moment;
use crate::name::Name;
use crate::store::Release;
use crate::{ClaimId, Error, Loss, Mode, Result};

pub(super) struct PendingRelease<C> {
    id: ClaimId,
    mode: Mode,
    /// Until when `hold_at_least` keeps the claim in the store.
    linger_until: Moment,
    /// By now the claim has lapsed without a release.
    give_up_at: Moment,
    /// Who waits for the outcome.
    caller: Option<C>,
    /// Whether its holder thought the lock valid to the end, so that a failure is worth reporting.
    was_trusted: bool,
    /// Whether an earlier send may have removed the claim.
    was_sent_before: bool,
    failures: Failures,
}

impl<C> PendingRelease<C> {
    /// A release that nobody waits for.
    pub fn new(claim: &Claim, now: Moment, linger_until: Moment) -> Self {
        Self {
            id: claim.id,
            mode: claim.terms.mode,
            linger_until,
            give_up_at: now + claim.terms.lease,
            caller: None,
            was_trusted: false,
            was_sent_before: false,
            failures: Failures::default(),
        }
    }

    pub fn to_send(&self, name: &Name, now: Moment) -> Release {
        Release {
            name: name.clone(),
            id: self.id,
            mode: self.mode,
            linger: self.linger_until - now,
        }
    }

    pub fn has_failed(&self) -> bool {
        self.failures.outage.is_some()
    }
}

impl<C: Clone> ClientState<C> {
    /// Stops renewing a grant, and queues its release. `caller` is told the outcome. `is_trusted`
    /// says whether its last holder thought its turn valid to the end.
    pub(super) fn release_grant(
        &mut self,
        queue: &mut LocalQueue<C>,
        grant: &Arc<Grant>,
        caller: Option<C>,
        is_trusted: bool,
    ) {
        let was_trusted = self.stop_keeping(queue, grant) && is_trusted;
        let release = PendingRelease::new(&grant.claim, self.now, grant.linger_until());
        let release = PendingRelease { caller, was_trusted, ..release };
        queue.releases.push(release);
        if let Some(served) = &mut queue.served_place {
            served.note_release(grant.claim.id);
        }
        self.attempt_again(queue);
    }

    /// Takes the store's answer to a release: whether it still had the claim.
    pub(super) fn release_answered(
        &mut self,
        queue: &mut LocalQueue<C>,
        mut release: PendingRelease<C>,
        answer: Result<bool>,
        sent: Sent,
    ) {
        let claim = release.id;
        let error = match answer {
            Ok(false) if release.was_trusted && !release.was_sent_before => {
                self.report(&queue.name, Event::LostBeforeRelease { claim });
                return self.tell_caller(&mut release, Err(Error::lost(&queue.name, Loss::Gone)));
            }
            Ok(_) => return self.tell_caller(&mut release, Ok(())),
            Err(error) => error,
        };
        release.was_sent_before |= error.outcome_unknown();
        let retry = release.failures.record(&error, sent, self.now, &mut self.random);
        if let Retry::After { pause, begins_outage } = retry {
            if begins_outage && release.was_trusted {
                self.report(&queue.name, Event::ReleaseFailed { claim, error: error.clone() });
            }
            release.was_trusted = false;
            self.tell_caller(&mut release, Err(error));
            if self.now >= release.give_up_at {
                return;
            }
            self.pause(queue, pause);
        }
        queue.releases.push(release);
    }

    fn tell_caller(&mut self, release: &mut PendingRelease<C>, outcome: Result<()>) {
        if let Some(caller) = release.caller.take() {
            self.tell_released(caller, outcome);
        }
    }

    /// Whether a release is on its way that has not met an outage, so that it is worth waiting for.
    pub fn is_releasing(&self) -> bool {
        let queued = self.queues.values().flat_map(|queue| &queue.releases);
        let sent = self.in_flight.iter().flat_map(|batch| batch.releases());
        queued.chain(sent).any(|release| !release.has_failed())
    }
}
