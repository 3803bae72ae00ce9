//! What a server says of itself, and the hazards that follow from it.

use std::time::{Duration, Instant};

use redis::InfoDict;

use super::config::{Config, Shape};
use crate::address::{self, Endpoint};
use crate::{Error, Result};

/// The answers to a probe. A refused command is `None`, and counts against the server.
pub(super) struct Probe {
    pub info: Option<InfoDict>,
    pub can_wait: bool,
    /// On a Cluster, the reply to `CLUSTER NODES`.
    pub nodes: Option<String>,
}

/// One line of `INFO replication` about a replica.
pub(super) struct Replica {
    pub endpoint: Option<Endpoint>,
    pub online: bool,
    pub lag: Option<u64>,
}

pub(super) fn replicas(info: &InfoDict) -> Option<Vec<Replica>> {
    let replica = |index| {
        // A proxy may give the count without the lines, and the count must not shrink for that.
        let line: String = info.get(&format!("slave{index}")).unwrap_or_default();
        let field = |name| line.split(',').find_map(|pair| pair.strip_prefix(name));
        let port = field("port=").and_then(|port| port.parse().ok());
        Replica {
            endpoint: field("ip=")
                .zip(port)
                .map(|(host, port)| Endpoint { host: host.to_owned(), port }),
            online: field("state=").is_none_or(|state| state == "online"),
            lag: field("lag=").and_then(|lag| lag.parse().ok()),
        }
    };
    Some((0..info.get::<usize>("connected_slaves")?).map(replica).collect())
}

/// How many replicas have finished their first sync, and so can acknowledge.
pub(super) fn online_replicas(info: &InfoDict) -> Option<usize> {
    Some(replicas(info)?.iter().filter(|replica| replica.online).count())
}

impl Probe {
    pub fn get<T: redis::FromRedisValue>(&self, field: &str) -> Option<T> {
        self.info.as_ref()?.get(field)
    }

    pub fn uptime(&self) -> Option<Duration> {
        // It is negative after the server's clock was set back.
        self.get::<i64>("uptime_in_seconds")
            .map(|seconds| Duration::from_secs(seconds.max(0) as u64))
    }

    /// Major and minor.
    pub fn version(&self) -> Option<(u32, u32)> {
        let version: String = self.get("redis_version")?;
        let mut parts = version.split('.').map(|part| part.parse().ok());
        parts.next()?.zip(parts.next()?)
    }

    /// Whether memory pressure can drop a lock, with the policy's name.
    pub fn evicts(&self) -> Option<(bool, String)> {
        let policy: String = self.get("maxmemory_policy")?;
        Some((policy != "noeviction" && self.get::<u64>("maxmemory") != Some(0), policy))
    }

    /// The replicas that the Cluster knows for this primary and has not agreed are down.
    pub fn cluster_replicas(&self) -> Option<usize> {
        let rows = || {
            let lines = self.nodes.iter().flat_map(|nodes| nodes.lines());
            lines.map(|line| line.split(' ').collect::<Vec<_>>()).filter(|row| row.len() > 3)
        };
        let flagged = |row: &[&str], flag| row[2].split(',').any(|given| given == flag);
        let myself = rows().find(|row| flagged(row, "myself"))?[0];
        Some(rows().filter(|row| row[3] == myself && !flagged(row, "fail")).count())
    }

    /// Refuses a server that is not what the URL says.
    pub fn check_identity(&self, config: &Config, endpoint: &Endpoint) -> Result<()> {
        let mode = self.get::<String>("redis_mode").or_else(|| self.get("server_mode"));
        let wrong = match (mode.as_deref(), config.shape) {
            (Some("sentinel"), _) => Some("a Sentinel; use redis+sentinel://HOSTS/SERVICE"),
            (Some("cluster"), shape) if shape != Shape::Cluster => {
                Some("a Cluster node; use redis+cluster://")
            }
            _ => None,
        };
        if let Some(wrong) = wrong {
            return Err(address::invalid(format_args!("{endpoint} is {wrong}")));
        }
        if let Some((major, minor)) = self.version().filter(|version| *version < (6, 2)) {
            return Err(Error::unsupported(format_args!(
                "Redis at {endpoint} is version {major}.{minor}; 6.2 or later is needed"
            )));
        }
        let mut memory = config.memory.lock();
        let run_id = self.get::<String>("run_id").filter(|_| config.shape == Shape::Redlock);
        if let Some((other, _)) = memory
            .iter()
            .find(|(other, seen)| *other != endpoint && run_id.is_some() && seen.run_id == run_id)
        {
            return Err(Error::unsafe_store(format_args!(
                "{endpoint} and {other} are one server, which would vote twice"
            )));
        }
        memory.entry(endpoint.clone()).or_default().run_id = run_id;
        Ok(())
    }

    /// One error for all the hazards that are open and not accepted.
    pub fn hazards(&self, config: &Config, endpoint: &Endpoint) -> Option<Error> {
        let accept = config.accept;
        let blind = |field| match self.info {
            Some(_) => format!("its INFO has no {field}"),
            None => "INFO is denied".to_owned(),
        };
        let mut open = Vec::new();
        if !accept.restart && self.uptime().is_none() {
            open.push(("restart", format!("{}, so a restart would pass unseen", blind("uptime"))));
        }
        let unchecked = match self.info.as_ref().and_then(online_replicas) {
            None => Some(blind("replica count")),
            _ if !self.can_wait => Some("WAIT is denied".to_owned()),
            _ if config.shape == Shape::Cluster && self.cluster_replicas().is_none() => {
                Some("CLUSTER NODES is denied".to_owned())
            }
            _ => None,
        };
        if let Some(cause) = unchecked.filter(|_| !accept.failover) {
            open.push((
                "failover",
                format!("{cause}, so a replica could be promoted without the lock"),
            ));
        }
        let eviction = match self.evicts() {
            None => {
                Some(format!("{}, so its eviction policy is unknown", blind("maxmemory_policy")))
            }
            Some((true, policy)) => Some(format!(
                "maxmemory-policy is {policy}, not noeviction, so memory pressure can drop a lock"
            )),
            Some((false, _)) => None,
        };
        open.extend(eviction.filter(|_| !accept.eviction).map(|cause| ("eviction", cause)));

        let (names, causes): (Vec<_>, Vec<_>) = open.into_iter().unzip();
        (!names.is_empty()).then(|| {
            Error::unsafe_store(format_args!(
                "Redis at {endpoint} could admit two holders: {}. Change that on the server; or, if \
                 the work is fenced or only saves effort, add accept={} to the URL",
                causes.join("; "),
                names.join(",")
            ))
            .changed_nothing()
        })
    }
}

/// What a link keeps of its probes.
pub(super) struct Facts {
    pub hazards: Option<Error>,
    pub run_id: Option<String>,
    /// When the restart grace ends.
    pub grants_from: Instant,
    /// How many replicas this server itself gives reason to wait for.
    pub online: usize,
    pub cluster_replicas: usize,
    /// `None` asks for a new probe.
    pub probed: Option<Instant>,
    pub counted: Instant,
}

impl Facts {
    pub fn new(probe: &Probe, config: &Config, endpoint: &Endpoint) -> Self {
        let now = Instant::now();
        let uptime = probe.uptime().filter(|_| !config.accept.restart);
        Self {
            hazards: probe.hazards(config, endpoint),
            run_id: probe.get("run_id"),
            grants_from: now
                + uptime.map_or(Duration::ZERO, |uptime| config.grace().saturating_sub(uptime)),
            online: probe.info.as_ref().and_then(online_replicas).unwrap_or(0),
            cluster_replicas: probe.cluster_replicas().unwrap_or(0),
            probed: Some(now),
            counted: now,
        }
    }
}
