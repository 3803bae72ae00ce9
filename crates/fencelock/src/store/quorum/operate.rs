//! One picture of the locks from what each node has.

use std::collections::BTreeMap;

use super::poll::{Poll, Standing};
use crate::{ClaimId, Holder, Result, Status};

/// The held names, with the holders that a majority may have. Partial wins are left out.
pub(super) async fn agree(mut poll: Poll<Vec<Status>>) -> Result<Vec<Status>> {
    poll.collect(1, |votes, _| votes.standing(|_| true).min(Standing::Likely)).await;
    let votes = poll.votes(0);
    let mut copies: BTreeMap<&str, BTreeMap<Option<ClaimId>, Vec<&Holder>>> = BTreeMap::new();
    for status in votes.answers().flatten() {
        for holder in &status.holders {
            copies.entry(&status.name).or_default().entry(holder.claim).or_default().push(holder);
        }
    }
    let unheard = poll.ballots.len() - votes.answers().count();
    // A node that missed round two has only its own offer for a token.
    let agreed = |copies: Vec<&Holder>| {
        let shared_by =
            |holder: &&Holder| copies.iter().filter(|other| other.token == holder.token).count();
        copies
            .iter()
            .copied()
            .max_by_key(shared_by)
            .filter(|_| copies.len() + unheard >= votes.quorum())
            .cloned()
    };
    let status = |(name, claims): (&str, BTreeMap<_, _>)| {
        let mut holders: Vec<Holder> = claims.into_values().filter_map(agreed).collect();
        holders.sort_by_key(|holder| holder.token);
        Status { name: name.to_owned(), holders, waiting: 0 }
    };
    let outcome =
        votes.check().map(|()| copies.into_iter().map(status).filter(Status::is_held).collect());
    poll.detach();
    outcome
}
