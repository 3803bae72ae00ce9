//! The two rounds of a grant, and the clean-up of partial wins.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;

use super::poll::{Ballot, Poll, Votes};
use super::{Quorum, Voter};
use crate::store::{Acquire, Answer, Answers, Batch, Place, Release};
use crate::{Error, Result, Token};

/// A node's answer to a release or an acquire.
#[derive(Clone, Copy)]
enum Vote {
    Released(bool),
    Looked(Answer),
}

impl Vote {
    fn offer(&self) -> Option<(Token, u32)> {
        match self {
            Self::Looked(Answer::Granted { token, tokens }) => Some((*token, *tokens)),
            _ => None,
        }
    }

    /// Whether it counts towards the call's success.
    fn is_yes(&self) -> bool {
        !matches!(self, Self::Looked(Answer::Busy { .. }))
    }
}

/// Takes back what one node may have of the looks that lost, given by their positions in its ballot.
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
    pub(super) async fn exchange(&self, batch: &Batch) -> Answers {
        let releases = batch.releases.len();
        let copy = Batch {
            leaves: Vec::new(),
            releases: batch.releases.clone(),
            acquires: batch.acquires.clone(),
        };
        if copy.releases.is_empty() && copy.acquires.is_empty() {
            return Answers::default();
        }
        let mut poll = self.poll(copy, |node, batch| async move {
            let Answers { releases, acquires } = node.apply(&batch).await;
            let releases = releases.into_iter().map(|found| found.map(Vote::Released));
            releases.chain(acquires.into_iter().map(|answer| answer.map(Vote::Looked))).collect()
        });
        poll.collect(releases + batch.acquires.len(), |votes, _| votes.standing(Vote::is_yes))
            .await;

        let released = |call| {
            let votes = poll.votes(call);
            votes.check().map(|()| votes.count(|vote| matches!(vote, Vote::Released(true))) > 0)
        };
        let looked = |(at, acquire)| self.tally(acquire, &poll.votes(releases + at));
        let mut answers = Answers {
            releases: (0..releases).map(released).collect(),
            acquires: batch.acquires.iter().enumerate().map(looked).collect(),
        };
        let busy = |(at, acquire): (usize, &Acquire)| {
            let claim = &acquire.claim;
            let release = || Release {
                name: claim.name.clone(),
                id: claim.id,
                mode: claim.terms.mode,
                linger: Duration::ZERO,
            };
            // The engine releases a downgrade, whose claim has to keep its `hold_at_least`.
            (matches!(answers.acquires[at], Ok(Answer::Busy { .. })) && acquire.replaces.is_none())
                .then(|| (releases + at, release()))
        };
        let lost = batch.acquires.iter().enumerate().filter_map(busy).collect();
        tokio::join!(self.clean_up(poll, lost), self.seal(&batch.acquires, &mut answers.acquires));
        answers
    }

    /// The outcome of round one. After an error the engine sends a release, which cleans up.
    fn tally(&self, acquire: &Acquire, votes: &Votes<'_, Vote>) -> Result<Answer> {
        votes.check()?;
        let highest = votes.answers().filter_map(Vote::offer).max();
        if let Some((token, tokens)) = highest.filter(|_| votes.has_quorum(Vote::is_yes)) {
            return Ok(Answer::Granted { token, tokens });
        }
        let retries = votes.answers().filter_map(|vote| match vote {
            Vote::Looked(Answer::Busy { retry, .. }) => Some(*retry),
            _ => None,
        });
        let mut retry = retries.min().unwrap_or_default();
        let mut misses = acquire.place.map_or(0, |place| place.misses);
        if highest.is_some() {
            // The vote may have been split with nobody winning, and then no release will come.
            let backoff = Duration::from_millis(2 << misses.min(8));
            retry = retry.min(backoff.mul_f32(self.random.lock().f32()));
            misses += 1;
        }
        Ok(Answer::Busy { retry, place: Place { rank: None, misses } })
    }

    /// Waits for the nodes that granted, so that the next look does not meet this one's claim.
    async fn clean_up(&self, mut poll: Poll<Vote>, lost: Vec<(usize, Release)>) {
        if lost.is_empty() {
            return poll.detach();
        }
        let (nodes, lost) = (self.nodes.clone(), Arc::new(lost));
        let mut prompt = Vec::new();
        for (node, ballot) in nodes.iter().zip(&mut poll.ballots) {
            match ballot.take() {
                Some(ballot) if ballot.iter().any(Result::is_ok) => {
                    prompt.push(withdraw(node.clone(), lost.clone(), ballot))
                }
                Some(ballot) => drop(tokio::spawn(withdraw(node.clone(), lost.clone(), ballot))),
                None => {}
            }
        }
        poll.finish(move |node, ballot| withdraw(nodes[node].clone(), lost.clone(), ballot));
        join_all(prompt).await;
    }

    /// Round two. The batch's names are distinct, so all its grants share the highest offer.
    async fn seal(&self, acquires: &[Acquire], answers: &mut [Result<Answer>]) {
        let offer = |answer: &Result<Answer>| {
            answer.as_ref().ok().and_then(|answer| Vote::Looked(*answer).offer())
        };
        let Some(first) = answers.iter().filter_map(offer).map(|(token, _)| token).max() else {
            return;
        };
        let tokens = answers.iter().filter_map(offer).map(|(_, tokens)| tokens).max().unwrap_or(1);
        let last = Token(first.get() + u64::from(tokens) - 1);
        let won: Vec<usize> =
            (0..answers.len()).filter(|at| offer(&answers[*at]).is_some()).collect();
        let claims: Vec<Acquire> = won.iter().map(|at| acquires[*at].clone()).collect();
        let mut poll =
            self.poll(claims, |node, claims| async move { node.seal(&claims, first, last).await });
        poll.collect(won.len(), |votes, _| votes.standing(|held| *held)).await;
        for (call, at) in won.into_iter().enumerate() {
            let votes = poll.votes(call);
            answers[at] = votes.check().and_then(|()| match votes.has_quorum(|held| *held) {
                true => {
                    Ok(Answer::Granted { token: first, tokens: tokens.min(acquires[at].tokens) })
                }
                false => Err(Error::unavailable(
                    "a Redlock node lost the claim before its token was recorded",
                )),
            });
        }
        poll.detach();
    }
}
