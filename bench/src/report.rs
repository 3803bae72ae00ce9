//! The results as Markdown.

use std::collections::BTreeSet;

use crate::metric::{Metric, format, median, range};
use crate::results::{Outcome, Row};
use crate::target::{Finding, Verdict};

pub fn markdown(outcomes: &[Outcome]) -> String {
    let mut text = format!("## Ratios and targets\n\n{}", summary(outcomes));
    for outcome in outcomes {
        text += &format!(
            "\n## {} (`{}`)\n\n{}",
            outcome.title,
            outcome.workload,
            details(&outcome.rows)
        );
    }
    text
}

fn summary(outcomes: &[Outcome]) -> String {
    let header = ["Workload", "Metric", "fencelock", "Against", "Times better", "Target", "Met"];
    let mut lines = Vec::new();
    for outcome in outcomes {
        for verdict in &outcome.verdicts {
            lines.extend(
                verdict.findings.iter().map(|finding| summary_line(outcome, verdict, finding)),
            );
        }
    }
    table(header.map(str::to_owned).to_vec(), lines)
}

fn summary_line(outcome: &Outcome, verdict: &Verdict, finding: &Finding) -> Vec<String> {
    let against = finding.rival.as_ref().zip(finding.theirs).map(|(rival, theirs)| {
        let caveat = if finding.same_run { "" } else { ", in another run" };
        format!("{} ({rival}{caveat})", format(theirs))
    });
    let met = match (finding.met, verdict.met) {
        (None, _) => "",
        (Some(true), _) => "yes",
        (Some(false), Some(true)) => "no, but its alternative is",
        (Some(false), _) => "**no**",
    };
    vec![
        format!("`{}`", outcome.workload),
        finding.metric.label().to_owned(),
        format(finding.ours),
        against.unwrap_or_default(),
        finding.ratio.map(format).unwrap_or_default(),
        finding.goal.clone().unwrap_or_default(),
        met.to_owned(),
    ]
}

fn details(rows: &[Row]) -> String {
    let metrics: BTreeSet<Metric> =
        rows.iter().flat_map(|row| row.samples.keys().copied()).collect();
    let header = ["Contender"].into_iter().chain(metrics.iter().map(|metric| metric.label()));
    let line = |row: &Row| {
        let cell = |metric| {
            row.samples.get(metric).map(|samples| with_spread(samples)).unwrap_or_default()
        };
        [row.contender.clone()].into_iter().chain(metrics.iter().map(cell)).collect()
    };
    let mut text = table(header.map(str::to_owned).collect(), rows.iter().map(line).collect());
    for row in rows {
        if let Some(failure) = &row.failure {
            text += &format!("\n**{} failed:** {failure}\n", row.contender);
        }
    }
    text
}

/// The median, and half of the range as a share of it.
fn with_spread(samples: &[f64]) -> String {
    let (middle, (low, high)) = (median(samples), range(samples));
    if low == high || middle == 0.0 {
        return format(middle);
    }
    format!("{} ±{:.0}%", format(middle), 50.0 * (high - low) / middle)
}

fn table(header: Vec<String>, lines: Vec<Vec<String>>) -> String {
    let width = |column: usize| {
        lines.iter().chain([&header]).map(|line| line[column].chars().count()).max()
    };
    let widths: Vec<_> = (0..header.len()).filter_map(width).collect();
    let rule = widths.iter().map(|&width| "-".repeat(width)).collect();
    let render = |line: &Vec<String>| {
        let cells: Vec<_> =
            line.iter().zip(&widths).map(|(cell, &width)| format!("{cell:width$}")).collect();
        format!("| {} |\n", cells.join(" | "))
    };
    [&header, &rule].into_iter().chain(&lines).map(render).collect()
}
