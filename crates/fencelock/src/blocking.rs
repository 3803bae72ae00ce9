//! The same locks, for programs without an async runtime.
//!
//! ```
//! let locks = fencelock::blocking::connect("memory:")?;
//! let guard = locks.lock("report").acquire()?;
//! println!("working under token {}", guard.token());
//! guard.release()?;
//! # Ok::<(), fencelock::Error>(())
//! ```
//!
//! A thread cannot be cancelled, so work has to call [`Held::check`] between its steps. Each call
//! does its I/O on the calling thread.
//!
//! # Panics
//!
//! Calls that block panic inside an async task. Use the async client there.

use std::fmt;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

use crate::clock::Clock;
use crate::engine::OwnRuntime;
use crate::{Error, Held, Holder, Loss, Result, Revoke, Status};

/// As [`crate::connect`].
pub fn connect(url: &str) -> Result<Client> {
    let runtime = OwnRuntime::new()?;
    let client = runtime.block_on(crate::Client::connect(url, Some(Clock::Machine)))?;
    Ok(Client(Arc::new(Driver { client, runtime })))
}

struct Driver {
    client: crate::Client,
    runtime: OwnRuntime,
}

/// As [`crate::Client`].
#[derive(Clone)]
pub struct Client(Arc<Driver>);

impl Client {
    fn block_on<F: Future>(&self, future: F) -> F::Output {
        self.0.runtime.block_on(future)
    }

    fn request(&self, request: crate::Request) -> Request {
        Request { request, client: self.clone() }
    }

    /// As [`crate::Client::lease`].
    pub fn lease(&self) -> Duration {
        self.0.client.lease()
    }

    /// As [`crate::Client::lock`].
    pub fn lock(&self, name: impl AsRef<str>) -> Request {
        self.lock_all([name])
    }

    /// As [`crate::Client::lock_all`].
    pub fn lock_all(&self, names: impl IntoIterator<Item: AsRef<str>>) -> Request {
        self.request(self.0.client.lock_all(names))
    }

    /// As [`crate::Client::owner`].
    pub fn owner(&self) -> Owner {
        Owner { owner: self.0.client.owner(), client: self.clone() }
    }

    /// Short for `lock(name).lead(work)`; see [`Request::lead`].
    pub fn lead<T, E: From<Error>>(
        &self,
        name: &str,
        work: impl FnMut(Held) -> Result<T, E>,
    ) -> Result<T, E> {
        self.lock(name).lead(work)
    }

    /// Who leads `name` now, then each change, as [`crate::Leaders::changed`] gives them.
    pub fn leaders(&self, name: &str) -> impl Iterator<Item = Result<Option<Holder>>> + use<> {
        let (client, mut leaders) = (self.clone(), self.0.client.leaders(name));
        std::iter::repeat_with(move || client.block_on(leaders.changed()))
    }

    /// As [`crate::Client::status`].
    pub fn status(&self, name: &str) -> Result<Status> {
        self.block_on(self.0.client.status(name))
    }

    /// As [`crate::Client::list`].
    pub fn list(&self, prefix: &str) -> Result<Vec<Status>> {
        self.block_on(self.0.client.list(prefix))
    }

    /// As [`crate::Client::revoke`].
    pub fn revoke(&self, name: &str, how: Revoke) -> Result<Vec<Holder>> {
        self.block_on(self.0.client.revoke(name, how))
    }

    /// As [`crate::Client::close`].
    pub fn close(&self, timeout: Duration) -> Result<()> {
        self.block_on(self.0.client.close(timeout))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.client.fmt(f)
    }
}

/// As [`crate::Owner`].
#[derive(Clone, Debug)]
pub struct Owner {
    owner: crate::Owner,
    client: Client,
}

impl Owner {
    /// As [`crate::Owner::lock`].
    pub fn lock(&self, name: impl AsRef<str>) -> Request {
        self.lock_all([name])
    }

    /// As [`crate::Owner::lock_all`].
    pub fn lock_all(&self, names: impl IntoIterator<Item: AsRef<str>>) -> Request {
        self.client.request(self.owner.lock_all(names))
    }
}

/// As [`crate::Request`], with [`acquire`](Request::acquire) in place of `.await`.
#[derive(Clone, Debug)]
#[must_use = "a request does nothing until it is acquired or run"]
pub struct Request {
    request: crate::Request,
    client: Client,
}

macro_rules! settings {
    ($($method:ident($($argument:ident: $type:ty)?);)*) => {$(
        #[doc = concat!("As [`crate::Request::", stringify!($method), "`].")]
        pub fn $method(self, $($argument: $type)?) -> Self {
            Self { request: self.request.$method($($argument)?), ..self }
        }
    )*};
}

impl Request {
    settings! {
        wait(wait: Duration);
        wait_forever();
        try_now();
        lease(lease: Duration);
        label(label: impl AsRef<str>);
        shared();
        permits(permits: u32);
        hold_at_most(limit: Duration);
        hold_at_least(least: Duration);
    }

    /// Blocks until the lock is granted or the wait is over.
    pub fn acquire(self) -> Result<Guard> {
        let Self { request, client } = self;
        let (names, engine) = (request.names.clone()?, &client.0.client.handle);
        let guard = client.block_on(async {
            let guard = request.acquire().await;
            // Nothing drives the runtime between calls, so leave the store's queue before returning.
            if guard.as_ref().is_err_and(Error::is_busy) {
                while names.iter().any(|name| engine.is_tidying(name)) {
                    tokio::time::sleep(Duration::from_millis(1)).await;
                }
            }
            guard
        })?;
        Ok(Guard { guard: Some(guard), client })
    }

    /// Runs `work` under the lock, then releases it.
    ///
    /// # Errors
    ///
    /// The request's, the work's own, or `Lost` if the lock did not outlast the work.
    pub fn run<T, E: From<Error>>(self, work: impl FnOnce(Held) -> Result<T, E>) -> Result<T, E> {
        self.acquire()?.run(work)
    }

    /// As [`run`](Request::run), but without waiting: `None` if somebody else has the lock.
    pub fn try_run<T, E: From<Error>>(
        self,
        work: impl FnOnce(Held) -> Result<T, E>,
    ) -> Result<Option<T>, E> {
        match self.try_now().acquire() {
            Err(error) if error.is_busy() => Ok(None),
            guard => guard?.run(work).map(Some),
        }
    }

    /// As [`crate::Request::lead`]. The work should return once [`Held::check`] fails; it is then
    /// run again when this client next leads.
    pub fn lead<T, E: From<Error>>(
        self,
        mut work: impl FnMut(Held) -> Result<T, E>,
    ) -> Result<T, E> {
        let request = self.wait_forever();
        loop {
            let guard = request.clone().acquire()?;
            let result = work(guard.held());
            if guard.check().is_ok() {
                return result;
            }
        }
    }
}

/// As [`crate::Guard`]. Dropping it blocks until the release is confirmed or has failed.
#[derive(Debug)]
#[must_use = "dropping a guard releases the lock"]
pub struct Guard {
    guard: Option<crate::Guard>,
    client: Client,
}

const TAKEN: &str = "it is taken only by a method that consumes the guard";

impl Guard {
    fn run<T, E: From<Error>>(self, work: impl FnOnce(Held) -> Result<T, E>) -> Result<T, E> {
        self.vouch(work(self.held()))?
    }

    /// As [`crate::Guard::held`].
    pub fn held(&self) -> Held {
        Held::clone(self)
    }

    /// Blocks until the lock is lost and gives the reason, or `None` after `timeout`.
    pub fn wait_lost(&self, timeout: Duration) -> Option<Loss> {
        self.client.block_on(async { tokio::time::timeout(timeout, self.lost()).await.ok() })
    }

    /// As [`crate::Guard::release`].
    pub fn release(mut self) -> Result<()> {
        self.client.block_on(self.guard.take().expect(TAKEN).release())
    }

    /// As [`crate::Guard::downgrade`].
    pub fn downgrade(mut self) -> Result<Self> {
        self.guard = Some(self.client.block_on(self.guard.take().expect(TAKEN).downgrade())?);
        Ok(self)
    }
}

impl Deref for Guard {
    type Target = Held;

    fn deref(&self) -> &Held {
        self.guard.as_ref().expect(TAKEN)
    }
}

impl Drop for Guard {
    fn drop(&mut self) {
        // Inside a runtime blocking may panic, so there the watchdog sends the release.
        if let (Some(guard), Err(_)) = (self.guard.take(), tokio::runtime::Handle::try_current()) {
            let _ = self.client.block_on(guard.release());
        }
    }
}
