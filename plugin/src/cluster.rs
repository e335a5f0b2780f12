//! The connection to a Kubernetes cluster, through which every request goes.

use std::{fmt::Debug, path::PathBuf, time::Duration};

use anyhow::{Context, Result, bail};
use http::Uri;
use k8s_openapi::NamespaceResourceScope;
use kube::{Api, Client, Resource, ResourceExt, api::ListParams};
use serde::de::DeserializeOwned;

use crate::{config, error::ApiError};

const REQUEST_TIMEOUT: Duration = Duration::from_secs(60);
/// `kube` pings a quiet WebSocket every minute, so a connection that is silent for this long is dead.
const LONGEST_SILENCE: Duration = Duration::from_secs(150);

/// What a command's first failure is introduced with. A user who left out `--state` by mistake ends up here too.
pub(crate) const ACCESS_HINT: &str = "give --state DIR for a local pool, or check your access to Kubernetes";

/// Where the pool is.
pub struct Settings {
    /// The kubeconfig file, in place of the usual ones.
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig context, in place of the current one.
    pub context: Option<String>,
    /// Where the chart is installed.
    pub system_namespace: String,
    /// The StorageCluster, which must be given if there are several.
    pub storage_cluster: Option<String>,
}

/// A Kubernetes cluster with Millrace installed, as the user may see it.
pub struct Cluster {
    pub(crate) client: Client,
    pub(crate) system_namespace: String,
    pub(crate) storage_cluster: Option<String>,
    server: Uri,
}

impl Cluster {
    /// Loads the user's configuration, and runs any credential plugin that it names. It sends no request yet.
    pub async fn connect(settings: Settings) -> Result<Self> {
        let config = config::load(settings.kubeconfig.as_deref(), settings.context.as_deref()).await;
        let config = config.context(ACCESS_HINT)?;
        let connecting = tokio::task::spawn_blocking(|| Self::new(config, settings));
        let Ok(connected) = tokio::time::timeout(REQUEST_TIMEOUT, connecting).await else {
            bail!("the kubeconfig's credential plugin did not finish in {} s", REQUEST_TIMEOUT.as_secs());
        };
        connected?.context(ACCESS_HINT)
    }

    pub(crate) fn new(mut config: kube::Config, settings: Settings) -> Result<Self, ApiError> {
        // `kube` would retry a 503 for minutes, and the timeout would then hide the server's reason.
        config.default_retry = false;
        config.read_timeout = Some(LONGEST_SILENCE);
        let server = config.cluster_url.clone();
        let client = Client::try_from(config).map_err(|error| ApiError::new(error, &server))?;
        let Settings { system_namespace, storage_cluster, .. } = settings;
        Ok(Self { client, system_namespace, storage_cluster, server })
    }

    /// Awaits a request, for at most `timeout`.
    pub(crate) async fn send_within<T>(
        &self,
        timeout: Duration,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ApiError> {
        match tokio::time::timeout(timeout, request).await {
            Ok(outcome) => outcome.map_err(|error| ApiError::new(error, &self.server)),
            Err(_) => Err(ApiError::TimedOut { server: self.server.clone(), timeout }),
        }
    }

    /// Awaits a request, for at most the usual timeout.
    pub(crate) async fn send<T>(
        &self,
        request: impl Future<Output = kube::Result<T>>,
    ) -> Result<T, ApiError> {
        self.send_within(REQUEST_TIMEOUT, request).await
    }

    /// The objects of a kind, in every namespace or in none.
    pub(crate) fn all<K: Resource<DynamicType = ()>>(&self) -> Api<K> {
        Api::all(self.client.clone())
    }

    /// The objects of a kind in one namespace. As for kubectl, an empty name means the context's.
    pub(crate) fn in_namespace<K>(&self, namespace: &str) -> Api<K>
    where
        K: Resource<DynamicType = (), Scope = NamespaceResourceScope>,
    {
        if namespace.is_empty() {
            Api::default_namespaced(self.client.clone())
        } else {
            Api::namespaced(self.client.clone(), namespace)
        }
    }

    pub(crate) async fn get<K>(&self, api: Api<K>, name: &str) -> Result<K, ApiError>
    where
        K: Clone + Debug + DeserializeOwned,
    {
        self.send(api.get(name)).await
    }

    pub(crate) async fn list<K>(&self, api: Api<K>) -> Result<Vec<K>, ApiError>
    where
        K: Clone + Debug + DeserializeOwned,
    {
        Ok(self.send(api.list(&ListParams::default())).await?.items)
    }
}

/// An object's name as NAMESPACE/NAME.
pub(crate) fn full_name(object: &impl ResourceExt) -> String {
    format!("{}/{}", object.namespace().unwrap_or_default(), object.name_any())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[tokio::test]
    async fn what_a_credential_plugin_prints_stays_out_of_the_error() {
        millrace_transport::keys::install_crypto();
        let file = tempfile::NamedTempFile::new().unwrap();
        for (script, cause) in [
            ("echo s3cret; echo log in again >&2; exit 3", "exit status: 3"),
            ("echo '{\"status\": {\"token\": \"s3cret\" ['", "no valid ExecCredential"),
        ] {
            let plugin = json!({"command": "sh", "args": ["-c", script], "interactiveMode": "Never"});
            let kubeconfig = json!({
                "current-context": "a",
                "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
                "clusters": [{"name": "a", "cluster": {"server": "https://127.0.0.1:1"}}],
                "users": [{"name": "a", "user": {"exec": plugin}}],
            });
            std::fs::write(&file, kubeconfig.to_string()).unwrap();
            let settings = Settings {
                kubeconfig: Some(file.path().into()),
                context: None,
                system_namespace: "system".into(),
                storage_cluster: None,
            };
            let message = format!("{:#}", Cluster::connect(settings).await.err().unwrap());
            assert!(message.contains(cause) && !message.contains("s3cret"), "{message}");
        }
    }
}
