//! What each mount has done, from its process's metrics.

use std::collections::BTreeMap;

use millrace_telemetry::{scrape, scrape::Sample};
use serde::Serialize;

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Flow {
    pub bytes: u64,
    pub requests: u64,
    /// How many of the requests had at most so many bytes.
    pub up_to_bytes: BTreeMap<u64, u64>,
}

#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Usage {
    pub namespace: String,
    pub pod: String,
    pub volume: String,
    /// A Dataset comes through a mount only until it is warm.
    pub is_dataset: bool,
    pub start_time_seconds: f64,
    pub read: Flow,
    pub write: Flow,
    /// Opened or created.
    pub files: u64,
    /// Of every kind, and the sum of their times.
    pub requests: u64,
    pub request_seconds: f64,
    pub waiting_seconds: f64,
    pub throttled_seconds: f64,
}

pub fn parse(metrics: &str) -> Vec<Usage> {
    let mut mounts = BTreeMap::new();
    for Sample { name, labels, value } in scrape::parse(metrics) {
        let Some(name) = name.strip_prefix("millrace_mount_") else { continue };
        let label = |name: &str| labels.get(name).map_or("", String::as_str);
        let key = ["workload_namespace", "workload_pod", "volume"].map(|name| label(name).to_owned());
        let usage: &mut Usage = mounts.entry(key).or_insert_with_key(|key| {
            let [namespace, pod, volume] = key.clone();
            Usage { namespace, pod, volume, ..Usage::default() }
        });
        let flow = if label("operation") == "read" { &mut usage.read } else { &mut usage.write };
        let count = value as u64;
        match name {
            "start_time_seconds" => {
                (usage.start_time_seconds, usage.is_dataset) = (value, label("kind") == "dataset")
            }
            "request_bytes_sum" => flow.bytes = count,
            "request_bytes_count" => flow.requests = count,
            "request_bytes_bucket" => flow.up_to_bytes.extend(
                label("le")
                    .parse()
                    .ok()
                    .filter(|most: &f64| most.is_finite())
                    .map(|most| (most as u64, count)),
            ),
            "request_seconds_sum" => usage.request_seconds += value,
            "request_seconds_count" => {
                usage.requests += count;
                usage.files += if matches!(label("operation"), "open" | "create") { count } else { 0 };
            }
            "waiting_seconds_total" => usage.waiting_seconds = value,
            "throttled_seconds_total" => usage.throttled_seconds = value,
            _ => {}
        }
    }
    mounts.into_values().collect()
}
