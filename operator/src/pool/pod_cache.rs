//! A cluster's pods, from a watch.
//!
//! Restarts go one failure domain at a time, so the operator must see what it has itself done to a pod. After it has
//! changed any, it asks the API server until the watch has come as far.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use k8s_openapi::api::core::v1::Pod;
use kube::{ResourceExt, runtime::reflector::Store};
use parking_lot::Mutex;

use super::names::{CLUSTER_LABEL, Names};
use crate::kube::{Kubernetes, cache::cache_in};

pub struct PodCache {
    store: Store<Pod>,
    /// For each cluster, the count of writes to pods that the watch is known to have seen.
    seen_writes: Mutex<HashMap<String, u64>>,
}

fn versions(pods: &[Arc<Pod>]) -> BTreeMap<String, Option<String>> {
    pods.iter().map(|pod| (pod.name_any(), pod.resource_version())).collect()
}

impl PodCache {
    pub async fn start(kubernetes: &Kubernetes, namespace: &str) -> anyhow::Result<Self> {
        let store = cache_in(kubernetes.within(namespace), CLUSTER_LABEL).await?;
        Ok(Self { store, seen_writes: Mutex::default() })
    }

    fn watched(&self, names: &Names) -> Vec<Arc<Pod>> {
        let mut pods = self.store.state();
        pods.retain(|pod| pod.labels().get(CLUSTER_LABEL) == Some(&names.cluster));
        pods.sort_by(|a, b| a.metadata.name.cmp(&b.metadata.name));
        pods
    }

    pub async fn pods(&self, kubernetes: &Kubernetes, names: &Names<'_>) -> kube::Result<Vec<Arc<Pod>>> {
        let writes = kubernetes.pod_writes();
        if self.seen_writes.lock().get(&names.cluster) == Some(&writes) {
            return Ok(self.watched(names));
        }
        let listed = kubernetes.within::<Pod>(names.namespace).list(&names.selector()).await?;
        let listed = Vec::from_iter(listed.into_iter().map(Arc::new));
        if versions(&listed) == versions(&self.watched(names)) {
            self.seen_writes.lock().insert(names.cluster.clone(), writes);
        }
        Ok(listed)
    }
}
