//! Why an import's pods are not running, or cannot begin their work.

use k8s_openapi::api::{batch::v1::Job, core::v1::Pod};
use kube::ResourceExt;
use millrace_crds::{
    dataset::Dataset,
    refusal::{Workload, explain},
};

use crate::{
    kube::{Kubernetes, is_older_than, jobs, pods},
    pool::names::{Names, Port},
};

/// How long a pod may take to start, before that counts. Its source may have failed to mount.
const START_S: i64 = 120;
/// How long a running pod may take to reach the pool, before that counts. It is ready once it has.
const CONNECT_S: i64 = 30;
const QUEUE_LABEL: &str = "kueue.x-k8s.io/queue-name";

#[derive(Clone, Debug)]
pub enum Hindrance {
    /// The Job waits its turn, which is no fault.
    Queued(String),
    /// The API server will take no such Job.
    Invalid(String),
    /// The import would not fit, and has no Job until it does.
    OverQuota(String),
    Fault(String),
}

fn workload(dataset: &Dataset) -> Workload<'_> {
    Workload::Import(dataset.spec.source.access().field)
}

pub async fn find(
    dataset: &Dataset,
    kubernetes: &Kubernetes,
    pool: &Names<'_>,
    job: &Job,
) -> kube::Result<Option<Hindrance>> {
    let name = job.name_any();
    if job.spec.as_ref().is_some_and(|spec| spec.suspend == Some(true)) {
        return Ok(Some(Hindrance::Queued(match job.labels().get(QUEUE_LABEL) {
            Some(queue) => format!("the Job {name} waits in the queue {queue}: see `kubectl get workloads`"),
            None => {
                format!("the Job {name} is suspended; under Kueue, set {QUEUE_LABEL} in spec.import.labels")
            }
        })));
    }

    let pods = jobs::pods_of(kubernetes, job).await?;
    let fault = if pods.is_empty() {
        jobs::why_no_pods(kubernetes, job, |refusal| explain(refusal, workload(dataset))).await?
    } else {
        pods.iter().find_map(|pod| pod_trouble(dataset, pool, pod))
    };
    Ok(fault.map(Hindrance::Fault))
}

fn pod_trouble(dataset: &Dataset, pool: &Names<'_>, pod: &Pod) -> Option<String> {
    let name = pod.name_any();
    if let Some(cause) = pods::why_unschedulable(pod) {
        return Some(format!("pod {name}: {}", explain(cause, workload(dataset))));
    }
    if pods::awaits_restart_for_memory(pod) {
        return Some(format!("pod {name} ran out of memory: raise spec.import.resources.limits.memory"));
    }
    // Such a pod has no way to report anything itself.
    if pods::has_run_unready_for(pod, CONNECT_S) {
        return Some(format!(
            "pod {name} cannot reach the pool: allow its traffic to DNS, and to the storage nodes' ports {} and {}; \
             where a namespace denies traffic by default, that takes a NetworkPolicy",
            pool.port(Port::Data),
            pool.port(Port::Metadata),
        ));
    }

    let is_old = is_older_than(pod.metadata.creation_timestamp.as_ref(), START_S);
    let is_stuck = is_old && pods::phase(pod) == Some("Pending");
    let trouble =
        pods::trouble(pod).or(is_stuck.then(|| format!("pod {name} does not start: see its events")))?;
    let advice = if dataset.spec.source.pvc.is_some() { "; check spec.source.pvc.claimName" } else { "" };
    Some(format!("{trouble}{advice}"))
}
