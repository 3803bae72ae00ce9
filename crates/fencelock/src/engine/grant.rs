//! A granted claim and its validity, and one holder's turn with it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};

use crate::claim::Claim;
use crate::clock::{Clock, Moment};
use crate::store::{Release, Renew};
use crate::telemetry::Meters;
use crate::{Loss, Result, Token};

/// A claim that the store may have: from its grant until its release is confirmed.
pub(crate) struct Grant {
    pub claim: Claim,
    pub meters: Arc<Meters>,
    /// When `hold_at_most` ends it.
    pub limit: Moment,
    /// When `hold_at_least` lets it go.
    pub stands_until: Moment,
    validity: Mutex<Validity>,
    changed: Notify,
    /// Only touched with the table locked.
    pub(super) duty: Mutex<Duty>,
}

struct Validity {
    until: Moment,
    lost: Option<Loss>,
}

/// What the watchdog is to do with a grant, and when.
pub(super) struct Duty {
    /// With a number that no other grant on the schedule has.
    pub due: (Moment, u64),
    pub phase: Phase,
    /// Work has run under it, or under the claim that it replaced, so `hold_at_least` applies.
    pub used: bool,
}

pub(super) enum Phase {
    Held { renewing: bool },
    Releasing(Releasing),
    Done,
}

#[derive(Default)]
pub(super) struct Releasing {
    pub since: Moment,
    pub sends: u32,
    pub failures: u32,
    /// A send is in flight, so the watchdog lets one more due time pass before it sends another.
    pub awaited: bool,
    /// Nobody had the lock, or its holder knows that it is lost: the outcome is of no interest.
    pub quiet: bool,
    /// A renewal crossed the release, so one more has to follow.
    pub crossed: bool,
    pub report: Option<oneshot::Sender<Result<()>>>,
}

impl Grant {
    pub fn new(
        claim: Claim,
        meters: Arc<Meters>,
        now: Moment,
        until: Moment,
        limit: Moment,
    ) -> Self {
        Self {
            stands_until: now + claim.terms.at_least,
            claim,
            meters,
            limit,
            validity: Mutex::new(Validity { until, lost: None }),
            changed: Notify::new(),
            duty: Mutex::new(Duty {
                due: (Moment::NEVER, 0),
                phase: Phase::Held { renewing: false },
                used: false,
            }),
        }
    }

    pub fn mark_used(&self) {
        self.duty.lock().used = true;
    }

    /// The last moment that the holder was ever told to count on.
    pub fn deadline(&self) -> Moment {
        self.validity.lock().until.min(self.limit)
    }

    /// The time left, or why there is none. Once lost, always lost.
    pub fn check(&self, now: Moment) -> Result<Duration, Loss> {
        self.update(now, |_| ())
    }

    /// Moves the deadline out, unless it has passed: a late renewal revives nothing.
    pub fn extend(&self, now: Moment, until: Moment) -> Result<Duration, Loss> {
        self.update(now, |validity| validity.until = validity.until.max(until))
    }

    pub fn lose(&self, now: Moment, loss: Loss) {
        let _ = self.update(now, |validity| validity.lost = Some(loss));
    }

    fn update(&self, now: Moment, change: impl FnOnce(&mut Validity)) -> Result<Duration, Loss> {
        let mut validity = self.validity.lock();
        if let Some(loss) = validity.lost {
            return Err(loss);
        }
        let deadline = validity.until.min(self.limit);
        match now < deadline {
            true => change(&mut validity),
            false if deadline == self.limit => validity.lost = Some(Loss::HoldLimit),
            false => validity.lost = Some(Loss::Expired),
        }
        let Some(loss) = validity.lost else { return Ok(deadline - now) };
        drop(validity);
        if loss != Loss::Released {
            self.meters.lost(loss);
            let Claim { name, id, .. } = &self.claim;
            tracing::warn!(target: "fencelock::loss", ?name, claim = %id, "lock lost: {loss}");
        }
        self.changed.notify_waiters();
        Err(loss)
    }

    pub fn renewal(&self, now: Moment) -> Renew {
        Renew {
            claim: self.claim.clone(),
            ttl: self.claim.terms.lease.max(self.stands_until - now),
        }
    }

    /// The release to send, unless one was confirmed meanwhile.
    pub fn release(&self, now: Moment) -> Option<Release> {
        let mut duty = self.duty.lock();
        let Phase::Releasing(releasing) = &mut duty.phase else { return None };
        releasing.sends += 1;
        releasing.awaited = true;
        Some(Release {
            name: self.claim.name.clone(),
            id: self.claim.id,
            mode: self.claim.terms.mode,
            linger: if duty.used { self.stands_until - now } else { Duration::ZERO },
        })
    }
}

/// One holder's time with a grant, under a token of its own.
pub(crate) struct Turn {
    pub grant: Arc<Grant>,
    pub token: Token,
    pub since: Moment,
    clock: Clock,
    ended: AtomicBool,
}

impl Turn {
    pub fn new(grant: Arc<Grant>, token: Token, since: Moment, clock: Clock) -> Self {
        Self { grant, token, since, clock, ended: AtomicBool::new(false) }
    }

    pub fn check(&self) -> Result<Duration, Loss> {
        let validity = self.grant.check(self.clock.now());
        if validity.is_ok() && self.ended.load(Ordering::SeqCst) {
            return Err(Loss::Released);
        }
        validity
    }

    /// Loses the grant, unless it has passed to another holder.
    pub fn lose(&self, loss: Loss) {
        if !self.ended.load(Ordering::SeqCst) {
            self.grant.lose(self.clock.now(), loss);
        }
    }

    pub fn end(&self) {
        self.ended.store(true, Ordering::SeqCst);
        self.grant.changed.notify_waiters();
    }

    /// Needs no timer: the watchdog checks each grant at its deadline.
    pub async fn lost(&self) -> Loss {
        loop {
            let changed = self.grant.changed.notified();
            if let Err(loss) = self.check() {
                return loss;
            }
            changed.await;
        }
    }
}
