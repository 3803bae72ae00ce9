//! The Redis servers and topologies do what other tests rely on.

use testbed::{Certs, Clock, Cluster, Redis, Sentinels};

fn get(redis: &Redis, key: &str) -> Option<String> {
    redis.query(&["GET", key])
}

/// Writes a key, and counts the replicas that acknowledge it within `millis`.
fn acknowledgements(primary: &Redis, key: &str, millis: u32) -> usize {
    let mut write = redis::pipe();
    write.set(key, "1").ignore().cmd("WAIT").arg(1).arg(millis);
    let (count,) = write.query(&mut primary.connection()).unwrap();
    count
}

#[test]
fn a_restart_keeps_or_loses_the_data_as_asked() {
    let redis = Redis::builder().ipv6().password("p w").start();
    redis.run(&["SET", "key", "1"]);
    redis.restart();
    assert!(get(&redis, "key").is_some());
    redis.restart_empty();
    assert_eq!(get(&redis, "key"), None);
    assert_eq!(redis.commands_processed(), redis.commands_processed());
}

#[test]
fn a_clock_steps_while_the_server_runs() {
    let clock = Clock::offset_by(-600.0);
    let redis = Redis::builder().clock(&clock).start();
    let (time, _): (u64, u64) = redis.query(&["TIME"]);
    let behind = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs() - time;
    assert!((599..660).contains(&behind), "{behind}");
    redis.run(&["SET", "key", "1", "EX", "1000"]);
    clock.step(1001.0);
    testbed::eventually(testbed::PATIENCE, "expiry", || get(&redis, "key").is_none());
}

#[test]
fn frozen_replication_delivers_on_healing() {
    let primary = Redis::builder().relayed().start();
    let replica = Redis::builder().replica_of(&primary).start();
    primary.freeze_replication();
    assert_eq!(acknowledgements(&primary, "key", 200), 0);
    assert_eq!(get(&replica, "key"), None);
    primary.heal();
    assert_eq!(acknowledgements(&primary, "other", 15_000), 1);
    assert!(get(&replica, "key").is_some());
}

#[test]
fn sentinels_replace_a_partitioned_primary_that_clients_still_reach() {
    let group = Sentinels::builder()
        .nodes(Redis::builder().relayed().password("data"))
        .sentinel_password("watch")
        .start();
    let old = group.primary();
    group.partition(old);
    let mut client = redis::Client::open(old.url()).unwrap();
    redis::cmd("SET").arg("key").arg(1).exec(&mut client).unwrap();
    let new = group.wait_for_new_primary(old);
    assert!(old.is_primary());
    assert_eq!(get(new, "key"), None);
}

#[test]
fn sentinels_fail_over_on_request_under_tls() {
    let nodes = Redis::builder().tls(&Certs::generate()).require_client_certs();
    let group = Sentinels::builder().replicas(1).nodes(nodes).start();
    assert_eq!(group.failover().port(), group.nodes()[1].port());
}

#[test]
fn a_slot_migrates_in_steps_under_tls() {
    let cluster =
        Cluster::start_with(0, Redis::builder().tls(&Certs::generate()).password("data").relayed());
    let from = cluster.owner("key");
    let refusal = || from.try_query::<()>(&["GET", "key"]).unwrap_err().code().map(str::to_owned);
    from.run(&["SET", "key", "1"]);
    let migration = cluster.begin_migration("key");
    assert!(get(from, "key").is_some());
    migration.move_keys();
    assert_eq!(refusal().as_deref(), Some("ASK"));
    migration.finish();
    assert_eq!(refusal().as_deref(), Some("MOVED"));
    assert!(get(cluster.owner("key"), "key").is_some());
}

#[test]
fn a_cluster_replaces_a_partitioned_primary() {
    let cluster = Cluster::start_with(1, Redis::builder().relayed());
    let old = cluster.owner("key");
    assert_eq!(acknowledgements(old, "key", 15_000), 1);
    cluster.partition(old);
    let new = cluster.wait_for_new_owner("key", old);
    assert!(old.is_primary());
    cluster.heal();
    cluster.wait_until_settled();
    assert!(get(new, "key").is_some());
}
