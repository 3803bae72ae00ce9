//! PostgreSQL, directly or through a pooler in transaction mode. No call leaves session state.

use std::fmt::Display;
use std::sync::Arc;

use futures_util::future::BoxFuture;
use sqlx::postgres::{PgConnectOptions, PgQueryResult, PgSslMode};
use sqlx::{ConnectOptions, PgConnection, Postgres};

use super::dialect::{Check, Dialect, SILENCE, Swapped};
use super::link::{self, Failure, Link, Output, Patient, garbled};
use super::listener::Listener;
use super::row::Change;
use super::server::{self, Durability, Meaning, Server, Tls};
use super::words::{POSTGRES as WORDS, Words};
use crate::Result;
use crate::address::Address;
use crate::doctor::Finding;
use crate::store::{Context, Store};

/// A user without `pg_monitor` sees each sender's name and slot, but not its state.
const SETTINGS: &str = "SELECT current_setting('server_version_num'), \
    current_setting('server_version'), current_setting('transaction_read_only'), \
    current_setting('fsync'), current_setting('autovacuum'), \
    current_setting('synchronous_standby_names'), \
    (SELECT count(*) FROM pg_class WHERE relpersistence <> 'p' \
     AND oid IN (to_regclass('fencelock_locks'), to_regclass('fencelock_tokens'))), \
    (SELECT count(*) FROM pg_stat_replication \
     WHERE application_name NOT IN ('pg_basebackup', 'pg_receivewal') AND NOT EXISTS \
     (SELECT FROM pg_replication_slots WHERE active_pid = pid AND slot_type = 'logical'))";

pub(in crate::store) fn open(address: &mut Address, context: Context) -> Result<Arc<dyn Store>> {
    let server = Server::take(address, 5432)?;
    let mut options = PgConnectOptions::new_without_pgpass()
        .host(&server.endpoint.host)
        .port(server.endpoint.port)
        .application_name(address.take("application_name")?.as_deref().unwrap_or("fencelock"))
        // PgBouncer turns away a client that sends it.
        .extra_float_digits(None)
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
    if let Some(database) = &server.database {
        options = options.database(database);
    }
    if let Some(tls) = server.tls {
        options = options.ssl_mode(match tls {
            Tls::Off => PgSslMode::Disable,
            Tls::IfOffered => PgSslMode::Prefer,
            Tls::Required => PgSslMode::Require,
            Tls::VerifyAuthority => PgSslMode::VerifyCa,
            Tls::VerifyHost => PgSslMode::VerifyFull,
        });
    }
    if let Some(authority) = &server.authority {
        options = options.ssl_root_cert(authority);
    }
    if let Some((certificate, key)) = &server.identity {
        options = options.ssl_client_cert(certificate).ssl_client_key(key);
    }
    let database = Database {
        // Whatever the default, each statement must see what was committed before it.
        begin: format!(
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL lock_timeout = {};",
            context.timeout.as_millis()
        ),
        listener: Arc::new(Listener::new(options.clone(), context.clone())),
        options,
    };
    Ok(super::open(database, server::FLIGHTS, server.accepted, context))
}

struct Database {
    options: PgConnectOptions,
    begin: String,
    listener: Arc<Listener>,
}

fn failure(error: sqlx::Error) -> Failure {
    // https://www.postgresql.org/docs/current/errcodes-appendix.html
    server::failure(error, |cause| match cause.code().as_deref().unwrap_or_default() {
        "40001" | "40P01" => Meaning::Conflict,
        "28000" | "28P01" | "42501" => Meaning::Denied,
        // PgBouncer has one code for everything.
        "08P01" if cause.message().contains("authentication failed") => Meaning::Denied,
        "3D000" | "3F000" => Meaning::Invalid,
        _ => Meaning::Unavailable,
    })
}

impl Link for PgConnection {
    fn run(&mut self, statements: String) -> BoxFuture<'_, Result<Output, Failure>> {
        Box::pin(async {
            let affected = PgQueryResult::rows_affected;
            let output = link::run::<Postgres>(self, statements, affected).await.map_err(failure);
            if let Err(Failure::Conflict) = output {
                link::run::<Postgres>(self, "ROLLBACK".into(), affected).await.map_err(failure)?;
            }
            output
        })
    }
}

fn array<T, E: Display>(items: &[T], element: impl Fn(&T) -> E) -> String {
    let elements: Vec<_> = items.iter().map(|item| format!("\"{}\"", element(item))).collect();
    format!("'{{{}}}'", elements.join(","))
}

impl Dialect for Database {
    fn words(&self) -> &'static Words {
        &WORDS
    }

    fn connect(&self) -> BoxFuture<'_, Result<Box<dyn Link>, Failure>> {
        Box::pin(async { Ok(Box::new(self.options.connect().await.map_err(failure)?) as _) })
    }

    fn create(&self) -> String {
        // `IF NOT EXISTS` alone fails when two clients race. The number spells "fencelck".
        let schema = include_str!("../../../schema/postgres-locks.sql");
        format!("{} SELECT pg_advisory_xact_lock(7378424937698845547); {schema}", self.begin)
    }

    fn read(&self, keys: &[String], hold: bool) -> String {
        if !hold {
            return format!("{} fencelock_read({})", WORDS.select(), array(keys, String::clone));
        }
        format!(
            "BEGIN; {} SET LOCAL idle_in_transaction_session_timeout = {silence}; \
             SET LOCAL tcp_user_timeout = {silence}; {} FOR UPDATE",
            self.begin,
            WORDS.select_keys("fencelock_locks", keys),
            silence = SILENCE.as_millis(),
        )
    }

    fn swap(&self, changes: &[Change], held: bool) -> String {
        let arguments = [
            array(changes, |change| change.key.clone()),
            array(changes, |change| change.seen),
            array(changes, |change| change.version),
            array(changes, |change| change.read_at.unwrap_or(0)),
            array(changes, |change| change.ttl),
            array(changes, |change| change.ledger.clone()),
            array(changes, |change| change.draws),
            array(changes, |change| change.calls.map(|id| id.to_string()).unwrap_or_default()),
            changes.iter().any(|change| change.durable).to_string(),
        ];
        let call = format!("SELECT fencelock_swap({})", arguments.join(","));
        // Statements that arrive together are one transaction.
        if held { format!("{call}; COMMIT") } else { format!("{}{call}", self.begin) }
    }

    fn swapped(&self, _: &[Change], _: bool, mut output: Output) -> Result<Swapped> {
        let answer: String = output.pop()?;
        let (token, applied) = answer.split_once(' ').ok_or_else(garbled)?;
        Ok(Swapped {
            applied: applied.chars().map(|flag| flag == '1').collect(),
            token: token.parse().map_err(|_| garbled())?,
        })
    }

    fn check<'a>(&'a self, link: &'a mut Patient<'_>) -> BoxFuture<'a, Result<Vec<Check>>> {
        Box::pin(async {
            let row = link.run(SETTINGS.into()).await?.rows.pop().unwrap_or_default();
            let [number, version, read_only, fsync, autovacuum, standbys, unlogged, replicas] =
                <[String; 8]>::try_from(row).map_err(|_| garbled())?;
            let is_supported = number.parse().is_ok_and(|number: u32| number >= 120_000);
            let durability = if unlogged != "0" {
                let fix = "run ALTER TABLE ... SET LOGGED on fencelock_locks and fencelock_tokens";
                Durability::LostWithTheProcess("a lock table is UNLOGGED".into(), fix)
            } else if fsync == "off" {
                Durability::LostWithTheMachine("fsync is off".into(), "set fsync = on")
            } else {
                Durability::Full
            };
            let replication = match (replicas.as_str(), standbys.as_str()) {
                ("0", "") => server::no_replicas(),
                (_, "") => server::lagging_replicas(replicas, "set synchronous_standby_names"),
                ("0", _) => {
                    let detail = "no synchronous standby is connected, so grants hang";
                    let fix = "start one, or empty synchronous_standby_names";
                    (Finding::warning("replication", detail, fix), None)
                }
                _ => {
                    let detail = format!("grants wait for {standbys:?}; promote no other standby");
                    (Finding::ok("replication", detail), None)
                }
            };
            let vacuum = match autovacuum.as_str() {
                "on" => Finding::ok("vacuum", "autovacuum is on"),
                _ => Finding::warning(
                    "vacuum",
                    "autovacuum is off, so the lock table grows with every lock",
                    "set autovacuum = on, or vacuum fencelock_locks every few minutes",
                ),
            };
            Ok(vec![
                server::version(format_args!("PostgreSQL {version}"), is_supported, "12"),
                server::role(read_only == "on"),
                server::durability(durability),
                replication,
                (vacuum, None),
            ])
        })
    }

    fn examine(&self) -> BoxFuture<'_, Vec<Finding>> {
        Box::pin(async {
            vec![match self.listener.subscribe().await {
                Ok(Some(_)) => Finding::ok("pooler", "sessions are direct, so waiters are woken"),
                Ok(None) => Finding::warning(
                    "pooler",
                    "a pooler shares sessions, so LISTEN does not work and waiters poll",
                    "for quicker hand-overs, connect directly or in session mode",
                ),
                Err(error) => Finding::unknown("pooler", error, "check again"),
            }]
        })
    }

    fn listen(&self) {
        self.listener.start();
    }

    fn is_listening(&self) -> bool {
        self.listener.is_listening()
    }
}
