//! A made-up API server, for tests.

use axum::{
    Router,
    routing::{MethodRouter, get},
};
use serde_json::{Value, json};
use tokio::net::TcpListener;

use crate::cluster::{Cluster, Settings};

/// The path of the pods in Millrace's namespace.
pub const PODS: &str = "/api/v1/namespaces/system/pods";

/// A cluster whose API server is whatever answers on this listener.
pub fn cluster_at(listener: &TcpListener) -> Cluster {
    millrace_transport::keys::install_crypto();
    let config = kube::Config::new(format!("http://{}", listener.local_addr().unwrap()).parse().unwrap());
    let settings = Settings {
        kubeconfig: None,
        context: None,
        system_namespace: "system".into(),
        storage_cluster: None,
    };
    Cluster::new(config, settings).unwrap()
}

pub async fn cluster_of(routes: Router) -> Cluster {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let cluster = cluster_at(&listener);
    tokio::spawn(axum::serve(listener, routes).into_future());
    cluster
}

/// Answers a request for a list with these objects.
pub fn list_of<const COUNT: usize>(items: [Value; COUNT]) -> MethodRouter {
    let list = json!({"metadata": {}, "items": items.to_vec()}).to_string();
    get(move || std::future::ready(list.clone()))
}

/// A pod that is ready, on a node of its own name.
pub fn storage_pod(name: &str, storage_cluster: &str) -> Value {
    json!({
        "metadata": {"name": name, "labels": {"millrace.dev/cluster": storage_cluster}},
        "spec": {"nodeName": name, "containers": [{"name": "storage"}]},
        "status": {"conditions": [{"type": "Ready", "status": "True"}]},
    })
}
