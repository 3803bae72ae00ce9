//! The kinds of fault, the stores that they suit, and the promises that the design excepts them from.

use std::fmt;

use clap::ValueEnum;

use crate::site::Store;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, ValueEnum)]
pub enum Fault {
    /// SIGKILL, and a new worker in its place.
    KillWorker,
    /// SIGSTOP for up to two leases.
    PauseWorker,
    /// A worker's writes reach the bank after its locks have passed to others.
    LateWrite,
    /// Connections to the store are closed.
    CutLinks,
    /// Each way takes up to a lease.
    DelayLinks,
    /// Requests arrive up to two leases late, after their callers have given up.
    LateRequests,
    /// Requests are applied, and their replies lost.
    DropReplies,
    /// Nothing passes, and no connection closes.
    Partition,
    /// A server is stopped with SIGSTOP.
    PauseServer,
    /// A server is killed, and comes back at once with its data.
    Restart,
    /// The same without its data.
    RestartEmpty,
    /// The primary or leader is killed, and stays down until another has taken over.
    KillPrimary,
    /// The same, after its replicas have stopped receiving its writes.
    LagAndKillPrimary,
    /// The primary is cut off from the other servers, but not from the workers.
    SplitPrimary,
    /// An operator promotes a replica while the primary is up.
    Failover,
    /// A second failover as soon as the first is done, to the primary that was just deposed.
    Failback,
    /// Locks are won on a bare majority, of which one node then restarts empty.
    ThinMajority,
    /// A server's clock is set back.
    ClockBack,
    /// An operator revokes locks.
    Revoke,
    /// An operator deletes locks.
    RevokeNow,
    /// A server's clock jumps ahead by more than a lease.
    ClockAhead,
    /// A server restarts empty with its clock a minute behind.
    RestartInThePast,
    /// Memory pressure under an evicting policy. Only on request, as such a server is refused.
    Evict,
}

/// Which promises are not made for a fault. The fence's always is.
#[derive(Clone, Copy, Debug, Default)]
pub struct Excuse {
    pub overlap: bool,
    pub falling_token: bool,
}

impl Fault {
    pub fn suits(self, store: Store) -> bool {
        use {Fault::*, Store::*};
        match self {
            KillWorker | PauseWorker | LateWrite | Revoke | RevokeNow => true,
            CutLinks | DelayLinks | LateRequests | DropReplies | Partition | PauseServer
            | Restart | RestartEmpty => store != Sqlite,
            KillPrimary => matches!(store, Sentinel | Cluster | Zookeeper),
            LagAndKillPrimary | SplitPrimary | Failover => matches!(store, Sentinel | Cluster),
            Failback => store == Sentinel,
            ThinMajority => store == Redlock,
            ClockBack | ClockAhead => !matches!(store, Sqlite | Zookeeper),
            RestartInThePast => matches!(store, Redis | Postgres | Mysql),
            Evict => store == Redis,
        }
    }

    pub fn all_for(store: Store) -> Vec<Self> {
        let all = Self::value_variants().iter().copied();
        all.filter(|fault| fault.suits(store) && *fault != Self::Evict).collect()
    }

    pub fn excuse(self, store: Store) -> Excuse {
        // Only Redis loses its data in the ordinary course of things, and so is waited out.
        // Elsewhere it takes somebody to delete it.
        let deleted = matches!(self, Self::RestartEmpty | Self::RestartInThePast)
            && matches!(store, Store::Postgres | Store::Mysql);
        let forgotten = matches!(self, Self::RevokeNow | Self::ClockAhead);
        Excuse { overlap: deleted || forgotten, falling_token: self == Self::RestartInThePast }
    }
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().expect("no fault is hidden").get_name())
    }
}
