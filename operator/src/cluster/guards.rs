//! Making drains and autoscalers wait. They pass over DaemonSets, so each node that the pool needs gets an idle pod
//! that a disruption budget can protect.
//!
//! Karpenter ignores a pod that tolerates its taint, and that pod's budget with it. A guard therefore tolerates only
//! NoExecute, and gets onto tainted nodes by naming its own.

use std::collections::BTreeSet;

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use serde_json::{Value, json};

use super::{
    disruption::Plan,
    fleet::{Fleet, component},
    objects::{GUARD, Objects},
};
use crate::{
    api::{self, Kubernetes, digest, owned_by, unprivileged},
    nodes, pods,
};

/// A digest of the node's name, which can be longer than a label.
const NODE_LABEL: &str = "millrace.dev/node";
/// On the guard of a node whose local tier was in use when it last reported.
pub const TIER_LABEL: &str = "millrace.dev/local-tier";
const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";
const NOBODY: u32 = 65534;

pub fn template(objects: &Objects) -> Value {
    let container = json!({
        "name": GUARD, "image": objects.settings.image, "imagePullPolicy": objects.settings.image_pull_policy, "command": ["millrace", "guard"],
        "env": [{"name": "TOKIO_WORKER_THREADS", "value": "1"}], "securityContext": unprivileged(NOBODY), "resources": {"requests": {"cpu": "1m", "memory": "8Mi"}},
    });
    let spec = json!({
        "hostNetwork": true, "automountServiceAccountToken": false, "enableServiceLinks": false, "priorityClassName": objects.settings.pods.priority_class_name, "imagePullSecrets": objects.settings.pods.image_pull_secrets,
        "tolerations": [{"operator": "Exists", "effect": "NoExecute"}], "containers": [container],
        "shareProcessNamespace": true, "terminationGracePeriodSeconds": 5,
    });
    let annotations = json!({"karpenter.sh/do-not-disrupt": "true", "cluster-autoscaler.kubernetes.io/safe-to-evict": "false"});
    objects.template(&objects.names.object(GUARD), GUARD, annotations, spec)
}

/// A budget for the guards that are `In` or `NotIn` these nodes.
fn budget(
    objects: &Objects,
    name: &str,
    operator: &str,
    nodes: &BTreeSet<&str>,
    min_available: usize,
) -> Value {
    // A list may not be empty.
    let values: Vec<String> = nodes.iter().map(|node| digest(node)).chain(["none".into()]).collect();
    let selector = json!({"matchLabels": objects.labels(GUARD), "matchExpressions": [{"key": NODE_LABEL, "operator": operator, "values": values}]});
    json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": objects.metadata(&objects.names.object(name), GUARD),
        "spec": {"minAvailable": min_available, "selector": selector},
    })
}

/// Lets one storage node be drained, while the pool is whole.
fn shared_budget(objects: &Objects, fleet: &Fleet, plan: &Plan) -> Value {
    let others = &plan.exempt | &plan.held;
    // Guards that are about to be deleted count too, or each would let another node go.
    let mut guarded = plan.guarded.clone();
    guarded.extend(fleet.pods().filter(|pod| component(pod) == GUARD).map(pods::node));
    let needed = guarded.difference(&others).count().saturating_sub(plan.blocked_by.is_none().into());
    let mut budget = budget(objects, GUARD, "NotIn", &others, needed);
    budget["spec"]["unhealthyPodEvictionPolicy"] = "AlwaysAllow".into();
    budget
}

fn guard_on(objects: &Objects, fleet: &Fleet, node: &str, is_tiered: bool) -> Value {
    let mut pod = objects.pod_on(node, GUARD, template(objects));
    pod["metadata"]["ownerReferences"] = owned_by(objects.cluster);
    pod["metadata"]["labels"][NODE_LABEL] = digest(node).into();
    if is_tiered {
        pod["metadata"]["labels"][TIER_LABEL] = "true".into();
    }
    // Autoscalers disregard nodeName when they ask whether a pod would fit elsewhere.
    if let Some(hostname) = fleet.nodes[node].labels().get(HOSTNAME_LABEL) {
        pod["spec"]["nodeSelector"] = json!({HOSTNAME_LABEL: hostname});
    }
    pod
}

/// The budgets come first, so that a returning guard does not make room for another drain.
pub async fn keep(
    kubernetes: &Kubernetes,
    objects: &Objects<'_>,
    fleet: &Fleet,
    plan: &Plan<'_>,
) -> Result<()> {
    kubernetes.ensure(budget(objects, "held", "In", &plan.held, plan.held.len())).await?;
    kubernetes.ensure(shared_budget(objects, fleet, plan)).await?;
    let api = Api::<Pod>::namespaced(kubernetes.client.clone(), objects.names.namespace);
    let wanted = &plan.guarded | &plan.held;
    for pod in fleet.pods().filter(|pod| component(pod) == GUARD && pod.metadata.deletion_timestamp.is_none())
    {
        let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
        let is_tiered = plan.tiered.contains(pods::node(pod));
        if matches!(phase, Some("Failed" | "Succeeded")) || !wanted.contains(pods::node(pod)) {
            api::delete_pod(&api, pod).await?;
        } else if is_tiered != pod.labels().contains_key(TIER_LABEL) {
            let patch = json!({"metadata": {"labels": {TIER_LABEL: is_tiered.then_some("true")}}});
            api.patch(&pod.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await?;
        }
    }
    for node in wanted.into_iter().filter(|node| fleet.is_in_reach(node) && !fleet.has_pod(GUARD, node)) {
        // A cordoned node with no guard has been drained, and may stay so unless it is held.
        if plan.held.contains(node) || !nodes::is_cordoned(&fleet.nodes[node]) {
            kubernetes.ensure(guard_on(objects, fleet, node, plan.tiered.contains(node))).await?;
        }
    }
    Ok(())
}
