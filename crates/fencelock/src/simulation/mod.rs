//! The real engine and quorum on virtual time, over simulated servers and a bad network.
//!
//! A seed decides everything: the [`plan`], the [`work`], each message's fate on its [`link`] and
//! the [`weather`]. The [`oracle`] sees all processes at once and checks the promises.
//!
//! `FENCELOCK_SEEDS=7` or `FENCELOCK_SEEDS=0..100000` picks the seeds.

mod link;
mod node;
mod oracle;
mod plan;
mod process;
mod weather;
mod work;
mod world;

use std::ops::Range;

use self::oracle::{Breach, Promise};
use self::plan::Safeguard;
use self::world::simulate;

const SEEDS: Range<u64> = 0..600;
const CONTROL_SEEDS: Range<u64> = 0..3000;

fn chosen_seeds() -> Range<u64> {
    let Ok(text) = std::env::var("FENCELOCK_SEEDS") else { return SEEDS };
    let number = |text: &str| text.trim().parse().expect("FENCELOCK_SEEDS is N or FROM..TO");
    match text.split_once("..") {
        Some((from, to)) => number(from)..number(to),
        None => number(&text)..number(&text) + 1,
    }
}

#[test]
fn every_seed_keeps_the_promises() {
    let (seeds, mut guards, mut losses) = (chosen_seeds(), 0, 0);
    let mut failed: Vec<(u64, Breach)> = Vec::new();
    for seed in seeds.clone() {
        let outcome = simulate(seed, None, false);
        (guards, losses) = (guards + outcome.guards, losses + outcome.losses);
        failed.extend(outcome.breach.map(|breach| (seed, breach)));
    }
    if let Some((seed, _)) = failed.first() {
        println!("{}", simulate(*seed, None, true).trace.join("\n"));
        panic!("{} seeds failed: {:#?}", failed.len(), &failed[..failed.len().min(10)]);
    }
    println!("seeds {seeds:?}: {guards} guards, of which {losses} were lost");
    assert!(seeds != SEEDS || guards > 10 * SEEDS.end && losses > SEEDS.end / 4, "too tame");
}

#[test]
fn a_redlock_downgrade_that_splits_the_nodes_keeps_hold_at_least() {
    for seed in [18_514, 94_604] {
        let breach = simulate(seed, None, false).breach;
        assert!(breach.is_none(), "seed {seed}: {breach:?}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    let trace = |seed| simulate(seed, None, true).trace;
    for seed in 0..30 {
        assert_eq!(trace(seed), trace(seed), "seed {seed}");
    }
    assert_ne!(trace(0)[1..], trace(1)[1..]);
}

/// Finds a seed that breaks `promise` without `safeguard`, and keeps it with.
fn needs(promise: Promise, safeguard: Safeguard) {
    let broken = |seed, off| simulate(seed, off, false).breach.map(|breach| breach.promise);
    let seed = CONTROL_SEEDS.clone().find(|seed| broken(*seed, Some(safeguard)) == Some(promise));
    let seed = seed.unwrap_or_else(|| panic!("no seed broke {promise:?} without {safeguard:?}"));
    println!("without {safeguard:?}, seed {seed} breaks {promise:?}");
    assert_eq!(broken(seed, None), None);
}

#[test]
fn guards_overlap_without_the_drift_margin() {
    needs(Promise::Exclusion, Safeguard::Margin);
}

#[test]
fn guards_overlap_without_the_restart_grace() {
    needs(Promise::Exclusion, Safeguard::RestartGrace);
}

#[test]
fn guards_overlap_if_a_release_ignores_the_claim_id() {
    needs(Promise::Exclusion, Safeguard::ClaimId);
}

#[test]
fn a_loss_goes_untold_if_the_watchdog_blocks_with_the_application() {
    needs(Promise::LossNotice, Safeguard::OwnThread);
}

#[test]
fn tokens_fall_without_redlocks_second_round() {
    needs(Promise::RisingTokens, Safeguard::RoundTwo);
}

#[test]
fn tokens_fall_without_the_clock_floor() {
    needs(Promise::RisingTokens, Safeguard::ClockFloor);
}

#[test]
fn ghosts_stay_without_releases() {
    needs(Promise::NoGhost, Safeguard::Release);
}

#[test]
fn a_process_is_overtaken_without_the_queue() {
    needs(Promise::Fairness, Safeguard::Queue);
}

#[test]
fn the_store_grows_if_claims_never_lapse() {
    needs(Promise::BoundedMemory, Safeguard::Expiry);
}
