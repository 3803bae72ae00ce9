//! The claims whose renewal is under way.
//!
//! A renewal that crosses its claim's release finds it gone from some nodes, just as after their
//! failure. It must not then acquire the claim again.

use std::collections::HashSet;

use parking_lot::Mutex;

use crate::ClaimId;
use crate::claim::Claim;
use crate::name::Name;
use crate::store::{Batch, Renew};

#[derive(Default)]
pub(super) struct Renewing(Mutex<HashSet<(Name, ClaimId)>>);

impl Renewing {
    pub fn start(&self, renewals: &[Renew]) {
        self.0.lock().extend(renewals.iter().map(|it| (it.claim.name.clone(), it.claim.id)));
    }

    /// Forgets the claims that `batch` releases or replaces.
    pub fn note_batch(&self, batch: &Batch) {
        let mut claims = self.0.lock();
        let released = batch.releases.iter().map(|it| (&it.name, it.id));
        let replaced = batch.acquires.iter().filter_map(|it| Some((&it.claim.name, it.replaces?)));
        for (name, id) in released.chain(replaced) {
            claims.remove(&(name.clone(), id));
        }
    }

    /// Returns whether the claim is still wanted.
    pub fn end(&self, claim: &Claim) -> bool {
        self.0.lock().remove(&(claim.name.clone(), claim.id))
    }
}
