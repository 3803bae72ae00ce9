//! How a Rust future wakes the asyncio task that awaits it. Each event loop hears of all its calls
//! through one [`Bell`].

use std::ops::ControlFlow;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Wake, Waker};
use std::{future, io, thread};

use parking_lot::Mutex;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyWeakrefReference;

use crate::bell::Bell;
use crate::call::runtime;
use crate::process::{Local, PerProcess};

type LoopBell = Bell<Arc<Sleeper>>;

/// Each bell is kept alive by its loop's [`Listener`], and so ends when the loop is closed.
static BELLS: PerProcess<Mutex<Vec<KnownBell>>> = PerProcess::new();

struct KnownBell {
    event_loop: Py<PyWeakrefReference>,
    bell: Weak<LoopBell>,
}

pub struct EventLoop<'py> {
    object: Bound<'py, PyAny>,
    bell: Arc<LoopBell>,
}

impl<'py> EventLoop<'py> {
    pub fn running(py: Python<'py>) -> PyResult<Self> {
        static GET_RUNNING_LOOP: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
        let object = GET_RUNNING_LOOP.import(py, "asyncio", "get_running_loop")?.call0()?;
        let bells = BELLS.get_or_init(Mutex::default);
        let is_its_own = |known: &&KnownBell| {
            known.event_loop.bind(py).upgrade().is_some_and(|other| other.is(&object))
        };
        let known = bells.lock().iter().find(is_its_own).and_then(|known| known.bell.upgrade());
        if let Some(bell) = known {
            return Ok(Self { object, bell });
        }

        start_runtime_thread()?;
        let bell = Arc::new(Bell::new()?);
        object.call_method1("add_reader", (bell.fileno(), Listener(Local::new(bell.clone()))))?;
        let event_loop = PyWeakrefReference::new(&object)?.unbind();
        let mut bells = bells.lock();
        bells.retain(|known| known.bell.strong_count() > 0);
        bells.push(KnownBell { event_loop, bell: Arc::downgrade(&bell) });
        Ok(Self { object, bell })
    }

    pub fn new_sleeper(&self) -> Arc<Sleeper> {
        Arc::new(Sleeper { bell: Arc::downgrade(&self.bell), wake_up: Mutex::new(None) })
    }

    /// Polls a future with `sleeper` as its waker. If it is pending, this gives the asyncio future
    /// that its task has to wait for.
    pub fn poll<T>(
        &self,
        sleeper: &Arc<Sleeper>,
        poll: impl FnOnce(&mut Context<'_>) -> Poll<T>,
    ) -> PyResult<ControlFlow<T, Bound<'py, PyAny>>> {
        let waker = Waker::from(sleeper.clone());
        // A release that passes the lock to another task of this loop wakes that task in here.
        let (poll, woken) = self.bell.muted(|| poll(&mut Context::from_waker(&waker)));
        let step = match poll {
            Poll::Ready(output) => Ok(ControlFlow::Break(output)),
            Poll::Pending => self.new_wake_up(sleeper).map(ControlFlow::Continue),
        };
        resume(self.object.py(), woken)?;
        step
    }

    fn new_wake_up(&self, sleeper: &Sleeper) -> PyResult<Bound<'py, PyAny>> {
        let py = self.object.py();
        let wake_up = self.object.call_method0(intern!(py, "create_future"))?;
        // A task accepts only a future that has this flag, which `await` on the future would set.
        wake_up.setattr(intern!(py, "_asyncio_future_blocking"), true)?;
        sleeper.replace_wake_up(Some(wake_up.clone().unbind()));
        Ok(wake_up)
    }
}

/// An event loop cannot run the runtime, so that gets a thread of its own.
fn start_runtime_thread() -> io::Result<()> {
    static THREAD: PerProcess<()> = PerProcess::new();
    let (runtime, thread) = (runtime()?, thread::Builder::new().name("fencelock-asyncio".into()));
    let start = || thread.spawn(|| runtime.block_on(future::pending::<()>())).map(drop);
    THREAD.get_or_try_init(start).copied()
}

/// The waker of a call that an event loop polls.
pub struct Sleeper {
    bell: Weak<LoopBell>,
    /// The asyncio future that the call's task waits for.
    wake_up: Mutex<Option<Py<PyAny>>>,
}

impl Sleeper {
    pub fn replace_wake_up(&self, wake_up: Option<Py<PyAny>>) -> Option<Py<PyAny>> {
        std::mem::replace(&mut self.wake_up.lock(), wake_up)
    }
}

impl Wake for Sleeper {
    fn wake(self: Arc<Self>) {
        if let Some(bell) = self.bell.upgrade() {
            bell.push(self);
        }
    }
}

fn resume(py: Python<'_>, woken: Vec<Arc<Sleeper>>) -> PyResult<()> {
    for wake_up in woken.iter().filter_map(|sleeper| sleeper.replace_wake_up(None)) {
        let wake_up = wake_up.into_bound(py);
        if !wake_up.call_method0(intern!(py, "done"))?.is_truthy()? {
            wake_up.call_method1(intern!(py, "set_result"), (py.None(),))?;
        }
    }
    Ok(())
}

/// What an event loop calls when its bell has rung.
#[pyclass(frozen)]
struct Listener(Local<Arc<LoopBell>>);

#[pymethods]
impl Listener {
    fn __call__(&self, py: Python<'_>) -> PyResult<()> {
        self.0.get().map_or(Ok(()), |bell| resume(py, bell.answer()))
    }
}
