//! The conditions of StorageClusters and Datasets, as metrics.

use std::{sync::Arc, time::Duration};

use kube::ResourceExt;
use millrace_crds::{cluster::StorageCluster, dataset::Dataset};
use millrace_telemetry::metrics::Gauge;

use crate::{context::Context, kube::conditions::is_true};

const INTERVAL: Duration = Duration::from_secs(5);

static CLUSTERS: Gauge<3> = Gauge::new(
    "cluster_condition",
    "Whether a condition of a StorageCluster is true",
    ["storage_cluster", "condition", "reason"],
);
static DATASETS: Gauge<4> = Gauge::new(
    "dataset_condition",
    "Whether a condition of a Dataset is true",
    ["dataset_namespace", "dataset", "condition", "reason"],
);
static PINNED: Gauge<2> =
    Gauge::new("dataset_pinned", "1 for each Dataset that is pinned", ["dataset_namespace", "dataset"]);

pub async fn run(context: &Context) {
    loop {
        publish_clusters(&context.pools.clusters.state());
        publish_datasets(&context.datasets.state());
        tokio::time::sleep(INTERVAL).await;
    }
}

fn publish_clusters(clusters: &[Arc<StorageCluster>]) {
    let mut conditions = Vec::new();
    for cluster in clusters {
        for condition in cluster.status.iter().flat_map(|status| &status.conditions) {
            let labels = [cluster.name_any(), condition.type_.clone(), condition.reason.clone()];
            conditions.push((labels, f64::from(is_true(condition))));
        }
    }
    CLUSTERS.replace(conditions);
}

fn publish_datasets(datasets: &[Arc<Dataset>]) {
    let mut conditions = Vec::new();
    let mut pinned = Vec::new();
    for dataset in datasets {
        let namespace = dataset.namespace().unwrap_or_default();
        for condition in dataset.status.iter().flat_map(|status| &status.conditions) {
            let labels =
                [namespace.clone(), dataset.name_any(), condition.type_.clone(), condition.reason.clone()];
            conditions.push((labels, f64::from(is_true(condition))));
        }
        if dataset.spec.is_pinned() {
            pinned.push(([namespace, dataset.name_any()], 1.0));
        }
    }
    DATASETS.replace(conditions);
    PINNED.replace(pinned);
}
