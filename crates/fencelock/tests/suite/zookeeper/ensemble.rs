//! Three servers, of which some fail.

use fencelock::{ErrorKind, Guard, Loss, connect};
use futures_util::future::join_all;
use testbed::{Ensemble, PATIENCE};
use tokio::time::{Instant, sleep};

use super::{millis, until_empty, until_waiting};
use crate::support::kind;

#[tokio::test]
async fn a_holder_and_the_queue_survive_the_leaders_death() {
    let ensemble = Ensemble::start();
    let url = format!("{}/election?lease=20s&timeout=10s", ensemble.url());
    let (a, b) = (connect(&url).await.unwrap(), connect(&url).await.unwrap());
    let guard = a.lock("job").await.unwrap();
    let waiter = tokio::spawn(b.lock("job").wait_forever().into_future());
    until_waiting(&a, "job", 1).await;

    ensemble.leader().kill();
    // Only a renewal through the new leader can carry it past this.
    sleep(guard.valid_for() + millis(100)).await;
    guard.check().unwrap();
    assert!(!waiter.is_finished());
    let token = guard.token();
    guard.release().await.unwrap();
    let next = waiter.await.unwrap().unwrap();
    assert!(next.token() > token);
    next.release().await.unwrap();
    until_empty(ensemble.leader(), "election").await;
}

#[tokio::test]
async fn a_server_without_its_quorum_renews_and_grants_nothing() {
    // The leader goes on answering pings, reads and syncs for syncLimit ticks: here a minute.
    let ensemble = Ensemble::start_with("syncLimit=300");
    let a = connect(&format!("{}/minority?lease=3s", ensemble.leader().url())).await.unwrap();
    let guard = a.lock("job").await.unwrap();
    ensemble.followers().iter().for_each(|follower| follower.pause());
    let lost = tokio::time::timeout(a.lease() * 3, guard.lost()).await;
    assert_eq!(lost, Ok(Loss::Expired));
    assert_eq!(kind(a.lock("other").try_now().await), ErrorKind::Unavailable);
}

/// The worst case for the margin: the shortest session that the servers allow, and a follower that
/// stops with renewals confirmed of which the leader has not heard. The holders renew at different
/// moments, and the rounds meet the leader's pings at different moments.
#[tokio::test(flavor = "multi_thread")]
async fn holders_behind_a_stalled_follower_hear_before_their_successors_enter() {
    let ensemble = Ensemble::start_with("tickTime=1500\ninitLimit=30");
    let (leader, follower) = (ensemble.leader(), ensemble.followers()[0]);
    let successor = connect(&format!("{}/stall?lease=30s", leader.url())).await.unwrap();
    for round in 0..3 {
        let mut guards = Vec::new();
        for holder in 0..12 {
            let url = format!("{}/stall?lease=3s&timeout=10s", follower.url());
            let client = connect(&url).await.unwrap();
            guards.push(client.lock(format!("{round}:{holder}")).await.unwrap());
            sleep(millis(80)).await;
        }
        sleep(millis(1000 + 230 * round)).await;
        follower.pause();
        // Answers that were on their way may still move the deadlines.
        sleep(millis(100)).await;
        let succeed = async |guard: &Guard| {
            let (now, left) = (Instant::now(), guard.valid_for());
            let _next = successor.lock(guard.name()).wait(PATIENCE).await.unwrap();
            assert!(guard.check().is_err(), "{:?} too early", left - now.elapsed());
            !left.is_zero()
        };
        let were_valid = join_all(guards.iter().map(succeed)).await;
        assert!(were_valid.contains(&true));
        follower.resume();
    }
}
