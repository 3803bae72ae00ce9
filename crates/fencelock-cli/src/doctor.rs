//! `fencelock doctor`.

use std::io;

use fencelock::doctor::{self, Level, Promise, Report, Verdict};
use serde_json::{Value, json};

use crate::failure::{self, Outcome};
use crate::output;
use crate::store::Store;

/// Check the store's set-up, and say which promises hold on it
///
/// It exits with 0 only if nothing is unsafe and no promise is in doubt, and otherwise with 78.
#[derive(clap::Args)]
pub struct Args {
    /// Also check this lock
    name: Option<String>,
    /// Print a JSON object
    #[arg(long)]
    json: bool,
}

impl Args {
    pub async fn run(self, store: &Store) -> Outcome {
        let report = doctor::examine(store.url()?, self.name.as_deref()).await?;
        let printed = if self.json { output::print_json(&json(&report)) } else { print(&report) };
        // A reader that leaves early must not turn the verdict into a success.
        if !report.is_safe() {
            return Ok(failure::UNSAFE);
        }
        printed?;
        Ok(0)
    }
}

fn level(level: Level) -> &'static str {
    match level {
        Level::Ok => "ok",
        Level::Warning => "warning",
        Level::Unknown => "unknown",
        Level::Unsafe => "unsafe",
    }
}

fn verdict(report: &Report, promise: Promise) -> &'static str {
    match report.verdict(promise) {
        Verdict::Holds => "holds",
        Verdict::Unknown => "unknown",
        Verdict::Fails => "fails",
    }
}

fn print(report: &Report) -> io::Result<()> {
    output::print_table(report.findings.iter().flat_map(|finding| {
        let found = [level(finding.level).into(), finding.check.into(), finding.detail.clone()];
        let fix = finding.fix.iter().map(|fix| ["".into(), "".into(), format!("fix: {fix}")]);
        [found].into_iter().chain(fix)
    }))?;
    output::print("\nOn this store:")?;
    let verdicts = Promise::ALL.map(|it| [verdict(report, it).to_owned(), it.to_string()]);
    output::print_table(verdicts.into_iter())
}

fn json(report: &Report) -> Value {
    let findings = report.findings.iter().map(|finding| {
        json!({
            "check": finding.check,
            "level": level(finding.level),
            "detail": finding.detail,
            "fix": finding.fix,
        })
    });
    let promises =
        Promise::ALL.map(|it| json!({ "promise": it.to_string(), "verdict": verdict(report, it) }));
    json!({ "safe": report.is_safe(), "findings": Value::from_iter(findings), "promises": promises })
}
