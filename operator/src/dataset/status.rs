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

use super::{
    hindrance::Hindrance,
    names::{node_label, volume_name},
    sharing,
};
use crate::kube::{
    conditions::{Finding, Reason, Verdict, add_progress, condition},
    time_at,
};

const LISTED_REVISIONS: usize = 32;

/// What one reconciliation has found out. The steps fill this in as they go, so that it is of use however early they
/// stop.
#[derive(Default)]
pub struct Observed {
    pub cluster: Option<String>,
    /// The Dataset's record in its pool, if every step succeeded.
    pub volume: Option<Volume>,
    pub claim_is_bound: bool,
    /// The nodes that should be warm.
    pub selected: Vec<String>,
    pub caches: Vec<CacheReport>,
    /// Why the import's pods are not running.
    pub hindrance: Option<Hindrance>,
    /// What must stop writing to the source before the import runs, as a message.
    pub awaited_writer: Option<String>,
    /// A pod that keeps the claim at its revision.
    pub user: Option<String>,
    /// A pin or a lock that the spec asks for, and that the Dataset does not get.
    pub refusal: Option<Finding>,
    /// What kept the rest from being observed.
    pub obstacle: Option<Finding>,
}

fn short(revision: &Revision) -> String {
    format!("{:.12}", revision.digest)
}

fn eta(progress: Progress) -> Option<String> {
    Some(match (progress.bytes - progress.copied_bytes()).checked_div(progress.bytes_per_second)? {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds => format!("{}h", seconds / 3600),
    })
}

/// How far the selected nodes are with staging the revision that pods get.
struct Warmth {
    warm_nodes: usize,
    verdict: Verdict,
}

fn warmth(dataset: &Dataset, observed: &Observed, volume: &Volume, revision: &Revision) -> Warmth {
    let selected: HashSet<&String> = observed.selected.iter().collect();
    let reports = observed.caches.iter().filter(|cache| selected.contains(&cache.node));
    let copies =
        reports.filter_map(|cache| Some((&cache.node, cache.staged_copy(volume.id, &revision.digest)?)));
    let (whole, faults): (Vec<_>, Vec<_>) = copies.partition(|(_, copy)| **copy == StagedCopy::Whole);
    let warm_nodes = whole.len();
    let wanted = selected.len();
    let others =
        if faults.len() > 1 { format!(" (and {} more nodes)", faults.len() - 1) } else { String::new() };

    let verdict = if dataset.spec.warm.is_none() {
        Err(Reason::NotRequested.with("spec.warm is not set, so a node stages files as pods there read them"))
    } else if wanted == 0 {
        Err(Reason::NoNodes.with("no client node matches spec.warm.nodeSelector"))
    } else if let Some((node, StagedCopy::Short(bytes))) = faults.first() {
        let size = size::display(*bytes);
        let advice = "raise spec.clients.cache.size of the StorageCluster or this namespace's cacheSize there, free the disk, or raise spec.priority";
        Err(Reason::CacheFull.with(format!("{size} does not fit on {node}{others}: {advice}")))
    } else if let Some((node, StagedCopy::Failed(reason))) = faults.first() {
        let advice = "check spec.clients.cache.directory of the StorageCluster, and its health";
        Err(Reason::StagingFailed.with(format!("on {node}{others}: {reason}; {advice}")))
    } else if warm_nodes < wanted {
        Err(Reason::Staging.with(format!("{warm_nodes} of {wanted} nodes have a copy")))
    } else {
        Ok(Reason::Staged.with("every selected node has a verified copy"))
    };
    Warmth { warm_nodes, verdict }
}

/// Whether pods get what the spec asks for. With no revision yet, this is also why the Dataset is not ready.
fn currency(
    dataset: &Dataset,
    observed: &Observed,
    state: &DatasetState,
    served: Option<&Revision>,
) -> Verdict {
    if let Some(message) = &observed.awaited_writer {
        return Err(Reason::WaitingForWriters.with(message));
    }
    match &observed.hindrance {
        Some(Hindrance::Queued(message)) => return Err(Reason::Queued.with(message)),
        Some(Hindrance::Invalid(message)) => return Err(Reason::InvalidSpec.with(message)),
        Some(Hindrance::OverQuota(message)) => return Err(Reason::QuotaExceeded.with(message)),
        Some(Hindrance::Fault(_)) | None => {}
    }
    if state.requested.is_some() {
        return Err(importing(state, import_failure(dataset, observed, state)));
    }

    if let Some(refusal) = observed.refusal.clone().filter(|_| served.is_some()) {
        return Err(refusal);
    }

    match state.revision(dataset.spec.revision.as_deref()) {
        None if state.revisions.is_empty() => Err(importing(state, None)),
        None => Err(Reason::NoSuchRevision.with("spec.revision is none of status.revisions")),
        Some(wanted) if Some(wanted) != served => {
            let user = observed.user.as_ref().map(|pod| format!("; {pod} still does")).unwrap_or_default();
            Err(Reason::InUse.with(format!("pods will get {} once none uses the claim{user}", short(wanted))))
        }
        Some(wanted) if dataset.spec.revision.is_some() => {
            Ok(Reason::Pinned.with(format!("pods get {}, as spec.revision asks", short(wanted))))
        }
        Some(wanted) => Ok(Reason::Newest.with(format!("pods get the newest revision, {}", short(wanted)))),
    }
}

/// Why the requested import is failing, if it is.
fn import_failure(dataset: &Dataset, observed: &Observed, state: &DatasetState) -> Option<String> {
    match &state.failure {
        // The owner's source is not a reader's to know of.
        Some(_) if sharing::is_reader(dataset) => Some("the owner's import is failing".into()),
        Some(failure) => Some(failure.clone()),
        None => match &observed.hindrance {
            Some(Hindrance::Fault(fault)) => Some(fault.clone()),
            _ => None,
        },
    }
}

/// Describes an import that has not ended. Any import but the first is a refresh.
fn importing(state: &DatasetState, failure: Option<String>) -> Finding {
    let step = match (state.progress, state.steps.found_files) {
        (Some(progress), _) => {
            let copied = size::display(progress.copied_bytes());
            format!("copying the source into the pool: {copied} of {}", size::display(progress.bytes))
        }
        (None, 0 | 1) => "listing the source".into(),
        (None, files) => format!("listing the source: {files} files so far"),
    };
    let is_first = state.revisions.is_empty();
    match failure {
        Some(failure) if is_first => Reason::ImportFailed.with(failure),
        Some(failure) => Reason::RefreshFailed.with(failure),
        None if is_first => Reason::Importing.with(step),
        None => Reason::Refreshing.with(step),
    }
}

/// How far the latest import has come. It is under 100% until the revision has been published.
fn percentage(state: &DatasetState) -> Option<String> {
    if let Some(progress) = state.progress {
        let percent = progress.copied_bytes() as f64 * 100.0 / progress.bytes.max(1) as f64;
        // A large import takes minutes over its first percent.
        let is_early = percent > 0.0 && percent < 1.0;
        return Some(if is_early {
            format!("{:.2}%", percent.max(0.01))
        } else {
            format!("{}%", percent.min(99.0) as u8)
        });
    }
    state.imported.as_ref()?;
    Some(if state.requested.is_some() { "0%" } else { "100%" }.into())
}

/// Fills in the sizes, the import's progress and the revisions.
fn measure(status: &mut DatasetStatus, observed: &Observed, state: &DatasetState, served: Option<&Revision>) {
    let files = served.map(|revision| revision.files).or(state.progress.map(|progress| progress.files));
    let bytes = served.map(|revision| revision.bytes).or(state.progress.map(|progress| progress.bytes));
    status.files = files.map(|files| files as i64);
    status.bytes = bytes.map(|bytes| bytes as i64);
    status.size = bytes.map(size::display);
    status.skipped = served.map(|revision| revision.skipped as i64).filter(|skipped| *skipped > 0);

    status.progress = percentage(state);
    let moving = state.progress.filter(|_| state.failure.is_none() && observed.hindrance.is_none());
    status.rate = moving.map(|progress| format!("{}/s", size::display(progress.bytes_per_second)));
    status.eta = moving.and_then(eta);

    status.revision = served.map(short);
    let listed = |revision: &Revision| RevisionStatus {
        revision: short(revision),
        files: revision.files as i64,
        bytes: revision.bytes as i64,
        commit: revision.snapshot.clone(),
        locked_until: (revision.locked_until_s > 0).then(|| time_at(revision.locked_until_s)),
    };
    status.revisions = state.revisions.iter().take(LISTED_REVISIONS).map(listed).collect();
    status.last_refresh_time =
        state.imported.as_ref().and_then(|(_, at_s)| Timestamp::from_second(*at_s as i64).ok()).map(Time);
}

fn not_ready() -> Verdict {
    Err(Reason::NotReady.with("the Dataset is not ready"))
}

fn phase(ready: &Verdict, warm: &Verdict) -> &'static str {
    match ready {
        Ok(_) if warm.is_ok() => "Warm",
        Ok(_) => "Ready",
        Err(Finding { reason: Reason::Importing | Reason::Binding, .. }) => "Importing",
        Err(Finding { reason: Reason::ImportFailed | Reason::QuotaExceeded, .. }) => "Failed",
        Err(_) => "Pending",
    }
}

pub fn plan(dataset: &Dataset, observed: Observed) -> DatasetStatus {
    let earlier = dataset.status.clone().unwrap_or_default();
    let cluster = observed.cluster.clone().or(earlier.cluster.clone());
    let node_label = Some(node_label(dataset));
    let mut status = DatasetStatus { cluster, node_label, rate: None, eta: None, ..earlier.clone() };

    let mut warm = Warmth { warm_nodes: 0, verdict: not_ready() };
    let mut up_to_date = not_ready();
    let ready = match &observed.volume {
        None => observed.obstacle.clone().map_or_else(not_ready, Err),
        Some(volume @ Volume { dataset: state, .. }) => {
            let served = state.claim(&volume_name(dataset)).and_then(|claim| state.served(claim));
            measure(&mut status, &observed, state, served);
            match served {
                None => currency(dataset, &observed, state, served),
                Some(_) if !observed.claim_is_bound => {
                    Err(Reason::Binding.with("waiting for the claim to bind"))
                }
                Some(revision) => {
                    warm = warmth(dataset, &observed, volume, revision);
                    up_to_date = currency(dataset, &observed, state, served);
                    Ok(Reason::Imported.with("a verified, protected copy is in the pool"))
                }
            }
        }
    };

    status.phase = Some(phase(&ready, &warm.verdict).into());
    status.warm =
        dataset.spec.warm.as_ref().map(|_| format!("{}/{}", warm.warm_nodes, observed.selected.len()));
    let conditions = [("Ready", ready), ("Warm", warm.verdict), ("UpToDate", up_to_date)];
    status.conditions = conditions
        .map(|(kind, verdict)| condition(kind, verdict, dataset.metadata.generation, &earlier.conditions))
        .into();
    status.observed_generation = dataset.metadata.generation;
    let is_new_spec = earlier.observed_generation != status.observed_generation;
    add_progress(&mut status.conditions, &earlier.conditions, is_new_spec);
    status
}

#[cfg(test)]
mod tests {
    use millrace_core::ids::VolumeId;
    use millrace_protocol::{dataset::Claim, volume::VolumeSpec};
    use serde_json::json;

    use super::*;

    #[test]
    fn a_large_import_shows_progress_before_its_first_part_is_done() {
        let mut state = DatasetState::default();
        assert_eq!(importing(&state, None).message, "listing the source");
        state.steps.found_files = 52_000;
        assert_eq!(importing(&state, None).message, "listing the source: 52000 files so far");

        let progress = Progress { bytes: 10 << 40, unfinished_bytes: 300 << 20, ..Progress::default() };
        state.progress = Some(progress);
        assert_eq!(percentage(&state).unwrap(), "0.01%");
        assert_eq!(importing(&state, None).message, "copying the source into the pool: 300Mi of 10Ti");
    }

    #[test]
    fn a_thousand_nodes_leave_it_small_and_only_the_served_revision_counts() {
        let dataset = Dataset::new(
            "d",
            serde_json::from_value(json!({"source": {"s3": {"url": "s3://b"}}, "warm": {}})).unwrap(),
        );
        let [new, old] = ["a", "b"].map(|digit| Revision { digest: digit.repeat(64), ..Revision::default() });
        let claim =
            Claim { name: volume_name(&dataset), revision: Some(old.digest.clone()), ..Claim::default() };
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
            let (revision, copy) = [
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
                trees: vec![(volume.id, revision.digest.clone(), copy)],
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
