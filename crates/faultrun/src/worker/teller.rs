//! One task's work: transfers that read, think and write, so that two at once make or lose money.

use std::ops::Range;
use std::time::Duration;

use anyhow::Result;
use fencelock::ErrorKind;
use redis::Cmd;
use redis::aio::MultiplexedConnection;
use tokio::time::{sleep, timeout};

use super::locks::{Holding, Locks};
use super::{Job, Recipe, SLOW_ACCOUNTS, balance_key, record};
use crate::history::{Span, Transfer, now};

/// How often a holder's validity is noted, so that a kill loses little of it.
const GLANCE: Duration = Duration::from_millis(40);

pub struct Teller<'a> {
    job: &'a Job,
    locks: &'a Locks,
    bank: MultiplexedConnection,
    accounts: Range<usize>,
    slow: bool,
    random: fastrand::Rng,
}

/// Keeps a holding's spans. They never claim a moment at which it may have been invalid.
struct Witness<'a> {
    holding: &'a Holding,
    spans: Vec<Span>,
    promised: Duration,
}

impl Witness<'_> {
    /// Whether the holding is valid.
    fn glance(&mut self) -> bool {
        let (time, left) = (now(), self.holding.valid_for());
        let until = match left {
            Duration::ZERO if self.holding.has_run_out() => self.promised,
            Duration::ZERO => Duration::ZERO,
            _ => {
                self.promised = time + left;
                time
            }
        };
        self.spans.iter_mut().for_each(|span| span.until = span.until.max(until));
        !left.is_zero()
    }
}

impl<'a> Teller<'a> {
    pub fn new(
        job: &'a Job,
        locks: &'a Locks,
        bank: MultiplexedConnection,
        accounts: Range<usize>,
        random: fastrand::Rng,
    ) -> Self {
        Self { job, locks, bank, slow: accounts == SLOW_ACCOUNTS, accounts, random }
    }

    pub async fn work(mut self) -> Result<()> {
        loop {
            let [one, other] = [(); 2].map(|()| self.random.usize(self.accounts.clone()));
            // The slow accounts go in fixed pairs, so that nobody holds one while waiting for long.
            let accounts = match self.slow {
                true => vec![one & !1, one | 1],
                false if one == other || self.random.u8(..3) > 0 => vec![one],
                false => vec![one.min(other), one.max(other)],
            };
            let is_ours = self.job.recipe == Recipe::Fencelock;
            let shared = is_ours && accounts.len() == 1 && self.random.bool();
            // The controls do not claim to survive cancellation.
            let cancels = is_ours && self.random.u8(..16) == 0;
            let patience =
                if cancels { Duration::from_millis(self.random.u64(..3)) } else { Duration::MAX };
            let taken = timeout(patience, self.locks.take(&accounts, shared)).await;
            if let Some(holding) = taken.unwrap_or(Ok(None))? {
                self.hold(&holding, &accounts, shared).await?;
                self.locks.release(holding).await;
            }
            sleep(self.job.rest).await;
        }
    }

    async fn hold(&mut self, holding: &Holding, accounts: &[usize], shared: bool) -> Result<()> {
        let (from, worker) = (now(), self.job.index);
        let mut held = holding.guard().into_iter().flat_map(|guard| guard.each());
        let span = |&account| {
            let token = held.next().map(|held| held.token().get());
            Span { worker, account, shared, token, from, until: from, transfer: None }
        };
        let spans = accounts.iter().map(span).collect();
        let mut witness = Witness { holding, spans, promised: from };
        if !witness.glance() {
            return Ok(());
        }
        if let [payer, payee] = *accounts {
            let outcome = self.transfer(&mut witness, [payer, payee].map(balance_key)).await;
            witness.spans[0].transfer =
                Some(outcome.or_else(
                    |error| match error.downcast_ref().map(fencelock::Error::kind) {
                        Some(ErrorKind::Fenced) => Ok(Transfer::Fenced),
                        Some(ErrorKind::Lost(_)) => Ok(Transfer::Abandoned),
                        _ => Err(error),
                    },
                )?);
        } else {
            tokio::task::yield_now().await;
        }
        witness.glance();
        record(&witness.spans)
    }

    async fn transfer(&mut self, witness: &mut Witness<'_>, keys: [String; 2]) -> Result<Transfer> {
        let fence = match witness.holding.guard().filter(|_| self.job.fence) {
            Some(guard) => Some(guard.enter_redis(&mut self.bank, &keys).await?),
            None => None,
        };
        let mut read = redis::pipe();
        read.hget(&keys[0], "balance").hget(&keys[1], "balance");
        let balances: [Option<i64>; 2] = read.query_async(&mut self.bank).await?;
        let thought = now() + self.job.lease.mul_f32(0.1 + 0.7 * self.random.f32());
        while self.slow && now() < thought && witness.glance() {
            record(&witness.spans)?;
            sleep(GLANCE).await;
        }
        // As careful as a holder can be: it looks at its lock just before it writes.
        if !witness.glance() {
            return Ok(Transfer::Abandoned);
        }
        let (amount, [payer, payee]) =
            (self.random.i64(1..1000), balances.map(Option::unwrap_or_default));
        // Fees are added up in place. Without them, a stale write over a transfer between the same
        // two accounts would leave the sum as it was.
        let writes = [
            Cmd::hset(&keys[0], "balance", payer - amount - 1),
            Cmd::hset(&keys[1], "balance", payee + amount),
            Cmd::hincr(&keys[0], "fees", 1),
        ];
        match fence {
            Some(fence) => fence.write::<()>(&mut self.bank, &writes).await?,
            None => {
                let mut together = redis::pipe();
                writes.into_iter().for_each(|write| _ = together.add_command(write));
                together.atomic().exec_async(&mut self.bank).await?;
            }
        }
        Ok(Transfer::Committed)
    }
}
