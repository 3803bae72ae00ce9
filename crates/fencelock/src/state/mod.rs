//! Everything that one client knows and decides, as a state machine.
//!
//! [`ClientState`] does no I/O, reads no clock and wakes no task. It is told what happened with
//! [`handle`](ClientState::handle), and answers with [`Effect`]s. It says what to send to the store
//! with [`next_batch`](ClientState::next_batch), and when it next has something to do with
//! [`next_deadline`](ClientState::next_deadline). The [drivers](crate::driver) do the rest.
//!
//! | File | Decides |
//! |---|---|
//! | [`requests`] | what happens when a task asks for a name or gives up |
//! | [`turns`] | how one grant serves several tasks, and what happens when one releases |
//! | [`holders`] | when a holder is asked to stop, told of its loss, or no longer waited for |
//! | [`attempts`] | what the store's answer to an acquire means for the waiting tasks |
//! | [`served_place`] | which tasks keep the rank of a place that has been served |
//! | [`swaps`] | how a downgrade or a ticket takes the place of another claim |
//! | [`releases`] | how long a release is retried, and what its caller is told |
//! | [`renewals`] | when a grant is renewed, and when it is lost |
//! | [`batches`] | what goes into a batch, and what becomes of one that is never answered |
//! | [`senders`] | which driver sends, and when each has to wake |
//!
//! The tests in `tests` are the specification.

mod attempts;
mod batches;
mod grant;
mod holders;
mod local_queue;
mod messages;
mod owners;
mod releases;
mod renewals;
mod requests;
mod retry;
mod route_queues;
mod senders;
mod served_place;
mod swaps;
#[cfg(test)]
mod tests;
mod turn_state;
mod turns;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use foldhash::fast::FixedState;

use self::batches::InFlightBatch;
use self::grant::GrantId;
pub(crate) use self::grant::{Grant, Stop};
use self::local_queue::LocalQueue;
pub(crate) use self::messages::{
    BatchId, Call, Driver, Effect, Event, Input, LockOptions, OwnerId, ReleaseKind, Reply, Report,
    RequestId,
};
use self::owners::Owners;
use self::renewals::{GrantTimers, KeptGrant};
pub(crate) use self::route_queues::CROWD;
use self::route_queues::RouteQueues;
use self::senders::DispatcherState;
pub(crate) use self::swaps::Swap;
pub(crate) use self::turn_state::TurnState;
use self::turns::Pace;
use crate::clock::Moment;
use crate::name::Name;
use crate::store::{Capacity, Identity};

/// What the state machine needs to know about its client and its store. None of it does I/O.
pub(crate) struct Config {
    pub identity: Identity,
    /// As [`Store::longest_lease`](crate::store::Store::longest_lease).
    pub longest_lease: Duration,
    pub capacity: Capacity,
    /// As [`Store::route`](crate::store::Store::route).
    pub route: Box<dyn Fn(&Name) -> usize + Send>,
    /// As [`Store::margin`](crate::store::Store::margin).
    pub margin: Box<dyn Fn(Duration) -> Duration + Send>,
    /// Whether a dispatcher may be started. Without one, the watchdog sends every call.
    pub allows_dispatcher: bool,
    /// Whether time can pass without the drivers' timers noticing, as when a machine is suspended.
    pub may_be_suspended: bool,
}

/// The state of one client.
///
/// `C` stands for a caller: whatever the drivers need in order to reach the task behind a request.
pub(crate) struct ClientState<C> {
    config: Config,
    random: fastrand::Rng,
    /// The source of every id. It starts at a random number, so that claim ids are unique even if
    /// two clients draw the same client id.
    serial: u64,
    /// The time of the input that is being handled, and the effects that it has had so far.
    now: Moment,
    effects: Vec<Effect<C>>,

    /// The names that are waited for, held exclusively, or being released.
    queues: HashMap<Name, Box<LocalQueue<C>>, FixedState>,
    /// The names whose queue would have nothing but an exclusive grant. Most held names are such,
    /// so they are kept here in less memory.
    merely_held: HashMap<Name, Arc<Grant>, FixedState>,
    /// When each name that is pausing goes back to the store.
    retry_timers: BTreeMap<(Moment, u64), Name>,
    /// The grants that are renewed, and when each next needs attention.
    grants: HashMap<GrantId, KeptGrant<C>, FixedState>,
    grant_timers: GrantTimers,
    /// The grants that are released when a driver next runs, unless a task has taken a turn by then.
    idle: Vec<Arc<Grant>>,
    pace: Pace,
    owners: Owners,

    routes: RouteQueues,
    in_flight: Vec<InFlightBatch<C>>,
    connection: Connection,
    dispatcher: DispatcherState,
    /// When the watchdog will wake without being told to; `None` while it is awake.
    watchdog_wakes_at: Option<Moment>,
    /// Whether a task has made a request since the watchdog last went to sleep.
    had_request: bool,
    /// Whether this client has released a lock, so that another request shows it to be long-lived.
    has_released: bool,

    /// No new request is taken.
    is_closed: bool,
    /// No client or guard is left, so the drivers end when their work does.
    is_dropped: bool,
}

/// Whether the store has passed its checks, before which nothing is asked of it.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Connection {
    NotYet,
    Connecting { since: Moment },
    Ready,
}

impl<C: Clone> ClientState<C> {
    pub fn new(config: Config, mut random: fastrand::Rng) -> Self {
        let hasher = FixedState::with_seed(random.u64(..));
        Self {
            serial: random.u64(1..1 << 62),
            random,
            now: Moment::default(),
            effects: Vec::new(),
            queues: HashMap::with_hasher(hasher.clone()),
            merely_held: HashMap::with_hasher(hasher.clone()),
            retry_timers: BTreeMap::new(),
            grants: HashMap::with_hasher(hasher),
            grant_timers: GrantTimers::default(),
            idle: Vec::new(),
            pace: Pace::default(),
            owners: Owners::default(),
            routes: RouteQueues::new(config.capacity),
            in_flight: Vec::new(),
            connection: Connection::NotYet,
            dispatcher: DispatcherState::Absent,
            watchdog_wakes_at: None,
            had_request: false,
            has_released: false,
            is_closed: false,
            is_dropped: false,
            config,
        }
    }

    /// Takes in what happened at `now`, and appends what has to be done about it to `effects`.
    pub fn handle(&mut self, now: Moment, input: Input<C>, effects: &mut Vec<Effect<C>>) {
        self.now = now;
        std::mem::swap(&mut self.effects, effects);
        match input {
            Input::Request { id, name, options, no_wait, caller } => {
                self.request(id, &name, options, no_wait, caller);
            }
            Input::WaitOver { id, name } => self.end_wait(id, &name),
            Input::Cancel { id, name } => self.cancel(id, &name),
            Input::Release { turn, owner, kind, caller } => {
                self.end_turn(&turn, owner, kind, caller)
            }
            Input::Lose { grant, loss } => self.lose(&grant, loss),
            Input::WakeUp(name) => self.wake_up(name),
            Input::Connected(outcome) => self.connected(outcome),
            Input::Replied(id, reply) => self.complete(id, reply),
            Input::Tick(driver) => {
                self.note_awake(driver);
                if driver == self.releaser_of_idle_grants() {
                    let idle = std::mem::take(&mut self.idle);
                    self.release_idle_grants(idle);
                }
                self.fire_grant_timers();
                self.fire_retry_timers();
                if driver == Driver::Watchdog {
                    self.supervise_dispatcher();
                }
            }
            Input::DispatcherStopped => self.dispatcher_stopped(),
            Input::Close => self.close(),
            Input::CloseTimedOut => self.lose_all(),
            Input::Dropped => {
                (self.is_closed, self.is_dropped) = (true, true);
                self.release_idle_grants(self.kept_grants());
            }
        }
        self.wake_drivers();
        std::mem::swap(&mut self.effects, effects);
    }

    /// The id for an [`Input::Request`] that is handled next.
    pub fn new_request_id(&mut self) -> RequestId {
        RequestId(self.next_serial())
    }

    /// Whether a task of this client waits for `name`, holds it exclusively or is releasing it, or
    /// whether it has a grant with turns to spare.
    pub fn has_local_queue(&self, name: &Name) -> bool {
        self.queues.contains_key(name) || self.merely_held.contains_key(name)
    }

    pub fn is_closed(&self) -> bool {
        self.is_closed
    }

    /// Whether nothing is held, waited for or still to be released.
    pub fn is_idle(&self) -> bool {
        self.queues.is_empty()
            && self.grants.is_empty()
            && self.in_flight.iter().all(InFlightBatch::is_abandoned)
    }

    /// Whether the drivers can end.
    pub fn is_finished(&self) -> bool {
        self.is_dropped && self.is_idle()
    }

    /// Whether no task waits for `name`, but the store has yet to be told so.
    pub fn is_leaving(&self, name: &Name) -> bool {
        self.queues.get(name).is_some_and(|queue| queue.is_sending && queue.head().is_none())
    }

    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn report(&mut self, name: &Name, event: Event) {
        self.effects.push(Effect::Report(Report { name: name.clone(), event }));
    }

    /// Changes a name's queue. Afterwards the name is put in line to be sent if it has something
    /// to send, or forgotten if nothing is left of it.
    fn with_queue(&mut self, name: &Name, change: impl FnOnce(&mut Self, &mut LocalQueue<C>)) {
        let (key, mut queue) = self.queues.remove_entry(name).unwrap_or_else(|| {
            (name.clone(), LocalQueue::new(name.clone(), self.merely_held.remove(name)))
        });
        change(self, &mut queue);
        self.admit(&mut queue);
        self.refuse_if_held_locally(&mut queue);
        if queue.head().is_none() && queue.releases.is_empty() {
            self.end_pause(&mut queue);
        }
        if !queue.is_sending && queue.has_something_to_send(self.now) {
            queue.is_sending = true;
            self.routes.push_name((self.config.route)(name), name.clone());
        }
        if queue.is_needed() {
            self.queues.insert(key, queue);
        } else {
            self.merely_held.extend(queue.exclusive.map(|grant| (key, grant)));
            shrink_if_sparse(&mut self.queues);
            shrink_if_sparse(&mut self.merely_held);
        }
    }
}

/// Gives memory back after a burst, so that it follows the locks in use.
fn shrink_if_sparse<K: Eq + std::hash::Hash, V>(map: &mut HashMap<K, V, FixedState>) {
    if map.capacity() > 1024.max(8 * map.len()) {
        map.shrink_to(2 * map.len());
    }
}
