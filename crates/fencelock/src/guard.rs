//! Proof of holding a lock.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_all;
use smallvec::{SmallVec, smallvec};

use crate::claim::Terms;
use crate::engine::{Hold, Turn, Want};
use crate::{ClaimId, Error, Loss, Mode, Result, Token};

pub(crate) type Holds = SmallVec<[Arc<Hold>; 1]>;

/// A view of a lock that is held: its token, and whether it is still valid.
///
/// It is cheap to clone and does not keep the lock; the [`Guard`] does. For a request of several
/// names, it is valid while all of them are.
#[derive(Clone)]
pub struct Held {
    /// One for each name, in byte order.
    pub(crate) turns: SmallVec<[Arc<Turn>; 1]>,
}

impl Held {
    /// The lock's name; of several, the first in byte order.
    pub fn name(&self) -> &str {
        &self.turns[0].grant.claim.name
    }

    /// The fencing token of [`name`](Held::name).
    pub fn token(&self) -> Token {
        self.turns[0].token
    }

    /// The id of the grant of [`name`](Held::name), as logs and `status` show it.
    pub fn claim(&self) -> ClaimId {
        self.turns[0].grant.claim.id
    }

    /// How the lock is held.
    pub fn mode(&self) -> Mode {
        self.turns[0].grant.claim.terms.mode
    }

    /// The lease that is being renewed.
    pub fn lease(&self) -> Duration {
        self.turns[0].grant.claim.terms.lease
    }

    /// A view of each name on its own, in byte order.
    pub fn each(&self) -> impl Iterator<Item = Self> {
        self.turns.iter().map(|turn| Self { turns: smallvec![turn.clone()] })
    }

    /// Whether the lock is still held, by the local clock and without I/O. Once it fails, it always
    /// does.
    ///
    /// A process can be paused right after this check, so only the fence protects a write.
    pub fn check(&self) -> Result<()> {
        self.turns.iter().try_for_each(|turn| {
            turn.check().map(drop).map_err(|loss| Error::lost(&turn.grant.claim.name, loss))
        })
    }

    /// How long the lock is certain to last if no renewal succeeds. Zero once it is lost.
    pub fn valid_for(&self) -> Duration {
        self.turns.iter().map(|turn| turn.check().unwrap_or_default()).min().unwrap_or_default()
    }

    /// Completes when the lock is lost or released, with the reason. A lease that runs out is
    /// reported before the store can grant the lock again.
    ///
    /// # Cancel safety
    ///
    /// It changes nothing, and can be called any number of times.
    pub fn lost(&self) -> impl Future<Output = Loss> + Send + use<> {
        let turns = self.turns.clone();
        async move {
            match &turns[..] {
                [only] => only.lost().await,
                all => select_all(all.iter().map(|turn| Box::pin(turn.lost()))).await.0,
            }
        }
    }

    /// Work counts as a success only if the lock outlasted it. Its own error says more than the loss.
    pub(crate) fn vouch<T, E>(&self, result: Result<T, E>) -> Result<Result<T, E>> {
        if result.is_ok() {
            self.check()?;
        }
        Ok(result)
    }
}

impl fmt::Debug for Held {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let entries = self.turns.iter().map(|turn| (&turn.grant.claim.name, turn.token));
        f.debug_map().entries(entries).finish()
    }
}

/// A lock that is held, and renewed, until this is dropped. It has every method of [`Held`].
///
/// Dropping it releases in the background; a release that fails is logged and retried.
#[must_use = "dropping a guard releases the lock"]
pub struct Guard {
    held: Held,
    holds: Holds,
}

impl Guard {
    pub(crate) fn new(holds: Holds) -> Self {
        Self { held: Held { turns: holds.iter().map(|hold| hold.turn.clone()).collect() }, holds }
    }

    pub(crate) fn into_holds(self) -> Holds {
        self.holds
    }

    /// A view to give to the work, or to another task.
    pub fn held(&self) -> Held {
        self.held.clone()
    }

    /// Releases the lock, and reports how that went. A nested guard of an [`Owner`](crate::Owner)
    /// releases only if it is the last.
    ///
    /// # Errors
    ///
    /// `Lost` if the lock was lost before now. `Unavailable` if the store did not confirm; the
    /// release is then retried in the background, and the claim lapses within a lease.
    ///
    /// # Cancel safety
    ///
    /// The release starts with the call and goes on if the future is dropped.
    pub fn release(self) -> impl Future<Output = Result<()>> + Send + use<> {
        let mut outcome = self.check();
        let releases: SmallVec<[_; 1]> =
            self.holds.into_iter().filter_map(Arc::into_inner).map(Hold::release).collect();
        async move {
            for release in releases {
                outcome = outcome.and(release.await);
            }
            outcome
        }
    }

    /// Turns an exclusive lock into a shared one, with a new token. No writer gets in between.
    ///
    /// # Errors
    ///
    /// `Invalid` unless this is the only guard of an exclusive lock; otherwise as for a request.
    /// The lock is released on any error.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future releases the lock.
    pub async fn downgrade(self) -> Result<Self> {
        self.check()?;
        if self.mode() != Mode::Exclusive
            || self.holds.iter().any(|hold| Arc::strong_count(hold) > 1)
        {
            return Err(Error::invalid("only the sole guard of an exclusive lock can downgrade"));
        }
        let mut shared = Holds::new();
        for Hold { handle, turn, .. } in self.holds.iter().map(|hold| &**hold) {
            let (grant, now) = (&turn.grant, handle.clock.now());
            let claim = &grant.claim;
            let want = Want {
                terms: Terms {
                    mode: Mode::Shared,
                    at_least: grant.stands_until - now,
                    ..claim.terms.clone()
                },
                at_most: None,
                limit: grant.limit,
                replaces: Some(claim.id),
            };
            turn.end();
            match handle.acquire(&claim.name, &want, now, now).await {
                Err(error) if error.is_busy() => return Err(Error::lost(&claim.name, Loss::Gone)),
                hold => shared.push(Arc::new(hold?)),
            }
        }
        Ok(Self::new(shared))
    }
}

impl Deref for Guard {
    type Target = Held;

    fn deref(&self) -> &Held {
        &self.held
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(&self.held).finish()
    }
}
