//! Carries jobs through the database: guess, or read and plan, then swap, until none is left.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use super::job::{Caller, Job, Outcome, Plan};
use super::link::{Failure, Link, garbled};
use super::pool::Pool;
use super::row::Row;
use super::{Shared, SqlStore};
use crate::name::Name;
use crate::store::Answer;
use crate::{Error, Result, Token};

/// How many races for a row a job may lose before it locks the row.
const RACES: usize = 2;

pub(super) type Jobs = BTreeMap<Name, Job>;

/// Jobs on their way. What is settled stays so, whatever befalls the rest.
#[derive(Default)]
pub(super) struct Work {
    pending: Jobs,
    settled: HashMap<Name, Outcome>,
    error: Option<Error>,
}

impl Work {
    pub fn outcome(&mut self, name: &Name) -> Result<&mut Outcome> {
        self.settled.get_mut(name).ok_or_else(|| self.error.clone().unwrap_or_else(garbled))
    }

    pub fn is_settled(&self) -> bool {
        self.pending.is_empty()
    }
}

impl SqlStore {
    pub(super) async fn settle(&self, jobs: Jobs) -> Work {
        let mut work = Work { pending: jobs, ..Work::default() };
        let shared = &self.shared;
        let steps = async {
            shared.race(self.pool(), &mut work).await?;
            if !work.is_settled() {
                work.settled.extend(shared.clone().insist(work.pending.clone()).await?);
                work.pending.clear();
            }
            Ok(())
        };
        work.error = shared.within(1, steps).await.err();
        work
    }
}

impl Shared {
    fn caller(&self) -> Caller<'_> {
        Caller { identity: &self.context.identity, polls: !self.dialect.is_listening() }
    }

    /// Settles what it can while holding no lock between two calls.
    async fn race(&self, pool: &Pool, work: &mut Work) -> Result<()> {
        let mut lent = pool.lend(self).await?;
        let guess =
            |(name, job): (&Name, &Job)| Some((name.clone(), job.guess(name, self.caller())?));
        let guesses = work
            .pending
            .iter()
            .filter(|(name, _)| !self.hints.needs_read(name))
            .filter_map(guess)
            .collect();
        if let Err(failure) = self.swap(&mut lent, work, guesses, false).await {
            failure.back_off(pool.pause).await?;
        }
        if lent.has_resent {
            work.pending.values_mut().for_each(|job| job.was_resent = true);
        }
        let mut races = 0;
        while !work.is_settled() && races < RACES {
            match self.round(&mut lent, work, false).await {
                Ok(()) => races += 1,
                Err(failure) => failure.back_off(pool.pause).await?,
            }
        }
        lent.give_back();
        Ok(())
    }

    /// Settles jobs with their rows locked, so that quicker clients cannot starve this one. It runs
    /// on the watchdog's runtime, where a blocked application cannot keep the rows locked.
    async fn insist(self: Arc<Self>, pending: Jobs) -> Result<HashMap<Name, Outcome>> {
        let runtime = self.context.background.clone();
        let task = runtime.spawn(async move {
            let mut work = Work { pending, ..Work::default() };
            let rounds = async {
                let mut lent = self.background.lend(&self).await?;
                while !work.is_settled() {
                    if let Err(failure) = self.round(&mut lent, &mut work, true).await {
                        failure.back_off(self.background.pause).await?;
                    }
                }
                lent.give_back();
                Ok(())
            };
            self.within(1, rounds).await.map(|()| work.settled)
        });
        task.await.unwrap_or_else(|_| Err(Error::closed()))
    }

    async fn round(&self, link: &mut dyn Link, work: &mut Work, hold: bool) -> Result<(), Failure> {
        let keys: Vec<_> = work.pending.keys().map(|name| hex::encode(name.as_bytes())).collect();
        let (query, now) = (self.dialect.read(&keys, hold), self.dialect.words().now);
        let mut output = link.run(format!("{query}; SELECT {now}")).await?;
        let now = output.pop()?;
        let mut rows: HashMap<_, _> = (output.rows.iter())
            .map(|cells| (cells[0].to_ascii_lowercase(), Row::parse(cells)))
            .collect();
        let plan = |((name, job), key): ((&Name, &Job), &String)| {
            let plan = match rows.remove(key).transpose() {
                Ok(row) => {
                    job.plan(name, row.map(|(_, row)| row).unwrap_or_default(), now, self.caller())
                }
                Err(error) => (job.refused(error), None),
            };
            (name.clone(), plan)
        };
        let plans = work.pending.iter().zip(&keys).map(plan).collect();
        self.swap(link, work, plans, hold).await
    }

    async fn swap(
        &self,
        link: &mut dyn Link,
        work: &mut Work,
        plans: Vec<(Name, Plan)>,
        held: bool,
    ) -> Result<(), Failure> {
        let mut settle = |name: Name, outcome: Outcome| {
            self.hints.note(&name, outcome.needs_read);
            work.pending.remove(&name);
            work.settled.insert(name, outcome);
        };
        let (mut outcomes, mut changes) = (Vec::new(), Vec::new());
        for (name, (outcome, change)) in plans {
            match change {
                None => settle(name, outcome),
                Some(change) => {
                    outcomes.push((name, outcome));
                    changes.push(change);
                }
            }
        }
        if changes.is_empty() && !held {
            return Ok(());
        }
        let output = link.run(self.dialect.swap(&changes, held)).await?;
        let swapped = self.dialect.swapped(&changes, held, output)?;
        for ((name, mut outcome), applied) in outcomes.into_iter().zip(swapped.applied) {
            if !applied {
                continue;
            }
            if let Some(Ok(Answer::Granted { tokens, .. })) = outcome.answer {
                outcome.answer = Some(grant(swapped.token, tokens));
            }
            settle(name, outcome);
        }
        Ok(())
    }
}

fn grant(first: u64, tokens: u32) -> Result<Answer> {
    if first.saturating_add(tokens.into()) > Token::LIMIT {
        return Err(Error::unsafe_store(
            "its tokens have reached 2^53; check the database's clock and fencelock_tokens",
        ));
    }
    Ok(Answer::Granted { token: Token(first), tokens })
}
