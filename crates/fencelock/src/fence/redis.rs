//! The fence for data that is kept in Redis, on the user's own connection.

use std::sync::LazyLock;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use redis::aio::ConnectionLike;
use redis::{Arg, Cmd, FromRedisValue, RedisError, RedisResult, Script, Value};

use super::{Fence, MARKS_KEPT};
use crate::rejection::{HIGHEST_MARK, Mark, Rejection, confirm_under_floor, reject};
use crate::{Error, ErrorKind, Held, Result, Token, slot};

/// The script behind every entry and write.
pub const SOURCE: &str = include_str!("fence.lua");
static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(SOURCE));

/// Lua cannot pass more than about 8,000 arguments to a call.
const MAX_ARGS: usize = 7000;

/// As [`MARKS_KEPT`], for each of a Cluster's 16,384 slots.
const MARKS_KEPT_IN_SLOT: usize = 16;

/// Whether the last call went to a Cluster. It only decides which scope is tried first.
static EXPECTS_CLUSTER: AtomicBool = AtomicBool::new(false);

/// The marks that share a floor. A floor for each slot would take megabytes of a plain server, but a
/// script on a Cluster can reach only one slot.
#[derive(Clone, Copy, PartialEq)]
enum Scope {
    Server,
    Slot,
    /// The slot, if it has a floor's record, which shows that this is a Cluster.
    SlotIfUsed,
}

/// The script's reply: see `fence.lua`.
struct Reply {
    outcome: String,
    details: Value,
}

/// Writes to the Redis keys that a holder has entered with [`Held::enter_redis`].
#[derive(Clone, Debug)]
pub struct RedisFence {
    held: Held,
    settings: Fence,
    keys: Vec<Vec<u8>>,
    marks: Vec<Vec<u8>>,
}

impl Held {
    /// Raises the marks of `keys`, so that no older holder can write to them any more. Read them
    /// after this, as usual, and write them through the [`RedisFence`].
    ///
    /// On Cluster the keys must share a slot.
    ///
    /// ```no_run
    /// # use fencelock::redis::{self, AsyncCommands, Cmd};
    /// # async fn sell(locks: fencelock::Client, mut redis: redis::aio::MultiplexedConnection)
    /// # -> Result<(), Box<dyn std::error::Error>> {
    /// let guard = locks.lock("lock:stock:42").await?;
    /// let fence = guard.enter_redis(&mut redis, ["stock:42"]).await?;
    /// let units: u32 = redis.get("stock:42").await?;
    /// if units > 0 {
    ///     fence.write::<()>(&mut redis, &[Cmd::set("stock:42", units - 1)]).await?;
    /// }
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// `Fenced` if a newer holder has been here, which also loses the lock. `Lost` if it was lost
    /// already. `Invalid` unless the lock is exclusive. Otherwise as Redis answers.
    ///
    /// # Cancel safety
    ///
    /// The marks may have been raised, which does no harm.
    pub async fn enter_redis(
        &self,
        connection: &mut impl ConnectionLike,
        keys: impl IntoIterator<Item: AsRef<[u8]>>,
    ) -> Result<RedisFence> {
        Fence::new().enter_redis(self, connection, keys).await
    }
}

impl Fence {
    /// As [`Held::enter_redis`], with this [retention](Self::retention).
    ///
    /// ```no_run
    /// # use fencelock::{fence::Fence, redis::aio::MultiplexedConnection};
    /// # async fn example(guard: fencelock::Guard, mut redis: MultiplexedConnection)
    /// # -> fencelock::Result<()> {
    /// let brief = Fence::new().retention(std::time::Duration::from_secs(60));
    /// let fence = brief.enter_redis(&guard, &mut redis, ["stock:42"]).await?;
    /// # Ok(())
    /// # }
    /// ```
    pub async fn enter_redis(
        &self,
        held: &Held,
        connection: &mut impl ConnectionLike,
        keys: impl IntoIterator<Item: AsRef<[u8]>>,
    ) -> Result<RedisFence> {
        let keys: Vec<_> = keys.into_iter().map(|key| key.as_ref().to_vec()).collect();
        if keys.is_empty() {
            return Err(Error::invalid("a fence needs at least one key"));
        }
        let marks = keys.iter().map(|key| mark_of(key)).collect();
        let fence = RedisFence { held: held.clone(), settings: self.clone(), keys, marks };
        fence.call(connection, "enter", &[]).await?;
        Ok(fence)
    }
}

impl RedisFence {
    /// Runs `commands` in one script, unless a newer holder has entered. `T` takes the list of
    /// their replies.
    ///
    /// Every key that they change must have been entered, though only each command's first key is
    /// checked. As with `MULTI`, a command that fails does not undo those before it.
    ///
    /// # Errors
    ///
    /// After `Fenced` or `Lost`, nothing was written. `Invalid` for a key that was not entered, or
    /// a command that Redis refuses. After `Unavailable` the outcome is unknown.
    ///
    /// # Cancel safety
    ///
    /// If the future is dropped, the commands may or may not have run.
    pub async fn write<T: FromRedisValue>(
        &self,
        connection: &mut impl ConnectionLike,
        commands: &[Cmd],
    ) -> Result<T> {
        let commands: Vec<_> =
            commands.iter().map(|command| self.args(command)).collect::<Result<_>>()?;
        T::from_redis_value(self.call(connection, "write", &commands).await?).map_err(|error| {
            Error::invalid(format_args!("the commands ran, but their replies do not fit: {error}"))
                .with_source(error)
        })
    }

    /// The command's name and arguments, after checking that it may run inside the fence.
    fn args<'a>(&self, command: &'a Cmd) -> Result<Vec<&'a [u8]>> {
        let arg_bytes = |arg| if let Arg::Simple(bytes) = arg { bytes } else { &b"0"[..] };
        let args: Vec<_> = command.args_iter().map(arg_bytes).collect();
        if args.len() > MAX_ARGS {
            return Err(Error::invalid(format_args!(
                "a fenced command has {} words, and the limit is {MAX_ARGS}",
                args.len()
            )));
        }
        let key = args.get(1).copied().unwrap_or_default();
        if args.len() < 2 || !self.keys.iter().any(|entered| entered == key) {
            let key = String::from_utf8_lossy(key);
            return Err(Error::invalid(format_args!("the key {key:?} was not entered")));
        }
        Ok(args)
    }

    async fn call(
        &self,
        connection: &mut impl ConnectionLike,
        action: &str,
        commands: &[Vec<&[u8]>],
    ) -> Result<Value> {
        let mut passable = Token(0);
        loop {
            self.held.may_enter()?;
            let call = Call { fence: self, action, commands, passable };
            let Reply { outcome, details } = call.send(connection).await.map_err(failed)?;
            match outcome.as_str() {
                "done" => return Ok(details),
                "under floor" => {
                    // The floor rises all the time, so the store is asked to pass the highest token.
                    let (floor, highest): (u64, u64) = parse(details)?;
                    passable = Token(floor.max(highest));
                    for turn in self.held.turns.iter().filter(|turn| turn.token <= passable) {
                        confirm_under_floor(turn, Token(floor), passable).await?;
                    }
                }
                _ => {
                    let rejection = |(position, token): (usize, Vec<u8>)| Rejection {
                        turn: &self.held.turns[position - 1],
                        mark: parse_mark(&token),
                    };
                    let refused: Vec<_> = parse(details)?;
                    return Err(reject(refused.into_iter().map(rejection).collect()).await);
                }
            }
        }
    }
}

/// One run of the script.
struct Call<'a> {
    fence: &'a RedisFence,
    action: &'a str,
    commands: &'a [Vec<&'a [u8]>],
    /// The highest floor under which the store has confirmed the holder.
    passable: Token,
}

impl Call<'_> {
    /// Runs the script in the scope that suits the server.
    async fn send(&self, connection: &mut impl ConnectionLike) -> RedisResult<Reply> {
        if EXPECTS_CLUSTER.load(Relaxed) {
            let reply = self.send_in(Scope::SlotIfUsed, connection).await?;
            if reply.outcome != "unused slot" {
                return Ok(reply);
            }
        }
        let reply = self.send_in(Scope::Server, connection).await;
        let is_cluster = reply.as_ref().is_err_and(|error| {
            error.code() == Some("CROSSSLOT") || error.to_string().contains("CROSSSLOT")
        });
        EXPECTS_CLUSTER.store(is_cluster, Relaxed);
        if is_cluster { self.send_in(Scope::Slot, connection).await } else { reply }
    }

    async fn send_in(
        &self,
        scope: Scope,
        connection: &mut impl ConnectionLike,
    ) -> RedisResult<Reply> {
        let RedisFence { held, settings, keys, marks } = self.fence;
        // The server's tag is also that of a slot, so the two scopes agree on the keys of that slot.
        let (tag, kept) = match scope {
            Scope::Server => (1, MARKS_KEPT),
            _ => (slot::tag_for(slot::slot_of(&marks[0])), MARKS_KEPT_IN_SLOT),
        };
        let retention = if settings.prunes() { settings.retention.as_secs() } else { 0 };
        let mut call = SCRIPT.prepare_invoke();
        call.key(marks).key(keys);
        call.key(&["floor", "expiries"].map(|part| format!("fencelock:mark:{{{tag}}}{part}")));
        call.arg(self.action).arg(scope == Scope::SlotIfUsed).arg(retention).arg(kept);
        call.arg(digits(HIGHEST_MARK)).arg(digits(self.passable)).arg(held.turns.len());
        for held in held.each() {
            call.arg(held.name()).arg(format!("{} {}", digits(held.token()), held.claim()));
        }
        for args in self.commands {
            call.arg(args.len()).arg(args);
        }
        let (outcome, details) = call.invoke_async(connection).await?;
        Ok(Reply { outcome, details })
    }
}

fn digits(token: Token) -> String {
    format!("{:020}", token.get())
}

fn parse<T: FromRedisValue>(details: Value) -> Result<T> {
    T::from_redis_value(details).map_err(|error| failed(error.into()))
}

fn parse_mark(token: &[u8]) -> Mark {
    match String::from_utf8_lossy(token).parse() {
        Ok(token) => Mark::Token(token),
        Err(_) if token.is_empty() => Mark::Missing,
        Err(_) => Mark::Unreadable,
    }
}

fn failed(error: RedisError) -> Error {
    let kind = match error.code() {
        Some("READONLY") => {
            let cause = "the fence must write, but Redis is a read-only replica";
            return Error::denied(cause).and("connect to the primary").with_source(error);
        }
        Some("NOPERM" | "NOAUTH" | "WRONGPASS") => ErrorKind::Denied,
        Some("ERR" | "WRONGTYPE" | "CROSSSLOT") => ErrorKind::Invalid,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, format_args!("Redis failed: {error}")).with_source(error)
}

/// The key that holds the mark of `key`, chosen so that Cluster puts both in the same slot. This
/// mapping must never change, because holders that disagreed on it would not fence each other.
fn mark_of(key: &[u8]) -> Vec<u8> {
    let tag = match slot::tag_of(key) {
        Some(tag) => tag.to_vec(),
        None if !key.is_empty() && !key.contains(&b'}') => key.to_vec(),
        // Cluster hashes this key whole, but it cannot be used as a hash tag. So use another tag
        // that has the same slot.
        None => slot::tag_for(slot::slot_of(key)).to_string().into_bytes(),
    };
    [b"fencelock:mark:{", &tag[..], b"}:", key].concat()
}
