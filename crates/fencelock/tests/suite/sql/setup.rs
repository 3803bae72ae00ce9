//! URLs, logins, TLS and the schema.

use fencelock::{ErrorKind, connect};
use futures_util::future::join_all;
use testbed::{Certs, MariaDb, Port, Postgres};

use super::{Db, on};

on!([sqlite, postgres, pgbouncer, mysql]: many_clients_create_the_tables_at_once);
on!([sqlite, postgres, mysql]:
    a_foreign_table_is_refused_and_left_alone,
    a_newer_format_is_refused_and_left_alone,
    names_and_labels_stay_text,
);
on!([postgres, pgbouncer, mysql]: a_wrong_password_is_denied_and_not_shown);
on!([postgres, mysql]: a_user_without_ddl_works_on_the_shipped_schema, other_spellings_reach_the_same_locks);

pub async fn assert_refused(url: &str, kind: ErrorKind, cause: &str) {
    let error = connect(url).await.unwrap_err();
    let text = format!("{error:?}");
    assert!(
        error.kind() == kind && text.contains(cause) && !text.contains("s3cret"),
        "{url}: {text}"
    );
}

async fn assert_works(url: &str) {
    connect(url).await.unwrap().lock("job").await.unwrap().release().await.unwrap();
}

async fn many_clients_create_the_tables_at_once(db: Db) {
    let url = db.url_with("");
    join_all((0..12).map(|_| assert_works(&url))).await;
    assert_eq!(db.count("fencelock_format").await, 1);
}

async fn tables(db: &Db) -> usize {
    db.count(match &db.server {
        None => "sqlite_master WHERE type = 'table'",
        Some(_) if db.is_postgres() => "pg_tables WHERE schemaname = 'public'",
        Some(_) => "information_schema.tables WHERE table_schema = DATABASE()",
    })
    .await
}

async fn a_foreign_table_is_refused_and_left_alone(db: Db) {
    db.sql("CREATE TABLE fencelock_locks (id int); INSERT INTO fencelock_locks VALUES (7)").await;
    assert_refused(&db.url, ErrorKind::Invalid, "fencelock_locks is not fencelock's").await;
    assert_eq!((tables(&db).await, db.count("fencelock_locks").await), (1, 1));
}

async fn a_newer_format_is_refused_and_left_alone(db: Db) {
    db.sql("CREATE TABLE fencelock_format (version int); INSERT INTO fencelock_format VALUES (2)")
        .await;
    assert_refused(&db.url, ErrorKind::Unsupported, "format \"2\"").await;
    assert_eq!((tables(&db).await, db.count("fencelock_format").await), (1, 1));
}

async fn names_and_labels_stay_text(db: Db) {
    let client = db.client("").await;
    for text in ["'; DROP TABLE fencelock_locks; --", r#"\"}',{$1?%20 ;"#, &"🔒".repeat(128)] {
        let _guard = client.lock(text).label(text).await.unwrap();
        let status = client.list(text).await.unwrap().remove(0);
        assert_eq!((&*status.name, status.holders[0].label.as_deref()), (text, Some(text)));
    }
}

async fn a_wrong_password_is_denied_and_not_shown(db: Db) {
    assert_refused(&db.url.replace("sesame", "s3cret"), ErrorKind::Denied, "denied").await;
}

async fn a_user_without_ddl_works_on_the_shipped_schema(db: Db) {
    db.sql("CREATE TABLE other (id int)").await;
    assert_refused(&db.user_of(&["other"]), ErrorKind::Denied, "-locks.sql").await;
    db.install("locks").await;
    assert_works(&db.user_of(&["fencelock_locks", "fencelock_tokens", "fencelock_format"])).await;
}

async fn other_spellings_reach_the_same_locks(db: Db) {
    let _guard = db.client("").await.lock("job").await.unwrap();
    let alias = db.url.replace("postgres:", "PostgreSQL:").replace("mysql:", "mariadb:");
    let client = connect(&format!(" {alias}/?SSL-Mode=Disabled\n")).await.unwrap();
    assert!(client.status("job").await.unwrap().is_held());
    assert_refused(&format!("{}x", db.url), ErrorKind::Invalid, "database").await;
}

#[tokio::test]
async fn bad_urls_and_dead_servers_each_have_their_error() {
    let port = Port::reserve();
    for scheme in ["postgres", "mysql"] {
        let url = format!("{scheme}://user:s3cret@{}/db", port.addr());
        assert_refused(&url, ErrorKind::Unavailable, "refused").await;
        for (options, cause) in [
            ("sslmode=maybe", "sslmode"),
            ("sslrootcert=/no/such/file", "sslrootcert"),
            ("accept=anything", "accept"),
            ("sslmod=require", "unknown option"),
        ] {
            assert_refused(&format!("{url}?{options}"), ErrorKind::Invalid, cause).await;
        }
    }
    let no_database = format!("mysql://{}", port.addr());
    assert_refused(&no_database, ErrorKind::Invalid, "names no database").await;
}

#[tokio::test]
async fn sqlite_needs_a_database_file() {
    for url in ["sqlite::memory:", "sqlite:", "sqlite:x?mode=memory", "sqlite:file::memory:"] {
        assert_refused(url, ErrorKind::Invalid, "memory").await;
    }
    let db = Db::sqlite();
    let (file, notes) = (db.file(), "These are somebody's notes.\n".repeat(100));
    let url = |path: &std::path::Path| format!("sqlite:{}", path.display());
    assert_refused(&url(file.parent().unwrap()), ErrorKind::Invalid, "is a directory").await;
    assert_refused(&url(&file.join("below")), ErrorKind::Invalid, "does not exist").await;
    std::fs::write(&file, &notes).unwrap();
    assert_refused(&db.url, ErrorKind::Invalid, "not a database").await;
    assert_eq!(std::fs::read_to_string(&file).unwrap(), notes);
}

async fn assert_tls(url: String, certs: &Certs) {
    let (ca, other) = (certs.ca(), Certs::generate());
    assert_works(&format!("{url}?timeout=20s&sslmode=require")).await;
    assert_works(&format!("{url}?timeout=20s&sslrootcert={}", ca.display())).await;
    let untrusted = format!("{url}?timeout=20s&sslrootcert={}", other.ca().display());
    assert_refused(&untrusted, ErrorKind::Unavailable, "certificate").await;
    assert_refused(&format!("{url}?sslmode=disable"), ErrorKind::Denied, "denied").await;
}

#[tokio::test]
async fn postgres_speaks_tls_and_checks_the_server() {
    let certs = Certs::generate();
    let server = Postgres::builder().tls(&certs).start();
    assert_tls(server.url(), &certs).await;
    let plain = format!("{}?sslmode=require", Postgres::shared().url());
    assert_refused(&plain, ErrorKind::Unavailable, "TLS").await;
}

#[tokio::test]
async fn mysql_speaks_tls_and_checks_the_server() {
    let certs = Certs::generate();
    let server = MariaDb::builder().tls(&certs).start();
    assert_tls(server.url(), &certs).await;
}
