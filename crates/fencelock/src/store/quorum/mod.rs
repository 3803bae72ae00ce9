//! Redlock: a lock that a majority of independent nodes hold, with rising tokens.
//!
//! Round one acquires, and each node offers a token above all that it has seen. Round two records
//! the highest offer on a majority that still has the claim. Any two majorities meet, so the next
//! grant's highest offer is above this one's. No client's clock plays a part.

mod acquire;
mod operate;
mod poll;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use self::poll::{Ballot, Poll, Standing};
use super::{Acquire, Answer, Answers, Batch, Release, Renew, Renewal, Store};
use crate::claim::{Claim, Terms};
use crate::doctor::Finding;
use crate::name::Name;
use crate::{Error, ErrorKind, Holder, Mode, Result, Revoke, Status, Token};

/// A store that can be one node of a quorum. It keeps no queue. While it may have forgotten claims
/// it fails to grant, and fails a renewal rather than call the claim gone.
pub(crate) trait Voter: Store + Sized {
    /// As [`Store::twin`].
    fn twin(&self) -> Self;

    /// Raises the token counter to `last`, and says of each claim whether it is still there.
    fn seal(
        &self,
        claims: &[Acquire],
        first: Token,
        last: Token,
    ) -> impl Future<Output = Vec<Result<bool>>> + Send;

    /// Releases claims that won no quorum, and wakes nobody.
    fn withdraw(&self, claims: &[Release]) -> impl Future<Output = ()> + Send;

    fn diagnose_all(
        nodes: &[Arc<Self>],
        name: Option<&Name>,
    ) -> impl Future<Output = Vec<Finding>> + Send;
}

pub(crate) struct Quorum<V> {
    nodes: Arc<[Arc<V>]>,
    failing: Arc<[AtomicBool]>,
    random: Mutex<fastrand::Rng>,
}

impl<V: Voter> Quorum<V> {
    pub fn new(nodes: Arc<[Arc<V>]>, random: fastrand::Rng) -> Self {
        Self {
            failing: nodes.iter().map(|_| AtomicBool::new(false)).collect(),
            nodes,
            random: Mutex::new(random),
        }
    }

    fn poll<Q, T, Fut>(&self, question: Q, ask: impl Fn(Arc<V>, Arc<Q>) -> Fut) -> Poll<T>
    where
        T: Send + 'static,
        Fut: Future<Output = Ballot<T>> + Send + 'static,
    {
        let question = Arc::new(question);
        Poll::start(&self.failing, |node| ask(self.nodes[node].clone(), question.clone()))
    }

    async fn check_nodes(&self) -> Result<()> {
        let mut poll = self.poll((), |node, _| async move { vec![node.ready().await] });
        // Every node that is up is heard, so that a wrong one is reported now.
        poll.collect(1, |votes, _| votes.standing(|()| true).min(Standing::Likely)).await;
        let mut errors =
            poll.ballots.iter().flatten().filter_map(|ballot| ballot[0].as_ref().err());
        let wrong = errors.find(|error| error.kind() != ErrorKind::Unavailable).cloned();
        let outcome = wrong.map_or_else(|| poll.votes(0).check(), Err);
        poll.detach();
        outcome
    }

    async fn renew_all(&self, claims: &[Renew]) -> Vec<Result<Renewal>> {
        let is = |wanted| move |renewal: &Renewal| *renewal == wanted;
        let mut poll =
            self.poll(claims.to_vec(), |node, claims| async move { node.renew(&claims).await });
        poll.collect(claims.len(), |votes, _| match votes.standing(is(Renewal::Renewed)) {
            // Whether it is gone or only thin is for the rest to say.
            Standing::Settled if !votes.has_quorum(is(Renewal::Renewed)) => Standing::Likely,
            standing => standing,
        })
        .await;
        let mut thin = Vec::new();
        let outcome = |call| {
            let votes = poll.votes(call);
            match [Renewal::Renewed, Renewal::Gone]
                .into_iter()
                .find(|renewal| votes.has_quorum(is(*renewal)))
            {
                _ if votes.count(is(Renewal::Revoked)) > 0 => Ok(Renewal::Revoked),
                Some(renewal) => Ok(renewal),
                None => votes.check().map(|()| {
                    thin.push(call);
                    Renewal::Gone
                }),
            }
        };
        let mut outcomes: Vec<_> = (0..claims.len()).map(outcome).collect();
        poll.detach();
        if !thin.is_empty() {
            let spread = self.spread(thin.iter().map(|call| &claims[*call])).await;
            thin.into_iter().zip(spread).for_each(|(call, outcome)| outcomes[call] = outcome);
        }
        outcomes
    }

    /// Puts claims on more nodes, when one of a bare majority has failed. Fewer than a majority
    /// lack them, so nobody else has had the lock, and the engine takes the outcome only while the
    /// grant is still valid.
    async fn spread(&self, claims: impl Iterator<Item = &Renew>) -> Vec<Result<Renewal>> {
        let acquire = |Renew { claim, ttl }: &Renew| Acquire {
            claim: Claim {
                terms: Terms { at_least: *ttl, ..claim.terms.clone() },
                ..claim.clone()
            },
            tokens: 1,
            place: None,
            replaces: None,
        };
        let batch = Batch { acquires: claims.map(acquire).collect(), ..Batch::default() };
        let (calls, granted) =
            (batch.acquires.len(), |answer: &Answer| matches!(answer, Answer::Granted { .. }));
        let mut poll =
            self.poll(batch, |node, batch| async move { node.apply(&batch).await.acquires });
        poll.collect(calls, |votes, _| votes.standing(granted)).await;
        let outcome = |call| match poll.votes(call).has_quorum(granted) {
            true => Ok(Renewal::Renewed),
            false => Err(Error::unavailable("too few Redlock nodes have the lock or can take it")),
        };
        let outcomes = (0..calls).map(outcome).collect();
        poll.detach();
        outcomes
    }
}

impl<V: Voter> Store for Quorum<V> {
    fn kind(&self) -> &'static str {
        "redlock"
    }

    fn twin(&self) -> Arc<dyn Store> {
        let nodes = self.nodes.iter().map(|node| Arc::new(Voter::twin(&**node))).collect();
        Arc::new(Self::new(nodes, self.random.lock().fork()))
    }

    fn ready(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.check_nodes())
    }

    fn admit(&self, name: &Name, terms: &Terms) -> Result<()> {
        if let Mode::Permits(_) = terms.mode {
            return Err(Error::unsupported(
                "Redlock cannot count permits: two permits on three nodes would admit three holders",
            ));
        }
        self.nodes[0].admit(name, terms)
    }

    fn apply<'a>(&'a self, batch: &'a Batch) -> BoxFuture<'a, Answers> {
        Box::pin(self.exchange(batch))
    }

    fn renew<'a>(&'a self, claims: &'a [Renew]) -> BoxFuture<'a, Vec<Result<Renewal>>> {
        Box::pin(self.renew_all(claims))
    }

    fn inspect<'a>(&'a self, name: &'a Name) -> BoxFuture<'a, Result<Status>> {
        let ask = |node: Arc<V>, name: Arc<Name>| async move {
            vec![node.inspect(&name).await.map(|status| vec![status])]
        };
        Box::pin(async move {
            let status = operate::agree(self.poll(name.clone(), ask)).await?.pop();
            Ok(status.unwrap_or_else(|| Status { name: name.to_string(), ..Status::default() }))
        })
    }

    fn list<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Vec<Status>>> {
        let ask = |node: Arc<V>, prefix: Arc<String>| async move { vec![node.list(&prefix).await] };
        Box::pin(operate::agree(self.poll(prefix.to_owned(), ask)))
    }

    fn revoke<'a>(&'a self, name: &'a Name, how: Revoke) -> BoxFuture<'a, Result<Vec<Holder>>> {
        let ask = move |node: Arc<V>, name: Arc<Name>| async move {
            vec![
                node.revoke(&name, how)
                    .await
                    .map(|holders| vec![Status { holders, ..Status::default() }]),
            ]
        };
        Box::pin(async move {
            Ok(operate::agree(self.poll(name.clone(), ask))
                .await?
                .pop()
                .unwrap_or_default()
                .holders)
        })
    }

    fn diagnose<'a>(&'a self, name: Option<&'a Name>) -> BoxFuture<'a, Vec<Finding>> {
        Box::pin(V::diagnose_all(&self.nodes, name))
    }
}
