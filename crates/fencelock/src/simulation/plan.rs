//! What a seed decides before the run starts.

use std::time::Duration;

use fastrand::Rng;

/// The longest that the network keeps a message.
pub const LONGEST_DELAY: Duration = ms(700);
pub const LONGEST_AT_LEAST: Duration = ms(800);

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Something that a control switches off, in the simulated store or process.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Safeguard {
    Margin,
    RestartGrace,
    ClaimId,
    OwnThread,
    RoundTwo,
    ClockFloor,
    Release,
    Queue,
    Expiry,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Climate {
    /// Every fault. Safety must hold, and all must be well once it is over.
    Storm,
    /// Only blocked applications, and a minority of dead nodes. No lock may be lost or linger.
    Calm,
    /// No fault, one name and patient tasks. Nobody may be overtaken.
    Contest,
}

#[derive(Debug)]
pub struct Plan {
    pub climate: Climate,
    /// More than one make a Redlock.
    pub nodes: usize,
    pub processes: usize,
    pub tasks: usize,
    /// How many requests each task makes.
    pub rounds: usize,
    /// The longest that a request asks for.
    pub lease: Duration,
    pub timeout: Duration,
    /// The share of messages that meet a fault in a storm.
    pub mishaps: f32,
    /// How far the nodes' clocks are apart.
    pub skew: Duration,
    pub off: Option<Safeguard>,
}

impl Plan {
    pub fn draw(random: &mut Rng, off: Option<Safeguard>) -> Self {
        let (climate, nodes) = match random.u8(..10) {
            0 => (Climate::Contest, 1),
            1 => (Climate::Calm, 1),
            2 => (Climate::Calm, random.usize(3..=5)),
            3..=6 => (Climate::Storm, 1),
            _ => (Climate::Storm, [3, 3, 4, 5][random.usize(..4)]),
        };
        Self {
            climate,
            nodes,
            processes: random.usize(2..=3),
            tasks: random.usize(1..=3),
            rounds: if nodes == 1 { 8 } else { 4 },
            lease: ms(random.u64(300..=600)),
            timeout: ms(random.u64(40..=400)),
            mishaps: [0.0, 0.03, 0.2][random.usize(..3)],
            skew: [ms(0), ms(100), ms(3_600_000)][random.usize(..3)],
            off,
        }
    }

    pub fn has(&self, safeguard: Safeguard) -> bool {
        self.off != Some(safeguard)
    }

    pub fn is_redlock(&self) -> bool {
        self.nodes > 1
    }
}
