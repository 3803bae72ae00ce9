//! The client: one store, shared by all of a program's tasks.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::address::{self, Address};
use crate::claim::check_lease;
use crate::clock::Clock;
use crate::engine::{Engine, Handle, Settings};
use crate::name::Name;
use crate::store::{self, Store, memory};
use crate::{Holder, Owner, Request, Result, Revoke, Status};

/// Connects to the store at `url` and checks that it is safe to lock on.
///
/// Every URL takes `?lease=` (10 s unless given), `?timeout=` for one call to the store (2 s), and
/// `?password_file=` or `?password_env=`.
///
/// # Errors
///
/// `Invalid` for a bad URL; `Unavailable`, `Denied` or `UnsafeStore` as the store turns out.
///
/// # Cancel safety
///
/// Dropping the future leaves nothing behind.
pub async fn connect(url: &str) -> Result<Client> {
    Client::connect(url, None).await
}

/// A connection to a lock store. It is cheap to clone; make one for each store and share it.
///
/// When the last clone and the last guard are gone, the drop waits up to a second for outstanding
/// releases to be sent, so a program may end with a guard in scope.
#[derive(Clone)]
pub struct Client {
    pub(crate) handle: Arc<Handle>,
}

impl Client {
    pub(crate) fn new(handle: Arc<Handle>) -> Self {
        Self { handle }
    }

    pub(crate) async fn connect(url: &str, clock: Option<Clock>) -> Result<Self> {
        let client = Self::open(Address::parse(url)?, clock)?;
        client.store().ready().await?;
        Ok(client)
    }

    pub(crate) fn open(mut address: Address, clock: Option<Clock>) -> Result<Self> {
        let mut settings = Settings::default();
        settings.lease = check_lease(address.take_duration("lease")?.unwrap_or(settings.lease))?;
        settings.timeout = address.take_duration("timeout")?.unwrap_or(settings.timeout);
        if !(Duration::from_millis(10)..=Duration::from_secs(600)).contains(&settings.timeout) {
            return Err(address::invalid("`timeout` must be from 10ms to 10m"));
        }
        let clock = clock.unwrap_or_else(|| match address.scheme.as_str() {
            "memory" => memory::clock_for_this_runtime(),
            _ => Clock::Machine,
        });
        Engine::start(settings, clock, |context| store::open(address, context)).map(Self::new)
    }

    pub(crate) fn store(&self) -> &dyn Store {
        &*self.handle.store
    }

    /// The lease of a request that asks for none.
    pub fn lease(&self) -> Duration {
        self.store().lease().unwrap_or(self.handle.settings.lease)
    }

    /// Starts a request for `name`: 1 to 512 bytes without control characters, compared byte for
    /// byte. Nothing happens until it is awaited or run.
    pub fn lock(&self, name: impl AsRef<str>) -> Request {
        self.lock_all([name])
    }

    /// Starts a request for all of `names` or none. They are taken in byte order, so two such
    /// requests cannot deadlock.
    pub fn lock_all(&self, names: impl IntoIterator<Item: AsRef<str>>) -> Request {
        Request::new(self.clone(), None, names)
    }

    /// A new owner, whose nested locks re-enter rather than wait for each other.
    pub fn owner(&self) -> Owner {
        Owner::new(self.clone())
    }

    /// Who holds `name`, and how many wait for it.
    ///
    /// # Cancel safety
    ///
    /// It changes nothing.
    pub async fn status(&self, name: &str) -> Result<Status> {
        self.store().inspect(&Name::new(name)?).await
    }

    /// The held names that start with `prefix`, in byte order. It reads in pages, so it blocks no
    /// store, and is not one instant's picture.
    ///
    /// # Cancel safety
    ///
    /// It changes nothing.
    pub async fn list(&self, prefix: &str) -> Result<Vec<Status>> {
        let mut list = self.store().list(prefix).await?;
        list.sort_unstable_by(|a, b| a.name.cmp(&b.name));
        list.dedup_by(|a, b| a.name == b.name);
        Ok(list)
    }

    /// Takes `name` from its holders, and returns them. It never deletes data that is not a lock.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the lock may or may not have been revoked.
    pub async fn revoke(&self, name: &str, how: Revoke) -> Result<Vec<Holder>> {
        self.store().revoke(&Name::new(name)?, how).await
    }

    /// Fails all waiting and later requests, of every clone, then waits for the live guards to end
    /// and their releases to be confirmed. It renews them meanwhile.
    ///
    /// # Errors
    ///
    /// If `timeout` passes first. Guards still alive are then lost, with
    /// [`Loss::Closed`](crate::Loss::Closed).
    ///
    /// # Cancel safety
    ///
    /// Once polled, the client stays closed; guards are renewed until they end.
    pub async fn close(&self, timeout: Duration) -> Result<()> {
        self.handle.close(timeout).await
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client").field("store", &self.store().kind()).finish_non_exhaustive()
    }
}
