//! Calls waiting to be batched, in one lane for each of the store's routes.

use std::collections::VecDeque;

use crate::store::Capacity;

pub(super) struct Lanes<T> {
    lanes: Vec<Lane<T>>,
    capacity: Capacity,
}

struct Lane<T> {
    waiting: VecDeque<T>,
    flights: usize,
}

impl<T> Lanes<T> {
    pub fn new(capacity: Capacity) -> Self {
        Self { lanes: Vec::new(), capacity }
    }

    /// Returns whether the lane was empty.
    pub fn push(&mut self, route: usize, call: T) -> bool {
        if self.lanes.len() <= route {
            self.lanes.resize_with(route + 1, || Lane { waiting: VecDeque::new(), flights: 0 });
        }
        self.lanes[route].waiting.push_back(call);
        self.lanes[route].waiting.len() == 1
    }

    /// The next batch that may go, with its route. It is in flight until [`Lanes::landed`].
    pub fn take(&mut self) -> Option<(usize, Vec<T>)> {
        let Capacity { batch, flights } = self.capacity;
        let mut lanes = self.lanes.iter_mut().enumerate();
        let (route, lane) =
            lanes.find(|(_, lane)| !lane.waiting.is_empty() && lane.flights < flights)?;
        lane.flights += 1;
        let calls = lane.waiting.drain(..lane.waiting.len().min(batch)).collect();
        if lane.waiting.is_empty() {
            lane.waiting.shrink_to(1024);
        }
        Some((route, calls))
    }

    pub fn landed(&mut self, route: usize) {
        self.lanes[route].flights -= 1;
    }
}
