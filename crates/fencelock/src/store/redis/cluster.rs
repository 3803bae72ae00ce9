//! Which node of a Cluster serves which slot.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::select_ok;
use redis::Value;

use super::chart::Chart;
use super::config::Config;
use super::wire::Wire;
use crate::address::{self, Endpoint};
use crate::{Error, Result};

pub(super) struct Cluster {
    seeds: Vec<Endpoint>,
    pub chart: Chart<Slots>,
}

#[derive(Clone)]
pub(super) struct Slots {
    pub primaries: Vec<Endpoint>,
    pub replicas: Vec<Endpoint>,
    /// First slot, last slot and index of the primary, in order.
    ranges: Vec<(u16, u16, usize)>,
}

impl Slots {
    pub fn index(&self, slot: u16) -> Option<usize> {
        let (first, _, index) =
            self.ranges.get(self.ranges.partition_point(|range| range.1 < slot))?;
        (*first <= slot).then_some(*index)
    }

    pub fn owner(&self, slot: u16) -> Result<&Endpoint> {
        let uncovered =
            || Error::unavailable(format_args!("no node of the Cluster serves slot {slot}"));
        self.index(slot)
            .map(|index| &self.primaries[index])
            .ok_or_else(|| uncovered().changed_nothing())
    }

    /// Reads `CLUSTER SLOTS`, which, unlike `CLUSTER NODES`, gives the addresses meant for clients.
    fn parse(rows: Vec<Vec<Value>>, asked: &Endpoint) -> Option<Self> {
        let endpoint = |node: &Value| {
            let [host, Value::Int(port), ..] = node.as_sequence()? else { return None };
            let host =
                redis::from_redis_value_ref::<String>(host).ok().filter(|host| !host.is_empty());
            Some(Endpoint { host: host.unwrap_or_else(|| asked.host.clone()), port: *port as u16 })
        };
        let (mut owned, mut replicas) = (Vec::new(), Vec::new());
        for row in &rows {
            let [Value::Int(first), Value::Int(last), primary, others @ ..] = &row[..] else {
                return None;
            };
            owned.push((*first as u16, *last as u16, endpoint(primary)?));
            replicas.extend(others.iter().filter_map(endpoint));
        }
        owned.sort();
        let mut primaries: Vec<Endpoint> = owned.iter().map(|range| range.2.clone()).collect();
        for nodes in [&mut primaries, &mut replicas] {
            nodes.sort();
            nodes.dedup();
        }
        let index = |(first, last, owner): &(u16, u16, Endpoint)| {
            Some((*first, *last, primaries.binary_search(owner).ok()?))
        };
        let ranges = owned.iter().map(index).collect::<Option<Vec<_>>>()?;
        (!ranges.is_empty()).then_some(Self { primaries, replicas, ranges })
    }
}

impl Cluster {
    pub fn new(seeds: Vec<Endpoint>) -> Self {
        // Redirects and failures say when the slots have changed, so age hardly matters.
        Self { seeds, chart: Chart::new(Duration::from_secs(60)) }
    }

    pub fn twin(&self) -> Self {
        Self { seeds: self.seeds.clone(), chart: self.chart.twin() }
    }

    pub async fn slots(&self, config: &Config) -> Result<Arc<Slots>> {
        self.chart.get(|suspect| self.survey(config, suspect)).await
    }

    async fn survey(&self, config: &Config, suspect: Option<Endpoint>) -> Result<Slots> {
        let known = self.chart.peek();
        let mut nodes = self.seeds.clone();
        if let Some(known) = &known {
            // A primary that is cut off from the others would go on naming itself.
            nodes.extend(known.primaries.iter().chain(&known.replicas).cloned());
            nodes.sort();
            nodes.dedup();
            nodes.retain(|node| Some(node) != suspect.as_ref());
            fastrand::shuffle(&mut nodes);
            nodes.truncate(3);
        }
        if nodes.is_empty() {
            nodes.clone_from(&self.seeds);
        }
        let asks = nodes.iter().map(|node| Box::pin(ask(config, node)));
        match (select_ok(asks).await, known) {
            (Ok((slots, _)), _) => Ok(slots),
            // The nodes that do answer can still be used.
            (Err(_), Some(known)) => Ok(Slots::clone(&known)),
            (Err(error), None) => Err(error),
        }
    }
}

async fn ask(config: &Config, node: &Endpoint) -> Result<Slots> {
    let wire = Wire::open(&config.dialer, node, config.context.timeout, None).await?;
    let rows = wire.query(redis::cmd("CLUSTER").arg("SLOTS")).await.map_err(|error| match error
        .to_string()
        .contains("cluster support disabled")
    {
        true => address::invalid(format_args!("{node} is not a Cluster node; use redis://")),
        false => error,
    })?;
    Slots::parse(rows, node)
        .ok_or_else(|| Error::unavailable(format_args!("{node} knows no slots of its Cluster")))
}
