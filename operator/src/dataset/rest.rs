//! Leaving a settled Dataset alone, at no cost to the API server or the pool, until anything that it rests on changes.

use std::{
    collections::HashMap,
    hash::{DefaultHasher, Hash, Hasher},
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::core::v1::Node;
use kube::{ResourceExt, runtime::reflector::ObjectRef};
use millrace_core::{clock::unix_seconds, record};
use millrace_crds::dataset::{Dataset, DatasetStatus};
use parking_lot::Mutex;

use super::{
    names::{NODE_LABEL_PREFIX, uid, volume_name},
    sharing,
};
use crate::{
    context::Context,
    kube::{
        conditions::{Reason, has_reason, is_true},
        nodes, unix_s_of,
    },
    pool::Survey,
};

/// The longest that a rest lasts. It is a range, so that Datasets do not all wake together.
const LONGEST_S: std::ops::Range<u64> = 1200..2400;
/// An import's Job and token are removed a few seconds after it ends.
const TIDYING_S: u64 = 30;

/// The reasons for a false condition that leave nothing to wait for.
const FINAL: &[Reason] = &[Reason::NotRequested, Reason::NoNodes];

struct Rest {
    /// What [`Rests::basis`] gave when the rest began.
    basis: u64,
    until: Instant,
}

#[derive(Default)]
pub struct Rests {
    /// For each claim in a pool: a digest of its volume, of that volume's staged copies, and of the nodes.
    surveyed: Mutex<HashMap<String, u64>>,
    /// By the UID of the Dataset.
    resting: Mutex<HashMap<String, Rest>>,
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// A digest of what selectors go by in a node.
fn digest_node(node: &Node) -> u64 {
    let labels: Vec<_> =
        node.labels().iter().filter(|(label, _)| !label.starts_with(NODE_LABEL_PREFIX)).collect();
    let taints: Vec<_> = nodes::taints(node)
        .filter(|taint| !taint.key.starts_with("node.kubernetes.io/"))
        .map(|taint| (&taint.key, &taint.value, &taint.effect))
        .collect();
    digest((&node.metadata.name, labels, taints))
}

impl Rests {
    /// Takes in what the pools and the nodes are like now.
    pub fn note(&self, surveys: &[Survey], nodes: &[Arc<Node>]) {
        // A sum is the same whatever order the nodes come in.
        let nodes = nodes.iter().map(|node| digest_node(node)).fold(0, u64::wrapping_add);
        let mut surveyed = HashMap::new();
        for Survey { volumes, reports, .. } in surveys {
            let mut copies: HashMap<_, Vec<_>> = HashMap::new();
            for report in reports {
                for tree @ (volume, ..) in &report.trees {
                    copies.entry(*volume).or_default().push((&report.node, tree));
                }
            }
            for volume in volumes {
                let state = digest((record::stored(&(volume, copies.get(&volume.id))), nodes));
                surveyed.extend(volume.dataset.claims.iter().map(|claim| (claim.name.clone(), state)));
            }
        }
        *self.surveyed.lock() = surveyed;
        self.resting.lock().retain(|_, rest| rest.until > Instant::now());
    }

    /// A digest of all that a reconciliation reads, which must be taken before it begins. A Dataset that has none
    /// cannot rest.
    pub fn basis(&self, dataset: &Dataset, context: &Context) -> Option<u64> {
        // The labels of warm nodes change too often to be part of the nodes' digest.
        let mut selected_by = dataset.spec.warm.iter().flat_map(|warm| warm.node_selector.keys());
        if selected_by.any(|label| label.starts_with(NODE_LABEL_PREFIX)) {
            return None;
        }

        let claim =
            context.dataset_claims.get(&ObjectRef::new(&dataset.name_any()).within(&dataset.namespace()?))?;
        let cluster = context.pools.cluster(sharing::cluster_name(dataset)).ok()?;
        let owner = sharing::owner_of(dataset, context).map(|owner| owner.uid());
        let surveyed = *self.surveyed.lock().get(&volume_name(dataset))?;
        Some(digest((
            dataset.resource_version(),
            claim.resource_version(),
            cluster.uid(),
            cluster.metadata.generation,
            owner,
            surveyed,
        )))
    }

    /// Whether the Dataset began a rest on this same basis, and the rest has not run out.
    pub fn is_resting(&self, dataset: &Dataset, basis: Option<u64>) -> bool {
        let resting = self.resting.lock();
        resting
            .get(&uid(dataset))
            .is_some_and(|rest| Some(rest.basis) == basis && rest.until > Instant::now())
    }

    /// Begins a rest if the Dataset has nothing to wait for, and otherwise ends it. A rest ends by the next refresh.
    pub fn settle(&self, dataset: &Dataset, basis: Option<u64>, status: &DatasetStatus) {
        let is_settled =
            status.conditions.iter().all(|condition| is_true(condition) || has_reason(condition, FINAL));
        let refreshed = status.last_refresh_time.as_ref();
        let age_s = refreshed.map_or(0, |time| unix_seconds().saturating_sub(time.0.as_second() as u64));
        let Some(basis) = basis.filter(|_| is_settled && age_s > TIDYING_S) else {
            self.resting.lock().remove(&uid(dataset));
            return;
        };

        let mut length_s = fastrand::u64(LONGEST_S);
        if let Ok(Some(interval)) = dataset.spec.refresh_interval() {
            length_s = length_s.min(interval.as_secs().saturating_sub(age_s));
        }
        for lock in status.revisions.iter().filter_map(|revision| revision.locked_until.as_ref()) {
            length_s = length_s.min(unix_s_of(lock).saturating_sub(unix_seconds()));
        }
        let until = Instant::now() + Duration::from_secs(length_s);
        self.resting.lock().insert(uid(dataset), Rest { basis, until });
    }
}
