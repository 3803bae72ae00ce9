//! Everything in one run, and the run itself from start to verdict.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::join_all;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use super::link::Link;
use super::node::Node;
use super::oracle::{Breach, Oracle, Promise};
use super::plan::{Climate, LONGEST_AT_LEAST, LONGEST_DELAY, Plan, Safeguard, ms};
use super::process::{Process, Thread};
use super::{weather, work};
use crate::claim::ClientId;
use crate::clock::Clock;
use crate::engine::{Engine, Settings};
use crate::store::quorum::Quorum;
use crate::store::{Batch, Context, Store, Wake};
use crate::{ClaimId, Client};

/// How soon a release must have had its effect, when nothing is in its way.
const PROMPTLY: Duration = ms(80);
/// Far longer than all the work takes, one request after another.
const PATIENCE: Duration = Duration::from_secs(120);

pub struct World {
    pub plan: Arc<Plan>,
    pub processes: Vec<Arc<Process>>,
    /// By process: tells of its crash.
    pub crashes: Vec<Notify>,
    start: Instant,
    nodes: Mutex<Vec<Node>>,
    network: Mutex<Network>,
    oracle: Mutex<Oracle>,
    clients: Mutex<Vec<(ClientId, Wake)>>,
    trace: Option<Mutex<Vec<String>>>,
}

pub struct Network {
    random: Rng,
    pub stormy: bool,
    /// A process, a node, and until when nothing passes between them.
    pub cuts: Vec<(usize, usize, Duration)>,
}

pub struct Outcome {
    pub breach: Option<Breach>,
    pub guards: u64,
    pub losses: u64,
    pub trace: Vec<String>,
}

pub fn simulate(seed: u64, off: Option<Safeguard>, traced: bool) -> Outcome {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().expect("a runtime").block_on(async {
        let mut random = Rng::with_seed(seed);
        let plan = Arc::new(Plan::draw(&mut random, off));
        let world = Arc::new(World {
            processes: (0..plan.processes).map(Process::new).map(Arc::new).collect(),
            crashes: (0..plan.processes).map(|_| Notify::new()).collect(),
            start: Instant::now(),
            nodes: Mutex::new((0..plan.nodes).map(|_| Node::new(&plan, &mut random)).collect()),
            network: Mutex::new(Network {
                random: random.fork(),
                stormy: plan.climate == Climate::Storm,
                cuts: Vec::new(),
            }),
            oracle: Mutex::new(Oracle::new(plan.clone())),
            clients: Mutex::default(),
            trace: traced.then(Mutex::default),
            plan,
        });
        world.note(format_args!("seed {seed}: {:?}", world.plan));
        world.run(random).await;
        let oracle = world.oracle();
        let trace = world.trace.as_ref().map(|trace| trace.lock().clone()).unwrap_or_default();
        Outcome {
            breach: oracle.breach.clone(),
            guards: oracle.guards,
            losses: oracle.losses,
            trace,
        }
    })
}

impl World {
    async fn run(self: &Arc<Self>, mut random: Rng) {
        let weather = tokio::spawn(weather::blow(self.clone(), random.fork()));
        let lives: Vec<_> =
            self.processes.iter().map(|process| self.live(process, random.fork())).collect();
        let survivors = timeout(PATIENCE, join_all(lives)).await;
        weather.await.expect("the weather does not panic");
        let Ok(survivors) = survivors else {
            if self.plan.has(Safeguard::Expiry) {
                self.breach(Promise::Fairness, format_args!("a request never ended"));
            }
            return;
        };

        // A release is retried for a lease, may then be delayed, and what it leaves has to lapse.
        sleep(self.plan.lease + 4 * self.plan.timeout + ms(600)).await;
        let quiet_from = self.now();
        sleep(LONGEST_DELAY + 2 * LONGEST_AT_LEAST).await;
        if self.oracle().last_traffic > quiet_from {
            self.breach(Promise::NoGhost, format_args!("an idle client still calls the store"));
        }
        if (0..self.plan.nodes).any(|node| self.node(node, |node| node.keeps_anything())) {
            self.breach(Promise::BoundedMemory, format_args!("the store is not empty"));
        }
        for (client, process) in survivors.iter().zip(&self.processes) {
            if !process.was_paused(self.now()) && client.close(Duration::ZERO).await.is_err() {
                self.breach(Promise::BoundedMemory, format_args!("a client is not empty"));
            }
        }
    }

    /// Runs a process until its work is done or it crashes, and leaves its client running.
    async fn live(self: &Arc<Self>, process: &Arc<Process>, mut random: Rng) -> Client {
        let Plan { lease, timeout, .. } = *self.plan;
        let settings = Settings { lease, timeout, seed: Some(random.u64(..)) };
        let open = |context| Ok(self.connect(process, context, random.fork()));
        let (handle, [pump, watchdog]) =
            Engine::start_by_hand(settings, Clock::of_this_runtime(), open).expect("an engine");
        let spawn = |thread, task| {
            let (world, process) = (self.clone(), process.clone());
            let task = tokio::spawn(async move { process.on(thread, task).await });
            tokio::spawn(async move {
                if task.await.is_err_and(|error| error.is_panic()) {
                    world.breach(Promise::NoPanic, format_args!("a task panicked"));
                }
            })
        };
        let own_thread = self.plan.has(Safeguard::OwnThread);
        spawn(Thread::Application, pump);
        spawn(if own_thread { Thread::Background } else { Thread::Application }, watchdog);
        let client = Client::new(handle);
        let tasks = (0..self.plan.tasks).map(|_| {
            let task = work::Task::new(self, process, &client, random.fork());
            spawn(Thread::Application, Box::pin(task.run()))
        });
        tokio::select! {
            biased;
            _ = join_all(tasks) => {}
            () = self.crashes[process.index].notified() => {}
        }
        client
    }

    fn connect(
        self: &Arc<Self>,
        process: &Arc<Process>,
        context: Context,
        random: Rng,
    ) -> Arc<dyn Store> {
        let Context { mut identity, wake, .. } = context;
        (identity.host, identity.pid) = ("".into(), 0);
        self.clients.lock().push((identity.client, wake));
        let link = |node| {
            let (world, process, identity) = (self.clone(), process.clone(), identity.clone());
            Arc::new(Link { world, process, identity, node })
        };
        match self.plan.nodes {
            1 => link(0),
            nodes => Arc::new(Quorum::new((0..nodes).map(link).collect(), random)),
        }
    }

    /// The true time, which is also that of every client's clock. The nodes' drift against it.
    pub fn now(&self) -> Duration {
        self.start.elapsed()
    }

    pub fn network(&self) -> MutexGuard<'_, Network> {
        self.network.lock()
    }

    pub fn oracle(&self) -> MutexGuard<'_, Oracle> {
        self.oracle.lock()
    }

    pub fn note(&self, event: fmt::Arguments<'_>) {
        if let Some(trace) = &self.trace {
            trace.lock().push(format!("{:>6} {event}", self.now().as_millis()));
        }
    }

    pub fn breach(&self, promise: Promise, what: fmt::Arguments<'_>) {
        self.note(format_args!("BREACH of {promise:?}: {what}"));
        self.oracle().fail(promise, self.now(), what);
    }

    /// Lets `visit` at a node, then sends the wake-ups that it caused.
    pub fn node<T>(self: &Arc<Self>, index: usize, visit: impl FnOnce(&mut Node) -> T) -> T {
        let node = &mut self.nodes.lock()[index];
        let result = visit(node.at(self.now()));
        for (name, client) in node.outbox.drain(..) {
            let clients = self.clients.lock();
            let to = clients.iter().position(|(id, _)| *id == client).expect("a known client");
            let Some(delay) = self.passage(to, index) else { continue };
            let (process, wake) = (self.processes[to].clone(), clients[to].1.clone());
            tokio::spawn(async move {
                sleep(delay).await;
                process.on(Thread::Application, async { wake(Some(&name)) }).await;
            });
        }
        result
    }

    pub fn has_mishap(&self) -> bool {
        let mut network = self.network();
        network.stormy && network.random.f32() < self.plan.mishaps
    }

    /// How long one message between a process and a node takes, if it arrives.
    pub fn passage(&self, process: usize, node: usize) -> Option<Duration> {
        let (mishap, now) = (self.has_mishap(), self.now());
        let Network { random, cuts, .. } = &mut *self.network();
        if cuts.iter().any(|cut| (cut.0, cut.1) == (process, node) && now < cut.2) {
            return None;
        }
        match mishap {
            true => random.bool().then(|| LONGEST_DELAY.mul_f32(random.f32().powi(2))),
            false => Some(ms(random.u64(..=4))),
        }
    }

    /// Notes when claims were first sent, and in calm weather follows up their releases.
    pub fn see_batch(self: &Arc<Self>, batch: &Batch) {
        for acquire in &batch.acquires {
            self.oracle().sent.entry(acquire.claim.id).or_insert(self.now());
        }
        for release in &batch.releases {
            if self.plan.climate != Climate::Storm && release.linger.is_zero() {
                tokio::spawn(self.clone().expect_gone(release.name.clone(), release.id));
            }
        }
    }

    async fn expect_gone(self: Arc<Self>, name: crate::name::Name, claim: ClaimId) {
        sleep(PROMPTLY).await;
        let has = |node: &usize| self.node(*node, |node| node.has(&name, claim));
        if (0..self.plan.nodes).filter(has).count() > self.plan.nodes / 2 {
            self.breach(Promise::NoGhost, format_args!("{claim} outlasts its release"));
        }
    }
}
