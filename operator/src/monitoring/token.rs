//! The token that opens the metrics of every Millrace pod. They need one because they name tenants' pods and volumes.

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Secret;
use kube::{
    Api, Client,
    api::{ApiResource, DynamicObject, GroupVersionKind, ObjectMeta, Patch, PatchParams, PostParams},
};
use serde_json::json;
use uuid::Uuid;

use crate::kube::{
    build::{app_labels, text_map},
    error::{is_conflict, is_not_found},
};

/// The Secret that has the token. The chart and `kubectl millrace` know it by this name too.
pub const TOKEN_SECRET: &str = "millrace-metrics";
/// Where the daemons look for the token by default.
pub const TOKEN_DIR: &str = "/etc/millrace/metrics";
const POD_MONITOR: &str = "millrace";
const CHECK_INTERVAL: Duration = Duration::from_secs(30);

fn new_secret() -> Secret {
    let token = Uuid::new_v4().simple().to_string();
    let metadata = ObjectMeta {
        name: Some(TOKEN_SECRET.into()),
        labels: Some(app_labels("monitoring")),
        ..ObjectMeta::default()
    };
    Secret { metadata, string_data: Some(text_map([("token", &token)])), ..Secret::default() }
}

/// Makes the Secret unless it exists, and returns its resource version. An administrator's own is left as it is.
pub async fn ensure(client: &Client, namespace: &str) -> Result<Option<String>> {
    let secrets = Api::<Secret>::namespaced(client.clone(), namespace);
    if let Some(found) = secrets.get_metadata_opt(TOKEN_SECRET).await? {
        return Ok(found.metadata.resource_version);
    }
    match secrets.create(&PostParams::default(), &new_secret()).await {
        Ok(made) => Ok(made.metadata.resource_version),
        // Another replica was first.
        Err(error) if is_conflict(&error) => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot make the Secret {TOKEN_SECRET}")),
    }
}

/// Makes the Prometheus Operator read the Secret again. It skips a PodMonitor whose Secret is missing, and by default
/// does not notice when one appears or changes outside Prometheus's own namespace.
async fn touch_pod_monitor(client: &Client, namespace: &str, secret_version: Option<&str>) -> Result<()> {
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk("monitoring.coreos.com", "v1", "PodMonitor"));
    let monitors = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &resource);
    let patch = json!({"metadata": {"annotations": {"millrace.dev/token-version": secret_version}}});
    match monitors.patch(POD_MONITOR, &PatchParams::default(), &Patch::Merge(patch)).await {
        Ok(_) => Ok(()),
        // The chart's monitoring is off.
        Err(error) if is_not_found(&error) => Ok(()),
        Err(error) => Err(error).context("cannot annotate the PodMonitor"),
    }
}

/// Makes a new token whenever the Secret has been deleted, and has Prometheus follow each change.
pub async fn keep(client: &Client, namespace: &str) {
    let mut announced = None;
    loop {
        let round = async {
            let version = ensure(client, namespace).await?;
            if version != announced {
                touch_pod_monitor(client, namespace, version.as_deref()).await?;
                announced = version;
            }
            anyhow::Ok(())
        };
        if let Err(error) = round.await {
            tracing::warn!("{error:#}");
        }
        tokio::time::sleep(CHECK_INTERVAL).await;
    }
}

#[cfg(test)]
pub(super) mod tests {
    use axum::{
        Router,
        extract::State,
        http::{Method, StatusCode, Uri},
    };
    use serde_json::Value;
    use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

    use super::*;

    /// A client of an API server that answers with these routes.
    pub async fn client_of(routes: Router) -> Client {
        millrace_transport::keys::install_crypto();
        let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
        let config = kube::Config::new(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
        tokio::spawn(axum::serve(listener, routes).into_future());
        config.try_into().unwrap()
    }

    /// The test cluster has no Prometheus Operator.
    #[tokio::test]
    async fn a_missing_token_is_made_and_then_the_pod_monitor_is_touched() {
        let answer = async |State(writes): State<UnboundedSender<(String, Value)>>,
                            method: Method,
                            uri: Uri,
                            body: String| {
            if method == Method::GET {
                return (
                    StatusCode::NOT_FOUND,
                    json!({"status": "Failure", "reason": "NotFound", "code": 404}).to_string(),
                );
            }
            writes.send((uri.path().into(), serde_json::from_str(&body).unwrap())).unwrap();
            (StatusCode::OK, json!({"metadata": {"resourceVersion": "7"}}).to_string())
        };
        let (sender, mut writes) = unbounded_channel();
        let client = client_of(Router::new().fallback(answer).with_state(sender)).await;
        tokio::spawn(async move { keep(&client, "system").await });
        let mut next = async || tokio::time::timeout(CHECK_INTERVAL, writes.recv()).await.unwrap().unwrap();

        let (path, secret) = next().await;
        assert_eq!(path, "/api/v1/namespaces/system/secrets");
        assert_eq!(secret["stringData"]["token"].as_str().unwrap().len(), 32);
        let (path, patch) = next().await;
        assert_eq!(path, "/apis/monitoring.coreos.com/v1/namespaces/system/podmonitors/millrace");
        assert_eq!(patch["metadata"]["annotations"]["millrace.dev/token-version"], "7");
    }
}
