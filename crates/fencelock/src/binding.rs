//! What the Python package needs beyond the public API. Any release may change it.

#[cfg(feature = "redis")]
pub use crate::fence::redis::SOURCE as REDIS_FENCE_SCRIPT;
pub use crate::once::Ticks;
use crate::{Client, Held, Result};

/// Connects a lazy client now, as [`connect`](crate::connect) would have.
pub async fn connect(client: &Client) -> Result<()> {
    client.engine.connect().await
}

/// Whether a leader whose work has ended has to stand again.
pub fn is_deposed(held: &Held) -> bool {
    held.is_deposed()
}

/// The kind of the client's store, as its metrics name it.
pub fn store_kind(client: &Client) -> &'static str {
    client.engine.store.kind()
}
