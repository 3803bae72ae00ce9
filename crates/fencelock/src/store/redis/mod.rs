//! Redis and Valkey: one server, Sentinel, Cluster, and the nodes of a Redlock.
//!
//! All topologies share one set of scripts and one kind of link. A call goes down through
//! `router` (which primary), `server` (redirects and refusals), `link` (hazards and replica
//! acknowledgement) and `wire` (one socket).

mod chart;
mod cluster;
mod config;
mod diagnose;
mod facts;
mod keys;
mod link;
mod listener;
mod operate;
mod router;
mod script;
mod sentinel;
mod server;
mod wire;

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{BoxFuture, select_ok};

use self::cluster::Cluster;
use self::config::{Config, Dialer, Shape};
use self::keys::Keys;
use self::router::{Routed, Router, Topology};
use self::script::{Call, parse_mode};
use self::sentinel::Sentinels;
use super::quorum::{Quorum, Voter};
use super::{Acquire, Answer, Answers, Batch, Context, Release, Renew, Renewal, Store};
use crate::address::{self, Address};
use crate::claim::Terms;
use crate::doctor::Finding;
use crate::name::Name;
use crate::{Error, Holder, Result, Revoke, Status, Token};

/// How often a waiter looks when no wake-up can reach it. It is within a called head's window.
const DEAF_POLL: Duration = Duration::from_millis(25);
/// The same behind a foreign holder, which may not announce its release.
const FOREIGN_POLL: Duration = Duration::from_millis(100);

pub(super) fn serves(scheme: &str) -> bool {
    Shape::of(scheme).is_some()
}

pub(super) fn open(address: &mut Address, context: Context) -> Result<Arc<dyn Store>> {
    let (shape, tls) = Shape::of(&address.scheme).expect("the caller asked `serves`");
    let path = address.path.trim_matches('/').to_owned();
    let (service, database) = match shape {
        Shape::Sentinel => path.split_once('/').unwrap_or((&path, "")),
        _ => ("", &*path),
    };
    let mut endpoints = address.endpoints(if shape == Shape::Sentinel { 26379 } else { 6379 })?;
    let config = Arc::new(Config::take(address, shape, tls, database, context)?);
    let topology = match shape {
        Shape::Plain if endpoints.len() > 1 => {
            return Err(address::invalid(
                "several hosts need redis+sentinel://, redis+cluster:// or redlock://",
            ));
        }
        Shape::Plain => Topology::Plain(endpoints.remove(0)),
        Shape::Cluster => Topology::Cluster(Cluster::new(endpoints)),
        Shape::Sentinel if service.is_empty() => {
            return Err(address::invalid(
                "it names no service, as redis+sentinel://HOSTS/SERVICE does",
            ));
        }
        Shape::Sentinel => {
            let (user, password) =
                (address.take("sentinel_user")?, address.take_secret("sentinel_password")?);
            let dialer = Dialer { user, password, database: 0, ..config.dialer.clone() };
            Topology::Sentinel(Box::new(Sentinels::new(service.to_owned(), dialer, endpoints)))
        }
        Shape::Redlock => {
            if endpoints.len() < 3
                || endpoints.iter().enumerate().any(|(at, node)| endpoints[..at].contains(node))
            {
                return Err(address::invalid("Redlock needs three or more nodes, each named once"));
            }
            let node = |endpoint| Arc::new(Router::new(config.clone(), Topology::Plain(endpoint)));
            return Ok(Arc::new(Quorum::new(
                endpoints.into_iter().map(node).collect(),
                fastrand::Rng::new(),
            )));
        }
    };
    Ok(Arc::new(Router::new(config, topology)))
}

impl Router {
    fn answer(&self, acquire: &Acquire, routed: Routed) -> Result<Answer> {
        let (reply, server) = routed?;
        let (name, (token, tokens)) = (&acquire.claim.name, reply.shared);
        let granted = |token| Answer::Granted {
            token: Token(token),
            tokens: (tokens as u32).min(acquire.tokens),
        };
        match reply.kind.as_str() {
            "" => return Ok(granted(token)),
            "token" => return Ok(granted(reply.number(0))),
            "data" => return Err(operate::not_a_lock(name, &reply.text)),
            "kind" => parse_mode(&reply.text)
                .map_or(Ok(()), |held| acquire.claim.terms.mode.check_kind(held, name))?,
            _ => {}
        }
        let (mut retry, foreign) = (Duration::from_millis(reply.number(0)), reply.number(3) == 1);
        let Some(mut place) = acquire.place else {
            return Ok(Answer::Busy { retry, place: Default::default() });
        };
        // Redlock has no queue, so its waiters listen for the release itself.
        if !server.listener.attend(name, foreign || self.config.shape == Shape::Redlock) {
            retry = retry.min(DEAF_POLL);
        } else if foreign {
            retry = retry.min(FOREIGN_POLL);
        }
        place.rank = Some(reply.number(1)).filter(|rank| *rank > 0);
        place.misses += reply.number(2) as u32;
        Ok(Answer::Busy { retry, place })
    }
}

impl Store for Router {
    fn kind(&self) -> &'static str {
        match self.config.shape {
            Shape::Plain => "redis",
            Shape::Sentinel => "redis-sentinel",
            Shape::Cluster => "redis-cluster",
            Shape::Redlock => "redlock",
        }
    }

    fn twin(&self) -> Arc<dyn Store> {
        Arc::new(Router::twin(self))
    }

    fn ready(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async {
            // One node of a Cluster stands for all; each of the others is checked on first use.
            let servers: Vec<_> = self
                .primaries()
                .await?
                .iter()
                .take(3)
                .map(|primary| self.server(primary))
                .collect();
            select_ok(servers.iter().map(|server| Box::pin(server.link()))).await?.0.check_safe()
        })
    }

    fn admit(&self, name: &Name, terms: &Terms) -> Result<()> {
        let longest = self.config.context.lease;
        if terms.lease > longest && !self.config.accept.restart {
            return Err(Error::invalid(format_args!(
                "a lease of {} is longer than the URL's, {}, which is how long a restarted Redis is \
                 waited out; give every client's URL lease={0}",
                humantime::format_duration(terms.lease).to_string().replace(' ', ""),
                humantime::format_duration(longest)
            )));
        }
        Keys::check(name)
    }

    fn route(&self, name: &Name) -> usize {
        Router::route(self, name)
    }

    fn apply<'a>(&'a self, batch: &'a Batch) -> BoxFuture<'a, Answers> {
        Box::pin(async move {
            // Releases lead, as the script's fast path expects; no name has both a leave and an acquire.
            let (releases, acquires) = (
                batch.releases.iter().map(Call::Release),
                batch.acquires.iter().map(Call::Acquire),
            );
            let calls: Vec<Call> =
                releases.chain(batch.leaves.iter().map(Call::Leave)).chain(acquires).collect();
            let mut routed = self.execute(&calls).await.into_iter();
            let found = |routed: Routed| routed.map(|(reply, _)| reply.is_success());
            Answers {
                releases: routed.by_ref().take(batch.releases.len()).map(found).collect(),
                acquires: (batch.acquires.iter().zip(routed.skip(batch.leaves.len())))
                    .map(|(acquire, routed)| self.answer(acquire, routed))
                    .collect(),
            }
        })
    }

    fn renew<'a>(&'a self, claims: &'a [Renew]) -> BoxFuture<'a, Vec<Result<Renewal>>> {
        let renewal = |routed: Routed| {
            let (reply, server) = routed?;
            match reply.kind.as_str() {
                "" => Ok(Renewal::Renewed),
                "revoked" => Ok(Renewal::Revoked),
                // It has forgotten the claim, but has not given the lock to anybody else.
                _ if self.config.shape == Shape::Redlock && server.is_in_grace() => {
                    Err(Error::unavailable(format_args!(
                        "Redis at {} has just started",
                        server.endpoint
                    )))
                }
                _ => Ok(Renewal::Gone),
            }
        };
        Box::pin(async move {
            let calls: Vec<Call> = claims.iter().map(Call::Renew).collect();
            self.execute(&calls).await.into_iter().map(renewal).collect()
        })
    }

    fn inspect<'a>(&'a self, name: &'a Name) -> BoxFuture<'a, Result<Status>> {
        Box::pin(self.operate(name, None))
    }

    fn list<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Vec<Status>>> {
        Box::pin(Router::list(self, prefix))
    }

    fn revoke<'a>(&'a self, name: &'a Name, how: Revoke) -> BoxFuture<'a, Result<Vec<Holder>>> {
        Box::pin(async move { Ok(self.operate(name, Some(how)).await?.holders) })
    }

    fn diagnose<'a>(&'a self, name: Option<&'a Name>) -> BoxFuture<'a, Vec<Finding>> {
        Box::pin(diagnose::topology(self, name))
    }
}

impl Voter for Router {
    fn twin(&self) -> Self {
        Router::twin(self)
    }

    async fn seal(&self, claims: &[Acquire], first: Token, last: Token) -> Vec<Result<bool>> {
        let calls: Vec<Call> =
            claims.iter().map(|claim| Call::Seal(claim, first.get(), last.get())).collect();
        self.execute(&calls).await.into_iter().map(|routed| Ok(routed?.0.is_success())).collect()
    }

    async fn withdraw(&self, claims: &[Release]) {
        self.execute(&claims.iter().map(Call::Withdraw).collect::<Vec<_>>()).await;
    }

    async fn diagnose_all(nodes: &[Arc<Self>], name: Option<&Name>) -> Vec<Finding> {
        diagnose::redlock(nodes, name).await
    }
}
