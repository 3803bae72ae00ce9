//! The one mechanism under every kind of lock.
//!
//! All state is in a [`Table`] behind one mutex, and changes by plain functions that take the time
//! as an argument. Three parties drive it: the application's tasks ([`hold`]), the [`pump`] that
//! carries their calls to the store in batches, and the [`watchdog`] that keeps grants alive.

mod exchange;
mod gate;
mod grant;
mod hold;
mod lanes;
mod pump;
mod schedule;
mod table;
mod watchdog;

use std::ops::Deref;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use tokio::runtime;
use tokio::sync::Notify;

pub(crate) use self::gate::Want;
pub(crate) use self::grant::Turn;
pub(crate) use self::hold::Hold;
use self::table::Table;
use crate::claim::ClientId;
use crate::clock::Clock;
use crate::name::Name;
use crate::store::{Context, Identity, Store};
use crate::{Error, Loss, Result};

/// The longest that dropping the last handle waits for releases to be sent.
const FLUSH: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub lease: Duration,
    pub timeout: Duration,
    /// Makes ids and jitter repeatable.
    pub seed: Option<u64>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { lease: Duration::from_secs(10), timeout: Duration::from_secs(2), seed: None }
    }
}

pub(crate) struct Engine {
    pub store: Arc<dyn Store>,
    pub clock: Clock,
    pub settings: Settings,
    table: Mutex<Table>,
    background: runtime::Handle,
    /// Both tell of progress after the table has closed: to tasks, and to a dropping thread.
    progress: Notify,
    progress_blocking: Condvar,
}

/// A background runtime that can be dropped inside another.
pub(crate) struct OwnRuntime(Option<runtime::Runtime>);

impl OwnRuntime {
    pub fn new() -> Result<Self> {
        let built = runtime::Builder::new_current_thread().enable_all().build();
        built.map(|runtime| Self(Some(runtime))).map_err(cannot_start)
    }
}

impl Deref for OwnRuntime {
    type Target = runtime::Runtime;

    fn deref(&self) -> &Self::Target {
        self.0.as_ref().expect("it is taken only on drop")
    }
}

impl Drop for OwnRuntime {
    fn drop(&mut self) {
        if let Some(runtime) = self.0.take() {
            runtime.shutdown_background();
        }
    }
}

fn cannot_start(error: impl std::fmt::Display) -> Error {
    Error::unavailable(format_args!("the lock client could not start: {error}"))
}

impl Engine {
    /// Starts the pump on the current runtime and the watchdog beside it, without I/O.
    pub fn start(
        settings: Settings,
        clock: Clock,
        open: impl FnOnce(Context) -> Result<Arc<dyn Store>>,
    ) -> Result<Arc<Handle>> {
        let current = runtime::Handle::try_current().map_err(|_| {
            Error::invalid(
                "the async client needs a tokio runtime; without one, use fencelock::blocking",
            )
        })?;
        // Paused time belongs to one runtime, so there the watchdog has to share it.
        let own = matches!(clock, Clock::Machine).then(OwnRuntime::new).transpose()?;
        let background = own.as_ref().map_or(current, |own| own.handle().clone());
        let engine = Self::assemble(settings, clock, background, open)?;
        let watchdog = watchdog::run(engine.clone());
        match own {
            Some(own) => {
                let thread = std::thread::Builder::new().name("fencelock-watchdog".into());
                thread.spawn(move || own.block_on(watchdog)).map_err(cannot_start)?;
            }
            None => drop(tokio::spawn(watchdog)),
        }
        pump::spawn(&engine);
        Ok(Arc::new(Handle(engine)))
    }

    /// As [`Engine::start`], but returns the pump and the watchdog for the caller to poll, or not to.
    #[cfg(test)]
    pub fn start_by_hand(
        settings: Settings,
        clock: Clock,
        open: impl FnOnce(Context) -> Result<Arc<dyn Store>>,
    ) -> Result<(Arc<Handle>, [futures_util::future::BoxFuture<'static, ()>; 2])> {
        let engine = Self::assemble(settings, clock, runtime::Handle::current(), open)?;
        let pump = Box::pin(pump::run(engine.clone(), engine.store.clone()));
        Ok((Arc::new(Handle(engine.clone())), [pump, Box::pin(watchdog::run(engine))]))
    }

    fn assemble(
        settings: Settings,
        clock: Clock,
        background: runtime::Handle,
        open: impl FnOnce(Context) -> Result<Arc<dyn Store>>,
    ) -> Result<Arc<Self>> {
        let entropy = || settings.seed.map_or_else(getrandom::u64, Ok).map_err(cannot_start);
        let (client, random) = (ClientId(entropy()?), fastrand::Rng::with_seed(entropy()?));

        let slot = Arc::new(OnceLock::<Weak<Self>>::new());
        let woken = slot.clone();
        let store = open(Context {
            identity: Identity {
                client,
                host: rustix::system::uname().nodename().to_string_lossy().into(),
                pid: std::process::id(),
            },
            lease: settings.lease,
            timeout: settings.timeout,
            wake: Arc::new(move |name| {
                if let Some(engine) = woken.get().and_then(Weak::upgrade) {
                    engine.table.lock().wake(name, engine.clock.now());
                }
            }),
            clock: clock.clone(),
            background: background.clone(),
        })?;
        let engine = Arc::new(Self {
            table: Mutex::new(Table::new(store.clone(), client, random)),
            store,
            clock,
            settings,
            background,
            progress: Notify::new(),
            progress_blocking: Condvar::new(),
        });
        slot.get_or_init(|| Arc::downgrade(&engine));
        Ok(engine)
    }

    fn is_real_time(&self) -> bool {
        matches!(self.clock, Clock::Machine)
    }

    fn report_progress(&self) {
        self.progress.notify_waiters();
        self.progress_blocking.notify_all();
    }

    /// Whether a name that no task waits for still has a call to send or an answer to get.
    pub fn is_tidying(&self, name: &Name) -> bool {
        self.table.lock().gates.get(name).is_some_and(|gate| gate.active && gate.head().is_none())
    }

    pub async fn close(&self, limit: Duration) -> Result<()> {
        self.table.lock().close(self.clock.now());
        let idle = async {
            loop {
                let progress = self.progress.notified();
                if self.table.lock().is_idle() {
                    return;
                }
                progress.await;
            }
        };
        if tokio::time::timeout(limit, idle).await.is_ok() {
            return Ok(());
        }
        let (table, now) = (self.table.lock(), self.clock.now());
        let live: Vec<_> =
            table.schedule.grants().filter(|grant| grant.check(now).is_ok()).collect();
        live.iter().for_each(|grant| grant.lose(now, Loss::Closed));
        Err(match live.first() {
            Some(grant) => Error::lost(&grant.claim.name, Loss::Closed),
            None => {
                Error::unavailable("a release was not confirmed in time; it lapses within a lease")
            }
        })
    }
}

/// What clients, requests and guards share. The engine runs until the last one is dropped.
pub(crate) struct Handle(Arc<Engine>);

impl Deref for Handle {
    type Target = Engine;

    fn deref(&self) -> &Engine {
        &self.0
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        let mut table = self.table.lock();
        let flushed = std::mem::replace(&mut table.closed, true);
        table.abandoned = true;
        table.agenda.alarm.notify_one();
        table.schedule.alarm.notify_one();
        if !flushed && self.is_real_time() {
            // The process may be about to exit, as when a guard is dropped at the end of `main`.
            table.schedule.hurry_releases(self.clock.now());
            let pending = |table: &mut Table| table.schedule.has_hopeful_releases();
            self.progress_blocking.wait_while_for(&mut table, pending, FLUSH);
        }
    }
}
