//! Replicas, and their promotion by hand, by Sentinels and in a Cluster.

use std::time::Duration;

use fencelock::{ErrorKind, Loss};
use testbed::{Cluster, PATIENCE, Redis, Sentinels, eventually_async};

use super::{client, hold, until_renewed, until_waiting};
use crate::support::kind;

/// Freezes replication, asks for a grant, then kills the primary and has `promote` give the URL of
/// its successor. Returns how many valid guards there are after a second client has taken the lock.
async fn holders_after_lossy_failover(
    url: &str,
    options: &str,
    primary: &Redis,
    promote: impl FnOnce() -> String,
) -> usize {
    let options = format!("&lease=10m{options}");
    let a = client(url, &options).await;
    let earlier = hold(&a, "{job}:earlier").await.token();
    primary.freeze_replication();
    let first = a.lock("{job}").try_now().await;
    if let Err(error) = &first {
        assert!(
            error.kind() == ErrorKind::Unavailable && error.to_string().contains("replicas"),
            "{error}"
        );
    }
    primary.kill();
    primary.relay().refuse();
    let second = hold(&client(&promote(), &options).await, "{job}").await;
    assert!(second.token() > earlier);
    1 + usize::from(first.is_ok_and(|guard| guard.check().is_ok()))
}

/// The default, and the control that shows the test can fail.
const MODES: [(&str, usize); 2] = [("", 1), ("&accept=failover", 2)];

#[tokio::test(flavor = "multi_thread")]
async fn a_promoted_replica_that_missed_a_grant_makes_no_second_holder() {
    for (options, holders) in MODES {
        let primary = Redis::builder().relayed().start();
        let replica = Redis::builder().replica_of(&primary).start();
        let promote = || {
            replica.run(&["REPLICAOF", "NO", "ONE"]);
            replica.url()
        };
        assert_eq!(
            holders_after_lossy_failover(&primary.url(), options, &primary, promote).await,
            holders
        );
    }
}

fn relayed_group(replicas: usize) -> Sentinels {
    Sentinels::builder().replicas(replicas).nodes(Redis::builder().relayed()).start()
}

#[tokio::test(flavor = "multi_thread")]
async fn nor_does_one_that_the_sentinels_promote() {
    for (options, holders) in MODES {
        let group = relayed_group(1);
        let old = group.primary();
        let promote = || {
            group.wait_for_new_primary(old);
            group.url()
        };
        assert_eq!(
            holders_after_lossy_failover(&group.url(), options, old, promote).await,
            holders
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn nor_does_one_that_a_cluster_promotes() {
    for (options, holders) in MODES {
        let cluster = Cluster::start_with(1, Redis::builder().relayed());
        let old = cluster.owner("job");
        let promote = || {
            cluster.wait_for_new_owner("job", old);
            cluster.url()
        };
        assert_eq!(
            holders_after_lossy_failover(&cluster.url(), options, old, promote).await,
            holders
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn on_a_plain_url_a_replica_once_seen_is_waited_for() {
    let primary = Redis::builder().relayed().start();
    let locks = client(&primary.url(), "").await;
    let replica = Redis::builder().replica_of(&primary).start();
    tokio::time::sleep(Duration::from_millis(150)).await;
    primary.freeze_replication();
    assert_eq!(kind(locks.lock("job").try_now().await), ErrorKind::Unavailable);
    replica.kill();
    primary.heal();
    let gone = async || primary.info("connected_slaves").as_deref() == Some("0");
    eventually_async(PATIENCE, "the replica is gone", gone).await;

    let error = locks.lock("job").try_now().await.unwrap_err();
    assert!(error.to_string().contains("replicas=N"), "{error}");
    assert_eq!(
        kind(client(&primary.url(), "&replicas=1").await.lock("job").try_now().await),
        ErrorKind::Unavailable
    );
    drop(hold(&client(&primary.url(), "&replicas=0").await, "job").await);
    replica.restart();
    drop(hold(&locks, "job").await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_cut_off_with_the_old_primary_hears_before_the_new_one_grants() {
    let group = relayed_group(1);
    let old = group.primary();
    // A plain URL pins this client to the old primary, as a partition that took it along would.
    let stranded = client(&old.url(), "&lease=4s").await;
    let guard = hold(&stranded, "job").await;
    group.partition(old);
    let successor = hold(&client(&group.url(), "&lease=4s").await, "job").await;
    assert_eq!(kind(guard.check()), ErrorKind::Lost(Loss::Expired));
    assert!(old.is_primary() && successor.token() > guard.token());
    assert_eq!(kind(stranded.lock("other").try_now().await), ErrorKind::Unavailable);
}

/// A lock is kept through `fail_over`, and its waiter is served afterwards.
async fn assert_kept_through(url: &str, fail_over: impl FnOnce()) {
    let (a, b) = (client(url, "&lease=30s").await, client(url, "&lease=30s").await);
    let guard = hold(&a, "job").await;
    let waiter = tokio::spawn(b.lock("job").wait_forever().into_future());
    until_waiting(&a, "job", 1).await;
    fail_over();
    until_renewed(&guard).await;
    assert!(!waiter.is_finished());
    let token = guard.token();
    drop(guard);
    assert!(
        tokio::time::timeout(PATIENCE, waiter).await.unwrap().unwrap().unwrap().token() > token
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_follows_the_sentinels_when_the_primary_dies() {
    let group = Sentinels::start();
    let old = group.primary();
    assert_kept_through(&group.url(), || (old.kill(), group.wait_for_new_primary(old)).0).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_follows_the_sentinels_when_the_old_primary_stays_up() {
    let group = Sentinels::start();
    assert_kept_through(&group.url(), || _ = group.failover()).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_follows_a_cluster_through_both_kinds_of_failover() {
    let cluster = Cluster::start_with(1, Redis::builder());
    assert_kept_through(&cluster.url(), || _ = cluster.failover("job")).await;
    cluster.wait_until_settled();
    let old = cluster.owner("job");
    assert_kept_through(&cluster.url(), || (old.kill(), cluster.wait_for_new_owner("job", old)).0)
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dead_replica_is_left_out_only_when_a_majority_of_sentinels_say_so() {
    let group = Sentinels::start();
    // The other Sentinels are found through this one.
    let url = group.url().replace(&group.hosts(), &group.sentinels()[0].addr().to_string());
    let locks = client(&url, "").await;
    group.replicas()[0].kill();
    hold(&locks, "job").await.release().await.unwrap();

    group.sentinels()[1..].iter().for_each(|sentinel| sentinel.pause());
    let refused = async || {
        locks.lock("job").try_now().await.is_err_and(|error| error.to_string().contains("1 of 2"))
    };
    eventually_async(PATIENCE, "one Sentinel's word is not enough", refused).await;
    group.sentinels()[1].resume();
    hold(&locks, "job").await.release().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_dead_replica_is_left_out_once_its_cluster_agrees() {
    let cluster = Cluster::start_with(1, Redis::builder());
    let locks = client(&cluster.url(), "").await;
    cluster.replicas_of(cluster.owner("job"))[0].kill();
    hold(&locks, "job").await.release().await.unwrap();
}
