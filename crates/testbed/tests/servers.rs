//! The SQL and ZooKeeper servers start, and no server outlives its test.

use std::io::{BufRead, BufReader};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Command, Stdio};

use testbed::{
    Certs, Clock, Database, Ensemble, MariaDb, PATIENCE, PgBouncer, Postgres, Process, Redis,
    ZooKeeper, eventually,
};

const YEAR: f64 = 365.0 * 86_400.0;

fn check_restarts(server: &Process, main: &Database, fresh: &Database) {
    main.sql("CREATE TABLE t (n INT); INSERT INTO t VALUES (7)");
    assert!(fresh.try_sql("SELECT n FROM t").is_err());
    server.pause();
    server.restart();
    assert_eq!(main.sql("SELECT n, n FROM t"), "7\t7");
    server.restart_empty();
    assert!(main.try_sql("SELECT n FROM t").is_err());
}

fn check_clock(clock: &Clock, database: &Database, now: &str) {
    let read = || database.sql(now).parse::<f64>().unwrap();
    let before = read();
    clock.step(YEAR);
    assert!(read() - before >= YEAR);
}

#[test]
fn postgres_restarts_follows_its_clock_and_is_pooled_under_tls() {
    let (certs, clock) = (Certs::generate(), Clock::offset_by(0.0));
    let postgres = Postgres::builder().tls(&certs).clock(&clock).start();
    let pooler = PgBouncer::builder().tls(&certs).start(&postgres);
    for url in [postgres.url(), pooler.url(&postgres.database())] {
        let url = format!("{url}?sslmode=verify-full&sslrootcert={}", certs.ca().display());
        let psql = Command::new("psql").args([&url, "-XAtc", "SELECT 1"]).output().unwrap();
        assert_eq!(psql.stdout, b"1\n", "{psql:?}");
    }
    check_restarts(&postgres, &postgres.database(), &postgres.fresh_database());
    check_clock(&clock, &postgres.database(), "SELECT extract(epoch FROM now())");
}

#[test]
fn mariadb_restarts_follows_its_clock_and_speaks_tls() {
    let (certs, clock) = (Certs::generate(), Clock::offset_by(0.0));
    let mariadb = MariaDb::builder().tls(&certs).clock(&clock).start();
    let client = Command::new("mariadb")
        .args([
            "--no-defaults",
            "-utester",
            "-psesame",
            "-h127.0.0.1",
            "--ssl-verify-server-cert",
            "-Ne",
            "SELECT 1",
        ])
        .arg(format!("--port={}", mariadb.addr().port()))
        .arg(format!("--ssl-ca={}", certs.ca().display()))
        .output()
        .unwrap();
    assert_eq!(client.stdout, b"1\n", "{client:?}");
    check_restarts(&mariadb, &mariadb.database(), &mariadb.fresh_database());
    check_clock(&clock, &mariadb.database(), "SELECT UNIX_TIMESTAMP()");
}

#[test]
fn zookeeper_serves_alone() {
    assert_eq!(ZooKeeper::start().mode().as_deref(), Some("standalone"));
}

#[test]
fn an_ensemble_replaces_a_dead_leader() {
    let ensemble = Ensemble::start();
    let old = ensemble.leader();
    old.kill();
    assert_ne!(ensemble.leader().addr(), old.addr());
}

/// Runs itself again, as the test process to be killed.
#[test]
fn a_server_outlives_its_thread_but_not_a_killed_test_process() {
    const VICTIM: &str = "TESTBED_VICTIM";
    if std::env::var_os(VICTIM).is_some() {
        let redis = std::thread::spawn(Redis::start).join().unwrap();
        redis.run(&["PING"]);
        redis.pause();
        eprintln!("{} {}", redis.addr(), redis.data_dir().display());
        return std::thread::sleep(PATIENCE);
    }

    let mut victim = Command::new(std::env::current_exe().unwrap())
        .args(["--nocapture", "--exact", std::thread::current().name().unwrap()])
        .env(VICTIM, "1")
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let line = BufReader::new(victim.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    let (addr, dir) = line.split_once(' ').unwrap();
    let remains = || [TcpStream::connect(addr).is_ok(), Path::new(dir).exists()];
    assert_eq!(remains(), [true; 2]);
    victim.kill().unwrap();
    victim.wait().unwrap();
    eventually(PATIENCE, "the clean-up", || remains() == [false; 2]);
}
