//! What a batch asks of one name, and the write that follows from it. No I/O.

use std::collections::VecDeque;
use std::time::Duration;

use super::row::{self, ABSENT, Change, Row};
use crate::name::Name;
use crate::store::ledger::{Ledger, micros};
use crate::store::{Acquire, Answer, Identity, Release, Renew, Renewal};
use crate::{ClaimId, Error, Holder, Result, Revoke, Token};

const QUICKEST_POLL: Duration = Duration::from_millis(1);
const SLOWEST_POLL_OF_THE_HEAD: Duration = Duration::from_millis(20);
const SLOWEST_POLL: Duration = Duration::from_millis(100);
/// How long a waiter has to notice that its turn has come: a poll, and time to spare.
const WINDOW: Duration = Duration::from_millis(250);

/// A job with nothing to do still deletes a row that has expired.
#[derive(Clone, Debug, Default)]
pub(super) struct Job {
    pub leave: bool,
    pub releases: Vec<Release>,
    pub acquire: Option<Acquire>,
    pub renewals: Vec<Renew>,
    pub revoke: Option<Revoke>,
    /// Whether a claim that is missing may have been removed by this job's own release.
    pub was_resent: bool,
}

/// The answers to a [`Job`], in its order. A grant's token is 0 until the database has drawn it.
#[derive(Debug, Default)]
pub(super) struct Outcome {
    pub released: VecDeque<bool>,
    pub answer: Option<Result<Answer>>,
    pub renewed: VecDeque<Renewal>,
    pub revoked: Vec<Holder>,
    /// Whether it leaves a row that the next job cannot guess.
    pub needs_read: bool,
}

/// An outcome that stands once its change, if it has one, is applied.
pub(super) type Plan = (Outcome, Option<Change>);

/// The client that a job is for.
#[derive(Clone, Copy)]
pub(super) struct Caller<'a> {
    pub identity: &'a Identity,
    /// Whether nothing will wake it.
    pub polls: bool,
}

/// The version of a row that holds nothing but a new grant, which its release can thus guess.
fn version_of_lone(claim: ClaimId) -> i64 {
    (claim.client.0 ^ claim.serial) as i64
}

impl Job {
    /// A plan that needs no read, on the guess that nobody else wants the name.
    pub fn guess(&self, name: &Name, caller: Caller<'_>) -> Option<Plan> {
        let version = match &self.releases[..] {
            [] if self.acquire.is_some() => ABSENT,
            [release] if release.linger.is_zero() => version_of_lone(release.id),
            _ => return None,
        };
        let contended = |acquire: &Acquire| {
            acquire.replaces.is_some() || acquire.place.is_some_and(|place| place.rank.is_some())
        };
        if self.leave || self.acquire.as_ref().is_some_and(contended) {
            return None;
        }
        let (mut outcome, change) = self.plan(name, Row { version, ..Row::default() }, 0, caller);
        outcome.released.iter_mut().for_each(|found| *found = true);
        Some((outcome, Some(Change { read_at: None, ..change? })))
    }

    /// The outcome for a row that cannot be read. It is left alone, and fails no other name.
    pub fn refused(&self, error: Error) -> Outcome {
        Outcome {
            released: self.releases.iter().map(|_| false).collect(),
            answer: Some(Err(error)),
            renewed: self.renewals.iter().map(|_| Renewal::Gone).collect(),
            ..Outcome::default()
        }
    }

    pub fn plan(&self, name: &Name, row: Row, now: u64, caller: Caller<'_>) -> Plan {
        let Row { version: seen, mut ledger } = row;
        ledger.advance(now);
        let before = ledger.clone();
        if self.leave {
            ledger.leave(caller.identity.client);
        }
        let mut outcome = Outcome {
            needs_read: false,
            released: self
                .releases
                .iter()
                .map(|release| ledger.release(now, release) || self.was_resent)
                .collect(),
            answer: self.acquire.as_ref().map(|acquire| look(&mut ledger, now, acquire, caller)),
            renewed: self.renewals.iter().map(|renew| ledger.renew(now, renew)).collect(),
            revoked: self.revoke.map(|how| ledger.revoke(now, how)).unwrap_or_default(),
        };
        let calls = ledger.call_head(now);
        let expiry = ledger.expiry();
        outcome.needs_read = expiry.is_some();
        if expiry.map_or(seen == ABSENT, |_| ledger == before) {
            return (outcome, None);
        }
        let draws = match outcome.answer {
            Some(Ok(Answer::Granted { tokens, .. })) => tokens,
            _ => 0,
        };
        let version = match (&ledger.holders[..], &ledger.queue[..]) {
            ([lone], []) if draws > 0 => {
                outcome.needs_read = false;
                version_of_lone(lone.id)
            }
            _ => fastrand::i64(1..),
        };
        let change = Change {
            key: hex::encode(name.as_bytes()),
            seen,
            version,
            read_at: Some(now),
            ttl: expiry.map_or(0, |expiry| expiry - now),
            ledger: row::encode(&ledger, now),
            draws,
            durable: draws > 0 || !self.renewals.is_empty() || self.revoke.is_some(),
            calls,
        };
        (outcome, Some(change))
    }
}

fn look(ledger: &mut Ledger, now: u64, acquire: &Acquire, caller: Caller<'_>) -> Result<Answer> {
    let own = |ledger: &Ledger| {
        ledger.queue.iter().position(|place| place.client == caller.identity.client)
    };
    let kept_until = own(ledger).map(|at| ledger.queue[at].until);
    let draw = || Ok((Token(0), acquire.tokens.max(1)));
    let mut answer = ledger.acquire(now, caller.identity, acquire, WINDOW, draw)?;
    if let (Answer::Busy { retry, .. }, Some(at)) = (&mut answer, own(ledger)) {
        let place = &mut ledger.queue[at];
        // A place with half of its time left is not extended, so that most polls write nothing.
        let half = now + micros(acquire.claim.terms.lease) / 2;
        place.until = kept_until.filter(|until| *until > half).unwrap_or(place.until);
        if caller.polls {
            // A rank is the time of arrival.
            let waited = Duration::from_micros(now.saturating_sub(place.rank));
            let pause = (waited / 8).clamp(QUICKEST_POLL, SLOWEST_POLL_OF_THE_HEAD);
            *retry = (pause * (at as u32 + 1)).min(SLOWEST_POLL).min(*retry);
        }
    }
    Ok(answer)
}
