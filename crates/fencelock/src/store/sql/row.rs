//! A name's row, and the text in which it keeps the name's [`Ledger`].
//!
//! The text is entries joined by `;`, each of fields joined by spaces. It needs no quoting in SQL.
//! Times count from the row's `written` column, and a token of 0 stands for its `token` column,
//! so that the database can fill in both as it writes.

use std::str::FromStr;

use percent_encoding::{NON_ALPHANUMERIC, percent_decode_str, utf8_percent_encode};

use crate::claim::ClientId;
use crate::store::ledger::{Entry, Ledger, Queued};
use crate::{Error, Mode, Result};

/// The version of a row that does not exist.
pub(super) const ABSENT: i64 = 0;

#[derive(Debug, Default)]
pub(super) struct Row {
    pub version: i64,
    pub ledger: Ledger,
}

/// A write that applies only if the row is still as it was seen.
#[derive(Debug)]
pub(super) struct Change {
    /// The name, in hexadecimal.
    pub key: String,
    pub seen: i64,
    pub version: i64,
    /// When the row was read. If it was only guessed at, the database's time stands in, and the
    /// row must not have expired.
    pub read_at: Option<u64>,
    pub ttl: u64,
    /// Empty to delete the row.
    pub ledger: String,
    /// How many tokens it grants.
    pub draws: u32,
    /// Whether a holder will count on it, so that it must outlast a crash.
    pub durable: bool,
    /// The waiter whose turn has come.
    pub calls: Option<ClientId>,
}

impl Row {
    /// Reads the cells `name` (in hexadecimal), `version`, `token`, `written` and `ledger`.
    pub fn parse(cells: &[String]) -> Result<(String, Self)> {
        let parsed = || {
            let [key, version, token, written, text] = cells else { return None };
            let ledger = decode(text, written.parse().ok()?, token.parse().ok()?)?;
            Some((name_of(key)?, Self { version: version.parse().ok()?, ledger }))
        };
        parsed().ok_or_else(|| {
            let key = cells.first().map_or("", |key| key);
            Error::invalid(format_args!(
                "the row of {:?} in fencelock_locks was not written by fencelock",
                name_of(key).as_deref().unwrap_or(key)
            ))
        })
    }
}

pub(super) fn name_of(key: &str) -> Option<String> {
    String::from_utf8(hex::decode(key).ok()?).ok()
}

pub(super) fn encode(ledger: &Ledger, written: u64) -> String {
    let time = |time: u64| time.wrapping_sub(written) as i64;
    let text = |text| utf8_percent_encode(text, NON_ALPHANUMERIC);
    let mode = |mode| match mode {
        Mode::Exclusive => "x".to_owned(),
        Mode::Shared => "s".to_owned(),
        Mode::Permits(permits) => permits.to_string(),
    };
    let holders = ledger.holders.iter().map(|holder| {
        let Entry { id, token, lease, pid, .. } = holder;
        let state = if holder.revoked { "revoked" } else { "holds" };
        let (mode, since, until) = (mode(holder.mode), time(holder.since), time(holder.until));
        let host = text(&holder.host);
        let label = holder.label.as_ref().map(|label| format!(" {}", text(label)));
        let label = label.unwrap_or_default();
        format!("{state} {id} {mode} {until} {token} {since} {lease} {pid} {host}{label}")
    });
    let queue = ledger.queue.iter().map(|place| {
        let Queued { client, rank, .. } = place;
        let window = place.window.map(|window| format!(" {window}")).unwrap_or_default();
        format!("waits {client} {} {} {rank}{window}", mode(place.mode), time(place.until))
    });
    holders.chain(queue).collect::<Vec<_>>().join(";")
}

fn decode(text: &str, written: u64, latest_token: u64) -> Option<Ledger> {
    fn number<T: FromStr>(field: Option<&str>) -> Option<T> {
        field?.parse().ok()
    }
    let time = |field| written.checked_add_signed(number(field)?);
    let plain = |field| percent_decode_str(field).decode_utf8_lossy().into_owned();
    let mut ledger = Ledger::default();
    for entry in text.split(';') {
        let mut fields = entry.split(' ');
        let (state, id) = (fields.next()?, fields.next()?);
        let mode = match fields.next()? {
            "x" => Mode::Exclusive,
            "s" => Mode::Shared,
            permits => Mode::Permits(permits.parse().ok()?),
        };
        let until = time(fields.next())?;
        match state {
            "holds" | "revoked" => ledger.holders.push(Entry {
                id: id.parse().ok()?,
                mode,
                until,
                revoked: state == "revoked",
                token: number(fields.next())
                    .map(|own| if own == 0 { latest_token } else { own })?,
                since: time(fields.next())?,
                lease: number(fields.next())?,
                pid: number(fields.next())?,
                host: plain(fields.next()?),
                label: fields.next().map(plain),
            }),
            "waits" => ledger.queue.push(Queued {
                client: ClientId(u64::from_str_radix(id, 16).ok()?),
                mode,
                until,
                rank: number(fields.next())?,
                window: number(fields.next()),
            }),
            _ => return None,
        }
    }
    Some(ledger)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_of_format_1_is_read_and_written_unchanged() {
        let text = "revoked 00000000000000010000000000000002 3 900 77 -5 1000 42 web%2D1 a%3B%27;\
                    holds 00000000000000030000000000000004 3 950 78 0 1000 43 b;\
                    waits 0000000000000005 x 20 990;waits 0000000000000006 s 800 995 250";
        let ledger = decode(text, 1000, 78).unwrap();
        let first = &ledger.holders[0];
        assert_eq!((first.since, first.until, first.label.as_deref()), (995, 1900, Some("a;'")));
        assert_eq!((ledger.queue[0].window, ledger.queue[1].window), (None, Some(250)));
        assert_eq!(encode(&ledger, 1000), text);
        assert_eq!(decode(&text.replace(" 78 ", " 0 "), 1000, 78), Some(ledger));
    }
}
