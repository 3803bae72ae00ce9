//! The rules for one name, as a state machine without I/O: who may hold it, and who is next.
//!
//! Stores that can run Rust beside their data keep a [`Ledger`] for each name in use; Redis has
//! the same rules in Lua. Times are microseconds on the store's clock.
//!
//! The queue has one place for each waiting client. When there is room for the head it is
//! *called*: woken, and given a short window to look. A place that lets its window pass is dropped.
//! Its client still knows its rank, and comes back with that and a window twice as long.

use std::time::Duration;

use super::{Acquire, Answer, Identity, Release, Renew, Renewal};
use crate::claim::ClientId;
use crate::{ClaimId, Holder, Mode, Result, Revoke, Status, Token};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Ledger {
    /// Oldest first.
    pub holders: Vec<Entry>,
    /// By rank.
    pub queue: Vec<Queued>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    pub id: ClaimId,
    pub mode: Mode,
    pub token: u64,
    pub since: u64,
    pub until: u64,
    pub lease: u64,
    pub revoked: bool,
    pub host: String,
    pub pid: u32,
    pub label: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Queued {
    pub client: ClientId,
    pub mode: Mode,
    pub rank: u64,
    pub until: u64,
    /// How long it has to answer a call; `None` once called.
    pub window: Option<u64>,
}

pub(crate) fn micros(duration: Duration) -> u64 {
    duration.as_micros() as u64
}

impl Ledger {
    /// Forgets what has lapsed. Call it before anything else.
    pub fn advance(&mut self, now: u64) {
        self.holders.retain(|holder| holder.until > now);
        self.queue.retain(|place| place.until > now);
    }

    /// When the last claim or place lapses; `None` if nothing is left to keep.
    pub fn expiry(&self) -> Option<u64> {
        let holders = self.holders.iter().map(|holder| holder.until);
        holders.chain(self.queue.iter().map(|place| place.until)).max()
    }

    fn has_room(&self, mode: Mode) -> bool {
        match mode {
            Mode::Exclusive => self.holders.is_empty(),
            Mode::Shared => self.holders.first().is_none_or(|holder| holder.mode == mode),
            Mode::Permits(n) => self.holders.len() < n as usize,
        }
    }

    /// Grants or queues. `window` is what a place that never missed a call gets; `draw` gives the
    /// first token and the number reserved.
    pub fn acquire(
        &mut self,
        now: u64,
        who: &Identity,
        acquire: &Acquire,
        window: Duration,
        draw: impl FnOnce() -> Result<(Token, u32)>,
    ) -> Result<Answer> {
        let (claim, terms) = (&acquire.claim, &acquire.claim.terms);
        if let Some(holder) = self.holders.first() {
            terms.mode.check_kind(holder.mode, &claim.name)?;
        }
        let own = self.holders.iter().position(|holder| {
            !holder.revoked && (holder.id == claim.id || Some(holder.id) == acquire.replaces)
        });
        let queued = self.queue.iter().find(|place| place.client == who.client);
        let mut place = acquire.place.unwrap_or_default();
        place.misses += u32::from(place.rank.is_some() && queued.is_none());
        let last = self.queue.last().map_or(0, |place| place.rank);
        let rank = queued.map(|place| place.rank).or(place.rank).unwrap_or(now.max(last + 1));
        let ahead =
            self.queue.first().filter(|head| head.client != who.client && head.rank <= rank);
        let room = self.has_room(terms.mode);

        if own.is_some() || room && ahead.is_none() && acquire.replaces.is_none() {
            let (token, tokens) = draw()?;
            own.map(|own| self.holders.remove(own));
            if acquire.place.is_some() {
                self.leave(who.client);
            }
            self.holders.push(Entry {
                id: claim.id,
                mode: terms.mode,
                token: token.get(),
                since: now,
                until: now + micros(terms.ttl()),
                lease: micros(terms.lease),
                revoked: false,
                host: who.host.to_string(),
                pid: who.pid,
                label: terms.label.as_deref().map(Into::into),
            });
            return Ok(Answer::Granted { token, tokens });
        }

        let next_change = match ahead {
            Some(head) if room => match head.window {
                Some(window) if self.has_room(head.mode) => head.until.min(now + window),
                _ => head.until,
            },
            _ => self.holders.iter().map(|holder| holder.until).min().unwrap_or(now),
        };
        if acquire.place.is_some() {
            self.leave(who.client);
            let window = window.saturating_mul(1 << place.misses.min(20)).min(terms.lease);
            let queued = Queued {
                client: who.client,
                mode: terms.mode,
                rank,
                until: now + micros(terms.lease),
                window: Some(micros(window)),
            };
            self.queue.insert(self.queue.partition_point(|other| other.rank <= rank), queued);
            place.rank = Some(rank);
        }
        Ok(Answer::Busy { retry: Duration::from_micros(next_change - now), place })
    }

    pub fn renew(&mut self, now: u64, renew: &Renew) -> Renewal {
        match self.holders.iter_mut().find(|holder| holder.id == renew.claim.id) {
            None => Renewal::Gone,
            Some(holder) if holder.revoked => Renewal::Revoked,
            Some(holder) => {
                holder.until = now + micros(renew.ttl);
                Renewal::Renewed
            }
        }
    }

    /// Whether the claim was there.
    pub fn release(&mut self, now: u64, release: &Release) -> bool {
        let Some(at) = self.holders.iter().position(|holder| holder.id == release.id) else {
            return false;
        };
        self.holders[at].until = now + micros(release.linger);
        self.advance(now);
        true
    }

    pub fn leave(&mut self, client: ClientId) {
        self.queue.retain(|place| place.client != client);
    }

    pub fn revoke(&mut self, now: u64, how: Revoke) -> Vec<Holder> {
        let holders = self.status(now, "").holders;
        match how {
            Revoke::Gracefully => self.holders.iter_mut().for_each(|holder| holder.revoked = true),
            Revoke::Now => self.holders.clear(),
        }
        holders
    }

    /// Calls the head if there is room for it, and returns whom to wake. Call it after every change.
    pub fn call_head(&mut self, now: u64) -> Option<ClientId> {
        let room = self.has_room(self.queue.first()?.mode);
        let head = self.queue.first_mut().filter(|_| room)?;
        head.until = head.until.min(now + head.window.take()?);
        Some(head.client)
    }

    pub fn status(&self, now: u64, name: &str) -> Status {
        let holder = |entry: &Entry| Holder {
            claim: Some(entry.id),
            token: Some(Token(entry.token)),
            mode: Some(entry.mode),
            host: Some(entry.host.clone()),
            pid: Some(entry.pid),
            label: entry.label.clone(),
            held_for: Some(Duration::from_micros(now.saturating_sub(entry.since))),
            ttl: Some(Duration::from_micros(entry.until.saturating_sub(now))),
            lease: Some(Duration::from_micros(entry.lease)),
            revoked: entry.revoked,
        };
        Status {
            name: name.to_owned(),
            holders: self.holders.iter().map(holder).collect(),
            waiting: self.queue.len(),
        }
    }
}
