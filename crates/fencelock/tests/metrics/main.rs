//! The metrics as Prometheus sees them, and the alert rules and dashboard that use them.
//!
//! This is a binary of its own because one test fills the process's cap on namespaces. The memory
//! store runs wholly on a test's thread, so each test has a recorder to itself.

mod ops;
mod scenarios;

use std::time::Duration;

use fencelock::{Client, MemoryStore};
use metrics::LocalRecorderGuard;
use metrics_exporter_prometheus::{PrometheusBuilder, PrometheusHandle};

const fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// A store, a client with a lease of 10 s, and a recorder.
struct Scene {
    store: MemoryStore,
    locks: Client,
    exporter: PrometheusHandle,
    _recording: LocalRecorderGuard<'static>,
}

impl Scene {
    fn new() -> Self {
        let builder = PrometheusBuilder::new().set_buckets(&[0.001, 1.0, 10.0]).unwrap();
        let recorder = Box::leak(Box::new(builder.build_recorder()));
        let (exporter, store) = (recorder.handle(), MemoryStore::new());
        let _recording = metrics::set_default_local_recorder(recorder);
        Self { locks: store.connect().unwrap(), store, exporter, _recording }
    }

    /// The value of `fencelock_METRIC` for the namespace `order`. Further labels follow a comma.
    #[track_caller]
    fn value(&self, metric: &str) -> f64 {
        let (name, labels) = metric.split_at(metric.find(',').unwrap_or(metric.len()));
        let series = format!("fencelock_{name}{{store=\"memory\",namespace=\"order\"{labels}}} ");
        let page = self.exporter.render();
        let value = page.lines().find_map(|line| line.strip_prefix(&series));
        value.unwrap_or_else(|| panic!("no {series}in:\n{page}")).parse().unwrap()
    }

    /// Timers are rounded to a thirty-second of the lease, so times are compared to half a second.
    #[track_caller]
    fn assert(&self, expected: &[(&str, f64)]) {
        for (metric, expected) in expected {
            let value = self.value(metric);
            let tolerance = if metric.ends_with("seconds_sum") { 0.5 } else { 0.01 };
            assert!((value - expected).abs() < tolerance, "{metric} is {value}, not {expected}");
        }
    }
}
