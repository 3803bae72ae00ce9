//! The two rounds of a grant, and the clean-up of partial wins.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use super::round::{Ballot, Round, Votes};
use super::{Quorum, Voter};
use crate::backoff::Backoff;
use crate::store::{Acquire, Answer, Answers, Batch, Place, Release};
use crate::{Error, Holder, Result, Token};

/// The pause before another attempt, after a vote that may have been split between contenders.
const SPLIT_VOTE_RETRY: Backoff =
    Backoff { first: Duration::from_millis(2), longest: Duration::from_millis(512) };

/// A node's answer to a release or an acquire.
#[derive(Clone)]
enum Vote {
    Released(bool),
    Acquired(Answer),
}

impl Vote {
    /// The first token and the number of tokens, if the node granted the claim.
    fn offer(&self) -> Option<(Token, u32)> {
        match self {
            Self::Acquired(Answer::Granted { token, tokens, .. }) => Some((*token, *tokens)),
            _ => None,
        }
    }

    /// The holder that the node named, if it answered busy.
    fn holder(&self) -> Option<&Arc<Holder>> {
        match self {
            Self::Acquired(Answer::Busy { holder, .. }) => holder.as_ref(),
            _ => None,
        }
    }

    /// Whether it counts towards the call's success.
    fn is_yes(&self) -> bool {
        !matches!(self, Self::Acquired(Answer::Busy { .. }))
    }
}

/// A holder that may have the lock on a majority of nodes. One that is known to have only a
/// minority is a rival in a split vote, and holds nothing.
fn majority_holder(votes: &Votes<'_, Vote>) -> Option<Arc<Holder>> {
    let nodes_naming = |holder: &Holder| {
        let is_same = |other: &Arc<Holder>| (other.pid, &other.host) == (holder.pid, &holder.host);
        votes.count(|vote| vote.holder().is_some_and(is_same))
    };
    let holder = votes.answers().filter_map(Vote::holder).max_by_key(|it| nodes_naming(it))?;
    (nodes_naming(holder) + votes.unanswered() >= votes.quorum()).then(|| holder.clone())
}

/// Releases, on one node, the claims that won no quorum and that it may have granted. `lost` pairs
/// each such claim with its position in the node's ballot.
async fn withdraw<V: Voter>(node: Arc<V>, lost: Arc<Vec<(usize, Release)>>, ballot: Ballot<Vote>) {
    let may_have =
        |call: usize| ballot[call].as_ref().map_or_else(Error::outcome_unknown, Vote::is_yes);
    let claims: Vec<Release> =
        lost.iter().filter(|(call, _)| may_have(*call)).map(|(_, claim)| claim.clone()).collect();
    if !claims.is_empty() {
        node.withdraw(&claims).await;
    }
}

impl<V: Voter> Quorum<V> {
    pub(super) async fn apply_on_all(&self, batch: &Batch) -> Answers {
        self.renewing.note_batch(batch);
        let releases = batch.releases.len();
        let copy = Batch {
            leaves: Vec::new(),
            releases: batch.releases.clone(),
            acquires: batch.acquires.clone(),
        };
        if copy.releases.is_empty() && copy.acquires.is_empty() {
            return Answers::default();
        }
        let mut round = self.start_round(copy, |node, batch| async move {
            let Answers { releases, acquires } = node.apply(&batch).await;
            let releases = releases.into_iter().map(|found| found.map(Vote::Released));
            releases.chain(acquires.into_iter().map(|answer| answer.map(Vote::Acquired))).collect()
        });
        round.collect(releases + batch.acquires.len(), |votes| votes.progress(Vote::is_yes)).await;

        let released = |call| {
            let votes = round.votes(call);
            votes
                .check_quorum_answered()
                .map(|()| votes.count(|vote| matches!(vote, Vote::Released(true))) > 0)
        };
        let acquired = |(at, acquire)| self.tally(acquire, &round.votes(releases + at));
        let mut answers = Answers {
            releases: (0..releases).map(released).collect(),
            acquires: batch.acquires.iter().enumerate().map(acquired).collect(),
        };
        let mut lost = Vec::new();
        for (at, acquire) in batch.acquires.iter().enumerate() {
            // A failed swap is left for the engine to release, because only the engine knows
            // how much of the claim's `hold_at_least` remains.
            let is_busy = matches!(answers.acquires[at], Ok(Answer::Busy { .. }));
            if is_busy && acquire.replaces.is_none() {
                let claim = &acquire.claim;
                let release = Release {
                    name: claim.name.clone(),
                    id: claim.id,
                    mode: claim.terms.mode,
                    linger: Duration::ZERO,
                };
                lost.push((releases + at, release));
            }
        }
        tokio::join!(
            self.clean_up(round, lost),
            self.commit_tokens(&batch.acquires, &mut answers.acquires)
        );
        answers
    }

    /// The outcome of round one. After an error the engine sends a release, which cleans up.
    fn tally(&self, acquire: &Acquire, votes: &Votes<'_, Vote>) -> Result<Answer> {
        votes.check_quorum_answered()?;
        let highest = votes.answers().filter_map(Vote::offer).max();
        if let Some((token, tokens)) = highest.filter(|_| votes.has_quorum(Vote::is_yes)) {
            return Ok(Answer::Granted { token, tokens, others_wait: false });
        }
        // For a swap, busy means that the old claim is gone for good.
        if acquire.replaces.is_some()
            && votes.count(Vote::is_yes) + votes.unanswered() >= votes.quorum()
        {
            return Err(Error::unavailable("too few of the Redlock nodes with the lock answered"));
        }
        let retries = votes.answers().filter_map(|vote| match vote {
            Vote::Acquired(Answer::Busy { retry, .. }) => Some(*retry),
            _ => None,
        });
        let mut retry = retries.min().unwrap_or_default();
        let mut misses = acquire.place.map_or(0, |place| place.misses);
        if highest.is_some() {
            // The vote may have been split so that nobody won, and then no release will wake us.
            misses += 1;
            retry = retry.min(SPLIT_VOTE_RETRY.pause(misses, &mut self.random.lock()));
        }
        Ok(Answer::Busy {
            retry,
            place: Place { rank: None, misses },
            holder: majority_holder(votes),
        })
    }

    /// Withdraws the claims that won no quorum. It waits for the nodes that have answered, so that
    /// the next attempt is not kept out by this one's claim. The rest follow in the background.
    async fn clean_up(&self, mut round: Round<Vote>, lost: Vec<(usize, Release)>) {
        if lost.is_empty() {
            return round.detach();
        }
        let (nodes, lost) = (self.nodes.clone(), Arc::new(lost));
        let mut withdrawals = Vec::new();
        for (node, ballot) in nodes.iter().zip(&mut round.ballots) {
            match ballot.take() {
                Some(ballot) if ballot.iter().any(Result::is_ok) => {
                    withdrawals.push(withdraw(node.clone(), lost.clone(), ballot))
                }
                Some(ballot) => drop(tokio::spawn(withdraw(node.clone(), lost.clone(), ballot))),
                None => {}
            }
        }
        round.finish(move |node, ballot| withdraw(nodes[node].clone(), lost.clone(), ballot));
        join_all(withdrawals).await;
    }

    /// Round two: records the highest token offered on a majority of nodes. The names in a batch
    /// are distinct, so all of its grants can have the same token.
    async fn commit_tokens(&self, acquires: &[Acquire], answers: &mut [Result<Answer>]) {
        let offer = |answer: &Result<Answer>| match answer {
            Ok(Answer::Granted { token, tokens, .. }) => Some((*token, *tokens)),
            _ => None,
        };
        let Some(first) = answers.iter().filter_map(offer).map(|(token, _)| token).max() else {
            return;
        };
        let tokens = answers.iter().filter_map(offer).map(|(_, tokens)| tokens).max().unwrap_or(1);
        let last = Token(first.get() + u64::from(tokens) - 1);
        let won: Vec<usize> =
            (0..answers.len()).filter(|at| offer(&answers[*at]).is_some()).collect();
        let claims: Vec<Acquire> = won.iter().map(|at| acquires[*at].clone()).collect();
        let mut round = self.start_round(claims, |node, claims| async move {
            node.commit_token(&claims, first, last).await
        });
        round.collect(won.len(), |votes| votes.progress(|held| *held)).await;
        for (call, at) in won.into_iter().enumerate() {
            let votes = round.votes(call);
            answers[at] = votes.check_quorum_answered().and_then(|()| {
                if !votes.has_quorum(|held| *held) {
                    return Err(Error::unavailable(
                        "a Redlock node lost the claim before its token was recorded",
                    ));
                }
                let tokens = tokens.min(acquires[at].tokens);
                Ok(Answer::Granted { token: first, tokens, others_wait: false })
            });
        }
        round.detach();
    }
}
