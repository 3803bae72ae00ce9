//! A run's outcome, fault by fault.

use std::collections::BTreeMap;
use std::fmt;

use serde::Serialize;

use crate::check::{Anomaly, Finding};
use crate::history::{Episode, Span, Transfer};

#[derive(Debug, Default, Serialize)]
struct Row {
    injected: usize,
    overlaps: usize,
    falling_tokens: usize,
    excused_overlaps: usize,
    excused_falling_tokens: usize,
    /// Of the faults, how many changed the sum of all accounts.
    unbalanced: usize,
    /// Writes and entries that the bank turned away.
    fenced: usize,
    never_recovered: usize,
    worst_recovery_ms: u128,
}

#[derive(Debug, Serialize)]
pub struct Report {
    grants: usize,
    transfers: usize,
    /// The sum of all accounts at the end, which began as zero.
    money: i64,
    ghosts: usize,
    faults: BTreeMap<String, Row>,
}

fn row<'a>(rows: &'a mut BTreeMap<String, Row>, episode: Option<&Episode>) -> &'a mut Row {
    rows.entry(episode.map_or("none".into(), |episode| episode.fault.to_string())).or_default()
}

impl Report {
    pub fn new(
        spans: &[Span],
        episodes: &[Episode],
        findings: &[Finding],
        money: i64,
        ghosts: usize,
    ) -> Self {
        let mut faults = BTreeMap::new();
        for episode in episodes {
            let row = row(&mut faults, Some(episode));
            row.injected += 1;
            row.unbalanced += usize::from(episode.money != 0);
            row.never_recovered += usize::from(episode.recovery.is_none());
            row.worst_recovery_ms =
                row.worst_recovery_ms.max(episode.recovery.unwrap_or_default().as_millis());
        }
        for finding in findings {
            let row = row(&mut faults, finding.episode);
            *match (finding.anomaly, finding.excused) {
                (Anomaly::Overlap, false) => &mut row.overlaps,
                (Anomaly::Overlap, true) => &mut row.excused_overlaps,
                (Anomaly::FallingToken, false) => &mut row.falling_tokens,
                (Anomaly::FallingToken, true) => &mut row.excused_falling_tokens,
            } += 1;
        }
        let ended = |how| spans.iter().filter(move |span| span.transfer == Some(how));
        for span in ended(Transfer::Fenced) {
            row(&mut faults, episodes.iter().rfind(|episode| episode.began <= span.until))
                .fenced += 1;
        }
        let transfers = ended(Transfer::Committed).count();
        Self { grants: spans.len(), transfers, money, ghosts, faults }
    }

    pub fn passes(&self) -> bool {
        let is_clean = |row: &Row| {
            row.overlaps + row.falling_tokens + row.unbalanced + row.never_recovered == 0
        };
        self.money == 0 && self.ghosts == 0 && self.faults.values().all(is_clean)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "fault                 count  overlaps (excused)  falling tokens (excused)  \
             unbalanced  fenced  worst recovery"
        )?;
        for (fault, row) in &self.faults {
            let overlaps = format!("{} ({})", row.overlaps, row.excused_overlaps);
            let tokens = format!("{} ({})", row.falling_tokens, row.excused_falling_tokens);
            let recovery = match row.never_recovered {
                0 => format!("{} ms", row.worst_recovery_ms),
                _ => "never".to_owned(),
            };
            writeln!(
                f,
                "{fault:<21} {:>5}  {overlaps:>18}  {tokens:>24}  {:>10}  {:>6}  {recovery:>14}",
                row.injected, row.unbalanced, row.fenced
            )?;
        }
        let Self { grants, transfers, money, ghosts, .. } = self;
        let verdict = if self.passes() { "passed" } else { "FAILED" };
        writeln!(
            f,
            "{grants} grants, {transfers} transfers, {money:+} money, {ghosts} ghosts: {verdict}"
        )
    }
}
