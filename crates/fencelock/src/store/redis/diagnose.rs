//! The doctor's checks of Redis servers.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use futures_util::future::join_all;
use redis::Value;

use super::config::{Config, Shape};
use super::facts::{self, Probe};
use super::link;
use super::router::{Router, Topology};
use super::wire::Wire;
use crate::address::Endpoint;
use crate::doctor::Promise::{Exclusion, Fairness, RisingTokens};
use crate::doctor::{Finding, Level};
use crate::name::Name;
use crate::{ErrorKind, Result};

const ALLOW_INFO: &str = "allow INFO for this user";

/// A server that answered.
struct Patient<'a> {
    config: &'a Config,
    wire: Wire,
    probe: Probe,
    round_trip: Duration,
    /// Its clock, and how many seconds that is ahead of ours.
    clock: Option<(u64, f64)>,
}

async fn admit<'a>(config: &'a Config, endpoint: &Endpoint) -> Result<Patient<'a>> {
    let wire = Wire::open(&config.dialer, endpoint, config.context.timeout, None).await?;
    let probe = link::probe(&wire, config).await?;
    let (sent, ours) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
    let time = wire.query::<(u64, u32)>(&mut redis::cmd("TIME")).await.ok();
    let round_trip = sent.elapsed();
    let ahead = |(seconds, micros)| {
        (
            seconds,
            Duration::new(seconds, micros * 1000).as_secs_f64()
                - (ours + round_trip / 2).as_secs_f64(),
        )
    };
    Ok(Patient { config, wire, probe, round_trip, clock: time.map(ahead) })
}

pub(super) async fn topology(router: &Router, name: Option<&Name>) -> Vec<Finding> {
    let config = &*router.config;
    let primaries = match router.primaries().await {
        Ok(primaries) => primaries,
        Err(error) => return vec![Finding::unreachable(&error)],
    };
    let (mut findings, mut known, mut home) = (Vec::new(), 0, primaries.first().cloned());
    match &router.topology {
        Topology::Plain(_) => {}
        Topology::Sentinel(sentinels) => {
            if let Some(view) = sentinels.chart.peek() {
                known = view.replicas.len();
                let detail = format!("{} of {} Sentinels answered", view.answered, view.sentinels);
                findings.push(match view.answered == view.sentinels && view.sentinels >= 3 {
                    true => Finding::ok("sentinels", detail),
                    false => Finding::warning(
                        "sentinels",
                        detail,
                        "run three or more, all within this client's reach",
                    ),
                });
            }
        }
        Topology::Cluster(cluster) => {
            let slots = cluster.chart.peek().zip(name);
            home =
                slots.and_then(|(slots, name)| slots.owner(config.keys.slot(name)).ok().cloned());
        }
    }
    let patients = examine(config, &primaries, known, &mut findings).await;
    if let (Some(name), Some(patient)) =
        (name, patients.iter().find(|one| Some(&one.wire.endpoint) == home.as_ref()))
    {
        findings.push(patient.key(name).await);
    }
    findings
}

pub(super) async fn redlock(nodes: &[Arc<Router>], name: Option<&Name>) -> Vec<Finding> {
    let config = &*nodes[0].config;
    let endpoints: Vec<Endpoint> = join_all(nodes.iter().map(|node| node.primaries()))
        .await
        .into_iter()
        .flatten()
        .flatten()
        .collect();
    let mut findings = Vec::new();
    let patients = examine(config, &endpoints, 0, &mut findings).await;
    if patients.len() > nodes.len() / 2 {
        // A majority is enough to lock.
        let unreachable = findings.iter_mut().filter(|found| found.check == "reachability");
        unreachable.for_each(|found| found.level = found.level.min(Level::Warning));
    } else if patients.is_empty() {
        return findings;
    }
    let pairs = || {
        patients.iter().enumerate().flat_map(|(at, a)| patients[..at].iter().map(move |b| (b, a)))
    };
    let same = |field| {
        let (a, b) = pairs().find(|(a, b)| {
            a.probe.get::<String>(field).is_some_and(|value| b.probe.get(field) == Some(value))
        })?;
        Some(format!("{} and {}", a.wire.endpoint, b.wire.endpoint))
    };
    let neighbours = pairs().find(|(a, b)| a.wire.endpoint.host == b.wire.endpoint.host);
    let fix = "give Redlock primaries that share no process, replication or machine";
    findings.push(match (same("run_id"), same("master_replid"), neighbours) {
        (Some(pair), ..) => {
            Finding::unsafe_("independence", pair + " are one server", fix).affecting(&[Exclusion])
        }
        (_, Some(pair), _) => {
            Finding::unsafe_("independence", pair + " share their data by replication", fix)
                .affecting(&[Exclusion])
        }
        _ if patients.iter().any(|one| one.probe.get::<String>("run_id").is_none()) => {
            Finding::unknown("independence", "a node does not tell its run id", ALLOW_INFO)
                .affecting(&[Exclusion])
        }
        (.., Some((a, _))) => Finding::warning(
            "independence",
            format_args!("several nodes are on {}", a.wire.endpoint.host),
            fix,
        ),
        _ => Finding::ok("independence", "the nodes are separate primaries"),
    });
    findings
        .push(Finding::ok("queue", "Redlock has no queue, so waiters race").affecting(&[Fairness]));
    if let Some(name) = name {
        findings.extend(join_all(patients.iter().map(|patient| patient.key(name))).await);
    }
    findings
}

/// Checks each primary, and the clocks of all of them and their replicas.
async fn examine<'a>(
    config: &'a Config,
    primaries: &[Endpoint],
    known: usize,
    findings: &mut Vec<Finding>,
) -> Vec<Patient<'a>> {
    let mut patients = Vec::new();
    for admitted in join_all(primaries.iter().map(|primary| admit(config, primary))).await {
        match admitted {
            Ok(patient) => {
                findings.extend(patient.findings(known).await);
                patients.push(patient);
            }
            Err(error) => findings.push(Finding::unreachable(&error)),
        }
    }
    let replicas =
        patients.iter().filter_map(|patient| facts::replicas(patient.probe.info.as_ref()?));
    let replicas: Vec<Endpoint> =
        replicas.flatten().filter_map(|replica| replica.endpoint).collect();
    let replicas = join_all(replicas.iter().map(|replica| admit(config, replica))).await;
    let all = patients.iter().map(Some).chain(replicas.iter().map(|replica| replica.as_ref().ok()));
    let clocks: Vec<Option<f64>> = all.map(|patient| Some(patient?.clock?.1)).collect();
    if clocks.len() > 1 {
        let read = || clocks.iter().flatten().copied();
        let spread = read().fold(f64::MIN, f64::max) - read().fold(f64::MAX, f64::min);
        let (detail, fix) = (
            format!("the nodes' clocks are up to {spread:.3} s apart"),
            "keep the nodes' clocks in step, with NTP",
        );
        findings.push(match config.shape {
            // Each Redlock node times its own leases. A replica is given its primary's deadlines.
            _ if spread > config.context.lease.as_secs_f64() / 20.0 => match config.shape
                == Shape::Redlock
                || replicas.is_empty()
            {
                true => Finding::warning("clocks", detail, fix),
                false => {
                    Finding::unsafe_("clocks", detail + ", so a failover can end leases early", fix)
                        .affecting(&[Exclusion, RisingTokens])
                }
            },
            _ if clocks.contains(&None) => Finding::unknown(
                "clocks",
                "a node's clock could not be read",
                "allow TIME, and let this client reach the replicas",
            ),
            _ => Finding::ok("clocks", detail),
        });
    }
    patients
}

impl Patient<'_> {
    async fn findings(&self, known: usize) -> Vec<Finding> {
        let (endpoint, probe) = (&self.wire.endpoint, &self.probe);
        let version =
            probe.get::<String>("valkey_version").map(|version| format!("Valkey {version}"));
        let version =
            version.or_else(|| Some(format!("Redis {}", probe.get::<String>("redis_version")?)));
        let mut findings = vec![
            match (probe.check_identity(self.config, endpoint), version) {
                (Err(error), _) if error.kind() != ErrorKind::UnsafeStore => Finding::unsafe_(
                    "version",
                    error,
                    "use the URL for this topology, and Redis 6.2 or later",
                ),
                (_, Some(version)) => Finding::ok("version", version),
                (_, None) => {
                    Finding::unknown("version", "it does not tell its version", ALLOW_INFO)
                }
            },
            self.restart(),
            self.eviction(),
            self.replication(known),
        ];
        findings.extend(self.failover());
        findings.push(self.slow_commands().await);
        findings
            .iter_mut()
            .for_each(|found| found.detail = format!("{endpoint}: {}", found.detail));
        findings.insert(0, Finding::reached(endpoint, self.round_trip, self.config.context.lease));
        findings
    }

    fn restart(&self) -> Finding {
        let Some(uptime) = self.probe.uptime() else {
            return Finding::unknown("restart", "it does not tell its uptime", ALLOW_INFO)
                .affecting(&[Exclusion]);
        };
        let persistence = if self.probe.get("aof_enabled") == Some(1) { "with" } else { "without" };
        let detail = format!(
            "up for {}, {persistence} an append-only file",
            humantime::format_duration(uptime)
        );
        if self.config.accept.restart {
            let fix =
                "take restart out of `accept`, unless the work is fenced or only saves effort";
            return Finding::unsafe_(
                "restart",
                detail + "; a lock that a restart forgets is granted again at once",
                fix,
            )
            .affecting(&[Exclusion]);
        }
        match uptime < self.config.grace() {
            true => Finding::warning(
                "restart",
                detail + "; it grants nothing yet",
                "wait until the lease and a second have passed",
            ),
            false => Finding::ok("restart", detail + "; a restart is waited out"),
        }
    }

    fn eviction(&self) -> Finding {
        match self.probe.evicts() {
            None => Finding::unknown("eviction", "it does not tell its policy", ALLOW_INFO)
                .affecting(&[Exclusion]),
            Some((false, policy)) => {
                Finding::ok("eviction", format_args!("no key is evicted (policy {policy})"))
            }
            Some((true, policy)) => {
                let evicted: u64 = self.probe.get("evicted_keys").unwrap_or(0);
                let detail =
                    format!("policy {policy} can drop a lock, and has dropped {evicted} keys");
                Finding::unsafe_("eviction", detail, "set maxmemory-policy to noeviction")
                    .affecting(&[Exclusion])
            }
        }
    }

    fn replication(&self, known: usize) -> Finding {
        let Some(replicas) = self.probe.info.as_ref().and_then(facts::replicas) else {
            return Finding::unknown("replication", "it does not tell its replicas", ALLOW_INFO)
                .affecting(&[Exclusion]);
        };
        if self.probe.get::<String>("role").is_some_and(|role| role != "master") {
            return Finding::unsafe_(
                "replication",
                "it is a replica",
                "name its primary in the URL",
            );
        }
        let online = replicas.iter().filter(|replica| replica.online).count();
        let expected = known
            .max(self.config.replicas.unwrap_or(0))
            .max(self.probe.cluster_replicas().unwrap_or(0));
        let lag = replicas.iter().filter_map(|replica| replica.lag).max().unwrap_or(0);
        let detail = format!(
            "a primary with {online} of {} replicas online, {lag} s behind at most",
            expected.max(replicas.len())
        );
        let exposed = expected.max(replicas.len()) > 0;
        match (self.config.accept.failover, self.probe.can_wait) {
            (true, _) if exposed => {
                let fix =
                    "take failover out of `accept`, unless the work is fenced or only saves effort";
                Finding::unsafe_("replication", detail + "; grants do not wait for them", fix)
                    .affecting(&[Exclusion])
            }
            (_, false) => Finding::unsafe_(
                "replication",
                detail + "; WAIT is denied",
                "allow WAIT for this user",
            )
            .affecting(&[Exclusion]),
            _ if online < expected.max(replicas.len()) || lag > 1 => Finding::warning(
                "replication",
                detail,
                "mend or remove the replica: grants and renewals wait for it",
            ),
            _ => Finding::ok("replication", detail),
        }
    }

    /// A promoted replica keeps its old history's end until the backlog has moved past it.
    fn failover(&self) -> Option<Finding> {
        let promoted_at =
            self.probe.get::<i64>("second_repl_offset").filter(|offset| *offset > 0)?;
        (self.probe.get::<i64>("repl_backlog_first_byte_offset")? <= promoted_at).then(|| {
            let fix = "look for losses and fence rejections around the time of the failover";
            Finding::warning(
                "failover",
                "it was promoted from a replica, and little was written since",
                fix,
            )
        })
    }

    async fn slow_commands(&self) -> Finding {
        let Ok(entries) =
            self.wire.query::<Vec<Vec<Value>>>(redis::cmd("SLOWLOG").arg("GET").arg(128)).await
        else {
            return Finding::unknown(
                "slow commands",
                "SLOWLOG is denied",
                "allow SLOWLOG GET, or read it as an administrator",
            );
        };
        let hour_ago = self.clock.map_or(0, |(now, _)| now.saturating_sub(3600)) as i64;
        // Only the command's name is shown: its arguments are somebody's data.
        let recent = entries.iter().filter_map(|entry| match &entry[..] {
            [_, Value::Int(at), Value::Int(micros), Value::Array(command), ..]
                if *at >= hour_ago =>
            {
                Some((
                    Duration::from_micros(*micros as u64),
                    redis::from_redis_value_ref::<String>(command.first()?).ok()?,
                ))
            }
            _ => None,
        });
        match recent.max().filter(|(took, _)| {
            *took > (self.config.context.lease / 20).min(Duration::from_millis(100))
        }) {
            Some((took, command)) => Finding::warning(
                "slow commands",
                format_args!("{command} blocked it for {took:.1?} within the last hour"),
                "see SLOWLOG GET; move slow work elsewhere, as renewals wait behind it",
            ),
            None => {
                Finding::ok("slow commands", "none in the last hour that would delay a renewal")
            }
        }
    }

    /// Runs before anything else touches the key, which would reset its idle time.
    async fn key(&self, name: &Name) -> Finding {
        let key = self.config.keys.lock(name);
        let idle =
            self.wire.query::<Option<u64>>(redis::cmd("OBJECT").arg("IDLETIME").arg(&key)).await;
        let idle =
            idle.ok().flatten().map_or("an unknown time".to_owned(), |idle| format!("{idle} s"));
        let kind = self.wire.query::<String>(redis::cmd("TYPE").arg(&key)).await;
        let about = format!("{}: key {key:?}", self.wire.endpoint);
        match (kind, self.wire.query::<i64>(redis::cmd("PTTL").arg(&key)).await) {
            (_, Ok(-2)) => Finding::ok("key", about + " does not exist"),
            (Ok(kind), Ok(-1)) => Finding::unsafe_(
                "key",
                format_args!("{about} is a {kind} with no TTL, idle for {idle}"),
                "it will never lapse: lock another name, or delete it if it is a stray lock",
            ),
            (Ok(kind), Ok(ttl)) => Finding::ok(
                "key",
                format_args!("{about} is a {kind} with a TTL of {ttl} ms, idle for {idle}"),
            ),
            (Err(error), _) | (_, Err(error)) => {
                Finding::unknown("key", error, "allow TYPE and PTTL on it")
            }
        }
    }
}
