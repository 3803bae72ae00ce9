//! What a client believes about a topology, and when it asks again.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::Result;
use crate::address::Endpoint;

/// However much fails, the topology is not asked for more often than this.
const REST: Duration = Duration::from_millis(20);

type Dated<T> = (Instant, Arc<T>);

pub(super) struct Chart<T> {
    /// Shared with the twin, so that neither is behind the other.
    latest: Arc<Mutex<Option<Dated<T>>>>,
    /// The server whose failure put the chart in doubt.
    doubt: Mutex<Option<Endpoint>>,
    /// Not shared: the watchdog must never wait for the application's runtime.
    surveying: tokio::sync::Mutex<()>,
    max_age: Duration,
}

impl<T> Chart<T> {
    pub fn new(max_age: Duration) -> Self {
        Self {
            latest: Arc::default(),
            doubt: Mutex::default(),
            surveying: Default::default(),
            max_age,
        }
    }

    pub fn twin(&self) -> Self {
        Self { latest: self.latest.clone(), ..Self::new(self.max_age) }
    }

    pub fn peek(&self) -> Option<Arc<T>> {
        self.latest.lock().as_ref().map(|(_, chart)| chart.clone())
    }

    pub fn doubt(&self, suspect: &Endpoint) {
        *self.doubt.lock() = Some(suspect.clone());
    }

    fn younger_than(&self, age: Duration) -> Option<Arc<T>> {
        self.latest
            .lock()
            .as_ref()
            .filter(|(when, _)| when.elapsed() < age)
            .map(|(_, chart)| chart.clone())
    }

    /// The chart, after a new `survey` if it is old or in doubt. That is given the suspect.
    pub async fn get<Fut>(&self, survey: impl FnOnce(Option<Endpoint>) -> Fut) -> Result<Arc<T>>
    where
        Fut: Future<Output = Result<T>>,
    {
        let age = || if self.doubt.lock().is_some() { REST } else { self.max_age };
        if let Some(chart) = self.younger_than(age()) {
            return Ok(chart);
        }
        // While one call surveys, the others go on with a chart that is only just due.
        if let (Err(_), Some(chart)) =
            (self.surveying.try_lock(), self.younger_than(2 * self.max_age))
        {
            return Ok(chart);
        }
        let _surveying = self.surveying.lock().await;
        if let Some(chart) = self.younger_than(age()) {
            return Ok(chart);
        }
        let suspect = self.doubt.lock().take();
        let chart =
            Arc::new(Box::pin(survey(suspect)).await.map_err(crate::Error::changed_nothing)?);
        *self.latest.lock() = Some((Instant::now(), chart.clone()));
        Ok(chart)
    }
}
