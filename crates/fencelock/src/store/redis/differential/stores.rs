//! The two implementations of the rules, behind one interface and on a clock that the test sets.

use std::collections::BTreeMap;
use std::time::Duration;

use redis::{Arg, Commands};

use crate::address::Endpoint;
use crate::name::Name;
use crate::store::ledger::Ledger;
use crate::store::redis::call::{Call, Continuity, Encoder};
use crate::store::redis::config::{Redisson, TopologyKind};
use crate::store::redis::keys::Keys;
use crate::store::redis::reply::{self, Reply};
use crate::store::{Answer, Identity, Place, Renewal};
use crate::{ClaimId, ErrorKind, Holder, Mode, Result, Revoke, Token};

/// The time that queue.lua gives a head to take its turn.
const WINDOW: Duration = Duration::from_millis(50);

/// What the two must agree on. Tokens and retry hints may differ.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Left,
    Released {
        found: bool,
    },
    Granted {
        others_wait: bool,
    },
    /// `holder` is the process id of an exclusive holder.
    Busy {
        place: Place,
        holder: Option<u32>,
    },
    Refused(ErrorKind),
    Renewal(Renewal),
    Status {
        holders: Vec<Holder>,
        waiting: usize,
    },
}

impl Outcome {
    fn of_acquire(answer: Result<Answer>) -> Self {
        match answer {
            Ok(Answer::Granted { others_wait, .. }) => Self::Granted { others_wait },
            Ok(Answer::Busy { place, holder, .. }) => {
                let exclusive = holder.filter(|holder| holder.mode == Some(Mode::Exclusive));
                Self::Busy { place, holder: exclusive.and_then(|holder| holder.pid) }
            }
            Err(error) => Self::Refused(error.kind()),
        }
    }

    fn of_status(mut holders: Vec<Holder>, waiting: usize) -> Self {
        holders.iter_mut().for_each(|holder| holder.token = None);
        // A turn gives Redis one of the ledgers' tokens, which is out of order among its own.
        holders.sort_by_key(|holder| holder.claim);
        Self::Status { holders, waiting }
    }
}

#[derive(Default)]
pub struct Ledgers {
    by_name: BTreeMap<Name, Ledger>,
    /// The latest time, in milliseconds, at which a claim or a place lapsed.
    pub last_lapse: u64,
    /// The latest token of each claim that was ever granted. Only their order is as on Redis.
    pub tokens: BTreeMap<(Name, ClaimId), u64>,
}

impl Ledgers {
    pub fn set_time(&mut self, now_ms: u64) {
        for ledger in self.by_name.values_mut() {
            let claims = ledger.holders.iter().map(|holder| holder.until);
            let ends = claims.chain(ledger.queue.iter().map(|place| place.until));
            let lapsed = ends.map(|until| until / 1000).filter(|until| *until <= now_ms);
            self.last_lapse = lapsed.fold(self.last_lapse, u64::max);
            ledger.advance(now_ms * 1000);
        }
    }

    pub fn flush(&mut self) {
        self.by_name.clear();
    }

    pub fn holds(&self, name: &Name, id: ClaimId) -> bool {
        let mut holders = self.by_name.get(name).into_iter().flat_map(|ledger| &ledger.holders);
        holders.any(|holder| holder.id == id && !holder.revoked)
    }

    /// Applies `call`, which is one of `batch`.
    pub fn run(
        &mut self,
        now_ms: u64,
        who: &Identity,
        call: Call<'_>,
        batch: &[Call<'_>],
    ) -> Outcome {
        let (ledger, now) = (self.by_name.entry(call.name().clone()).or_default(), now_ms * 1000);
        let outcome = match call {
            Call::Leave(_) => {
                ledger.leave(who.client);
                Outcome::Left
            }
            Call::Release(release) => Outcome::Released { found: ledger.release(now, release) },
            Call::Acquire(acquire) => {
                let tokens = || {
                    let token = self.tokens.values().max().unwrap_or(&0) + 1;
                    self.tokens.insert((acquire.claim.name.clone(), acquire.claim.id), token);
                    Ok((Token(token), 1))
                };
                Outcome::of_acquire(ledger.acquire(now, who, acquire, WINDOW, tokens))
            }
            Call::Renew(renew) => Outcome::Renewal(ledger.renew(now, renew)),
            Call::Admin(name, how, only) => {
                let status = ledger.status(now, name);
                how.map(|how| ledger.revoke(now, how, only));
                Outcome::of_status(status.holders, status.waiting)
            }
            Call::Reclaim(renew) => Outcome::Renewal(ledger.reclaim(now, who, renew)),
            _ => unreachable!("a ledger has no such call"),
        };
        let asks_again =
            |other: &Call<'_>| matches!(other, Call::Acquire(_)) && other.name() == call.name();
        match call {
            // Redis does not touch the queue for a call that can make no room.
            Call::Renew(_)
            | Call::Reclaim(_)
            | Call::Admin(_, None | Some(Revoke::Gracefully), _) => {}
            // The acquire may take the room that the release has made.
            Call::Release(_) if batch.iter().any(asks_again) => {}
            _ => _ = ledger.call_head(now),
        }
        outcome
    }
}

pub struct Scripts {
    connection: redis::Connection,
    endpoint: Endpoint,
    keys: Keys,
    pub continuity: Continuity<'static>,
}

impl Scripts {
    /// Empties the server first.
    pub fn on(server: &testbed::Redis) -> Self {
        server.run(&["FLUSHALL"]);
        Self {
            connection: server.connection(),
            endpoint: Endpoint { host: server.addr().ip().to_string(), port: server.port() },
            continuity: Continuity::default(),
            keys: Keys::new("app:".into(), false).unwrap(),
        }
    }

    pub fn flush(&mut self, now_ms: u64) {
        redis::cmd("FLUSHALL").exec(&mut self.connection).unwrap();
        self.set_time(now_ms);
    }

    pub fn set_time(&mut self, now_ms: u64) {
        self.connection.set("test:now", now_ms).unwrap()
    }

    /// Sends `calls` in one invocation, exactly as the store would but for the clock.
    pub fn run(&mut self, identity: &Identity, calls: &[Call<'_>]) -> Vec<Outcome> {
        let (kind, redisson) = (TopologyKind::Plain, Redisson::WakeUps);
        let encoder =
            Encoder { keys: &self.keys, kind, redisson, identity, continuity: self.continuity };
        let real = encoder.encode(0, calls, true);
        let mut eval = redis::Cmd::new();
        for (position, arg) in real.args_iter().enumerate() {
            let Arg::Simple(arg) = arg else { unreachable!("EVAL has no cursor") };
            let is_source = position == 1;
            if is_source {
                eval.arg([include_bytes!("clock.lua"), arg].concat());
            } else {
                eval.arg(arg);
            }
        }
        let value = eval.query(&mut self.connection).unwrap();
        let replies = reply::decode(value, calls.iter().copied()).unwrap();
        calls.iter().zip(replies).map(|(call, reply)| self.outcome(*call, reply)).collect()
    }

    fn outcome(&self, call: Call<'_>, reply: Reply) -> Outcome {
        match (call, reply) {
            (Call::Acquire(acquire), reply) => {
                Outcome::of_acquire(reply.into_answer(acquire, &self.endpoint))
            }
            (Call::Leave(_), Reply::Done) => Outcome::Left,
            (Call::Release(_), Reply::Done) => Outcome::Released { found: true },
            (Call::Release(_), Reply::Absent) => Outcome::Released { found: false },
            (Call::Renew(_) | Call::Reclaim(_), Reply::Done) => Outcome::Renewal(Renewal::Renewed),
            (Call::Renew(_) | Call::Reclaim(_), Reply::Absent) => Outcome::Renewal(Renewal::Gone),
            (Call::Renew(_), Reply::Revoked) => Outcome::Renewal(Renewal::Revoked),
            (Call::Admin(..), Reply::Status { holders, waiting, .. }) => {
                Outcome::of_status(holders, waiting)
            }
            (call, reply) => panic!("{reply:?} does not answer {call:?}"),
        }
    }
}
