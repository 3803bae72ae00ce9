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
    /// When to look for a renewal next; `None` after the loss.
    look: Option<Instant>,
}

fn deadline(held: &Held, kill_after: Duration) -> Deadline {
    // In this order, a pause between the two readings makes the deadline earlier, never later.
    let now = sys::now();
    Deadline::before(now + held.valid_for(), held.lease(), kill_after)
}

impl<'a> Lease<'a> {
    pub fn new(held: &'a Held, kill_after: Duration) -> Self {
        let look = Some(Instant::now() + held.lease() / 64);
        Self { held, kill_after, deadline: deadline(held, kill_after), look }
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
            let latest = deadline(self.held, self.kill_after);
            if latest.kill > self.deadline.kill + step {
                self.deadline = latest;
                return Some(latest);
            }
        }
    }
}
