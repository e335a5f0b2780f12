//! Access to the metrics, which name tenants' pods and volumes. One token opens those of every Millrace pod.

pub mod relay;

use std::time::Duration;

use anyhow::{Context, Result};
use k8s_openapi::api::core::v1::Secret;
use kube::{Api, Client, api::PostParams};
use serde_json::json;
use uuid::Uuid;

/// The chart and `kubectl millrace` know it by this name too.
pub const TOKEN_SECRET: &str = "millrace-metrics";
/// Where the daemons look for the token by default.
pub const TOKEN_DIR: &str = "/etc/millrace/metrics";
const CHECK_INTERVAL: Duration = Duration::from_secs(30);

/// Makes the Secret unless it exists. It is never changed, so an administrator can supply one.
pub async fn ensure_token(client: &Client, namespace: &str) -> Result<()> {
    let secrets = Api::<Secret>::namespaced(client.clone(), namespace);
    if secrets.get_metadata_opt(TOKEN_SECRET).await?.is_some() {
        return Ok(());
    }
    let labels = json!({"app.kubernetes.io/name": "millrace", "app.kubernetes.io/component": "monitoring"});
    let secret = json!({"metadata": {"name": TOKEN_SECRET, "labels": labels}, "stringData": {"token": Uuid::new_v4().simple().to_string()}});
    match secrets.create(&PostParams::default(), &serde_json::from_value(secret)?).await {
        // Another replica was first.
        Err(kube::Error::Api(status)) if status.code == 409 => Ok(()),
        other => other.map(drop).with_context(|| format!("cannot make the Secret {TOKEN_SECRET}")),
    }
}

/// Makes a new token whenever the Secret has been deleted.
pub async fn keep_token(client: &Client, namespace: &str) {
    loop {
        tokio::time::sleep(CHECK_INTERVAL).await;
        if let Err(error) = ensure_token(client, namespace).await {
            tracing::warn!("{error:#}");
        }
    }
}
