//! What an operator sees and does.

use super::{Stage, kind, scenarios};
use crate::{ErrorKind, Loss, Mode, Revoke};

scenarios![
    status_shows_the_holder_and_the_queue,
    a_revoked_holder_hears_before_its_successor_enters,
    revoke_now_frees_the_name_at_once,
];

async fn status_shows_the_holder_and_the_queue(stage: &Stage<'_>) {
    let [a, b] = stage.peers().await;
    assert!(!b.status(&stage.name).await.unwrap().is_held());
    let label = "nightly: 100% \"ünï\" \\ a|b";
    let guard = stage.lock(&a).label(label).await.unwrap();
    let _waiter = tokio::spawn(stage.lock(&b).into_future());
    stage.queued(&a, 1).await;

    let listed = b.list(&stage.name).await.unwrap().remove(0);
    for status in [b.status(&stage.name).await.unwrap(), listed] {
        let [holder] = &status.holders[..] else { panic!("{status:?}") };
        assert_eq!(status.name, stage.name);
        assert_eq!((holder.claim, holder.token), (Some(guard.claim()), Some(guard.token())));
        assert_eq!((holder.mode, holder.pid), (Some(Mode::Exclusive), Some(std::process::id())));
        assert_eq!(holder.label.as_deref(), Some(label));
        assert!(holder.host.as_ref().is_some_and(|host| !host.is_empty()));
        assert!(holder.held_for.is_some() && holder.ttl.is_none_or(|ttl| ttl <= a.lease()));
    }
}

async fn a_revoked_holder_hears_before_its_successor_enters(stage: &Stage<'_>) {
    let [a, b] = stage.peers().await;
    assert_eq!(b.revoke(&stage.name, Revoke::Gracefully).await.unwrap(), []);
    for request in [stage.lock(&a), stage.lock(&a).shared()] {
        let old = request.await.unwrap();
        let revoked = b.revoke(&stage.name, Revoke::Gracefully).await.unwrap();
        assert_eq!(
            revoked.iter().map(|holder| holder.claim).collect::<Vec<_>>(),
            [Some(old.claim())]
        );
        let new = stage.hold(&b).await;
        assert_eq!(kind(old.check()), ErrorKind::Lost(Loss::Revoked));
        drop(old);
        new.release().await.unwrap();
    }
}

async fn revoke_now_frees_the_name_at_once(stage: &Stage<'_>) {
    let [a, b] = stage.peers().await;
    let old = stage.hold(&a).await;
    assert_eq!(b.revoke(&stage.name, Revoke::Now).await.unwrap().len(), 1);
    assert!(!b.status(&stage.name).await.unwrap().is_held());
    let new = stage.hold(&b).await;
    assert!(new.token() > old.token());
    // Whether a renewal or the release finds out, neither touches the successor's claim.
    assert_eq!(kind(old.release().await), ErrorKind::Lost(Loss::Gone));
    stage.assert_busy(&a).await;
    new.release().await.unwrap();
}
