//! Redis, in every topology.

mod access;
mod cluster;
mod conformance;
mod doctor;
mod failover;
mod foreign;
mod hazards;
mod network;
mod redlock;
mod waking;

use std::time::Duration;

use fencelock::{Client, Guard};
use testbed::{PATIENCE, Redis, eventually_async};

/// A client of a server that has only just started, with further `&options`.
async fn client(url: &str, options: &str) -> Client {
    fencelock::connect(&format!("{url}?accept=restart{options}")).await.unwrap()
}

async fn hold(client: &Client, name: &str) -> Guard {
    client.lock(name).wait(PATIENCE).await.unwrap()
}

async fn until_waiting(client: &Client, name: &str, waiting: usize) {
    let queued = async || client.status(name).await.is_ok_and(|status| status.waiting == waiting);
    eventually_async(PATIENCE, "the waiters have their places", queued).await;
}

/// How many scripts a server has run.
fn scripts_run(redis: &Redis) -> u64 {
    let stats: String = redis.query(&["INFO", "commandstats"]);
    let calls = |line: &str| {
        line.strip_prefix("cmdstat_eval")?.split(['=', ',']).nth(1)?.parse::<u64>().ok()
    };
    stats.lines().filter_map(calls).sum()
}

fn keys(redis: &Redis) -> Vec<String> {
    let mut keys: Vec<String> = redis.query(&["KEYS", "*"]);
    keys.sort();
    keys
}

/// Waits until `guard` has been renewed since this call.
async fn until_renewed(guard: &Guard) {
    let mut least = guard.valid_for();
    let renewed = async || {
        guard.check().unwrap();
        let left = guard.valid_for();
        left > std::mem::replace(&mut least, left) + Duration::from_millis(1)
    };
    eventually_async(PATIENCE, "the lock is renewed", renewed).await;
}

fn redlock_url(nodes: &[Redis]) -> String {
    let hosts: Vec<String> = nodes.iter().map(|node| node.addr().to_string()).collect();
    format!("redlock://{}", hosts.join(","))
}
