//! Status conditions, and the events that mark their changes.

use k8s_openapi::{
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
    jiff::Timestamp,
};
use kube::{Resource, runtime::events::EventType};

use crate::api::Kubernetes;

/// Reasons for a false condition that are steps on the way, not faults.
const EXPECTED: &[&str] = &[
    "Refreshing",
    "InUse",
    "Starting",
    "Importing",
    "Staging",
    "NotReady",
    "NotRequested",
    "Binding",
    "RollingOut",
    "RotatingKeys",
    "Draining",
    "Waiting",
    "WaitingForWriters",
    "Armed",
];

/// A reason and a message, for a condition that holds or does not.
pub type Verdict = Result<(&'static str, String), (&'static str, String)>;

pub fn condition(kind: &str, verdict: Verdict, generation: Option<i64>, earlier: &[Condition]) -> Condition {
    let status = if verdict.is_ok() { "True" } else { "False" };
    let (Ok((reason, message)) | Err((reason, message))) = verdict;
    let since = earlier
        .iter()
        .find(|old| old.type_ == kind && old.status == status)
        .map(|old| old.last_transition_time.clone());
    let last_transition_time = since.unwrap_or_else(|| Time(Timestamp::now()));
    Condition {
        type_: kind.into(),
        status: status.into(),
        reason: reason.into(),
        message,
        observed_generation: generation,
        last_transition_time,
    }
}

pub async fn announce<K: Resource<DynamicType = ()>>(
    kubernetes: &Kubernetes,
    object: &K,
    earlier: &[Condition],
    now: &[Condition],
) {
    for new in now.iter().filter(|new| {
        !earlier.iter().any(|old| {
            (&old.type_, &old.reason) == (&new.type_, &new.reason)
                && (!new.reason.ends_with("Failed") || old.message == new.message)
        })
    }) {
        if !matches!(&*new.reason, "NotReady" | "NotRequested") {
            let kind = if new.status == "True" || EXPECTED.contains(&&*new.reason) {
                EventType::Normal
            } else {
                EventType::Warning
            };
            kubernetes.event(object, kind, &new.reason, &new.message).await;
        }
    }
}
