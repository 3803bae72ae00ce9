//! A race on Redlock that random faults hit about once in 100,000 seeds.
//!
//! One of three nodes is out of reach. A release overtakes its claim's renewal on one of the others,
//! so the renewal finds the claim on too few nodes. The holder is then cut off, and can undo nothing.

use fastrand::Rng;
use tokio::time::sleep;

use super::plan::{Plan, Scenario, ms};
use super::world::{World, block_on};

async fn is_free_after_the_release(seed: u64) -> bool {
    let mut random = Rng::with_seed(seed);
    let plan = Plan {
        scenario: Scenario::HarmlessFaults,
        nodes: 3,
        has_standby: false,
        lease: ms(600),
        timeout: ms(40),
        ..Plan::draw(&mut random, None)
    };
    let world = World::new(plan, &mut random, false);
    let [holder, rival] = [0, 1].map(|index| world.client(&world.processes[index], &mut random));
    world.network().cuts.push((0, 0, ms(60_000)));
    let guard = holder.lock("a").await.unwrap();

    sleep(ms(random.u64(160..=200))).await;
    guard.release().await.unwrap();
    sleep(ms(random.u64(..=8))).await;
    world.network().cuts.extend([1, 2].map(|node| (0, node, ms(60_000))));
    rival.lock("a").wait(ms(200)).await.is_ok()
}

#[test]
fn a_renewal_does_not_take_back_a_claim_that_was_released() {
    let is_taken_back = |seed: &u64| !block_on(is_free_after_the_release(*seed));
    assert_eq!((0..1000).find(is_taken_back), None);
}
