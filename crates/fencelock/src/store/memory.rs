//! A store in this process's memory, for unit tests.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::runtime::{Handle, RuntimeFlavor};

use super::ledger::{Ledger, micros};
use super::{Answers, Batch, Context, Renew, Renewal, Store, Wake};
use crate::address::{self, Address};
use crate::claim::{ClientId, check_lease};
use crate::clock::{Clock, Moment};
use crate::doctor::Finding;
use crate::engine::{Engine, Settings};
use crate::name::Name;
use crate::{Client, Error, Holder, Result, Revoke, Status, Token};

const WINDOW: Duration = Duration::from_millis(50);

/// A lock store for unit tests, which can be told to fail.
///
/// `connect("memory:")` gives a client of a new, private store. Use this type to give several
/// clients one store, or to inject faults. On a current-thread runtime it follows tokio's paused
/// time.
///
/// ```
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> fencelock::Result<()> {
/// let store = fencelock::MemoryStore::new();
/// let guard = store.connect()?.lock("report").await?;
/// store.expire("report");
/// assert_eq!(guard.lost().await, fencelock::Loss::Gone);
/// # Ok(())
/// # }
/// ```
#[derive(Clone)]
pub struct MemoryStore {
    clock: Clock,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    ledgers: BTreeMap<Name, Ledger>,
    clients: BTreeMap<ClientId, Wake>,
    last_token: u64,
    down: bool,
}

/// Only a current-thread runtime can pause its time.
pub(crate) fn clock_for_this_runtime() -> Clock {
    match Handle::try_current().map(|runtime| runtime.runtime_flavor()) {
        Ok(RuntimeFlavor::CurrentThread) => Clock::of_this_runtime(),
        _ => Clock::Machine,
    }
}

pub(super) fn open(address: &mut Address, context: Context) -> Result<Arc<dyn Store>> {
    if address.has_hosts() || !address.path.is_empty() {
        return Err(address::invalid("memory: takes no host or path"));
    }
    Ok(MemoryStore::on(context.clock.clone()).serve(context))
}

impl MemoryStore {
    /// An empty store.
    pub fn new() -> Self {
        Self::on(clock_for_this_runtime())
    }

    fn on(clock: Clock) -> Self {
        Self { clock, state: Arc::default() }
    }

    /// A new client, which contends with the others as a separate process would.
    pub fn connect(&self) -> Result<Client> {
        self.connect_with_lease(Settings::default().lease)
    }

    /// A new client whose requests have this lease unless they ask for another.
    pub fn connect_with_lease(&self, lease: Duration) -> Result<Client> {
        let settings = Settings { lease: check_lease(lease)?, ..Settings::default() };
        Engine::start(settings, self.clock.clone(), |context| Ok(self.serve(context)))
            .map(Client::new)
    }

    /// Forgets the name's holders, as a store that loses a key does. They find out when they next
    /// renew.
    pub fn expire(&self, name: &str) {
        if let Ok(name) = Name::new(name) {
            self.update(&name, |ledger, _, _| ledger.holders.clear());
        }
    }

    /// Makes every call fail as unavailable, or work again. Leases run on meanwhile.
    pub fn set_down(&self, down: bool) {
        self.state.lock().down = down;
    }

    pub(crate) fn serve(&self, context: Context) -> Arc<dyn Store> {
        self.state.lock().clients.insert(context.identity.client, context.wake.clone());
        Arc::new(Arc::new(Connection { store: self.clone(), context }))
    }

    fn reachable(&self) -> Result<&Self> {
        match self.state.lock().down {
            true => Err(Error::unavailable("the memory store is down").changed_nothing()),
            false => Ok(self),
        }
    }

    /// Runs `change` with the name's ledger, the time and the token counter.
    fn update<T>(&self, name: &Name, change: impl FnOnce(&mut Ledger, u64, &mut u64) -> T) -> T {
        let mut state = self.state.lock();
        let now = micros(self.clock.now() - Moment::default());
        let mut ledger = state.ledgers.remove(name).unwrap_or_default();
        ledger.advance(now);
        let result = change(&mut ledger, now, &mut state.last_token);
        let wake = ledger.call_head(now).and_then(|client| state.clients.get(&client).cloned());
        if ledger.expiry().is_some() {
            state.ledgers.insert(name.clone(), ledger);
        }
        drop(state);
        if let Some(wake) = wake {
            wake(Some(name));
        }
        result
    }

    fn status(&self, name: &Name) -> Status {
        self.update(name, |ledger, now, _| ledger.status(now, name))
    }
}

impl Default for MemoryStore {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for MemoryStore {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MemoryStore").finish_non_exhaustive()
    }
}

struct Connection {
    store: MemoryStore,
    context: Context,
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.store.state.lock().clients.remove(&self.context.identity.client);
    }
}

impl Connection {
    fn apply_now(&self, batch: &Batch) -> Result<Answers> {
        let (store, who) = (self.store.reachable()?, &self.context.identity);
        let mut answers = Answers::default();
        for name in &batch.leaves {
            store.update(name, |ledger, _, _| ledger.leave(who.client));
        }
        for release in &batch.releases {
            let found = store.update(&release.name, |ledger, now, _| ledger.release(now, release));
            answers.releases.push(Ok(found));
        }
        for acquire in &batch.acquires {
            answers.acquires.push(store.update(&acquire.claim.name, |ledger, now, last_token| {
                ledger.acquire(now, who, acquire, WINDOW, || {
                    let token = Token(*last_token + 1);
                    *last_token += u64::from(acquire.tokens);
                    Ok((token, acquire.tokens))
                })
            }));
        }
        Ok(answers)
    }
}

impl Store for Arc<Connection> {
    fn kind(&self) -> &'static str {
        "memory"
    }

    fn twin(&self) -> Arc<dyn Store> {
        Arc::new(self.clone())
    }

    fn ready(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async { self.store.reachable().map(drop) })
    }

    fn apply<'a>(&'a self, batch: &'a Batch) -> BoxFuture<'a, Answers> {
        Box::pin(async {
            self.apply_now(batch).unwrap_or_else(|error| Answers::failed(batch, &error))
        })
    }

    fn renew<'a>(&'a self, claims: &'a [Renew]) -> BoxFuture<'a, Vec<Result<Renewal>>> {
        let renew = |renew: &Renew| {
            let store = self.store.reachable()?;
            Ok(store.update(&renew.claim.name, |ledger, now, _| ledger.renew(now, renew)))
        };
        Box::pin(async move { claims.iter().map(renew).collect() })
    }

    fn inspect<'a>(&'a self, name: &'a Name) -> BoxFuture<'a, Result<Status>> {
        Box::pin(async { Ok(self.store.reachable()?.status(name)) })
    }

    fn list<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Vec<Status>>> {
        Box::pin(async move {
            let store = self.store.reachable()?;
            let names: Vec<Name> = store.state.lock().ledgers.keys().cloned().collect();
            let names = names.iter().filter(|name| name.starts_with(prefix));
            Ok(names.map(|name| store.status(name)).filter(Status::is_held).collect())
        })
    }

    fn revoke<'a>(&'a self, name: &'a Name, how: Revoke) -> BoxFuture<'a, Result<Vec<Holder>>> {
        Box::pin(async move {
            Ok(self.store.reachable()?.update(name, |ledger, now, _| ledger.revoke(now, how)))
        })
    }

    fn diagnose<'a>(&'a self, _: Option<&'a Name>) -> BoxFuture<'a, Vec<Finding>> {
        Box::pin(async {
            vec![Finding::warning(
                "scope",
                "this store lives in one process",
                "outside unit tests, use a store that all contenders share",
            )]
        })
    }
}
