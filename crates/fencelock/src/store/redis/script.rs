//! Calls on names, written as script invocations and read back from their replies.
//!
//! Every script takes runs of like calls, and answers with two numbers and then details for only
//! those calls that have any. So an uncontended call costs Redis little more than its keys.

use std::sync::LazyLock;
use std::time::Duration;

use redis::{Cmd, RedisWrite, Value};

use super::config::{Config, Redisson, Shape};

use crate::name::Name;
use crate::store::{Acquire, Release, Renew};
use crate::{ClaimId, Error, Mode, Result, Revoke};

pub(super) struct Script {
    pub source: String,
    hash: String,
}

impl Script {
    /// Lua has no imports here, so the files that scripts share are pasted in where they are named.
    fn new(source: &str) -> Self {
        let source = source
            .replace("--[[ announce.lua ]]", include_str!("scripts/announce.lua"))
            .replace("--[[ lock.lua ]]", include_str!("scripts/lock.lua"))
            .replace("--[[ queue.lua ]]", include_str!("scripts/queue.lua"));
        Self { hash: redis::Script::new(&source).get_hash().to_owned(), source }
    }
}

static EXCHANGE: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("scripts/exchange.lua")));
static RENEW: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("scripts/renew.lua")));
static SEAL: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("scripts/seal.lua")));
static OPERATE: LazyLock<Script> =
    LazyLock::new(|| Script::new(include_str!("scripts/operate.lua")));

/// Calls that travel together all belong to one script.
#[derive(Clone, Copy)]
pub(super) enum Call<'a> {
    Leave(&'a Name),
    Release(&'a Release),
    /// A release of a partial win, which frees nothing and so wakes nobody.
    Withdraw(&'a Release),
    Acquire(&'a Acquire),
    Renew(&'a Renew),
    /// With the first and the last token.
    Seal(&'a Acquire, u64, u64),
    Operate(&'a Name, Option<Revoke>),
}

/// Rounded up, so that the store never ends a lease early.
fn millis(duration: Duration) -> u64 {
    duration.as_nanos().div_ceil(1_000_000) as u64
}

pub(super) fn mode_code(mode: Mode) -> String {
    match mode {
        Mode::Exclusive => "x".to_owned(),
        Mode::Shared => "s".to_owned(),
        Mode::Permits(n) => format!("p{n}"),
    }
}

pub(super) fn parse_mode(code: &str) -> Option<Mode> {
    match code {
        "x" => Some(Mode::Exclusive),
        "s" => Some(Mode::Shared),
        _ => code.strip_prefix('p')?.parse().ok().map(Mode::Permits),
    }
}

impl<'a> Call<'a> {
    pub fn name(self) -> &'a Name {
        match self {
            Self::Leave(name) | Self::Operate(name, _) => name,
            Self::Release(release) | Self::Withdraw(release) => &release.name,
            Self::Acquire(acquire) | Self::Seal(acquire, ..) => &acquire.claim.name,
            Self::Renew(renew) => &renew.claim.name,
        }
    }

    pub fn script(self) -> &'static Script {
        match self {
            Self::Renew(_) => &RENEW,
            Self::Seal(..) => &SEAL,
            Self::Operate(..) => &OPERATE,
            _ => &EXCHANGE,
        }
    }

    /// Whether its success counts only once the replicas have it.
    pub fn promises(self) -> bool {
        matches!(self, Self::Acquire(_) | Self::Renew(_) | Self::Seal(..))
    }

    fn id(self) -> Option<ClaimId> {
        match self {
            Self::Leave(_) | Self::Operate(..) => None,
            Self::Release(release) | Self::Withdraw(release) => Some(release.id),
            Self::Acquire(acquire) | Self::Seal(acquire, ..) => Some(acquire.claim.id),
            Self::Renew(renew) => Some(renew.claim.id),
        }
    }

    /// Whether the two have the same claim id and settings.
    fn is_like(&self, other: &Self) -> bool {
        self.id() == other.id()
            && match (self, other) {
                (Self::Release(a), Self::Release(b)) => (a.mode, a.linger) == (b.mode, b.linger),
                (Self::Acquire(a), Self::Acquire(b)) => {
                    (&a.claim.terms, a.place, a.replaces) == (&b.claim.terms, b.place, b.replaces)
                }
                (Self::Renew(a), Self::Renew(b)) => {
                    (a.claim.terms.mode, a.ttl) == (b.claim.terms.mode, b.ttl)
                }
                _ => std::mem::discriminant(self) == std::mem::discriminant(other),
            }
    }

    /// A run is its kind, its length, its claim id, and its settings.
    fn write_run(self, length: usize, config: &Config, cmd: &mut Cmd) {
        let mut start = |kind: &str| {
            cmd.arg(kind).arg(length);
            match self.id() {
                Some(id) => cmd.write_arg_fmt(id),
                None => cmd.write_arg(b""),
            }
        };
        match self {
            Self::Leave(_) => start("leave"),
            Self::Release(release)
                if release.mode == Mode::Exclusive && release.linger.is_zero() =>
            {
                start("free")
            }
            Self::Release(release) | Self::Withdraw(release) => {
                start("release");
                cmd.arg(millis(release.linger)).arg(matches!(self, Self::Release(_)));
            }
            Self::Acquire(acquire) => {
                start("acquire");
                write_terms(acquire, config, cmd);
            }
            Self::Renew(renew) => {
                start("renew");
                cmd.arg(mode_code(renew.claim.terms.mode)).arg(millis(renew.ttl));
            }
            Self::Seal(_, first, last) => {
                start("seal");
                cmd.arg(first).arg(last);
            }
            Self::Operate(_, None) => start("inspect"),
            Self::Operate(_, Some(Revoke::Gracefully)) => start("revoke"),
            Self::Operate(_, Some(Revoke::Now)) => start("delete"),
        }
    }
}

/// Mode, ttl, mark, place, and the claim that it replaces.
fn write_terms(acquire: &Acquire, config: &Config, cmd: &mut Cmd) {
    let (terms, who) = (&acquire.claim.terms, &config.context.identity);
    let (mode, lease) = (mode_code(terms.mode), millis(terms.lease));
    cmd.arg(&mode).arg(millis(terms.ttl()));
    let label = terms.label.as_deref().unwrap_or_default();
    cmd.write_arg_fmt(format_args!("1 {mode} {lease} {} {}\t{label}", who.pid, who.host));
    match acquire.place {
        Some(_) if config.shape == Shape::Redlock => cmd.write_arg(b"waits"),
        Some(place) => {
            // Waiters look every second, so three cover a place unless its client is slow.
            let window = place.misses.min(14);
            let life = lease.min(3000.max(100 << window));
            cmd.write_arg_fmt(format_args!("{} {window} {life}", place.rank.unwrap_or(0)));
        }
        None => cmd.write_arg(b""),
    }
    cmd.arg(acquire.replaces.map(|id| id.to_string()).unwrap_or_default());
}

/// One script invocation for `calls`, all in `slot`. With `whole` it carries the script's source.
pub(super) fn encode(config: &Config, slot: u16, calls: &[Call<'_>], whole: bool) -> Cmd {
    let (keys, script) = (&config.keys, calls[0].script());
    let exchange = std::ptr::eq(script, &*EXCHANGE);
    let counter = exchange || matches!(calls[0], Call::Seal(..));
    let queues = exchange || matches!(calls[0], Call::Operate(..));
    let fenced = exchange && config.redisson == Redisson::WakeUpsAndTokens;

    let mut cmd = Cmd::with_capacity(24 + 2 * calls.len(), 384 + 96 * calls.len());
    match whole {
        true => cmd.arg("EVAL").arg(&script.source),
        false => cmd.arg("EVALSHA").arg(&script.hash),
    };
    cmd.arg(usize::from(counter) + calls.len() * (1 + usize::from(queues) + usize::from(fenced)));
    if counter {
        cmd.arg(keys.counter(slot));
    }
    let mut text = String::with_capacity(128);
    let mut write_keys = |prefix: &str| {
        for call in calls {
            text.clear();
            text.extend([prefix, call.name()]);
            cmd.write_arg(text.as_bytes());
        }
    };
    write_keys(&keys.prefix);
    if queues {
        write_keys(&keys.queue_prefix(slot));
    }
    for call in calls.iter().filter(|_| fenced) {
        cmd.arg(keys.redisson_counter(call.name()).unwrap_or_else(|| keys.counter(slot)));
    }
    if queues {
        cmd.arg(match (config.redisson, config.shape) {
            (Redisson::Nothing, _) => "none",
            (_, Shape::Cluster) => "both",
            _ => "plain",
        });
    }
    if exchange {
        let wanted =
            |call: &Call| if let Call::Acquire(acquire) = call { acquire.tokens } else { 1 };
        cmd.write_arg_fmt(config.context.identity.client);
        cmd.arg(&keys.wake_prefix)
            .arg(keys.prefix.len())
            .arg(calls.len())
            .arg(calls.iter().map(wanted).max());
    }
    for run in calls.chunk_by(Call::is_like) {
        run[0].write_run(run.len(), config, &mut cmd);
    }
    cmd
}

/// A script's answer to one call.
#[derive(Clone, Debug, Default)]
pub(super) struct Reply {
    /// The two numbers that all calls of the invocation share.
    pub shared: (u64, u64),
    /// What kind of detail there is; empty if the call simply succeeded.
    pub kind: String,
    pub numbers: Vec<u64>,
    pub text: String,
}

impl Reply {
    pub fn number(&self, at: usize) -> u64 {
        self.numbers.get(at).copied().unwrap_or_default()
    }

    /// Whether it grants or renews something.
    pub fn is_success(&self) -> bool {
        matches!(self.kind.as_str(), "" | "token")
    }
}

/// One reply for each of `calls` calls.
pub(super) fn decode(value: Value, calls: usize) -> Result<Vec<Reply>> {
    let garbled = || Error::unavailable("a script's reply from Redis makes no sense");
    let Value::Array(values) = value else { return Err(garbled()) };
    let mut values = values.into_iter();
    let (Some(Value::Int(first)), Some(Value::Int(second))) = (values.next(), values.next()) else {
        return Err(garbled());
    };
    let mut replies =
        vec![Reply { shared: (first as u64, second as u64), ..Reply::default() }; calls];
    while let Some(index) = values.next() {
        let (Value::Int(index @ 1..), Some(Value::Array(detail))) = (index, values.next()) else {
            return Err(garbled());
        };
        let reply = replies.get_mut(index as usize - 1).ok_or_else(garbled)?;
        for part in detail {
            match part {
                Value::Int(number) => reply.numbers.push(number.max(0) as u64),
                Value::BulkString(bytes) => {
                    let target =
                        if reply.kind.is_empty() { &mut reply.kind } else { &mut reply.text };
                    *target = String::from_utf8_lossy(&bytes).into_owned();
                }
                _ => return Err(garbled()),
            }
        }
    }
    Ok(replies)
}
