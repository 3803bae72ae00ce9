//! The terms in which the catalog describes a workload.

use serde::{Deserialize, Serialize};

use crate::job::{Activity, Library, Section, Topology};
use crate::target::Target;

#[derive(Clone, Debug)]
pub struct Workload {
    pub id: String,
    pub title: String,
    pub group: Group,
    pub activity: Activity,
    pub topology: Topology,
    /// Clients reach Redis through a relay that adds a millisecond each way.
    pub delayed: bool,
    pub shape: Shape,
    pub shared: bool,
    pub section: Section,
    /// The database of a [`Section::Transaction`].
    pub database: Option<Topology>,
    pub contenders: Vec<Contender>,
    pub targets: Vec<Target>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Group {
    /// The workloads that have targets
    Targets,
    /// The first of them again, with 1 ms of delay each way
    Delay,
    /// The blocking API, Cluster, the SQL stores and the fence
    Extras,
    /// Ten times each size, beside the usual size
    Tenfold,
}

#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub processes: usize,
    /// In each process.
    pub tasks: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct Contender {
    pub name: &'static str,
    pub library: Library,
    pub role: Role,
    /// Uses the tuned retry delay instead of the library's default.
    pub tuned: bool,
    /// Runs in this shape instead of the workload's.
    pub shape: Option<Shape>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// What the targets are about: one in each workload.
    Subject,
    /// Another lock library.
    Peer,
    /// For reference only.
    Baseline,
}

impl Contender {
    pub const fn new(name: &'static str, library: Library, role: Role) -> Self {
        Self { name, library, role, tuned: false, shape: None }
    }

    pub const fn tuned(self, name: &'static str) -> Self {
        Self { name, tuned: true, ..self }
    }

    pub const fn in_shape(self, shape: Shape) -> Self {
        Self { shape: Some(shape), ..self }
    }
}
