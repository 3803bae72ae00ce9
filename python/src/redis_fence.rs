//! The fence for data in Redis, on the caller's own redis-py client.
//!
//! The library's fence runs on a [`Relay`], which has no socket. Whenever the fence wants its script
//! run, the call ends with a [`ScriptRun`]. `_redis.py` runs that, and goes on with the reply.

use std::pin::pin;

use fencelock::fence::RedisFence;
use fencelock::redis::aio::ConnectionLike;
use fencelock::redis::{self, Arg, Cmd, Pipeline, RedisFuture, RedisResult, Value};
use fencelock::{Result, binding};
use futures_util::future::{BoxFuture, Either, select};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedBytes;
use pyo3::types::{PyBytes, PyList, PyString};
use tokio::sync::{mpsc, oneshot};

use crate::call::Call;
use crate::convert::inherited;
use crate::guard::Guard;
use crate::process::Local;
use crate::statements::Settings;

#[pyfunction]
pub fn redis_fence_script() -> &'static str {
    binding::REDIS_FENCE_SCRIPT
}

#[pyfunction]
pub fn enter_redis(
    py: Python<'_>,
    settings: &Settings,
    guard: &Guard,
    keys: Vec<PyBackedBytes>,
) -> PyResult<Call> {
    let (settings, held) = (settings.0.clone(), guard.held(py)?.clone());
    let keys: Vec<_> = keys.iter().map(|key| key.to_vec()).collect();
    Ok(Exchange::start(async move |mut relay| settings.enter_redis(&held, &mut relay, keys).await))
}

/// The keys that a holder has entered.
#[pyclass(frozen)]
pub struct EnteredKeys(Local<RedisFence>);

#[pymethods]
impl EnteredKeys {
    fn write(&self, py: Python<'_>, commands: Vec<Vec<PyBackedBytes>>) -> PyResult<Call> {
        let fence = self.0.get().ok_or_else(|| inherited(py))?.clone();
        let command = |words: &Vec<PyBackedBytes>| {
            let mut command = Cmd::new();
            words.iter().for_each(|word| _ = command.arg(&word[..]));
            command
        };
        let commands: Vec<_> = commands.iter().map(command).collect();
        Ok(Exchange::start(async move |mut relay| {
            fence.write::<Value>(&mut relay, &commands).await.map(|_| fence)
        }))
    }
}

/// A command, and where its reply has to go.
type Request = (Cmd, oneshot::Sender<RedisResult<Value>>);

/// A connection that hands each command to an [`Exchange`].
struct Relay(mpsc::UnboundedSender<Request>);

impl ConnectionLike for Relay {
    fn req_packed_command<'a>(&'a mut self, command: &'a Cmd) -> RedisFuture<'a, Value> {
        let (reply_to, reply) = oneshot::channel();
        let _ = self.0.send((command.clone(), reply_to));
        Box::pin(async { reply.await.expect("an exchange goes on only with a reply") })
    }

    fn req_packed_commands<'a>(
        &'a mut self,
        _: &'a Pipeline,
        _: usize,
        _: usize,
    ) -> RedisFuture<'a, Vec<Value>> {
        unreachable!("the fence sends no pipeline")
    }

    fn get_db(&self) -> i64 {
        0
    }
}

/// One entry or write, from its start until it needs no more replies.
struct Exchange {
    work: BoxFuture<'static, Result<RedisFence>>,
    requests: mpsc::UnboundedReceiver<Request>,
}

#[derive(IntoPyObject)]
enum Step {
    Run(ScriptRun),
    Done(EnteredKeys),
}

impl Exchange {
    fn start<Work>(work: impl FnOnce(Relay) -> Work) -> Call
    where
        Work: Future<Output = Result<RedisFence>> + Send + 'static,
    {
        let (relay, requests) = mpsc::unbounded_channel();
        Call::new(Self { work: Box::pin(work(Relay(relay))), requests }.step())
    }

    async fn step(mut self) -> Result<Step> {
        let (command, reply_to) = match select(&mut self.work, pin!(self.requests.recv())).await {
            Either::Left((fence, _)) => return Ok(Step::Done(EnteredKeys(Local::new(fence?)))),
            Either::Right((request, _)) => request.expect("the work has the relay until it ends"),
        };
        let words = command.args_iter().filter_map(|word| match word {
            Arg::Simple(bytes) => Some(bytes.to_vec()),
            _ => None,
        });
        // The command is EVALSHA, the script's hash, the number of keys, the keys and the arguments.
        let mut words = words.skip(2);
        let key_count = words.next().and_then(|count| String::from_utf8(count).ok()?.parse().ok());
        let keys = words.by_ref().take(key_count.unwrap_or(0)).collect();
        let rest = Local::new(Mutex::new(Some((self, reply_to))));
        Ok(Step::Run(ScriptRun { keys, args: words.collect(), rest }))
    }
}

/// A run of the fence's script that an exchange is waiting for.
#[pyclass(frozen)]
pub struct ScriptRun {
    #[pyo3(get)]
    keys: Vec<Vec<u8>>,
    #[pyo3(get)]
    args: Vec<Vec<u8>>,
    rest: Local<Mutex<Option<Rest>>>,
}

type Rest = (Exchange, oneshot::Sender<RedisResult<Value>>);

impl ScriptRun {
    fn go_on(&self, py: Python<'_>, reply: RedisResult<Value>) -> PyResult<Call> {
        let rest = self.rest.get().and_then(|rest| rest.lock().take());
        let (exchange, reply_to) = rest.ok_or_else(|| inherited(py))?;
        let _ = reply_to.send(reply);
        Ok(Call::new(exchange.step()))
    }
}

#[pymethods]
impl ScriptRun {
    fn answer(&self, py: Python<'_>, reply: &Bound<'_, PyAny>) -> PyResult<Call> {
        self.go_on(py, Ok(value_of(reply)))
    }

    /// Answers as a Cluster does if the keys are in several slots.
    fn refuse_across_slots(&self, py: Python<'_>) -> PyResult<Call> {
        let refusal = redis::parse_redis_value(b"-CROSSSLOT the keys must share a slot\r\n");
        self.go_on(py, refusal.and_then(Value::extract_error))
    }
}

/// As much of a reply as the fence reads: its lists, texts and integers.
fn value_of(reply: &Bound<'_, PyAny>) -> Value {
    if let Ok(text) = reply.cast::<PyString>() {
        Value::BulkString(text.to_string_lossy().into_owned().into_bytes())
    } else if let Ok(bytes) = reply.cast::<PyBytes>() {
        Value::BulkString(bytes.as_bytes().to_vec())
    } else if let Ok(items) = reply.cast::<PyList>() {
        Value::Array(items.iter().map(|item| value_of(&item)).collect())
    } else {
        reply.extract().map_or(Value::Nil, Value::Int)
    }
}
