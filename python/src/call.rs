//! A Rust future that a Python thread blocks on, or that an asyncio task awaits.
//!
//! Either way the caller's own thread polls it, so an answer that is ready at once costs no change of
//! thread. The futures share one single-threaded runtime, which has their timers and the clients'
//! dispatchers. A thread that blocks runs it meanwhile. An event loop cannot, so once asyncio is in use
//! the runtime gets a thread of its own.

use std::io;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::PyStopIteration;
use pyo3::prelude::*;
use tokio::runtime::{Builder, Runtime};

use crate::convert::{Raise, exception, inherited};
use crate::event_loop::{EventLoop, Sleeper};
use crate::process::{Local, PerProcess};

/// How often a blocked thread looks for a signal, such as Ctrl-C.
const SIGNAL_POLL: Duration = Duration::from_millis(100);

pub fn runtime() -> io::Result<&'static Runtime> {
    static RUNTIME: PerProcess<Runtime> = PerProcess::new();
    RUNTIME.get_or_try_init(|| Builder::new_current_thread().enable_all().build())
}

/// A future's output, which becomes a Python object once the GIL is held.
type Output = Box<dyn FnOnce(Python<'_>) -> PyResult<Py<PyAny>> + Send>;

#[pyclass]
pub struct Call(Local<State>);

struct State {
    /// The mutex only makes it `Sync`.
    future: Mutex<Option<BoxFuture<'static, Output>>>,
    sleeper: Option<Arc<Sleeper>>,
}

impl Call {
    pub fn new<T>(work: impl Future<Output = fencelock::Result<T>> + Send + 'static) -> Self
    where
        T: for<'py> IntoPyObject<'py> + Send + 'static,
    {
        let future = Box::pin(async {
            let outcome = work.await;
            Box::new(|py: Python<'_>| outcome.or_raise(py)?.into_py_any(py)) as Output
        });
        Self(Local::new(State { future: Mutex::new(Some(future)), sleeper: None }))
    }
}

#[pymethods]
impl Call {
    /// Blocks without the GIL. An exception from a signal handler cancels the call.
    fn wait(&mut self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let state = self.0.get_mut().ok_or_else(|| inherited(py))?;
        let future = state.future.get_mut().take();
        let future = future.ok_or_else(|| exception(py, "Invalid", ("the call has ended",)))?;
        // A signal handler may fork.
        let mut future = Local::new(future);
        loop {
            let (runtime, future) = (runtime()?, future.get_mut().ok_or_else(|| inherited(py))?);
            let slice = async { tokio::time::timeout(SIGNAL_POLL, future).await };
            match py.detach(|| runtime.block_on(slice)) {
                Ok(output) => return output(py),
                Err(_) => py.check_signals()?,
            }
        }
    }

    fn __await__(this: Py<Self>) -> Py<Self> {
        this
    }

    /// Polls the future. Until it has ended, this gives an asyncio future that completes when it is
    /// time to poll again. The task itself polls, so no cancellation can come between a grant and
    /// its taking.
    fn __next__<'py>(&mut self, py: Python<'py>) -> PyResult<Option<Bound<'py, PyAny>>> {
        let state = self.0.get_mut().ok_or_else(|| inherited(py))?;
        let Some(future) = state.future.get_mut() else { return Ok(None) };
        let (runtime, event_loop) = (runtime()?, EventLoop::running(py)?);
        let sleeper = state.sleeper.get_or_insert_with(|| event_loop.new_sleeper());
        let step = event_loop.poll(sleeper, |context| {
            let _runtime = runtime.enter();
            future.as_mut().poll(context)
        });
        let output = match step? {
            ControlFlow::Break(output) => output,
            ControlFlow::Continue(wake_up) => return Ok(Some(wake_up)),
        };
        self.close();
        let result = output(py)?;
        if result.is_none(py) { Ok(None) } else { Err(PyStopIteration::new_err((result,))) }
    }

    /// Drops the future, as its task is cancelled.
    fn throw(&mut self, error: Bound<'_, PyAny>) -> PyResult<()> {
        self.close();
        Err(PyErr::from_value(error))
    }

    /// Drops the future, unless it has ended.
    fn close(&mut self) {
        if let Some(state) = self.0.get_mut() {
            *state.future.get_mut() = None;
            drop(state.sleeper.take().and_then(|sleeper| sleeper.replace_wake_up(None)));
        }
    }
}
