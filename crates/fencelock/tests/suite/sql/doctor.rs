//! Each finding, and each refusal, from a server that is set up that way.

use std::process::Command;

use fencelock::ErrorKind;
use fencelock::doctor::{Level, Promise, Report, Verdict, examine};
use testbed::{Clock, MariaDb, PATIENCE, Port, Postgres, eventually_async};

use super::setup::assert_refused;
use super::{Db, on};

on!([sqlite, postgres, mysql]: the_schema_and_the_counter_are_checked);

on!([postgres, mysql]: a_slow_transaction_is_found_or_else_unknown);

async fn report(url: &str) -> Report {
    let glue = if url.contains('?') { '&' } else { '?' };
    examine(&format!("{url}{glue}timeout=20s"), None).await.unwrap()
}

async fn level(url: &str, check: &str) -> Level {
    let report = report(url).await;
    let found = report.findings.iter().find(|finding| finding.check == check);
    let found = found.unwrap_or_else(|| panic!("no {check} in {report:#?}"));
    assert_eq!(found.fix.is_none(), found.level == Level::Ok);
    found.level
}

async fn becomes(url: &str, check: &str, wanted: Level) {
    let what = format!("{check} is {wanted:?}");
    eventually_async(PATIENCE, &what, async || level(url, check).await == wanted).await;
}

async fn assert_safe(url: &str) {
    let report = report(url).await;
    assert!(report.is_safe(), "{report:#?}");
}

async fn assert_refused_unless_accepted(url: &str, hazard: &str) {
    let accept = format!("?accept={hazard}");
    assert_refused(url, ErrorKind::UnsafeStore, &accept).await;
    assert_eq!(report(url).await.verdict(Promise::Exclusion), Verdict::Fails);
    fencelock::connect(&format!("{url}{accept}")).await.unwrap();
}

async fn the_schema_and_the_counter_are_checked(db: Db) {
    db.client("").await;
    for check in ["version", "clock", "schema", "tokens", "permissions"] {
        assert_eq!(level(&db.url, check).await, Level::Ok, "{check}");
    }
    db.sql("UPDATE fencelock_tokens SET token = 8000000000000000").await;
    assert_eq!(level(&db.url, "tokens").await, Level::Warning);
    db.sql("UPDATE fencelock_tokens SET token = 9007199254740992").await;
    assert_eq!(level(&db.url, "tokens").await, Level::Unsafe);
    db.sql("UPDATE fencelock_format SET version = 2").await;
    assert_eq!(level(&db.url, "schema").await, Level::Unsafe);
}

async fn a_slow_transaction_is_found_or_else_unknown(db: Db) {
    use sqlx::{Connection, MySqlConnection, PgConnection};
    let url = format!("{}?lease=1s", db.url);
    drop(db.client("").await.lock("creates the tables").await.unwrap());
    let open = || sqlx::raw_sql("BEGIN; SELECT * FROM fencelock_format");
    let (mut postgres, mut mysql) = (None, None);
    match db.is_postgres() {
        true => {
            _ = open()
                .execute(postgres.insert(PgConnection::connect(&db.url).await.unwrap()))
                .await
                .unwrap()
        }
        false => {
            _ = open()
                .execute(mysql.insert(MySqlConnection::connect(&db.url).await.unwrap()))
                .await
                .unwrap()
        }
    }
    becomes(&url, "slow transactions", Level::Warning).await;
    let user = db.user_of(&["fencelock_locks", "fencelock_tokens", "fencelock_format"]);
    assert_eq!(level(&user, "slow transactions").await, Level::Unknown);
}

#[tokio::test]
async fn a_dead_server_is_unreachable() {
    let port = Port::reserve();
    for scheme in ["postgres", "mysql"] {
        let url = format!("{scheme}://{}/db", port.addr());
        assert_eq!(level(&url, "reachability").await, Level::Unsafe);
    }
}

#[tokio::test]
async fn sqlite_is_safe_and_should_be_in_wal_mode() {
    let db = Db::sqlite();
    assert_safe(&db.url).await;
    let by_hand = Db::sqlite();
    by_hand.install("locks").await;
    assert_eq!(level(&by_hand.url, "durability").await, Level::Warning);
    assert_eq!(level(&by_hand.url, "permissions").await, Level::Ok);
}

#[tokio::test]
async fn a_pooler_is_noticed() {
    assert_eq!(level(&Db::postgres().url, "pooler").await, Level::Ok);
    assert_eq!(level(&Db::pgbouncer().url, "pooler").await, Level::Warning);
    let lifo = testbed::PgBouncer::builder().config("server_round_robin = 0");
    let lifo = lifo.start(Postgres::shared());
    assert_eq!(level(&lifo.url(Db::postgres().server()), "pooler").await, Level::Warning);
}

#[tokio::test]
async fn a_busy_pooler_is_never_taken_for_a_direct_connection() {
    let db = Db::pgbouncer();
    let url = format!("{}?timeout=3s", db.url);
    let examine_often = async |_| {
        for _ in 0..10 {
            let findings = examine(&url, None).await.unwrap().findings;
            assert!(!findings.iter().any(|it| (it.check, it.level) == ("pooler", Level::Ok)));
        }
    };
    futures_util::future::join_all((0..16).map(examine_often)).await;
}

fn set(server: &Postgres, setting: &str) {
    server.database().sql(&format!("ALTER SYSTEM SET {setting}"));
    server.database().sql("SELECT pg_reload_conf()");
}

#[tokio::test]
async fn postgres_settings_are_checked() {
    let clock = Clock::offset_by(0.0);
    let server = Postgres::builder().config("fsync = on").clock(&clock).start();
    let (url, database) = (server.url(), server.database());
    assert_safe(&url).await;
    database.sql("ALTER TABLE fencelock_locks SET UNLOGGED");
    assert_refused_unless_accepted(&url, "restart").await;
    database.sql("ALTER TABLE fencelock_locks SET LOGGED");
    set(&server, "fsync = off");
    becomes(&url, "durability", Level::Unsafe).await;
    set(&server, "autovacuum = off");
    becomes(&url, "vacuum", Level::Warning).await;
    clock.step(120.0);
    assert_eq!(level(&url, "clock").await, Level::Warning);
}

/// A second server, whose data is swapped for a copy of the primary's.
fn standby_of(primary: &Postgres) -> Postgres {
    let script = r#"set -e
        cd "$2"; cp postgresql.conf "$3"; find . -mindepth 1 -delete
        pg_basebackup --host "$1" --port "$4" --username tester --pgdata . \
            --write-recovery-conf --checkpoint fast --no-sync
        cp "$3" postgresql.conf; chown -R --reference . ."#;
    let rules = primary.data_dir().join("pg_hba.conf");
    let more = std::fs::read_to_string(&rules).unwrap() + "local replication all trust\n";
    std::fs::write(rules, more).unwrap();
    primary.database().sql("SELECT pg_reload_conf()");
    let (standby, saved) = (Postgres::start(), tempfile::NamedTempFile::new().unwrap());
    standby.kill();
    let mut copy = Command::new("sh");
    copy.args(["-c", script, "sh"]).args([primary.data_dir(), standby.data_dir()]);
    let output = copy.arg(saved.path()).arg(primary.addr().port().to_string()).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    standby.restart();
    standby
}

#[tokio::test]
async fn postgres_replicas_are_checked_and_a_synchronous_one_keeps_the_lock() {
    let primary = Postgres::start();
    let (db, url) = (Db::on(primary.database()), primary.url());
    db.client("").await;
    let standby = standby_of(&primary);
    becomes(&url, "replication", Level::Unsafe).await;
    assert_refused_unless_accepted(&url, "failover").await;
    assert_refused(&db.user_of(&["fencelock_format"]), ErrorKind::UnsafeStore, "failover").await;
    assert_eq!(level(&standby.url(), "role").await, Level::Unsafe);
    assert_refused(&standby.url(), ErrorKind::Unavailable, "replica").await;

    set(&primary, "synchronous_standby_names = '*'");
    becomes(&url, "replication", Level::Ok).await;
    let guard = db.client("lease=10m").await.lock("job").await.unwrap();
    primary.pause();
    standby.database().sql("SELECT pg_promote()");
    let holders = Db::on(standby.database()).client("").await.status("job").await.unwrap().holders;
    assert_eq!(holders[0].token, Some(guard.token()));

    standby.kill();
    primary.resume();
    eventually_async(PATIENCE, "the missing standby is noticed", async || {
        let findings = examine(&url, None).await.unwrap().findings;
        findings.iter().any(|found| (found.check, found.level) == ("replication", Level::Warning))
    })
    .await;
}

#[tokio::test]
async fn mysql_settings_are_checked() {
    let server = MariaDb::builder().config("innodb-flush-log-at-trx-commit = 1").start();
    let (url, database) = (server.url(), server.database());
    assert_safe(&url).await;
    database.sql("SET GLOBAL innodb_flush_log_at_trx_commit = 0");
    assert_refused_unless_accepted(&url, "restart").await;
    database.sql("SET GLOBAL innodb_flush_log_at_trx_commit = 2");
    assert_eq!(level(&url, "durability").await, Level::Unsafe);
    database.sql("ALTER TABLE fencelock_locks ENGINE = MyISAM");
    assert_eq!(level(&url, "engine").await, Level::Unsafe);
    assert_refused(&url, ErrorKind::UnsafeStore, "MyISAM").await;
    database.sql("SET GLOBAL read_only = ON");
    assert_eq!(level(&url, "role").await, Level::Unsafe);
    assert_refused(&url, ErrorKind::Unavailable, "read-only").await;
}

#[tokio::test]
async fn mariadb_replicas_are_checked() {
    let logging =
        "log-bin = binlog\nserver-id = 7\nsync-binlog = 0\ninnodb-flush-log-at-trx-commit = 1";
    let (primary, replica) = (MariaDb::builder().config(logging).start(), MariaDb::start());
    let (db, url) = (Db::on(primary.database()), primary.url());
    assert_eq!(level(&url, "durability").await, Level::Unsafe);
    db.sql("SET GLOBAL sync_binlog = 1").await;
    assert_safe(&url).await;
    let user = db.user_of(&["fencelock_locks", "fencelock_tokens", "fencelock_format"]);
    assert_eq!(level(&user, "replication").await, Level::Unknown);
    assert_eq!(level(&user, "permissions").await, Level::Ok);

    replica.database().sql(&format!(
        "SET GLOBAL rpl_semi_sync_slave_enabled = ON; CHANGE MASTER TO master_host = '127.0.0.1', \
         master_port = {}, master_user = 'tester', master_password = 'sesame'; START SLAVE",
        primary.addr().port()
    ));
    becomes(&url, "replication", Level::Unsafe).await;
    assert_refused_unless_accepted(&url, "failover").await;
    db.sql("SET GLOBAL rpl_semi_sync_master_enabled = ON").await;
    becomes(&url, "replication", Level::Warning).await;
}
