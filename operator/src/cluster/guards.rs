//! Making `kubectl drain` wait. A drain skips DaemonSets, so each node that the pool needs gets an idle pod
//! that a disruption budget can protect.

use anyhow::Result;
use k8s_openapi::api::core::v1::Pod;
use kube::Api;
use serde_json::{Value, json};

use super::{
    disruption::Plan,
    fleet::{Fleet, component},
    objects::{GUARD, Objects},
};
use crate::{
    api::{self, Kubernetes, digest, unprivileged},
    nodes, pods,
};

/// A digest of the node's name, which can be longer than a label.
const NODE_LABEL: &str = "millrace.dev/node";
const NOBODY: u32 = 65534;

pub fn template(objects: &Objects) -> Value {
    let container = json!({
        "name": GUARD, "image": objects.settings.image, "imagePullPolicy": objects.settings.image_pull_policy, "command": ["millrace", "guard"],
        "env": [{"name": "TOKIO_WORKER_THREADS", "value": "1"}], "securityContext": unprivileged(NOBODY), "resources": {"requests": {"cpu": "1m", "memory": "8Mi"}},
    });
    let spec = json!({
        "hostNetwork": true, "automountServiceAccountToken": false, "enableServiceLinks": false, "priorityClassName": objects.settings.pods.priority_class_name, "imagePullSecrets": objects.settings.pods.image_pull_secrets,
        "tolerations": [{"operator": "Exists"}], "terminationGracePeriodSeconds": 5, "containers": [container],
    });
    objects.template(&objects.names.object(GUARD), GUARD, json!({}), spec)
}

fn budget(objects: &Objects, fleet: &Fleet, plan: &Plan) -> Value {
    let mut selector = json!({"matchLabels": objects.labels(GUARD)});
    if !plan.exempt.is_empty() {
        let values: Vec<String> = plan.exempt.iter().map(|node| digest(node)).collect();
        selector["matchExpressions"] = json!([{"key": NODE_LABEL, "operator": "NotIn", "values": values}]);
    }
    // Guards that are about to be deleted count too, or each would let another node go.
    let mut guarded = plan.guarded.clone();
    guarded.extend(fleet.pods().filter(|pod| component(pod) == GUARD).map(pods::node));
    let held = guarded.difference(&plan.exempt).count().saturating_sub(plan.hold.is_none().into());
    json!({
        "apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": objects.metadata(&objects.names.object(GUARD), GUARD),
        "spec": {"minAvailable": held, "selector": selector, "unhealthyPodEvictionPolicy": "AlwaysAllow"},
    })
}

/// The budget comes first, so that a returning guard does not make room for another drain.
pub async fn keep(
    kubernetes: &Kubernetes,
    objects: &Objects<'_>,
    fleet: &Fleet,
    plan: &Plan<'_>,
) -> Result<()> {
    kubernetes.ensure(budget(objects, fleet, plan)).await?;
    let api = Api::<Pod>::namespaced(kubernetes.client.clone(), objects.names.namespace);
    let guards: Vec<&Pod> = fleet.pods().filter(|pod| component(pod) == GUARD).collect();
    for pod in guards.iter().filter(|pod| pod.metadata.deletion_timestamp.is_none()) {
        let has_ended = pod
            .status
            .as_ref()
            .is_some_and(|status| matches!(status.phase.as_deref(), Some("Failed" | "Succeeded")));
        if has_ended || !plan.guarded.contains(pods::node(pod)) {
            api::delete_pod(&api, pod).await?;
        }
    }
    for node in plan
        .guarded
        .iter()
        .filter(|node| fleet.is_in_reach(node) && !nodes::is_cordoned(&fleet.nodes[**node]))
    {
        if guards.iter().all(|pod| pods::node(pod) != *node) {
            let (mut pod, name) = (
                template(objects),
                format!("{}-{node:.40}-{:.6}", objects.names.object(GUARD), digest(node)).replace('.', "-"),
            );
            let own = objects.metadata(&name, GUARD);
            ["name", "namespace", "ownerReferences"]
                .into_iter()
                .for_each(|field| pod["metadata"][field] = own[field].clone());
            (pod["apiVersion"], pod["kind"], pod["spec"]["nodeName"]) =
                ("v1".into(), "Pod".into(), (*node).into());
            pod["metadata"]["labels"][NODE_LABEL] = digest(node).into();
            kubernetes.ensure(pod).await?;
        }
    }
    Ok(())
}
