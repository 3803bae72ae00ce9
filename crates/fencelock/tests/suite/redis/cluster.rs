//! Slots: odd names, migration, and nodes that hang.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use fencelock::ErrorKind;
use testbed::{Cluster, PATIENCE, Redis, eventually_async};
use tokio::task::JoinSet;

use super::{client, hold, until_renewed, until_waiting};
use crate::support::kind;

#[tokio::test(flavor = "multi_thread")]
async fn any_braces_work_in_every_mode_and_stay_distinct() {
    let cluster = Cluster::start();
    let names = ["a", "{a}", "{a}:b", "{}", "}a{", "{{a}}", "a{b", "a}b", "{}x"];
    for options in ["", "&redisson=fenced", "&prefix=app:", "&prefix={app}:"] {
        let (a, b) = (client(&cluster.url(), options).await, client(&cluster.url(), options).await);
        let all = a.lock_all(names).try_now().await.unwrap();
        assert_eq!(b.list("").await.unwrap().len(), names.len());
        let readers: JoinSet<_> =
            names.iter().map(|name| b.lock(name).shared().into_future()).collect();
        for name in names {
            until_waiting(&a, name, 1).await;
        }
        all.release().await.unwrap();
        for reader in readers.join_all().await {
            reader.unwrap().release().await.unwrap();
        }
    }
    let url = cluster.url() + "?prefix=a{";
    assert_eq!(kind(fencelock::connect(&url).await), ErrorKind::Invalid);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_lock_is_kept_and_waited_for_at_each_stage_of_its_slots_migration() {
    let cluster = Cluster::start();
    let (a, b) =
        (client(&cluster.url(), "&lease=3s").await, client(&cluster.url(), "&lease=3s").await);
    let (guard, neighbour) = tokio::join!(hold(&a, "{job}"), hold(&a, "{job}:neighbour"));
    let waiter = tokio::spawn(b.lock("{job}").wait_forever().into_future());
    until_waiting(&a, "{job}", 1).await;
    let check = async || {
        tokio::join!(until_renewed(&guard), until_renewed(&neighbour));
        assert!(!waiter.is_finished());
    };

    let migration = cluster.begin_migration("{job}");
    check().await;
    migration.move_key("{job}");
    check().await;
    migration.move_keys();
    check().await;
    migration.finish();
    check().await;
    let token = guard.token();
    guard.release().await.unwrap();
    assert!(waiter.await.unwrap().unwrap().token() > token);
}

#[tokio::test(flavor = "multi_thread")]
async fn contenders_stay_exclusive_with_rising_tokens_while_their_slot_moves_about() {
    let cluster = Cluster::start();
    let (log, mut tasks) = (Arc::new(Mutex::new(Vec::new())), JoinSet::new());
    for _ in 0..4 {
        let (locks, log) = (client(&cluster.url(), "&lease=5s").await, log.clone());
        tasks.spawn(async move {
            loop {
                let guard = hold(&locks, "job").await;
                log.lock().unwrap().push(guard.token());
                tokio::time::sleep(Duration::from_millis(1)).await;
                log.lock().unwrap().push(guard.token());
            }
        });
    }
    for _ in 0..6 {
        let so_far = log.lock().unwrap().len();
        cluster.begin_migration("job").finish();
        eventually_async(PATIENCE, "work goes on", async || {
            log.lock().unwrap().len() > so_far + 40
        })
        .await;
    }
    assert!(tasks.try_join_next().is_none());
    // Each holder wrote its token on entering and on leaving, so any overlap would be out of order.
    assert!(log.lock().unwrap().is_sorted());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_hangs_affects_only_its_own_names() {
    let cluster =
        Cluster::start_with(0, Redis::builder().config("cluster-require-full-coverage no"));
    let locks = client(&cluster.url(), "&lease=3s").await;
    assert_ne!(cluster.owner("a").addr(), cluster.owner("b").addr());
    let (stuck, fine) = tokio::join!(hold(&locks, "a"), hold(&locks, "b"));
    cluster.owner("a").pause();
    stuck.lost().await;
    until_renewed(&fine).await;
    let (there, here) = tokio::join!(locks.lock("{a}2").try_now(), locks.lock("{b}2").try_now());
    assert!(kind(there) == ErrorKind::Unavailable && here.is_ok());
}
