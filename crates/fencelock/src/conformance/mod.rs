//! The behaviour that every store must show, written once over the public API.
//!
//! ```no_run
//! use fencelock::conformance::{Peer, Suite};
//!
//! Suite::new(|| async { Peer::new(fencelock::connect("sqlite:test.db?lease=2s").await.unwrap()) })
//!     .run();
//! ```

mod exclusion;
mod family;
mod leases;
mod operating;
mod waiting;

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use crate::{Client, ErrorKind, Guard, Request, Result};

/// How long a condition may take to come true on a loaded machine.
const PATIENCE: Duration = Duration::from_secs(60);
/// Most scenarios spend their time waiting for leases, so several run at once.
const AT_ONCE: usize = 8;

/// What a store may lack. The suite then checks that it says so, where it can.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Ability {
    /// Waiting processes are served in order.
    Queue,
    /// Semaphores.
    Permits,
    /// A request's own lease.
    OwnLease,
    /// `hold_at_least`.
    HoldAtLeast,
    /// A client's link can be cut; see [`Peer::severable`].
    Severing,
}

/// A client that stands for one process.
pub struct Peer {
    client: Client,
    sever: Option<Box<dyn Fn(bool) + Send + Sync>>,
}

impl Peer {
    /// A client with a lease of a few seconds.
    pub fn new(client: Client) -> Self {
        Self { client, sever: None }
    }

    /// Gives the means to cut this client alone off from the store (`true`), and to heal that.
    pub fn severable(self, sever: impl Fn(bool) + Send + Sync + 'static) -> Self {
        Self { sever: Some(Box::new(sever)), ..self }
    }

    fn sever(&self, cut: bool) {
        self.sever.as_ref().expect("give Peer::severable, or run without Ability::Severing")(cut);
    }
}

impl std::ops::Deref for Peer {
    type Target = Client;

    fn deref(&self) -> &Client {
        &self.client
    }
}

impl fmt::Debug for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.client.fmt(f)
    }
}

/// The suite, for one store.
pub struct Suite {
    connect: Box<dyn Fn() -> BoxFuture<'static, Peer> + Send + Sync>,
    lacks: Vec<Ability>,
}

type Scenario = (&'static str, for<'a> fn(&'a Stage<'a>) -> BoxFuture<'a, ()>);

/// Lists a file's scenarios.
macro_rules! scenarios {
    ($($name:ident),* $(,)?) => {
        pub(super) const SCENARIOS: &[super::Scenario] =
            &[$((stringify!($name), |stage| Box::pin($name(stage)))),*];
    };
}
use scenarios;

impl Suite {
    /// `connect` makes a new client of the same store each time.
    pub fn new<Fut>(connect: impl Fn() -> Fut + Send + Sync + 'static) -> Self
    where
        Fut: Future<Output = Peer> + Send + 'static,
    {
        Self { connect: Box::new(move || Box::pin(connect())), lacks: Vec::new() }
    }

    /// Declares something that the store lacks.
    pub fn without(mut self, ability: Ability) -> Self {
        self.lacks.push(ability);
        self
    }

    /// Runs every scenario, or those whose names contain `$FENCELOCK_SCENARIO`, each on a runtime
    /// of its own. Call it outside any runtime.
    ///
    /// # Panics
    ///
    /// If any fails, naming them all.
    pub fn run(self) {
        let only = std::env::var("FENCELOCK_SCENARIO").unwrap_or_default();
        let all = [
            leases::SCENARIOS,
            exclusion::SCENARIOS,
            waiting::SCENARIOS,
            family::SCENARIOS,
            operating::SCENARIOS,
        ];
        let pending =
            Mutex::new(all.into_iter().flatten().filter(|(name, _)| name.contains(&only)));
        let failed = Mutex::new(Vec::new());
        let next = || pending.lock().next();
        std::thread::scope(|scope| {
            for _ in 0..AT_ONCE {
                scope.spawn(|| {
                    while let Some(scenario) = next() {
                        if catch_unwind(AssertUnwindSafe(|| self.play(scenario))).is_err() {
                            failed.lock().push(scenario.0);
                        }
                    }
                });
            }
        });
        let failed = failed.into_inner();
        assert!(failed.is_empty(), "failed scenarios: {failed:#?}");
    }

    fn play(&self, (name, scenario): &Scenario) {
        let mut builder = tokio::runtime::Builder::new_multi_thread();
        let runtime = builder.worker_threads(2).enable_all().build().expect("a runtime");
        let stage = Stage { suite: self, name: format!("suite:{name}:{:x}", fastrand::u32(..)) };
        runtime.block_on(async { timeout(3 * PATIENCE, scenario(&stage)).await.expect("it hung") });
    }
}

impl fmt::Debug for Suite {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Suite").field("lacks", &self.lacks).finish_non_exhaustive()
    }
}

/// What a scenario is given: the store, and a name that nobody else uses.
struct Stage<'a> {
    suite: &'a Suite,
    name: String,
}

impl Stage<'_> {
    async fn peers<const N: usize>(&self) -> [Peer; N] {
        let mut peers = Vec::new();
        for _ in 0..N {
            peers.push((self.suite.connect)().await);
        }
        peers.try_into().expect("N were made")
    }

    fn has(&self, ability: Ability) -> bool {
        !self.suite.lacks.contains(&ability)
    }

    /// Whether the store has `ability`. If not, `request`, which needs it, must be unsupported.
    async fn supports(&self, ability: Ability, request: Request) -> bool {
        if !self.has(ability) {
            assert_eq!(kind(request.await), ErrorKind::Unsupported);
        }
        self.has(ability)
    }

    fn lock(&self, client: &Client) -> Request {
        client.lock(&self.name).wait(PATIENCE)
    }

    async fn hold(&self, client: &Client) -> Guard {
        self.lock(client).await.expect("the lock")
    }

    async fn assert_busy(&self, client: &Client) {
        assert_eq!(kind(self.lock(client).try_now().await), ErrorKind::Busy);
    }

    /// Waits until this many clients have a place, or on a store without a queue for a moment.
    async fn queued(&self, client: &Client, waiting: usize) {
        if !self.has(Ability::Queue) {
            return sleep(Duration::from_millis(200)).await;
        }
        let queued =
            || async { client.status(&self.name).await.is_ok_and(|s| s.waiting == waiting) };
        eventually("the queue has its length", queued).await;
    }
}

#[track_caller]
fn kind<T: fmt::Debug>(result: Result<T>) -> ErrorKind {
    result.expect_err("it should fail").kind()
}

async fn eventually<Fut: Future<Output = bool>>(what: &str, condition: impl Fn() -> Fut) {
    let deadline = Instant::now() + PATIENCE;
    while !condition().await {
        assert!(Instant::now() < deadline, "it never came true that {what}");
        sleep(Duration::from_millis(10)).await;
    }
}

/// Counts who is inside a section, and remembers the most.
#[derive(Clone, Default)]
struct Room(Arc<(AtomicU64, AtomicU64)>);

impl Room {
    async fn visit(&self, stay: Duration) {
        let (inside, most) = &*self.0;
        most.fetch_max(inside.fetch_add(1, Ordering::SeqCst) + 1, Ordering::SeqCst);
        sleep(stay).await;
        inside.fetch_sub(1, Ordering::SeqCst);
    }

    fn most(&self) -> u64 {
        self.0.1.load(Ordering::SeqCst)
    }
}
