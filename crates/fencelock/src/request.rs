//! A request for a lock, and running work under it.

use std::future::IntoFuture;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::time::Duration;

use smallvec::SmallVec;
use tracing::Instrument;

use crate::claim::{Terms, check_lease};
use crate::clock::Moment;
use crate::engine::{Hold, Want};
use crate::guard::Holds;
use crate::name::{Name, plain_text};
use crate::owner::Nesting;
use crate::{Client, Error, ErrorKind, Guard, Held, Mode, Result};

const DEFAULT_WAIT: Duration = Duration::from_secs(30);
const MAX_AT_LEAST: Duration = Duration::from_secs(366 * 86_400);

/// What to lock and how. Await it for a [`Guard`], or [`run`](Request::run) work under it.
///
/// # Errors
///
/// `Busy` if others have the lock for the whole wait. An outage is waited out too, and is
/// `Unavailable` if it lasts. Anything that waiting cannot mend fails at once.
///
/// # Cancel safety
///
/// Dropping the future at any point leaves the queue, and releases a grant that raced the drop.
#[derive(Clone, Debug)]
#[must_use = "a request does nothing until it is awaited or run"]
pub struct Request {
    client: Client,
    nesting: Option<Arc<Nesting>>,
    /// In byte order, or the first thing that was wrong with the request.
    pub(crate) names: Result<SmallVec<[Name; 1]>>,
    want: Want,
    wait: Duration,
}

impl Request {
    pub(crate) fn new(
        client: Client,
        nesting: Option<Arc<Nesting>>,
        names: impl IntoIterator<Item: AsRef<str>>,
    ) -> Self {
        let names = names.into_iter().map(|name| Name::new(name.as_ref()));
        let names = names.collect::<Result<SmallVec<_>>>().and_then(|mut names| {
            names.sort_unstable();
            names.dedup();
            match names.is_empty() {
                true => Err(Error::invalid("no lock name was given")),
                false => Ok(names),
            }
        });
        let terms = Terms {
            mode: Mode::Exclusive,
            lease: client.lease(),
            at_least: Duration::ZERO,
            label: None,
        };
        let want = Want { terms, at_most: None, limit: Moment::NEVER, replaces: None };
        Self { client, nesting, names, want, wait: DEFAULT_WAIT }
    }

    fn with(mut self, change: impl FnOnce(&mut Want) -> Result<()>) -> Self {
        if let (Err(error), true) = (change(&mut self.want), self.names.is_ok()) {
            self.names = Err(error);
        }
        self
    }

    fn mode(self, mode: Mode) -> Self {
        self.with(|want| match (std::mem::replace(&mut want.terms.mode, mode), mode) {
            (_, Mode::Permits(0)) => Err(Error::invalid("a semaphore needs at least one permit")),
            (Mode::Shared, Mode::Permits(_)) | (Mode::Permits(_), Mode::Shared) => {
                Err(Error::invalid("a request is either shared or for a permit, not both"))
            }
            _ => Ok(()),
        })
    }

    /// Waits this long for the lock; 30 s unless given. At the end the store is asked once more,
    /// so the call can take one round trip longer, or the URL's `timeout` in an outage.
    pub fn wait(self, wait: Duration) -> Self {
        Self { wait, ..self }
    }

    /// Waits until the lock is granted, through outages too.
    pub fn wait_forever(self) -> Self {
        self.wait(Duration::MAX)
    }

    /// Asks once and does not wait. It does not overtake those who do.
    pub fn try_now(self) -> Self {
        self.wait(Duration::ZERO)
    }

    /// How long the lock outlives a holder that has died or is cut off, from 50 ms to 24 h. It does
    /// not limit the work: the lease is renewed for as long as the guard lives.
    pub fn lease(self, lease: Duration) -> Self {
        self.with(|want| check_lease(lease).map(|lease| want.terms.lease = lease))
    }

    /// Text that `status` shows beside the holder, of up to 512 bytes.
    pub fn label(self, label: impl AsRef<str>) -> Self {
        self.with(|want| {
            want.terms.label =
                Some(plain_text("label", label.as_ref())?).filter(|text| !text.is_empty());
            Ok(())
        })
    }

    /// Asks for the read side: any number of shared holders, or one exclusive one. A waiting writer
    /// keeps later readers out.
    pub fn shared(self) -> Self {
        self.mode(Mode::Shared)
    }

    /// Asks for one of `permits` permits. All who use the name at once must give the same number.
    pub fn permits(self, permits: u32) -> Self {
        self.mode(Mode::Permits(permits))
    }

    /// A hard limit from the grant. The guard is then lost, with
    /// [`Loss::HoldLimit`](crate::Loss::HoldLimit), and the lock goes to the next in line.
    pub fn hold_at_most(self, limit: Duration) -> Self {
        self.with(|want| {
            want.at_most = Some(limit);
            match limit.is_zero() {
                true => Err(Error::invalid("hold_at_most must be more than zero")),
                false => Ok(()),
            }
        })
    }

    /// Keeps others out for this long from the grant, even after release, failure or a crash, so
    /// that a cron job on hosts with skewed clocks runs once. At most 366 days.
    pub fn hold_at_least(self, least: Duration) -> Self {
        self.with(|want| {
            want.terms.at_least = least;
            match least > MAX_AT_LEAST {
                true => Err(Error::invalid("hold_at_least must be at most 366 days")),
                false => Ok(()),
            }
        })
    }

    pub(crate) async fn acquire(self) -> Result<Guard> {
        let (names, handle) = (self.names?, &self.client.handle);
        let started = handle.clock.now();
        let deadline = started + self.wait;
        loop {
            let mut holds = Partial(Holds::new());
            for name in &names {
                let fresh = handle.acquire(name, &self.want, started, deadline);
                let hold = match &self.nesting {
                    None => fresh.await.map(Arc::new),
                    Some(nesting) => {
                        let wait = deadline - handle.clock.now();
                        Box::pin(nesting.enter(name, self.want.terms.mode, wait, fresh)).await
                    }
                };
                holds.0.push(hold?);
            }
            let guard = Guard::new(std::mem::take(&mut holds.0));
            // An earlier name can be lost during the wait for a later one.
            match if names.len() > 1 { guard.check() } else { Ok(()) } {
                Ok(()) => return Ok(guard),
                Err(error) => {
                    drop(Partial(guard.into_holds()));
                    if handle.clock.now() >= deadline || self.want.at_most.is_some() {
                        return Err(error);
                    }
                }
            }
        }
    }

    /// Runs `work` under the lock, then releases it.
    ///
    /// If the lock is lost the work is dropped where it stands, so its outcome is unknown: a
    /// request that it had sent may still be applied. Work that finishes under a valid guard keeps
    /// its result, even if the release fails.
    ///
    /// # Errors
    ///
    /// The request's, the work's own, or `Lost`.
    ///
    /// # Cancel safety
    ///
    /// Dropping the future drops the work, then releases the lock.
    pub async fn run<T, E, Fut>(self, work: impl FnOnce(Held) -> Fut) -> Result<T, E>
    where
        Fut: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        run_under(self.acquire().await?, work).await?
    }

    /// As [`run`](Request::run), but without waiting: `None` if somebody else has the lock.
    ///
    /// # Cancel safety
    ///
    /// As for `run`.
    pub async fn try_run<T, E, Fut>(self, work: impl FnOnce(Held) -> Fut) -> Result<Option<T>, E>
    where
        Fut: Future<Output = Result<T, E>>,
        E: From<Error>,
    {
        match self.try_now().acquire().await {
            Err(error) if error.kind() == ErrorKind::Busy => Ok(None),
            guard => run_under(guard?, work).await?.map(Some),
        }
    }
}

/// The names taken so far. If the rest fail no work has run, so `hold_at_least` must not keep them.
struct Partial(Holds);

impl Drop for Partial {
    fn drop(&mut self) {
        self.0.drain(..).filter_map(Arc::into_inner).for_each(Hold::give_back);
    }
}

/// The outer error is the lock's loss; the inner result is the work's.
pub(crate) async fn run_under<T, E, Fut>(
    guard: Guard,
    work: impl FnOnce(Held) -> Fut,
) -> Result<Result<T, E>>
where
    Fut: Future<Output = Result<T, E>>,
{
    let outcome = {
        let span = tracing::info_span!("lock", name = guard.name(), token = guard.token().get());
        let mut work = pin!(work(guard.held()).instrument(span));
        let mut lost = pin!(guard.lost());
        std::future::poll_fn(|context| {
            // The clock is read before each step, as the watchdog may not have run since a pause.
            let _ = lost.as_mut().poll(context);
            guard.check()?;
            work.as_mut().poll(context).map(|result| guard.vouch(result))
        })
        .await
    };
    // A failure is logged, and the claim lapses. After a loss the store may be out of reach.
    if guard.check().is_ok() {
        let _ = guard.release().await;
    }
    outcome
}

impl IntoFuture for Request {
    type Output = Result<Guard>;
    type IntoFuture = Pin<Box<dyn Future<Output = Result<Guard>> + Send>>;

    fn into_future(self) -> Self::IntoFuture {
        Box::pin(self.acquire())
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;
    use crate::{MemoryStore, Revoke};

    #[tokio::test(start_paused = true)]
    async fn a_multi_lock_that_starts_over_is_not_kept_out_by_its_own_hold_at_least() {
        let store = MemoryStore::new();
        let (ours, theirs) = (store.connect().unwrap(), store.connect().unwrap());
        let blocker = theirs.lock("b").await.unwrap();
        let request = ours.lock_all(["a", "b"]).hold_at_least(Duration::from_secs(3600));
        let both = tokio::spawn(request.into_future());
        sleep(Duration::from_secs(1)).await;
        theirs.revoke("a", Revoke::Now).await.unwrap();
        sleep(Duration::from_secs(4)).await;
        drop(blocker);
        assert!(both.await.unwrap().is_ok());
    }
}
