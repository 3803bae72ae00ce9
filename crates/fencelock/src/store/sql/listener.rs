//! Wake-ups on PostgreSQL, over a channel for each client. Until they work, waiters poll.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Once};
use std::time::Duration;

use sqlx::postgres::{PgConnectOptions, PgListener, PgPoolOptions};
use sqlx::{ConnectOptions, Connection, Executor, PgConnection, Row};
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

/// Whether sessions are shared, so that a `LISTEN` would stay behind on somebody else's backend.
/// A pooler either gives one connection several backends, or two connections the same.
pub(super) async fn is_pooled(options: &PgConnectOptions) -> sqlx::Result<bool> {
    async fn backend(connection: &mut PgConnection) -> sqlx::Result<i32> {
        connection.fetch_one("SELECT pg_backend_pid()").await?.try_get(0)
    }
    let (mut one, mut other) = (options.connect().await?, options.connect().await?);
    let own = backend(&mut one).await?;
    let is_pooled = backend(&mut one).await? != own
        || backend(&mut other).await? == own
        || backend(&mut one).await? != own;
    one.close().await?;
    other.close().await?;
    Ok(is_pooled)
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

    async fn listen(&self) -> sqlx::Result<()> {
        if self.in_time(is_pooled(&self.options)).await? {
            return Ok(());
        }
        let pool = PgPoolOptions::new().max_connections(1).max_lifetime(None).idle_timeout(None);
        let pool = pool.connect_lazy_with(self.options.clone());
        let mut listener = self.in_time(PgListener::connect_with(&pool)).await?;
        listener.eager_reconnect(false);
        let channel = format!("fencelock_{}", self.context.identity.client);
        self.in_time(listener.listen(&channel)).await?;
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
