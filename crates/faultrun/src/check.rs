//! Finds overlapping guards and tokens out of order in a history.

use std::collections::HashMap;

use crate::history::{Episode, Span};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Anomaly {
    Overlap,
    FallingToken,
}

#[derive(Debug)]
pub struct Finding<'a> {
    pub anomaly: Anomaly,
    pub earlier: &'a Span,
    pub later: &'a Span,
    /// The episode that excuses it, or else the last one begun.
    pub episode: Option<&'a Episode>,
    pub excused: bool,
}

/// Of an account's spans so far, the ones to beat: among all, and among the exclusive.
#[derive(Default)]
struct Records<'a> {
    longest: [Option<&'a Span>; 2],
    highest: [Option<&'a Span>; 2],
}

/// `spans` are in order of their start.
pub fn check<'a>(spans: &'a [Span], episodes: &'a [Episode]) -> Vec<Finding<'a>> {
    let (mut accounts, mut findings) = (HashMap::<usize, Records>::new(), Vec::new());
    for span in spans {
        let records = accounts.entry(span.account).or_default();
        let rivals = usize::from(span.shared);
        if let Some(earlier) = records.longest[rivals].filter(|it| it.until > span.from) {
            findings.push(attribute(Anomaly::Overlap, earlier, span, episodes));
        }
        if let Some(earlier) = records.highest[rivals].filter(|it| it.token >= span.token) {
            findings.push(attribute(Anomaly::FallingToken, earlier, span, episodes));
            // One fall is one finding, however long the tokens take to catch up.
            records.highest = [None; 2];
        }
        for kind in 0..2 - rivals {
            if records.longest[kind].is_none_or(|it| it.until < span.until) {
                records.longest[kind] = Some(span);
            }
            if span.token > records.highest[kind].and_then(|it| it.token) {
                records.highest[kind] = Some(span);
            }
        }
    }
    findings
}

fn attribute<'a>(
    anomaly: Anomaly,
    earlier: &'a Span,
    later: &'a Span,
    episodes: &'a [Episode],
) -> Finding<'a> {
    let begun = &episodes[..episodes.partition_point(|episode| episode.began <= later.from)];
    let between = || begun.iter().rev().take_while(|episode| episode.ended >= earlier.from);
    let excuse = match anomaly {
        Anomaly::Overlap => between().find(|episode| episode.excuse.overlap),
        // Two that hold at once can start in either order, so their tokens can seem to fall.
        Anomaly::FallingToken => between()
            .find(|episode| episode.excuse.falling_token)
            .or_else(|| between().find(|it| it.excuse.overlap && later.from <= it.ended)),
    };
    Finding { anomaly, earlier, later, episode: excuse.or(begun.last()), excused: excuse.is_some() }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::fault::Fault;
    use crate::site::Store;

    fn span(from: u64, until: u64, token: u64, shared: bool) -> Span {
        let (from, until) = (Duration::from_secs(from), Duration::from_secs(until));
        Span { from, until, token: Some(token), shared, ..Span::default() }
    }

    fn episode(fault: Fault, began: u64, ended: u64) -> Episode {
        let (began, ended) = (Duration::from_secs(began), Duration::from_secs(ended));
        let excuse = fault.excuse(Store::Redis);
        Episode { fault, excuse, began, healed: began, recovery: None, ended, money: 0 }
    }

    fn found(spans: &[Span], episodes: &[Episode]) -> Vec<(Anomaly, bool)> {
        check(spans, episodes).iter().map(|it| (it.anomaly, it.excused)).collect()
    }

    #[test]
    fn readers_may_overlap_each_other_but_no_writer() {
        let readers = [span(0, 9, 2, true), span(1, 2, 1, true)];
        assert_eq!(found(&readers, &[]), []);
        let with_writer = [&readers[..], &[span(5, 6, 3, false)]].concat();
        assert_eq!(found(&with_writer, &[]), [(Anomaly::Overlap, false)]);
    }

    #[test]
    fn a_repeated_or_lower_token_is_one_finding() {
        for token in [1, 7] {
            let spans =
                [span(0, 1, 7, false), span(2, 3, token, false), span(4, 5, token + 1, false)];
            assert_eq!(found(&spans, &[]), [(Anomaly::FallingToken, false)]);
        }
    }

    #[test]
    fn only_an_excepted_fault_at_that_time_excuses() {
        let spans = [span(10, 14, 1, false), span(12, 13, 2, false)];
        let verdict = |episode| found(&spans, &[episode]);
        assert_eq!(verdict(episode(Fault::ClockAhead, 11, 15)), [(Anomaly::Overlap, true)]);
        assert_eq!(verdict(episode(Fault::ClockAhead, 5, 9)), [(Anomaly::Overlap, false)]);
        assert_eq!(verdict(episode(Fault::RestartEmpty, 11, 15)), [(Anomaly::Overlap, false)]);
    }
}
