//! When the watchdog next has to do something for each grant, and what.
//!
//! A grant is on the schedule until its release is confirmed. The pump sends a release once; if
//! that fails, or the application's runtime is blocked or gone, the watchdog finds it still here.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{Notify, oneshot};

use super::exchange::QUICK_FAILURE;
use super::grant::{Duty, Grant, Phase, Releasing};
use crate::clock::Moment;
use crate::store::Renewal;
use crate::{Error, Loss, Result};

/// How long the pump has to send a release before the watchdog does.
const UNSENT: Duration = Duration::from_millis(50);
/// How long a release may be in flight before the watchdog sends another.
const UNANSWERED: Duration = Duration::from_millis(500);

/// How a grant is given up.
pub(super) enum Farewell {
    /// No task ever had it, so `hold_at_least` does not apply.
    Unused,
    /// With where to report the outcome. A sender that is dropped means success.
    Used(Option<oneshot::Sender<Result<()>>>),
}

pub(super) enum Task {
    Renew,
    Release,
    /// It is lost, so the tasks that wait behind it have to ask the store.
    Lost,
    /// It is lost, and the time that its holder was promised is over.
    Lapsed,
}

#[derive(Default)]
pub(super) struct Schedule {
    grants: BTreeMap<(Moment, u64), Arc<Grant>>,
    entries: u64,
    pub alarm: Arc<Notify>,
    /// When the watchdog wakes by itself. Only something due earlier costs a thread's wake-up.
    pub wakes_at: Moment,
    /// Whether anything was scheduled since the watchdog last looked.
    pub stirred: bool,
}

fn retry_pause(grant: &Grant) -> Duration {
    (grant.claim.terms.lease / 20).min(Duration::from_millis(200))
}

impl Schedule {
    pub fn is_empty(&self) -> bool {
        self.grants.is_empty()
    }

    pub fn grants(&self) -> impl Iterator<Item = &Arc<Grant>> {
        self.grants.values()
    }

    pub fn next_due(&self) -> Moment {
        self.grants.first_key_value().map_or(Moment::NEVER, |(&(due, _), _)| due)
    }

    fn set(&mut self, grant: &Arc<Grant>, duty: &mut Duty, due: Moment) {
        let known = self.grants.remove(&duty.due);
        self.entries += 1;
        duty.due = (due, self.entries);
        self.grants.insert(duty.due, known.unwrap_or_else(|| grant.clone()));
        self.stirred = true;
        if due < self.wakes_at {
            self.wakes_at = due;
            self.alarm.notify_one();
        }
    }

    fn finish(&mut self, duty: &mut Duty) {
        self.grants.remove(&duty.due);
        duty.phase = Phase::Done;
    }

    /// Sets the next renewal for a third of the lease after a confirmed request was sent.
    pub fn renew_after(&mut self, grant: &Arc<Grant>, sent: Moment) {
        let lease = grant.claim.terms.lease;
        let due = (sent + lease / 3).floor(lease / 32).min(grant.limit);
        self.set(grant, &mut grant.duty.lock(), due);
    }

    /// Drops a grant that the store is known not to have.
    pub fn forget(&mut self, grant: &Grant, now: Moment) {
        grant.lose(now, Loss::Released);
        self.finish(&mut grant.duty.lock());
    }

    /// Stops renewing, and returns whether a release is now to be sent.
    pub fn release(&mut self, grant: &Arc<Grant>, farewell: Farewell, now: Moment) -> bool {
        let mut duty = grant.duty.lock();
        if !matches!(duty.phase, Phase::Held { .. }) {
            return false;
        }
        let was_valid = grant.check(now).is_ok();
        grant.lose(now, Loss::Released);
        let (used, report) = match farewell {
            Farewell::Unused => (false, None),
            Farewell::Used(report) => (true, report),
        };
        let quiet = !(used && was_valid);
        duty.used |= used;
        duty.phase =
            Phase::Releasing(Releasing { since: now, quiet, report, ..Default::default() });
        self.set(grant, &mut duty, now + UNSENT);
        true
    }

    /// Follows up a renewal that crossed the release. On Redlock it may have put the claim back.
    fn release_again(&mut self, grant: &Arc<Grant>, duty: &mut Duty, now: Moment) {
        duty.phase = Phase::Releasing(Releasing { since: now, quiet: true, ..Default::default() });
        self.set(grant, duty, now);
    }

    /// Takes the outcome of a release: whether the store had the claim.
    pub fn released(&mut self, grant: &Arc<Grant>, outcome: Result<bool>, now: Moment) {
        let mut duty = grant.duty.lock();
        let Phase::Releasing(releasing) = &mut duty.phase else { return };
        let (name, claim) = (&grant.claim.name, grant.claim.id);
        let error = match outcome {
            Ok(_) if releasing.crossed => return self.release_again(grant, &mut duty, now),
            // After a second send, the first may be what removed it.
            Ok(found) if found || releasing.quiet || releasing.sends > 1 => {
                return self.finish(&mut duty);
            }
            Ok(_) => {
                grant.meters.releases_not_owner.increment(1);
                tracing::warn!(target: "fencelock::loss", ?name, %claim, "lock lost before its release");
                releasing
                    .report
                    .take()
                    .map(|report| report.send(Err(Error::lost(name, Loss::Gone))));
                return self.finish(&mut duty);
            }
            Err(error) => error,
        };
        releasing.awaited = false;
        releasing.failures += 1;
        if releasing.failures == 1 && now - releasing.since < QUICK_FAILURE {
            return self.set(grant, &mut duty, now);
        }
        if !std::mem::replace(&mut releasing.quiet, true) {
            grant.meters.release_failures.increment(1);
            tracing::warn!(?name, %claim, "release failed, and is retried for a lease: {error}");
        }
        releasing.report.take().map(|report| report.send(Err(error)));
        match now - releasing.since < grant.claim.terms.lease {
            true => self.set(grant, &mut duty, now + retry_pause(grant)),
            false => self.finish(&mut duty),
        }
    }

    /// Takes the outcome of a renewal that was sent at `sent`.
    pub fn renewed(
        &mut self,
        grant: &Arc<Grant>,
        outcome: Result<Renewal>,
        (sent, margin): (Moment, Duration),
        now: Moment,
    ) {
        let mut duty = grant.duty.lock();
        match &mut duty.phase {
            Phase::Held { renewing } => *renewing = false,
            _ if matches!(outcome, Ok(Renewal::Gone)) => return,
            Phase::Releasing(releasing) => return releasing.crossed = true,
            Phase::Done => return self.release_again(grant, &mut duty, now),
        }
        let mut due = now;
        match outcome {
            Ok(Renewal::Renewed) => {
                let until = sent + grant.claim.terms.lease.saturating_sub(margin);
                if let Ok(left) = grant.extend(now, until) {
                    grant.meters.renewals.increment(1);
                    grant.meters.left_at_renewal.record(left);
                    drop(duty);
                    return self.renew_after(grant, sent);
                }
            }
            Ok(Renewal::Gone) => grant.lose(now, Loss::Gone),
            Ok(Renewal::Revoked) => grant.lose(now, Loss::Revoked),
            Err(error) => {
                let claim = &grant.claim;
                tracing::info!(name = ?claim.name, claim = %claim.id, "renewal failed: {error}");
                grant.meters.renewal_failures.increment(1);
                due = (now + retry_pause(grant)).min(grant.deadline());
            }
        }
        self.set(grant, &mut duty, due);
    }

    /// The next thing that is due. `margin` gives the part of a lease that is not counted on.
    pub fn pop_due(
        &mut self,
        now: Moment,
        margin: impl Fn(Duration) -> Duration,
    ) -> Option<(Arc<Grant>, Task)> {
        loop {
            let (&(due, _), grant) =
                self.grants.first_key_value().filter(|(key, _)| key.0 <= now)?;
            let grant = grant.clone();
            let mut duty = grant.duty.lock();
            let (next, task) = match &mut duty.phase {
                Phase::Held { renewing } => {
                    grant.meters.lateness.record(now - due);
                    let deadline = grant.deadline();
                    let lapses = deadline + margin(grant.claim.terms.lease);
                    match grant.check(now) {
                        Ok(_) if *renewing || deadline == grant.limit => (deadline, None),
                        Ok(_) => {
                            *renewing = true;
                            (deadline, Some(Task::Renew))
                        }
                        // A holder that has heard of its loss may need the rest of its time to stop.
                        Err(_) if now < lapses => (lapses, Some(Task::Lost)),
                        Err(_) => (now, Some(Task::Lapsed)),
                    }
                }
                Phase::Releasing(releasing) => match std::mem::take(&mut releasing.awaited) {
                    true => (now + UNANSWERED, None),
                    // Its outcome sets the next time.
                    false => (Moment::NEVER, Some(Task::Release)),
                },
                Phase::Done => unreachable!("a finished grant is off the schedule"),
            };
            self.set(&grant, &mut duty, next);
            drop(duty);
            if let Some(task) = task {
                return Some((grant, task));
            }
        }
    }

    /// Has the watchdog send every outstanding release now.
    pub fn hurry_releases(&mut self, now: Moment) {
        for grant in self.grants.values().cloned().collect::<Vec<_>>() {
            let mut duty = grant.duty.lock();
            if let Phase::Releasing(releasing) = &mut duty.phase {
                releasing.awaited = false;
                self.set(&grant, &mut duty, now);
            }
        }
    }

    /// Whether a release is outstanding that has not failed yet.
    pub fn has_hopeful_releases(&self) -> bool {
        self.grants().any(|grant| {
            matches!(&grant.duty.lock().phase, Phase::Releasing(releasing) if releasing.failures < 2)
        })
    }
}
