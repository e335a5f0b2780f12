//! Which nodes a DaemonSet of ours runs on.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::core::v1::{Node, NodeCondition, Taint, Toleration};
use kube::ResourceExt;

const GPU_TAINT: &str = "nvidia.com/gpu";
/// New nodes may start with this, and lose it once they can mount.
pub const STARTUP_TAINT: &str = "millrace.dev/not-ready";

/// Adds what every DaemonSet of ours tolerates.
pub fn with_defaults(tolerations: &[Toleration]) -> Vec<Toleration> {
    let any = |key: &str| Toleration {
        key: Some(key.into()),
        operator: Some("Exists".into()),
        ..Toleration::default()
    };
    [tolerations, &[GPU_TAINT, STARTUP_TAINT].map(any)].concat()
}

fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    let unset_or = |field: &Option<String>, wanted: &str| {
        field.as_deref().is_none_or(|value| value.is_empty() || value == wanted)
    };
    let value_fits = toleration.operator.as_deref() == Some("Exists")
        || toleration.value.as_deref().unwrap_or("") == taint.value.as_deref().unwrap_or("");
    unset_or(&toleration.key, &taint.key) && unset_or(&toleration.effect, &taint.effect) && value_fits
}

pub fn has_labels(node: &Node, selector: &BTreeMap<String, String>) -> bool {
    selector.iter().all(|(key, value)| node.labels().get(key) == Some(value))
}

/// In order of name. A node that is down or cordoned still counts, as it does for a DaemonSet.
pub fn selected<'a>(
    nodes: &'a [Arc<Node>],
    selector: &BTreeMap<String, String>,
    tolerations: &[Toleration],
) -> Vec<&'a Node> {
    let tolerations = with_defaults(tolerations);
    let harmless = |taint: &Taint| {
        taint.effect == "PreferNoSchedule"
            || taint.key.starts_with("node.kubernetes.io/")
            || tolerations.iter().any(|toleration| tolerates(toleration, taint))
    };
    let admits = |node: &&Node| {
        has_labels(node, selector)
            && node.spec.iter().flat_map(|spec| spec.taints.iter().flatten()).all(harmless)
    };
    let mut selected: Vec<&Node> = nodes.iter().map(|node| &**node).filter(admits).collect();
    selected.sort_by_key(|node| node.name_any());
    selected
}

pub fn internal_address(node: &Node) -> Option<&str> {
    let addresses = node.status.iter().flat_map(|status| status.addresses.iter().flatten());
    addresses
        .filter(|address| address.type_ == "InternalIP")
        .map(|address| &*address.address)
        .find(|address| !address.contains(':'))
}

fn readiness(node: &Node) -> Option<&NodeCondition> {
    node.status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten())
        .find(|condition| condition.type_ == "Ready")
}

pub fn is_ready(node: &Node) -> bool {
    readiness(node).is_some_and(|condition| condition.status == "True")
}

/// In seconds since the Unix epoch.
pub fn down_since(node: &Node) -> Option<i64> {
    Some(
        readiness(node)
            .filter(|condition| condition.status != "True")?
            .last_transition_time
            .as_ref()?
            .0
            .as_second(),
    )
}

pub fn is_cordoned(node: &Node) -> bool {
    node.spec.as_ref().is_some_and(|spec| spec.unschedulable == Some(true))
}
