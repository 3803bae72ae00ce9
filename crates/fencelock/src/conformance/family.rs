//! Read-write locks, semaphores, several names at once, and leaders.

use std::time::Duration;

use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::{Ability, PATIENCE, Room, Stage, kind, scenarios};
use crate::{ErrorKind, Mode, Result};

scenarios![
    readers_share_and_keep_a_writer_out_until_the_last_leaves,
    a_waiting_writer_keeps_later_readers_out,
    a_writers_release_admits_all_waiting_readers,
    a_dead_reader_neither_shortens_nor_outlasts_a_live_one,
    a_downgrade_lets_readers_in_and_no_writer,
    a_semaphore_admits_its_permits_and_no_more,
    a_dead_holders_permit_comes_back,
    disagreeing_on_a_names_kind_is_an_error,
    lock_all_in_opposite_orders_does_not_deadlock,
    lock_all_takes_all_or_none,
    a_dead_leader_is_replaced_and_stands_again,
];

async fn readers_share_and_keep_a_writer_out_until_the_last_leaves(stage: &Stage<'_>) {
    let [a, b, c] = stage.peers().await;
    let mut readers = Vec::new();
    for client in [&a, &a, &b] {
        readers.push(stage.lock(client).shared().try_now().await.unwrap());
    }
    assert!(readers.is_sorted_by(|a, b| a.token() < b.token()));
    assert_eq!(c.status(&stage.name).await.unwrap().holders.len(), 3);
    sleep(a.lease() * 3 / 2).await;
    for reader in readers {
        stage.assert_busy(&c).await;
        reader.release().await.unwrap();
    }
    let _writer = stage.hold(&c).await;
    assert_eq!(kind(stage.lock(&a).shared().try_now().await), ErrorKind::Busy);
}

async fn a_waiting_writer_keeps_later_readers_out(stage: &Stage<'_>) {
    if !stage.has(Ability::Queue) {
        return;
    }
    let [a, b, c] = stage.peers().await;
    let reader = stage.lock(&a).shared().await.unwrap();
    let writer = tokio::spawn(stage.lock(&b).into_future());
    stage.queued(&a, 1).await;
    for client in [&a, &b, &c] {
        assert_eq!(kind(stage.lock(client).shared().try_now().await), ErrorKind::Busy);
    }
    assert_eq!(kind(stage.lock(&c).shared().wait(a.lease() * 3 / 2).await), ErrorKind::Busy);
    reader.release().await.unwrap();
    writer.await.unwrap().unwrap().release().await.unwrap();
}

async fn a_writers_release_admits_all_waiting_readers(stage: &Stage<'_>) {
    let [a, readers @ ..] = &stage.peers::<4>().await;
    let writer = stage.hold(a).await;
    let waiting: JoinSet<_> =
        (0..21).map(|i| stage.lock(&readers[i % 3]).shared().into_future()).collect();
    stage.queued(a, 3).await;
    writer.release().await.unwrap();
    let inside = waiting.join_all().await.into_iter().collect::<Result<Vec<_>>>().unwrap();
    inside.iter().for_each(|reader| reader.check().unwrap());
}

async fn a_dead_reader_neither_shortens_nor_outlasts_a_live_one(stage: &Stage<'_>) {
    if !stage.has(Ability::Severing) {
        return;
    }
    let [a, b, c] = stage.peers().await;
    let live = stage.lock(&a).shared().await.unwrap();
    let lease = if stage.has(Ability::OwnLease) { b.lease() / 2 } else { b.lease() };
    let dead = stage.lock(&b).shared().lease(lease).await.unwrap();
    b.sever(true);
    assert_eq!(kind(stage.lock(&c).wait(2 * a.lease()).await), ErrorKind::Busy);
    assert!(dead.check().is_err());
    live.release().await.unwrap();
    stage.lock(&c).wait(a.lease()).await.unwrap().release().await.unwrap();
}

async fn a_downgrade_lets_readers_in_and_no_writer(stage: &Stage<'_>) {
    let [a, b] = stage.peers().await;
    let writer = stage.hold(&a).await;
    let before = writer.held();
    let rivals: JoinSet<_> =
        [&a, &b].map(|client| stage.lock(client).into_future()).into_iter().collect();
    stage.queued(&a, 1).await;
    let reader = writer.downgrade().await.unwrap();
    assert!(before.check().is_err() && reader.token() > before.token());
    sleep(a.lease() * 3 / 2).await;
    let holders = b.status(&stage.name).await.unwrap().holders;
    assert_eq!(
        holders.iter().map(|h| (h.claim, h.mode)).collect::<Vec<_>>(),
        [(Some(reader.claim()), Some(Mode::Shared))]
    );

    drop(rivals);
    let other = stage.lock(&b).shared().await.unwrap();
    reader.check().unwrap();
    assert_eq!(kind(other.downgrade().await), ErrorKind::Invalid);
}

async fn a_semaphore_admits_its_permits_and_no_more(stage: &Stage<'_>) {
    let peers = stage.peers::<3>().await;
    let permit = |i: usize| stage.lock(&peers[i % 3]).permits(3);
    if !stage.supports(Ability::Permits, permit(0)).await {
        return;
    }
    let all =
        tokio::try_join!(permit(0).try_now(), permit(0).try_now(), permit(1).try_now()).unwrap();
    assert_eq!(kind(permit(2).try_now().await), ErrorKind::Busy);
    drop(all);

    let (room, mut tasks) = (Room::default(), JoinSet::new());
    for task in 0..12 {
        let (request, room) = (permit(task), room.clone());
        tasks.spawn(async move {
            for _ in 0..4 {
                let _permit = request.clone().await.unwrap();
                room.visit(Duration::from_millis(20)).await;
            }
        });
    }
    tasks.join_all().await;
    assert!(room.most() <= 3, "{} were inside", room.most());
}

async fn a_dead_holders_permit_comes_back(stage: &Stage<'_>) {
    if !stage.has(Ability::Permits) || !stage.has(Ability::Severing) {
        return;
    }
    let [a, b, c] = stage.peers().await;
    let live = stage.lock(&a).permits(2).await.unwrap();
    let dead = stage.lock(&b).permits(2).await.unwrap();
    b.sever(true);
    let _next = stage.lock(&c).permits(2).await.unwrap();
    assert!(dead.check().is_err() && live.check().is_ok());
    assert_eq!(kind(stage.lock(&c).permits(2).try_now().await), ErrorKind::Busy);
}

async fn disagreeing_on_a_names_kind_is_an_error(stage: &Stage<'_>) {
    if !stage.has(Ability::Permits) {
        return;
    }
    let [a, b] = stage.peers().await;
    let permit = stage.lock(&a).permits(2).await.unwrap();
    for client in [&a, &b] {
        for request in
            [stage.lock(client), stage.lock(client).shared(), stage.lock(client).permits(3)]
        {
            let error = request.await.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Invalid);
            assert!(error.to_string().contains("2 permits"), "{error}");
        }
    }
    permit.release().await.unwrap();
    let _lock = stage.hold(&b).await;
    for client in [&a, &b] {
        assert_eq!(kind(stage.lock(client).permits(2).await), ErrorKind::Invalid);
    }
}

async fn lock_all_in_opposite_orders_does_not_deadlock(stage: &Stage<'_>) {
    let peers = stage.peers::<2>().await;
    let mut names = ["a", "b", "c", "a"].map(|ending| format!("{}:{ending}", stage.name));
    let (room, mut tasks) = (Room::default(), JoinSet::new());
    for peer in peers.iter().chain(&peers) {
        names.reverse();
        let (request, room) = (peer.lock_all(&names).wait(PATIENCE), room.clone());
        tasks.spawn(async move {
            for _ in 0..8 {
                let guard = request.clone().await.unwrap();
                assert_eq!(guard.each().count(), 3);
                room.visit(Duration::from_millis(1)).await;
            }
        });
    }
    tasks.join_all().await;
    assert_eq!(room.most(), 1);
}

async fn lock_all_takes_all_or_none(stage: &Stage<'_>) {
    let [a, b] = stage.peers().await;
    let [first, second] = ["a", "b"].map(|ending| format!("{}:{ending}", stage.name));
    let _taken = b.lock(&second).await.unwrap();
    // No work ran under the first name, so not even a least hold keeps it.
    let least = if stage.has(Ability::HoldAtLeast) { 10 * PATIENCE } else { Duration::ZERO };
    assert_eq!(
        kind(a.lock_all([&second, &first]).hold_at_least(least).try_now().await),
        ErrorKind::Busy
    );
    b.lock(&first).wait(PATIENCE).await.unwrap().release().await.unwrap();
}

async fn a_dead_leader_is_replaced_and_stands_again(stage: &Stage<'_>) {
    if !stage.has(Ability::Severing) {
        return;
    }
    let [a, b, watcher] = stage.peers().await;
    let mut leaders = watcher.leaders(&stage.name);
    assert_eq!(leaders.changed().await.unwrap(), None);
    let (began, mut terms) = mpsc::unbounded_channel();
    let campaign = |client, label: &'static str| {
        let began = began.clone();
        tokio::spawn(stage.lock(client).label(label).lead(move |held| {
            began.send((label, held)).unwrap();
            std::future::pending::<Result<()>>()
        }))
    };
    let _first = campaign(&a, "a");
    let (_, first_term) = terms.recv().await.unwrap();
    assert_eq!(leaders.changed().await.unwrap().unwrap().label.as_deref(), Some("a"));

    let second = campaign(&b, "b");
    a.sever(true);
    assert_eq!(terms.recv().await.unwrap().0, "b");
    assert!(first_term.check().is_err());
    assert_eq!(leaders.changed().await.unwrap().unwrap().label.as_deref(), Some("b"));

    a.sever(false);
    second.abort();
    assert_eq!(terms.recv().await.unwrap().0, "a");
}
