//! The rules for a name are written twice, in `Ledger` and in Lua. This test sends the same random
//! calls to both, the scripts running on a real Redis, and compares every answer.
//!
//! `FENCELOCK_DIFFERENTIAL_SEEDS=2000` runs more seeds than the default.

mod stores;

use std::collections::BTreeMap;
use std::time::Duration;

use fastrand::Rng;

use self::stores::{Ledgers, Outcome, Scripts};
use super::call::Call;
use crate::claim::{Claim, ClientId, Terms};
use crate::name::Name;
use crate::store::{Acquire, Batch, Identity, Place, Release, Renew};
use crate::{ClaimId, Mode, Revoke, Token};

const SEEDS: u64 = 24;
const STEPS: usize = 250;
const CLIENTS: u64 = 5;
const START_MS: u64 = 1_800_000_000_000;

/// The modes that one seed asks for. The last set provokes errors about the kind of lock.
const MODE_SETS: [&[Mode]; 4] = [
    &[Mode::Exclusive],
    &[Mode::Exclusive, Mode::Shared, Mode::Shared],
    &[Mode::Permits(2)],
    &[Mode::Exclusive, Mode::Shared, Mode::Permits(2), Mode::Permits(3)],
];

/// What a client remembers between calls.
struct Client {
    identity: Identity,
    places: BTreeMap<Name, Place>,
    /// Its grants, including those that have lapsed or were revoked since.
    claims: Vec<Claim>,
}

struct Run {
    random: Rng,
    modes: &'static [Mode],
    names: [Name; 2],
    clients: Vec<Client>,
    next_serial: u64,
    now_ms: u64,
    ledgers: Ledgers,
    scripts: Scripts,
    log: Vec<String>,
}

impl Run {
    fn new(seed: u64, server: &testbed::Redis) -> Self {
        let client = |id| Client {
            identity: Identity { client: ClientId(id), host: "web".into(), pid: id as u32 },
            places: BTreeMap::new(),
            claims: Vec::new(),
        };
        let mut run = Self {
            random: Rng::with_seed(seed),
            modes: MODE_SETS[seed as usize % MODE_SETS.len()],
            names: ["a", "b"].map(|name| Name::new(name).unwrap()),
            // These ids cross from 9 to a, as Lua compares them as text.
            clients: (8..8 + CLIENTS).map(client).collect(),
            next_serial: 0,
            now_ms: 0,
            ledgers: Ledgers::default(),
            scripts: Scripts::on(server),
            log: vec![format!("seed {seed}")],
        };
        // Listing each lock must change no answer while nothing is evicted.
        run.scripts.continuity.lists = seed.is_multiple_of(3);
        run.set_time(START_MS);
        run
    }

    fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.random.usize(..choices.len())].clone()
    }

    fn pick_millis(&mut self, choices: &[u64]) -> Duration {
        Duration::from_millis(self.pick(choices))
    }

    /// One of the last few claims of `name`, which may have ended.
    fn any_claim(&mut self, name: &Name) -> Option<ClaimId> {
        let claims = self.ledgers.tokens.iter().filter(|((other, _), _)| other == name);
        let mut claims: Vec<_> = claims.map(|((_, id), token)| (*token, *id)).collect();
        claims.sort_unstable();
        claims.iter().rev().nth(self.random.usize(..3)).map(|(_, id)| *id)
    }

    fn set_time(&mut self, now_ms: u64) {
        self.now_ms = now_ms;
        self.ledgers.set_time(now_ms);
        self.scripts.set_time(now_ms);
    }

    fn step(&mut self) {
        let client = self.random.usize(..self.clients.len());
        match self.random.u8(..100) {
            0..22 => {
                let elapsed = self.pick(&[1, 10, 30, 50, 70, 100, 250, 1000, 3500]);
                self.set_time(self.now_ms + elapsed);
            }
            22..26 => {
                // Redis drops what has lapsed only when it comes across it. Whether that returns
                // when the clock steps back is a matter of chance, so the step stops short of it.
                let stepped_back = self.now_ms - self.pick(&[1, 40, 2000]);
                self.set_time(stepped_back.max(self.ledgers.last_lapse));
            }
            26..32 => {
                let has_passed = self.random.bool();
                self.renew(client, has_passed, |renew| Call::Renew(renew));
            }
            32..34 => self.forget_and_reclaim(),
            34..44 => {
                let how = match self.random.u8(..6) {
                    0 => Some(Revoke::Gracefully),
                    1 => Some(Revoke::Now),
                    _ => None,
                };
                let name = self.pick(&self.names.clone());
                let only = self.any_claim(&name).filter(|_| self.random.bool());
                self.compare(client, &[Call::Admin(&name, how, only)]);
            }
            _ => self.apply(client),
        }
    }

    fn renew(&mut self, client: usize, has_passed: bool, call: for<'a> fn(&'a Renew) -> Call<'a>) {
        let ttl = self.pick_millis(&[100, 1000, 10_000]);
        let label = has_passed.then(|| self.pick(&[None, Some("a turn".into())]));
        let renewal = |claim: &Claim| {
            let token = Token(self.ledgers.tokens[&(claim.name.clone(), claim.id)]);
            let terms = Terms { label: label.clone().flatten(), ..claim.terms.clone() };
            let (claim, turn) = (Claim { terms, ..claim.clone() }, has_passed.then_some(token));
            Renew { claim, turn, ttl, tokens: token..=token, valid_for: ttl }
        };
        let renewals: Vec<Renew> = self.clients[client].claims.iter().map(renewal).collect();
        self.compare(client, &renewals.iter().map(call).collect::<Vec<_>>());
    }

    /// Both stores lose everything. Then some clients write back their claims, stale ones too.
    fn forget_and_reclaim(&mut self) {
        self.ledgers.flush();
        self.scripts.flush(self.now_ms);
        self.scripts.continuity.grace_left = Duration::from_secs(1);
        for _ in 0..CLIENTS {
            let client = self.random.usize(..self.clients.len());
            self.renew(client, false, |renew| Call::Reclaim(renew));
        }
        self.scripts.continuity.grace_left = Duration::ZERO;
    }

    fn random_batch(&mut self, client: usize) -> Batch {
        let mut batch = Batch::default();
        for claim in std::mem::take(&mut self.clients[client].claims) {
            if self.random.bool() {
                let linger = self.pick_millis(&[0, 0, 0, 80, 2000]);
                let Claim { name, id, terms } = claim;
                batch.releases.push(Release { name, id, mode: terms.mode, linger });
            } else {
                self.clients[client].claims.push(claim);
            }
        }
        // The acquires of a batch share an id and terms, so that they can form a run.
        self.next_serial += 1;
        let id = ClaimId { client: self.clients[client].identity.client, serial: self.next_serial };
        let terms = Terms {
            mode: self.pick(self.modes),
            lease: self.pick_millis(&[100, 1000, 10_000, 10_000]),
            at_least: self.pick_millis(&[0, 0, 0, 1500]),
            label: self.pick(&[None, Some("a label".into())]),
        };
        for name in self.names.clone() {
            let claim = Claim { name: name.clone(), id, terms: terms.clone() };
            let mut acquire = Acquire {
                claim,
                tokens: 1,
                place: None,
                replaces: None,
                resumes: false,
                keeps_old: false,
            };
            let ticket = self.any_claim(&name);
            let Client { places, claims, .. } = &mut self.clients[client];
            let own = claims.iter().find(|claim| claim.name == name);
            match (self.random.u8(..12), own) {
                (0, _) => {
                    places.remove(&name);
                    batch.leaves.push(name);
                    continue;
                }
                (1..3, _) => continue,
                (3..6, Some(own)) if own.terms.mode == Mode::Exclusive => {
                    acquire.claim.terms.mode = Mode::Shared;
                    acquire.replaces = Some(own.id);
                }
                (3, Some(own)) if own.terms.mode == Mode::Shared => {
                    acquire.claim.terms.mode = Mode::Shared;
                    (acquire.replaces, acquire.keeps_old) = (Some(own.id), true);
                }
                // The same claim again, as Redlock sends it.
                (6, Some(own)) if self.ledgers.holds(&name, own.id) => acquire.claim = own.clone(),
                // An attempt that does not wait.
                (7, _) => {}
                (8, _) if ticket.is_some() => (acquire.replaces, acquire.resumes) = (ticket, true),
                _ => acquire.place = Some(places.get(&name).copied().unwrap_or_default()),
            }
            batch.acquires.push(acquire);
        }
        batch
    }

    fn apply(&mut self, client: usize) {
        let batch = self.random_batch(client);
        let outcomes = self.compare(client, &Call::of_batch(&batch));
        let outcomes = &outcomes[batch.releases.len() + batch.leaves.len()..];
        let Client { places, claims, .. } = &mut self.clients[client];
        for (Acquire { claim, place, .. }, outcome) in batch.acquires.iter().zip(outcomes) {
            match outcome {
                Outcome::Granted { .. } => {
                    claims.retain(|old| (&old.name, old.id) != (&claim.name, claim.id));
                    claims.push(claim.clone());
                    if place.is_some() {
                        places.remove(&claim.name);
                    }
                }
                Outcome::Busy { place: kept, .. } if place.is_some() => {
                    places.insert(claim.name.clone(), *kept);
                }
                _ => {}
            }
        }
    }

    /// Sends `calls` to both, and returns the outcomes on which they must agree.
    fn compare(&mut self, client: usize, calls: &[Call<'_>]) -> Vec<Outcome> {
        if calls.is_empty() {
            return Vec::new();
        }
        let who = &self.clients[client].identity;
        let outcomes = self.scripts.run(who, calls);
        for (call, from_lua) in calls.iter().zip(&outcomes) {
            let expected = self.ledgers.run(self.now_ms, who, *call, calls);
            let at = self.now_ms as i64 - START_MS as i64;
            self.log.push(format!("{at} ms, client {}: {call:?} -> {expected:?}", who.pid));
            assert_eq!(*from_lua, expected, "Lua and Ledger differ after\n{}", self.log.join("\n"));
        }
        outcomes
    }
}

#[test]
fn the_scripts_answer_as_the_ledger_does() {
    let seeds = std::env::var("FENCELOCK_DIFFERENTIAL_SEEDS").map_or(SEEDS, |n| n.parse().unwrap());
    let server = testbed::Redis::start();
    for seed in 0..seeds {
        let mut run = Run::new(seed, &server);
        (0..STEPS).for_each(|_| run.step());
    }
}
