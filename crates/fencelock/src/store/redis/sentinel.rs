//! Asking the Sentinels who the primary is, and which replicas it has to wait for.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::stream::{FuturesUnordered, StreamExt};
use parking_lot::Mutex;

use super::chart::Chart;
use super::config::{Config, Dialer};
use super::wire::{Redial, Wire};
use crate::address::{self, Endpoint};
use crate::{Error, ErrorKind, Result};

/// How long the rest get to answer once a majority has.
const STRAGGLERS: Duration = Duration::from_millis(20);
/// How long after a failover the old primary is not waited for.
const DEPOSED: Duration = Duration::from_secs(60);

pub(super) struct Sentinels {
    service: String,
    dialer: Dialer,
    /// The URL's, and those that they tell of if the URL names too few for a majority.
    wires: Mutex<BTreeMap<Endpoint, Arc<Redial<Wire>>>>,
    pub chart: Chart<View>,
}

#[derive(Clone, Debug)]
pub(super) struct View {
    pub primary: Endpoint,
    epoch: u64,
    pub replicas: BTreeSet<Endpoint>,
    /// Those of the replicas that are not waited for.
    pub left_out: BTreeSet<Endpoint>,
    /// The primary that this client saw replaced, and when, until it is seen to follow the new one.
    deposed: Option<(Endpoint, Instant)>,
    surveyed: Instant,
    pub answered: usize,
    pub sentinels: usize,
}

/// What one Sentinel says.
struct Opinion {
    id: String,
    primary: Endpoint,
    epoch: u64,
    /// Each data node: whether it is down, and whether it is replicating.
    nodes: BTreeMap<Endpoint, (bool, bool)>,
    peers: Vec<Endpoint>,
}

type Fields = HashMap<String, String>;

fn endpoint_of(fields: &Fields) -> Option<Endpoint> {
    Some(Endpoint { host: fields.get("ip")?.clone(), port: fields.get("port")?.parse().ok()? })
}

impl View {
    pub fn required(&self) -> usize {
        self.replicas.len() - self.left_out.len()
    }

    /// A replica is left out only if a majority still name this primary and call the replica down:
    /// then it has not been promoted, and will not be for now.
    fn of(opinions: &[Opinion], sentinels: usize, before: Option<&Self>) -> Option<Self> {
        let latest = opinions.iter().max_by_key(|opinion| opinion.epoch)?;
        let (primary, epoch) = (latest.primary.clone(), latest.epoch);
        let majority = |agrees: &dyn Fn(&Opinion) -> bool| {
            opinions.iter().filter(|opinion| opinion.primary == primary && agrees(opinion)).count()
                > sentinels / 2
        };
        let said = |opinion: &Opinion, node: &Endpoint| {
            opinion.nodes.get(node).copied().unwrap_or_default()
        };

        // The Sentinels forget that the old primary is down when they switch, and take up to 20 s to
        // demote one that is up. Waiting for it would cost every lock at every failover.
        let deposed = before.and_then(|before| match before.primary == primary {
            true => before.deposed.clone(),
            // The new primary may lack the old one's locks. Their holders hear of it while we wait.
            false if before.left_out.contains(&primary) => None,
            false => Some((before.primary.clone(), before.surveyed)),
        });
        let deposed = deposed.filter(|(node, since)| {
            since.elapsed() < DEPOSED && !opinions.iter().any(|opinion| said(opinion, node).1)
        });
        let mut replicas: BTreeSet<_> =
            opinions.iter().flat_map(|opinion| opinion.nodes.keys().cloned()).collect();
        replicas.remove(&primary);
        let is_out = |node: &&Endpoint| {
            let is_deposed = deposed.as_ref().is_some_and(|(deposed, _)| deposed == *node);
            majority(&|opinion| is_deposed || said(opinion, node).0)
        };
        let left_out = replicas.iter().filter(is_out).cloned().collect();
        let (surveyed, answered) = (Instant::now(), opinions.len());
        Some(Self { primary, epoch, replicas, left_out, deposed, surveyed, answered, sentinels })
    }
}

impl Sentinels {
    pub fn new(service: String, dialer: Dialer, endpoints: Vec<Endpoint>) -> Self {
        let wires =
            Mutex::new(endpoints.into_iter().map(|endpoint| (endpoint, Arc::default())).collect());
        Self { service, dialer, wires, chart: Chart::new(Duration::from_secs(1)) }
    }

    pub fn twin(&self) -> Self {
        let endpoints = self.wires.lock().keys().cloned().collect();
        Self {
            chart: self.chart.twin(),
            ..Self::new(self.service.clone(), self.dialer.clone(), endpoints)
        }
    }

    pub async fn view(&self, config: &Config) -> Result<Arc<View>> {
        let survey = |_| async {
            let before = self.chart.peek();
            // With a view to fall back on, Sentinels that hang must not use up a call's time.
            let timeout = config.context.timeout / if before.is_some() { 4 } else { 1 };
            let view = self.survey(config, timeout, before.as_deref()).await;
            match (view, before) {
                // A lagging Sentinel must not lead back to an old primary, unless most say so.
                (Ok(view), Some(before))
                    if view.epoch >= before.epoch || view.answered > view.sentinels / 2 =>
                {
                    Ok(view)
                }
                // With every replica waited for, a stale view can fail a call but grant nothing twice.
                (_, Some(before)) => {
                    Ok(View { left_out: BTreeSet::new(), answered: 0, ..View::clone(&before) })
                }
                (view, None) => view,
            }
        };
        self.chart.get(survey).await
    }

    async fn survey(
        &self,
        config: &Config,
        timeout: Duration,
        before: Option<&View>,
    ) -> Result<View> {
        let ask = |(endpoint, wire): (Endpoint, Arc<Redial<Wire>>)| async move {
            let dial = || Wire::open(&self.dialer, &endpoint, config.context.timeout, None);
            let wire = wire.get(dial).await?;
            self.ask(&wire).await
        };
        let mut asks: FuturesUnordered<_> =
            self.wires.lock().clone().into_iter().map(ask).collect();
        let (mut opinions, mut sentinels) = (Vec::<Opinion>::new(), 0);
        let mut failure =
            Error::unavailable(format_args!("no Sentinel answered within {timeout:?}"));
        let mut deadline = tokio::time::Instant::now() + timeout;
        while let Ok(Some(answer)) = tokio::time::timeout_at(deadline, asks.next()).await {
            let opinion = match answer {
                Ok(opinion) if opinions.iter().all(|other| other.id != opinion.id) => opinion,
                Ok(_) => continue,
                Err(error) => {
                    if failure.kind() == ErrorKind::Unavailable {
                        failure = error;
                    }
                    continue;
                }
            };
            sentinels = sentinels.max(opinion.peers.len() + 1);
            let mut wires = self.wires.lock();
            if wires.len() < sentinels {
                for peer in opinion
                    .peers
                    .iter()
                    .filter(|peer| !wires.contains_key(peer))
                    .collect::<Vec<_>>()
                {
                    asks.push(ask((peer.clone(), wires.entry(peer.clone()).or_default().clone())));
                }
            }
            opinions.push(opinion);
            if opinions.len() > sentinels / 2 {
                deadline = deadline.min(tokio::time::Instant::now() + STRAGGLERS);
            }
        }
        View::of(&opinions, sentinels.max(opinions.len()), before).ok_or(failure)
    }

    async fn ask(&self, wire: &Wire) -> Result<Opinion> {
        let mut commands = redis::pipe();
        commands.cmd("SENTINEL").arg("MYID");
        for question in ["MASTER", "GET-MASTER-ADDR-BY-NAME", "REPLICAS", "SENTINELS"] {
            commands.cmd("SENTINEL").arg(question).arg(&self.service);
        }
        // One that hangs is given up on by the survey, which its connection must not outlive.
        let mut abandoned = Retire(Some(wire));
        let mut values = wire.send(&commands).await?.into_iter();
        abandoned.0 = None;
        let endpoint = &wire.endpoint;
        let explain = |error: Error| match error.to_string() {
            text if text.contains("No such master") => address::invalid(format_args!(
                "the Sentinel at {endpoint} watches no service of that name"
            )),
            text if text.contains("unknown command") => {
                address::invalid(format_args!("{endpoint} is not a Sentinel; use redis://"))
            }
            _ if error.kind() == ErrorKind::Denied => Error::new(
                ErrorKind::Denied,
                format_args!("{error}; Sentinels take sentinel_user and sentinel_password"),
            ),
            _ => error,
        };
        let id = wire.parse(values.next()).map_err(explain)?;
        let watched: Fields = wire.parse(values.next()).map_err(explain)?;
        // During a failover this already names the new primary, and MASTER still the old.
        let (host, port) = wire.parse(values.next())?;
        let (replicas, peers): (Vec<Fields>, Vec<Fields>) =
            (wire.parse(values.next())?, wire.parse(values.next())?);
        let state = |node: &Fields| {
            let down = node.get("flags").is_some_and(|flags| flags.contains("s_down"));
            Some((
                endpoint_of(node)?,
                (down, node.get("master-link-status").is_some_and(|link| link == "ok")),
            ))
        };
        Ok(Opinion {
            id,
            primary: Endpoint { host, port },
            epoch: watched.get("config-epoch").and_then(|epoch| epoch.parse().ok()).unwrap_or(0),
            nodes: replicas.iter().chain([&watched]).filter_map(state).collect(),
            peers: peers.iter().filter_map(endpoint_of).collect(),
        })
    }
}

struct Retire<'a>(Option<&'a Wire>);

impl Drop for Retire<'_> {
    fn drop(&mut self) {
        self.0.inspect(|wire| wire.retire());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The view of two nodes that are up, of which neither is seen to follow the other.
    fn view(primary: u16, epoch: u64, before: Option<&View>) -> View {
        let node = |port| Endpoint { host: "127.0.0.1".into(), port };
        let nodes = [1, 2].map(|port| (node(port), (false, false))).into();
        let opinion =
            Opinion { id: String::new(), primary: node(primary), epoch, nodes, peers: Vec::new() };
        View::of(&[opinion], 1, before).unwrap()
    }

    #[test]
    fn a_deposed_primary_is_waited_for_if_its_successor_was_left_out() {
        let failed_over = view(2, 1, Some(&view(1, 0, None)));
        assert_eq!(failed_over.required(), 0);
        assert_eq!(view(1, 2, Some(&failed_over)).required(), 1);
    }
}
