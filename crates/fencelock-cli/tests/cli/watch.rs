//! `watch`, piped and on a terminal.

use serde_json::Value;
use testbed::{PATIENCE, Relay, eventually};

use crate::bed::{Bed, Job};
use crate::tmux::Tmux;

on_each_store!(piped_it_prints_a_line_for_each_change);

#[track_caller]
fn await_line(watch: &Job, text: &str) {
    eventually(PATIENCE, text, || watch.stdout().contains(text));
}

fn piped_it_prints_a_line_for_each_change(bed: Bed) {
    let (text, json) = (bed.start("watch jo"), bed.start("watch --json jo"));
    let both = |line, event| {
        await_line(&text, line);
        await_line(&json, event);
    };
    let (_elsewhere, _holder) = (bed.hold("other", "x"), bed.hold("job", "a"));
    both(" held \"job\" ", "\"event\":\"held\"");
    let _waiter = bed.start("run job -- true");
    both(" waiting \"job\" 1", "\"waiting\":1");
    bed.write("a.go", "");
    both(" ended \"job\" ", "\"event\":\"ended\"");

    let token = bed.await_file("a.in");
    assert!(text.stdout().matches(&token).count() == 2 && !text.stdout().contains("other"));
    let first: Value = serde_json::from_str(json.stdout().lines().next().unwrap()).unwrap();
    assert_eq!((first["holder"]["token"].to_string(), &first["name"]), (token, &"job".into()));
}

#[test]
fn piped_it_reports_an_outage_once_and_goes_on() {
    let bed = Bed::redis();
    let relay = Relay::to(bed.server().addr());
    bed.foreign_lock("before");
    let watch = bed.start(&format!("watch --store '{}'", relay.reroute(&bed.url)));
    await_line(&watch, "held \"before\"");
    relay.refuse();
    await_line(&watch, "store unavailable");
    bed.foreign_lock("during");
    relay.heal();
    await_line(&watch, "held \"during\"");
    assert_eq!(watch.stdout().lines().count(), 4, "{}", watch.stdout());
}

#[test]
fn on_a_terminal_it_copes_with_10_000_locks_a_resize_and_an_outage() {
    let mut bed = Bed::redis();
    bed.url = bed.url.replace("lease=2s", "lease=1m");
    let relay = Relay::to(bed.server().addr());
    let _jobs = (bed.hold("--label nightly backup", "a"), bed.successor("backup"));
    bed.foreign_locks(9998);
    bed.lock_with_forged_label("a\u{202e}", "a\x1b[2Jb");
    let tmux = Tmux::start(&bed);
    tmux.enter(&format!("fencelock watch --store '{}'", relay.reroute(&bed.url)));
    let screen = tmux.await_text("1-27 of 10000");
    for text in [
        "10000 held, 1 waiting",
        "a\\u{202e}",
        "a\\u{1b}[2Jb",
        &bed.await_file("a.in"),
        "██",
        "nightly",
    ] {
        assert!(screen.contains(text), "no {text} in:\n{screen}");
    }
    tmux.press("End");
    tmux.await_text("many:09998");
    tmux.press("Home");
    for (width, height) in [("3", "2"), ("70", "10")] {
        tmux.call(&["resize-window", "-x", width, "-y", height]);
    }
    assert!(tmux.await_text("1-7 of 10000").contains("WAITING"));

    relay.refuse();
    assert!(tmux.await_text("store unavailable").contains("backup"));
    bed.foreign_lock("added");
    relay.heal();
    tmux.await_text("10001 held");
    tmux.press("q");
    tmux.assert_status(0);
}

#[test]
fn the_terminal_is_restored_when_it_is_told_to_end() {
    let bed = Bed::sqlite();
    let tmux = Tmux::start(&bed);
    tmux.enter("sh -c 'echo $$ >pid; exec fencelock watch'");
    tmux.await_text("0 held");
    bed.shell("kill $(cat pid)").wait().success();
    assert!(!tmux.await_prompt().contains("0 held"));
    tmux.assert_status(143);
}
