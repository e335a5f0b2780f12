//! The conditions of StorageClusters and Datasets, as metrics.

use std::time::Duration;

use kube::ResourceExt;
use millrace_telemetry::metrics::Gauge;

use crate::Context;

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
        let clusters = context.pools.clusters.state();
        let datasets = context.datasets.state();
        CLUSTERS.replace(clusters.iter().flat_map(|cluster| {
            let conditions = cluster.status.iter().flat_map(|status| &status.conditions);
            conditions.map(|it| {
                ([cluster.name_any(), it.type_.clone(), it.reason.clone()], (it.status == "True").into())
            })
        }));
        DATASETS.replace(datasets.iter().flat_map(|dataset| {
            dataset.status.iter().flat_map(|status| &status.conditions).map(|it| {
                (
                    [
                        dataset.namespace().unwrap_or_default(),
                        dataset.name_any(),
                        it.type_.clone(),
                        it.reason.clone(),
                    ],
                    (it.status == "True").into(),
                )
            })
        }));
        let pinned =
            datasets.iter().filter(|dataset| dataset.spec.warm.as_ref().is_some_and(|warm| warm.pinned));
        PINNED.replace(
            pinned.map(|dataset| ([dataset.namespace().unwrap_or_default(), dataset.name_any()], 1.0)),
        );
        tokio::time::sleep(INTERVAL).await;
    }
}
