//! Getting each call to the primary that serves its name, on any topology.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::join_all;
use parking_lot::Mutex;

use super::cluster::Cluster;
use super::config::Config;
use super::script::{Call, Reply};
use super::sentinel::Sentinels;
use super::server::{Outcome, Pending, Server};
use crate::address::Endpoint;
use crate::name::Name;
use crate::{Error, ErrorKind, Result};

pub(super) enum Topology {
    Plain(Endpoint),
    Sentinel(Box<Sentinels>),
    Cluster(Cluster),
}

pub(super) struct Router {
    pub config: Arc<Config>,
    pub topology: Topology,
    servers: Mutex<BTreeMap<Endpoint, Arc<Server>>>,
}

/// A call's reply, and the server that gave it.
pub(super) type Routed = Result<(Reply, Arc<Server>)>;

impl Router {
    pub fn new(config: Arc<Config>, topology: Topology) -> Self {
        Self { config, topology, servers: Mutex::default() }
    }

    pub fn twin(&self) -> Self {
        let topology = match &self.topology {
            Topology::Plain(endpoint) => Topology::Plain(endpoint.clone()),
            Topology::Sentinel(sentinels) => Topology::Sentinel(Box::new(sentinels.twin())),
            Topology::Cluster(cluster) => Topology::Cluster(cluster.twin()),
        };
        Self::new(self.config.for_watchdog(), topology)
    }

    pub fn server(&self, endpoint: &Endpoint) -> Arc<Server> {
        let mut servers = self.servers.lock();
        match servers.get(endpoint) {
            Some(server) => server.clone(),
            None => servers
                .entry(endpoint.clone())
                .or_insert(Server::new(&self.config, endpoint.clone()))
                .clone(),
        }
    }

    pub async fn primaries(&self) -> Result<Vec<Endpoint>> {
        Ok(match &self.topology {
            Topology::Plain(endpoint) => vec![endpoint.clone()],
            Topology::Sentinel(sentinels) => {
                vec![sentinels.view(&self.config).await?.primary.clone()]
            }
            Topology::Cluster(cluster) => cluster.slots(&self.config).await?.primaries.clone(),
        })
    }

    pub fn route(&self, name: &Name) -> usize {
        let Topology::Cluster(cluster) = &self.topology else { return 0 };
        cluster.chart.peek().and_then(|slots| slots.index(self.config.keys.slot(name))).unwrap_or(0)
    }

    /// Has the topology asked for again. A server that fails may be gone for good, so it is forgotten.
    pub fn doubt(&self, suspect: &Endpoint, failed: bool) {
        match &self.topology {
            Topology::Plain(_) => return,
            Topology::Sentinel(sentinels) => sentinels.chart.doubt(suspect),
            Topology::Cluster(cluster) => cluster.chart.doubt(suspect),
        }
        if failed {
            self.servers
                .lock()
                .retain(|endpoint, server| endpoint != suspect || server.is_linked());
        }
    }

    /// Sorts calls by server, with the number of replicas that the Sentinels know of.
    async fn assign(
        &self,
        pending: Vec<Pending>,
        answers: &mut [Option<Routed>],
    ) -> Result<(Vec<(Arc<Server>, Vec<Pending>)>, usize)> {
        let cluster = match &self.topology {
            Topology::Plain(endpoint) => return Ok((vec![(self.server(endpoint), pending)], 0)),
            Topology::Sentinel(sentinels) => {
                let view = sentinels.view(&self.config).await?;
                return Ok((vec![(self.server(&view.primary), pending)], view.required()));
            }
            Topology::Cluster(cluster) => cluster,
        };
        let slots = cluster.slots(&self.config).await?;
        let mut groups: Vec<(Arc<Server>, Vec<Pending>)> = Vec::new();
        for one in pending {
            let owner = match (&one.redirect, slots.owner(one.slot)) {
                (Some((owner, _)), _) | (None, Ok(owner)) => owner,
                (None, Err(error)) => {
                    answers[one.index] = Some(Err(error));
                    self.doubt(&slots.primaries[0], false);
                    continue;
                }
            };
            match groups.iter_mut().find(|(server, _)| server.endpoint == *owner) {
                Some((_, group)) => group.push(one),
                None => groups.push((self.server(owner), vec![one])),
            }
        }
        Ok((groups, 0))
    }

    /// One answer for each call. Only a call that is known not to have run is sent again.
    pub async fn execute(&self, calls: &[Call<'_>]) -> Vec<Routed> {
        let mut answers: Vec<Option<Routed>> = vec![None; calls.len()];
        let start = |(index, call): (usize, &Call)| Pending {
            index,
            slot: self.config.keys.slot(call.name()),
            ..Pending::default()
        };
        let mut pending: Vec<Pending> = calls.iter().enumerate().map(start).collect();
        let (started, mut round) = (Instant::now(), 0);
        let mut failure = None;
        while !pending.is_empty() {
            let (groups, known) =
                match self.assign(std::mem::take(&mut pending), &mut answers).await {
                    Ok(assigned) => assigned,
                    Err(error) => {
                        failure = Some(error);
                        break;
                    }
                };
            let sends = groups.into_iter().map(|(server, group)| async move {
                (server.send(calls, group, known).await, server)
            });
            for (outcomes, server) in join_all(sends).await {
                for (index, outcome) in outcomes {
                    match outcome {
                        Outcome::Answered(answer) => {
                            if answer
                                .as_ref()
                                .is_err_and(|error| error.kind() == ErrorKind::Unavailable)
                            {
                                self.doubt(&server.endpoint, true);
                            }
                            answers[index] = Some(answer.map(|reply| (reply, server.clone())));
                        }
                        Outcome::Again(again) => {
                            if matches!(again.redirect, Some((_, false))) {
                                self.doubt(&server.endpoint, false);
                            }
                            pending.push(again);
                        }
                    }
                }
            }
            round += 1;
            if pending.iter().all(|one| one.stalled) && !pending.is_empty() || round > 8 {
                // Briefly, as the other answers wait. The caller's own retries cover a long migration.
                if started.elapsed() > self.config.context.timeout / 8 {
                    break;
                }
                tokio::time::sleep(Duration::from_millis(round.min(20))).await;
            }
            pending.sort_by_key(|one| one.index);
        }
        let unanswered = || {
            let migrating = || Error::unavailable("the lock's slot is migrating").changed_nothing();
            Err(failure.clone().unwrap_or_else(migrating))
        };
        answers.into_iter().map(|answer| answer.unwrap_or_else(unanswered)).collect()
    }
}
