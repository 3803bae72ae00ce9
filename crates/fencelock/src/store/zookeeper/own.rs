//! The nodes that this client has, or may have, and when each is to go.
//!
//! A node lasts as long as its session, whatever became of the call that made it. So each is noted
//! here before it is created, and forgotten only when it is known to be gone. One that is neither
//! renewed nor removed in time is overdue, and is deleted in the background until that succeeds.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use tokio::task::AbortHandle;

use super::layout::Node;
use crate::clock::Moment;
use crate::name::Name;
use crate::{Error, Result};

/// The transaction that ends a session lists its ephemeral nodes. One far above `jute.maxbuffer`
/// (1,048,575 bytes by default) can be read neither by the followers nor from the log.
const MAX_SESSION_BYTES: usize = 1_000_000;

#[derive(Default)]
pub(super) struct Own {
    nodes: HashMap<String, Entry>,
    session_bytes: usize,
    pub spots: HashMap<Name, Spot>,
}

#[derive(Default)]
struct Entry {
    until: Moment,
    /// Its share of the transaction that ends the session.
    bytes: usize,
    alone: bool,
}

/// This client's place in a name's queue.
pub(super) struct Spot {
    pub node: Node,
    pub watch: Option<Watch>,
    /// A head that there was room for, and since when it has been seen to leave that unused.
    pub idle_head: Option<(Node, Moment)>,
}

/// A watch that wakes the name's waiter. Dropping it removes it from the server.
pub(super) struct Watch {
    pub path: String,
    pub fired: Arc<AtomicBool>,
    pub task: AbortHandle,
}

impl Watch {
    pub fn is_set_on(&self, path: &str) -> bool {
        self.path == path && !self.fired.load(Ordering::SeqCst)
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Own {
    /// Notes an ephemeral node that is about to be created, if the session has room for it.
    pub fn add(&mut self, path: &str, until: Moment, alone: bool) -> Result<()> {
        let bytes = path.len() + size_of::<i32>();
        self.forget(path);
        if self.session_bytes + bytes > MAX_SESSION_BYTES {
            return Err(Error::unsupported(format_args!(
                "this client has {} locks and queue places, the most that one ZooKeeper session \
                 can safely have with paths this long; spread them over more clients",
                self.nodes.values().filter(|entry| entry.bytes > 0).count()
            )));
        }
        self.session_bytes += bytes;
        self.nodes.insert(path.to_owned(), Entry { until, bytes, alone });
        Ok(())
    }

    /// Sets when a node is to go, noting it if need be.
    pub fn keep_until(&mut self, path: &str, until: Moment) {
        self.nodes.entry(path.to_owned()).or_default().until = until;
    }

    /// Has a node deleted in the background.
    pub fn doom(&mut self, path: &str) {
        self.keep_until(path, Moment::default());
    }

    /// Keeps a node for longer, unless it is overdue: its deletion may then be on its way.
    pub fn extend(&mut self, path: &str, now: Moment, until: Moment) -> bool {
        let entry = self.nodes.get_mut(path).filter(|entry| now < entry.until);
        entry.map(|entry| entry.until = entry.until.max(until)).is_some()
    }

    pub fn has(&self, path: &str) -> bool {
        self.nodes.contains_key(path)
    }

    /// Whether the node had its directory to itself when it was created.
    pub fn was_alone(&self, path: &str) -> bool {
        self.nodes.get(path).is_some_and(|entry| entry.alone)
    }

    pub fn forget(&mut self, path: &str) {
        self.session_bytes -= self.nodes.remove(path).map_or(0, |entry| entry.bytes);
    }

    /// Dooms the overdue nodes, and returns up to `most` of them.
    pub fn overdue(&mut self, now: Moment, most: usize) -> Vec<String> {
        self.nodes.shrink_to(1024.max(4 * self.nodes.len()));
        self.spots.shrink_to(1024.max(4 * self.spots.len()));
        let overdue = self.nodes.iter_mut().filter(|(_, entry)| entry.until <= now).take(most);
        let doom = |(path, entry): (&String, &mut Entry)| {
            entry.until = Moment::default();
            path.clone()
        };
        overdue.map(doom).collect()
    }
}
