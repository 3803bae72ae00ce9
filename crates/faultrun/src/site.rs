//! The servers of one store.

use std::net::SocketAddr;
use std::time::Duration;

use clap::ValueEnum;
use tempfile::TempDir;
use testbed::{Clock, Cluster, Ensemble, MariaDb, Postgres, Process, Redis, Sentinels};

use crate::Options;

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Store {
    Redis,
    /// A primary, its replicas and three Sentinels.
    Sentinel,
    /// Three primaries with a replica each.
    Cluster,
    /// Five nodes.
    Redlock,
    Postgres,
    Mysql,
    Sqlite,
    /// Three servers.
    Zookeeper,
}

pub enum Servers {
    /// One Redis, or the nodes of a Redlock.
    Nodes(Vec<Redis>),
    Sentinel(Sentinels),
    Cluster(Cluster),
    Postgres(Postgres),
    Mysql(MariaDb),
    Sqlite(TempDir),
    Zookeeper(Ensemble),
}

pub struct Site {
    pub servers: Servers,
    /// One for each node of a Redlock. Other stores' data nodes share one.
    pub clocks: Vec<Clock>,
    pub lease: Duration,
}

impl Site {
    /// A clock that can be stepped slows its server, so there is one only if `with_clocks`.
    pub fn start(options: &Options, with_clocks: bool) -> Self {
        let store = options.store;
        let nodes = if store == Store::Redlock { 5 } else { 1 };
        let clocks: Vec<_> =
            (0..nodes).filter(|_| with_clocks).map(|_| Clock::offset_by(0.0)).collect();
        let redis = |node: usize| {
            clocks.get(node).into_iter().fold(Redis::builder(), |it, clock| it.clock(clock))
        };
        let servers = match store {
            Store::Redis | Store::Redlock => {
                Servers::Nodes((0..nodes).map(|node| redis(node).start()).collect())
            }
            Store::Sentinel => Servers::Sentinel(
                Sentinels::builder().replicas(options.replicas).nodes(redis(0).relayed()).start(),
            ),
            Store::Cluster => Servers::Cluster(Cluster::start_with(1, redis(0).relayed())),
            Store::Postgres => Servers::Postgres(
                clocks.iter().fold(Postgres::builder(), |it, clock| it.clock(clock)).start(),
            ),
            Store::Mysql => Servers::Mysql(
                clocks.iter().fold(MariaDb::builder(), |it, clock| it.clock(clock)).start(),
            ),
            Store::Sqlite => Servers::Sqlite(TempDir::new().expect("a temporary directory")),
            Store::Zookeeper => Servers::Zookeeper(Ensemble::start()),
        };
        let lease = Duration::from_secs(options.lease.unwrap_or(match store {
            // A soak is to keep a lock for minutes, however busy the machine is.
            _ if options.soak => 10,
            Store::Zookeeper => 2,
            _ => 1,
        }));
        Self { servers, clocks, lease }
    }

    pub fn url(&self, accept: Option<&str>) -> String {
        let base = match &self.servers {
            Servers::Nodes(nodes) if nodes.len() == 1 => nodes[0].url(),
            Servers::Nodes(nodes) => {
                let hosts: Vec<_> = nodes.iter().map(|node| node.addr().to_string()).collect();
                format!("redlock://{}", hosts.join(","))
            }
            Servers::Sentinel(group) => group.url(),
            Servers::Cluster(cluster) => cluster.url(),
            Servers::Postgres(server) => server.url(),
            Servers::Mysql(server) => server.url(),
            Servers::Sqlite(dir) => format!("sqlite:{}/locks.db", dir.path().display()),
            Servers::Zookeeper(ensemble) => format!("{}/locks", ensemble.url()),
        };
        let accept = accept.map(|hazards| format!("&accept={hazards}")).unwrap_or_default();
        format!("{base}?lease={}s&timeout=1s{accept}", self.lease.as_secs())
    }

    /// The addresses that a worker can be given relays to. Sentinel and Cluster tell their own.
    pub fn fixed_addresses(&self) -> Vec<SocketAddr> {
        match &self.servers {
            Servers::Nodes(nodes) => nodes.iter().map(Redis::addr).collect(),
            Servers::Postgres(server) => vec![server.addr()],
            Servers::Mysql(server) => vec![server.addr()],
            Servers::Zookeeper(ensemble) => ensemble.nodes().iter().map(|it| it.addr()).collect(),
            Servers::Sentinel(_) | Servers::Cluster(_) | Servers::Sqlite(_) => Vec::new(),
        }
    }

    /// The Redis that serves `name`, or one at random of a Redlock.
    pub fn redis(&self, name: &str, random: &mut fastrand::Rng) -> Option<&Redis> {
        match &self.servers {
            Servers::Nodes(nodes) => random.choice(nodes),
            Servers::Sentinel(group) => Some(group.primary()),
            Servers::Cluster(cluster) => Some(cluster.owner(name)),
            _ => None,
        }
    }

    /// The same for any store with a server.
    pub fn server(&self, name: &str, random: &mut fastrand::Rng) -> &Process {
        match &self.servers {
            Servers::Postgres(server) => server,
            Servers::Mysql(server) => server,
            Servers::Zookeeper(ensemble) => ensemble.leader(),
            _ => self.redis(name, random).expect("the fault suits the store"),
        }
    }

    /// Waits until the servers agree on their roles again.
    pub fn settle(&self) {
        match &self.servers {
            Servers::Sentinel(group) => group.wait_until_settled(),
            Servers::Cluster(cluster) => cluster.wait_until_settled(),
            Servers::Zookeeper(ensemble) => ensemble.wait_until_settled(),
            _ => {}
        }
    }

    /// In keys, rows, nodes, or on SQLite in pages.
    pub fn size(&self) -> u64 {
        let keys = |node: &Redis| node.query::<u64>(&["DBSIZE"]);
        let rows = |database: testbed::Database| {
            database.sql("SELECT count(*) FROM fencelock_locks").trim().parse().expect("a count")
        };
        match &self.servers {
            Servers::Nodes(nodes) => nodes.iter().map(keys).sum(),
            Servers::Sentinel(group) => keys(group.primary()),
            Servers::Cluster(cluster) => cluster.primaries().into_iter().map(keys).sum(),
            Servers::Postgres(server) => rows(server.database()),
            Servers::Mysql(server) => rows(server.database()),
            Servers::Sqlite(dir) => {
                dir.path().join("locks.db").metadata().expect("the database").len() / 4096
            }
            Servers::Zookeeper(ensemble) => ensemble.leader().node_count(),
        }
    }
}
