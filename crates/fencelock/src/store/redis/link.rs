//! A checked connection to one primary: it runs scripts, and sees that the replicas have them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use redis::{Cmd, InfoDict, Pipeline, Value};

use super::config::{Config, Shape};
use super::facts::{Facts, Probe, online_replicas};
use super::wire::Wire;
use crate::address::Endpoint;
use crate::{Error, ErrorKind, Result};

/// While a link is in use, its server's settings are read again this often.
const PROBE_AGE: Duration = Duration::from_secs(5);
/// And its replicas are counted this often, which is much cheaper.
const COUNT_AGE: Duration = Duration::from_millis(100);

pub(super) struct Link {
    pub wire: Wire,
    config: Arc<Config>,
    facts: Mutex<Facts>,
}

impl AsRef<Wire> for Link {
    fn as_ref(&self) -> &Wire {
        &self.wire
    }
}

/// The scripts' replies, and whether what they granted or renewed counts.
pub(super) struct Ran {
    pub values: Vec<Value>,
    pub confirmed: Result<()>,
}

fn add_probe(commands: &mut Pipeline, config: &Config) {
    commands.cmd("INFO");
    // Asking for no replica returns at once, and shows whether the command is allowed.
    commands.cmd("WAIT").arg(0).arg(1);
    if config.shape == Shape::Cluster {
        commands.cmd("CLUSTER").arg("NODES");
    }
}

fn read_probe(
    wire: &Wire,
    config: &Config,
    values: &mut impl Iterator<Item = Value>,
) -> Result<Probe> {
    fn allowed<T>(answer: Result<T>) -> Result<Option<T>> {
        match answer {
            Err(error) if error.kind() == ErrorKind::Denied => Ok(None),
            answer => answer.map(Some),
        }
    }
    let (info, wait) = (values.next(), values.next());
    let nodes = (config.shape == Shape::Cluster).then(|| values.next());
    if let Some(Value::ServerError(error)) = &info
        && error.code() == "NOAUTH"
    {
        return Err(super::wire::classify(&wire.endpoint, &error.clone().into()));
    }
    Ok(Probe {
        info: allowed(wire.parse(info))?,
        // A replica, or a server that is still loading, refuses it for the time being only.
        can_wait: !matches!(allowed(wire.parse::<i64>(wait)), Ok(None)),
        nodes: nodes.and_then(|nodes| wire.parse(nodes).ok()),
    })
}

pub(super) async fn probe(wire: &Wire, config: &Config) -> Result<Probe> {
    let mut commands = redis::pipe();
    add_probe(&mut commands, config);
    read_probe(wire, config, &mut wire.send(&commands).await?.into_iter())
}

impl Link {
    pub async fn open(config: Arc<Config>, endpoint: &Endpoint) -> Result<Self> {
        let wire = Wire::open(&config.dialer, endpoint, config.context.timeout, None).await?;
        let probe = probe(&wire, &config).await?;
        probe.check_identity(&config, endpoint)?;
        // A Cluster's replica redirects, which is more use than an error.
        if config.shape != Shape::Cluster
            && probe.get::<String>("role").is_some_and(|role| role != "master")
        {
            return Err(Error::unavailable(format_args!(
                "Redis at {endpoint} is a replica, not a primary"
            )));
        }
        Ok(Self { facts: Mutex::new(Facts::new(&probe, &config, endpoint)), wire, config })
    }

    /// The hazards that are open on this server.
    pub fn check_safe(&self) -> Result<()> {
        let Some(hazards) = self.facts.lock().hazards.clone() else { return Ok(()) };
        // Nothing more is sent on this link, so only a new one would see the server mended.
        self.wire.retire();
        Err(hazards)
    }

    /// Whether this server may grant now.
    pub fn may_grant(&self) -> Result<()> {
        self.check_safe()?;
        match self.grace_left() {
            Duration::ZERO => Ok(()),
            left => Err(Error::unavailable(format_args!(
                "Redis at {} has just started, and grants no lock for another {} s, until any that \
                 it forgot have lapsed (accept=restart in the URL skips this)",
                self.wire.endpoint,
                left.as_secs() + 1
            ))
            .changed_nothing()),
        }
    }

    pub fn grace_left(&self) -> Duration {
        self.facts.lock().grants_from.saturating_duration_since(Instant::now())
    }

    /// How many replicas must acknowledge. `known` is how many the Sentinels know of.
    fn required(&self, known: usize) -> usize {
        let config = &self.config;
        if config.accept.failover {
            return config.replicas.unwrap_or(0);
        }
        let facts = self.facts.lock();
        let known = match (config.shape, config.replicas) {
            (Shape::Plain | Shape::Redlock, None) => {
                let mut memory = config.memory.lock();
                let seen = memory.get_mut(&self.wire.endpoint).expect("opening the link noted it");
                seen.most_replicas = seen.most_replicas.max(facts.online);
                seen.most_replicas
            }
            (_, asked) => known.max(facts.cluster_replicas).max(asked.unwrap_or(0)),
        };
        known.max(facts.online)
    }

    fn wait(&self, replicas: usize) -> Cmd {
        let patience = (self.config.context.timeout / 2).as_millis() as u64;
        redis::cmd("WAIT").arg(replicas).arg(patience.max(1)).take()
    }

    /// Runs `commands`. If they promise anything, the same round trip also brings the server's
    /// facts up to date and waits for its replicas.
    pub async fn run(&self, mut commands: Pipeline, promises: bool, known: usize) -> Result<Ran> {
        if !promises {
            return Ok(Ran { values: self.wire.send(&commands).await?, confirmed: Ok(()) });
        }
        let (scripts, sent) = (commands.len(), Instant::now());
        let (probing, counting) = {
            let facts = self.facts.lock();
            (
                facts.probed.is_none_or(|probed| sent - probed > PROBE_AGE),
                sent - facts.counted > COUNT_AGE && !self.config.accept.failover,
            )
        };
        let asked = self.required(known);
        if asked > 0 {
            commands.add_command(self.wait(asked));
        }
        if probing {
            add_probe(&mut commands, &self.config);
        } else if counting {
            commands.cmd("INFO").arg("replication");
        }
        let mut values = self.wire.send(&commands).await?;
        let mut extras = values.split_off(scripts).into_iter();
        let confirmed = async {
            let mut acks = if asked > 0 { self.wire.parse(extras.next())? } else { 0 };
            if probing {
                self.learn(&read_probe(&self.wire, &self.config, &mut extras)?);
            } else if counting {
                let online = online_replicas(&self.wire.parse::<InfoDict>(extras.next())?);
                let mut facts = self.facts.lock();
                (facts.online, facts.counted) = (online.unwrap_or(facts.online), sent);
                if self.config.shape == Shape::Cluster {
                    facts.cluster_replicas = facts.cluster_replicas.max(facts.online);
                }
            }
            let required = if probing || counting { self.required(known) } else { asked };
            if required > asked && acks < required {
                acks = self.wire.query(&mut self.wait(required)).await?;
            }
            if acks >= required {
                return Ok(());
            }
            // The Cluster may have agreed by now that the replica is dead.
            self.facts.lock().probed = None;
            Err(self.unacknowledged(acks, required))
        };
        Ok(Ran { confirmed: confirmed.await, values })
    }

    fn learn(&self, probe: &Probe) {
        let mut fresh = Facts::new(probe, &self.config, &self.wire.endpoint);
        let mut facts = self.facts.lock();
        // Behind a proxy the server can change under a link. The same one keeps its grace.
        if fresh.run_id == facts.run_id {
            fresh.grants_from = facts.grants_from;
        }
        *facts = fresh;
    }

    fn unacknowledged(&self, acks: usize, required: usize) -> Error {
        let way_out = match self.config.shape {
            Shape::Plain | Shape::Redlock => {
                "if one is gone for good, give the number left as replicas=N in the URL"
            }
            _ => "one that is dead is left out once the others agree that it is",
        };
        Error::unavailable(format_args!(
            "only {acks} of {required} replicas of Redis at {} acknowledged, so a failover could \
             lose the lock; {way_out}",
            self.wire.endpoint
        ))
    }
}
