//! Every workload, with its contenders and targets.

use crate::job::{Activity, Library, Section, Topology};
use crate::metric::Metric::{self, *};
use crate::target::{Rival, Target};
use crate::workload::Role::{Baseline, Peer, Subject};
use crate::workload::{Contender, Group, Shape, Workload};

pub const FENCELOCK: Contender = Contender::new("fencelock", Library::Fencelock, Subject);
pub const RLOCK: Contender = Contender::new("Redisson RLock", Library::Redisson, Peer);
pub const RFENCED: Contender =
    Contender::new("Redisson RFencedLock", Library::RedissonFenced, Peer);
const RUEIDIS: Contender = Contender::new("rueidislock", Library::Rueidislock, Peer);
const REDSYNC: Contender = Contender::new("redsync", Library::Redsync, Peer);
const RSLOCK: Contender = Contender::new("rslock", Library::Rslock, Peer);
const RUEIDIS_TUNED: Contender = RUEIDIS.tuned("rueidislock, tuned");
const SET_NX: Contender = Contender::new("SET NX PX + Lua", Library::SetNx, Baseline);
/// The section alone, back to back: what a lock that cost nothing would reach.
pub const NO_LOCK: Contender =
    Contender::new("no lock, one task", Library::NoLock, Baseline).in_shape(shape(1, 1));

/// The workloads of the quick mode.
pub const QUICK: [&str; 4] = ["hot-empty", "hot-redis", "own-64", "own-1"];

const fn shape(processes: usize, tasks: usize) -> Shape {
    Shape { processes, tasks }
}

const fn reference(name: &'static str) -> Contender {
    Contender::new(name, Library::Fencelock, Baseline)
}

pub fn all() -> Vec<Workload> {
    let targets = with_targets();
    let delayed: Vec<_> = targets[..5].iter().map(delayed).collect();
    let tenfold = targets.iter().filter_map(tenfold).collect();
    [targets, delayed, extras(), tenfold].concat()
}

fn with_targets() -> Vec<Workload> {
    let faster = |times| Target::times(GrantsPerSecond, Rival::BestPeer, times);
    let fairer = |metric, times| Target::times(metric, Rival::BestPeer, times);
    let near_no_lock = Target::times(GrantsPerSecond, Rival::Named(NO_LOCK.name), 0.85);
    vec![
        hot("hot-empty", shape(4, 16), Section::Memory).aim([faster(20.0)]),
        hot("hot-redis", shape(4, 16), Section::Redis)
            .aim([faster(2.0).or(near_no_lock), fairer(P99WaitMs, 20.0)]),
        hot("hot-processes", shape(8, 1), Section::Redis)
            .aim([faster(1.0), fairer(WorstWaitMs, 10.0)]),
        own("own-64", 64).aim([faster(1.5)]),
        own("own-1024", 1024).aim([faster(1.5)]),
        own("own-1", 1).aim([faster(0.9)]),
        own("replica", 64)
            .on(Topology::Replicated)
            .between(&[FENCELOCK, RLOCK, RFENCED])
            .aim([faster(5.0)]),
        own("redlock", 64)
            .on(Topology::Redlock)
            .between(&[FENCELOCK, REDSYNC, RSLOCK])
            .aim([faster(1.2)]),
        held(),
        waiting(),
        command(),
    ]
}

fn held() -> Workload {
    let limits = [
        Target::at_most(LocksLost, 0.0),
        Target::at_most(BytesEach, 1000.0),
        Target::at_most(PercentOfCore, 10.0),
    ];
    let workload = own("held", 100_000).doing(Activity::Hold, "100,000 locks held by one client");
    workload.between(&[FENCELOCK]).aim(limits)
}

fn waiting() -> Workload {
    let few = reference("fencelock, 10 waiting").in_shape(shape(1, 10));
    // A thousand times the waiters; the allowance is for the jitter of their one timer.
    let flat = Target::times(CommandsPerSecond, Rival::Named(few.name), 0.67);
    let workload = hot("waiting", shape(1, 10_000), Section::Nothing);
    workload
        .doing(Activity::Queue, "10,000 tasks waiting on one name")
        .between(&[FENCELOCK, few])
        .aim([flat])
}

fn command() -> Workload {
    let flock = Contender::new("flock", Library::Flock, Baseline);
    let workload = own("command", 1).doing(Activity::Command, "`fencelock run NAME -- true`");
    workload.between(&[FENCELOCK, flock]).aim([Target::within(
        RunMs,
        Rival::Named(flock.name),
        5.0,
    )])
}

fn extras() -> Vec<Workload> {
    let beside = |workload: Workload, subject, other: Contender| {
        workload.between(&[subject, other]).aim([compare(GrantsPerSecond, other)])
    };
    let blocking = Contender::new("fencelock, blocking", Library::FencelockBlocking, Subject);
    let mut extras = Vec::new();
    for workload in [
        hot("blocking-hot", shape(4, 16), Section::Memory),
        own("blocking-64", 64),
        own("blocking-1", 1),
    ] {
        extras.push(beside(
            workload.noting("blocking API"),
            blocking,
            reference("fencelock, async"),
        ));
    }

    for workload in [hot("cluster-hot", shape(4, 16), Section::Memory), own("cluster-64", 64)] {
        let workload = workload.shortlisted();
        extras.push(
            workload.on(Topology::Cluster).aim([Target::ratio(GrantsPerSecond, Rival::BestPeer)]),
        );
    }

    let databases = [
        ("postgres", Topology::Postgres, Some("pg_advisory_lock")),
        ("mysql", Topology::Mysql, Some("GET_LOCK")),
        ("sqlite", Topology::Sqlite, None),
    ];
    for (id, database, advisory) in databases {
        for workload in
            [hot(&format!("{id}-hot"), shape(4, 4), Section::Memory), own(&format!("{id}-16"), 16)]
        {
            let workload = workload.on(database).between(&[FENCELOCK]);
            extras.push(match advisory {
                Some(name) => {
                    beside(workload, FENCELOCK, Contender::new(name, Library::Advisory, Baseline))
                }
                None => workload,
            });
        }
        let fence = own(&format!("fence-{id}"), 1)
            .noting(&format!("a transaction on {} under each lock", place(database)));
        let fence = Workload { section: Section::Transaction, database: Some(database), ..fence };
        let fenced = Contender::new("fencelock, fenced", Library::FencelockFenced, Subject);
        extras.push(beside(fence, fenced, reference("fencelock, unfenced")));
    }
    extras.into_iter().map(|workload| Workload { group: Group::Extras, ..workload }).collect()
}

fn delayed(workload: &Workload) -> Workload {
    let id = format!("{}-delay", workload.id);
    Workload { id, group: Group::Delay, delayed: true, ..workload.clone() }
        .noting("1 ms each way")
        .shortlisted()
}

/// Cost is linear if the ratios are near 1: each of these metrics is a rate or is per item,
/// but for the CPU of holding, which may be ten times as high.
fn tenfold(workload: &Workload) -> Option<Workload> {
    let metrics: &[Metric] = match workload.activity {
        Activity::Cycle => &[GrantsPerSecond],
        Activity::Hold => &[BytesEach, PercentOfCore],
        Activity::Queue => &[CommandsPerSecond, BytesEach, GrantsPerSecond],
        Activity::Command => return None,
    };
    let larger = match workload.shape {
        Shape { processes: 1, tasks: 1 } => return None,
        Shape { processes, tasks: 1 } => shape(10 * processes, 1),
        Shape { processes, tasks } => shape(processes, 10 * tasks),
    };
    let usual = reference("fencelock, usual size").in_shape(workload.shape);
    let id = format!("{}-x10", workload.id);
    let workload = Workload { id, group: Group::Tenfold, shape: larger, ..workload.clone() };
    let targets = metrics.iter().map(|&metric| compare(metric, usual));
    Some(workload.noting("times ten").between(&[FENCELOCK, usual]).aim(targets))
}

fn compare(metric: Metric, other: Contender) -> Target {
    Target::ratio(metric, Rival::Named(other.name))
}

/// Nobody retries here, so there is no retry delay to tune.
pub fn own(id: &str, tasks: usize) -> Workload {
    Workload {
        id: id.to_owned(),
        title: if tasks == 1 {
            "Own name, 1 task".to_owned()
        } else {
            format!("Own names, {tasks} tasks")
        },
        group: Group::Targets,
        activity: Activity::Cycle,
        topology: Topology::Single,
        delayed: false,
        shape: shape(1, tasks),
        shared: false,
        section: Section::Nothing,
        database: None,
        contenders: vec![FENCELOCK, RLOCK, RFENCED, RUEIDIS_TUNED, REDSYNC, RSLOCK, SET_NX],
        targets: Vec::new(),
    }
}

pub fn hot(id: &str, shape: Shape, section: Section) -> Workload {
    let mut contenders = vec![FENCELOCK, RLOCK, RFENCED, RUEIDIS, RUEIDIS_TUNED];
    contenders.extend([
        REDSYNC,
        REDSYNC.tuned("redsync, tuned"),
        RSLOCK,
        RSLOCK.tuned("rslock, tuned"),
        SET_NX,
    ]);
    let work = if section == Section::Redis {
        contenders.push(NO_LOCK);
        "GET + SET"
    } else {
        "empty section"
    };
    let plural = if shape.tasks == 1 { "" } else { "s" };
    let title =
        format!("One name, {} processes x {} task{plural}, {work}", shape.processes, shape.tasks);
    Workload { title, shape, shared: true, section, contenders, ..own(id, 1) }
}

fn place(topology: Topology) -> &'static str {
    match topology {
        Topology::Single => "Redis",
        Topology::Replicated => "Redis with one replica acknowledging",
        Topology::Cluster => "Redis Cluster",
        Topology::Redlock => "five Redlock nodes",
        Topology::Postgres => "PostgreSQL",
        Topology::Mysql => "MariaDB",
        Topology::Sqlite => "SQLite",
    }
}

impl Workload {
    fn on(self, topology: Topology) -> Self {
        Self { topology, ..self }.noting(&format!("on {}", place(topology)))
    }

    fn doing(self, activity: Activity, title: &str) -> Self {
        Self { activity, title: title.to_owned(), ..self }
    }

    fn noting(self, note: &str) -> Self {
        Self { title: format!("{}, {note}", self.title), ..self }
    }

    fn between(self, contenders: &[Contender]) -> Self {
        Self { contenders: contenders.to_vec(), ..self }
    }

    /// Saves time where a workload is repeated in another setting. `RFencedLock` does all that
    /// `RLock` does and more, so it is never the peer to beat.
    fn shortlisted(mut self) -> Self {
        self.contenders.retain(|contender| ![RFENCED.name, SET_NX.name].contains(&contender.name));
        self
    }

    fn aim(self, targets: impl IntoIterator<Item = Target>) -> Self {
        Self { targets: targets.into_iter().collect(), ..self }
    }
}
