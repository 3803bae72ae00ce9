//! Redlock: a lock that a majority of independent nodes hold, with rising tokens.
//!
//! Round one acquires, and each node offers a token above all that it has seen. Round two records
//! the highest offer on a majority that still has the claim. Any two majorities meet, so the next
//! grant's highest offer is above this one's. No client's clock plays a part.

mod acquire;
mod renewing;
mod round;
mod status;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use futures_util::future::BoxFuture;
use parking_lot::Mutex;

use self::renewing::Renewing;
use self::round::{Ballot, Progress, Round};
use super::{Acquire, Answer, Answers, Batch, Release, Renew, Renewal, Store};
use crate::claim::{Claim, Terms};
use crate::finding::Finding;
use crate::name::Name;
use crate::{ClaimId, Error, ErrorKind, Holder, Mode, Result, Revoke, Status, Token};

/// A store that can be one node of a quorum. It keeps no queue.
///
/// After a restart it may have forgotten claims. Until they have all lapsed, it must answer an
/// acquire with an error, and also the renewal of a claim that it does not have.
pub(crate) trait Voter: Store + Sized {
    /// As [`Store::clone_unconnected`].
    fn clone_unconnected(&self) -> Self;

    /// Records `first` as the claims' token and raises the token counter to `last`. Returns, for
    /// each claim, whether this node still has it.
    fn commit_token(
        &self,
        claims: &[Acquire],
        first: Token,
        last: Token,
    ) -> impl Future<Output = Vec<Result<bool>>> + Send;

    /// Releases claims that won no quorum, and wakes nobody.
    fn withdraw(&self, claims: &[Release]) -> impl Future<Output = ()> + Send;

    /// As [`Store::diagnose`], for all nodes together, because they must also be independent.
    fn diagnose_all(
        nodes: &[Arc<Self>],
        name: Option<&Name>,
    ) -> impl Future<Output = Vec<Finding>> + Send;
}

pub(crate) struct Quorum<V> {
    nodes: Arc<[Arc<V>]>,
    /// For each node, whether its last answer was a failure.
    failing: Arc<[AtomicBool]>,
    random: Mutex<fastrand::Rng>,
    /// Shared with the client's other driver, which sends the releases.
    renewing: Arc<Renewing>,
}

impl<V: Voter> Quorum<V> {
    pub fn new(nodes: Arc<[Arc<V>]>, random: fastrand::Rng) -> Self {
        Self {
            failing: nodes.iter().map(|_| AtomicBool::new(false)).collect(),
            nodes,
            random: Mutex::new(random),
            renewing: Arc::default(),
        }
    }

    fn start_round<Q, T, Fut>(&self, question: Q, ask: impl Fn(Arc<V>, Arc<Q>) -> Fut) -> Round<T>
    where
        T: Send + 'static,
        Fut: Future<Output = Ballot<T>> + Send + 'static,
    {
        let question = Arc::new(question);
        Round::start(&self.failing, |node| ask(self.nodes[node].clone(), question.clone()))
    }

    async fn check_nodes(&self) -> Result<()> {
        let mut round = self.start_round((), |node, _| async move { vec![node.connect().await] });
        // This waits for every node that is up, so that a misconfigured one is reported at once.
        round.collect(1, |votes| votes.progress(|()| true).min(Progress::Likely)).await;
        let mut errors =
            round.ballots.iter().flatten().filter_map(|ballot| ballot[0].as_ref().err());
        let wrong = errors.find(|error| error.kind() != ErrorKind::Unavailable).cloned();
        let outcome = wrong.map_or_else(|| round.votes(0).check_quorum_answered(), Err);
        round.detach();
        outcome
    }

    async fn renew_all(&self, claims: &[Renew]) -> Vec<Result<Renewal>> {
        let is = |wanted| move |renewal: &Renewal| *renewal == wanted;
        self.renewing.start(claims);
        let mut round = self
            .start_round(claims.to_vec(), |node, claims| async move { node.renew(&claims).await });
        round
            .collect(claims.len(), |votes| match votes.progress(is(Renewal::Renewed)) {
                // The remaining nodes decide whether the claim is gone or can be acquired again.
                Progress::Decided if !votes.has_quorum(is(Renewal::Renewed)) => Progress::Likely,
                progress => progress,
            })
            .await;
        let mut below_quorum = Vec::new();
        let outcome = |call: usize| {
            let (votes, is_wanted) = (round.votes(call), self.renewing.end(&claims[call].claim));
            if votes.count(is(Renewal::Revoked)) > 0 {
                Ok(Renewal::Revoked)
            } else if votes.has_quorum(is(Renewal::Renewed)) {
                Ok(Renewal::Renewed)
            } else if votes.has_quorum(is(Renewal::Gone)) {
                Ok(Renewal::Gone)
            } else if !is_wanted {
                Err(Error::unavailable("the renewal crossed the claim's release"))
            } else {
                votes.check_quorum_answered()?;
                // The outcome of `reacquire` replaces this one below.
                below_quorum.push(call);
                Ok(Renewal::Gone)
            }
        };
        let mut outcomes: Vec<_> = (0..claims.len()).map(outcome).collect();
        round.detach();
        if !below_quorum.is_empty() {
            let reacquired = self.reacquire(below_quorum.iter().map(|call| &claims[*call])).await;
            for (call, outcome) in below_quorum.into_iter().zip(reacquired) {
                outcomes[call] = outcome;
            }
        }
        outcomes
    }

    /// Returns whether a majority had the claim, and raised its tokens. The next grant takes the
    /// highest offer of a majority, which meets this one.
    async fn raise_on_all(&self, claim: &Claim, above: Token) -> Result<bool> {
        let mut round = self.start_round(claim.clone(), |node, claim| async move {
            vec![node.raise_tokens(&claim, above).await]
        });
        round.collect(1, |votes| votes.progress(|raised| *raised)).await;
        let votes = round.votes(0);
        let outcome = votes.check_quorum_answered().map(|()| votes.has_quorum(|raised| *raised));
        round.detach();
        outcome
    }

    /// Acquires claims again on the nodes that are free. This keeps a lock that a bare majority
    /// held when one of those nodes fails.
    ///
    /// It is safe because fewer than a majority of nodes lack the claim, so nobody else can have
    /// had the lock, and because the engine accepts a renewal only while the grant is still valid.
    async fn reacquire(&self, claims: impl Iterator<Item = &Renew>) -> Vec<Result<Renewal>> {
        let acquire = |Renew { claim, ttl, .. }: &Renew| Acquire {
            claim: Claim {
                terms: Terms { at_least: *ttl, ..claim.terms.clone() },
                ..claim.clone()
            },
            tokens: 1,
            place: None,
            replaces: None,
            resumes: false,
            keeps_old: false,
        };
        let batch = Batch { acquires: claims.map(acquire).collect(), ..Batch::default() };
        let calls = batch.acquires.len();
        let granted = |answer: &Answer| matches!(answer, Answer::Granted { .. });
        let mut round =
            self.start_round(batch, |node, batch| async move { node.apply(&batch).await.acquires });
        round.collect(calls, |votes| votes.progress(granted)).await;
        let outcome = |call| {
            if round.votes(call).has_quorum(granted) {
                Ok(Renewal::Renewed)
            } else {
                Err(Error::unavailable("too few Redlock nodes have the lock or can take it"))
            }
        };
        let outcomes = (0..calls).map(outcome).collect();
        round.detach();
        outcomes
    }
}

impl<V: Voter> Store for Quorum<V> {
    fn kind(&self) -> &'static str {
        "redlock"
    }

    fn clone_unconnected(&self) -> Option<Arc<dyn Store>> {
        let nodes =
            self.nodes.iter().map(|node| Arc::new(Voter::clone_unconnected(&**node))).collect();
        let clone = Self::new(nodes, self.random.lock().fork());
        Some(Arc::new(Self { renewing: self.renewing.clone(), ..clone }))
    }

    fn connect(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.check_nodes())
    }

    fn check_request(&self, name: &Name, terms: &Terms) -> Result<()> {
        if let Mode::Permits(_) = terms.mode {
            return Err(Error::unsupported(
                "Redlock cannot count permits: two permits on three nodes would admit three holders",
            ));
        }
        self.nodes[0].check_request(name, terms)
    }

    fn can_split_votes(&self) -> bool {
        true
    }

    fn longest_lease(&self) -> Option<Duration> {
        self.nodes[0].longest_lease()
    }

    fn apply<'a>(&'a self, batch: &'a Batch) -> BoxFuture<'a, Answers> {
        Box::pin(self.apply_on_all(batch))
    }

    fn renew<'a>(&'a self, claims: &'a [Renew]) -> BoxFuture<'a, Vec<Result<Renewal>>> {
        Box::pin(self.renew_all(claims))
    }

    fn status<'a>(&'a self, name: &'a Name) -> BoxFuture<'a, Result<Status>> {
        let ask = |node: Arc<V>, name: Arc<Name>| async move {
            vec![node.status(&name).await.map(|status| vec![status])]
        };
        Box::pin(async move {
            let status = status::merge(self.start_round(name.clone(), ask)).await?.pop();
            Ok(status.unwrap_or_else(|| Status { name: name.to_string(), ..Status::default() }))
        })
    }

    fn list<'a>(&'a self, prefix: &'a str) -> BoxFuture<'a, Result<Vec<Status>>> {
        let ask = |node: Arc<V>, prefix: Arc<String>| async move { vec![node.list(&prefix).await] };
        Box::pin(status::merge(self.start_round(prefix.to_owned(), ask)))
    }

    fn revoke<'a>(
        &'a self,
        name: &'a Name,
        how: Revoke,
        only: Option<ClaimId>,
    ) -> BoxFuture<'a, Result<Vec<Holder>>> {
        let ask = move |node: Arc<V>, name: Arc<Name>| async move {
            let revoked = node.revoke(&name, how, only).await;
            vec![revoked.map(|holders| vec![Status { holders, ..Status::default() }])]
        };
        Box::pin(async move {
            let mut statuses = status::merge(self.start_round(name.clone(), ask)).await?;
            Ok(statuses.pop().unwrap_or_default().holders)
        })
    }

    fn raise_tokens<'a>(&'a self, claim: &'a Claim, above: Token) -> BoxFuture<'a, Result<bool>> {
        // The first round raises nothing. Without it, one node that still had a stale claim would
        // raise its tokens, and through its offers those of all.
        Box::pin(async move {
            Ok(self.raise_on_all(claim, Token(0)).await? && self.raise_on_all(claim, above).await?)
        })
    }

    fn diagnose<'a>(&'a self, name: Option<&'a Name>) -> BoxFuture<'a, Vec<Finding>> {
        Box::pin(V::diagnose_all(&self.nodes, name))
    }
}
