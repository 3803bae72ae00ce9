//! The fence for data that is kept in Redis, on the user's own connection.

use std::sync::LazyLock;

use redis::aio::ConnectionLike;
use redis::{Arg, Cmd, FromRedisValue, RedisError, Script, Value};

use super::rejected;
use crate::{Error, ErrorKind, Held, Result, slot};

static SCRIPT: LazyLock<Script> = LazyLock::new(|| Script::new(include_str!("fence.lua")));

/// Lua passes no more than about 8,000 values to a call.
const MAX_WORDS: usize = 7000;

/// A holder's way to write to the Redis keys that it has entered.
#[derive(Clone, Debug)]
pub struct RedisFence {
    held: Held,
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
        let keys: Vec<_> = keys.into_iter().map(|key| key.as_ref().to_vec()).collect();
        if keys.is_empty() {
            return Err(Error::invalid("a fence needs at least one key"));
        }
        let marks = keys.iter().map(|key| mark_of(key)).collect();
        let fence = RedisFence { held: self.clone(), keys, marks };
        fence.call(connection, "enter", &[]).await?;
        Ok(fence)
    }
}

impl RedisFence {
    /// Runs `commands` in one script, unless a newer holder has entered. `T` takes the list of
    /// their replies.
    ///
    /// Every key that they change must have been entered; each command's first is checked. As with
    /// `MULTI`, a command that fails does not undo those before it.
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
            commands.iter().map(|command| self.words(command)).collect::<Result<_>>()?;
        T::from_redis_value(self.call(connection, "write", &commands).await?).map_err(|error| {
            Error::invalid(format_args!("the commands ran, but their replies do not fit: {error}"))
        })
    }

    fn words<'a>(&self, command: &'a Cmd) -> Result<Vec<&'a [u8]>> {
        let word = |arg| if let Arg::Simple(word) = arg { word } else { &b"0"[..] };
        let words: Vec<_> = command.args_iter().map(word).collect();
        if words.len() > MAX_WORDS {
            return Err(Error::invalid(format_args!(
                "a fenced command has {} words, and the limit is {MAX_WORDS}",
                words.len()
            )));
        }
        let key = words.get(1).copied().unwrap_or_default();
        if words.len() < 2 || !self.keys.iter().any(|entered| entered == key) {
            let key = String::from_utf8_lossy(key);
            return Err(Error::invalid(format_args!("the key {key:?} was not entered")));
        }
        Ok(words)
    }

    async fn call(
        &self,
        connection: &mut impl ConnectionLike,
        action: &str,
        commands: &[Vec<&[u8]>],
    ) -> Result<Value> {
        self.held.may_enter()?;
        let mut call = SCRIPT.prepare_invoke();
        call.key(&self.marks).key(&self.keys).arg(action).arg(self.held.turns.len());
        for held in self.held.each() {
            call.arg(held.name()).arg(format!("{:020} {}", held.token().get(), held.claim()));
        }
        for words in commands {
            call.arg(words.len()).arg(words);
        }
        let (refused, mark, replies): (usize, String, Value) =
            call.invoke_async(connection).await.map_err(failed)?;
        match refused.checked_sub(1).and_then(|at| self.held.turns.get(at)) {
            Some(turn) => Err(rejected(turn, mark.parse().ok(), "delete fencelock:mark:*")),
            None => Ok(replies),
        }
    }
}

fn failed(error: RedisError) -> Error {
    let kind = match error.code() {
        Some("NOPERM" | "NOAUTH" | "WRONGPASS") => ErrorKind::Denied,
        Some("ERR" | "WRONGTYPE" | "CROSSSLOT") => ErrorKind::Invalid,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, format_args!("Redis failed: {error}"))
}

/// The key of a key's mark, which Cluster puts in the same slot. It must never change: holders that
/// disagreed on it would not fence each other.
fn mark_of(key: &[u8]) -> Vec<u8> {
    let tag = match slot::tag_of(key) {
        Some(tag) => tag.to_vec(),
        None if !key.is_empty() && !key.contains(&b'}') => key.to_vec(),
        // It is hashed whole, but cannot stand between braces.
        None => slot::tag_for(slot::slot_of(key)).to_string().into_bytes(),
    };
    [b"fencelock:mark:{", &tag[..], b"}:", key].concat()
}
