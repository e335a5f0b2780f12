//! Reporting on what a pod, or each pod of a Job, has done lately.
//!
//! The pods are read with the user's own rights. Their UIDs then go to the client daemons, which name the folders of no
//! other pods.

use std::collections::BTreeSet;

use anyhow::{Result, ensure};
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use millrace_diagnostics::profile::{Question, Report, Scope};

use crate::{cluster::Cluster, usage::ClientDaemons};

/// What to report on, by its name.
#[derive(Clone, Copy)]
pub enum Workload<'a> {
    Pod(&'a str),
    Job(&'a str),
}

impl<'a> Workload<'a> {
    /// Reads `NAME`, `pod/NAME` or `job/NAME`.
    pub fn parse(text: &'a str) -> Self {
        match text.split_once('/') {
            Some(("job" | "jobs" | "job.batch", name)) => Self::Job(name),
            Some(("pod" | "pods", name)) => Self::Pod(name),
            _ => Self::Pod(text),
        }
    }
}

fn owner_uid(pod: &Pod) -> Option<&str> {
    pod.owner_references().first().map(|owner| &*owner.uid)
}

fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

fn is_running(pod: &Pod) -> bool {
    pod.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Running")
}

/// The claims that a pod mounts, as NAMESPACE/NAME.
fn claims_of(pod: &Pod) -> BTreeSet<String> {
    let namespace = pod.namespace().unwrap_or_default();
    let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    let claims = volumes.filter_map(|volume| volume.persistent_volume_claim.as_ref());
    claims.map(|claim| format!("{namespace}/{}", claim.claim_name)).collect()
}

/// The workload's pods, of which there is at least one. `running` has the namespace's running pods.
async fn pods_of(
    cluster: &Cluster,
    namespace: &str,
    workload: Workload<'_>,
    running: &[Pod],
) -> Result<Vec<Pod>> {
    const WHY: &str = "a mount's figures last only while its pod runs; Prometheus keeps some of them";
    match workload {
        Workload::Pod(name) => {
            let pod: Pod = cluster.get(cluster.in_namespace(namespace), name).await?;
            ensure!(is_running(&pod), "the pod {name} is not running, and {WHY}");
            Ok(vec![pod])
        }
        Workload::Job(name) => {
            let is_owned = |pod: &&Pod| {
                pod.owner_references().iter().any(|owner| owner.kind == "Job" && owner.name == name)
            };
            let pods: Vec<Pod> = running.iter().filter(is_owned).cloned().collect();
            ensure!(!pods.is_empty(), "no Job named {name} has a running pod, and {WHY}");
            Ok(pods)
        }
    }
}

/// Reports on the last `window_seconds` of a running workload. An empty `namespace` is the context's.
pub async fn profile(
    cluster: &Cluster,
    namespace: &str,
    workload: Workload<'_>,
    window_seconds: u64,
) -> Result<Report> {
    let mut daemons = ClientDaemons::find(cluster).await?;
    let mut running: Vec<Pod> = cluster.list(cluster.in_namespace(namespace)).await?;
    running.retain(is_running);
    let pods = pods_of(cluster, namespace, workload, &running).await?;
    let namespace = pods[0].namespace().unwrap_or_default();

    let owner = owner_uid(&pods[0]);
    let is_in_job = |pod: &Pod| owner.is_some() && owner_uid(pod) == owner;
    let scope = Scope {
        pods: pods.iter().map(ResourceExt::name_any).collect(),
        job: running.iter().filter(|pod| is_in_job(pod)).map(ResourceExt::name_any).collect(),
        mounted_claims: pods.iter().flat_map(claims_of).collect(),
        claims: cluster.claim_names(Some(&namespace)).await.unwrap_or_default(),
    };

    // Any pod that mounts one of the claims may be contending for a folder.
    running.retain(|pod| !claims_of(pod).is_disjoint(&scope.mounted_claims));
    let compared: Vec<&Pod> = running.iter().chain(&pods).collect();
    daemons.keep_nodes(|node| compared.iter().any(|pod| node_of(pod) == Some(node)));
    let question_for = |node: &str| {
        let on_node = compared.iter().filter(|pod| node_of(pod) == Some(node));
        let pod_uids: BTreeSet<String> = on_node.filter_map(|pod| pod.uid()).collect();
        Question { window_seconds, namespace: namespace.clone(), pod_uids: pod_uids.into_iter().collect() }
    };

    let report = Report::new(scope, daemons.ask(question_for).await?);
    ensure!(!report.is_empty(), "the pod {} mounts no claim", pods[0].name_any());
    Ok(report)
}

#[cfg(test)]
mod tests {
    use axum::{
        Router,
        extract::Path,
        routing::{get, post},
    };
    use millrace_diagnostics::profile::RelayedQuestion;
    use serde_json::{Value, json};

    use super::*;
    use crate::fixture::{PODS, cluster_of, list_of, storage_pod};

    /// A running pod on a node of its own name.
    fn pod(name: &str, job: &str, claim: &str) -> Value {
        let owner = json!({"apiVersion": "batch/v1", "kind": "Job", "name": job, "uid": job});
        let volume = json!({"name": "v", "persistentVolumeClaim": {"claimName": claim}});
        json!({
            "metadata": {"name": name, "namespace": "team", "uid": format!("uid-{name}"), "ownerReferences": [owner]},
            "spec": {"nodeName": name, "containers": [], "volumes": [volume]},
            "status": {"phase": "Running"},
        })
    }

    /// Each node's pod works in one folder, whose names only the pod `cleaner` changes.
    async fn relay(Path(node): Path<String>, body: String) -> String {
        let RelayedQuestion { token, question } = serde_json::from_str(&body).unwrap();
        assert_eq!([&*token, &*question.namespace], ["right", "team"]);
        assert_eq!(question.pod_uids, [format!("uid-{node}")]);

        let calls = json!({"inode": 7, "count": 500, "changes": if node == "cleaner" { 500 } else { 0 }});
        let folders = json!([{"path": b"/out", "calls": calls}]);
        let seconds = question.window_seconds;
        json!([{"pod": node, "volume": "v", "mount": node.len(), "seconds": seconds, "folders": folders}])
            .to_string()
    }

    #[tokio::test]
    async fn a_pod_or_a_job_is_compared_with_the_pods_that_share_its_claims() {
        let secret = || async { json!({"data": {"token": "cmlnaHQ="}}).to_string() };
        let pods = [pod("a", "train", "data"), pod("b", "train", "data"), pod("cleaner", "clean", "data")];
        let routes = Router::new()
            .route(PODS, list_of(["a", "b", "cleaner"].map(|node| storage_pod(node, "fast"))))
            .route("/api/v1/namespaces/team/pods", list_of(pods))
            .route("/api/v1/namespaces/team/pods/a", get(|| async { pod("a", "train", "data").to_string() }))
            .route("/api/v1/namespaces/system/secrets/millrace-metrics", get(secret))
            .route(
                "/api/v1/namespaces/system/services/millrace-relay:http/proxy/pods/{pod}/activity",
                post(relay),
            );
        let cluster = cluster_of(routes).await;
        let report = async |workload| profile(&cluster, "team", Workload::parse(workload), 30).await;

        let of_pod = serde_json::to_value(report("pod/a").await.unwrap()).unwrap();
        let [mount] = &of_pod["mounts"].as_array().unwrap()[..] else { panic!("{of_pod}") };
        assert_eq!(mount["folders"][0]["path"], "/out");
        assert_eq!(mount["advice"][0]["topic"], "ContendedFolder");

        let of_job = report("job/train").await.unwrap().to_string();
        let headings: Vec<&str> = of_job.lines().filter(|line| line.contains("over the last")).collect();
        assert_eq!(headings, ["a on v, over the last 30 s", "b on v, over the last 30 s"]);

        let error = report("job/absent").await.err().unwrap();
        assert!(error.to_string().starts_with("no Job named absent has a running pod"), "{error}");
    }
}
