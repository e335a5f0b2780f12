//! The alerts and the dashboard, against the runbooks and the declared metrics.

use millrace_e2e::shell::read_file;
use serde_json::Value;

use crate::{links::has_section, reference::declared_metrics};

#[test]
fn every_alert_has_a_runbook_and_a_test() {
    let rules: Value = serde_saphyr::from_str(&read_file("charts/millrace/monitoring/rules.yaml")).unwrap();
    for rule in rules["groups"][0]["rules"].as_array().unwrap() {
        let (page, anchor) = rule["annotations"]["runbook_url"].as_str().unwrap().split_once('#').unwrap();
        let is_tested = read_file("e2e/alerts.yaml")
            .contains(&format!("- alertname: {}\n", rule["alert"].as_str().unwrap()));
        assert!(has_section(&read_file(page), anchor) && is_tested, "{}", rule["alert"]);
    }
}

#[test]
fn alerts_and_panels_use_only_metrics_that_exist() {
    let declared = declared_metrics();
    let text = read_file("charts/millrace/monitoring/rules.yaml")
        + &read_file("charts/millrace/monitoring/dashboard.json");
    for name in
        text.split(|c: char| !c.is_alphanumeric() && c != '_').filter(|word| word.starts_with("millrace_"))
    {
        let histogram =
            ["_bucket", "_sum", "_count"].iter().find_map(|suffix| declared.get(name.strip_suffix(suffix)?));
        assert!(
            declared.contains_key(name) || histogram.is_some_and(|row| row.starts_with("histogram")),
            "{name}"
        );
    }
}
