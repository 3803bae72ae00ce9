//! A server that restarts, runs out of memory or holds other people's keys.

use std::time::Duration;

use fencelock::{ErrorKind, Loss, Revoke, connect};
use testbed::{Clock, PATIENCE, Redis};

use super::{client, hold, keys, until_renewed};
use crate::support::kind;

#[tokio::test(flavor = "multi_thread")]
async fn a_restart_under_a_holder_admits_nobody_until_its_lease_is_over() {
    let redis = Redis::start();
    // It accepts restarts, so it does not write its claim back.
    let old = hold(&client(&redis.url(), "").await, "job").await;
    let rival = connect(&redis.url()).await.unwrap();
    redis.restart_empty();
    let promised = std::time::Instant::now() + old.valid_for();

    let error = rival.lock("job").try_now().await.unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Unavailable);
    assert!(error.to_string().contains("just started"), "{error}");
    assert_eq!(keys(&redis), ["__fencelock:epoch"]);
    let new = hold(&rival, "job").await;
    assert_eq!(kind(old.check()), ErrorKind::Lost(Loss::Gone));
    assert!(std::time::Instant::now() > promised, "even a holder that never heard is done by now");
    assert!(new.token() > old.token());
}

#[tokio::test(flavor = "multi_thread")]
async fn with_restart_accepted_there_is_a_second_holder() {
    let redis = Redis::start();
    let old = hold(&client(&redis.url(), "&lease=10m").await, "job").await;
    redis.restart_empty();
    let new = hold(&client(&redis.url(), "").await, "job").await;
    assert!(old.check().is_ok() && new.token() > old.token());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_holder_keeps_its_lock_through_a_restart_with_data() {
    let redis = Redis::builder().persistent().start();
    let guard = hold(&client(&redis.url(), "&lease=6s").await, "job").await;
    redis.restart();
    until_renewed(&guard).await;
    guard.release().await.unwrap();
}

#[tokio::test]
async fn a_guard_counts_on_no_more_than_the_urls_lease_which_is_what_a_grace_covers() {
    let (redis, long) = (Redis::start(), Duration::from_secs(90));
    let locks = client(&redis.url(), "").await;
    let guard = locks.lock("job").lease(long).await.unwrap();
    assert!(guard.valid_for() < locks.lease());
    assert!(locks.status("job").await.unwrap().holders[0].ttl.unwrap() > long / 2);

    let careless = client(&redis.url(), "&accept=failover,eviction").await;
    assert!(careless.lock("other").lease(long).await.unwrap().valid_for() > long / 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_server_renews_and_releases_but_grants_nothing() {
    let redis = Redis::start();
    let locks = client(&redis.url(), "&lease=3s").await;
    let guards = [hold(&locks, "job").await, locks.lock("read").shared().await.unwrap()];
    redis.run(&["CONFIG", "SET", "maxmemory", "1"]);
    assert_eq!(kind(locks.lock("other").try_now().await), ErrorKind::Unavailable);
    for guard in guards {
        until_renewed(&guard).await;
        guard.release().await.unwrap();
    }
}

#[tokio::test]
async fn somebodys_data_is_named_and_left_alone() {
    let redis = Redis::start();
    let locks = client(&redis.url(), "").await;
    redis.run(&["SET", "string", "precious"]);
    redis.run(&["HSET", "hash", "mode", "write"]);
    redis.run(&["RPUSH", "list", "precious"]);
    redis.run(&["EXPIRE", "list", "999"]);
    let dump = |name| redis.query::<Vec<u8>>(&["DUMP", name]);
    for name in ["string", "hash", "list"] {
        let before = dump(name);
        // A neighbour in the same batch is not affected.
        let (data, neighbour) = tokio::join!(locks.lock(name), locks.lock("free"));
        let error = data.unwrap_err();
        assert!(error.kind() == ErrorKind::Invalid && error.to_string().contains(name), "{error}");
        neighbour.unwrap().release().await.unwrap();
        assert_eq!(kind(locks.status(name).await), ErrorKind::Invalid);
        assert_eq!(kind(locks.revoke(name, Revoke::Now).await), ErrorKind::Invalid);
        assert_eq!(dump(name), before);
    }

    // With a TTL these could be other clients' locks: they are waited for, and never deleted.
    for name in ["string", "hash"] {
        redis.run(&["EXPIRE", name, "999"]);
        assert_eq!(kind(locks.lock(name).try_now().await), ErrorKind::Busy);
        assert_eq!(locks.status(name).await.unwrap().holders[0].token, None);
        for how in [Revoke::Gracefully, Revoke::Now] {
            assert_eq!(kind(locks.revoke(name, how).await), ErrorKind::Invalid);
        }
    }
    assert_eq!(locks.list("").await.unwrap(), []);
    assert_eq!(kind(locks.lock("__fencelock:token").await), ErrorKind::Invalid);
    assert_eq!(keys(&redis), ["__fencelock:epoch", "__fencelock:token", "hash", "list", "string"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_key_that_turns_into_a_string_costs_only_its_own_lock() {
    let redis = Redis::start();
    let locks = client(&redis.url(), "&lease=3s").await;
    let (first, second) = tokio::join!(hold(&locks, "a"), hold(&locks, "b"));
    redis.run(&["SET", "a", "precious"]);
    assert_eq!(first.lost().await, Loss::Gone);
    until_renewed(&second).await;
    assert_eq!(kind(first.release().await), ErrorKind::Lost(Loss::Gone));
    assert_eq!(redis.query::<String>(&["GET", "a"]), "precious");
}

#[tokio::test]
async fn tokens_are_exact_up_to_2_to_the_53_and_then_refused() {
    let redis = Redis::start();
    let locks = client(&redis.url(), "").await;
    let limit = 1_u64 << 53;
    redis.run(&["SET", "__fencelock:token", &(limit - 4).to_string()]);
    for token in limit - 3..limit {
        let guard = hold(&locks, "job").await;
        assert_eq!(guard.token().get(), token);
        assert_eq!(locks.status("job").await.unwrap().holders[0].token, Some(guard.token()));
    }
    for counter in [(limit - 1).to_string(), i64::MAX.to_string(), "garbage".into()] {
        redis.run(&["SET", "__fencelock:token", &counter]);
        let error = locks.lock("next").await.unwrap_err();
        assert!(
            error.kind() == ErrorKind::UnsafeStore && error.to_string().contains("2^53"),
            "{error}"
        );
    }
    redis.run(&["SET", "__fencelock:token", &i32::MAX.to_string()]);
    assert!(hold(&locks, "job").await.token().get() > 1 << 50, "the clock is the counter's floor");
}

#[tokio::test(flavor = "multi_thread")]
async fn names_leave_nothing_behind_and_a_held_lock_stays() {
    let redis = Redis::start();
    let locks = client(&redis.url(), "").await;
    let kept = hold(&locks, "kept").await;
    let cycles = (0..100).map(|task| {
        let locks = &locks;
        async move {
            for round in 0..200 {
                hold(locks, &format!("{task}:{round}")).await.release().await.unwrap();
            }
        }
    });
    futures_util::future::join_all(cycles).await;
    redis.run(&["SCRIPT", "FLUSH"]);
    assert_eq!(keys(&redis), ["__fencelock:epoch", "__fencelock:token", "kept"]);
    kept.release().await.unwrap();
}

#[test]
fn a_guard_dropped_as_the_program_ends_is_released() {
    let redis = Redis::start();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        let _guard = hold(&client(&redis.url(), "&lease=10m").await, "job").await;
    });
    drop(runtime);
    testbed::eventually(PATIENCE, "it is released", || !redis.query::<bool>(&["EXISTS", "job"]));
}

/// Redis 7.0 deletes a key that was written a moment ago if the clock steps back during the script.
#[tokio::test(flavor = "multi_thread")]
async fn a_clock_that_steps_back_during_a_grant_loses_no_lock() {
    // A batch of exclusive locks takes the script's fast path, and one with a reader does not.
    tokio::join!(lock_while_the_clock_steps_back(false), lock_while_the_clock_steps_back(true));
}

async fn lock_while_the_clock_steps_back(has_readers: bool) {
    let clock = Clock::offset_by(0.0);
    let evicting = "maxmemory 100mb\nmaxmemory-policy volatile-lru";
    let redis = Redis::builder().clock(&clock).config(evicting).start();
    let locks = client(&redis.url(), "").await;
    let cycles = (0..200).map(|task| {
        let request = locks.lock(task.to_string());
        let is_reader = has_readers && task % 2 == 0;
        let (request, clock) = (if is_reader { request.shared() } else { request }, &clock);
        async move {
            while clock.offset() > -6000.0 {
                let released = request.clone().await.unwrap().release().await;
                assert!(
                    released.as_ref().err().is_none_or(|it| it.kind() == ErrorKind::Unavailable),
                    "{released:?}"
                );
            }
        }
    });
    let steps = async {
        for _ in 0..100 {
            tokio::time::sleep(Duration::from_millis(20)).await;
            clock.step(-60.0);
        }
    };
    tokio::join!(futures_util::future::join_all(cycles), steps);
}
