//! What Redisson's users count on, where no other test shows it.

use std::sync::atomic::{AtomicI32, Ordering::SeqCst};
use std::time::Duration;

use fencelock::{Client, ErrorKind, Loss, connect};
use futures_util::future::{join_all, try_join_all};
use testbed::{PATIENCE, Redis, Relay};
use tokio::time::sleep;

use crate::support::kind;

const LEASE: Duration = Duration::from_secs(3);

async fn client(url: &str) -> Client {
    connect(&format!("{url}?accept=restart&lease=3s&timeout=10s")).await.unwrap()
}

#[tokio::test]
async fn a_nested_hold_changes_neither_the_lease_nor_its_renewal() {
    let redis = Redis::start();
    let owner = client(&redis.url()).await.owner();
    let outer = owner.lock("job").await.unwrap();
    let inner = owner.lock("job").lease(LEASE / 30).await.unwrap();
    assert_eq!(inner.lease(), LEASE);
    inner.release().await.unwrap();
    sleep(LEASE * 3 / 2).await;
    assert!((1..=3000).contains(&redis.query::<i64>(&["PTTL", "job"])));
    outer.release().await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn whoever_wins_a_race_is_renewed() {
    let redis = Redis::start();
    let locks = client(&redis.url()).await;
    let racer = |racer: usize| {
        let request = locks.lock(format!("job:{}", racer % 8)).wait(PATIENCE);
        tokio::spawn(async move {
            for _ in 0..100 {
                drop(request.clone().await.unwrap());
            }
            let guard = request.await.unwrap();
            sleep(if racer < 8 { LEASE * 3 / 2 } else { Duration::ZERO }).await;
            guard.release().await.unwrap();
        })
    };
    try_join_all((0..16).map(racer)).await.unwrap();
}

#[tokio::test]
async fn exactly_one_of_ten_no_wait_contenders_gets_a_set() {
    let redis = Redis::start();
    let (url, names) = (redis.url(), ["a", "b", "c"]);
    let clients = join_all((0..10).map(|_| client(&url))).await;
    let tries = join_all(clients.iter().map(|c| c.lock_all(names).try_now().into_future())).await;
    assert_eq!(tries.iter().flatten().count(), 1);
    drop(tries);
    clients[0].lock_all(names).await.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn redlock_wins_past_any_one_taken_node_of_three_but_not_past_two() {
    let nodes = [(); 3].map(|()| Redis::start());
    let hosts = nodes.each_ref().map(|node| node.addr().to_string()).join(",");
    let locks = client(&format!("redlock://{hosts}")).await;
    for (at, node) in nodes.iter().enumerate() {
        let [one, two] = ["one", "two"].map(|taken| format!("{taken}:{at}"));
        for (node, name) in [(node, &one), (node, &two), (&nodes[(at + 1) % 3], &two)] {
            node.run(&["SET", name, "somebody", "PX", "600000"]);
        }
        locks.lock(one).try_now().await.unwrap().release().await.unwrap();
        assert_eq!(kind(locks.lock(two).try_now().await), ErrorKind::Busy);
    }
}

#[tokio::test]
async fn all_waiting_readers_enter_when_a_dead_writers_lease_ends() {
    let redis = Redis::start();
    let relay = Relay::to(redis.addr());
    let writer = client(&relay.reroute(&redis.url())).await.lock("book").await.unwrap();
    relay.refuse();
    let locks = client(&redis.url()).await;
    let readers = try_join_all((0..20).map(|_| locks.lock("book").shared().into_future())).await;
    assert_eq!(kind(writer.check()), ErrorKind::Lost(Loss::Expired));
    assert!(readers.unwrap().iter().all(|reader| reader.check().is_ok()));
}

#[tokio::test]
async fn a_departed_readers_long_lease_does_not_delay_a_writer() {
    let redis = Redis::start();
    let relay = Relay::to(redis.addr());
    let locks = client(&redis.url()).await;
    let departed = locks.lock("book").shared().lease(10 * PATIENCE).await.unwrap();
    let _dead = client(&relay.reroute(&redis.url())).await.lock("book").shared().await.unwrap();
    relay.refuse();
    departed.release().await.unwrap();
    assert!(redis.query::<u128>(&["PTTL", "book"]) <= LEASE.as_millis());
    locks.lock("book").await.unwrap().release().await.unwrap();
}

#[tokio::test]
async fn mixed_readers_and_writers_all_finish_and_no_writer_has_company() {
    const WRITER: i32 = 1000;
    let redis = Redis::start();
    let (url, inside) = (redis.url(), AtomicI32::new(0));
    let clients = join_all((0..3).map(|_| client(&url))).await;
    let work = async |task: usize| {
        for round in 0..10 {
            let request = clients[task % 3].lock("book").wait(PATIENCE);
            let writes = (task + round).is_multiple_of(4);
            let (request, weight) = if writes { (request, WRITER) } else { (request.shared(), 1) };
            let _guard = request.await.unwrap();
            assert!(inside.fetch_add(weight, SeqCst) + weight <= WRITER);
            sleep(Duration::from_millis(1)).await;
            inside.fetch_sub(weight, SeqCst);
        }
    };
    join_all((0..12).map(work)).await;
}

#[tokio::test]
async fn after_an_empty_restart_old_holds_are_lost_and_new_ones_are_renewed() {
    let redis = Redis::start();
    let locks = client(&redis.url()).await;
    let hold = async || tokio::try_join!(locks.lock("write"), locks.lock("read").shared()).unwrap();
    let (writer, reader) = hold().await;
    redis.restart_empty();
    for guard in [writer, reader] {
        assert!(matches!(guard.lost().await, Loss::Gone | Loss::Expired));
        assert!(matches!(kind(guard.release().await), ErrorKind::Lost(_)));
    }
    let (writer, reader) = hold().await;
    sleep(LEASE * 3 / 2).await;
    tokio::try_join!(writer.release(), reader.release()).unwrap();
}
