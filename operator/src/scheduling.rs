//! What the scheduler is told of nodes: a label for each Dataset that one holds, and the end of the taint
//! that a new one starts with.

use std::{
    collections::{BTreeSet, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::Result;
use futures::{StreamExt, stream};
use k8s_openapi::api::{core::v1::Node, storage::v1::CSINode};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use millrace_crds::cluster::StorageCluster;
use millrace_protocol::dataset::cache_report::{CacheReport, StagedCopy};
use serde_json::{Map, Value, json};

use crate::{
    Context,
    dataset::objects::{NODE_LABEL_PREFIX, node_label, volume_name},
    nodes,
    nodes::STARTUP_TAINT,
    survey::Survey,
};

/// How long a pool's last answer is believed, so that a hiccup does not relabel every node.
const BELIEVED_FOR: Duration = Duration::from_secs(20);
const CONCURRENT_PATCHES: usize = 16;

/// The nodes that reach a pool's drives, each with the labels that it has earned there.
type Clients = HashMap<String, BTreeSet<String>>;

fn clients(Survey { volumes, reports, .. }: &Survey, labels: &HashMap<String, String>) -> Clients {
    let mut served: HashMap<_, Vec<&String>> = HashMap::new();
    for volume in volumes {
        for claim in volume.dataset.claims.iter().filter(|claim| claim.closed_s.is_none()) {
            served.entry((volume.id, claim.revision.as_ref())).or_default().extend(labels.get(&claim.name));
        }
    }
    let earned = |report: &CacheReport| {
        let whole = report.trees.iter().filter(|(.., holding)| *holding == StagedCopy::Whole);
        let earned = whole.filter_map(|(volume, digest, _)| served.get(&(*volume, Some(digest)))).flatten();
        (report.node.clone(), earned.map(|label| (*label).clone()).collect())
    };
    reports.iter().filter(|report| !report.transports.is_empty()).map(earned).collect()
}

async fn has_plugin(context: &Context, node: &Node) -> Result<bool> {
    let registered = Api::<CSINode>::all(context.kubernetes.client.clone()).get_opt(&node.name_any()).await?;
    Ok(json!(registered)["spec"]["drivers"]
        .as_array()
        .into_iter()
        .flatten()
        .any(|driver| driver["name"] == millrace_csi::DRIVER_NAME))
}

/// `can_reach` is whether the node reaches every pool that it is a client of.
async fn mark(context: &Context, node: &Node, earned: BTreeSet<&String>, can_reach: bool) -> Result<()> {
    let api = Api::<Node>::all(context.kubernetes.client.clone());
    let name = node.name_any();
    let held: BTreeSet<&String> =
        node.labels().keys().filter(|label| label.starts_with(NODE_LABEL_PREFIX)).collect();
    let labels: Map<String, Value> = held
        .symmetric_difference(&earned)
        .map(|label| ((*label).clone(), json!(earned.contains(label).then_some("true"))))
        .collect();
    if !labels.is_empty() {
        return Ok(api
            .patch(&name, &PatchParams::default(), &Patch::Merge(json!({"metadata": {"labels": labels}})))
            .await
            .map(drop)?);
    }
    let (ours, others): (Vec<_>, Vec<_>) = node
        .spec
        .iter()
        .flat_map(|spec| spec.taints.iter().flatten())
        .partition(|taint| taint.key == STARTUP_TAINT);
    if !ours.is_empty() && can_reach && has_plugin(context, node).await? {
        // The list is replaced whole, so it must be the one that was seen.
        let patch =
            json!({"metadata": {"resourceVersion": node.resource_version()}, "spec": {"taints": others}});
        api.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await?;
        tracing::info!(node = name, "lifted the start-up taint");
    }
    Ok(())
}

pub struct Marker {
    began: Instant,
    seen: HashMap<String, (Instant, Clients)>,
}

impl Marker {
    pub fn new() -> Self {
        Self { began: Instant::now(), seen: HashMap::new() }
    }

    /// `surveys` are of the clusters that answered.
    pub async fn round(&mut self, context: &Context, clusters: &[Arc<StorageCluster>], surveys: &[Survey]) {
        let Self { began, seen } = self;
        let labels = context
            .datasets
            .state()
            .iter()
            .map(|dataset| (volume_name(dataset), node_label(dataset)))
            .collect();
        seen.extend(
            surveys.iter().map(|survey| (survey.cluster.clone(), (Instant::now(), clients(survey, &labels)))),
        );
        seen.retain(|_, (at, _)| at.elapsed() < BELIEVED_FOR);
        if began.elapsed() < BELIEVED_FOR
            && clusters.iter().any(|cluster| !seen.contains_key(&cluster.name_any()))
        {
            return;
        }
        let all = context.nodes.state();
        let marks = all.iter().map(|node| {
            let name = node.name_any();
            let alone = std::slice::from_ref(node);
            let own = clusters.iter().filter(|cluster| {
                !nodes::selected(
                    alone,
                    &cluster.spec.clients.node_selector,
                    &cluster.spec.clients.tolerations,
                )
                .is_empty()
            });
            let reached: Vec<bool> = own
                .map(|cluster| {
                    seen.get(&cluster.name_any()).is_some_and(|(_, clients)| clients.contains_key(&name))
                })
                .collect();
            let earned = seen.values().filter_map(|(_, clients)| clients.get(&name)).flatten().collect();
            mark(context, node, earned, !reached.is_empty() && !reached.contains(&false))
        });
        let mut outcomes = stream::iter(marks.collect::<Vec<_>>()).buffer_unordered(CONCURRENT_PATCHES);
        while let Some(outcome) = outcomes.next().await {
            let _ = outcome.inspect_err(|error| tracing::warn!("cannot update a node: {error:#}"));
        }
    }
}
