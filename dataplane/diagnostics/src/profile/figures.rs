//! What is reported of one mount. These types are the report's JSON.

use std::collections::BTreeMap;

use millrace_telemetry::activity::{self, Activity, Kind};
use serde::Serialize;

use crate::{advice::Advice, escape::escape};

const MAX_FOLDERS: usize = 5;
/// A folder with less than this part of the metadata requests is not busy, and its count would be mostly error.
const LEAST_FOLDER_RATIO: f64 = 0.02;

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Mount {
    /// Empty for a local pool.
    pub namespace: String,
    /// For a local pool, the mount's folder.
    pub pod: String,
    pub volume: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim: Option<String>,
    pub is_dataset: bool,
    /// When the window began, since the Unix epoch.
    pub start_time_seconds: f64,
    /// The window's length.
    pub seconds: f64,
    pub read: Flow,
    pub write: Flow,
    /// How many files were opened or created.
    pub files: u64,
    /// How many requests there were, of every kind.
    pub requests: u64,
    /// The sum of those requests' times, but for locks.
    pub request_seconds: f64,
    /// The time in which any request was unanswered.
    pub waiting_seconds: f64,
    pub waiting_ratio: f64,
    /// The time that requests waited for the volume's limits.
    pub throttled_seconds: f64,
    /// How many requests were about names or attributes.
    pub metadata_requests: u64,
    /// How many of those were answered with no trip to the metadata server.
    pub cache_hits: u64,
    /// How many lookups found nothing.
    pub missing_names: u64,
    /// The kind that took the most time is first.
    pub calls: Vec<Calls>,
    /// The busiest first, or `None` if the user may not see them.
    pub folders: Option<Vec<Folder>>,
    pub advice: Vec<Advice>,
}

/// A mount's reads, or its writes.
#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Flow {
    pub bytes: u64,
    pub requests: u64,
    /// How many of the requests had at most so many bytes.
    pub up_to_bytes: BTreeMap<u64, u64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Calls {
    pub kind: Kind,
    pub requests: u64,
    /// The sum of their times.
    pub seconds: f64,
    pub mean_seconds: f64,
    /// An upper bound.
    pub p99_seconds: f64,
    /// `None` unless the kind is about names or attributes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cache_hits: Option<u64>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Folder {
    /// From the volume's root, with escapes for what is not printable text.
    pub path: String,
    pub requests: u64,
    pub cache_hits: u64,
    /// How many of the requests created, removed or renamed something.
    pub changes: u64,
}

impl Mount {
    pub fn new(activity: &Activity, claim: Option<String>, advice: Vec<Advice>) -> Self {
        let tally = &activity.tally;
        let metadata_requests = tally.count(Kind::is_metadata);
        let mut calls: Vec<Calls> = tally.calls.iter().map(Calls::new).collect();
        calls.sort_by(|one, other| other.seconds.total_cmp(&one.seconds));

        // Opens of a Dataset's files never reach the mount, so the reads of their first pages are counted.
        let files = if activity.is_dataset {
            tally.signs.first_reads
        } else {
            tally.count(|kind| kind == Kind::Open) + tally.signs.files_created
        };
        Self {
            namespace: activity.namespace.clone(),
            pod: activity.pod.clone(),
            volume: activity.volume.clone(),
            claim,
            is_dataset: activity.is_dataset,
            start_time_seconds: activity.start_time_seconds,
            seconds: activity.seconds,
            read: Flow::new(&tally.read),
            write: Flow::new(&tally.write),
            files,
            requests: tally.count(|_| true),
            request_seconds: tally.request_seconds(),
            waiting_seconds: tally.waiting_seconds,
            // A wait is counted when it ends, or each second, so a little of it may be from before the window.
            waiting_ratio: (tally.waiting_seconds / activity.seconds.max(1e-3)).min(1.0),
            throttled_seconds: tally.throttled_seconds,
            metadata_requests,
            cache_hits: tally.without_trip(Kind::is_metadata),
            missing_names: tally.signs.missing_names,
            calls,
            folders: activity.folders.as_deref().map(|folders| busiest(folders, metadata_requests)),
            advice,
        }
    }
}

impl Flow {
    fn new(flow: &activity::Flow) -> Self {
        let up_to_bytes = activity::Flow::BOUNDS.into_iter().zip(flow.up_to).collect();
        Self { bytes: flow.bytes, requests: flow.requests, up_to_bytes }
    }
}

impl Calls {
    fn new(calls: &activity::Calls) -> Self {
        Self {
            kind: calls.kind,
            requests: calls.count,
            seconds: calls.seconds,
            mean_seconds: calls.seconds / calls.count.max(1) as f64,
            p99_seconds: calls.quantile_seconds(0.99),
            cache_hits: calls.kind.is_metadata().then_some(calls.without_trip),
        }
    }
}

fn busiest(folders: &[activity::Folder], metadata_requests: u64) -> Vec<Folder> {
    let least_requests = LEAST_FOLDER_RATIO * metadata_requests as f64;
    let busy = folders.iter().filter(|folder| folder.calls.count as f64 >= least_requests);
    let reported = |activity::Folder { path, calls }: &activity::Folder| Folder {
        path: escape(path),
        requests: calls.count,
        cache_hits: calls.without_trip,
        changes: calls.changes,
    };
    busy.take(MAX_FOLDERS).map(reported).collect()
}
