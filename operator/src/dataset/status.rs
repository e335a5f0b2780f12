//! A Dataset's status, from what was observed. It reports bytes that exist, not work that was started.

use millrace_core::size;
use millrace_crds::dataset::{Dataset, DatasetStatus};
use millrace_meta::volume::{CacheReport, Progress, Revision, Volume};

use crate::conditions::{Verdict, condition};

#[derive(Default)]
pub struct Observed {
    pub cluster: Option<String>,
    pub volume: Option<Volume>,
    pub claim_is_bound: bool,
    /// The nodes that should be warm.
    pub selected: Vec<String>,
    pub caches: Vec<CacheReport>,
    /// The first thing that is in the way, as a reason and a message.
    pub obstacle: Option<(&'static str, String)>,
}

fn eta(Progress { bytes, done_bytes, elapsed_ms, .. }: Progress) -> Option<String> {
    let left_ms = (u128::from(bytes.saturating_sub(done_bytes)) * u128::from(elapsed_ms))
        .checked_div(done_bytes.into())?;
    Some(match left_ms / 1000 {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds => format!("{}h", seconds / 3600),
    })
}

fn warmth(dataset: &Dataset, observed: &Observed, volume: &Volume, revision: &Revision) -> (usize, Verdict) {
    let reports = observed.caches.iter().filter(|cache| observed.selected.contains(&cache.node));
    let states: Vec<_> = reports
        .filter_map(|cache| Some((&cache.node, &cache.datasets.iter().find(|(id, _)| *id == volume.id)?.1)))
        .collect();
    let (warm, wanted) = (
        states.iter().filter(|(_, state)| state.as_ref() == Ok(&revision.digest)).count(),
        observed.selected.len(),
    );
    let failure =
        states.iter().find_map(|(node, state)| Some(format!("on {node}: {}", state.as_ref().err()?)));
    let verdict = match failure {
        _ if dataset.spec.warm.is_none() => Err((
            "NotRequested",
            "spec.warm is not set, so a node stages the Dataset when a pod there needs it".into(),
        )),
        _ if wanted == 0 => Err(("NoNodes", "no client node matches spec.warm.nodeSelector".into())),
        Some(failure) => Err(("StagingFailed", failure)),
        None if warm < wanted => Err(("Staging", format!("{warm} of {wanted} nodes have a copy"))),
        None => Ok(("Staged", "every selected node has a verified copy".into())),
    };
    (warm, verdict)
}

pub fn plan(dataset: &Dataset, observed: Observed) -> DatasetStatus {
    let earlier = dataset.status.clone().unwrap_or_default();
    let mut status = DatasetStatus {
        cluster: observed.cluster.clone().or(earlier.cluster.clone()),
        eta: None,
        warm: None,
        ..earlier.clone()
    };
    let state = observed.volume.as_ref().map(|volume| volume.dataset.clone()).unwrap_or_default();
    let measure = |status: &mut DatasetStatus, files: u64, bytes: u64, percent: u128| {
        (status.files, status.bytes, status.size) =
            (Some(files as i64), Some(bytes as i64), Some(size::display(bytes)));
        status.progress = Some(format!("{percent}%"));
    };
    let (mut warm_nodes, mut warm) = (0, Err(("NotReady", "the Dataset is not in the pool".into())));
    let ready = match (&observed.volume, &state.revision, observed.obstacle.clone()) {
        (Some(volume), Some(revision), None) => {
            measure(&mut status, revision.files, revision.bytes, 100);
            (status.revision, status.volume) =
                (Some(format!("{:.12}", revision.digest)), Some(volume.spec.name.clone()));
            match observed.claim_is_bound {
                true => {
                    (warm_nodes, warm) = warmth(dataset, &observed, volume, revision);
                    Ok(("Imported", "a verified, protected copy is in the pool".into()))
                }
                false => Err(("Binding", "waiting for the claim to bind".into())),
            }
        }
        (_, _, Some(obstacle)) => Err(state
            .failure
            .filter(|_| obstacle.0 == "ImportFailed")
            .map_or(obstacle, |failure| ("ImportFailed", failure))),
        (_, _, None) => {
            if let Some(progress) = state.progress {
                let percent = u128::from(progress.done_bytes) * 100 / u128::from(progress.bytes.max(1));
                measure(&mut status, progress.files, progress.bytes, percent.min(99));
                status.eta = eta(progress);
            }
            Err(state.failure.map_or(("Importing", "copying the source into the pool".into()), |failure| {
                ("ImportFailed", failure)
            }))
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
    let conditions = [("Ready", ready), ("Warm", warm)];
    status.conditions = conditions
        .map(|(kind, verdict)| condition(kind, verdict, dataset.metadata.generation, &earlier.conditions))
        .into();
    status
}
