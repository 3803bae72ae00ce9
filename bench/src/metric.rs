//! What is measured, and how it is summed up.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Metric {
    GrantsPerSecond,
    P50WaitMs,
    P99WaitMs,
    P99WaitByTimeMs,
    WorstWaitMs,
    RedisMicrosPerGrant,
    LocksLost,
    BytesEach,
    PercentOfCore,
    CommandsPerSecond,
    RunMs,
}

impl Metric {
    pub fn label(self) -> &'static str {
        match self {
            Self::GrantsPerSecond => "grants/s",
            Self::P50WaitMs => "median wait, ms",
            Self::P99WaitMs => "p99 wait, ms",
            Self::P99WaitByTimeMs => "p99 wait by time, ms",
            Self::WorstWaitMs => "worst wait, ms",
            Self::RedisMicrosPerGrant => "Redis CPU per grant, µs",
            Self::LocksLost => "locks lost",
            Self::BytesEach => "bytes each",
            Self::PercentOfCore => "% of a core",
            Self::CommandsPerSecond => "Redis commands/s",
            Self::RunMs => "run time, ms",
        }
    }

    /// How many times better `ours` is than `theirs`.
    pub fn advantage(self, ours: f64, theirs: f64) -> f64 {
        match self {
            _ if ours == theirs => 1.0,
            Self::GrantsPerSecond => ours / theirs,
            _ => theirs / ours,
        }
    }
}

pub fn median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    f64::midpoint(sorted[(sorted.len() - 1) / 2], sorted[sorted.len() / 2])
}

/// The lowest and the highest.
pub fn range(samples: &[f64]) -> (f64, f64) {
    let fold = |pick: fn(f64, f64) -> f64| samples.iter().copied().fold(f64::NAN, pick);
    (fold(f64::min), fold(f64::max))
}

/// The percentiles of waits that are given in microseconds. There must be at least one.
pub fn wait_figures(mut waits: Vec<u32>) -> [(Metric, f64); 4] {
    waits.sort_unstable();
    let percentile = |share: f64, weight: fn(u32) -> f64| {
        let mut left = share * waits.iter().copied().map(weight).sum::<f64>();
        let found = waits.iter().find(|&&wait| {
            left -= weight(wait);
            left <= 0.0
        });
        f64::from(*found.expect("the weights add up to their sum")) / 1000.0
    };
    [
        (Metric::P50WaitMs, percentile(0.5, |_| 1.0)),
        (Metric::P99WaitMs, percentile(0.99, |_| 1.0)),
        (Metric::P99WaitByTimeMs, percentile(0.99, f64::from)),
        (Metric::WorstWaitMs, percentile(1.0, |_| 1.0)),
    ]
}

/// Three significant digits, or a whole number with its thousands marked.
pub fn format(value: f64) -> String {
    match value.abs() {
        0.0 => "0".to_owned(),
        ..1.0 => format!("{value:.3}"),
        ..10.0 => format!("{value:.2}"),
        ..100.0 => format!("{value:.1}"),
        1000.0..f64::INFINITY => {
            let whole = value.round() as i64;
            let thousands = whole / 1000;
            let head = if thousands.abs() < 1000 {
                thousands.to_string()
            } else {
                format(thousands as f64)
            };
            format!("{head},{:03}", whole.abs() % 1000)
        }
        _ => format!("{value:.0}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_starved_waiter_shows_by_time_though_a_hog_has_most_grants() {
        let mut waits = vec![100; 999];
        waits.push(2_000_000);
        assert_eq!(wait_figures(waits).map(|(_, millis)| millis), [0.1, 0.1, 2000.0, 2000.0]);
    }

    #[test]
    fn figures_are_written_for_reading() {
        assert_eq!(
            [0.0123, 12.34, 5007.2, 1_002_003.0].map(format),
            ["0.012", "12.3", "5,007", "1,002,003"]
        );
    }
}
