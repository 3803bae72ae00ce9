//! What the harness and its workers say to each other, in any language: one JSON value a line.
//!
//! The harness sends a [`Job`]. The worker connects and answers `"ready"`. When all have, the
//! harness sends `"go"`, and each worker answers with a [`Report`]. A worker serves job after
//! job until its input ends, and exits on any error.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::metric::Metric;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Job {
    pub activity: Activity,
    pub library: Library,
    pub topology: Topology,
    /// `host:port` of each server, the primary first.
    pub addresses: Vec<String>,
    /// The same store, as fencelock names it.
    pub url: String,
    /// The longest random pause between attempts, or 0 for the library's default.
    pub retry_ms: u64,
    pub tasks: usize,
    /// The lock's name if it is shared, or else the stem of each task's own.
    pub name: String,
    pub shared: bool,
    pub section: Section,
    /// What the section adds to: a file, a Redis key, or the URL of a database.
    pub counter: String,
    /// How long the tasks run before they are measured.
    pub lead_in_ms: u64,
    pub measure_ms: u64,
}

impl Job {
    pub fn name_for(&self, task: usize) -> String {
        if self.shared { self.name.clone() } else { format!("{}:{task}", self.name) }
    }

    pub fn measure(&self) -> Duration {
        Duration::from_millis(self.measure_ms)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Activity {
    /// Each task locks, runs the section and unlocks, again and again. The peers know only this.
    Cycle,
    /// One client holds as many locks as there are tasks.
    Hold,
    /// The tasks wait for a lock that another client holds.
    Queue,
    /// A command runs under a lock. The harness times this itself.
    Command,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Library {
    Fencelock,
    FencelockBlocking,
    /// fencelock, with the section's transaction opened through the fence.
    FencelockFenced,
    Redisson,
    RedissonFenced,
    Rueidislock,
    Redsync,
    Rslock,
    SetNx,
    /// The database's own session lock.
    Advisory,
    Flock,
    NoLock,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Topology {
    Single,
    Replicated,
    Cluster,
    Redlock,
    Postgres,
    Mysql,
    Sqlite,
}

/// The work done under the lock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Section {
    Nothing,
    /// Reads a 64-bit counter in a shared mapping, and writes it back plus one.
    Memory,
    /// The same by GET and SET.
    Redis,
    /// A transaction with one UPDATE.
    Transaction,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Report {
    /// Every section that was run, to compare with the counter.
    pub grants: u64,
    /// The grants within the measured stretch.
    pub counted: u64,
    /// The waits that ended after the lead-in. A task that is waiting when time is up goes on
    /// until it has the lock, so that the starved are here too.
    pub waits_us: Vec<u32>,
    /// What an activity other than cycling has measured.
    #[serde(default)]
    pub figures: Figures,
}

pub type Figures = BTreeMap<Metric, f64>;

impl FromIterator<Self> for Report {
    fn from_iter<I: IntoIterator<Item = Self>>(reports: I) -> Self {
        let mut total = Self::default();
        for report in reports {
            total.grants += report.grants;
            total.counted += report.counted;
            total.waits_us.extend(report.waits_us);
            total.figures.extend(report.figures);
        }
        total
    }
}
