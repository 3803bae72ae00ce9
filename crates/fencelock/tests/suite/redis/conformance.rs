//! Each topology passes the suite. The restart grace has tests of its own, and is skipped here.

use fencelock::conformance::{Ability, Peer, Suite};
use testbed::{Cluster, Redis, Sentinels};

use crate::support::relayed_suite;

const OPTIONS: &str = "?lease=2s&accept=restart";

/// Clients learn these servers' addresses from the topology, so no relay of their own can cut them off.
fn discovered(url: String) -> Suite {
    let connect = move || {
        let url = url.clone();
        async move { Peer::new(fencelock::connect(&url).await.unwrap()) }
    };
    Suite::new(connect).without(Ability::Severing)
}

#[test]
fn a_primary_with_a_replica_conforms() {
    let primary = Redis::start();
    let _replica = Redis::builder().replica_of(&primary).start();
    relayed_suite(primary.url() + OPTIONS + "&prefix=app:", vec![primary.addr()]).run();
}

#[test]
fn sentinel_conforms() {
    let group = Sentinels::start();
    discovered(group.url() + OPTIONS).run();
}

#[test]
fn cluster_conforms() {
    let cluster = Cluster::start_with(1, Redis::builder());
    discovered(cluster.url() + OPTIONS + "&redisson=fenced").run();
}

#[test]
fn redlock_conforms() {
    let nodes = [(); 3].map(|()| Redis::start());
    let addresses = nodes.iter().map(Redis::addr).collect::<Vec<_>>();
    relayed_suite(super::redlock_url(&nodes) + OPTIONS, addresses)
        .without(Ability::Queue)
        .without(Ability::Permits)
        .run();
}
