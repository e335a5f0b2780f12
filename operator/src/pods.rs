//! Why a pod that the operator asked for is not running.

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;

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
