//! Re-entry. A task has no thread to be known by, so the owner is a value.

use std::collections::HashMap;
use std::fmt;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use crate::engine::Hold;
use crate::name::Name;
use crate::{Client, Error, Mode, Request, Result};

/// An identity whose nested locks on a name share one grant and one token.
///
/// The lock is released when the last of its guards is. A nested request keeps the first one's
/// lease, label and hold limits. It may ask for less (shared inside exclusive) but not for more.
/// Clones are the same owner.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> fencelock::Result<()> {
/// let owner = fencelock::connect("memory:").await?.owner();
/// let outer = owner.lock("account:7").await?;
/// let inner = owner.lock("account:7").await?;
/// assert_eq!(outer.token(), inner.token());
/// # Ok(())
/// # }
/// ```
#[derive(Clone, Debug)]
pub struct Owner {
    client: Client,
    nesting: Arc<Nesting>,
}

impl Owner {
    pub(crate) fn new(client: Client) -> Self {
        Self { client, nesting: Arc::default() }
    }

    /// As [`Client::lock`], re-entering a name that this owner holds.
    pub fn lock(&self, name: impl AsRef<str>) -> Request {
        self.lock_all([name])
    }

    /// As [`Client::lock_all`], re-entering the names that this owner holds.
    pub fn lock_all(&self, names: impl IntoIterator<Item: AsRef<str>>) -> Request {
        Request::new(self.client.clone(), Some(self.nesting.clone()), names)
    }
}

/// Locked while the owner's first request for a name is under way, so that a second one shares its
/// grant instead of waiting behind it for ever.
type Slot = Arc<tokio::sync::Mutex<Weak<Hold>>>;

/// What an owner holds. The count of nested guards is the `Arc`'s, which no resent request can raise.
#[derive(Default)]
pub(crate) struct Nesting(Mutex<HashMap<Name, Slot>>);

impl Nesting {
    fn slot(&self, name: &Name) -> Slot {
        let mut slots = self.0.lock();
        if slots.len() == slots.capacity() {
            slots.retain(|_, slot| {
                Arc::strong_count(slot) > 1
                    || slot.try_lock().is_ok_and(|hold| hold.strong_count() > 0)
            });
            // Room for as many again keeps the sweeps rare.
            let live = slots.len();
            slots.shrink_to(2 * live);
            slots.reserve(live);
        }
        slots.entry(name.clone()).or_default().clone()
    }

    /// The owner's hold on `name`, taken by `fresh` if it has none.
    pub async fn enter(
        &self,
        name: &Name,
        mode: Mode,
        wait: Duration,
        fresh: impl Future<Output = Result<Hold>>,
    ) -> Result<Arc<Hold>> {
        let slot = self.slot(name);
        let Ok(mut slot) = tokio::time::timeout(wait, slot.lock()).await else {
            // Only the store can say whether the first request is held up by a holder or an outage.
            // The holder may by then be that request itself.
            return match fresh.await {
                Err(busy) if busy.is_busy() => {
                    tokio::task::yield_now().await;
                    let hold = slot.try_lock().ok().and_then(|slot| slot.upgrade());
                    reenter(hold.ok_or(busy)?, name, mode)
                }
                hold => hold.map(Arc::new),
            };
        };
        let Some(hold) = slot.upgrade() else {
            let hold = Arc::new(fresh.await?);
            *slot = Arc::downgrade(&hold);
            return Ok(hold);
        };
        reenter(hold, name, mode)
    }
}

fn reenter(hold: Arc<Hold>, name: &Name, mode: Mode) -> Result<Arc<Hold>> {
    let held = hold.turn.grant.claim.terms.mode;
    mode.check_kind(held, name)?;
    if (held, mode) == (Mode::Shared, Mode::Exclusive) {
        return Err(Error::invalid(format_args!(
            "this owner holds {name:?} shared, and would wait for itself to get it exclusively"
        )));
    }
    hold.turn.check().map_err(|loss| Error::lost(name, loss))?;
    Ok(hold)
}

impl fmt::Debug for Nesting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Nesting").finish_non_exhaustive()
    }
}
