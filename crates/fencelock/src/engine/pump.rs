//! The task that carries acquires and releases to the store, on the application's own runtime so
//! that a lone call changes no threads.
//!
//! A batch is whatever piled up since the last one. There is no timer: a lone call goes at once.

use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::{Instant, sleep};

use super::Engine;
use super::exchange::Flight;
use crate::Error;
use crate::clock::Moment;
use crate::store::{Answers, Store};

/// Restarts the pump on the watchdog's runtime when its own shuts down under a live client.
struct Successor(Option<Arc<Engine>>);

impl Drop for Successor {
    fn drop(&mut self) {
        if let Some(engine) = self.0.take() {
            let store = engine.store.twin();
            engine.background.clone().spawn(run(engine, store));
        }
    }
}

pub(super) fn spawn(engine: &Arc<Engine>) {
    let mut successor = Successor(Some(engine.clone()));
    let pump = run(engine.clone(), engine.store.clone());
    tokio::spawn(async move {
        pump.await;
        successor.0.take();
        drop(successor);
    });
}

pub(super) async fn run(engine: Arc<Engine>, store: Arc<dyn Store>) {
    let alarm = engine.table.lock().agenda.alarm.clone();
    let mut flights = Flights(Vec::new());
    let mut timer = pin!(sleep(Duration::ZERO));
    let mut timer_at = Moment::NEVER;
    let mut crowded = false;
    loop {
        let now = engine.clock.now();
        let next_look = {
            let mut table = engine.table.lock();
            let next_look = table.start_due_looks(now);
            while let Some(flight) = table.take_flight(now) {
                flights
                    .0
                    .push(Box::pin(Landing { engine: &engine, flight: Some(flight) }.fly(&*store)));
            }
            if table.closed {
                engine.report_progress();
                if table.abandoned && table.gates.is_empty() {
                    return table.schedule.alarm.notify_one();
                }
            }
            next_look
        };
        if next_look < timer_at {
            timer_at = next_look;
            timer.as_mut().reset(Instant::now() + (next_look - now));
        }
        tokio::select! {
            biased;
            calls = flights.land() => crowded = calls > 1 || !flights.0.is_empty(),
            () = alarm.notified() => {}
            () = &mut timer, if timer_at != Moment::NEVER => timer_at = Moment::NEVER,
        }
        if crowded {
            // The tasks that were just answered are about to call again; let them join one batch.
            tokio::task::yield_now().await;
            flights.land().now_or_never();
        }
    }
}

/// The few batches in the air. `FuturesUnordered` would wake itself after each poll, and with that
/// another worker thread.
struct Flights<F>(Vec<Pin<Box<F>>>);

impl<F: Future<Output = usize>> Flights<F> {
    /// Lands all that have been answered, once there is one, and gives the number of their gates.
    fn land(&mut self) -> impl Future<Output = usize> {
        poll_fn(|context| {
            let mut landed = None;
            self.0.retain_mut(|flight| {
                let poll = flight.as_mut().poll(context);
                poll.map(|gates| *landed.get_or_insert(0) += gates).is_pending()
            });
            landed.map_or(Poll::Pending, Poll::Ready)
        })
    }
}

/// Lands its flight as failed if the runtime drops it in the air.
struct Landing<'a> {
    engine: &'a Engine,
    flight: Option<Flight>,
}

impl Landing<'_> {
    /// Returns the number of gates that were on board.
    async fn fly(mut self, store: &dyn Store) -> usize {
        let Some(flight) = &self.flight else { return 0 };
        let (calls, batch) = (flight.len(), &flight.batch);
        let empty =
            batch.acquires.is_empty() && batch.releases.is_empty() && batch.leaves.is_empty();
        let answers = if empty { Answers::default() } else { store.apply(batch).await };
        self.land(answers);
        calls
    }

    fn land(&mut self, answers: Answers) {
        if let Some(flight) = self.flight.take() {
            let mut table = self.engine.table.lock();
            table.land(flight, answers, self.engine.clock.now());
        }
    }
}

impl Drop for Landing<'_> {
    fn drop(&mut self) {
        if let Some(flight) = &self.flight {
            let error = Error::unavailable("the runtime that carried the call shut down");
            self.land(Answers::failed(&flight.batch, &error));
        }
    }
}
