//! Throughput as an SVG chart: a panel of bars for each workload that has peers.

use crate::metric::{Metric, format, median, range};
use crate::results::{Outcome, Row};
use crate::workload::Role;

const COLUMNS: usize = 2;
const PANEL_WIDTH: usize = 490;
const LABEL_WIDTH: f64 = 160.0;
const BAR_WIDTH: f64 = 240.0;
const LINE: usize = 18;

pub fn svg(outcomes: &[Outcome]) -> String {
    let panels: Vec<_> = outcomes
        .iter()
        .filter(|outcome| bars(outcome).any(|(row, _)| row.role == Role::Peer))
        .collect();
    let mut body = String::new();
    let mut top = 3 * LINE;
    for band in panels.chunks(COLUMNS) {
        for (column, outcome) in band.iter().enumerate() {
            let left = 12 + column * PANEL_WIDTH;
            body += &format!("<g transform=\"translate({left} {top})\">\n{}</g>\n", panel(outcome));
        }
        top += LINE * (2 + band.iter().map(|outcome| bars(outcome).count()).max().unwrap_or(0));
    }
    let width = COLUMNS * PANEL_WIDTH;
    format!(
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {top}" font-family="sans-serif" font-size="12">
<rect width="100%" height="100%" fill="#fff"/>
<text x="12" y="22" font-size="14">Grants per second: medians, with a line from the lowest round to the highest</text>
{body}</svg>
"##
    )
}

fn bars(outcome: &Outcome) -> impl Iterator<Item = (&Row, &Vec<f64>)> {
    outcome.rows.iter().filter_map(|row| Some((row, row.samples.get(&Metric::GrantsPerSecond)?)))
}

fn panel(outcome: &Outcome) -> String {
    let scale = BAR_WIDTH / bars(outcome).map(|(_, samples)| range(samples).1).fold(1.0, f64::max);
    let mut text = format!("<text font-weight=\"bold\">{}</text>\n", outcome.title);
    for (line, (row, samples)) in (1..).zip(bars(outcome)) {
        let colour = match row.role {
            Role::Subject => "#d9480f",
            Role::Peer => "#4c78a8",
            Role::Baseline => "#adb5bd",
        };
        let (middle, (low, high)) = (median(samples), range(samples));
        let (length, low, high) = (middle * scale, low * scale, high * scale);
        let (y, name, figure) = (line * LINE, &row.contender, format(middle));
        text += &format!(
            r##"<g transform="translate({LABEL_WIDTH} {y})">
<text x="-6" text-anchor="end">{name}</text>
<rect y="-11" width="{length:.1}" height="14" fill="{colour}"/>
<path d="M{low:.1} -4H{high:.1}" stroke="#212529"/>
<text x="{high:.1}" dx="5">{figure}</text>
</g>
"##
        );
    }
    text
}
