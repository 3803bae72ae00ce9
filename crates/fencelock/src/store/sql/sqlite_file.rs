//! Opens a SQLite file so that all who have it open share one database.
//!
//! The latest commits are in two *side files*, `-wal` and `-shm`, which SQLite looks for beside the
//! path that it was given. Processes that have one file open with different side files do not see
//! each other's locks, and SQLite does not notice.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use sqlx::sqlite::{SqliteConnectOptions, SqliteQueryResult};
use sqlx::{ConnectOptions, Connection, Sqlite, SqliteConnection};

use super::connection::{self, CONFLICT_BACKOFF, Failure, Output, SqlConnection};
use crate::address;
use crate::store::{ClientId, Context};
use crate::{Error, Result};

/// How long SQLite itself waits for another writer. Its attempts cost far less than ours, which
/// with hundreds of processes would leave no CPU for the one that writes. But its pauses grow, which
/// favours whoever came last, so it is made to start afresh after this time.
const BUSY_WAIT: Duration = Duration::from_millis(100);

type Inode = (u64, u64);

/// A file's inode, and how many hard links it has.
#[cfg(unix)]
fn identify(path: &Path) -> Option<(Inode, u64)> {
    use std::os::unix::fs::MetadataExt;

    fs::metadata(path).ok().map(|file| ((file.dev(), file.ino()), file.nlink()))
}

#[cfg(windows)]
fn identify(path: &Path) -> Option<(Inode, u64)> {
    let file = winapi_util::file::information(&fs::File::open(path).ok()?).ok()?;
    Some(((file.volume_serial_number(), file.file_index()), file.number_of_links()))
}

fn inode(path: &Path) -> Option<Inode> {
    identify(path).map(|(inode, _)| inode)
}

fn with_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

pub(super) struct FileConnection {
    connection: SqliteConnection,
    path: PathBuf,
    side_files: SideFiles,
    open: Arc<OpenFiles>,
}

/// The files that one connection has open.
struct OpenFiles {
    client: ClientId,
    /// A forked child inherits the list of connections, but shares no files with them.
    pid: u32,
    inode: Option<Inode>,
    /// It is set once the connection is known to be in WAL mode.
    side_inodes: OnceLock<[Option<Inode>; 2]>,
    /// Whether the connection has been dropped. If it is the last, SQLite deletes the side files.
    is_closing: AtomicBool,
}

/// The connections of this process. SQLite gives a new one the `-shm` file that the others have open,
/// even if another has taken its place.
static CONNECTIONS: Mutex<Vec<Weak<OpenFiles>>> = Mutex::new(Vec::new());

impl OpenFiles {
    /// Fails if side files that this process has open have been replaced, or if those of `client`
    /// have been deleted. If the connection that has them is closing, the failure is a conflict, so
    /// that the caller tries again once it has closed.
    fn register(
        client: ClientId,
        path: &Path,
        side_files: &SideFiles,
    ) -> Result<Arc<Self>, Failure> {
        let (inode, mut connections) = (inode(path), CONNECTIONS.lock());
        let pid = std::process::id();
        connections.retain(|other| other.upgrade().is_some_and(|other| other.pid == pid));
        for other in connections.iter().filter_map(Weak::upgrade).filter(|it| it.inode == inode) {
            let error = if let Some(side_file) = side_files.replaced_since(&other) {
                replaced(side_file).and("if this error lasts, restart the process")
            } else if other.client == client
                && other.side_inodes.get().is_some()
                && !side_files.exist()
            {
                // As on a full server, the client can go on with the connections that it has.
                Error::unavailable(lost_side_files(path)).overloaded()
            } else {
                continue;
            };
            let is_closing = other.is_closing.load(Ordering::SeqCst);
            return Err(if is_closing { Failure::Conflict } else { error.into() });
        }
        let (side_inodes, is_closing) = (OnceLock::new(), AtomicBool::new(false));
        let open = Arc::new(Self { client, pid, inode, side_inodes, is_closing });
        connections.push(Arc::downgrade(&open));
        Ok(open)
    }
}

fn replaced(path: &Path) -> Error {
    Error::unavailable(format_args!("{path:?} was deleted or replaced"))
}

struct SideFiles([PathBuf; 2]);

impl SideFiles {
    fn inodes(&self) -> [Option<Inode>; 2] {
        self.0.each_ref().map(|path| inode(path))
    }

    fn exist(&self) -> bool {
        !self.inodes().contains(&None)
    }

    /// A side file that exists, but is not the one that is open.
    fn replaced_since(&self, open: &OpenFiles) -> Option<&Path> {
        let is_other = |(path, open): &(&PathBuf, &Option<Inode>)| {
            inode(path).is_some_and(|found| Some(found) != **open)
        };
        self.0.iter().zip(open.side_inodes.get()?).find(is_other).map(|(path, _)| &**path)
    }
}

impl FileConnection {
    pub async fn open(path: &Path, context: &Context) -> Result<Self, Failure> {
        create_if_missing(path);
        // SQLite follows symbolic links before it names the side files.
        let real_path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        check_has_one_name(&real_path)?;
        let side_files = SideFiles(["-wal", "-shm"].map(|it| with_suffix(&real_path, it)));
        let open = OpenFiles::register(context.identity.client, path, &side_files)?;
        // Another process may be about to create the side files. The wait for that ends before the
        // call's own time does, so that the caller hears the reason.
        let deadline = Instant::now() + context.timeout * 3 / 4;
        while !side_files.exist() && is_in_use(path).await? {
            // Outside WAL mode there are no side files, and a writer has a journal instead.
            if with_suffix(&real_path, "-journal").exists() {
                return Err(Failure::Conflict);
            } else if Instant::now() > deadline {
                return Err(Error::unsafe_store(lost_side_files(path)).into());
            }
            CONFLICT_BACKOFF.sleep(1).await;
        }
        // sqlx closes a dropped connection later, on another thread. SQLite drops a collation only
        // then, so this unused one keeps the registration for just as long.
        let registration = open.clone();
        let options = options(path).collation("fencelock", move |a, b| {
            let _ = &registration;
            a.cmp(b)
        });
        let connection = options.connect().await.map_err(|error| failure(error, path))?;
        Ok(Self { connection, path: path.to_owned(), side_files, open })
    }

    async fn send(&mut self, statements: String) -> Result<Output, Failure> {
        send(&mut self.connection, statements).await.map_err(|error| failure(error, &self.path))
    }

    /// Fails if new clients would open other files than this connection has. Returns whether a side
    /// file has been deleted, in which case they are refused and this connection can go on.
    async fn check_files(&mut self) -> Result<bool, Failure> {
        if inode(&self.path) != self.open.inode {
            return Err(replaced(&self.path).into());
        }
        let Some(&side_inodes) = self.open.side_inodes.get() else {
            if self.side_files.exist()
                && self.send("PRAGMA journal_mode".into()).await?.pop::<String>()? == "wal"
            {
                self.open.side_inodes.get_or_init(|| self.side_files.inodes());
            }
            return Ok(false);
        };
        if self.side_files.inodes() == side_inodes {
            return Ok(false);
        }
        self.side_files.replaced_since(&self.open).map_or(Ok(true), |it| Err(replaced(it).into()))
    }
}

impl Drop for FileConnection {
    fn drop(&mut self) {
        self.open.is_closing.store(true, Ordering::SeqCst);
    }
}

impl SqlConnection for FileConnection {
    fn run(&mut self, statements: String) -> BoxFuture<'_, Result<Output, Failure>> {
        Box::pin(async {
            let has_lost_side_file = self.check_files().await?;
            let output = self.send(statements).await;
            if let Err(Failure::Conflict) = output {
                // Outside WAL mode the commit itself can be busy, which leaves the transaction
                // open. If none is open, the ROLLBACK fails harmlessly.
                let _ = self.send("ROLLBACK".into()).await;
            } else if has_lost_side_file {
                // A deleted log ends with the last process that has it open, so its commits are
                // copied to the file at once. Inside a transaction this fails harmlessly.
                let _ = self.send("PRAGMA wal_checkpoint(PASSIVE)".into()).await;
            }
            output
        })
    }
}

fn options(path: &Path) -> SqliteConnectOptions {
    SqliteConnectOptions::new()
        .filename(path)
        .create_if_missing(true)
        .busy_timeout(BUSY_WAIT)
        // sqlx's worker thread must be able to reach the COMMIT even if nobody reads the rows,
        // or the file would stay locked.
        .row_buffer_size(4096)
        .disable_statement_logging()
}

async fn send(connection: &mut SqliteConnection, statements: String) -> sqlx::Result<Output> {
    connection::run::<Sqlite>(connection, statements, SqliteQueryResult::rows_affected).await
}

/// Creates the file with all the permissions that the umask allows, where SQLite would let only its
/// owner write. The side files get the same. If this fails, SQLite reports why.
fn create_if_missing(path: &Path) {
    // Closing a file drops all of this process's locks on it, so no connection may open it before.
    static CREATING: Mutex<()> = Mutex::new(());
    let _creating = CREATING.lock();
    if !path.exists() {
        drop(fs::File::options().create(true).append(true).open(path));
    }
}

/// Whether another connection has the file open in WAL mode, or is writing to it. In exclusive
/// mode SQLite asks for a lock on the file itself before it touches a side file.
async fn is_in_use(path: &Path) -> Result<bool, Failure> {
    let at_once = options(path).busy_timeout(Duration::ZERO);
    let mut connection = at_once.connect().await.map_err(|error| failure(error, path))?;
    let read = "PRAGMA locking_mode = EXCLUSIVE; PRAGMA schema_version";
    let output = send(&mut connection, read.into()).await;
    let _ = connection.close().await;
    match output.map_err(|error| failure(error, path)) {
        Err(Failure::Conflict) => Ok(true),
        output => output.map(|_| false),
    }
}

fn lost_side_files(path: &Path) -> String {
    format!(
        "{path:?} is in use, but its -wal and -shm files are not beside it, so its locks cannot \
         be seen; restart the processes that have it open, let nothing delete those files, and \
         give containers the whole directory"
    )
}

/// Refuses a file that others can reach in another directory or under another name. Side files may
/// be left over there, so it is unsafe even while nobody else has it open.
fn check_has_one_name(path: &Path) -> Result<()> {
    let (fault, cure) = if is_mount_point(path) {
        ("is mounted without its directory", "mount the directory that holds it")
    } else if path.is_file() && identify(path).is_some_and(|(_, links)| links > 1) {
        ("has several hard links", "keep one, and make the others symbolic links")
    } else {
        return Ok(());
    };
    Err(Error::unsafe_store(format_args!(
        "{path:?} {fault}, so its users would not share SQLite's -wal and -shm files, nor see \
         each other's locks; {cure}"
    )))
}

/// Only Linux has this list, and mounts of single files.
fn is_mount_point(path: &Path) -> bool {
    const MOUNT_POINT: usize = 4;
    let escape = |path: String, special: char| {
        path.replace(special, &format!("\\{:03o}", u32::from(special)))
    };
    let escaped = "\\ \t\n".chars().fold(path.to_string_lossy().into_owned(), escape);
    let mounts = fs::read("/proc/self/mountinfo").unwrap_or_default();
    let is_listed = |mount: &str| mount.split(' ').nth(MOUNT_POINT) == Some(&escaped);
    path.is_file() && String::from_utf8_lossy(&mounts).lines().any(is_listed)
}

/// Converts the error of a call, and keeps it as the source.
fn failure(source: sqlx::Error, path: &Path) -> Failure {
    // The primary result codes, from <https://sqlite.org/rescode.html>.
    const PERM: u32 = 3;
    const BUSY: u32 = 5;
    const READONLY: u32 = 8;
    const CORRUPT: u32 = 11;
    const CANTOPEN: u32 = 14;
    const PROTOCOL: u32 = 15;
    const NOTADB: u32 = 26;

    let Some(cause) = source.as_database_error() else {
        return Error::unavailable(format_args!("{path:?}: {source}")).with_source(source).into();
    };
    let extended_code = cause.code().and_then(|code| code.parse::<u32>().ok()).unwrap_or(0);
    let cause = format!("{path:?}: {}", cause.message());
    let error = match extended_code & 0xff {
        BUSY | PROTOCOL => return Failure::Conflict,
        PERM | READONLY => Error::denied(cause).and("the file and its directory must be writable"),
        CANTOPEN if path.is_dir() => address::invalid(format_args!("{path:?} is a directory")),
        CANTOPEN if !path.parent().is_some_and(Path::is_dir) => {
            address::invalid(format_args!("the directory of {path:?} does not exist"))
        }
        CANTOPEN => Error::denied(cause),
        CORRUPT | NOTADB => Error::invalid(cause),
        _ => Error::unavailable(cause),
    };
    error.with_source(source).into()
}
