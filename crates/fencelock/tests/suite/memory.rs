//! The memory store, and through it the client on paused time.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use fencelock::conformance::{Ability, Peer, Suite};
use fencelock::{ErrorKind, Loss, MemoryStore};
use tokio::time::{Instant, sleep};

use crate::support::kind;

#[test]
fn conforms() {
    let store = MemoryStore::new();
    let connect = move || {
        let client = store.connect_with_lease(Duration::from_secs(2));
        async { Peer::new(client.unwrap()) }
    };
    Suite::new(connect).without(Ability::Severing).run();
}

#[tokio::test(start_paused = true)]
async fn free_names_are_taken_in_one_batch() {
    let locks = fencelock::connect("memory:").await.unwrap();
    let guard = locks.lock_all(["a", "b", "c"]).await.unwrap();
    // Each batch has a claim id of its own.
    assert!(guard.each().all(|held| held.claim() == guard.claim()));
}

#[tokio::test(start_paused = true)]
async fn a_later_name_of_that_batch_is_given_back_at_once_if_an_earlier_one_is_busy() {
    let store = MemoryStore::new();
    let (ours, theirs) = (store.connect().unwrap(), store.connect().unwrap());
    let _first = theirs.lock("a").await.unwrap();
    let _both = tokio::spawn(ours.lock_all(["a", "b"]).into_future());
    tokio::time::sleep(Duration::from_millis(10)).await;
    assert_eq!(theirs.status("a").await.unwrap().waiting, 1);
    assert!(theirs.lock("b").try_now().await.is_ok());
}

#[tokio::test(start_paused = true)]
async fn a_lock_is_kept_through_an_hour_of_paused_time() {
    let store = MemoryStore::new();
    let guard = store.connect().unwrap().lock("job").await.unwrap();
    sleep(Duration::from_secs(3600)).await;
    let started = Instant::now();
    assert_eq!(kind(store.connect().unwrap().lock("job").await), ErrorKind::Busy);
    assert_eq!(started.elapsed().as_secs(), 30);
    guard.release().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_outage_costs_the_lock_only_when_it_outlasts_the_lease() {
    let store = MemoryStore::new();
    let locks = store.connect().unwrap();
    let guard = locks.lock("job").await.unwrap();
    store.set_down(true);
    sleep(Duration::from_secs(9)).await;
    store.set_down(false);
    sleep(Duration::from_secs(20)).await;
    guard.check().unwrap();

    store.set_down(true);
    let (started, left) = (Instant::now(), guard.valid_for());
    assert_eq!(guard.lost().await, Loss::Expired);
    assert!(started.elapsed().abs_diff(left) <= Duration::from_millis(1));
    assert_eq!(kind(locks.lock("job").try_now().await), ErrorKind::Unavailable);
    store.set_down(false);
    assert_eq!(kind(guard.check()), ErrorKind::Lost(Loss::Expired));
}

#[tokio::test(start_paused = true)]
async fn finished_work_keeps_its_result_when_the_release_fails() {
    let store = MemoryStore::new();
    let locks = store.connect().unwrap();
    let work = |_| async {
        store.set_down(true);
        Ok::<_, fencelock::Error>("paid")
    };
    assert_eq!(locks.lock("job").run(work).await.unwrap(), "paid");
    store.set_down(false);
    sleep(Duration::from_secs(1)).await;
    assert!(!locks.status("job").await.unwrap().is_held(), "the release is retried");
}

#[tokio::test(start_paused = true)]
async fn one_grant_serves_at_most_512_turns() {
    let locks = MemoryStore::new().connect().unwrap();
    let tasks = (0..1200).map(|_| {
        let request = locks.lock("hot");
        tokio::spawn(async { request.await.map(|guard| (guard.claim(), guard.token())).unwrap() })
    });
    let turns = futures_util::future::try_join_all(tasks).await.unwrap();
    assert!(turns.is_sorted_by(|a, b| a.1 < b.1));
    assert_eq!(turns.chunk_by(|a, b| a.0 == b.0).map(<[_]>::len).max(), Some(512));
}

#[test]
fn blocking_threads_exclude_each_other() {
    let (locks, count) =
        (fencelock::blocking::connect("memory:").unwrap(), Arc::new(AtomicU64::new(0)));
    let add = |_| {
        let read = count.load(SeqCst);
        std::thread::yield_now();
        count.store(read + 1, SeqCst);
        Ok::<_, fencelock::Error>(())
    };
    std::thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| (0..50).for_each(|_| locks.lock("count").run(add).unwrap()));
        }
    });
    assert_eq!(count.load(SeqCst), 400);
}

#[test]
fn the_blocking_api_has_the_whole_family() {
    let locks = fencelock::blocking::connect("memory:?lease=2s").unwrap();
    let owner = locks.owner();
    let (outer, inner) =
        (owner.lock_all(["a", "b"]).acquire().unwrap(), owner.lock("a").acquire().unwrap());
    assert_eq!(outer.token(), inner.token());
    assert_eq!(locks.lock("b").try_run(|_| Ok::<_, fencelock::Error>(())).unwrap(), None);
    drop(inner);
    let reader = outer.downgrade().unwrap();
    let other = locks.lock("a").shared().try_now().acquire().unwrap();
    let permit = locks.lock("pool").permits(1).acquire().unwrap();
    assert_eq!(
        kind(locks.lock("pool").permits(1).wait(Duration::from_millis(20)).acquire()),
        ErrorKind::Busy
    );
    assert_eq!(locks.status("pool").unwrap().waiting, 0);
    assert_eq!(locks.list("").unwrap().len(), 3);
    drop((reader, other));

    locks.revoke("pool", fencelock::Revoke::Gracefully).unwrap();
    assert_eq!(permit.wait_lost(testbed::PATIENCE), Some(Loss::Revoked));
    drop(permit);

    let mut terms = 0;
    let led = locks.lead("leader", |held| {
        terms += 1;
        assert_eq!(locks.leaders("leader").next().unwrap()?.unwrap().token, Some(held.token()));
        if terms == 1 {
            locks.revoke("leader", fencelock::Revoke::Gracefully)?;
            testbed::eventually(testbed::PATIENCE, "it hears", || held.check().is_err());
        }
        Ok::<_, fencelock::Error>(terms)
    });
    assert_eq!(led.unwrap(), 2);
    locks.close(Duration::from_secs(10)).unwrap();
}

#[tokio::test(start_paused = true)]
async fn an_owners_second_request_shares_the_fate_of_its_first() {
    let store = MemoryStore::new();
    let owner = store.connect().unwrap().owner();
    store.set_down(true);
    let first = tokio::spawn(owner.lock("job").wait_forever().into_future());
    sleep(Duration::from_secs(1)).await;
    assert_eq!(kind(owner.lock("job").try_now().await), ErrorKind::Unavailable);
    store.set_down(false);
    let second = owner.lock("job").try_now().await.unwrap();
    assert_eq!(first.await.unwrap().unwrap().token(), second.token());
}

#[tokio::test(start_paused = true)]
async fn clients_that_wait_out_an_outage_do_not_retry_in_step() {
    let store = MemoryStore::new();
    store.set_down(true);
    let waiters = (0..50).map(|name| {
        let request = store.connect().unwrap().lock(name.to_string());
        tokio::spawn(async { request.await.map(|_| Instant::now()).unwrap() })
    });
    let waiters: Vec<_> = waiters.collect();
    sleep(Duration::from_secs(5)).await;
    store.set_down(false);
    let served = futures_util::future::try_join_all(waiters).await.unwrap();
    assert!(served.into_iter().collect::<std::collections::HashSet<_>>().len() > 10);
}

#[tokio::test(start_paused = true)]
async fn an_owner_reenters_a_lock_that_it_has_downgraded() {
    let store = MemoryStore::new();
    let owner = store.connect().unwrap().owner();
    let writer = owner.lock("a").await.unwrap();
    let _rival = tokio::spawn(store.connect().unwrap().lock("a").wait_forever().into_future());
    sleep(Duration::from_secs(1)).await;
    let reader = writer.downgrade().await.unwrap();
    assert_eq!(owner.lock("a").shared().await.unwrap().token(), reader.token());
    assert_eq!(kind(owner.lock("a").await), ErrorKind::Invalid);
}

#[tokio::test(start_paused = true)]
async fn concurrent_requests_of_one_owner_take_one_permit() {
    let locks = MemoryStore::new().connect().unwrap();
    let owner = locks.owner();
    let permit = || owner.lock("pool").permits(2).try_now();
    let (first, second) = tokio::try_join!(permit(), permit()).unwrap();
    assert_eq!(first.token(), second.token());
    assert_eq!(locks.status("pool").await.unwrap().holders.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn an_owners_request_that_cannot_wait_takes_no_permit_beside_one_that_can() {
    let store = MemoryStore::new();
    let locks = store.connect().unwrap();
    let owner = locks.owner();
    store.set_down(true);
    let first = tokio::spawn(owner.lock("pool").permits(2).into_future());
    sleep(Duration::from_secs(1)).await;
    store.set_down(false);
    let second = owner.lock("pool").permits(2).try_now().await.unwrap();
    assert_eq!(first.await.unwrap().unwrap().token(), second.token());
    assert_eq!(locks.status("pool").await.unwrap().holders.len(), 1);
}

#[tokio::test(start_paused = true)]
async fn try_run_waits_as_long_as_it_is_told_to_and_then_skips() {
    let locks = MemoryStore::new().connect().unwrap();
    let (guard, started) = (locks.lock("job").await.unwrap(), Instant::now());
    let work = |_| async { Ok::<_, fencelock::Error>(started.elapsed().as_secs()) };
    let patient = || locks.lock("job").wait(Duration::from_secs(10));
    assert_eq!(locks.lock("job").try_run(work).await.unwrap(), None);
    assert_eq!(started.elapsed().as_secs(), 0);
    assert_eq!(patient().try_run(work).await.unwrap(), None);
    assert_eq!(started.elapsed().as_secs(), 10);

    let release = async {
        sleep(Duration::from_secs(5)).await;
        drop(guard);
    };
    assert_eq!(tokio::join!(patient().try_run(work), release).0.unwrap(), Some(15));
}

#[test]
fn the_blocking_try_run_waits_too() {
    let locks = fencelock::blocking::connect("memory:").unwrap();
    let _guard = locks.lock("job").hold_at_most(Duration::from_millis(200)).acquire().unwrap();
    let request = locks.lock("job").wait(testbed::PATIENCE);
    assert_eq!(request.try_run(|_| Ok::<_, fencelock::Error>(7)).unwrap(), Some(7));
}
