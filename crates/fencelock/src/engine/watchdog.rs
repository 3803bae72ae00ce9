//! The task that renews grants, notices their loss and retries releases. It has its own thread,
//! runtime and connections, so a blocked application cannot starve it.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::sleep;

use super::Engine;
use super::grant::Grant;
use super::lanes::Lanes;
use super::schedule::{Farewell, Task};
use super::table::Table;
use crate::clock::Moment;
use crate::store::{Batch, Capacity, Renew, Store};

/// Timers stand still while the machine is suspended, so deadlines are also checked this often.
/// It is short enough that a release's own due time seldom has to wake the thread.
const TICK: Duration = Duration::from_millis(40);
const CAPACITY: Capacity = Capacity { batch: 256, flights: 4 };

struct Backlog {
    renewals: Lanes<Arc<Grant>>,
    releases: Lanes<Arc<Grant>>,
}

pub(super) async fn run(engine: Arc<Engine>) {
    let store = engine.store.twin();
    let alarm = engine.table.lock().schedule.alarm.clone();
    let mut backlog = Backlog { renewals: Lanes::new(CAPACITY), releases: Lanes::new(CAPACITY) };
    let (mut renewing, mut releasing) = (FuturesUnordered::new(), FuturesUnordered::new());
    loop {
        let (now, wakes_at) = {
            let mut table = engine.table.lock();
            let now = engine.clock.now();
            backlog.collect(&mut table, &*store, now);
            if table.closed {
                engine.report_progress();
                if table.abandoned && table.is_idle() {
                    return;
                }
            }
            let schedule = &mut table.schedule;
            let idle = !std::mem::take(&mut schedule.stirred) && schedule.is_empty();
            let tick = if idle || !engine.is_real_time() { Moment::NEVER } else { now + TICK };
            schedule.wakes_at = schedule.next_due().min(tick);
            (now, schedule.wakes_at)
        };
        while let Some((route, grants)) = backlog.renewals.take() {
            renewing.push(renew(&engine, &*store, route, grants));
        }
        while let Some((route, grants)) = backlog.releases.take() {
            releasing.push(release(&engine, &*store, route, grants));
        }
        tokio::select! {
            biased;
            Some(route) = renewing.next() => backlog.renewals.landed(route),
            Some(route) = releasing.next() => backlog.releases.landed(route),
            () = alarm.notified() => {}
            () = sleep(wakes_at - now), if wakes_at != Moment::NEVER => {}
        }
    }
}

impl Backlog {
    fn collect(&mut self, table: &mut Table, store: &dyn Store, now: Moment) {
        while let Some((grant, task)) = table.schedule.pop_due(now, |lease| store.margin(lease)) {
            let name = &grant.claim.name;
            match task {
                Task::Renew => _ = self.renewals.push(store.route(name), grant),
                Task::Release => _ = self.releases.push(store.route(name), grant),
                Task::Lost => table.wake(Some(name), now),
                Task::Lapsed => table.end_turn(&grant, Farewell::Used(None), now),
            }
        }
    }
}

async fn renew(
    engine: &Engine,
    store: &dyn Store,
    route: usize,
    mut grants: Vec<Arc<Grant>>,
) -> usize {
    let sent = engine.clock.now();
    grants.retain(|grant| grant.check(sent).is_ok());
    let claims: Vec<Renew> = grants.iter().map(|grant| grant.renewal(sent)).collect();
    if !claims.is_empty() {
        let outcomes = store.renew(&claims).await;
        let mut table = engine.table.lock();
        for (grant, outcome) in grants.iter().zip(outcomes) {
            let margin = store.margin(grant.claim.terms.lease);
            table.schedule.renewed(grant, outcome, (sent, margin), engine.clock.now());
        }
    }
    route
}

async fn release(
    engine: &Engine,
    store: &dyn Store,
    route: usize,
    mut grants: Vec<Arc<Grant>>,
) -> usize {
    let mut batch = Batch::default();
    let sent = engine.clock.now();
    grants
        .retain(|grant| grant.release(sent).map(|release| batch.releases.push(release)).is_some());
    if !grants.is_empty() {
        let outcomes = store.apply(&batch).await.releases;
        let mut table = engine.table.lock();
        let now = engine.clock.now();
        for (grant, outcome) in grants.iter().zip(outcomes) {
            if matches!(outcome, Ok(true)) {
                table.wake(Some(&grant.claim.name), now);
            }
            table.schedule.released(grant, outcome, now);
        }
    }
    route
}
