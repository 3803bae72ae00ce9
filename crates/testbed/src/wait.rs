//! Waiting for a condition instead of for a time.

use std::time::{Duration, Instant};

/// A limit for anything that should happen soon, generous enough for a loaded machine.
pub const PATIENCE: Duration = Duration::from_secs(60);

const INTERVAL: Duration = Duration::from_millis(10);

/// Polls `condition` until it holds. Panics, naming `what`, if `limit` passes first.
#[track_caller]
pub fn eventually(limit: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        check_limit(start, limit, what);
        std::thread::sleep(INTERVAL);
    }
}

/// Like [`eventually`], but lets other tasks run meanwhile. Takes `async || condition`.
pub async fn eventually_async(
    limit: Duration,
    what: &str,
    mut condition: impl AsyncFnMut() -> bool,
) {
    let start = Instant::now();
    while !condition().await {
        check_limit(start, limit, what);
        tokio::time::sleep(INTERVAL).await;
    }
}

/// Polls `attempt` until it gives a value.
#[track_caller]
pub(crate) fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let mut found = None;
    eventually(PATIENCE, what, || {
        found = attempt();
        found.is_some()
    });
    found.expect("the wait ends only with a value")
}

#[track_caller]
fn check_limit(start: Instant, limit: Duration, what: &str) {
    assert!(start.elapsed() < limit, "waited {limit:?} in vain for: {what}");
}
