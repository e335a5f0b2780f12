//! How some pods have used their storage lately, and what they could do better.
//!
//! `figures` turns a mount's activity into what is reported, and `text` lays that out for people.

mod figures;
mod text;

use std::collections::{BTreeSet, HashMap};

pub use millrace_telemetry::{
    activity::{Activity, MAX_WINDOW_SECONDS, Question, RelayedQuestion},
    socket::gather_activity as gather,
};
use serde::Serialize;

use self::figures::Mount;
use crate::advice::{Neighbour, advise};

/// Whom a report is about. Claims are given as NAMESPACE/NAME.
#[derive(Default)]
pub struct Scope {
    /// The pods to report on.
    pub pods: BTreeSet<String>,
    /// The pods that work with those, as the ranks of one Job do.
    pub job: BTreeSet<String>,
    /// The claims that `pods` mount.
    pub mounted_claims: BTreeSet<String>,
    /// Each volume's claim.
    pub claims: HashMap<String, String>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Report {
    mounts: Vec<Mount>,
    /// Claims whose I/O does not pass through Millrace.
    unseen_claims: BTreeSet<String>,
}

impl Report {
    /// `activities` has the mounts of the scope's pods, and of any others to compare them with.
    pub fn new(scope: Scope, mut activities: Vec<Activity>) -> Self {
        activities.sort_by(|one, other| (&one.pod, &one.volume).cmp(&(&other.pod, &other.volume)));
        let mut report = Self { mounts: Vec::new(), unseen_claims: scope.mounted_claims };
        for activity in activities.iter().filter(|activity| scope.pods.contains(&activity.pod)) {
            let neighbours: Vec<Neighbour> = activities
                .iter()
                .filter(|other| other.volume == activity.volume && other.pod != activity.pod)
                .map(|other| Neighbour { activity: other, is_in_job: scope.job.contains(&other.pod) })
                .collect();
            let claim = scope.claims.get(&activity.volume).cloned();
            if let Some(claim) = &claim {
                report.unseen_claims.remove(claim);
            }
            report.mounts.push(Mount::new(activity, claim, advise(activity, &neighbours)));
        }
        report
    }

    /// Whether the pods have neither a mount nor a claim.
    pub fn is_empty(&self) -> bool {
        self.mounts.is_empty() && self.unseen_claims.is_empty()
    }
}

impl std::fmt::Display for Report {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        text::write_report(f, &self.mounts, &self.unseen_claims)
    }
}
