//! Questions about a Job's pods.

use k8s_openapi::api::{
    batch::v1::Job,
    core::v1::{Event, Pod},
};
use kube::{ResourceExt, api::ListParams};

use super::{client::Kubernetes, is_older_than};

/// How long a Job may have no pod and no event that says why, before that counts.
const GRACE_S: i64 = 15;

pub async fn pods_of(kubernetes: &Kubernetes, job: &Job) -> kube::Result<Vec<Pod>> {
    let of_job = ListParams::default()
        .labels(&format!("batch.kubernetes.io/controller-uid={}", job.uid().unwrap_or_default()));
    Ok(kubernetes.beside::<Pod>(job).list(&of_job).await?.items)
}

/// `explain` adds advice to a refusal of the API server.
pub async fn why_no_pods(
    kubernetes: &Kubernetes,
    job: &Job,
    explain: impl Fn(&str) -> String,
) -> kube::Result<Option<String>> {
    let fields = format!("involvedObject.uid={},reason=FailedCreate", job.uid().unwrap_or_default());
    let events = kubernetes.beside::<Event>(job).list(&ListParams::default().fields(&fields)).await?;
    let latest = events.into_iter().max_by_key(|event| event.last_timestamp.clone());
    let cause = match latest.and_then(|event| event.message) {
        // What comes before this names a pod that never existed, and differs at each attempt.
        Some(message) => explain(message.rsplit(" is forbidden: ").next().unwrap_or_default()),
        None if is_older_than(job.metadata.creation_timestamp.as_ref(), GRACE_S) => "see its events".into(),
        None => return Ok(None),
    };
    Ok(Some(format!("the Job {} cannot make pods: {cause}", job.name_any())))
}
