//! A Dataset's status, from what was observed. It reports bytes that exist, not work that was started, and
//! names at most one node, so that its size does not depend on the cluster's.

use std::collections::HashSet;

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use millrace_core::size;
use millrace_crds::dataset::{Dataset, DatasetStatus, RevisionStatus};
use millrace_protocol::{
    dataset::{
        DatasetState, Progress, Revision,
        cache_report::{CacheReport, StagedCopy},
    },
    volume::Volume,
};

use super::objects;
use crate::conditions::{Verdict, condition};

const LISTED_REVISIONS: usize = 32;

#[derive(Default)]
pub struct Observed {
    pub cluster: Option<String>,
    pub volume: Option<Volume>,
    pub claim_is_bound: bool,
    /// The nodes that should be warm.
    pub selected: Vec<String>,
    pub caches: Vec<CacheReport>,
    /// Why the import's pods are not running.
    pub job_trouble: Option<String>,
    /// What must stop writing to the source before the import runs, as a message.
    pub awaited_writer: Option<String>,
    /// A pod that keeps the claim at its revision.
    pub user: Option<String>,
    /// What kept the rest from being observed, as a reason and a message.
    pub obstacle: Option<(&'static str, String)>,
}

fn short(revision: &Revision) -> String {
    format!("{:.12}", revision.digest)
}

fn eta(Progress { bytes, done_bytes, bytes_per_second, .. }: Progress) -> Option<String> {
    Some(match bytes.saturating_sub(done_bytes).checked_div(bytes_per_second)? {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds => format!("{}h", seconds / 3600),
    })
}

fn warmth(dataset: &Dataset, observed: &Observed, volume: &Volume, revision: &Revision) -> (usize, Verdict) {
    let selected: HashSet<&String> = observed.selected.iter().collect();
    let reports = observed.caches.iter().filter(|cache| selected.contains(&cache.node));
    let holdings =
        reports.filter_map(|cache| Some((&cache.node, cache.staged_copy(volume.id, &revision.digest)?)));
    let (whole, faults): (Vec<_>, Vec<_>) = holdings.partition(|(_, holding)| **holding == StagedCopy::Whole);
    let warm = whole.len();
    let wanted = selected.len();
    let others =
        if faults.len() > 1 { format!(" (and {} more nodes)", faults.len() - 1) } else { String::new() };
    let verdict = match faults.first() {
        _ if dataset.spec.warm.is_none() => Err((
            "NotRequested",
            "spec.warm is not set, so a node stages files as pods there read them".into(),
        )),
        _ if wanted == 0 => Err(("NoNodes", "no client node matches spec.warm.nodeSelector".into())),
        Some((node, StagedCopy::Short(bytes))) => {
            let advice =
                "raise spec.clients.cache.size of the StorageCluster, free its disk, or raise spec.priority";
            Err(("CacheFull", format!("{} does not fit on {node}{others}: {advice}", size::display(*bytes))))
        }
        Some((node, StagedCopy::Failed(reason))) => Err((
            "StagingFailed",
            format!(
                "on {node}{others}: {reason}; check spec.clients.cache.directory of the StorageCluster, and its health"
            ),
        )),
        _ if warm < wanted => Err(("Staging", format!("{warm} of {wanted} nodes have a copy"))),
        _ => Ok(("Staged", "every selected node has a verified copy".into())),
    };
    (warm, verdict)
}

/// Whether pods get what the spec asks for. With no revision yet, this is also why the Dataset is not ready.
fn currency(
    dataset: &Dataset,
    observed: &Observed,
    state: &DatasetState,
    served: Option<&Revision>,
) -> Verdict {
    if let Some(message) = &observed.awaited_writer {
        return Err(("WaitingForWriters", message.clone()));
    }
    let (running, failed) = if state.revisions.is_empty() {
        ("Importing", "ImportFailed")
    } else {
        ("Refreshing", "RefreshFailed")
    };
    // The owner's source is not a reader's to know of.
    let hide = |failure: &String| {
        if dataset.spec.source.dataset.is_some() {
            "the owner's import is failing".into()
        } else {
            failure.clone()
        }
    };
    let failure = state
        .failure
        .as_ref()
        .map(hide)
        .or(observed.job_trouble.clone())
        .filter(|_| state.requested.is_some());
    match (failure, state.revision(dataset.spec.revision.as_deref())) {
        (_, None) if !state.revisions.is_empty() && state.requested.is_none() => {
            Err(("NoSuchRevision", "spec.revision is none of status.revisions".into()))
        }
        (Some(failure), _) => Err((failed, failure)),
        (None, Some(wanted)) if state.requested.is_none() && Some(wanted) == served => {
            match dataset.spec.revision {
                Some(_) => Ok(("Pinned", format!("pods get {}, as spec.revision asks", short(wanted)))),
                None => Ok(("Newest", format!("pods get the newest revision, {}", short(wanted)))),
            }
        }
        (None, Some(wanted)) if state.requested.is_none() => {
            let user = observed.user.as_ref().map(|pod| format!("; {pod} still does")).unwrap_or_default();
            Err(("InUse", format!("pods will get {} once none uses the claim{user}", short(wanted))))
        }
        (None, _) => Err((running, "copying the source into the pool".into())),
    }
}

fn measure(status: &mut DatasetStatus, state: &DatasetState, served: Option<&Revision>) {
    let totals = served
        .map(|revision| (revision.files, revision.bytes))
        .or(state.progress.map(|progress| (progress.files, progress.bytes)));
    (status.files, status.bytes) = totals.map(|(files, bytes)| (files as i64, bytes as i64)).unzip();
    status.size = totals.map(|(_, bytes)| size::display(bytes));
    status.skipped = served.map(|revision| revision.skipped as i64).filter(|skipped| *skipped > 0);
    status.progress = match state.progress {
        Some(progress) => Some(format!(
            "{}%",
            (u128::from(progress.done_bytes) * 100 / u128::from(progress.bytes.max(1))).min(99)
        )),
        None => state.imported.as_ref().map(|_| if state.requested.is_some() { "0%" } else { "100%" }.into()),
    };
    let moving = state.progress.filter(|_| state.failure.is_none());
    status.rate = moving.map(|progress| format!("{}/s", size::display(progress.bytes_per_second)));
    status.eta = moving.and_then(eta);
    status.revision = served.map(short);
    let listed = |revision: &Revision| RevisionStatus {
        revision: short(revision),
        files: revision.files as i64,
        bytes: revision.bytes as i64,
        commit: revision.snapshot.clone(),
    };
    status.revisions = state.revisions.iter().take(LISTED_REVISIONS).map(listed).collect();
    status.last_refresh_time =
        state.imported.as_ref().and_then(|(_, at_s)| Timestamp::from_second(*at_s as i64).ok()).map(Time);
}

pub fn plan(dataset: &Dataset, observed: Observed) -> DatasetStatus {
    let earlier = dataset.status.clone().unwrap_or_default();
    let cluster = observed.cluster.clone().or(earlier.cluster.clone());
    let node_label = Some(objects::node_label(dataset));
    let mut status = DatasetStatus { cluster, node_label, rate: None, eta: None, ..earlier.clone() };
    let not_ready = || Err(("NotReady", "the Dataset is not ready".into()));
    let mut warm_nodes = 0;
    let mut warm = not_ready();
    let mut current = not_ready();
    let ready = match &observed.volume {
        None => observed.obstacle.clone().map_or_else(not_ready, Err),
        Some(volume @ Volume { dataset: state, .. }) => {
            let served = state.claim(&objects::volume_name(dataset)).and_then(|claim| state.served(claim));
            measure(&mut status, state, served);
            if observed.job_trouble.is_some() {
                status.rate = None;
                status.eta = None;
            }
            match served {
                None => currency(dataset, &observed, state, served),
                Some(_) if !observed.claim_is_bound => {
                    Err(("Binding", "waiting for the claim to bind".into()))
                }
                Some(revision) => {
                    (warm_nodes, warm) = warmth(dataset, &observed, volume, revision);
                    current = currency(dataset, &observed, state, served);
                    Ok(("Imported", "a verified, protected copy is in the pool".into()))
                }
            }
        }
    };
    let phase = match (&ready, &warm) {
        (Ok(_), Ok(_)) => "Warm",
        (Ok(_), Err(_)) => "Ready",
        (Err(("Importing" | "Binding", _)), _) => "Importing",
        (Err(("ImportFailed", _)), _) => "Failed",
        (Err(_), _) => "Pending",
    };
    status.phase = Some(phase.into());
    status.warm = dataset.spec.warm.as_ref().map(|_| format!("{warm_nodes}/{}", observed.selected.len()));
    let conditions = [("Ready", ready), ("Warm", warm), ("UpToDate", current)];
    status.conditions = conditions
        .map(|(kind, verdict)| condition(kind, verdict, dataset.metadata.generation, &earlier.conditions))
        .into();
    status
}

#[cfg(test)]
mod tests {
    use millrace_core::ids::VolumeId;
    use millrace_protocol::{dataset::Claim, volume::VolumeSpec};
    use serde_json::json;

    use super::*;

    #[test]
    fn a_thousand_nodes_leave_it_small_and_only_the_served_revision_counts() {
        let dataset = Dataset::new(
            "d",
            serde_json::from_value(json!({"source": {"s3": {"url": "s3://b"}}, "warm": {}})).unwrap(),
        );
        let [new, old] = ["a", "b"].map(|digit| Revision { digest: digit.repeat(64), ..Revision::default() });
        let claim = Claim {
            name: objects::volume_name(&dataset),
            revision: Some(old.digest.clone()),
            ..Claim::default()
        };
        let state = DatasetState {
            revisions: vec![new.clone(), old.clone()],
            claims: vec![claim],
            ..DatasetState::default()
        };
        let volume = Volume {
            dataset: state,
            ..Volume::new(VolumeId(1), VolumeSpec::new("v", "2+1".parse().unwrap()))
        };
        let report = |number: u32| {
            let (revision, holding) = [
                (&old, StagedCopy::Whole),
                (&new, StagedCopy::Whole),
                (&old, StagedCopy::Short(3 << 30)),
                (&old, StagedCopy::Whole),
            ][number as usize % 4]
                .clone();
            CacheReport {
                node: format!("node-{number}"),
                transports: Vec::new(),
                is_tier_in_use: false,
                incidents: Vec::new(),
                trees: vec![(volume.id, revision.digest.clone(), holding)],
            }
        };
        let selected = (0..1000).map(|number| format!("node-{number}")).collect();
        let caches = (0..1100).map(report).collect();
        let status = plan(
            &dataset,
            Observed {
                volume: Some(volume),
                claim_is_bound: true,
                selected,
                caches,
                user: Some("rank-0".into()),
                ..Observed::default()
            },
        );
        assert_eq!(status.warm.as_deref(), Some("500/1000"));
        assert!(
            status.conditions[1].message.starts_with("3.0Gi does not fit on node-2 (and 249 more nodes)")
        );
        assert_eq!(
            status.conditions[2].message,
            "pods will get aaaaaaaaaaaa once none uses the claim; rank-0 still does"
        );
        assert!(json!(status).to_string().len() < 1500);
    }
}
