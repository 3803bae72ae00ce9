//! The real engine and quorum on virtual time, over simulated servers and a bad network.
//!
//! A seed decides everything: the [`plan`], the [`work`], each message's fate on its [`link`] and
//! the [`faults`]. The [`oracle`] sees all processes at once and checks the promises.
//!
//! `FENCELOCK_SEEDS=7` or `FENCELOCK_SEEDS=0..100000` picks the seeds.

mod crossed_release;
mod faults;
mod late_renewal;
mod link;
mod node;
mod oracle;
mod plan;
mod process;
mod work;
mod world;

use std::ops::Range;

use self::oracle::{Promise, Violation};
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
    let mut failed: Vec<(u64, Violation)> = Vec::new();
    for seed in seeds.clone() {
        let outcome = simulate(seed, None, false);
        (guards, losses) = (guards + outcome.guards, losses + outcome.losses);
        failed.extend(outcome.violation.map(|violation| (seed, violation)));
    }
    if let Some((seed, _)) = failed.first() {
        println!("{}", simulate(*seed, None, true).trace.join("\n"));
        panic!("{} seeds failed: {:#?}", failed.len(), &failed[..failed.len().min(10)]);
    }
    println!("seeds {seeds:?}: {guards} guards, of which {losses} were lost");
    assert!(
        seeds != SEEDS || guards > 10 * SEEDS.end && losses > SEEDS.end / 8,
        "the seeds exercise too little"
    );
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
    let broken =
        |seed, off| simulate(seed, off, false).violation.map(|violation| violation.promise);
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
fn guards_overlap_without_the_grace() {
    needs(Promise::Exclusion, Safeguard::Grace);
}

#[test]
fn guards_overlap_after_an_eviction_unless_locks_are_listed() {
    needs(Promise::Exclusion, Safeguard::Listing);
}

#[test]
fn guards_overlap_after_a_failback_unless_failovers_are_counted() {
    needs(Promise::Exclusion, Safeguard::Term);
}

#[test]
fn a_lock_is_lost_if_its_holder_cannot_reclaim_it() {
    needs(Promise::Renewal, Safeguard::Reclaim);
}

#[test]
fn guards_overlap_without_proof_that_the_server_is_the_primary() {
    needs(Promise::Exclusion, Safeguard::Proof);
}

#[test]
fn guards_overlap_if_a_release_ignores_the_claim_id() {
    needs(Promise::Exclusion, Safeguard::ClaimId);
}

#[test]
fn a_lock_is_lost_if_the_watchdog_blocks_with_the_application() {
    needs(Promise::Renewal, Safeguard::OwnThread);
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

/// In these seeds a resume that waits without limit never gets a deciding vote from the nodes.
#[test]
fn a_ticket_on_which_redlock_stays_split_keeps_nobody_out_for_ever() {
    for seed in [3469, 6889, 15839] {
        let violation = simulate(seed, None, false).violation;
        assert!(violation.is_none(), "seed {seed}: {violation:?}");
    }
}
