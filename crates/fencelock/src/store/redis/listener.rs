//! Wake-ups from one server, on a connection of their own that exists only while somebody waits.
//!
//! A client has one channel, on which our scripts call it. A holder that does not run our scripts
//! is heard on Redisson's channels for the name instead.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::{PushInfo, PushKind, Value};
use tokio::sync::{Notify, mpsc};
use tokio::task::AbortHandle;

use super::config::{Config, Redisson, Shape};
use super::wire::Wire;
use crate::address::Endpoint;
use crate::name::Name;
use crate::{ErrorKind, Result};

/// Waiters look at least once a second, so a name that has not been busy for this long has none.
const INTEREST: Duration = Duration::from_secs(3);
/// How long the connection is kept after the last wait.
const LINGER: Duration = Duration::from_secs(30);
const TICK: Duration = Duration::from_secs(1);

pub(super) struct Listener(Arc<Shared>);

struct Shared {
    config: Arc<Config>,
    endpoint: Endpoint,
    state: Mutex<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    task: Option<AbortHandle>,
    last_wait: Option<Instant>,
    /// The names to hear on Redisson's channels, and when each was last busy.
    foreign: HashMap<Name, Instant>,
    deaf: bool,
}

impl Listener {
    pub fn new(config: Arc<Config>, endpoint: Endpoint) -> Self {
        Self(Arc::new(Shared { config, endpoint, state: Mutex::default(), changed: Notify::new() }))
    }

    /// Notes that `name` is waited for. Returns whether wake-ups can be expected.
    pub fn attend(&self, name: &Name, foreign: bool) -> bool {
        let (mut state, now) = (self.0.state.lock(), Instant::now());
        state.last_wait = Some(now);
        if foreign
            && self.0.config.redisson != Redisson::Nothing
            && state.foreign.insert(name.clone(), now).is_none()
        {
            self.0.changed.notify_one();
        }
        if state.task.as_ref().is_none_or(AbortHandle::is_finished) {
            state.task = Some(tokio::spawn(self.0.clone().run()).abort_handle());
        }
        !state.deaf
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.0.state.lock().task.take().inspect(|task| task.abort());
    }
}

impl Shared {
    async fn run(self: Arc<Self>) {
        while self.is_wanted() {
            let Err(error) = self.listen().await else { continue };
            let denied = error.kind() == ErrorKind::Denied;
            if !std::mem::replace(&mut self.state.lock().deaf, true) {
                (self.config.context.wake)(None);
                if denied {
                    tracing::warn!("waiters have to poll, as SUBSCRIBE failed: {error}");
                }
            }
            tokio::time::sleep(if denied { LINGER } else { TICK / 4 }).await;
        }
    }

    fn is_wanted(&self) -> bool {
        let mut state = self.state.lock();
        state.foreign.retain(|_, busy| busy.elapsed() < INTEREST);
        state.foreign.shrink_to(64);
        let wanted = state.last_wait.is_some_and(|last| last.elapsed() < LINGER);
        state.task.take_if(|_| !wanted);
        wanted
    }

    /// Returns without an error to ask for a new connection.
    async fn listen(&self) -> Result<()> {
        let (Config { context, keys, dialer, .. }, (sender, mut pushes)) =
            (&*self.config, mpsc::unbounded_channel());
        let wire = Wire::open(dialer, &self.endpoint, context.timeout, Some(sender)).await?;
        let own = format!("{}{}", keys.wake_prefix, context.identity.client);
        wire.query::<Value>(redis::cmd("SUBSCRIBE").arg(&own)).await?;
        self.state.lock().deaf = false;
        // A release may have come between a look and this subscription.
        (context.wake)(None);

        let mut channels = HashMap::new();
        let mut tick = tokio::time::interval(TICK);
        tick.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        loop {
            tokio::select! {
                push = pushes.recv() => match push {
                    Some(PushInfo { kind: PushKind::Message | PushKind::SMessage, data }) => {
                        let [Value::BulkString(channel), Value::BulkString(payload)] = &data[..] else { continue };
                        let name = match channel == own.as_bytes() {
                            true => str::from_utf8(payload).ok(),
                            false => channels.get(channel).map(|name: &Name| &**name),
                        };
                        name.inspect(|name| (context.wake)(Some(name)));
                    }
                    // The second means that a slot has moved away.
                    None | Some(PushInfo { kind: PushKind::Disconnection | PushKind::SUnsubscribe, .. }) => {
                        tokio::time::sleep(TICK / 20).await;
                        return Ok(());
                    }
                    Some(_) => {}
                },
                () = self.changed.notified() => self.subscribe(&wire, &mut channels).await?,
                _ = tick.tick() => {
                    if !self.is_wanted() || !self.unsubscribe(&wire, &mut channels).await? {
                        return Ok(());
                    }
                    self.subscribe(&wire, &mut channels).await?;
                }
            }
        }
    }

    async fn subscribe(&self, wire: &Wire, channels: &mut HashMap<Vec<u8>, Name>) -> Result<()> {
        let keys = &self.config.keys;
        let mut names: Vec<Name> = self.state.lock().foreign.keys().cloned().collect();
        names.retain(|name| !channels.contains_key(keys.redisson_channel(name).as_bytes()));
        let mut commands = redis::pipe();
        for name in &names {
            for channel in [keys.redisson_channel(name), keys.redisson_rw_channel(name)] {
                commands.cmd("SUBSCRIBE").arg(&channel);
                if self.config.shape == Shape::Cluster && keys.is_beside(&channel, name) {
                    commands.cmd("SSUBSCRIBE").arg(&channel);
                }
                channels.insert(channel.into_bytes(), name.clone());
            }
        }
        if !names.is_empty() {
            // A refusal, by an ACL or by Redis 6.2, leaves those waiters to their timers.
            wire.send(&commands).await?;
            names.iter().for_each(|name| (self.config.context.wake)(Some(name)));
        }
        Ok(())
    }

    /// Drops the channels that are no longer needed, and shows that the connection is alive.
    /// Returns false if that takes a new connection: the redis crate cannot send SUNSUBSCRIBE.
    async fn unsubscribe(
        &self,
        wire: &Wire,
        channels: &mut HashMap<Vec<u8>, Name>,
    ) -> Result<bool> {
        let mut commands = redis::pipe();
        {
            let state = self.state.lock();
            for (channel, _) in channels.extract_if(|_, name| !state.foreign.contains_key(name)) {
                commands.cmd("UNSUBSCRIBE").arg(channel);
            }
        }
        if self.config.shape == Shape::Cluster && !commands.is_empty() {
            return Ok(false);
        }
        wire.send(commands.cmd("PING")).await.map(|_| true)
    }
}
