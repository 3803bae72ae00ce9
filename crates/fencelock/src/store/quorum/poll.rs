//! Asking every node at once, and going on as soon as enough have answered.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::BoxFuture;
use futures_util::stream::{FuturesUnordered, StreamExt};
use tokio::time::{Instant, timeout_at};

use crate::{Error, ErrorKind, Result};

/// The least time that slow nodes get to change an outcome that a majority has left open.
const GRACE: Duration = Duration::from_millis(100);

/// One node's answers, one for each call.
pub(super) type Ballot<T> = Vec<Result<T>>;

/// How far the answers so far decide one call.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Standing {
    /// Too few have answered to say anything.
    Open,
    /// There is an outcome, which the rest could still change.
    Likely,
    Settled,
}

/// The answers so far to one call.
pub(super) struct Votes<'a, T> {
    ballots: &'a [Option<Ballot<T>>],
    call: usize,
}

impl<'a, T> Votes<'a, T> {
    pub fn quorum(&self) -> usize {
        self.ballots.len() / 2 + 1
    }

    fn all(&self) -> impl Iterator<Item = &'a Result<T>> {
        self.ballots.iter().flatten().map(|ballot| &ballot[self.call])
    }

    pub fn answers(&self) -> impl Iterator<Item = &'a T> {
        self.all().flatten()
    }

    pub fn count(&self, vote: impl Fn(&T) -> bool) -> usize {
        self.answers().filter(|answer| vote(answer)).count()
    }

    pub fn has_quorum(&self, vote: impl Fn(&T) -> bool) -> bool {
        self.count(vote) >= self.quorum()
    }

    /// How a call stands that needs a quorum of `yes`.
    pub fn standing(&self, yes: impl Fn(&T) -> bool) -> Standing {
        let silent = self.ballots.iter().filter(|ballot| ballot.is_none()).count();
        let (yes, answered) = (self.count(yes), self.answers().count());
        match (answered >= self.quorum(), yes + silent >= self.quorum()) {
            _ if yes >= self.quorum() || answered + silent < self.quorum() => Standing::Settled,
            (true, false) => Standing::Settled,
            (true, true) => Standing::Likely,
            (false, _) => Standing::Open,
        }
    }

    /// Fails unless a quorum answered at all. A lasting error is the outcome only if it leaves no quorum.
    pub fn check(&self) -> Result<()> {
        if self.has_quorum(|_| true) {
            return Ok(());
        }
        let errors = || self.all().filter_map(|vote| vote.as_ref().err());
        let lasting: Vec<&Error> =
            errors().filter(|error| error.kind() != ErrorKind::Unavailable).collect();
        let nodes = self.ballots.len();
        Err(match (lasting.first(), errors().next()) {
            (Some(error), _) if lasting.len() > nodes - self.quorum() => {
                Error::new(error.kind(), error)
            }
            (_, first) => Error::unavailable(format_args!(
                "{} of {nodes} Redlock nodes failed, which leaves no majority; one says: {}",
                errors().count(),
                first.map_or_else(String::new, |error| error
                    .to_string()
                    .replace("store unavailable: ", ""))
            )),
        })
    }
}

/// One question put to several nodes.
pub(super) struct Poll<T> {
    /// By node.
    pub ballots: Vec<Option<Ballot<T>>>,
    pending: FuturesUnordered<BoxFuture<'static, (usize, Ballot<T>)>>,
    /// By node: whether its last answer was a failure, so that it is not worth waiting for.
    failing: Arc<[AtomicBool]>,
}

impl<T: Send + 'static> Poll<T> {
    pub fn start<Fut>(failing: &Arc<[AtomicBool]>, ask: impl Fn(usize) -> Fut) -> Self
    where
        Fut: Future<Output = Ballot<T>> + Send + 'static,
    {
        let cast = |node| {
            let (asked, failing) = (ask(node), failing.clone());
            Box::pin(async move {
                let ballot = asked.await;
                failing[node]
                    .store(!ballot.is_empty() && ballot.iter().all(Result::is_err), Relaxed);
                (node, ballot)
            }) as BoxFuture<'static, _>
        };
        let nodes = 0..failing.len();
        Self {
            ballots: nodes.clone().map(|_| None).collect(),
            pending: nodes.map(cast).collect(),
            failing: failing.clone(),
        }
    }

    pub fn votes(&self, call: usize) -> Votes<'_, T> {
        Votes { ballots: &self.ballots, call }
    }

    /// Collects ballots until each of `calls` calls is settled, or likely and the rest have had their chance.
    pub async fn collect(
        &mut self,
        calls: usize,
        standing: impl Fn(Votes<'_, T>, usize) -> Standing,
    ) {
        let (started, mut deadline) = (Instant::now(), None);
        loop {
            let next = match deadline {
                Some(deadline) => timeout_at(deadline, self.pending.next()).await.ok().flatten(),
                None => self.pending.next().await,
            };
            let Some((node, ballot)) = next else { return };
            self.ballots[node] = Some(ballot);
            let worth_waiting = || {
                self.ballots
                    .iter()
                    .zip(&*self.failing)
                    .any(|(ballot, failing)| ballot.is_none() && !failing.load(Relaxed))
            };
            match (0..calls).map(|call| standing(self.votes(call), call)).min() {
                Some(Standing::Open) => {}
                Some(Standing::Likely) if worth_waiting() => {
                    deadline.get_or_insert(Instant::now() + GRACE.max(started.elapsed()));
                }
                _ => return,
            }
        }
    }

    /// Lets the nodes that have not answered finish in the background, and gives each one's ballot to `late`.
    pub fn finish<Fut>(self, late: impl Fn(usize, Ballot<T>) -> Fut + Send + 'static)
    where
        Fut: Future<Output = ()> + Send + 'static,
    {
        if !self.pending.is_empty() {
            let nodes = self.ballots.len();
            tokio::spawn(
                self.pending
                    .map(move |(node, ballot)| late(node, ballot))
                    .for_each_concurrent(nodes, |tidy| tidy),
            );
        }
    }

    pub fn detach(self) {
        self.finish(|_, _| async {});
    }
}
