//! Reading what pods' mounts have done, from the metrics of the client daemons.
//!
//! The metrics come through the operator's relay, which is the only place that the Role `millrace-observer` may proxy
//! to. The API server removes the `Authorization` header, so the metrics' token goes as the request's body.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::{Pod, Secret};
use kube::ResourceExt;
use millrace_diagnostics::{
    profile::Report,
    usage::{self, Reading},
};
use tokio::sync::OnceCell;

use crate::{
    cluster::Cluster,
    pods::{Component, DaemonPod},
};

/// It is longer than the relay's own timeout, so that the relay can say what went wrong.
const RELAY_TIMEOUT: Duration = Duration::from_secs(10);
const CONCURRENT_NODES: usize = 16;

/// The client daemons to ask.
pub struct ClientDaemons<'a> {
    cluster: &'a Cluster,
    pods: Vec<DaemonPod>,
    token: OnceCell<Vec<u8>>,
}

impl<'a> ClientDaemons<'a> {
    /// Finds those of the StorageCluster that was named, or else of all.
    pub async fn find(cluster: &'a Cluster) -> Result<Self> {
        Ok(Self { cluster, pods: cluster.daemon_pods(Component::Client).await?, token: OnceCell::new() })
    }

    async fn read_token(&self) -> Result<Vec<u8>> {
        let secrets = self.cluster.in_namespace::<Secret>(&self.cluster.system_namespace);
        let secret = self.cluster.get(secrets, "millrace-metrics").await;
        let secret =
            secret.context("cannot read the metrics' token, which takes the Role millrace-observer")?;
        let token = secret.data.unwrap_or_default().remove("token");
        Ok(token.context("the Secret millrace-metrics has no key named token")?.0)
    }

    async fn read_pod(&self, pod: &DaemonPod) -> Result<Vec<Reading>> {
        let cluster = self.cluster;
        let token = self.token.get_or_try_init(|| self.read_token()).await?;
        let path = format!(
            "/api/v1/namespaces/{}/services/millrace-relay:http/proxy/pods/{}/metrics",
            cluster.system_namespace, pod.name
        );
        let request = http::Request::post(path).body(token.clone())?;
        let metrics =
            cluster.send_within(RELAY_TIMEOUT, cluster.client.request_text(request)).await.with_context(
                || format!("cannot read the metrics of {} on {} through the operator", pod.name, pod.node),
            )?;
        Ok(usage::readings(&metrics))
    }

    /// Reads every mount's usage. A node that does not answer is mentioned and left out, unless none does.
    pub async fn read(&self) -> Result<Vec<Reading>> {
        let reads = stream::iter(&self.pods).map(|pod| self.read_pod(pod));
        let mut outcomes: Vec<_> = reads.buffered(CONCURRENT_NODES).collect().await;
        if outcomes.iter().all(Result::is_err) {
            return outcomes.pop().unwrap_or(Ok(Vec::new()));
        }

        let mut readings = Vec::new();
        for outcome in outcomes {
            match outcome {
                Ok(own) => readings.extend(own),
                Err(error) => eprintln!("{error:#}"),
            }
        }
        Ok(readings)
    }
}

fn owner_uid(pod: &Pod) -> Option<&str> {
    pod.owner_references().first().map(|owner| &*owner.uid)
}

fn node_of(pod: &Pod) -> Option<&str> {
    pod.spec.as_ref()?.node_name.as_deref()
}

/// The claims that a pod mounts, as NAMESPACE/NAME.
fn claims_of(pod: &Pod) -> BTreeSet<String> {
    let namespace = pod.namespace().unwrap_or_default();
    let volumes = pod.spec.iter().flat_map(|spec| spec.volumes.iter().flatten());
    let claims = volumes.filter_map(|volume| volume.persistent_volume_claim.as_ref());
    claims.map(|claim| format!("{namespace}/{}", claim.claim_name)).collect()
}

/// The pods that work with this one, itself among them: those with the same owner, such as a Job.
async fn job_of(cluster: &Cluster, namespace: &str, pod: &Pod) -> Result<Vec<Pod>> {
    let Some(owner) = owner_uid(pod) else { return Ok(vec![pod.clone()]) };
    let mut pods = cluster.list(cluster.in_namespace(namespace)).await?;
    pods.retain(|other| owner_uid(other) == Some(owner));
    Ok(pods)
}

/// Reports on a running pod. An empty `namespace` is the context's.
pub async fn profile(cluster: &Cluster, namespace: &str, name: &str) -> Result<Report> {
    let mut daemons = ClientDaemons::find(cluster).await?;
    let pod: Pod = cluster.get(cluster.in_namespace(namespace), name).await?;
    let phase = pod.status.as_ref().and_then(|status| status.phase.as_deref());
    ensure!(
        phase == Some("Running"),
        "the pod {name} is not running, and its mounts' figures last only while it does; Prometheus keeps \
         them"
    );

    let namespace = pod.namespace().unwrap_or_default();
    let job = job_of(cluster, &namespace, &pod).await?;
    daemons.pods.retain(|daemon| job.iter().any(|pod| node_of(pod) == Some(&daemon.node)));
    let mut readings = daemons.read().await?;
    readings.retain(|Reading { usage, .. }| {
        usage.namespace == namespace && job.iter().any(|pod| pod.name_any() == usage.pod)
    });

    let claims = cluster.claim_names(Some(&namespace)).await.unwrap_or_default();
    let report = Report::new(name, readings, &claims, claims_of(&pod));
    ensure!(!report.is_empty(), "the pod {name} mounts no claim");
    Ok(report)
}

#[cfg(test)]
mod tests {
    use axum::{
        Router,
        extract::Path,
        http::StatusCode,
        routing::{get, post},
    };
    use serde_json::json;

    use super::*;
    use crate::fixture::{PODS, cluster_of, list_of, storage_pod};

    async fn relay(Path(pod): Path<String>, token: String) -> (StatusCode, &'static str) {
        if pod == "up" && token == "right" {
            (StatusCode::OK, "millrace_mount_waiting_seconds_total{volume=\"v\"} 2.5\n")
        } else {
            (StatusCode::BAD_GATEWAY, "it does not answer")
        }
    }

    #[tokio::test]
    async fn a_node_that_does_not_answer_is_left_out_unless_none_does() {
        let secret = || async { json!({"data": {"token": "cmlnaHQ="}}).to_string() };
        let routes = Router::new()
            .route(PODS, list_of([storage_pod("down", "fast"), storage_pod("up", "fast")]))
            .route("/api/v1/namespaces/system/secrets/millrace-metrics", get(secret))
            .route(
                "/api/v1/namespaces/system/services/millrace-relay:http/proxy/pods/{pod}/metrics",
                post(relay),
            );
        let cluster = cluster_of(routes).await;
        let mut daemons = ClientDaemons::find(&cluster).await.unwrap();

        let readings = daemons.read().await.unwrap();
        assert_eq!(readings.iter().map(|reading| reading.usage.waiting_seconds).collect::<Vec<_>>(), [2.5]);

        daemons.pods.retain(|pod| pod.name == "down");
        let error = daemons.read().await.err().unwrap();
        assert!(format!("{error:#}").ends_with("(BadGateway): it does not answer"), "{error:#}");
    }
}
