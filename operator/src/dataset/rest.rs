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

use super::objects::{NODE_LABEL_PREFIX, uid, volume_name};
use crate::{Context, survey::Survey};

/// It is looked at now and then regardless, but not with all the others.
const LONGEST_S: std::ops::Range<u64> = 1200..2400;
/// An import's Job and token are removed a few seconds after it ends.
const TIDYING_S: u64 = 30;

#[derive(Default)]
pub struct Rests {
    /// For each claim in a pool: a digest of its volume, of who holds that, and of the nodes.
    surveyed: Mutex<HashMap<String, u64>>,
    /// By Dataset: what it rests on, and until when.
    resting: Mutex<HashMap<String, (u64, Instant)>>,
}

fn digest(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// Of what selectors go by, and whatever order the nodes come in.
fn digest_nodes(nodes: &[Arc<Node>]) -> u64 {
    let one = |node: &Arc<Node>| {
        let labels: Vec<_> =
            node.labels().iter().filter(|(label, _)| !label.starts_with(NODE_LABEL_PREFIX)).collect();
        let taints = node.spec.iter().flat_map(|spec| spec.taints.iter().flatten());
        let taints: Vec<_> = taints
            .filter(|taint| !taint.key.starts_with("node.kubernetes.io/"))
            .map(|taint| (&taint.key, &taint.value, &taint.effect))
            .collect();
        digest((&node.metadata.name, labels, taints))
    };
    nodes.iter().map(one).fold(0, u64::wrapping_add)
}

impl Rests {
    pub fn note(&self, surveys: &[Survey], nodes: &[Arc<Node>]) {
        let nodes = digest_nodes(nodes);
        let mut surveyed = HashMap::new();
        for Survey { volumes, reports, .. } in surveys {
            let mut holders: HashMap<_, Vec<_>> = HashMap::new();
            for report in reports {
                report
                    .trees
                    .iter()
                    .for_each(|tree| holders.entry(tree.0).or_default().push((&report.node, tree)));
            }
            for volume in volumes {
                let state = digest((record::stored(&(volume, holders.get(&volume.id))), nodes));
                surveyed.extend(volume.dataset.claims.iter().map(|claim| (claim.name.clone(), state)));
            }
        }
        *self.surveyed.lock() = surveyed;
        self.resting.lock().retain(|_, (_, until)| *until > Instant::now());
    }

    /// A digest of all that a reconciliation reads, which must be taken before it begins.
    pub fn basis(&self, dataset: &Dataset, context: &Context) -> Option<u64> {
        // Those labels change too often to be part of the nodes' digest.
        if dataset
            .spec
            .warm
            .iter()
            .flat_map(|warm| warm.node_selector.keys())
            .any(|label| label.starts_with(NODE_LABEL_PREFIX))
        {
            return None;
        }
        let claim = context.claims.get(&ObjectRef::new(&dataset.name_any()).within(&dataset.namespace()?))?;
        let cluster = context.pools.cluster(super::cluster_of(dataset)).ok()?;
        let owner = super::owner_of(dataset, context).map(|owner| owner.uid());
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

    pub fn holds(&self, dataset: &Dataset, basis: Option<u64>) -> bool {
        self.resting
            .lock()
            .get(&uid(dataset))
            .is_some_and(|(earlier, until)| Some(*earlier) == basis && *until > Instant::now())
    }

    /// Begins a rest if the Dataset has nothing to wait for, and otherwise ends it.
    pub fn settle(&self, dataset: &Dataset, basis: Option<u64>, status: &DatasetStatus) {
        let is_settled = status
            .conditions
            .iter()
            .all(|it| it.status == "True" || matches!(&*it.reason, "NotRequested" | "NoNodes"));
        let age_s = status
            .last_refresh_time
            .as_ref()
            .map_or(0, |time| unix_seconds().saturating_sub(time.0.as_second() as u64));
        let left_s = dataset
            .spec
            .refresh_interval()
            .ok()
            .flatten()
            .map_or(u64::MAX, |interval| interval.as_secs().saturating_sub(age_s));
        let until = Instant::now() + Duration::from_secs(left_s.min(fastrand::u64(LONGEST_S)));
        match basis.filter(|_| is_settled && age_s > TIDYING_S) {
            Some(basis) => self.resting.lock().insert(uid(dataset), (basis, until)),
            None => self.resting.lock().remove(&uid(dataset)),
        };
    }
}
