//! Wake-ups on PostgreSQL, over a channel for each client. Until they work, waiters poll.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::time::Duration;

use sqlx::postgres::{PgConnectOptions, PgListener, PgPoolOptions};
use sqlx::{AssertSqlSafe, ConnectOptions, Connection, Executor, PgConnection, Row};
use tokio::time::{sleep, timeout};

use super::row::name_of;
use crate::store::Context;

/// How often a quiet connection is tested, and a broken one opened again.
const HEARTBEAT: Duration = Duration::from_secs(10);
const RECONNECT: Duration = Duration::from_secs(1);

pub(super) struct Listener {
    options: PgConnectOptions,
    context: Context,
    started: Once,
    is_listening: AtomicBool,
}

/// Whether two connections are seen to share backends. A busy pooler may hide that by chance.
async fn share_backends(one: &mut PgListener, other: &mut PgConnection) -> sqlx::Result<bool> {
    const BACKEND: &str = "SELECT pg_backend_pid()";
    let mut seen = None;
    for _ in 0..3 {
        let own: i32 = one.fetch_one(BACKEND).await?.try_get(0)?;
        let pair = (own, other.fetch_one(BACKEND).await?.try_get(0)?);
        if pair.0 == pair.1 || *seen.get_or_insert(pair) != pair {
            return Ok(true);
        }
    }
    Ok(false)
}

impl Listener {
    pub fn new(options: PgConnectOptions, context: Context) -> Self {
        Self { options, context, started: Once::new(), is_listening: AtomicBool::new(false) }
    }

    pub fn start(self: &Arc<Self>) {
        self.started.call_once(|| drop(self.context.background.spawn(self.clone().run())));
    }

    pub fn is_listening(&self) -> bool {
        self.is_listening.load(Ordering::Relaxed)
    }

    /// Ends with the watchdog's runtime, or on finding a pooler.
    async fn run(self: Arc<Self>) {
        while let Err(error) = self.listen().await {
            tracing::debug!("no wake-ups, so waiters poll: {error}");
            if self.is_listening.swap(false, Ordering::Relaxed) {
                (self.context.wake)(None);
            }
            sleep(RECONNECT).await;
        }
    }

    /// A connection that has been shown to hear this client's channel; `None` behind a pooler.
    pub async fn subscribe(&self) -> sqlx::Result<Option<PgListener>> {
        let pool = PgPoolOptions::new().max_connections(1).max_lifetime(None).idle_timeout(None);
        let pool = pool.connect_lazy_with(self.options.clone());
        let mut listener = self.in_time(PgListener::connect_with(&pool)).await?;
        listener.eager_reconnect(false);
        let mut other = self.in_time(self.options.connect()).await?;
        // A LISTEN through a pooler would stay behind on somebody else's backend.
        if self.in_time(share_backends(&mut listener, &mut other)).await? {
            return Ok(None);
        }
        let channel = format!("fencelock_{}", self.context.identity.client);
        self.in_time(listener.listen(&channel)).await?;
        self.in_time(other.execute(AssertSqlSafe(format!("NOTIFY {channel}")))).await?;
        self.in_time(other.close()).await?;
        match timeout(self.context.timeout, listener.try_recv()).await {
            Ok(heard) => heard?.ok_or(sqlx::Error::PoolClosed).map(|_| Some(listener)),
            Err(_) => Ok(None),
        }
    }

    async fn listen(&self) -> sqlx::Result<()> {
        let Some(mut listener) = self.subscribe().await? else { return Ok(()) };
        self.is_listening.store(true, Ordering::Relaxed);
        (self.context.wake)(None);
        loop {
            match timeout(HEARTBEAT, listener.try_recv()).await {
                Ok(received) => {
                    let call = received?.ok_or(sqlx::Error::PoolClosed)?;
                    (self.context.wake)(name_of(call.payload()).as_deref());
                }
                Err(_) => _ = self.in_time(listener.execute("SELECT 1")).await?,
            }
        }
    }

    async fn in_time<T>(&self, call: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
        timeout(self.context.timeout, call).await.map_err(std::io::Error::from)?
    }
}
