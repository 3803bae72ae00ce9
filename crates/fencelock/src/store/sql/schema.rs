//! Checks that the lock tables are ours and of our format, and creates them if they are missing.

use super::dialect::Dialect;
use super::link::Patient;
use crate::{Error, ErrorKind, Result};

const FORMAT: &str = "1";

const TABLES: [(&str, &[&str]); 3] = [
    ("fencelock_format", &["version"]),
    ("fencelock_locks", &["name", "version", "token", "written", "expires", "ledger"]),
    ("fencelock_tokens", &["slot", "token"]),
];

/// Whether all of the tables are there. It changes nothing.
pub(super) async fn is_complete(dialect: &dyn Dialect, link: &mut Patient<'_>) -> Result<bool> {
    let found = link.run(dialect.words().columns.to_owned()).await?.rows;
    let mut complete = true;
    for (table, expected) in TABLES {
        let columns: Vec<_> =
            found.iter().filter(|row| row[0] == table).map(|row| row[1].as_str()).collect();
        if columns.is_empty() {
            complete = false;
        } else if columns != expected {
            return Err(Error::invalid(format_args!(
                "the table {table} is not fencelock's, as its columns are {columns:?}; \
                 rename it, or use another database"
            )));
        } else if table == "fencelock_format" {
            let query = "SELECT max(version) FROM fencelock_format".to_owned();
            match link.run(query).await?.pop::<String>()?.as_str() {
                FORMAT => {}
                "" => complete = false,
                other => {
                    return Err(Error::unsupported(format_args!(
                        "the lock tables have format {other:?}, and this fencelock knows only \
                         format {FORMAT}; upgrade fencelock"
                    )));
                }
            }
        }
    }
    Ok(complete)
}

pub(super) async fn prepare(dialect: &dyn Dialect, link: &mut Patient<'_>) -> Result<()> {
    if is_complete(dialect, link).await? {
        return Ok(());
    }
    match link.run(dialect.create()).await {
        Err(error) if error.kind() == ErrorKind::Denied => {
            let kind = dialect.words().kind;
            Err(Error::new(
                ErrorKind::Denied,
                format_args!(
                    "{error}; the lock tables are missing or hidden from this user, so have \
                     fencelock's schema/{kind}-locks.sql run, and access to its tables granted"
                ),
            ))
        }
        created => created.map(drop),
    }
}
