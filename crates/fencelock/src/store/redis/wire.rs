//! One socket to one server, never reconnected and never resent on, and the slot that replaces it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::aio::MultiplexedConnection;
use redis::{
    AsyncConnectionConfig, Cmd, FromRedisValue, Pipeline, ProtocolVersion, PushInfo, RedisError,
    Value,
};
use tokio::sync::mpsc::UnboundedSender;

use super::config::Dialer;
use crate::address::Endpoint;
use crate::{Error, Result};

/// Turns what Redis or the socket said into what the caller can do about it.
pub(super) fn classify(endpoint: &Endpoint, error: &RedisError) -> Error {
    let text = error
        .detail()
        .filter(|_| error.code().is_some())
        .map_or_else(|| error.to_string(), Into::into);
    let about = format!("Redis at {endpoint}: {text}");
    match error.code() {
        _ if error.kind() == redis::ErrorKind::AuthenticationFailed => {
            // The server's own words are left out: one without AUTH echoes the arguments.
            Error::denied(format_args!("Redis at {endpoint} refused the user or password"))
        }
        Some("NOAUTH") => Error::denied(format_args!("Redis at {endpoint} needs a password")),
        Some("WRONGPASS" | "NOPERM" | "DENIED") => Error::denied(about),
        _ if text.contains("The user executing the script") || text.contains("ACL failure") => {
            Error::denied(about)
        }
        _ if text.contains("unknown command") => Error::denied(about),
        _ if text.contains("DB index is out of range") => Error::invalid(about),
        _ if text.contains("BADCOUNTER") => {
            let key = text.split('"').nth(1).unwrap_or_default();
            Error::unsafe_store(format_args!(
                "the token counter {key:?} on {endpoint} is not a number below 2^53"
            ))
        }
        _ if error.kind() == redis::ErrorKind::InvalidClientConfig => Error::invalid(about),
        // A full server refuses a script at its first write, or not at all.
        _ if text.contains("command not allowed when used memory") => {
            Error::unavailable(about).changed_nothing()
        }
        Some(code) if code != "ERR" => {
            Error::unavailable(format_args!("Redis at {endpoint}: {code} {text}"))
        }
        _ => Error::unavailable(about),
    }
}

pub(super) struct Wire {
    pub endpoint: Endpoint,
    connection: MultiplexedConnection,
    timeout: Duration,
    broken: AtomicBool,
}

impl Wire {
    /// With `pushes` it speaks RESP3, and sends messages there.
    pub async fn open(
        dialer: &Dialer,
        endpoint: &Endpoint,
        timeout: Duration,
        pushes: Option<UnboundedSender<PushInfo>>,
    ) -> Result<Self> {
        let mut settings = AsyncConnectionConfig::new()
            .set_connection_timeout(Some(timeout))
            .set_response_timeout(None);
        let protocol =
            if pushes.is_some() { ProtocolVersion::RESP3 } else { ProtocolVersion::RESP2 };
        if let Some(pushes) = pushes {
            settings = settings.set_push_sender(pushes);
        }
        let client = dialer.client(endpoint, protocol).map_err(|error| {
            crate::address::invalid(format_args!("its TLS files cannot be used: {error}"))
        })?;
        let connection = client.get_multiplexed_async_connection_with_config(&settings).await;
        let connection = connection.map_err(|error| classify(endpoint, &error))?;
        Ok(Self { endpoint: endpoint.clone(), connection, timeout, broken: AtomicBool::new(false) })
    }

    /// Has the next call use a new connection, and so check the server afresh.
    pub fn retire(&self) {
        self.broken.store(true, Relaxed);
    }

    /// One value for each command, a refusal included. An error means that the outcome is unknown.
    pub async fn send(&self, commands: &Pipeline) -> Result<Vec<Value>> {
        let mut connection = self.connection.clone();
        let sent = connection.send_packed_commands(commands, 0, commands.len());
        let error = match tokio::time::timeout(self.timeout, sent).await {
            Ok(Ok(values)) => return Ok(values),
            Ok(Err(error)) => classify(&self.endpoint, &error),
            Err(_) => Error::unavailable(format_args!(
                "Redis at {} did not answer within {:?}",
                self.endpoint, self.timeout
            )),
        };
        self.retire();
        Err(error)
    }

    pub async fn query<T: FromRedisValue>(&self, command: &mut Cmd) -> Result<T> {
        let values = self.send(redis::pipe().add_command(command.take())).await?;
        self.parse(values.into_iter().next())
    }

    pub fn parse<T: FromRedisValue>(&self, value: Option<Value>) -> Result<T> {
        let parsed = value
            .unwrap_or_default()
            .extract_error()
            .and_then(|value| Ok(T::from_redis_value(value)?));
        parsed.map_err(|error| classify(&self.endpoint, &error))
    }
}

impl AsRef<Self> for Wire {
    fn as_ref(&self) -> &Self {
        self
    }
}

/// The current connection to a server, opened again after it breaks.
pub(super) struct Redial<T> {
    current: Mutex<Option<Arc<T>>>,
    /// Held while dialling. It keeps when and why the last attempt failed.
    dialling: tokio::sync::Mutex<Option<(Instant, Error)>>,
}

impl<T> Default for Redial<T> {
    fn default() -> Self {
        Self { current: Mutex::default(), dialling: tokio::sync::Mutex::default() }
    }
}

impl<T: AsRef<Wire>> Redial<T> {
    pub fn live(&self) -> Option<Arc<T>> {
        self.current.lock().clone().filter(|current| !(**current).as_ref().broken.load(Relaxed))
    }

    pub async fn get<Fut: Future<Output = Result<T>>>(
        &self,
        dial: impl FnOnce() -> Fut,
    ) -> Result<Arc<T>> {
        if let Some(live) = self.live() {
            return Ok(live);
        }
        let asked = Instant::now();
        let mut failure = self.dialling.lock().await;
        if let Some(live) = self.live() {
            return Ok(live);
        }
        // Those who queued behind a failed attempt share its outcome, rather than each timing out in turn.
        if let Some((_, error)) = failure.as_ref().filter(|(when, _)| *when > asked) {
            return Err(error.clone());
        }
        *self.current.lock() = None;
        match Box::pin(dial()).await {
            Ok(fresh) => Ok(self.current.lock().insert(Arc::new(fresh)).clone()),
            Err(error) => Err(failure.insert((Instant::now(), error.changed_nothing())).1.clone()),
        }
    }
}
