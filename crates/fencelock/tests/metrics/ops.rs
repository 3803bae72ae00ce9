//! The files under ops/ and the manual, against the metrics that exist.

use std::collections::BTreeSet;
use std::fs;
use std::io::{Seek, Write};
use std::process::Command;

use serde_json::{Value, json};

use crate::Scene;

const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

fn read(path: &str) -> String {
    fs::read_to_string(format!("{ROOT}/{path}")).unwrap()
}

#[track_caller]
fn promtool(arguments: &[&str], input: &str) {
    let mut stdin = tempfile::tempfile().unwrap();
    stdin.write_all(input.as_bytes()).and_then(|()| stdin.rewind()).unwrap();
    let output = Command::new("promtool").args(arguments).current_dir(ROOT).stdin(stdin).output();
    let output = output.expect("promtool is missing: run scripts/install-servers");
    let said = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
    assert!(output.status.success(), "promtool {arguments:?}: {said}");
}

/// What a program exports once it has taken one lock.
async fn exported() -> String {
    let scene = Scene::new();
    scene.locks.lock("order:1").await.unwrap().release().await.unwrap();
    scene.exporter.render()
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
}

fn metrics(text: &str) -> BTreeSet<&str> {
    words(text).filter(|word| word.starts_with("fencelock_")).collect()
}

#[tokio::test]
async fn every_metric_is_described_and_named_as_prometheus_expects() {
    promtool(&["check", "metrics"], &exported().await);
}

#[test]
fn the_alert_rules_are_valid_and_each_fires_when_it_should() {
    promtool(&["check", "rules", "ops/alerts.yml"], "");
    promtool(&["test", "rules", "ops/alerts.test.yml"], "");
    let (rules, tests) = (read("ops/alerts.yml"), read("ops/alerts.test.yml"));
    for alert in words(&rules).filter(|word| word.starts_with("Fencelock")) {
        assert!(tests.contains(alert), "{alert} has no test");
    }
}

#[test]
fn the_dashboards_queries_are_valid() {
    let dashboard = read("ops/dashboard.json").replace("$__rate_interval", "5m");
    let dashboard: Value = serde_json::from_str(&dashboard).unwrap();
    let panels = dashboard["panels"].as_array().unwrap().iter();
    let queries = panels.flat_map(|panel| panel["targets"].as_array().unwrap()).enumerate();
    let rules = queries.map(|(n, query)| json!({"record": format!("q{n}"), "expr": query["expr"]}));
    let file = json!({"groups": [{"name": "dashboard", "rules": Value::from_iter(rules)}]});
    promtool(&["check", "rules", "/dev/stdin"], &file.to_string());
}

#[tokio::test]
async fn only_metrics_and_label_values_that_exist_are_used() {
    let page = exported().await;
    for file in
        ["ops/alerts.yml", "ops/dashboard.json", "docs/metrics.md", "docs/troubleshooting.md"]
    {
        let text = read(file);
        assert_eq!(&metrics(&text) - &metrics(&page), BTreeSet::new(), "in {file}");
    }
    let rules = read("ops/alerts.yml");
    for label in ["outcome", "reason"] {
        let matchers =
            rules.split(&format!("{{{label}=")).skip(1).map(String::from).collect::<Vec<_>>();
        assert!(!matchers.is_empty());
        for value in matchers.iter().flat_map(|rest| rest.split('"').nth(1).unwrap().split('|')) {
            assert!(page.contains(&format!("{label}=\"{value}\"")), "no {label} is {value}");
        }
    }
}

#[tokio::test]
async fn every_metric_is_in_the_manual_and_on_the_dashboard() {
    let page = exported().await;
    let types: String = page.lines().filter(|line| line.starts_with("# TYPE")).collect();
    assert_eq!(metrics(&types), metrics(&read("docs/metrics.md")));
    let dashboard = read("ops/dashboard.json").replace("_bucket", "");
    assert_eq!(metrics(&types), metrics(&dashboard));
}
