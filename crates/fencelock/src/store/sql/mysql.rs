//! MySQL and MariaDB.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use sqlx::mysql::{MySqlConnectOptions, MySqlDatabaseError, MySqlQueryResult, MySqlSslMode};
use sqlx::{ConnectOptions, MySql, MySqlConnection};

use super::dialect::{Check, Dialect, SILENCE, Swapped};
use super::findings::{FORGETS, NEVER};
use super::link::{self, Failure, Link, Output, Patient, garbled};
use super::row::Change;
use super::script::{self, Script};
use super::server::{self, Durability, Meaning, Server, Tls};
use super::words::{MYSQL as WORDS, Words};
use crate::address::{self, Address};
use crate::doctor::Finding;
use crate::store::{Context, Store};
use crate::{ErrorKind, Result};

/// The rows of `fencelock_tokens`.
const TOKEN_SLOTS: u32 = 16;
/// Lets a connection idle again, for longer than the pool keeps it.
const AT_EASE: &str = "SET wait_timeout = 600, net_write_timeout = 60";

/// A scan, which the optimiser prefers on a small table, would wait for other names' rows.
const TABLE: &str = "fencelock_locks FORCE INDEX (PRIMARY)";

const SCRIPT: Script = Script {
    words: &WORDS,
    table: TABLE,
    delete: "DELETE fencelock_locks FROM fencelock_locks FORCE INDEX (PRIMARY)",
    for_update: " FOR UPDATE",
    // `INSERT IGNORE` would take a shared lock, and two of those deadlock.
    unless_present: "ON DUPLICATE KEY UPDATE name = name",
    draw: |block, granted| {
        format!(
            "SELECT GREATEST(COALESCE(MAX(token), 0), {now}) INTO @last FROM fencelock_tokens;\
             UPDATE {TABLE} SET token = @last + 1 WHERE {granted};\
             INSERT INTO fencelock_tokens SELECT CONNECTION_ID() % {TOKEN_SLOTS}, @last + {block} \
             FROM DUAL WHERE ROW_COUNT() > 0 \
             ON DUPLICATE KEY UPDATE token = GREATEST(token, @last + {block});",
            now = WORDS.now
        )
    },
};

const SETTINGS: &str = "SELECT VERSION(), @@read_only, @@innodb_flush_log_at_trx_commit, \
    @@log_bin, @@sync_binlog, \
    (SELECT MAX(engine) FROM information_schema.tables WHERE table_schema = DATABASE() \
     AND table_name IN ('fencelock_locks', 'fencelock_tokens') AND engine <> 'InnoDB')";

/// The first statement fails without the `PROCESS` privilege, where the last would just count none.
const REPLICAS: &str = "SELECT 1 FROM information_schema.innodb_metrics LIMIT 1; \
    SHOW GLOBAL STATUS WHERE variable_name IN \
    ('Rpl_semi_sync_master_status', 'Rpl_semi_sync_source_status'); \
    SELECT COUNT(*) FROM information_schema.processlist WHERE command LIKE 'Binlog Dump%'";

pub(in crate::store) fn open(address: &mut Address, context: Context) -> Result<Arc<dyn Store>> {
    let server = Server::take(address, 3306)?;
    let no_database = || address::invalid("it names no database, as mysql://HOST/DATABASE does");
    let mut options = MySqlConnectOptions::new()
        .host(&server.endpoint.host)
        .port(server.endpoint.port)
        .database(server.database.as_ref().ok_or_else(no_database)?)
        .ssl_mode(match server.tls.unwrap_or(Tls::IfOffered) {
            Tls::Off => MySqlSslMode::Disabled,
            Tls::IfOffered => MySqlSslMode::Preferred,
            Tls::Required => MySqlSslMode::Required,
            Tls::VerifyAuthority => MySqlSslMode::VerifyCa,
            Tls::VerifyHost => MySqlSslMode::VerifyIdentity,
        })
        .disable_statement_logging();
    if let Some(socket) = &server.socket {
        options = options.socket(socket);
    }
    if let Some(user) = &address.user {
        options = options.username(user);
    }
    if let Some(password) = &address.password {
        options = options.password(&password.0);
    }
    if let Some(authority) = &server.authority {
        options = options.ssl_ca(authority);
    }
    if let Some((certificate, key)) = &server.identity {
        options = options.ssl_client_cert(certificate).ssl_client_key(key);
    }
    // Each statement must see what was committed before it, and lock no gaps.
    let session = format!(
        "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED; {AT_EASE}, autocommit = 1, \
         completion_type = 0, sql_select_limit = 18446744073709551615, \
         innodb_lock_wait_timeout = {wait}, lock_wait_timeout = {wait}",
        wait = context.timeout.as_secs() + 1
    );
    Ok(super::open(Database { options, session }, server::FLIGHTS, server.accepted, context))
}

struct Database {
    options: MySqlConnectOptions,
    session: String,
}

fn failure(error: sqlx::Error) -> Failure {
    // https://mariadb.com/kb/en/mariadb-error-codes/
    server::failure(error, |cause| {
        match cause.try_downcast_ref::<MySqlDatabaseError>().map_or(0, MySqlDatabaseError::number) {
            1020 | 1213 => Meaning::Conflict,
            1044 | 1045 | 1130 | 1142 | 1143 | 1227 | 1698 | 3159 => Meaning::Denied,
            1049 | 1665 => Meaning::Invalid,
            _ => Meaning::Unavailable,
        }
    })
}

impl Link for MySqlConnection {
    fn run(&mut self, statements: String) -> BoxFuture<'_, Result<Output, Failure>> {
        Box::pin(async {
            let affected = MySqlQueryResult::rows_affected;
            let output = link::run::<MySql>(self, statements, affected).await.map_err(failure);
            if let Err(Failure::Conflict) = output {
                let reset = format!("ROLLBACK; {AT_EASE}");
                link::run::<MySql>(self, reset, affected).await.map_err(failure)?;
            }
            output
        })
    }
}

/// A statement that fails leaves the transaction open too, so every one starts under the limit.
fn begin() -> String {
    let silence = SILENCE.as_secs();
    format!("SET wait_timeout = {silence}, net_write_timeout = {silence}; START TRANSACTION;")
}

impl Dialect for Database {
    fn words(&self) -> &'static Words {
        &WORDS
    }

    fn connect(&self) -> BoxFuture<'_, Result<Box<dyn Link>, Failure>> {
        Box::pin(async {
            let mut connection = self.options.connect().await.map_err(failure)?;
            connection.run(self.session.clone()).await?;
            Ok(Box::new(connection) as _)
        })
    }

    fn create(&self) -> String {
        include_str!("../../../schema/mysql-locks.sql").into()
    }

    fn read(&self, keys: &[String], hold: bool) -> String {
        let query = WORDS.select_keys(TABLE, keys);
        if hold { format!("{}{query} FOR UPDATE", begin()) } else { query }
    }

    fn swap(&self, changes: &[Change], held: bool) -> String {
        let body = SCRIPT.body(changes, held);
        match (held, script::is_single(changes, held)) {
            (true, _) => format!("{body}COMMIT; {AT_EASE}"),
            (_, true) => body,
            _ => format!("{}{body}COMMIT; {AT_EASE}", begin()),
        }
    }

    fn swapped(&self, changes: &[Change], held: bool, output: Output) -> Result<Swapped> {
        script::swapped(changes, held, output)
    }

    fn check<'a>(&'a self, link: &'a mut Patient<'_>) -> BoxFuture<'a, Result<Vec<Check>>> {
        Box::pin(async {
            let row = link.run(SETTINGS.into()).await?.rows.pop().unwrap_or_default();
            let [version, read_only, flush, log_bin, sync_binlog, engine] =
                <[String; 6]>::try_from(row).map_err(|_| garbled())?;
            let is_on = |flag: &str| !matches!(flag, "0" | "OFF");
            let (name, oldest) =
                if version.contains("MariaDB") { ("MariaDB", 10) } else { ("MySQL", 8) };
            let major = version.split('.').next().and_then(|major| major.parse().ok());
            let setting = format!("innodb_flush_log_at_trx_commit is {flush}");
            let fix = "set innodb_flush_log_at_trx_commit = 1";
            let durability = server::durability(match flush.as_str() {
                "0" => Durability::LostWithTheProcess(setting, fix),
                "2" => Durability::LostWithTheMachine(setting, fix),
                _ if is_on(&log_bin) && sync_binlog != "1" => Durability::LostWithTheMachine(
                    format!("sync_binlog is {sync_binlog}"),
                    "set sync_binlog = 1",
                ),
                _ => Durability::Full,
            });
            let mut checks = vec![
                server::version(
                    format!("{name} {version}"),
                    major >= Some(oldest),
                    &oldest.to_string(),
                ),
                server::role(is_on(&read_only)),
                durability,
                if is_on(&log_bin) { replication(link).await? } else { server::no_replicas() },
            ];
            if !engine.is_empty() {
                let detail = format!("a lock table is kept by {engine}, which has no transactions");
                let fix =
                    "run ALTER TABLE ... ENGINE = InnoDB on fencelock_locks and fencelock_tokens";
                checks.push((
                    Finding::unsafe_("engine", detail, fix).affecting(FORGETS),
                    Some(NEVER),
                ));
            }
            Ok(checks)
        })
    }
}

async fn replication(link: &mut Patient<'_>) -> Result<Check> {
    let mut output = match link.run(REPLICAS.into()).await {
        Err(error) if error.kind() == ErrorKind::Denied => {
            let detail = "the binary log is on, and this user cannot see whether replicas follow";
            let finding = Finding::unknown("replication", detail, "grant PROCESS to this user");
            return Ok((finding.affecting(FORGETS), None));
        }
        output => output?,
    };
    let replicas: u64 = output.pop()?;
    let is_semi_synchronous = output.rows.iter().any(|row| row.get(1).is_some_and(|it| it == "ON"));
    Ok(match (replicas, is_semi_synchronous) {
        (0, _) => server::no_replicas(),
        (_, false) => server::lagging_replicas(replicas, "turn on semi-synchronous replication"),
        (_, true) => {
            let detail = "grants wait for a replica, but only until the semi-synchronous timeout";
            let fix = "make that timeout very long, and promote only the most advanced replica";
            (Finding::warning("replication", detail, fix), None)
        }
    })
}
