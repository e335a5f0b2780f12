//! How a pod that the operator asked for is doing.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

pub fn node(pod: &Pod) -> &str {
    pod.spec.as_ref().and_then(|spec| spec.node_name.as_deref()).unwrap_or_default()
}

/// Whether it is ready, and since when that has been so, in seconds since the Unix epoch.
pub fn readiness(pod: &Pod) -> (bool, i64) {
    let ready = pod
        .status
        .iter()
        .flat_map(|status| status.conditions.iter().flatten())
        .find(|condition| condition.type_ == "Ready");
    let since = ready
        .and_then(|ready| ready.last_transition_time.as_ref())
        .or(pod.metadata.creation_timestamp.as_ref());
    (
        pod.metadata.deletion_timestamp.is_none() && ready.is_some_and(|ready| ready.status == "True"),
        since.map_or(0, |time| time.0.as_second()),
    )
}

/// Why it is not running.
pub fn trouble(pod: &Pod) -> Option<String> {
    let status = pod.status.as_ref()?;
    let unschedulable = status
        .conditions
        .iter()
        .flatten()
        .find(|condition| condition.reason.as_deref() == Some("Unschedulable"));
    let stuck = status.container_statuses.iter().flatten().find_map(|container| {
        let waiting = container
            .state
            .as_ref()?
            .waiting
            .as_ref()
            .filter(|waiting| waiting.reason.as_deref() != Some("ContainerCreating"))?;
        let last_words = container
            .last_state
            .as_ref()
            .and_then(|state| state.terminated.as_ref()?.message.as_ref()?.lines().last());
        last_words.or(waiting.message.as_deref()).or(waiting.reason.as_deref())
    });
    Some(format!(
        "pod {}: {}",
        pod.name_any(),
        stuck.or(unschedulable.and_then(|condition| condition.message.as_deref()))?
    ))
}
