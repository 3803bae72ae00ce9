//! A lock that is held. Dropping it releases the lock, except in a forked child.

use std::sync::Arc;

use fencelock::{Error, ErrorKind, Held, OnceGuard, Result, binding};
use pyo3::prelude::*;
use pyo3::types::PyDict;
use tokio::time::timeout;

use crate::call::Call;
use crate::convert::{Raise, Seconds, exception, mode, reason};
use crate::process::Local;
use crate::session::{AnyGuard, Session};

#[pyclass(frozen)]
pub struct Guard {
    kept: Local<Kept>,
    /// The key of work that is to succeed once.
    #[pyo3(get)]
    key: Option<String>,
}

/// A guard that its session keeps until this is dropped.
struct Kept {
    held: Held,
    id: u64,
    session: Arc<Session>,
}

impl Drop for Kept {
    fn drop(&mut self) {
        self.session.take(self.id);
    }
}

impl Guard {
    pub fn plain(session: Arc<Session>, guard: fencelock::Guard) -> Self {
        Self::new(session, AnyGuard::Plain(guard), None)
    }

    pub fn once(session: Arc<Session>, guard: OnceGuard) -> Self {
        let key = guard.key().to_owned();
        Self::new(session, AnyGuard::Once(Box::new(guard)), Some(key))
    }

    fn new(session: Arc<Session>, guard: AnyGuard, key: Option<String>) -> Self {
        let held = Held::clone(&guard);
        Self { kept: Local::new(Kept { held, id: session.keep(guard), session }), key }
    }

    fn kept(&self, py: Python<'_>) -> PyResult<&Kept> {
        self.kept.get().ok_or_else(|| {
            let message = format!("lock {:?} is held by the parent of this process", self.name());
            exception(py, "Lost", (message, "forked"))
        })
    }

    pub fn held(&self, py: Python<'_>) -> PyResult<&Held> {
        Ok(&self.kept(py)?.held)
    }

    /// Gives `None` if the lock has been released.
    fn take(&self, py: Python<'_>) -> PyResult<Option<AnyGuard>> {
        self.kept(py).map(|kept| kept.session.take(kept.id))
    }

    fn take_plain(&self, py: Python<'_>) -> PyResult<fencelock::Guard> {
        if self.key.is_some() {
            let message = "the lock of work that runs once cannot be detached or downgraded";
            return Err(exception(py, "Invalid", (message,)));
        }
        match self.take(py)? {
            Some(AnyGuard::Plain(guard)) => Ok(guard),
            _ => Err(exception(py, "Lost", ("the lock has been released", "released"))),
        }
    }
}

#[pymethods]
impl Guard {
    fn name(&self) -> &str {
        self.kept.peek().held.name()
    }

    fn token(&self) -> u64 {
        self.kept.peek().held.token().get()
    }

    fn tokens<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        let tokens = PyDict::new(py);
        for held in self.kept.peek().held.each() {
            tokens.set_item(held.name(), held.token().get())?;
        }
        Ok(tokens)
    }

    fn claim(&self) -> String {
        self.kept.peek().held.claim().to_string()
    }

    fn mode(&self) -> &'static str {
        mode(self.kept.peek().held.mode()).0
    }

    fn lease(&self) -> f64 {
        self.kept.peek().held.lease().as_secs_f64()
    }

    fn store_kind(&self) -> &'static str {
        binding::store_kind(&self.kept.peek().session.client)
    }

    fn valid_for(&self) -> f64 {
        self.kept.get().map_or(0.0, |kept| kept.held.valid_for().as_secs_f64())
    }

    fn is_stopping(&self) -> bool {
        self.kept.get().is_none_or(|kept| kept.held.is_stopping())
    }

    fn is_deposed(&self) -> bool {
        self.kept.get().is_some_and(|kept| binding::is_deposed(&kept.held))
    }

    fn renewal_error(&self, py: Python<'_>) -> Option<PyErr> {
        Err::<(), _>(self.kept.get()?.held.renewal_error()?).or_raise(py).err()
    }

    fn check(&self, py: Python<'_>) -> PyResult<()> {
        self.held(py)?.check().or_raise(py)
    }

    fn lost(&self, limit: Option<Seconds>) -> Call {
        let Some(lost) = self.kept.get().map(|kept| kept.held.lost()) else {
            return Call::new(async { Ok("forked") });
        };
        Call::new(async move { Ok(within(limit, lost).await.map(reason)) })
    }

    fn stopping(&self, py: Python<'_>, limit: Option<Seconds>) -> PyResult<Call> {
        let stopping = self.held(py)?.stopping();
        Ok(Call::new(async move { Ok(within(limit, stopping).await.is_some()) }))
    }

    fn report_fenced(&self, py: Python<'_>, mark: u64, name: &str) -> PyResult<Call> {
        let held = self.held(py)?.each().find(|held| held.name() == name);
        let unknown =
            || exception(py, "Invalid", (format!("{name:?} is not a name of this lock"),));
        let held = held.ok_or_else(unknown)?;
        Ok(Call::new(async move { Err::<(), _>(held.report_fenced(mark.into()).await) }))
    }

    fn release(&self, py: Python<'_>) -> PyResult<Call> {
        let guard = self.take(py)?;
        Ok(Call::new(async move { release(guard, false).await }))
    }

    /// Lets go after the work, and fails only if work that succeeded has not had the lock throughout.
    /// A release that fails is logged and retried.
    fn finish(&self, py: Python<'_>, has_succeeded: bool) -> PyResult<Call> {
        let guard = if has_succeeded { self.take(py)? } else { self.take(py).unwrap_or(None) };
        Ok(Call::new(async move {
            // After a loss the release is not waited for, as the store may be out of reach.
            let outcome = match guard.as_ref().map(|guard| guard.check()) {
                Some(Err(lost)) => Err(lost),
                _ => release(guard, has_succeeded).await,
            };
            let matters =
                |error: &Error| has_succeeded && matches!(error.kind(), ErrorKind::Lost(_));
            outcome.err().filter(matters).map_or(Ok(None::<()>), Err)
        }))
    }

    fn downgrade(&self, py: Python<'_>) -> PyResult<Call> {
        let (guard, session) = (self.take_plain(py)?, self.kept(py)?.session.clone());
        Ok(Call::new(async move { Ok(Self::plain(session, guard.downgrade().await?)) }))
    }

    fn detach(&self, py: Python<'_>, ttl: Seconds) -> PyResult<Call> {
        let guard = self.take_plain(py)?;
        Ok(Call::new(async move { Ok(guard.detach(ttl.0).await?.to_string()) }))
    }
}

async fn release(guard: Option<AnyGuard>, has_succeeded: bool) -> Result<()> {
    match guard {
        Some(AnyGuard::Plain(guard)) => guard.release().await,
        // The box keeps this rare, large future out of every other release.
        Some(AnyGuard::Once(guard)) if has_succeeded => Box::pin(guard.succeed()).await,
        Some(AnyGuard::Once(guard)) => guard.release().await,
        None => Ok(()),
    }
}

async fn within<T>(limit: Option<Seconds>, wait: impl Future<Output = T>) -> Option<T> {
    match limit {
        Some(limit) => timeout(limit.0, wait).await.ok(),
        None => Some(wait.await),
    }
}
