//! Distributed locks that exclude, tell the holder when it has lost, and fence the database.
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")]
//! # async fn main() -> fencelock::Result<()> {
//! use std::time::Duration;
//!
//! let locks = fencelock::connect("memory:").await?; // or "redis://cache.internal"
//!
//! let guard = locks.lock("order:1001").wait(Duration::from_secs(2)).await?;
//! println!("working under token {}", guard.token());
//! guard.release().await?;
//!
//! // The work is cancelled if the lock is lost.
//! let token = locks.lock("report").run(|held| async move { fencelock::Result::Ok(held.token()) });
//! assert!(token.await?.get() > 0);
//! # Ok(())
//! # }
//! ```
//!
//! Start at [`connect`], then [`Request`] and [`Guard`]. Programs without an async runtime use
//! [`blocking`]; unit tests use [`MemoryStore`].
//!
//! # Features
//!
//! | Feature | Stores |
//! |---|---|
//! | `redis` (default) | `redis://`, `rediss://`, `redis+sentinel://`, `redis+cluster://`, `redlock://` |
//! | `postgres` | `postgres://` |
//! | `mysql` | `mysql://`, also for MariaDB |
//! | `sqlite` | `sqlite:PATH`, with SQLite bundled |
//! | `zookeeper` | `zookeeper://` |
//! | `conformance` | none: it exports the test suite that every store must pass |

#![warn(missing_docs)]
// What the stores share is used in part by each; the build with all of them checks it.
#![cfg_attr(not(all(feature = "redis", feature = "sql", feature = "zookeeper")), allow(dead_code))]

mod address;
pub mod blocking;
mod claim;
mod client;
mod clock;
#[cfg(feature = "conformance")]
pub mod conformance;
pub mod doctor;
mod engine;
mod error;
#[cfg(any(feature = "redis", feature = "sql"))]
pub mod fence;
mod guard;
mod lead;
mod name;
mod owner;
mod request;
#[cfg(test)]
mod simulation;
#[cfg(feature = "redis")]
mod slot;
mod status;
mod store;
mod telemetry;
mod token;

pub use claim::{ClaimId, Mode};
pub use client::{Client, connect};
pub use error::{Error, ErrorKind, Loss, Result};
pub use guard::{Guard, Held};
pub use lead::Leaders;
pub use owner::Owner;
/// The Redis client whose connections the fence takes.
#[cfg(feature = "redis")]
pub use redis;
pub use request::Request;
/// The SQL toolkit whose pools the fence takes.
#[cfg(feature = "sql")]
pub use sqlx;
pub use status::{Holder, Revoke, Status};
pub use store::memory::MemoryStore;
pub use token::Token;
