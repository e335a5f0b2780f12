//! The manual, the alerts and the dashboard agree with the code and with each other.

use std::{fs, path::PathBuf};

use serde_json::Value;

use crate::{
    reference::{self, read},
    shell::repository,
};

pub fn pages() -> Vec<(PathBuf, String)> {
    let paths = walkdir::WalkDir::new(repository().join("docs"))
        .into_iter()
        .flatten()
        .map(walkdir::DirEntry::into_path);
    let paths = paths
        .filter(|path| path.extension().is_some_and(|extension| extension == "md"))
        .chain([repository().join("README.md")]);
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

fn has_section(page: &str, anchor: &str) -> bool {
    let slug = |heading: &str| {
        heading
            .trim_start_matches('#')
            .trim()
            .to_lowercase()
            .replace(' ', "-")
            .replace(|c: char| !c.is_alphanumeric() && c != '-', "")
    };
    page.lines().any(|line| line.starts_with('#') && slug(line) == anchor)
}

#[test]
fn the_references_are_current() {
    for (name, page) in [
        ("resources", reference::resources()),
        ("values", reference::values()),
        ("metrics", reference::metrics()),
    ] {
        let path = format!("docs/reference/{name}.md");
        if std::env::var_os("WRITE_DOCS").is_some() {
            fs::write(repository().join(&path), &page).unwrap();
        }
        assert!(read(&path) == page, "{path} is stale: run make docs");
    }
}

#[test]
fn every_link_leads_somewhere() {
    for (path, page) in pages() {
        for link in page
            .split("](")
            .skip(1)
            .map(|rest| rest.split_once(')').unwrap().0)
            .filter(|link| !link.starts_with("http"))
        {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            assert!(
                target.exists()
                    && (anchor.is_empty() || has_section(&fs::read_to_string(target).unwrap(), anchor)),
                "{link} in {}",
                path.display()
            );
        }
    }
}

#[test]
fn every_alert_has_a_runbook_and_a_test() {
    let rules: Value = serde_saphyr::from_str(&read("charts/millrace/monitoring/rules.yaml")).unwrap();
    for rule in rules["groups"][0]["rules"].as_array().unwrap() {
        let (page, anchor) = rule["annotations"]["runbook_url"].as_str().unwrap().split_once('#').unwrap();
        let is_tested =
            read("e2e/alerts.yaml").contains(&format!("- alertname: {}\n", rule["alert"].as_str().unwrap()));
        assert!(has_section(&read(page), anchor) && is_tested, "{}", rule["alert"]);
    }
}

#[test]
fn alerts_and_panels_use_only_metrics_that_exist() {
    let declared = reference::declared_metrics();
    let text =
        read("charts/millrace/monitoring/rules.yaml") + &read("charts/millrace/monitoring/dashboard.json");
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
