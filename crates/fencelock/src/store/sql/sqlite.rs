//! SQLite, for the processes of one host.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::BoxFuture;
use sqlx::sqlite::{SqliteConnectOptions, SqliteQueryResult};
use sqlx::{ConnectOptions, Sqlite, SqliteConnection};

use super::dialect::{Check, Dialect, Swapped};
use super::findings::{FORGETS, NEVER};
use super::link::{self, Failure, Link, Output, Patient};
use super::row::Change;
use super::script::{self, Script};
use super::words::{SQLITE as WORDS, Words};
use crate::address::{self, Address};
use crate::doctor::Finding;
use crate::store::{Context, Store};
use crate::{Error, Result};

const SCRIPT: Script = Script {
    words: &WORDS,
    table: "fencelock_locks",
    delete: "DELETE FROM fencelock_locks",
    for_update: "",
    unless_present: "ON CONFLICT DO NOTHING",
    draw: |block, granted| {
        format!(
            "INSERT INTO fencelock_tokens SELECT 0, {now} + {block} \
             WHERE EXISTS (SELECT 1 FROM fencelock_locks WHERE {granted}) \
             ON CONFLICT DO UPDATE SET token = max(token + {block}, excluded.token);\
             UPDATE fencelock_locks \
             SET token = (SELECT token FROM fencelock_tokens WHERE slot = 0) - {block} + 1 \
             WHERE {granted};",
            now = WORDS.now
        )
    },
};

pub(in crate::store) fn open(address: &mut Address, context: Context) -> Result<Arc<dyn Store>> {
    if address.has_hosts() || address.user.is_some() || address.password.is_some() {
        return Err(address::invalid(
            "sqlite: takes no host or login; write sqlite:relative/path or sqlite:/absolute/path",
        ));
    }
    let mode = address.take("mode")?;
    let path = address.path.trim_start_matches("file:");
    if path.is_empty() || path.eq_ignore_ascii_case(":memory:") || mode.as_deref() == Some("memory")
    {
        return Err(address::invalid(
            "sqlite: needs the path of a file, as a database in memory would exclude nobody; \
             for unit tests, use memory:",
        ));
    }
    if mode.is_some_and(|mode| mode != "rwc") {
        return Err(address::invalid("`mode` can only be rwc"));
    }
    // Later connections must find the same file, wherever the process has moved to.
    let path = std::path::absolute(path).map_err(address::invalid)?;
    Ok(super::open(File(path), 1, Vec::new(), context))
}

struct File(PathBuf);

struct Connection {
    connection: SqliteConnection,
    path: PathBuf,
    inode: Option<(u64, u64)>,
}

fn inode(path: &Path) -> Option<(u64, u64)> {
    fs::metadata(path).ok().map(|file| (file.dev(), file.ino()))
}

fn failure(error: sqlx::Error, path: &Path) -> Failure {
    let Some(cause) = error.as_database_error() else {
        return Error::unavailable(format_args!("{path:?}: {error}")).into();
    };
    let code = cause.code().and_then(|code| code.parse::<u32>().ok()).unwrap_or(0);
    let cause = format!("{path:?}: {}", cause.message());
    // The primary result codes of https://sqlite.org/rescode.html
    Failure::Error(match code & 0xff {
        5 | 15 => return Failure::Conflict,
        3 | 8 => {
            Error::denied(format_args!("{cause}; the file and its directory must be writable"))
        }
        14 if path.is_dir() => address::invalid(format_args!("{path:?} is a directory")),
        14 if !path.parent().is_some_and(Path::is_dir) => {
            address::invalid(format_args!("the directory of {path:?} does not exist"))
        }
        14 => Error::denied(cause),
        11 | 26 => Error::invalid(cause),
        _ => Error::unavailable(cause),
    })
}

impl Link for Connection {
    fn run(&mut self, statements: String) -> BoxFuture<'_, Result<Output, Failure>> {
        Box::pin(async {
            // SQLite would go on with the old file, and newcomers with another.
            if inode(&self.path) != self.inode {
                let moved = format!("{:?} was deleted or replaced", self.path);
                return Err(Error::unavailable(moved).into());
            }
            let (connection, affected) = (&mut self.connection, SqliteQueryResult::rows_affected);
            let output = link::run::<Sqlite>(connection, statements, affected).await;
            let output = output.map_err(|error| failure(error, &self.path));
            if let Err(Failure::Conflict) = output {
                // Outside WAL mode a commit can be busy. With no transaction open, this just fails.
                let _ = link::run::<Sqlite>(connection, "ROLLBACK".into(), affected).await;
            }
            output
        })
    }
}

impl Dialect for File {
    fn words(&self) -> &'static Words {
        &WORDS
    }

    fn connect(&self) -> BoxFuture<'_, Result<Box<dyn Link>, Failure>> {
        let options = SqliteConnectOptions::new()
            .filename(&self.0)
            .create_if_missing(true)
            // SQLite's own waiting backs off to 100 ms, and so favours whoever came last.
            .busy_timeout(Duration::ZERO)
            // Its thread must reach the commit even if nobody takes the rows.
            .row_buffer_size(4096)
            .disable_statement_logging();
        Box::pin(async move {
            let connection = options.connect().await.map_err(|error| failure(error, &self.0))?;
            let (path, inode) = (self.0.clone(), inode(&self.0));
            Ok(Box::new(Connection { connection, path, inode }) as Box<dyn Link>)
        })
    }

    fn create(&self) -> String {
        let schema = include_str!("../../../schema/sqlite-locks.sql");
        format!("PRAGMA journal_mode = WAL; BEGIN IMMEDIATE; {schema} COMMIT")
    }

    fn read(&self, keys: &[String], hold: bool) -> String {
        let begin = if hold { "PRAGMA synchronous = FULL; BEGIN IMMEDIATE;" } else { "" };
        format!("{begin}{}", WORDS.select_keys("fencelock_locks", keys))
    }

    fn swap(&self, changes: &[Change], held: bool) -> String {
        let body = SCRIPT.body(changes, held);
        // A power cut ends every holder too, so only grants need to outlast it: for their tokens.
        let sync = if changes.iter().any(|change| change.draws > 0) { "FULL" } else { "NORMAL" };
        match (held, script::is_single(changes, held)) {
            (true, _) => format!("{body}COMMIT"),
            (_, true) => format!("PRAGMA synchronous = {sync}; {body}"),
            _ => format!("PRAGMA synchronous = {sync}; BEGIN IMMEDIATE; {body}COMMIT"),
        }
    }

    fn swapped(&self, changes: &[Change], held: bool, output: Output) -> Result<Swapped> {
        script::swapped(changes, held, output)
    }

    fn check<'a>(&'a self, link: &'a mut Patient<'_>) -> BoxFuture<'a, Result<Vec<Check>>> {
        Box::pin(async {
            let query = "SELECT sqlite_version(); PRAGMA journal_mode; \
                         SELECT count(*) FROM sqlite_master";
            let mut output = link.run(query.into()).await?;
            let (tables, mode, version): (u64, String, String) =
                (output.pop()?, output.pop()?, output.pop()?);
            let journal = match mode == "wal" || tables == 0 {
                true => Finding::ok("durability", "every grant is synced to the write-ahead log"),
                false => Finding::warning(
                    "durability",
                    format_args!("journal_mode is {mode}, so readers and writers block each other"),
                    "run PRAGMA journal_mode = WAL on the file",
                ),
            };
            let version = Finding::ok("version", format_args!("SQLite {version}"));
            Ok(vec![(version, None), (journal, None), scope(&self.0)])
        })
    }
}

fn scope(path: &Path) -> Check {
    if is_on_network(path) {
        let finding = Finding::unsafe_(
            "scope",
            format_args!("{path:?} is on a network file system, where SQLite cannot exclude"),
            "use a local disk, or for several hosts a store with a server",
        );
        return (finding.affecting(FORGETS), Some(NEVER));
    }
    (Finding::ok("scope", format_args!("{path:?} covers the processes of this host only")), None)
}

#[cfg(target_os = "linux")]
fn is_on_network(path: &Path) -> bool {
    // NFS, SMB, SMB2 and CIFS, as statfs(2) lists them.
    let kinds = [0x6969, 0x517b, 0xfe53_4d42, 0xff53_4d42];
    rustix::fs::statfs(path).is_ok_and(|found| kinds.contains(&(found.f_type as u32)))
}

#[cfg(not(target_os = "linux"))]
fn is_on_network(_: &Path) -> bool {
    false
}
