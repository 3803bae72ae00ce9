//! The module `fencelock._native`, on which the Python package is built. `_native.pyi` has its types.
//!
//! Two rules shape it. No thread that Rust starts ever takes the GIL, so Python code cannot hold up a
//! renewal, and nothing touches an interpreter that is shutting down. And whatever has a thread or a
//! connection belongs to [one process](process), so a forked child starts afresh.

#![cfg(unix)]
#![allow(missing_debug_implementations, reason = "only Python sees these types")]

mod bell;
mod call;
mod client;
mod convert;
mod event_loop;
mod guard;
mod inbox;
mod process;
mod redis_fence;
mod request;
mod session;
mod sqlite;
mod statements;

// Only its features are wanted: see Cargo.toml.
use fencelock_cli as _;

#[pyo3::pymodule(gil_used = true)]
mod _native {
    use pyo3::prelude::*;

    #[pymodule_export]
    use crate::call::Call;
    #[pymodule_export]
    use crate::client::{Client, Leaders, MemoryStore, Owner};
    #[pymodule_export]
    use crate::guard::Guard;
    #[pymodule_export]
    use crate::inbox::{Fetch, log_debug, open_inbox, read_inbox};
    #[pymodule_export]
    use crate::redis_fence::{EnteredKeys, ScriptRun, enter_redis, redis_fence_script};
    #[pymodule_export]
    use crate::request::{Request, Ticks};
    #[pymodule_export]
    use crate::statements::{Pruning, Settings, Setup, Statements, read_once, read_recorded};

    #[pymodule_init]
    fn init(module: &Bound<'_, PyModule>) -> PyResult<()> {
        crate::process::count_forks();
        crate::inbox::subscribe();
        crate::sqlite::keep_processes_apart();
        crate::session::release_at_exit();
        module.add("__version__", env!("CARGO_PKG_VERSION"))
    }
}
