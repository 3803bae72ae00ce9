//! All of a client's gates, and what tasks do to them. No I/O, and time is an argument.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use foldhash::fast::FixedState;
use tokio::sync::{Notify, oneshot};

use super::gate::{Gate, Ticket, Waiter, Want};
use super::grant::Grant;
use super::lanes::Lanes;
use super::schedule::{Farewell, Schedule};
use crate::claim::ClientId;
use crate::clock::Moment;
use crate::name::Name;
use crate::store::Store;
use crate::telemetry::{Meters, Telemetry};
use crate::{Error, Result};

pub(super) struct Table {
    pub gates: HashMap<Name, Box<Gate>, FixedState>,
    pub agenda: Agenda,
    pub schedule: Schedule,
    pub telemetry: Telemetry,
    /// No new request is taken.
    pub closed: bool,
    /// No handle is left, so the pump and the watchdog end when their work does.
    pub abandoned: bool,
}

/// What the pump is to do: the gates that have something to send, and those that will have.
pub(super) struct Agenda {
    pub store: Arc<dyn Store>,
    pub lanes: Lanes<Name>,
    pub looks: BTreeMap<(Moment, i64), Name>,
    pub alarm: Arc<Notify>,
    pub client: ClientId,
    pub random: fastrand::Rng,
    serial: i64,
}

impl Agenda {
    pub fn next_serial(&mut self) -> i64 {
        self.serial += 1;
        self.serial
    }

    pub fn look_at(&mut self, name: &Name, gate: &mut Gate, when: Moment) {
        self.look_now(gate);
        let key = (when, self.next_serial());
        self.looks.insert(key, name.clone());
        gate.next_look = Some(key);
    }

    pub fn look_now(&mut self, gate: &mut Gate) {
        if let Some(key) = gate.next_look.take() {
            self.looks.remove(&key);
        }
    }
}

impl Table {
    pub fn new(store: Arc<dyn Store>, client: ClientId, mut random: fastrand::Rng) -> Self {
        Self {
            gates: HashMap::with_hasher(FixedState::with_seed(random.u64(..))),
            schedule: Schedule::default(),
            telemetry: Telemetry::new(store.kind()),
            agenda: Agenda {
                lanes: Lanes::new(store.capacity()),
                store,
                looks: BTreeMap::new(),
                alarm: Arc::default(),
                client,
                // A random start makes claim ids unique even if two clients draw the same id.
                serial: random.i64(1..1 << 62),
                random,
            },
            closed: false,
            abandoned: false,
        }
    }

    /// Changes a name's gate, then sends it to the store or forgets it, as its new state demands.
    pub fn with_gate<T>(
        &mut self,
        name: &Name,
        now: Moment,
        change: impl FnOnce(&mut Gate, &mut Agenda, &mut Schedule) -> T,
    ) -> T {
        let agenda = &mut self.agenda;
        let gate = match self.gates.get_mut(name) {
            Some(gate) => gate,
            None => self.gates.entry(name.clone()).or_default(),
        };
        let result = change(gate, agenda, &mut self.schedule);
        if gate.head().is_none() {
            agenda.look_now(gate);
        } else if gate.has_impatient() && gate.held_here(now) {
            gate.fail_impatient(u64::MAX, || Error::busy(name));
        }
        if !gate.active && (!gate.releases.is_empty() || gate.wants_leave() || gate.wants_look(now))
        {
            gate.active = true;
            if agenda.lanes.push(agenda.store.route(name), name.clone()) {
                agenda.alarm.notify_one();
            }
        } else if gate.is_unused() {
            self.gates.remove(name);
            if self.gates.capacity() > 1024.max(8 * self.gates.len()) {
                self.gates.shrink_to(2 * self.gates.len());
            }
        }
        result
    }

    /// Queues a task. With `no_wait`, one look decides.
    pub fn enqueue(
        &mut self,
        name: &Name,
        want: Want,
        meters: Arc<Meters>,
        no_wait: bool,
        now: Moment,
    ) -> Result<(i64, oneshot::Receiver<Result<Ticket>>)> {
        if self.closed {
            return Err(Error::closed());
        }
        let (reply, receiver) = oneshot::channel();
        self.with_gate(name, now, |gate, agenda, _| {
            if let Some(holding) = gate.holding.as_ref().filter(|_| gate.held_here(now)) {
                want.terms.mode.check_kind(holding.grant.claim.terms.mode, name)?;
            }
            let mut serial = agenda.next_serial();
            if want.replaces.is_some() {
                serial = -serial;
                // From here on the exclusive claim may be gone, so it serves no further turn.
                gate.holding.iter_mut().for_each(|holding| holding.spare = 0..0);
            }
            gate.push(Waiter { serial, want, meters, last_look: None, reply });
            if no_wait && gate.end_wait(serial) {
                agenda.look_now(gate);
            }
            Ok((serial, receiver))
        })
    }

    /// A task's wait is over. Only a fresh answer tells a busy lock from an outage, so one more
    /// look decides, unless the outage is already known.
    pub fn end_wait(&mut self, name: &Name, serial: i64, now: Moment) {
        self.with_gate(name, now, |gate, agenda, _| match gate.failure.clone() {
            Some((error, _)) if !gate.held_here(now) => {
                gate.fail(|waiter| waiter.serial == serial, &error);
            }
            _ if gate.end_wait(serial) => agenda.look_now(gate),
            _ => {}
        });
    }

    /// Takes a task out of the queue, if it is still there.
    pub fn cancel(&mut self, name: &Name, serial: i64, now: Moment) {
        self.with_gate(name, now, |gate, agenda, _| {
            let mode = |gate: &Gate| gate.head().map(|head| head.want.terms.mode);
            let before = mode(gate);
            gate.remove(serial);
            if mode(gate) != before {
                gate.woken = true;
                agenda.look_now(gate);
            }
        });
    }

    /// A holder is done. Its grant passes to the next task, or goes back to the store.
    pub fn end_turn(&mut self, grant: &Arc<Grant>, farewell: Farewell, now: Moment) {
        self.with_gate(&grant.claim.name, now, |gate, agenda, schedule| {
            if gate.pass_turn(grant, now) {
                return;
            }
            gate.holding.take_if(|holding| Arc::ptr_eq(&holding.grant, grant));
            if schedule.release(grant, farewell, now) {
                gate.releases.push(grant.clone());
                agenda.look_now(gate);
            }
        });
    }

    /// Has the name's head look again, or with `None` every head.
    pub fn wake(&mut self, name: Option<&str>, now: Moment) {
        let names: Vec<Name> = match name {
            Some(name) => {
                self.gates.get_key_value(name).map(|(name, _)| name.clone()).into_iter().collect()
            }
            None => {
                let waited_for = self.gates.iter().filter(|(_, gate)| gate.head().is_some());
                waited_for.map(|(name, _)| name.clone()).collect()
            }
        };
        for name in names {
            self.with_gate(&name, now, |gate, agenda, _| {
                gate.woken = true;
                agenda.look_now(gate);
            });
        }
    }

    /// Fails every waiter, and every request from now on.
    pub fn close(&mut self, now: Moment) {
        self.closed = true;
        for name in self.gates.keys().cloned().collect::<Vec<_>>() {
            self.with_gate(&name, now, |gate, _, _| gate.fail(|_| true, &Error::closed()));
        }
    }

    /// Whether nothing is held, waited for or still to be released.
    pub fn is_idle(&self) -> bool {
        self.gates.is_empty() && self.schedule.is_empty()
    }
}
