//! Follows a lock's validity, and turns it into the keeper's deadlines.

use std::time::Duration;

use fencelock::Held;
use tokio::time::{Instant, sleep_until};

use super::countdown::Deadline;
use crate::sys;

pub struct Lease<'a> {
    held: &'a Held,
    kill_after: Duration,
    pub deadline: Deadline,
    /// The longest validity seen. It is well short of the lease on a ZooKeeper ensemble.
    span: Duration,
    /// When to look for a renewal next; `None` after the loss.
    look: Option<Instant>,
}

impl<'a> Lease<'a> {
    pub fn new(held: &'a Held, kill_after: Duration) -> Self {
        let look = Some(Instant::now() + held.lease() / 64);
        let mut lease =
            Self { held, kill_after, deadline: Deadline::NEVER, span: Duration::ZERO, look };
        lease.deadline = lease.read();
        lease
    }

    fn read(&mut self) -> Deadline {
        // In this order, a pause between the two readings makes the deadline earlier, never later.
        let (now, left) = (sys::now(), self.held.valid_for());
        self.span = self.span.max(left);
        Deadline::before(now + left, self.held.lease(), self.span, self.kill_after)
    }

    /// Waits for a renewal or the loss; after that, there is nothing. It is cancel safe.
    pub async fn next_deadline(&mut self) -> Option<Deadline> {
        let step = self.held.lease() / 64;
        loop {
            let look = self.look?;
            tokio::select! {
                biased;
                _ = self.held.lost() => {
                    // The store keeps a revoked claim until the last deadline, and no longer.
                    self.look = None;
                    return Some(self.deadline.brought_forward(sys::now()));
                }
                () = sleep_until(look) => self.look = Some(Instant::now() + step),
            }
            let latest = self.read();
            if latest.kill > self.deadline.kill + step {
                self.deadline = latest;
                return Some(latest);
            }
        }
    }
}
