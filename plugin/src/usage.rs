//! Reading what pods' mounts have done, from the client daemons' metrics and records of activity.
//!
//! Both come through the operator's relay, which is the only place that the Role `millrace-observer` may proxy to. The
//! API server removes the `Authorization` header, so the metrics' token goes in the request's body.

use std::time::Duration;

use anyhow::{Context, Result};
use futures::{StreamExt, stream};
use k8s_openapi::api::core::v1::Secret;
use millrace_diagnostics::{
    profile::{Activity, Question, RelayedQuestion},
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

    /// Leaves out the daemons of other nodes.
    pub(crate) fn keep_nodes(&mut self, is_wanted: impl Fn(&str) -> bool) {
        self.pods.retain(|pod| is_wanted(&pod.node));
    }

    async fn token(&self) -> Result<&Vec<u8>> {
        self.token.get_or_try_init(|| self.read_token()).await
    }

    /// Fetches `what`, which is `metrics` or `activity`, from one daemon.
    async fn relay(&self, pod: &DaemonPod, what: &str, body: Vec<u8>) -> Result<String> {
        let cluster = self.cluster;
        let path = format!(
            "/api/v1/namespaces/{}/services/millrace-relay:http/proxy/pods/{}/{what}",
            cluster.system_namespace, pod.name
        );
        let request = http::Request::post(path).body(body)?;
        let answer = cluster.send_within(RELAY_TIMEOUT, cluster.client.request_text(request)).await;
        answer.with_context(|| {
            format!("cannot read the {what} of {} on {} through the operator", pod.name, pod.node)
        })
    }

    /// Joins what `read` gets from each daemon. One that does not answer is mentioned and left out, unless none does.
    async fn read_each<T>(&self, read: impl AsyncFn(&DaemonPod) -> Result<Vec<T>>) -> Result<Vec<T>> {
        let reads = stream::iter(&self.pods).map(|pod| read(pod));
        let mut outcomes: Vec<_> = reads.buffered(CONCURRENT_NODES).collect().await;
        if outcomes.iter().all(Result::is_err) {
            return outcomes.pop().unwrap_or(Ok(Vec::new()));
        }

        let mut joined = Vec::new();
        for outcome in outcomes {
            match outcome {
                Ok(own) => joined.extend(own),
                Err(error) => eprintln!("{error:#}"),
            }
        }
        Ok(joined)
    }

    /// Reads every mount's usage.
    pub async fn read(&self) -> Result<Vec<Reading>> {
        let read = async |pod: &DaemonPod| -> Result<Vec<Reading>> {
            let token = self.token().await?.clone();
            Ok(usage::readings(&self.relay(pod, "metrics", token).await?))
        };
        self.read_each(read).await
    }

    /// Asks each daemon the question that `question_for` makes for its node.
    pub(crate) async fn ask(&self, question_for: impl Fn(&str) -> Question) -> Result<Vec<Activity>> {
        let ask = async |pod: &DaemonPod| -> Result<Vec<Activity>> {
            let token = String::from_utf8_lossy(self.token().await?).into_owned();
            let body = serde_json::to_vec(&RelayedQuestion { token, question: question_for(&pod.node) })?;
            let answer = self.relay(pod, "activity", body).await?;
            serde_json::from_str(&answer)
                .with_context(|| format!("cannot understand the answer of {}", pod.name))
        };
        self.read_each(ask).await
    }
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
