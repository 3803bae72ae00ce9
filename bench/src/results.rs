//! Results, saved in a file for each workload so that parts can be run again.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use crate::metric::{self, Metric};
use crate::target::Verdict;
use crate::workload::{Role, Workload};

/// One contender in one workload.
#[derive(Debug, Serialize, Deserialize)]
pub struct Row {
    pub contender: String,
    pub role: Role,
    /// When the run began, in seconds since 1970.
    pub run: u64,
    /// A figure from each round.
    pub samples: BTreeMap<Metric, Vec<f64>>,
    /// Why there are no figures.
    pub failure: Option<String>,
}

impl Row {
    pub fn median(&self, metric: Metric) -> Option<f64> {
        self.samples.get(&metric).map(|samples| metric::median(samples))
    }
}

/// A workload as it is reported.
#[derive(Debug, Serialize)]
pub struct Outcome {
    pub workload: String,
    pub title: String,
    pub rows: Vec<Row>,
    pub verdicts: Vec<Verdict>,
}

/// Replaces the saved rows of the same contenders, and keeps the others.
pub fn save(dir: &Path, workload: &Workload, mut rows: Vec<Row>) -> Result<()> {
    rows.extend(read(dir, workload)?);
    let newest = |name| rows.iter().find(|row| row.contender == name);
    let rows: Vec<_> =
        workload.contenders.iter().filter_map(|contender| newest(contender.name)).collect();
    fs::create_dir_all(dir)?;
    Ok(fs::write(file(dir, workload), serde_json::to_vec_pretty(&rows)?)?)
}

pub fn load(dir: &Path, workload: &Workload) -> Result<Option<Outcome>> {
    let rows = read(dir, workload)?;
    let verdicts = workload.targets.iter().map(|target| target.judge(&rows)).collect();
    let (workload, title) = (workload.id.clone(), workload.title.clone());
    Ok((!rows.is_empty()).then_some(Outcome { workload, title, rows, verdicts }))
}

fn read(dir: &Path, workload: &Workload) -> Result<Vec<Row>> {
    let file = file(dir, workload);
    match fs::read(&file) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
        bytes => {
            serde_json::from_slice(&bytes?).with_context(|| format!("read {}", file.display()))
        }
    }
}

fn file(dir: &Path, workload: &Workload) -> PathBuf {
    dir.join(format!("{}.json", workload.id))
}
