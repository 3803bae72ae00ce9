//! The [`Store`] trait, and the choice of a store by URL.
//!
//! A store keeps claims and queues. It knows nothing of guards, renewal timing, re-entry or
//! metrics, which are written once, above this trait.

pub(crate) mod ledger;
pub(crate) mod memory;
pub(crate) mod quorum;
#[cfg(feature = "redis")]
mod redis;
#[cfg(feature = "sql")]
pub(crate) mod sql;
#[cfg(feature = "zookeeper")]
mod zookeeper;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use tokio::runtime::Handle;

use crate::address::{self, Address};
use crate::claim::{Claim, ClientId, Terms};
use crate::clock::Clock;
use crate::doctor::Finding;
use crate::name::Name;
use crate::{ClaimId, Error, Holder, Mode, Result, Revoke, Status, Token};

/// Every call is idempotent by claim id, and ends within about [`Context::timeout`].
pub(crate) trait Store: Send + Sync + 'static {
    /// The store's kind, as the metrics label it.
    fn kind(&self) -> &'static str;

    /// The same store over connections of its own, opened on first use. The watchdog renews
    /// through it, on its own runtime.
    fn twin(&self) -> Arc<dyn Store>;

    /// Connects, and refuses a set-up that would break exclusion.
    fn ready(&self) -> BoxFuture<'_, Result<()>>;

    /// Refuses, without I/O, a claim that this store cannot keep soundly.
    fn admit(&self, _name: &Name, _terms: &Terms) -> Result<()> {
        Ok(())
    }

    /// The lease of a request that asks for none, if the store rather than the URL decides it.
    fn lease(&self) -> Option<Duration> {
        None
    }

    /// How much of a lease is not counted on, as clocks drift and timers fire late.
    fn margin(&self, lease: Duration) -> Duration {
        default_margin(lease)
    }

    /// A small number that is equal for names on one server. A batch holds one route, so that a
    /// server that hangs delays only its own names.
    fn route(&self, _name: &Name) -> usize {
        0
    }

    /// The most calls in one batch, and the most batches in flight on one route.
    fn capacity(&self) -> Capacity {
        Capacity { batch: 128, flights: 8 }
    }

    /// Applies the leaves, then the releases, then the acquires.
    fn apply<'a>(&'a self, batch: &'a Batch) -> BoxFuture<'a, Answers>;

    /// Sets each claim's time to live, and creates none. One answer for each, in order.
    fn renew<'a>(&'a self, claims: &'a [Renew]) -> BoxFuture<'a, Vec<Result<Renewal>>>;

    fn inspect<'a>(&'a self, name: &'a Name) -> BoxFuture<'a, Result<Status>>;

    /// The held names that start with `prefix`, in any order. The timeout applies to each page.
    fn list<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Vec<Status>>>;

    /// Revokes the name's holders, and returns them.
    fn revoke<'a>(&'a self, name: &'a Name, how: Revoke) -> BoxFuture<'a, Result<Vec<Holder>>>;

    /// Checks the store's set-up, also where [`Store::ready`] refuses it.
    fn diagnose<'a>(&'a self, name: Option<&'a Name>) -> BoxFuture<'a, Vec<Finding>>;
}

pub(crate) fn default_margin(lease: Duration) -> Duration {
    lease / 20 + Duration::from_millis(5)
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Capacity {
    pub batch: usize,
    pub flights: usize,
}

/// What a store is given by the client that it serves.
#[derive(Clone)]
pub(crate) struct Context {
    pub identity: Identity,
    /// The URL's lease.
    pub lease: Duration,
    /// How long one call may take.
    pub timeout: Duration,
    pub wake: Wake,
    pub clock: Clock,
    /// The watchdog's runtime, for work that a blocked application must not starve.
    pub background: Handle,
}

/// Who a client is, as `status` shows it.
#[derive(Clone, Debug)]
pub(crate) struct Identity {
    pub client: ClientId,
    pub host: Arc<str>,
    pub pid: u32,
}

/// Hints that a name's waiters should look again; with `None`, that all should, as hints may have
/// been missed. Never call it while holding a lock that a [`Store`] method takes.
pub(crate) type Wake = Arc<dyn Fn(Option<&str>) + Send + Sync>;

/// Calls that travel together. A name has at most one acquire here, and no other batch of this
/// client's with an acquire for it is in flight.
#[derive(Debug, Default)]
pub(crate) struct Batch {
    /// Names whose queue this client leaves. Failure goes unreported: a place lapses by itself.
    pub leaves: Vec<Name>,
    pub releases: Vec<Release>,
    pub acquires: Vec<Acquire>,
}

/// One answer for each release and acquire of a [`Batch`], in order.
#[derive(Debug, Default)]
pub(crate) struct Answers {
    /// Whether the store still had the claim.
    pub releases: Vec<Result<bool>>,
    pub acquires: Vec<Result<Answer>>,
}

impl Answers {
    pub fn failed(batch: &Batch, error: &Error) -> Self {
        Self {
            releases: vec![Err(error.clone()); batch.releases.len()],
            acquires: vec![Err(error.clone()); batch.acquires.len()],
        }
    }
}

/// One look at a name. Its claim id is new to the name; a release follows one whose outcome is unknown.
#[derive(Clone, Debug)]
pub(crate) struct Acquire {
    pub claim: Claim,
    /// How many consecutive tokens would be of use, so that local tasks can take turns.
    pub tokens: u32,
    /// Take or keep this client's place in the queue if the name is busy. A grant ends the place.
    pub place: Option<Place>,
    /// A downgrade: succeed, ahead of the queue, only by replacing this exclusive claim.
    pub replaces: Option<ClaimId>,
}

/// What a client remembers of its place, so that a store can forget one that it passes over.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Place {
    /// As the last [`Answer::Busy`] gave it.
    pub rank: Option<u64>,
    /// How often it was passed over. Each time doubles the window in which it must answer a call.
    pub misses: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Answer {
    /// The claim stands for its ttl, and owns `tokens` consecutive tokens (at least one).
    Granted { token: Token, tokens: u32 },
    /// Look again after `retry` at the latest. `place` is to be shown at the next look.
    Busy { retry: Duration, place: Place },
}

#[derive(Clone, Debug)]
pub(crate) struct Release {
    pub name: Name,
    pub id: ClaimId,
    pub mode: Mode,
    /// If not zero, the claim is not removed but left to lapse after this long.
    pub linger: Duration,
}

#[derive(Clone, Debug)]
pub(crate) struct Renew {
    pub claim: Claim,
    pub ttl: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Renewal {
    Renewed,
    Gone,
    Revoked,
}

/// Builds the store that a URL names, without I/O.
pub(crate) fn open(mut address: Address, context: Context) -> Result<Arc<dyn Store>> {
    let store = match address.scheme.as_str() {
        "memory" => memory::open(&mut address, context)?,
        #[cfg(feature = "mysql")]
        "mysql" | "mariadb" => sql::mysql::open(&mut address, context)?,
        #[cfg(feature = "postgres")]
        "postgres" | "postgresql" => sql::postgres::open(&mut address, context)?,
        #[cfg(feature = "sqlite")]
        "sqlite" => sql::sqlite::open(&mut address, context)?,
        #[cfg(feature = "redis")]
        scheme if redis::serves(scheme) => redis::open(&mut address, context)?,
        #[cfg(feature = "zookeeper")]
        "zookeeper" => zookeeper::open(&mut address, context)?,
        scheme => return Err(no_such_store(scheme)),
    };
    address.finish()?;
    Ok(store)
}

fn no_such_store(scheme: &str) -> Error {
    let feature = match scheme.split('+').next() {
        Some("redis" | "rediss" | "redlock" | "redlocks" | "valkey" | "valkeys")
            if !cfg!(feature = "redis") =>
        {
            "redis"
        }
        _ if matches!(scheme, "postgres" | "postgresql") => "postgres",
        _ if matches!(scheme, "mysql" | "mariadb") => "mysql",
        _ if matches!(scheme, "sqlite" | "zookeeper") => scheme,
        _ => {
            return address::invalid(
                "unknown scheme; it must start with redis://, rediss://, redis+sentinel://, \
                 redis+cluster://, redlock://, postgres://, mysql://, zookeeper://, sqlite: or memory:",
            );
        }
    };
    Error::unsupported(format_args!(
        "{scheme} needs the `{feature}` feature of the fencelock crate"
    ))
}
