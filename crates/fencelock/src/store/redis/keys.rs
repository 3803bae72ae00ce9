//! The keys and channels of a name.

use crate::address;
use crate::slot::{slot_of, tag_for, tag_of};
use crate::{Error, Result};

/// Starts every helper key, after the URL's prefix.
const RESERVED: &str = "__fencelock:";

#[derive(Clone, Debug)]
pub(super) struct Keys {
    pub prefix: String,
    /// What a client's id is appended to, for its own wake-up channel.
    pub wake_prefix: String,
    cluster: bool,
}

impl Keys {
    pub fn new(prefix: String, cluster: bool) -> Result<Self> {
        crate::name::plain_text("store URL: `prefix`", &prefix)?;
        if cluster && prefix.contains('{') && tag_of(prefix.as_bytes()).is_none() {
            return Err(address::invalid("on a Cluster, a { in `prefix` must begin a whole {tag}"));
        }
        Ok(Self { wake_prefix: format!("{prefix}{RESERVED}wake:"), prefix, cluster })
    }

    pub fn check(name: &str) -> Result<()> {
        match name.starts_with(RESERVED) {
            true => Err(Error::invalid(format_args!(
                "invalid lock name {name:?}: on Redis, {RESERVED} starts fencelock's own keys"
            ))),
            false => Ok(()),
        }
    }

    pub fn lock(&self, name: &str) -> String {
        [&self.prefix, name].concat()
    }

    /// Zero outside a Cluster.
    pub fn slot(&self, name: &str) -> u16 {
        match (self.cluster, self.prefix.is_empty()) {
            (false, _) => 0,
            (true, true) => slot_of(name),
            (true, false) => slot_of(self.lock(name)),
        }
    }

    fn helper(&self, slot: u16, kind: &str) -> String {
        match self.cluster {
            true => format!("{}{RESERVED}{{{}}}:{kind}", self.prefix, tag_for(slot)),
            false => [&self.prefix, RESERVED, kind].concat(),
        }
    }

    pub fn counter(&self, slot: u16) -> String {
        self.helper(slot, "token")
    }

    /// What a name in `slot` is appended to, for its queue.
    pub fn queue_prefix(&self, slot: u16) -> String {
        self.helper(slot, "queue:")
    }

    fn redissons(&self, kind: &str, name: &str) -> String {
        match self.lock(name) {
            key if key.contains('{') => format!("{kind}:{key}"),
            key => format!("{kind}:{{{key}}}"),
        }
    }

    /// Where Redisson's locks, read-write locks apart, announce a release.
    pub fn redisson_channel(&self, name: &str) -> String {
        self.redissons("redisson_lock__channel", name)
    }

    /// Where Redisson's read-write locks announce a release.
    pub fn redisson_rw_channel(&self, name: &str) -> String {
        self.redissons("redisson_rwlock", name)
    }

    /// `RFencedLock`'s counter, unless the name's braces put it in another slot. Java cannot lock
    /// such a name.
    pub fn redisson_counter(&self, name: &str) -> Option<String> {
        Some(self.redissons("redisson_lock_token", name)).filter(|key| self.is_beside(key, name))
    }

    pub fn is_beside(&self, key: &str, name: &str) -> bool {
        !self.cluster || slot_of(key) == self.slot(name)
    }

    /// The SCAN pattern for the names that start with `start`.
    pub fn pattern(&self, start: &str) -> String {
        let escape = |c| "*?[]\\".contains(c).then_some('\\').into_iter().chain([c]);
        self.lock(start).chars().flat_map(escape).chain(['*']).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_layout_is_fixed() {
        let (plain, cluster) =
            (Keys::new("app:".into(), false).unwrap(), Keys::new(String::new(), true).unwrap());
        assert_eq!(plain.lock("order:1"), "app:order:1");
        assert_eq!(plain.counter(0), "app:__fencelock:token");
        assert_eq!(plain.queue_prefix(0), "app:__fencelock:queue:");
        assert_eq!(plain.redisson_counter("a").unwrap(), "redisson_lock_token:{app:a}");
        // The check value of the Cluster specification.
        assert_eq!(cluster.slot("123456789"), 0x31C3);
        assert_eq!(cluster.counter(cluster.slot("1")), "__fencelock:{1}:token");
    }

    #[test]
    fn helper_keys_share_the_slot_and_the_prefix_of_any_name() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut text = |most| -> String {
            (0..random.usize(..most))
                .filter_map(|_| random.choice(['{', '}', 'a', ':', 'é']))
                .collect()
        };
        for _ in 0..20_000 {
            let (Ok(keys), name) = (Keys::new(text(5), true), text(8)) else { continue };
            let slot = slot_of(keys.lock(&name));
            for key in [keys.counter(slot), keys.queue_prefix(slot) + &name] {
                assert!(slot_of(&key) == slot && key.starts_with(&keys.prefix), "{key} for {name}");
            }
        }
    }
}
