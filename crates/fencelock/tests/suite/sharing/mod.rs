//! Names that are shared with the real Redisson and the real redis-py.

mod counterparts;
mod redisson;

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{Receiver, channel};
use std::thread;

use fencelock::blocking::{Client, connect};
use fencelock::{ErrorKind, Revoke};
use redis::Commands;
use testbed::{Cluster, PATIENCE, Redis};

use crate::support::kind;

const HERE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/suite/sharing");

enum Servers {
    Single(Box<Redis>),
    Cluster(Cluster),
}

impl Servers {
    fn owner(&self, name: &str) -> &Redis {
        match self {
            Self::Single(redis) => redis,
            Self::Cluster(cluster) => cluster.owner(name),
        }
    }

    /// Its lease outlasts any test, so a waiter that gets in was not let in by an expiry.
    fn client(&self, options: &str) -> Client {
        let url = match self {
            Self::Single(redis) => redis.url(),
            Self::Cluster(cluster) => cluster.url(),
        };
        connect(&format!("{url}?accept=restart&lease=10m&timeout=30s{options}")).unwrap()
    }
}

/// Another language's client, in a process that answers each line with a line.
struct Foreigner {
    child: Child,
    answers: Receiver<String>,
}

impl Foreigner {
    fn start(command: &mut Command, servers: &Servers) -> Self {
        let shape = if matches!(servers, Servers::Single(_)) { "single" } else { "cluster" };
        let command = command.args([shape, &servers.owner("any").url()]);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let lines = BufReader::new(child.stdout.take().unwrap()).lines();
        let (sender, answers) = channel();
        thread::spawn(move || lines.map_while(Result::ok).try_for_each(|line| sender.send(line)));
        Self { child, answers }
    }

    fn tell(&self, line: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{line}").unwrap();
    }

    #[track_caller]
    fn answer(&self) -> String {
        self.answers.recv_timeout(2 * PATIENCE).expect("an answer from the other client")
    }

    #[track_caller]
    fn ask(&self, line: &str) -> String {
        self.tell(line);
        self.answer()
    }

    #[track_caller]
    fn expect(&self, line: &str, answer: &str) {
        let given = self.ask(line);
        assert!(given.contains(answer), "{line}: {given}");
    }
}

impl Drop for Foreigner {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// Both sides add to one counter by GET and SET, with two threads here so that they take turns.
/// Returns the tokens in the order in which they were used.
fn count_together(servers: &Servers, ours: &Client, theirs: &Foreigner, kind: &str) -> Vec<u64> {
    let name = format!("stock:{kind}");
    let (redis, done) = (servers.owner(&name), AtomicBool::new(false));
    let [counter, tokens] = ["count", "tokens"].map(|ending| format!("{{{name}}}:{ending}"));
    redis.run(&["SET", &counter, "0"]);
    let add = || {
        let (mut data, mut added) = (redis.connection(), 0);
        while !done.load(SeqCst) {
            let guard = ours.lock(&name).wait(PATIENCE).acquire().unwrap();
            let read: u64 = data.get(&counter).unwrap();
            let () = data.rpush(&tokens, guard.token().get()).unwrap();
            let () = data.set(&counter, read + 1).unwrap();
            added += 1;
        }
        added
    };
    let (their_share, our_share) = thread::scope(|scope| {
        let threads = [scope.spawn(add), scope.spawn(add)];
        theirs.tell(&format!("count {kind} {name}"));
        let answer = theirs.answers.recv_timeout(2 * PATIENCE);
        done.store(true, SeqCst);
        (answer, threads.map(|thread| thread.join().unwrap()).iter().sum::<u64>())
    });
    let their_share = their_share.expect("neither side starves the other");
    let their_share: u64 = their_share.parse().expect(&their_share);
    assert_eq!(redis.query::<u64>(&["GET", &counter]), their_share + our_share);
    redis.query(&["LRANGE", &tokens, "0", "-1"])
}

fn shares_with_redis_py(servers: Servers) {
    let mut python = Command::new("/usr/bin/python3");
    let python = Foreigner::start(python.arg(format!("{HERE}/driver.py")), &servers);
    let ours = servers.client("");

    python.expect("try plain job", "true");
    assert_eq!(kind(ours.lock("job").try_now().acquire()), ErrorKind::Busy);
    assert_eq!(ours.status("job").unwrap().holders[0].pid, None);
    // A string with a TTL may as well be a cache entry.
    assert_eq!(kind(ours.revoke("job", Revoke::Now)), ErrorKind::Invalid);
    python.expect("unlock plain job", "true");

    let guard = ours.lock("job").try_now().acquire().unwrap();
    python.expect("try plain job", "false");
    python.expect("query plain job", "WRONGTYPE");
    guard.release().unwrap();
    count_together(&servers, &ours, &python, "plain");
}

#[test]
fn redis_py_shares_a_single_server() {
    shares_with_redis_py(Servers::Single(Redis::start().into()));
}

#[test]
fn redis_py_shares_a_cluster() {
    shares_with_redis_py(Servers::Cluster(Cluster::start()));
}
