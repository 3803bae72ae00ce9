//! The queue, and leaving it.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use super::{Ability, PATIENCE, Stage, eventually, kind, scenarios};
use crate::ErrorKind;

scenarios![
    a_wait_ends_as_busy_and_leaves_the_queue,
    a_tiny_wait_still_gets_a_free_lock,
    processes_are_served_in_order_of_arrival,
    a_busy_process_does_not_starve_another,
    a_dead_waiter_is_passed_over,
    cancelled_calls_leave_nothing_held,
];

async fn a_wait_ends_as_busy_and_leaves_the_queue(stage: &Stage<'_>) {
    let [a, b] = stage.peers().await;
    let _guard = stage.hold(&a).await;
    for client in [&a, &b] {
        let (started, wait) = (Instant::now(), Duration::from_millis(300));
        assert_eq!(kind(stage.lock(client).wait(wait).await), ErrorKind::Busy);
        assert!(started.elapsed() >= wait);
    }
    stage.queued(&a, 0).await;
}

async fn a_tiny_wait_still_gets_a_free_lock(stage: &Stage<'_>) {
    let [a] = stage.peers().await;
    stage.lock(&a).wait(Duration::from_nanos(1)).await.unwrap().release().await.unwrap();
}

async fn processes_are_served_in_order_of_arrival(stage: &Stage<'_>) {
    if !stage.has(Ability::Queue) {
        return;
    }
    // A waiter that the machine stalls is rightly passed over, so one round in order is the proof.
    // By chance, five waiters would be in order once in 120 rounds.
    let [holder, waiters @ ..] = &stage.peers::<6>().await;
    let mut orders = Vec::new();
    for _ in 0..4 {
        let guard = stage.hold(holder).await;
        let (order, mut tasks) = (Arc::new(Mutex::new(Vec::new())), JoinSet::new());
        for (rank, waiter) in waiters.iter().enumerate() {
            let (request, order) = (stage.lock(waiter), order.clone());
            tasks.spawn(async move {
                let guard = request.await.unwrap();
                order.lock().push(rank);
                guard.release().await.unwrap();
            });
            stage.queued(holder, rank + 1).await;
        }
        guard.release().await.unwrap();
        tasks.join_all().await;
        if order.lock().is_sorted() {
            return;
        }
        orders.push(order);
    }
    panic!("never in order: {orders:?}");
}

async fn a_busy_process_does_not_starve_another(stage: &Stage<'_>) {
    let [a, b] = stage.peers().await;
    let mut hogs = JoinSet::new();
    for _ in 0..8 {
        let request = stage.lock(&a);
        hogs.spawn(async move {
            while let Ok(_guard) = request.clone().await {
                sleep(Duration::from_millis(1)).await;
            }
        });
    }
    for _ in 0..5 {
        eventually("the other is at it", || async {
            b.status(&stage.name).await.unwrap().is_held()
        })
        .await;
        stage.hold(&b).await.release().await.unwrap();
    }
}

async fn a_dead_waiter_is_passed_over(stage: &Stage<'_>) {
    if !stage.has(Ability::Severing) {
        return;
    }
    let [a, b, c] = stage.peers().await;
    let guard = stage.hold(&a).await;
    let dead = tokio::spawn(stage.lock(&b).wait_forever().into_future());
    stage.queued(&a, 1).await;
    for _ in 0..100 {
        assert_eq!(kind(stage.lock(&c).wait(Duration::from_millis(1)).await), ErrorKind::Busy);
    }
    b.sever(true);
    guard.release().await.unwrap();
    let next = stage.lock(&c).wait(3 * a.lease()).await.unwrap();

    // Back again, it has not been told that it won, and waits on.
    b.sever(false);
    sleep(a.lease() / 2).await;
    assert!(!dead.is_finished());
    let token = next.token();
    next.release().await.unwrap();
    assert!(dead.await.unwrap().unwrap().token() > token);
}

async fn cancelled_calls_leave_nothing_held(stage: &Stage<'_>) {
    let peers = stage.peers::<2>().await;
    let mut tasks = JoinSet::new();
    for task in 0..50 {
        let (client, prefix) = ((*peers[task as usize % 2]).clone(), stage.name.clone());
        tasks.spawn(async move {
            let mut random = fastrand::Rng::with_seed(task);
            for _ in 0..200 {
                let request = client.lock(format!("{prefix}:{}", random.u8(..20)));
                let request = if random.bool() {
                    request.wait(Duration::from_millis(random.u64(..5)))
                } else {
                    request
                };
                let cycle = async { request.await?.release().await };
                let patience = Duration::from_micros(random.u64(..4000));
                match random.u8(..3) {
                    0 => drop(timeout(patience, cycle).await),
                    polls => tokio::select! {
                        biased;
                        _ = cycle => {}
                        () = async { for _ in 0..polls { tokio::task::yield_now().await } } => {}
                    },
                }
            }
        });
    }
    tasks.join_all().await;
    // `close` returns only when nothing is left to renew or release.
    for peer in &peers {
        peer.close(PATIENCE).await.unwrap();
    }
    eventually("no name is held", || async {
        peers[0].list(&stage.name).await.unwrap().is_empty()
    })
    .await;
}
