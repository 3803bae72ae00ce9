//! The faults of a run, other than those of single messages.

use std::sync::Arc;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::sleep;

use super::plan::{Climate, ms};
use super::process::Thread;
use super::world::World;
use crate::name::Name;

/// Faults start within this time.
const SEASON: Duration = ms(1500);

#[derive(Clone, Copy, Debug)]
enum Fault {
    Pause,
    Block,
    Crash,
    /// One process from all nodes.
    Isolate,
    /// One process from one node.
    Partition,
    /// One node, which keeps its data.
    Outage,
    RestartEmpty,
    Revoke,
}

/// Inflicts the run's faults, and returns when the last is over.
pub async fn blow(world: Arc<World>, mut random: Rng) {
    use Fault::*;
    let plan = &world.plan;
    let (menu, most): (&[Fault], _) = match plan.climate {
        Climate::Storm => (
            &[
                Pause,
                Pause,
                Block,
                Crash,
                Isolate,
                Isolate,
                Partition,
                Outage,
                RestartEmpty,
                Revoke,
            ],
            8,
        ),
        Climate::Calm => (&[Block], 2),
        Climate::Contest => return,
    };
    if plan.climate == Climate::Calm {
        (0..random.usize(..=(plan.nodes - 1) / 2))
            .for_each(|node| world.node(node, |node| node.down = true));
    }
    let faults = (0..random.usize(..=most)).map(|_| {
        let fault = menu[random.usize(..menu.len())];
        tokio::spawn(inflict(world.clone(), fault, random.fork()))
    });
    for fault in faults.collect::<Vec<_>>() {
        fault.await.expect("a fault does not panic");
    }
    world.network().stormy = false;
}

async fn inflict(world: Arc<World>, fault: Fault, mut random: Rng) {
    sleep(SEASON.mul_f32(random.f32())).await;
    let process = &world.processes[random.usize(..world.processes.len())];
    let (from, to) = (process.index, random.usize(..world.plan.nodes));
    let length = world.plan.lease.mul_f32(2.0 * random.f32());
    world.note(format_args!("{fault:?} (p{from}, n{to}) for {length:?}"));
    match fault {
        Fault::Pause | Fault::Block => {
            let thread =
                if let Fault::Pause = fault { Thread::Background } else { Thread::Application };
            process.stop(thread);
            sleep(length).await;
            process.resume(thread, world.now(), &mut random);
        }
        Fault::Crash => {
            process.stop(Thread::Background);
            world.crashes[from].notify_one();
        }
        Fault::Isolate | Fault::Partition => {
            let nodes = if let Fault::Isolate = fault { 0..world.plan.nodes } else { to..to + 1 };
            world.network().cuts.extend(nodes.map(|to| (from, to, world.now() + length)));
            sleep(length).await;
        }
        Fault::Outage => {
            world.node(to, |node| node.down = true);
            sleep(length).await;
            world.node(to, |node| node.down = false);
        }
        Fault::RestartEmpty => {
            let counters = (0..world.plan.nodes).map(|node| world.node(node, |node| node.counter));
            let last_token = counters.max().unwrap_or(0);
            let clock = world.node(to, |node| node.restart_empty());
            world.oracle().excuse_lost_data(clock <= last_token);
        }
        Fault::Revoke => {
            let name = Name::new("a").expect("a valid name");
            (0..world.plan.nodes).for_each(|node| world.node(node, |node| node.revoke(&name)));
        }
    }
}
