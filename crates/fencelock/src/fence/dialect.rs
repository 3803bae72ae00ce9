//! The fence's statements for each database.
//!
//! They are sent as text, so that they pass through a pooler and share a round trip. Names travel
//! in hexadecimal.

use std::time::Duration;

use futures_util::future::BoxFuture;

use crate::store::sql::link::{self, Output};
use crate::store::sql::words::{self, Words};

/// A database that can be fenced: sqlx's `Postgres`, `MySql` or `Sqlite`.
#[expect(private_bounds, reason = "the statements are not part of the interface")]
pub trait Database: sqlx::Database + Dialect {}

/// What a failed statement means to the fence.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fault {
    Fenced,
    NoTable,
    /// Trying again may succeed.
    Conflict,
    /// The wait for a row ran out.
    Blocked,
    Denied,
    Other,
}

pub(super) trait Dialect: sqlx::Database {
    const WORDS: &'static Words;
    const BEGIN: &'static str;
    /// Whether the entry can travel with `BEGIN`. Only PostgreSQL's driver rolls back if that fails.
    const ENTERS_AT_BEGIN: bool = false;
    /// Whether the driver rolls back a `BEGIN` that is cancelled.
    const BEGIN_IS_CANCEL_SAFE: bool = true;
    /// What undoes the session settings of [`enter`](Self::enter), if it makes any.
    const RESTORE: Option<&'static str> = None;

    fn run(connection: &mut Self::Connection, sql: String) -> BoxFuture<'_, sqlx::Result<Output>>;

    fn fault(error: &dyn sqlx::error::DatabaseError) -> Fault;

    /// Creates the tables, also when many do at once.
    fn create() -> String;

    /// Raises the marks to `rows` of (name, token, claim), or fails. It waits for `limit` at most,
    /// and has the transaction ended if it is idle for as long.
    fn enter(rows: &str, limit: Duration) -> String;

    /// Inserts `row` of (name, created) unless its name is there.
    fn record(row: &str) -> String;
}

/// A mark that must not be replaced becomes NULL, which the table refuses.
#[cfg(any(feature = "postgres", feature = "sqlite"))]
fn raise_or_fail(rows: &str) -> String {
    format!(
        "INSERT INTO fencelock_marks AS mark (name, token, claim) VALUES {rows} \
         ON CONFLICT (name) DO UPDATE SET claim = excluded.claim, token = CASE \
         WHEN mark.token < excluded.token \
         OR mark.token = excluded.token AND mark.claim = excluded.claim THEN excluded.token END"
    )
}

#[cfg(feature = "postgres")]
impl Database for sqlx::Postgres {}

#[cfg(feature = "postgres")]
impl Dialect for sqlx::Postgres {
    const WORDS: &'static Words = &words::POSTGRES;
    const BEGIN: &'static str = "BEGIN";
    const ENTERS_AT_BEGIN: bool = true;

    fn run(connection: &mut Self::Connection, sql: String) -> BoxFuture<'_, sqlx::Result<Output>> {
        Box::pin(link::run::<Self>(connection, sql, sqlx::postgres::PgQueryResult::rows_affected))
    }

    fn fault(error: &dyn sqlx::error::DatabaseError) -> Fault {
        match error.code().as_deref().unwrap_or_default() {
            "23502" if error.message().contains("token") => Fault::Fenced,
            "42P01" => Fault::NoTable,
            "40001" | "40P01" => Fault::Conflict,
            "55P03" => Fault::Blocked,
            "28000" | "28P01" | "42501" => Fault::Denied,
            _ => Fault::Other,
        }
    }

    fn create() -> String {
        // `IF NOT EXISTS` alone fails when two clients race. The number spells "fencemrk".
        let schema = include_str!("../../schema/postgres-fence.sql");
        format!("DO $$ BEGIN PERFORM pg_advisory_xact_lock(7378424937698914923); END $$; {schema}")
    }

    fn enter(rows: &str, limit: Duration) -> String {
        // The user's own limit on lock waits comes back, and a stricter one on idling stays.
        const IDLE: &str = "'idle_in_transaction_session_timeout'";
        let limit = limit.as_millis();
        format!(
            "SELECT set_config('fencelock.lock_timeout', current_setting('lock_timeout'), true), \
             CASE WHEN current_setting({IDLE})::interval NOT BETWEEN '1ms' AND '{limit}ms' \
             THEN set_config({IDLE}, '{limit}', true) END; \
             SET LOCAL lock_timeout = {limit}; {}; \
             SELECT set_config('lock_timeout', current_setting('fencelock.lock_timeout'), true)",
            raise_or_fail(rows)
        )
    }

    fn record(row: &str) -> String {
        // An error would abort the user's transaction, so the table is looked for beforehand.
        format!(
            "DO $once$ BEGIN IF to_regclass('fencelock_once') IS NULL THEN \
             EXECUTE $create$ {} $create$; END IF; END $once$; \
             INSERT INTO fencelock_once (name, created) VALUES {row} ON CONFLICT DO NOTHING",
            Self::create()
        )
    }
}

#[cfg(feature = "mysql")]
impl Database for sqlx::MySql {}

#[cfg(feature = "mysql")]
impl Dialect for sqlx::MySql {
    const WORDS: &'static Words = &words::MYSQL;
    const BEGIN: &'static str = "BEGIN";
    const BEGIN_IS_CANCEL_SAFE: bool = false;
    const RESTORE: Option<&'static str> = Some(
        "SET wait_timeout = CAST(COALESCE(@fencelock_idle, @@wait_timeout) AS UNSIGNED), \
         innodb_lock_wait_timeout = \
         CAST(COALESCE(@fencelock_wait, @@innodb_lock_wait_timeout) AS UNSIGNED), \
         @fencelock_idle = NULL, @fencelock_wait = NULL",
    );

    fn run(connection: &mut Self::Connection, sql: String) -> BoxFuture<'_, sqlx::Result<Output>> {
        Box::pin(link::run::<Self>(connection, sql, sqlx::mysql::MySqlQueryResult::rows_affected))
    }

    fn fault(error: &dyn sqlx::error::DatabaseError) -> Fault {
        use sqlx::mysql::MySqlDatabaseError;
        match error.try_downcast_ref().map_or(0, MySqlDatabaseError::number) {
            1690 => Fault::Fenced,
            1146 => Fault::NoTable,
            1020 | 1213 | 1412 => Fault::Conflict,
            1205 => Fault::Blocked,
            1044 | 1045 | 1142 | 1143 => Fault::Denied,
            _ => Fault::Other,
        }
    }

    fn create() -> String {
        include_str!("../../schema/mysql-fence.sql").into()
    }

    fn enter(rows: &str, limit: Duration) -> String {
        // Outside strict mode a NULL would be stored as 0, whereas an overflow always fails.
        let limit = limit.as_millis().div_ceil(1000);
        format!(
            "SET @fencelock_idle = @@wait_timeout, @fencelock_wait = @@innodb_lock_wait_timeout, \
             wait_timeout = CAST(LEAST(@@wait_timeout, {limit}) AS UNSIGNED), \
             innodb_lock_wait_timeout = {limit}; \
             INSERT INTO fencelock_marks (name, token, claim) VALUES {rows} \
             ON DUPLICATE KEY UPDATE token = IF(token < VALUES(token) \
             OR token = VALUES(token) AND claim = VALUES(claim), \
             VALUES(token), token + 9223372036854775807), claim = VALUES(claim); \
             SET innodb_lock_wait_timeout = CAST(@fencelock_wait AS UNSIGNED)"
        )
    }

    fn record(row: &str) -> String {
        format!("INSERT IGNORE INTO fencelock_once (name, created) VALUES {row}")
    }
}

#[cfg(feature = "sqlite")]
impl Database for sqlx::Sqlite {}

#[cfg(feature = "sqlite")]
impl Dialect for sqlx::Sqlite {
    const WORDS: &'static Words = &words::SQLITE;
    const BEGIN: &'static str = "BEGIN IMMEDIATE";

    fn run(connection: &mut Self::Connection, sql: String) -> BoxFuture<'_, sqlx::Result<Output>> {
        Box::pin(link::run::<Self>(connection, sql, sqlx::sqlite::SqliteQueryResult::rows_affected))
    }

    fn fault(error: &dyn sqlx::error::DatabaseError) -> Fault {
        let code = error.code().and_then(|code| code.parse::<u32>().ok()).unwrap_or(0);
        match code & 0xff {
            19 if error.message().ends_with("fencelock_marks.token") => Fault::Fenced,
            1 if error.message().starts_with("no such table") => Fault::NoTable,
            5 | 6 => Fault::Conflict,
            3 | 8 => Fault::Denied,
            _ => Fault::Other,
        }
    }

    fn create() -> String {
        include_str!("../../schema/sqlite-fence.sql").into()
    }

    fn enter(rows: &str, _: Duration) -> String {
        raise_or_fail(rows)
    }

    fn record(row: &str) -> String {
        let create = Self::create();
        format!("{create} INSERT OR IGNORE INTO fencelock_once (name, created) VALUES {row}")
    }
}
