//! One name is one lock in a SQLite file, however the file is reached.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use fencelock::doctor::{Promise, Verdict, examine};
use fencelock::{ErrorKind, connect};
use sqlx::{Connection, Executor, SqliteConnection};
use testbed::{PATIENCE, eventually_async};
use tokio::io::AsyncReadExt;

use super::Db;
use super::setup::assert_refused;
use crate::support::kind;

fn beside(db: &Db, suffix: &str) -> PathBuf {
    format!("{}{suffix}", db.file().display()).into()
}

fn url(path: &Path) -> String {
    format!("sqlite:{}?timeout=20s", path.display())
}

#[tokio::test]
async fn a_symbolic_link_leads_to_the_same_locks_even_before_the_file_exists() {
    let (db, elsewhere) = (Db::sqlite(), Db::sqlite());
    std::os::unix::fs::symlink(db.file(), elsewhere.file()).unwrap();
    let _guard = elsewhere.client("").await.lock("job").await.unwrap();
    for db in [db, elsewhere].iter() {
        assert_eq!(kind(db.client("").await.lock("job").try_now().await), ErrorKind::Busy);
    }
}

#[tokio::test]
async fn a_file_with_a_second_hard_link_is_refused() {
    let (db, link) = (Db::sqlite(), Db::sqlite());
    let _guard = db.client("").await.lock("job").await.unwrap();
    fs::hard_link(db.file(), link.file()).unwrap();
    assert_refused(&url(&link.file()), ErrorKind::UnsafeStore, "hard links").await;
    let report = examine(&url(&link.file()), None).await.unwrap();
    assert_eq!(report.verdict(Promise::Exclusion), Verdict::Fails);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_in_use_that_has_lost_a_side_file_is_refused_and_its_holder_goes_on() {
    let lose = async |suffixes: &[&str]| {
        let db = Db::sqlite();
        let holder = db.client("").await;
        let guard = holder.lock("job").await.unwrap();
        suffixes.iter().for_each(|suffix| fs::remove_file(beside(&db, suffix)).unwrap());
        assert_refused(&format!("{}&timeout=4s", db.url), ErrorKind::UnsafeStore, "-wal").await;
        let token = guard.token();
        guard.release().await.unwrap();
        // A client that locks again would like a second connection.
        for _ in 0..3 {
            holder.lock("job").await.unwrap().release().await.unwrap();
        }
        holder.close(PATIENCE).await.unwrap();
        drop(holder);
        assert!(db.client("").await.lock("job").await.unwrap().token() > token);
    };
    tokio::join!(lose(&["-wal", "-shm"]), lose(&["-wal"]), lose(&["-shm"]));
}

#[tokio::test]
async fn a_client_follows_side_files_that_another_program_has_made_anew() {
    let db = Db::sqlite();
    let client = db.client("lease=10m").await;
    let _guard = client.lock("job").await.unwrap();
    ["-wal", "-shm"].iter().for_each(|suffix| fs::remove_file(beside(&db, suffix)).unwrap());
    // This call finds the log gone, and saves the claim to the file itself.
    client.status("job").await.unwrap();
    // Connections of one process share their side files, so this takes another.
    let script = "import sqlite3, sys; db = sqlite3.connect(sys.argv[1]); \
                  deleted = db.execute('DELETE FROM fencelock_locks').rowcount; db.commit(); \
                  print(deleted, flush=True); sys.stdin.read()";
    let mut other = tokio::process::Command::new("python3");
    other.args(["-c", script]).arg(db.file()).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut other = other.kill_on_drop(true).spawn().unwrap();
    assert_eq!(other.stdout.as_mut().unwrap().read_u8().await.unwrap(), b'1');
    let is_free = async || client.status("job").await.is_ok_and(|status| !status.is_held());
    eventually_async(PATIENCE, "the client sees the other program's write", is_free).await;
}

#[tokio::test]
async fn a_file_outside_wal_mode_is_shared_with_its_readers() {
    let db = Db::sqlite();
    db.install("locks").await;
    let mut reader = SqliteConnection::connect(&db.url).await.unwrap();
    reader.execute("SELECT * FROM fencelock_locks").await.unwrap();
    let _guard = db.client("").await.lock("job").await.unwrap();
    let rival = connect(&url(&db.file())).await.unwrap();
    assert_eq!(kind(rival.lock("job").try_now().await), ErrorKind::Busy);
}

/// The last connection to close deletes the side files, on a thread of its own.
#[tokio::test(flavor = "multi_thread")]
async fn side_files_that_a_closing_connection_deletes_do_not_count_as_lost() {
    let open_and_close = async |db: Db| {
        for _ in 0..15 {
            let report = examine(&db.url_with(""), None).await.unwrap();
            assert!(report.is_safe(), "{report:#?}");
        }
    };
    futures_util::future::join_all([(); 8].map(|()| open_and_close(Db::sqlite()))).await;
}
