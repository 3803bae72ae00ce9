//! A swap as plain statements, for the databases that get no stored function. Their number does
//! not depend on the number of changes.

use std::collections::HashMap;

use super::dialect::Swapped;
use super::link::{Output, garbled};
use super::row::{ABSENT, Change};
use super::words::Words;
use crate::Result;

pub(super) struct Script {
    pub words: &'static Words,
    /// `fencelock_locks`, to be searched by its key alone.
    pub table: &'static str,
    pub delete: &'static str,
    pub for_update: &'static str,
    /// What makes an `INSERT` pass over a name that has a row.
    pub unless_present: &'static str,
    /// Statements that draw a block of so many tokens, if any row meets the condition, and write
    /// the first to those rows.
    pub draw: fn(block: u32, granted: &str) -> String,
}

/// Whether the swap is one statement, which needs no transaction and tells by its count of rows.
pub(super) fn is_single(changes: &[Change], held: bool) -> bool {
    !held && matches!(changes, [change] if change.draws == 0 && change.seen != ABSENT)
}

fn join(changes: &[&Change], each: impl Fn(&Change) -> String) -> String {
    changes.iter().map(|change| each(change)).collect::<Vec<_>>().join(",")
}

impl Script {
    /// The statements between the start of the transaction and its commit, each with its `;`.
    pub fn body(&self, changes: &[Change], held: bool) -> String {
        let Self { words, table, delete, for_update, unless_present, draw } = self;
        let Words { now, key, .. } = words;
        let those = |test: fn(&Change) -> bool| -> Vec<_> {
            changes.iter().filter(|change| test(change)).collect()
        };
        let name = |change: &Change| words.bytes(&change.key);
        // Versions are random, so no row has another name's. Pairs joined by OR plan far slower.
        let with_versions = |changes: &[&Change], version: fn(&Change) -> i64| {
            let versions = join(changes, |change| version(change).to_string());
            format!("name IN ({}) AND version IN ({versions})", join(changes, name))
        };
        let guessed = changes.iter().any(|change| change.read_at.is_none());
        let live = if guessed { format!(" AND expires > {now}") } else { String::new() };
        let as_seen = |changes: &[&Change]| with_versions(changes, |change| change.seen) + &live;
        let as_written = |changes: &[&Change]| with_versions(changes, |change| change.version);
        let values = |change: &Change| {
            let written = change.read_at.map_or(now.to_string(), |time| time.to_string());
            let expires = format!("{written} + {}", change.ttl);
            [change.version.to_string(), written, expires, format!("'{}'", change.ledger)]
        };
        let single = is_single(changes, held);
        let mut body = String::new();

        let deleted = those(|change| change.ledger.is_empty());
        if !deleted.is_empty() {
            let rows = as_seen(&deleted);
            if !single {
                body += &format!("SELECT {key}, 0 FROM {table} WHERE {rows}{for_update};");
            }
            body += &format!("{delete} WHERE {rows};");
        }
        let updated = those(|change| change.seen != ABSENT && !change.ledger.is_empty());
        if !updated.is_empty() {
            let rows: Vec<_> =
                updated.iter().map(|change| (name(change), values(change))).collect();
            let [version, written, expires, ledger] = [0, 1, 2, 3].map(|column| {
                let cases =
                    rows.iter().map(|(name, row)| format!("WHEN {name} THEN {} ", row[column]));
                format!("CASE name {}END", cases.collect::<String>())
            });
            body += &format!(
                "UPDATE {table} SET version = {version}, written = {written}, \
                 expires = {expires}, ledger = {ledger} WHERE {};",
                as_seen(&updated)
            );
        }
        let inserted = those(|change| change.seen == ABSENT);
        if !inserted.is_empty() {
            let row =
                |change: &Change| format!("({},0,{})", name(change), values(change).join(","));
            body += &format!(
                "INSERT INTO fencelock_locks (name, token, version, written, expires, ledger) \
                 VALUES {} {unless_present};",
                join(&inserted, row)
            );
        }
        // Only now that the rows are locked is every earlier grant of these names sure to be seen.
        let granted = those(|change| change.draws > 0);
        if let Some(block) = granted.iter().map(|change| change.draws).max() {
            body += &draw(block, &as_written(&granted));
        }
        let kept = those(|change| !change.ledger.is_empty());
        if !single && !kept.is_empty() {
            body += &format!("SELECT {key}, token FROM {table} WHERE {};", as_written(&kept));
        }
        body
    }
}

pub(super) fn swapped(changes: &[Change], held: bool, output: Output) -> Result<Swapped> {
    if is_single(changes, held) {
        return Ok(Swapped { applied: vec![output.affected == 1], token: 0 });
    }
    let token_by_key = |row: Vec<String>| match &row[..] {
        [key, token] => Some((key.to_ascii_lowercase(), token.parse().ok()?)),
        _ => None,
    };
    let tokens: Option<HashMap<String, u64>> = output.rows.into_iter().map(token_by_key).collect();
    let tokens = tokens.ok_or_else(garbled)?;
    let mut granted = changes.iter().filter(|change| change.draws > 0);
    Ok(Swapped {
        applied: changes.iter().map(|change| tokens.contains_key(&change.key)).collect(),
        token: granted.find_map(|change| tokens.get(&change.key).copied()).unwrap_or(0),
    })
}
