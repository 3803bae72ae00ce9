//! From the waiting calls to a batch, and from its reply back to the names.
//!
//! A batch is whatever piled up since the last one. No timer holds a call back to fill a batch.

use std::sync::Arc;
use std::time::Duration;

use super::releases::PendingRelease;
use super::retry::Sent;
use super::{BatchId, Call, ClientState, Connection, Driver, Grant, Reply};
use crate::clock::Moment;
use crate::name::Name;
use crate::store::{Answer, Answers, Batch};
use crate::{ClaimId, Error, Result};

pub(super) struct InFlightBatch<C> {
    id: BatchId,
    route: usize,
    pub sent: Sent,
    calls: Calls<C>,
}

enum Calls<C> {
    Apply {
        batch: Arc<Batch>,
        /// One for each release of the batch.
        releases: Vec<PendingRelease<C>>,
        /// The names in the batch that have no acquire.
        other_names: Vec<Name>,
    },
    Renew(Vec<Arc<Grant>>),
}

impl<C> InFlightBatch<C> {
    pub fn is_abandoned(&self) -> bool {
        self.sent.is_abandoned
    }

    pub fn releases(&self) -> &[PendingRelease<C>] {
        match &self.calls {
            Calls::Apply { releases, .. } => releases,
            Calls::Renew(_) => &[],
        }
    }
}

impl<C: Clone> ClientState<C> {
    /// The next call for `driver` to make. Ask after an [`Input::Tick`](super::Input::Tick) with
    /// the same time, until there is none.
    pub fn next_batch(&mut self, now: Moment, driver: Driver) -> Option<Call> {
        self.now = now;
        loop {
            let (route, is_renewal) = self.next_route(driver)?;
            if self.connection != Connection::Ready {
                self.connection = Connection::Connecting { since: now };
                return Some(Call::Connect);
            }
            let id = BatchId(self.next_serial());
            let (calls, call) = if is_renewal {
                let Some(batch) = self.batch_renewals(id, route) else { continue };
                batch
            } else {
                self.batch_names(id, route)
            };
            let sent = Sent { at: now, by: driver, is_abandoned: false };
            self.in_flight.push(InFlightBatch { id, route, sent, calls });
            return Some(call);
        }
    }

    /// `None` if all the grants have ended since their renewals were put in line.
    fn batch_renewals(&mut self, id: BatchId, route: usize) -> Option<(Calls<C>, Call)> {
        let queue = &mut self.routes.get_mut(route).renewals;
        let mut grants = queue.take_batch();
        // A grant that is valid is still kept.
        grants.retain(|grant| grant.check(self.now).is_ok());
        if grants.is_empty() {
            queue.complete();
            return None;
        }
        let renewals =
            grants.iter().map(|grant| self.grants[&grant.id].renewal(self.now)).collect();
        Some((Calls::Renew(grants), Call::Renew(id, renewals)))
    }

    /// The batch is empty if its names' waiters have all gone since they were put in line.
    fn batch_names(&mut self, id: BatchId, route: usize) -> (Calls<C>, Call) {
        // The names are distinct, so one claim id serves them all, and a store can write their
        // claims alike. No name ever sees an id twice, so a late release cannot hit a newer claim.
        let claim = ClaimId { client: self.config.identity.client, serial: id.0 };
        let (mut batch, mut releases, mut other_names) = (Batch::default(), Vec::new(), Vec::new());
        let names = self.routes.get_mut(route).names.take_batch();
        let most = names.len();
        for name in names {
            let queue = self.queues.get_mut(&name).expect("a name is kept while it is sending");
            for release in queue.releases.drain(..) {
                push_sized(&mut batch.releases, most, release.to_send(&name, self.now));
                push_sized(&mut releases, most, release);
            }
            if queue.wants_attempt(self.now)
                && let Some(acquire) = queue.start_attempt(claim, self.pace.is_looping, self.now)
            {
                push_sized(&mut batch.acquires, most, acquire);
                continue;
            }
            if queue.wants_to_leave() {
                queue.place = None;
                batch.leaves.push(name.clone());
            }
            push_sized(&mut other_names, most, name);
        }
        let batch = Arc::new(batch);
        (Calls::Apply { batch: batch.clone(), releases, other_names }, Call::Apply(id, batch))
    }

    pub(super) fn complete(&mut self, id: BatchId, reply: Reply) {
        let Some(at) = self.in_flight.iter().position(|batch| batch.id == id) else { return };
        let batch = self.in_flight.swap_remove(at);
        self.note_awake(batch.sent.by);
        if batch.is_abandoned() {
            self.clean_up_after(batch.calls, reply);
        } else {
            self.distribute(batch, reply);
        }
    }

    /// Gives each name and grant its answer.
    fn distribute(&mut self, batch: InFlightBatch<C>, reply: Reply) {
        let InFlightBatch { route, sent, calls, .. } = batch;
        let route = self.routes.get_mut(route);
        route.health.record(sent, &reply, self.now);
        match (calls, reply) {
            (Calls::Renew(grants), Reply::Renewed(answers)) => {
                route.renewals.complete();
                for (grant, answer) in grants.iter().zip(padded(answers)) {
                    self.renewal_answered(grant, answer, sent);
                }
            }
            (Calls::Apply { batch, releases, other_names }, Reply::Applied(answers)) => {
                route.names.complete();
                let releases = batch.releases.iter().zip(releases);
                for ((call, release), answer) in releases.zip(padded(answers.releases)) {
                    self.with_queue(&call.name, |state, queue| {
                        state.release_answered(queue, release, answer, sent);
                    });
                }
                for name in &other_names {
                    self.with_queue(name, |_, queue| queue.is_sending = false);
                }
                for (acquire, answer) in batch.acquires.iter().zip(padded(answers.acquires)) {
                    self.with_queue(&acquire.claim.name, |state, queue| {
                        queue.is_sending = false;
                        state.attempt_answered(queue, acquire, answer, sent);
                    });
                }
            }
            _ => unreachable!("a call is answered with a reply of its own kind"),
        }
    }

    /// Stops waiting for the dispatcher's batches. Their calls count as failed with an unknown
    /// outcome, so the watchdog cleans up after them and sends them again.
    pub(super) fn abandon(&mut self) {
        let is_abandoned_now = |batch: &mut InFlightBatch<C>| {
            batch.sent.by == Driver::Dispatcher && !batch.is_abandoned()
        };
        for mut batch in self.in_flight.extract_if(.., is_abandoned_now).collect::<Vec<_>>() {
            batch.sent.is_abandoned = true;
            let error = Error::unavailable("the runtime that carried the call stopped running");
            // What is left in flight serves only to clean up after a reply that comes after all.
            let (calls, reply) = match &batch.calls {
                Calls::Apply { batch, .. } => (
                    Calls::Apply { batch: batch.clone(), releases: vec![], other_names: vec![] },
                    Reply::Applied(Answers::failed(batch, &error)),
                ),
                Calls::Renew(grants) => {
                    (Calls::Renew(grants.clone()), Reply::Renewed(vec![Err(error); grants.len()]))
                }
            };
            self.in_flight.push(InFlightBatch { calls, ..batch });
            self.distribute(batch, reply);
        }
    }

    /// An abandoned batch may have reached the store after the releases that were sent in its
    /// place. So what it has claimed is released once more.
    fn clean_up_after(&mut self, calls: Calls<C>, reply: Reply) {
        match (calls, reply) {
            (Calls::Renew(grants), Reply::Renewed(answers)) => {
                for (grant, answer) in grants.iter().zip(&answers) {
                    self.renewal_crossed_release(grant, answer);
                }
            }
            (Calls::Apply { batch, .. }, Reply::Applied(answers)) => {
                for (acquire, answer) in batch.acquires.iter().zip(answers.acquires) {
                    if !matches!(answer, Ok(Answer::Busy { .. })) {
                        self.with_queue(&acquire.claim.name, |state, queue| {
                            state.release_unwanted(queue, acquire);
                            state.attempt_again(queue);
                        });
                    }
                }
            }
            _ => unreachable!("a call is answered with a reply of its own kind"),
        }
    }

    /// Takes the outcome of the store's checks. A failure counts as a failed attempt for each name
    /// that is in line, so a first connection is waited for like any other outage.
    pub(super) fn connected(&mut self, outcome: Result<Duration>) {
        match (outcome, self.connection) {
            (Ok(lease), _) => {
                self.connection = Connection::Ready;
                let options = self.queues.values_mut().flat_map(|queue| queue.options_mut());
                for options in options.filter(|options| options.has_default_lease) {
                    options.terms.lease = lease;
                }
            }
            (Err(error), Connection::Connecting { since }) => {
                self.connection = Connection::NotYet;
                let sent = Sent { at: since, by: Driver::Watchdog, is_abandoned: false };
                for name in self.routes.drain_names() {
                    self.with_queue(&name, |state, queue| {
                        queue.is_sending = false;
                        state.attempt_failed(queue, error.clone(), sent);
                    });
                }
            }
            (Err(_), _) => {}
        }
    }
}

/// Pushes onto a list that gets its `expected` size at once, and only if it is used.
fn push_sized<T>(list: &mut Vec<T>, expected: usize, item: T) {
    if list.is_empty() {
        list.reserve_exact(expected);
    }
    list.push(item);
}

/// A store's answers, followed by errors, so that a call that it forgot fails instead of hanging.
fn padded<T>(answers: Vec<Result<T>>) -> impl Iterator<Item = Result<T>> {
    let missing = || Err(Error::unavailable("the store gave fewer answers than it had calls"));
    answers.into_iter().chain(std::iter::repeat_with(missing))
}

impl Reply {
    /// The error of each entry, or `None` for one that the store answered.
    pub(super) fn errors(&self) -> impl Iterator<Item = Option<&Error>> {
        let (releases, acquires, renewals) = match self {
            Self::Applied(answers) => (&answers.releases[..], &answers.acquires[..], &[][..]),
            Self::Renewed(renewals) => (&[][..], &[][..], &renewals[..]),
        };
        (releases.iter().map(|answer| answer.as_ref().err()))
            .chain(acquires.iter().map(|answer| answer.as_ref().err()))
            .chain(renewals.iter().map(|answer| answer.as_ref().err()))
    }
}
