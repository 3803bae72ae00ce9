//! A task's side of the engine: waiting for a name, holding it, and letting go.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;
use tokio::time::timeout;

use super::Handle;
use super::gate::{Ticket, Want};
use super::grant::Turn;
use super::schedule::Farewell;
use crate::clock::Moment;
use crate::name::Name;
use crate::telemetry::Meters;
use crate::{Error, Result};

/// A name that is held until this is dropped.
pub(crate) struct Hold {
    pub handle: Arc<Handle>,
    pub turn: Arc<Turn>,
    farewell: Farewell,
}

impl Hold {
    /// Lets go of a name under which no work has run.
    pub fn give_back(mut self) {
        self.farewell = Farewell::Unused;
    }

    /// Lets go now; the future only reports.
    pub fn release(mut self) -> impl Future<Output = Result<()>> + use<> {
        let (report, outcome) = oneshot::channel();
        self.farewell = Farewell::Used(Some(report));
        // The last handle's drop would block until the release is sent.
        let handle = self.handle.clone();
        drop(self);
        async move {
            let outcome = outcome.await.unwrap_or(Ok(()));
            drop(handle);
            outcome
        }
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let (turn, grant) = (&self.turn, &self.turn.grant);
        let now = self.handle.clock.now();
        let (meters, held) = (&grant.meters, now - turn.since);
        meters.held.decrement(1);
        meters.hold.record(held);
        meters.hold_over_lease.record(held.div_duration_f64(grant.claim.terms.lease));
        meters.left_at_release.record(grant.check(now).unwrap_or_default());
        tracing::debug!(name = ?grant.claim.name, token = turn.token.get(), ?held, "lock released");
        turn.end();
        let farewell = std::mem::replace(&mut self.farewell, Farewell::Unused);
        self.handle.table.lock().end_turn(grant, farewell, now);
    }
}

/// A task in a gate's queue. Dropping it leaves the queue, and gives back a grant that raced it.
struct Waiting<'a> {
    handle: &'a Handle,
    name: &'a Name,
    meters: &'a Meters,
    serial: i64,
    answer: oneshot::Receiver<Result<Ticket>>,
    answered: bool,
}

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.meters.waiting.decrement(1);
        if self.answered {
            return;
        }
        self.meters.refused(None);
        let now = self.handle.clock.now();
        let mut table = self.handle.table.lock();
        match self.answer.try_recv() {
            Ok(Ok((grant, _))) => table.end_turn(&grant, Farewell::Unused, now),
            _ => table.cancel(self.name, self.serial, now),
        }
    }
}

impl Waiting<'_> {
    async fn ticket(mut self, wait: Option<Duration>) -> Result<Ticket> {
        let mut answer = None;
        if let Some(wait) = wait.filter(|wait| !wait.is_zero()) {
            answer = timeout(wait, &mut self.answer).await.ok();
            if answer.is_none() {
                self.handle.table.lock().end_wait(self.name, self.serial, self.handle.clock.now());
            }
        }
        let answer = match answer {
            Some(answer) => answer,
            None => (&mut self.answer).await,
        };
        self.answered = true;
        answer.unwrap_or_else(|_| Err(Error::closed()))
    }
}

impl Handle {
    /// Waits for a name until `deadline`, counting the wait from `started`.
    pub async fn acquire(
        self: &Arc<Self>,
        name: &Name,
        want: &Want,
        started: Moment,
        deadline: Moment,
    ) -> Result<Hold> {
        self.store.admit(name, &want.terms)?;
        let mut now = started.max(self.clock.now());
        loop {
            let wait = (deadline != Moment::NEVER).then(|| deadline - now);
            let (meters, queued) = {
                let mut table = self.table.lock();
                let meters = table.telemetry.meters(name, now);
                let queued =
                    table.enqueue(name, want.clone(), meters.clone(), deadline <= now, now);
                (meters, queued)
            };
            let ticket = match queued {
                Ok((serial, answer)) => {
                    meters.waiting.increment(1);
                    Waiting { handle: self, name, meters: &meters, serial, answer, answered: false }
                        .ticket(wait)
                        .await
                }
                Err(error) => Err(error),
            };
            now = self.clock.now();
            let (grant, token) = ticket.inspect_err(|error| {
                meters.refused(Some(error.kind()));
                meters.wait.record(now - started);
                meters.wait_timeouts.increment(u64::from(deadline > started && now >= deadline));
                tracing::debug!(?name, "lock not acquired: {error}");
            })?;
            // It was lost while this task lay unpolled. One that met its hold limit is handed over
            // all the same, as asking again would end no better.
            if grant.check(now).is_err() && now < grant.limit {
                self.table.lock().end_turn(&grant, Farewell::Unused, now);
                continue;
            }
            meters.granted();
            meters.wait.record(now - started);
            grant.meters.held.increment(1);
            tracing::debug!(?name, token = token.get(), waited = ?(now - started), "lock acquired");
            let turn = Arc::new(Turn::new(grant, token, now, self.clock.clone()));
            return Ok(Hold { handle: self.clone(), turn, farewell: Farewell::Used(None) });
        }
    }
}
