//! Everything in one run, and the run itself from start to verdict.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use futures_util::future::{BoxFuture, join_all};
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep, timeout};

use super::link::{Link, View};
use super::node::Node;
use super::oracle::{Oracle, Promise, Violation};
use super::plan::{LONGEST_AT_LEAST, LONGEST_DELAY, Plan, Safeguard, Scenario, ms};
use super::process::{Process, Thread};
use super::{faults, work};
use crate::claim::ClientId;
use crate::driver::{Engine, Settings};
use crate::state::Driver;
use crate::store::quorum::Quorum;
use crate::store::{Batch, Context, Store, Wake};
use crate::{ClaimId, Client, Ticket};

/// How soon a release must have had its effect, when nothing is in its way.
const PROMPTLY: Duration = ms(80);
/// Far longer than all the work takes, one request after another.
const RUN_LIMIT: Duration = Duration::from_secs(120);

pub struct World {
    pub plan: Arc<Plan>,
    pub processes: Vec<Arc<Process>>,
    /// For each process, notified when it crashes.
    pub crashes: Vec<Notify>,
    /// The latest ticket, which any task may try, however often it has been used.
    pub ticket: Mutex<Option<Ticket>>,
    start: Instant,
    nodes: Mutex<Vec<Node>>,
    network: Mutex<Network>,
    oracle: Mutex<Oracle>,
    clients: Mutex<Vec<(ClientId, Wake)>>,
    trace: Option<Mutex<Vec<String>>>,
}

pub struct Network {
    random: Rng,
    pub is_faulty: bool,
    /// The server that the failover manager names, and how many failovers there have been.
    pub primary: (usize, u64),
    /// A process, a node, and until when nothing passes between them.
    pub cuts: Vec<(usize, usize, Duration)>,
}

pub struct Outcome {
    pub violation: Option<Violation>,
    pub guards: u64,
    pub losses: u64,
    pub trace: Vec<String>,
}

/// Runs `future` on virtual time.
pub fn block_on<T>(future: impl Future<Output = T>) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_time().start_paused(true).build().expect("a runtime").block_on(future)
}

pub fn simulate(seed: u64, off: Option<Safeguard>, traced: bool) -> Outcome {
    block_on(async {
        let mut random = Rng::with_seed(seed);
        let world = World::new(Plan::draw(&mut random, off), &mut random, traced);
        world.note(format_args!("seed {seed}: {:?}", world.plan));
        world.run(random).await;
        let oracle = world.oracle();
        let trace = world.trace.as_ref().map(|trace| trace.lock().clone()).unwrap_or_default();
        Outcome {
            violation: oracle.violation.clone(),
            guards: oracle.guards,
            losses: oracle.losses,
            trace,
        }
    })
}

impl World {
    pub fn new(plan: Plan, random: &mut Rng, traced: bool) -> Arc<Self> {
        let plan = Arc::new(plan);
        let mut nodes: Vec<_> = (0..plan.nodes).map(|_| Node::new(&plan, random)).collect();
        // A standby has its primary's clock, as it reads the same deadlines.
        nodes.resize(plan.servers(), nodes[0].clone());
        Arc::new(Self {
            processes: (0..plan.processes).map(Process::new).map(Arc::new).collect(),
            crashes: (0..plan.processes).map(|_| Notify::new()).collect(),
            ticket: Mutex::default(),
            start: Instant::now(),
            nodes: Mutex::new(nodes),
            network: Mutex::new(Network {
                random: random.fork(),
                is_faulty: plan.scenario == Scenario::AllFaults,
                primary: (0, 0),
                cuts: Vec::new(),
            }),
            oracle: Mutex::new(Oracle::new(&plan)),
            clients: Mutex::default(),
            trace: traced.then(Mutex::default),
            plan,
        })
    }

    async fn run(self: &Arc<Self>, mut random: Rng) {
        let faults = tokio::spawn(faults::inflict_all(self.clone(), random.fork()));
        let processes: Vec<_> =
            self.processes.iter().map(|process| self.run_process(process, random.fork())).collect();
        let survivors = timeout(RUN_LIMIT, join_all(processes)).await;
        faults.await.expect("a fault does not panic");
        let Ok(survivors) = survivors else {
            if self.plan.has(Safeguard::Expiry) {
                self.report_violation(Promise::Fairness, format_args!("a request never ended"));
            }
            return;
        };

        // A release is retried for a lease, may then be delayed, and what it leaves has to lapse.
        sleep(2 * self.plan.lease + 6 * self.plan.timeout + ms(600)).await;
        let quiet_from = self.now();
        sleep(LONGEST_DELAY + 2 * LONGEST_AT_LEAST).await;
        if self.oracle().last_traffic > quiet_from {
            self.report_violation(
                Promise::NoGhost,
                format_args!("an idle client still calls the store"),
            );
        }
        if (0..self.plan.servers()).any(|node| self.node(node, |node| node.keeps_anything())) {
            self.report_violation(Promise::BoundedMemory, format_args!("the store is not empty"));
        }
        for (client, process) in survivors.iter().zip(&self.processes) {
            if !process.was_paused(self.now()) && client.close(Duration::ZERO).await.is_err() {
                self.report_violation(
                    Promise::BoundedMemory,
                    format_args!("a client is not empty"),
                );
            }
        }
    }

    pub fn client(self: &Arc<Self>, process: &Arc<Process>, random: &mut Rng) -> Client {
        let Plan { lease, timeout, .. } = *self.plan;
        let settings = Settings { lease, timeout, seed: Some(random.u64(..)) };
        let open = |context| Ok(self.connect(process, context, random.fork()));
        let (world, this, own_thread) =
            (self.clone(), process.clone(), self.plan.has(Safeguard::OwnThread));
        let spawn_driver = move |driver, task| match driver {
            Driver::Watchdog if own_thread => drop(world.spawn(&this, Thread::Watchdog, task)),
            _ => drop(world.spawn(&this, Thread::Application, task)),
        };
        let engine = Engine::start_simulated(settings, open, spawn_driver).expect("an engine");
        Client { engine }
    }

    /// Runs a process until its work is done or it crashes, and leaves its client running.
    async fn run_process(self: &Arc<Self>, process: &Arc<Process>, mut random: Rng) -> Client {
        let client = self.client(process, &mut random);
        let tasks = (0..self.plan.tasks).map(|_| {
            let task = work::Task::new(self, process, &client, random.fork());
            self.spawn(process, Thread::Application, Box::pin(task.run()))
        });
        tokio::select! {
            biased;
            _ = join_all(tasks) => {}
            () = self.crashes[process.index].notified() => {}
        }
        client
    }

    /// Runs `task` on a thread of `process`. A panic is a violation.
    fn spawn(
        self: &Arc<Self>,
        process: &Arc<Process>,
        thread: Thread,
        task: BoxFuture<'static, ()>,
    ) -> JoinHandle<()> {
        let (world, process) = (self.clone(), process.clone());
        let task = tokio::spawn(async move { process.on(thread, task).await });
        tokio::spawn(async move {
            if task.await.is_err_and(|error| error.is_panic()) {
                world.report_violation(Promise::NoPanic, format_args!("a task panicked"));
            }
        })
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
            let term = world.plan.has_standby.then_some(0);
            let view = Arc::new(Mutex::new(View { node, term, asked_at: None }));
            Arc::new(Link { world, process, identity, view })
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

    pub fn report_violation(&self, promise: Promise, what: fmt::Arguments<'_>) {
        self.note(format_args!("VIOLATION of {promise:?}: {what}"));
        self.oracle().fail(promise, self.now(), what);
    }

    /// Runs `visit` on a node, then sends the wake-ups that it caused.
    pub fn node<T>(self: &Arc<Self>, index: usize, visit: impl FnOnce(&mut Node) -> T) -> T {
        let node = &mut self.nodes.lock()[index];
        let result = visit(node.at(self.now()));
        for (name, client) in node.outbox.drain(..) {
            let clients = self.clients.lock();
            let to = clients.iter().position(|(id, _)| *id == client).expect("a known client");
            let Some(delay) = self.transit_time(to, index) else { continue };
            let (process, wake) = (self.processes[to].clone(), clients[to].1.clone());
            tokio::spawn(async move {
                sleep(delay).await;
                process.on(Thread::Application, async { wake(Some(&name)) }).await;
            });
        }
        result
    }

    pub fn message_fails(&self) -> bool {
        let mut network = self.network();
        network.is_faulty && network.random.f32() < self.plan.message_faults
    }

    /// How long one message between a process and a node takes, if it arrives.
    pub fn transit_time(&self, process: usize, node: usize) -> Option<Duration> {
        let (fails, now) = (self.message_fails(), self.now());
        let Network { random, cuts, .. } = &mut *self.network();
        if cuts.iter().any(|cut| (cut.0, cut.1) == (process, node) && now < cut.2) {
            return None;
        }
        match fails {
            true => random.bool().then(|| LONGEST_DELAY.mul_f32(random.f32().powi(2))),
            false => Some(ms(random.u64(..=4))),
        }
    }

    /// Notes when claims were first sent, and checks that releases take effect if no fault stops them.
    pub fn check_batch(self: &Arc<Self>, batch: &Batch) {
        for acquire in &batch.acquires {
            self.oracle().sent.entry(acquire.claim.id).or_insert(self.now());
        }
        for release in &batch.releases {
            if self.plan.scenario != Scenario::AllFaults && release.linger.is_zero() {
                tokio::spawn(self.clone().expect_gone(release.name.clone(), release.id));
            }
        }
    }

    async fn expect_gone(self: Arc<Self>, name: crate::name::Name, claim: ClaimId) {
        sleep(PROMPTLY).await;
        let has = |node: &usize| self.node(*node, |node| node.has(&name, claim));
        if (0..self.plan.nodes).filter(has).count() > self.plan.nodes / 2 {
            self.report_violation(Promise::NoGhost, format_args!("{claim} outlasts its release"));
        }
    }
}
