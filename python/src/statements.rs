//! The fence's SQL, as text with the values written in. `_fence.py` runs it.

use fencelock::fence::statements::{self, Dialect, Statement};
use fencelock::fence::{Fence, Once, Recorded};
use pyo3::prelude::*;

use crate::call::Call;
use crate::convert::{Raise, Seconds};
use crate::guard::Guard;

fn texts(batch: Vec<Statement>) -> Vec<String> {
    batch.iter().map(Statement::to_string).collect()
}

#[pyclass(frozen)]
pub struct Settings(pub Fence);

#[pymethods]
impl Settings {
    #[new]
    fn new(schema: Option<&str>, idle_limit: Option<Seconds>, retention: Option<Seconds>) -> Self {
        let mut fence = Fence::new();
        if let Some(schema) = schema {
            fence = fence.schema(schema);
        }
        if let Some(limit) = idle_limit {
            fence = fence.idle_limit(limit.0);
        }
        if let Some(retention) = retention {
            fence = fence.retention(retention.0);
        }
        Self(fence)
    }

    fn setup(&self, py: Python<'_>, dialect: &str) -> PyResult<Setup> {
        let dialect = match dialect {
            "postgres" => Dialect::Postgres,
            "mysql" => Dialect::MySql,
            _ => Dialect::Sqlite,
        };
        self.0.setup(dialect).map(Setup).or_raise(py)
    }
}

#[pyclass(frozen)]
pub struct Setup(statements::Setup);

#[pymethods]
impl Setup {
    fn statements(&self) -> Vec<String> {
        texts(self.0.statements())
    }

    fn finish(&self, py: Python<'_>, values: Vec<String>) -> PyResult<Statements> {
        self.0.finish(&values).map(Statements).or_raise(py)
    }
}

#[pyclass(frozen)]
pub struct Statements(statements::Statements);

#[pymethods]
impl Statements {
    fn enter(&self, py: Python<'_>, guard: &Guard) -> PyResult<Vec<String>> {
        self.0.enter(guard.held(py)?).map(texts).or_raise(py)
    }

    fn leave(&self) -> Vec<String> {
        texts(self.0.leave())
    }

    fn is_fenced(&self, message: &str) -> bool {
        self.0.is_fenced(message)
    }

    fn read_marks(&self, py: Python<'_>, guard: &Guard) -> PyResult<Vec<String>> {
        Ok(texts(self.0.read_marks(guard.held(py)?)))
    }

    fn rejected(&self, py: Python<'_>, guard: &Guard, values: Vec<String>) -> PyResult<Call> {
        let (statements, held) = (self.0.clone(), guard.held(py)?.clone());
        Ok(Call::new(async move { statements.rejected(&held, &values).await }))
    }

    fn once(&self, py: Python<'_>, key: &str) -> PyResult<Vec<String>> {
        self.0.once(key).map(texts).or_raise(py)
    }

    fn record_request(&self, py: Python<'_>, key: &str, request: &[u8]) -> PyResult<Vec<String>> {
        self.0.record_request(key, request).map(texts).or_raise(py)
    }

    fn record_response(&self, py: Python<'_>, key: &str, response: &[u8]) -> PyResult<Vec<String>> {
        self.0.record_response(key, response).map(texts).or_raise(py)
    }

    fn prune_marks(&self) -> Pruning {
        Pruning(self.0.prune_marks())
    }

    fn prune_once(&self, retention: Seconds) -> Pruning {
        Pruning(self.0.prune_once(retention.0))
    }
}

#[pyclass]
pub struct Pruning(statements::Pruning);

#[pymethods]
impl Pruning {
    fn next_batch(&mut self, py: Python<'_>, values: Vec<String>) -> PyResult<Option<Vec<String>>> {
        Ok(self.0.next_batch(&values).or_raise(py)?.map(texts))
    }

    fn removed(&self) -> u64 {
        self.0.removed()
    }
}

/// Whether the key was new.
#[pyfunction]
pub fn read_once(py: Python<'_>, values: Vec<String>) -> PyResult<bool> {
    Ok(Once::from_values(&values).or_raise(py)? == Once::First)
}

/// The state of a request, and its response if it has one.
#[pyfunction]
pub fn read_recorded(
    py: Python<'_>,
    values: Vec<String>,
) -> PyResult<(&'static str, Option<Vec<u8>>)> {
    Ok(match Recorded::from_values(&values).or_raise(py)? {
        Recorded::First => ("first", None),
        Recorded::Answered(response) => ("answered", Some(response)),
        Recorded::Mismatch => ("mismatch", None),
        Recorded::InProgress => ("in_progress", None),
        Recorded::Unfinished => ("unfinished", None),
        Recorded::Duplicate => ("duplicate", None),
    })
}
