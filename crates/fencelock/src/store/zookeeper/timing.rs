//! How long a session can be counted on, without I/O.
//!
//! The leader ends a session one timeout after it last heard of it. A follower does not tell it of
//! each request, not even of a write: it names the sessions that it has heard from in its answer to
//! the leader's ping, which comes every half tick. So a confirmed write proves nothing about the
//! timer. Three requests do:
//!
//! 1. A beat, sent at `s`, is answered. The follower has now noted the session.
//! 2. A second beat, sent more than half a tick after that answer, is answered. A beat is a `sync`,
//!    which passes through the leader, so a ping sent in between reached the follower ahead of it.
//! 3. A write, sent after that, is committed. It followed the ping's answer over one connection, so
//!    the leader has restarted the timer; and it needed a quorum, so any later leader starts its
//!    own timers later still.
//!
//! The session then lasts until `s` plus the timeout. A reconnection on the way does no harm, as it
//! restarts the leader's timer directly. The write of step 3 is the grant or renewal itself.

use std::collections::VecDeque;
use std::time::Duration;

use crate::clock::Moment;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Timing {
    /// The session timeout that the server agreed to.
    pub lease: Duration,
    /// The time between the leader's pings. `None` on a standalone server, which keeps the timer
    /// itself and restarts it at each request.
    pub ping: Option<Duration>,
}

impl Timing {
    /// Without the real `tick` it assumes the longest: servers grant no session under two ticks.
    pub fn of_ensemble(lease: Duration, tick: Option<Duration>) -> Self {
        Self { lease, ping: Some(tick.unwrap_or(lease / 2) / 2) }
    }

    pub fn beat(&self) -> Duration {
        self.lease / 32
    }

    /// How long before a request the session's timer may have been started. It allows for a ping
    /// that is one beat late, and for the two beats that a proof is older than it need be.
    pub fn lag(&self) -> Duration {
        self.ping.map_or(Duration::ZERO, |ping| ping + 3 * self.beat() + self.lease / 160)
    }
}

/// The answered beats that may yet serve as step 1.
pub(super) struct Beats {
    gap: Duration,
    sent_and_answered: VecDeque<(Moment, Moment)>,
}

impl Beats {
    pub fn new(timing: Timing) -> Self {
        let gap = timing.ping.unwrap_or_default() + timing.beat();
        Self { gap, sent_and_answered: VecDeque::new() }
    }

    /// Notes an answered beat. Returns the moment from which a write that is sent from now on
    /// proves the timer to run, if this beat has moved it.
    pub fn answered(&mut self, sent: Moment, now: Moment) -> Option<Moment> {
        let beats = &mut self.sent_and_answered;
        let relayed = beats.partition_point(|&(_, answered)| answered + self.gap <= sent);
        let proof = beats.drain(..relayed).next_back().map(|(sent, _)| sent);
        beats.push_back((sent, now));
        proof
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LEASE: Duration = Duration::from_millis(3200);

    fn at(millis: u64) -> Moment {
        Moment::default() + Duration::from_millis(millis)
    }

    #[test]
    fn a_beat_counts_only_once_a_ping_must_have_followed_its_answer() {
        let mut beats = Beats::new(Timing::of_ensemble(LEASE, None));
        assert_eq!(beats.answered(at(0), at(500)), None);
        assert_eq!(beats.answered(at(1399), at(5000)), None);
        assert_eq!(beats.answered(at(5000), at(5001)), Some(at(0)));
        assert_eq!(beats.answered(at(5901), at(5902)), Some(at(5000)));
    }

    #[test]
    fn steady_beats_keep_the_proof_within_the_lag() {
        for tick in [None, Some(Duration::from_millis(200))] {
            let timing = Timing::of_ensemble(LEASE, tick);
            let (mut beats, mut proof) = (Beats::new(timing), at(0));
            for sent in (0..10_000).step_by(100) {
                assert!(at(sent + 5) <= proof + timing.lag(), "at {sent} ms with {tick:?}");
                proof = beats.answered(at(sent), at(sent + 5)).unwrap_or(proof);
            }
        }
    }
}
