//! A `run` inside a `run`.

use crate::bed::Bed;

on_each_store!(
    a_nested_run_shares_the_token_and_group_however_the_url_is_spelt,
    a_nested_run_takes_the_names_that_are_not_held_yet,
    a_nested_run_may_ask_for_less_but_not_for_more,
    a_loss_stops_the_commands_of_nested_runs_on_other_names,
    a_revoked_lock_is_not_re_entered,
);

fn a_nested_run_shares_the_token_and_group_however_the_url_is_spelt(bed: Bed) {
    let respelt = match bed.redis {
        Some(_) => bed.url.replace("redis://127.0.0.1", "REDIS://localhost"),
        None => "sqlite:./locks.db".to_owned(),
    };
    bed.write("show", "echo $FENCELOCK_TOKEN $(ps -o pgid= -p $$)");
    let inner =
        format!("fencelock run -n --store '{respelt}' job -- fencelock run -n job -- sh show");
    bed.write("outer", &format!("sh show; {inner}; fencelock status job >after"));
    let shown = bed.run("run job -- sh outer").success();
    let (outer, inner) = shown.split_once('\n').unwrap();
    assert_eq!(outer, inner);
    assert!(bed.read("after").contains(outer.split(' ').next().unwrap()));
}

fn a_nested_run_takes_the_names_that_are_not_held_yet(bed: Bed) {
    bed.write("inner", "fencelock list | wc -l; echo $FENCELOCK_TOKEN_2 $FENCELOCK_NAME_3");
    bed.write(
        "outer",
        "echo $FENCELOCK_TOKEN; fencelock run -n new a -- sh inner; fencelock status new",
    );
    let shown = bed.run("run a b c -- sh outer").success();
    let lines: Vec<_> = shown.lines().collect();
    assert_eq!(lines[1..], ["5", lines[0], "\"new\" is free"]);
}

fn a_nested_run_may_ask_for_less_but_not_for_more(bed: Bed) {
    bed.run("run job -- fencelock run -n -s job -- true").success();
    bed.run("run --permits 1 pool -- fencelock run -n --permits 1 pool -- true").success();
    bed.run("run -s job -- fencelock run job -- true").says(2, "cannot hold it exclusively");
    bed.run("run job -- fencelock run --at-most 0.1 job -- sleep 100").says(124, "--at-most");
}

fn a_loss_stops_the_commands_of_nested_runs_on_other_names(bed: Bed) {
    let holder = bed.stubborn("outer -- fencelock run -k 1h inner");
    let successor = bed.successor("outer");
    bed.run("revoke outer").success();
    assert_eq!(successor.wait().success(), "");
    holder.wait().says(76, "\"outer\" is lost");
}

fn a_revoked_lock_is_not_re_entered(bed: Bed) {
    bed.write(
        "outer",
        "trap '' TERM; fencelock revoke job; fencelock run job -- touch ran; echo $? >inner",
    );
    let url = bed.url.replace("lease=2s", "lease=1m");
    bed.run(&format!("run --store '{url}' job -- sh outer"));
    assert!(bed.read("inner") == "76\n" && !bed.path("ran").exists());
}

#[test]
fn the_same_name_on_another_store_is_another_lock() {
    let (bed, other) = (Bed::sqlite(), Bed::sqlite());
    let _holder = other.hold("job", "a");
    bed.run(&format!("run job -- fencelock run -n --store '{}' job -- true", other.url))
        .silently(75);
}

#[test]
fn inherited_claims_count_only_while_their_run_can_stop_the_command() {
    let bed = Bed::sqlite();
    bed.run("run a -- setsid -w fencelock run -n a -- true").says(75, "not re-entered");
    let claims = bed.run("run --at-least 1h b -- printenv FENCELOCK_CLAIMS").success();
    let late = bed.shell(&format!("FENCELOCK_CLAIMS={claims} fencelock run -n b -- true"));
    late.wait().says(75, "not re-entered");
}
