//! The SQL lock stores.

mod doctor;
mod faults;
mod setup;
mod store;

use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use fencelock::Client;
use fencelock::conformance::{Ability, Peer, Suite};
use sqlx::{AssertSqlSafe, Connection, Row, SqliteConnection};
use tempfile::TempDir;
use testbed::{Database, MariaDb, PgBouncer, Postgres, Relay};

use crate::support::relayed_suite;

pub const SECOND: Duration = Duration::from_secs(1);

/// An empty database.
pub struct Db {
    pub url: String,
    /// Unless it is SQLite.
    pub server: Option<Database>,
    dir: Option<TempDir>,
}

impl Db {
    pub fn sqlite() -> Self {
        let dir = TempDir::new().unwrap();
        let url = format!("sqlite:{}/test.db?mode=rwc", dir.path().display());
        Self { url, server: None, dir: Some(dir) }
    }

    pub fn postgres() -> Self {
        Self::on(Postgres::shared().fresh_database())
    }

    pub fn pgbouncer() -> Self {
        static POOLER: LazyLock<PgBouncer> = LazyLock::new(|| {
            // The fence's tests use sqlx's own defaults.
            let ignore = "ignore_startup_parameters = extra_float_digits";
            PgBouncer::builder().config(ignore).start(Postgres::shared())
        });
        let db = Self::postgres();
        Self { url: POOLER.url(db.server()), ..db }
    }

    pub fn mysql() -> Self {
        Self::on(MariaDb::shared().fresh_database())
    }

    pub fn on(database: Database) -> Self {
        Self { url: database.url(), server: Some(database), dir: None }
    }

    pub fn server(&self) -> &Database {
        self.server.as_ref().unwrap()
    }

    pub fn is_postgres(&self) -> bool {
        self.url.starts_with("postgres")
    }

    pub fn file(&self) -> std::path::PathBuf {
        self.dir.as_ref().unwrap().path().join("test.db")
    }

    /// The URL with more options, and a timeout that suits a loaded machine.
    pub fn url_with(&self, options: &str) -> String {
        let glue = if self.url.contains('?') { '&' } else { '?' };
        format!("{}{glue}timeout=20s&{options}", self.url)
    }

    pub async fn client(&self, options: &str) -> Client {
        fencelock::connect(&self.url_with(options)).await.unwrap()
    }

    pub async fn relayed(&self, options: &str) -> (Client, Relay) {
        let relay = Relay::to(self.server().addr());
        let url = relay.reroute(&format!("{}?{options}", self.url));
        (fencelock::connect(&url).await.unwrap(), relay)
    }

    /// Runs statements, for the one cell that they give, if any.
    pub async fn sql(&self, statements: &str) -> String {
        if let Some(server) = &self.server {
            return server.sql(statements).trim().to_owned();
        }
        let mut connection = SqliteConnection::connect(&self.url).await.unwrap();
        let rows =
            sqlx::raw_sql(AssertSqlSafe(statements)).fetch_all(&mut connection).await.unwrap();
        connection.close().await.unwrap();
        rows.first().map(|row| row.get_unchecked(0)).unwrap_or_default()
    }

    pub async fn count(&self, table: &str) -> usize {
        self.sql(&format!("SELECT count(*) FROM {table}")).await.parse().unwrap()
    }

    /// Makes a user who may only read and write `tables`, and gives that user's URL.
    pub fn user_of(&self, tables: &[&str]) -> String {
        let (server, user) = (self.server(), format!("user_{}", fastrand::u32(..)));
        server.sql(&match self.is_postgres() {
            true => format!("CREATE USER {user} PASSWORD 'pw'"),
            false => format!("CREATE USER {user} IDENTIFIED BY 'pw'"),
        });
        for table in tables {
            server.sql(&format!("GRANT SELECT, INSERT, UPDATE, DELETE ON {table} TO {user}"));
        }
        server.url_as(&user, "pw")
    }

    /// Runs one of the schema files that are shipped: `locks` or `fence`.
    pub async fn install(&self, part: &str) {
        let kind = self.url.split(':').next().unwrap();
        let path = format!("{}/schema/{kind}-{part}.sql", env!("CARGO_MANIFEST_DIR"));
        self.sql(&format!("\n{}", std::fs::read_to_string(path).unwrap())).await;
    }
}

/// Makes a test of each function on each kind of [`Db`].
macro_rules! on {
    ($kinds:tt: $($test:ident),+ $(,)?) => { $($crate::sql::on!(@one $test $kinds);)+ };
    (@one $test:ident [$($kind:ident),+]) => {
        mod $test {
            $(#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
            async fn $kind() {
                super::$test($crate::sql::Db::$kind()).await;
            })+
        }
    };
}
pub(crate) use on;

/// A process that runs `test` again, which then finds its part in [`role`].
pub fn rerun(test: &str, role: &[&str]) -> Command {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--exact", test]).env("FENCELOCK_TEST_ROLE", role.join("\n"));
    command
}

pub fn role<const N: usize>() -> Option<[String; N]> {
    let role = std::env::var("FENCELOCK_TEST_ROLE").ok()?;
    role.split('\n').map(String::from).collect::<Vec<_>>().try_into().ok()
}

#[test]
fn sqlite_conforms() {
    let db = Db::sqlite();
    let url = db.url_with("lease=4s");
    let connect = move || {
        let url = url.clone();
        async move { Peer::new(fencelock::connect(&url).await.unwrap()) }
    };
    Suite::new(connect).without(Ability::Severing).run();
}

/// A contended row can stay locked for a second, which leaves a 2 s lease no time on a busy machine.
fn conforms(database: &Database) {
    relayed_suite(format!("{}?lease=4s", database.url()), vec![database.addr()]).run();
}

#[test]
fn postgres_conforms() {
    conforms(Db::postgres().server());
}

#[test]
fn mysql_conforms() {
    conforms(Db::mysql().server());
}

#[test]
fn pgbouncer_conforms() {
    let (db, pooler) = (Db::postgres(), PgBouncer::start(Postgres::shared()));
    relayed_suite(format!("{}?lease=4s", pooler.url(db.server())), vec![pooler.addr()]).run();
}
