//! What the application's tasks do: random requests of every kind, through the public API.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::{sleep, timeout};

use super::oracle::Promise;
use super::plan::{Climate, LONGEST_AT_LEAST, ms};
use super::process::Process;
use super::world::World;
use crate::{Client, ErrorKind, Guard, Request, Result};

const NEVER: Duration = Duration::from_secs(86_400);

pub struct Task {
    world: Arc<World>,
    process: Arc<Process>,
    client: Client,
    random: Rng,
}

impl Task {
    pub fn new(world: &Arc<World>, process: &Arc<Process>, client: &Client, random: Rng) -> Self {
        Self { world: world.clone(), process: process.clone(), client: client.clone(), random }
    }

    fn one_in(&mut self, odds: u8) -> bool {
        self.random.u8(..odds) == 0
    }

    /// Mostly short, so as to race with round trips; sometimes longer than a lease.
    fn a_while(&mut self) -> Duration {
        let lease = self.world.plan.lease;
        match self.random.u8(..8) {
            0..=1 => Duration::ZERO,
            2..=4 => ms(self.random.u64(..12)),
            // About when the first renewal is on its way.
            5 => lease / 3 - ms(self.random.u64(..25)),
            _ => lease.mul_f32(1.5 * self.random.f32()),
        }
    }

    pub async fn run(mut self) {
        for _ in 0..self.world.plan.rounds {
            match self.world.plan.climate {
                Climate::Contest => self.contend().await,
                _ => self.dabble().await,
            }
        }
    }

    async fn contend(&mut self) {
        self.world.oracle().begin_wait(self.process.index);
        let request = self.client.lock("a").wait_forever();
        let request = if self.one_in(3) { request.shared() } else { request };
        let guard = request.await.expect("nothing fails in a contest");
        self.world.see_guard(&self.process, &guard, Duration::ZERO, NEVER);
        // Longer than a waiter takes to get its place.
        sleep(ms(20) + self.a_while()).await;
    }

    fn request(&mut self) -> Request {
        let request = match self.random.u8(..10) {
            0 if !self.world.plan.is_redlock() => self.client.lock("pool").permits(2),
            1 => self.client.lock_all(["b", "a"]),
            2 => self.client.lock("b"),
            3 if self.one_in(2) => self.client.lock_all(["a", "b"]).shared(),
            3 | 4 => self.client.lock("a").shared(),
            _ => self.client.lock("a"),
        };
        let request = match self.random.u8(..6) {
            0 => request.try_now(),
            1 | 2 => request.wait(self.a_while()),
            _ => request.wait_forever(),
        };
        if self.one_in(8) { request.lease(self.world.plan.lease / 2) } else { request }
    }

    /// Awaits `call`, or now and then drops it on the way.
    async fn or_cancel(&mut self, call: impl IntoFuture<Output = Result<Guard>>) -> Option<Guard> {
        let patience = if self.one_in(4) { self.a_while() } else { NEVER };
        let error = match timeout(patience, call).await.ok()? {
            Ok(guard) => return Some(guard),
            Err(error) => error,
        };
        self.world.note(format_args!("p{}: {error}", self.process.index));
        let kind = error.kind();
        if !matches!(kind, ErrorKind::Busy | ErrorKind::Unavailable | ErrorKind::Lost(_)) {
            self.world.breach(Promise::NoPanic, format_args!("{error}"));
        }
        None
    }

    async fn dabble(&mut self) {
        if self.one_in(3) {
            sleep(self.a_while()).await;
        }
        let (mut request, mut at_least, mut at_most) = (self.request(), Duration::ZERO, NEVER);
        if self.one_in(10) {
            at_least = LONGEST_AT_LEAST.mul_f32(self.random.f32());
            request = request.hold_at_least(at_least);
        }
        if self.one_in(10) {
            at_most = ms(1) + self.a_while();
            request = request.hold_at_most(at_most);
        }
        let Some(mut guard) = self.or_cancel(request).await else { return };
        let limit = self.world.now() + at_most;
        self.world.see_guard(&self.process, &guard, at_least, limit);
        self.hold(&guard).await;
        if guard.mode() == crate::Mode::Exclusive && self.one_in(5) {
            self.world.oracle().begin_downgrade(&guard);
            let Some(shared) = self.or_cancel(guard.downgrade()).await else { return };
            guard = shared;
            self.world.see_guard(&self.process, &guard, Duration::ZERO, limit);
            self.hold(&guard).await;
        }
        match self.random.u8(..3) {
            0 => drop(guard),
            1 => drop(guard.release()),
            _ => drop(guard.release().await),
        }
    }

    /// Some holders stop when they hear of their loss, and some never listen.
    async fn hold(&mut self, guard: &Guard) {
        match self.a_while() {
            Duration::ZERO => {}
            length if self.one_in(2) => sleep(length).await,
            length => drop(timeout(length, guard.lost()).await),
        }
    }
}
