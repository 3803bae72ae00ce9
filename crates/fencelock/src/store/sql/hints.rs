//! Remembers a few names whose rows could not be guessed, to save the next wasted guess.

use std::hash::BuildHasher;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use foldhash::fast::RandomState;

use crate::name::Name;

/// Hashes of names. A wrong hint costs one round trip and nothing else.
#[derive(Default)]
pub(super) struct Hints {
    hasher: RandomState,
    slots: [AtomicU64; 32],
}

impl Hints {
    fn slot(&self, name: &Name) -> (&AtomicU64, u64) {
        let hash = self.hasher.hash_one(name);
        (&self.slots[hash as usize % self.slots.len()], hash)
    }

    pub fn needs_read(&self, name: &Name) -> bool {
        let (slot, hash) = self.slot(name);
        slot.load(Relaxed) == hash
    }

    pub fn note(&self, name: &Name, needs_read: bool) {
        let (slot, hash) = self.slot(name);
        match needs_read {
            true => slot.store(hash, Relaxed),
            false => _ = slot.compare_exchange(hash, 0, Relaxed, Relaxed),
        }
    }
}
