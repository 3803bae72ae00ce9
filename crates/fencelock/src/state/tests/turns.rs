//! Passing one grant from task to task.

use super::*;
use crate::claim::Terms;

fn labelled(label: &str, mode: Mode) -> LockOptions {
    let mut options = in_mode(mode);
    options.terms.label = Some(label.into());
    options
}

fn limited(limit: Duration, mode: Mode) -> LockOptions {
    LockOptions { at_most: Some(limit), ..in_mode(mode) }
}

/// The first task is granted the name with tokens 10 to 12, and the others asked after it.
fn granted_to_first(tasks: &[(Task, LockOptions)]) -> Client {
    let mut client = Client::new();
    for (task, options) in tasks {
        client.lock(task, options.clone());
    }
    assert_eq!(client.exchange(granted(10, 3)).acquires[0].tokens, 16);
    client
}

/// Ann holds the name with tokens 10 to 12, and the others wait behind her.
fn contended(others: &[(Task, LockOptions)]) -> Client {
    let mut client = granted_to_first(&[&[("ann", exclusive())], others].concat());
    assert_eq!(client.told(), ["ann: token 10"]);
    client
}

/// The token and the label that the next renewal shows, which has to come 100 ms from now.
#[track_caller]
fn shown_next(client: &mut Client) -> (u64, Option<String>) {
    assert_eq!(client.sleep(), ms(100));
    let calls = client.run(Driver::Watchdog).0;
    let [Call::Renew(id, renewals)] = &calls[..] else { panic!("{calls:?}") };
    client.reply_to_renewal(*id, Ok(Renewal::Renewed));
    (renewals[0].turn.unwrap().get(), renewals[0].claim.terms.label.as_deref().map(Into::into))
}

#[track_caller]
fn assert_goes_back_to_the_store(client: &mut Client, holder: Task) {
    client.release(holder);
    assert_eq!(client.told(), NOTHING);
    let sent = client.sent();
    assert_eq!((sent.releases.len(), sent.acquires.len()), (1, 1));
}

#[test]
fn a_grant_passes_on_with_the_next_token_until_its_tokens_run_out() {
    let mut client = contended(&[("bob", exclusive()), ("cy", exclusive()), ("di", exclusive())]);
    client.release("ann");
    client.release("bob");
    assert_eq!(client.told(), ["bob: token 11", "ann: released", "cy: token 12", "bob: released"]);
    client.sends_nothing(Driver::Watchdog);
    assert_goes_back_to_the_store(&mut client, "cy");
}

#[test]
fn a_block_has_twice_the_tokens_that_the_last_one_used_up_to_a_limit() {
    let mut client = Client::new();
    let mut tasks = ["ann", "bob"].into_iter().cycle();
    tasks.clone().take(2).for_each(|task| client.lock(task, exclusive()));
    let mut blocks = Vec::new();
    while blocks.len() < 8 {
        let sent = client.sent();
        blocks.push(sent.acquires[0].tokens);
        client.reply(&sent, Ok(true), granted(1, sent.acquires[0].tokens));
        for task in tasks.by_ref().take(sent.acquires[0].tokens as usize) {
            client.release(task);
            client.lock(task, exclusive());
        }
    }
    assert_eq!(blocks, [16, 30, 58, 114, 226, 450, 512, 512]);
}

#[test]
fn turns_end_after_a_short_time_so_that_other_clients_get_theirs() {
    let mut client = contended(&[("bob", exclusive())]);
    client.pass(ms(4));
    assert_goes_back_to_the_store(&mut client, "ann");
}

#[test]
fn a_task_with_another_mode_or_lease_or_a_minimum_hold_needs_a_grant_of_its_own() {
    let mut brief = exclusive();
    brief.terms.lease = LEASE / 2;
    for options in [brief, at_least(LEASE), in_mode(Mode::Shared)] {
        assert_goes_back_to_the_store(&mut contended(&[("bob", options)]), "ann");
    }
}

#[test]
fn a_turn_that_lasts_is_shown_to_the_store_with_its_token_and_label() {
    let mut client = contended(&[("bob", labelled("nightly", Mode::Exclusive))]);
    client.release("ann");
    assert_eq!(client.told(), ["bob: token 11", "ann: released"]);
    assert_eq!(shown_next(&mut client), (11, Some("nightly".into())));
    assert!(client.sleep() > LEASE / 4);
}

#[test]
fn a_hold_limit_counts_from_the_start_of_its_own_turn() {
    let limit = || limited(ms(50), Mode::Exclusive);
    let mut client = granted_to_first(&[("ann", limit()), ("bob", limit()), ("cy", exclusive())]);
    client.pass(ms(1));
    client.release("ann");
    assert_eq!(client.valid_for("bob"), ms(50));
    client.release("bob");
    assert!(client.valid_for("cy") > LEASE / 2);
}

#[test]
fn a_turn_at_its_hold_limit_keeps_the_next_out_for_the_margin_and_no_longer() {
    let mut client = contended(&[("bob", limited(ms(50), Mode::Exclusive)), ("cy", exclusive())]);
    client.release("ann");
    client.told();
    assert_eq!(client.sleep(), ms(50));
    client.sleep();
    assert_eq!(client.told(), ["bob: lost, HoldLimit"]);
    client.renew(Ok(Renewal::Renewed));
    client.sleep();
    assert_eq!(client.now - Moment::default(), ms(550));
    assert_eq!(client.exchange(granted(20, 1)).releases.len(), 1);
    assert_eq!(client.told(), ["cy: token 20"]);
}

#[test]
fn readers_join_one_claim_which_is_released_when_the_last_leaves() {
    let mut client = granted_to_first(&["ann", "bob"].map(|task| (task, in_mode(Mode::Shared))));
    client.try_now("cy", in_mode(Mode::Shared));
    assert_eq!(client.told(), ["ann: token 10", "bob: token 11", "cy: token 12"]);
    client.release("cy");
    client.release("ann");
    client.sends_nothing(Driver::Watchdog);
    assert!(client.valid_for("ann").is_zero() && !client.valid_for("bob").is_zero());
    client.release("bob");
    assert_eq!(client.exchange(busy()).releases.len(), 1);
    client.assert_remembers_nothing();
}

#[test]
fn a_reader_joins_neither_late_nor_past_a_writer_so_that_writers_are_not_starved() {
    for is_late in [true, false] {
        let mut client = granted_to_first(&["ann", "bob"].map(|it| (it, in_mode(Mode::Shared))));
        client.told();
        if is_late {
            client.pass(ms(4));
        } else {
            client.lock("writer", exclusive());
        }
        client.lock("cy", in_mode(Mode::Shared));
        client.exchange(busy());
        assert_eq!(client.told(), NOTHING);
    }
}

#[test]
fn a_claim_with_several_readers_shows_the_labels_of_those_that_are_left() {
    let reader = |task, label| (task, labelled(label, Mode::Shared));
    let mut client = granted_to_first(&[reader("ann", "a"), reader("bob", "b"), reader("cy", "a")]);
    assert_eq!(shown_next(&mut client), (10, Some("a, b".into())));
    client.release("bob");
    assert_eq!(shown_next(&mut client), (10, Some("a".into())));
}

#[test]
fn one_readers_hold_limit_or_blocked_runtime_does_not_end_anothers_turn() {
    let shared = in_mode(Mode::Shared);
    let readers =
        [("ann", limited(ms(50), Mode::Shared)), (BLOCKED, shared.clone()), ("cy", shared)];
    let mut client = granted_to_first(&readers);
    client.told();
    while client.now < Moment::default() + LEASE {
        let (calls, sleep) = client.run(Driver::Watchdog);
        match &calls[..] {
            [Call::Renew(id, _)] => client.reply_to_renewal(*id, Ok(Renewal::Renewed)),
            [] => client.pass(sleep),
            calls => panic!("{calls:?}"),
        }
    }
    assert_eq!(client.told(), ["ann: lost, HoldLimit"]);
    assert!(client.turns[BLOCKED].accept(client.now).is_err() && !client.valid_for("cy").is_zero());
    client.release("cy");
    assert_eq!(client.sent().releases.len(), 1);
}

#[test]
fn of_the_readers_of_a_revoked_claim_only_one_that_heeds_a_stop_gets_time_to_finish() {
    let mut client = granted_to_first(&["ann", "bob"].map(|task| (task, in_mode(Mode::Shared))));
    client.told();
    client.turns["bob"].heed_stop();
    client.sleep();
    client.renew(Ok(Renewal::Revoked));
    assert_eq!(client.told(), ["bob: stopping", "ann: lost, Revoked"]);
    assert!(!client.valid_for("bob").is_zero());
}

#[test]
fn a_permit_passes_from_task_to_task_and_admits_one_at_a_time() {
    let mut client =
        granted_to_first(&["ann", "bob", "cy"].map(|it| (it, in_mode(Mode::Permits(2)))));
    client.exchange(busy());
    assert_eq!(client.told(), ["ann: token 10"]);
    client.release("ann");
    assert_eq!(client.told(), ["bob: token 11", "ann: released"]);
}

#[test]
fn a_later_name_is_kept_for_the_task_that_has_just_got_an_earlier_one() {
    for is_taken in [true, false] {
        let all_names = Some(["job", "log"].map(|name| Name::new(name).unwrap()).into());
        let both = LockOptions { all_names, least_tokens: 3, ..exclusive() };
        let mut client = contended(&[("bob", both.clone())]);
        client.ask("ann's log", "log", both.clone(), false);
        assert_eq!(client.exchange(granted(20, 3)).acquires[0].tokens, 3);
        client.release("ann");
        client.release("ann's log");
        assert_eq!(client.told()[1..], ["bob: token 11", "ann: released", "ann's log: released"]);
        if is_taken {
            client.ask("bob's log", "log", both, false);
            assert_eq!(client.told(), ["bob's log: token 21"]);
        } else {
            assert_eq!(client.sleep(), ms(2));
            assert_eq!(&*client.sent().releases[0].name, "log");
        }
    }
}

#[test]
fn a_grant_that_is_lost_does_not_pass_on() {
    let mut client = contended(&[("bob", exclusive())]);
    client.handle(Input::Lose {
        grant: client.turns["ann"].grant.clone(),
        loss: crate::Loss::Fenced,
    });
    assert_eq!(client.told(), ["ann: lost, Fenced"]);
    assert_goes_back_to_the_store(&mut client, "ann");
}

#[test]
fn a_downgrade_goes_ahead_of_the_waiters_and_replaces_the_claim_without_a_release() {
    let mut client = contended(&[("bob", exclusive())]);
    client.downgrade("reader", "ann");
    let swap = &client.exchange(granted(20, 1)).acquires[0];
    assert_eq!((swap.replaces, swap.place), (Some(client.turns["ann"].grant.claim.id), None));
    client.release("ann");
    assert_eq!(client.told(), ["reader: token 20", "ann: released"]);
    assert!(client.sent().releases.is_empty());
}

#[test]
fn a_grant_does_not_pass_on_after_a_downgrade_that_may_have_replaced_it() {
    let mut client = contended(&[("bob", exclusive())]);
    client.downgrade("reader", "ann");
    let swap = client.sent();
    client.cancel("reader");
    client.release("ann");
    assert_eq!(client.told(), NOTHING);
    client.reply(&swap, Ok(true), granted(20, 1));
    assert_eq!(client.sent().releases.len(), 2);
}

/// A minority of Redlock's nodes may have made the swap.
#[test]
fn a_downgrade_that_is_answered_busy_is_released_with_its_hold_at_least() {
    let mut client = Client::new();
    client.hold("ann", at_least(LEASE));
    client.downgrade("bob", "ann");
    let shared = client.exchange(busy()).acquires[0].claim.id;
    let sent = client.sent();
    assert!(
        matches!(&sent.releases[..], [release] if (release.id, release.linger) == (shared, LEASE))
    );
}

/// The tasks wait at rank 7, and the first is then granted the name with tokens to spare.
fn served_after_waiting(tasks: &[(Task, LockOptions)]) -> Client {
    let mut client = Client::new();
    for (task, options) in tasks {
        client.lock(task, options.clone());
    }
    client.exchange(busy());
    client.wake_up();
    client.exchange(granted(10, 2));
    client
}

/// The rank of the next attempt, which is granted.
#[track_caller]
fn next_rank(client: &mut Client) -> Option<u64> {
    client.exchange(granted(20, 2)).acquires[0].place.unwrap().rank
}

#[test]
fn a_task_that_needs_its_own_claim_keeps_the_rank_if_it_was_waiting_when_that_was_served() {
    let short = LockOptions::exclusive(LEASE / 2);
    let mut client = served_after_waiting(&[("ann", exclusive()), ("bob", short)]);
    client.lock("cy", exclusive());
    client.release("ann");
    assert_eq!(next_rank(&mut client), Some(7));
    client.release("bob");
    assert_eq!(next_rank(&mut client), None);
}

#[test]
fn the_rank_is_kept_only_for_the_time_of_the_first_claims_turns() {
    let shared = in_mode(Mode::Shared);
    let mut client =
        served_after_waiting(&[("ann", exclusive()), ("bob", shared), ("cy", exclusive())]);
    client.pass(ms(3));
    client.release("ann");
    assert_eq!(next_rank(&mut client), Some(7));
    client.pass(ms(1));
    client.release("bob");
    assert_eq!(next_rank(&mut client), None);
}

#[test]
fn the_rank_is_not_kept_after_a_minimum_hold_a_permit_or_the_last_token() {
    let permit = in_mode(Mode::Permits(2));
    let brief_permit =
        LockOptions { terms: Terms { lease: LEASE / 2, ..permit.terms.clone() }, ..exclusive() };
    for (first, second) in [(at_least(LEASE), exclusive()), (permit, brief_permit)] {
        let mut client = served_after_waiting(&[("ann", first), ("bob", second)]);
        client.release("ann");
        assert_eq!(next_rank(&mut client), None);
    }
    let mut client = served_after_waiting(&["ann", "bob", "cy"].map(|task| (task, exclusive())));
    client.release("ann");
    client.release("bob");
    assert_eq!(next_rank(&mut client), None);
}

#[test]
fn a_writer_behind_local_readers_keeps_the_rank_only_if_they_are_quick() {
    let served = || {
        let mut client = Client::new();
        client.lock("ann", in_mode(Mode::Shared));
        client.lock("bob", exclusive());
        for answer in [busy(), granted(10, 2)] {
            client.wake_up();
            let attempt = client.sent();
            client.pass(ms(1));
            client.reply(&attempt, Ok(true), answer);
        }
        client
    };
    let mut client = served();
    client.sends_nothing(Driver::Watchdog);
    client.release("ann");
    assert_eq!(next_rank(&mut client), Some(7));

    let mut client = served();
    assert_eq!(client.sleep(), ms(1));
    assert_eq!(client.exchange(busy()).acquires[0].place.unwrap().rank, None);
}
