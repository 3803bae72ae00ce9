//! One primary: sending it calls, and sorting out what it answers.

use std::sync::Arc;

use redis::{RedisError, Value};

use super::config::Config;
use super::link::Link;
use super::listener::Listener;
use super::script::{self, Call, Reply};
use super::wire::{Redial, classify};
use crate::address::Endpoint;
use crate::{Error, Result};

pub(super) struct Server {
    pub endpoint: Endpoint,
    pub listener: Listener,
    config: Arc<Config>,
    link: Redial<Link>,
}

/// A call that has no answer yet.
#[derive(Clone, Debug, Default)]
pub(super) struct Pending {
    /// Its position among the caller's calls.
    pub index: usize,
    pub slot: u16,
    /// Where a redirect sent it, and whether that was an ASK.
    pub redirect: Option<(Endpoint, bool)>,
    /// It gets an invocation of its own, as one refused key fails a whole script.
    pub alone: bool,
    /// The server does not have the script.
    pub with_source: bool,
    /// Its slot is migrating, and only time helps.
    pub stalled: bool,
}

pub(super) enum Outcome {
    Answered(Result<Reply>),
    /// Nothing ran; send it again, changed thus.
    Again(Pending),
}

impl Server {
    pub fn new(config: &Arc<Config>, endpoint: Endpoint) -> Arc<Self> {
        let listener = Listener::new(config.clone(), endpoint.clone());
        Arc::new(Self { endpoint, listener, config: config.clone(), link: Redial::default() })
    }

    pub async fn link(&self) -> Result<Arc<Link>> {
        self.link.get(|| Link::open(self.config.clone(), &self.endpoint)).await
    }

    pub fn is_linked(&self) -> bool {
        self.link.live().is_some()
    }

    pub fn is_in_grace(&self) -> bool {
        self.link.live().is_none_or(|link| !link.grace_left().is_zero())
    }

    /// Sends `pending` in one pipeline, with one invocation for each slot. `known` is the number of
    /// replicas that the Sentinels know of.
    pub async fn send(
        &self,
        calls: &[Call<'_>],
        mut pending: Vec<Pending>,
        known: usize,
    ) -> Vec<(usize, Outcome)> {
        let mut outcomes = Vec::with_capacity(pending.len());
        let failed =
            |one: &Pending, error: &Error| (one.index, Outcome::Answered(Err(error.clone())));
        let is_acquire = |one: &Pending| matches!(calls[one.index], Call::Acquire(_));
        let link = match self.link().await {
            Ok(link) => link,
            Err(error) => return pending.iter().map(|one| failed(one, &error)).collect(),
        };
        if pending.iter().any(is_acquire)
            && let Err(error) = link.may_grant()
        {
            outcomes.extend(
                pending.extract_if(.., |one| is_acquire(one)).map(|one| failed(&one, &error)),
            );
        }
        if pending.is_empty() {
            return outcomes;
        }

        pending.sort_by_key(|one| one.slot);
        let invocations = || pending.chunk_by(|a, b| a.slot == b.slot && !a.alone && !b.alone);
        let asking = |invocation: &[Pending]| matches!(invocation[0].redirect, Some((_, true)));
        let mut commands = redis::pipe();
        // The first invocation leaves the script cached for the rest.
        let mut with_source = pending.iter().any(|one| one.with_source);
        for invocation in invocations() {
            if asking(invocation) {
                commands.cmd("ASKING");
            }
            let own: Vec<Call> = invocation.iter().map(|one| calls[one.index]).collect();
            commands.add_command(script::encode(
                &self.config,
                invocation[0].slot,
                &own,
                with_source,
            ));
            with_source = false;
        }
        let promises = pending.iter().any(|one| calls[one.index].promises());
        let ran = match link.run(commands, promises, known).await {
            Ok(ran) => ran,
            Err(error) => {
                outcomes.extend(pending.iter().map(|one| failed(one, &error)));
                return outcomes;
            }
        };

        // The probe that travelled with the calls may have found a hazard or a restart.
        let granted = ran.confirmed.clone().and_then(|()| match pending.iter().any(is_acquire) {
            true => link.may_grant().map_err(|error| Error::new(error.kind(), error)),
            false => Ok(()),
        });
        let mut values = ran.values.into_iter();
        for invocation in invocations() {
            let replies = match values.nth(usize::from(asking(invocation))).unwrap_or_default() {
                Value::ServerError(error) => {
                    let error = RedisError::from(error);
                    let refused = |one: &Pending| {
                        (one.index, self.refused(&link, one, invocation.len(), &error))
                    };
                    outcomes.extend(invocation.iter().map(refused));
                    continue;
                }
                value => script::decode(value, invocation.len()),
            };
            match replies {
                Ok(replies) => {
                    outcomes.extend(invocation.iter().zip(replies).map(|(one, reply)| {
                        let counts = calls[one.index].promises() && reply.is_success();
                        let answer =
                            if counts { granted.clone().map(|()| reply) } else { Ok(reply) };
                        (one.index, Outcome::Answered(answer))
                    }))
                }
                Err(error) => outcomes.extend(invocation.iter().map(|one| failed(one, &error))),
            }
        }
        outcomes
    }

    fn refused(&self, link: &Link, one: &Pending, together: usize, error: &RedisError) -> Outcome {
        let again = Pending { stalled: false, with_source: false, ..one.clone() };
        let target = error.redirect_node().and_then(|(address, _)| address.rsplit_once(':'));
        let target = target.and_then(|(host, port)| {
            // An empty host means the one that answered.
            let host =
                if host.is_empty() { &self.endpoint.host } else { host.trim_matches(['[', ']']) };
            Some(Endpoint { host: host.to_owned(), port: port.parse().ok()? })
        });
        Outcome::Again(match (error.code(), target) {
            (Some(code), Some(target)) => {
                Pending { redirect: Some((target, code == "ASK")), ..again }
            }
            (Some("NOSCRIPT"), _) => Pending { with_source: true, ..again },
            (Some("TRYAGAIN"), _) => {
                Pending { alone: true, stalled: together == 1, redirect: None, ..again }
            }
            (Some("NOPERM"), _) if together > 1 => Pending { alone: true, ..again },
            _ => {
                if error.to_string().contains("READONLY") || error.code() == Some("READONLY") {
                    link.wire.retire();
                }
                return Outcome::Answered(Err(classify(&self.endpoint, error)));
            }
        })
    }
}
