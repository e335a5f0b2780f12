//! The conditions of StorageClusters and Datasets, and the ages of backups and scheduled snapshots, as metrics.

use std::{sync::Arc, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::{Resource, ResourceExt};
use millrace_core::clock::unix_seconds;
use millrace_crds::{Interval, cluster::StorageCluster, dataset::Dataset};
use millrace_telemetry::metrics::Gauge;

use crate::{
    context::Context,
    kube::{
        conditions::{is_copy, is_true},
        unix_s_of,
    },
};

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

static AGE: Gauge<3> = Gauge::new(
    "protection_age_seconds",
    "How old the last good copy of a Backup or a SnapshotSchedule is; with none, how old the object is",
    ["kind", "workload_namespace", "name"],
);
static PERIOD: Gauge<3> = Gauge::new(
    "protection_interval_seconds",
    "The interval of a Backup or a SnapshotSchedule",
    ["kind", "workload_namespace", "name"],
);

/// The labels, the age and the interval of a Backup or a SnapshotSchedule.
fn protection<K: Resource<DynamicType = ()>>(
    object: &K,
    last: Option<Time>,
    interval: &Interval,
) -> ([String; 3], f64, f64) {
    let labels = [K::kind(&()).into(), object.namespace().unwrap_or_default(), object.name_any()];
    let since_s = last.or(object.creation_timestamp()).as_ref().map_or(0, unix_s_of);
    (
        labels,
        unix_seconds().saturating_sub(since_s) as f64,
        interval.duration().unwrap_or_default().as_secs_f64(),
    )
}

fn publish_protections(context: &Context) {
    let mut all = Vec::new();
    for backup in context.backups.state() {
        let last = backup.status.as_ref().and_then(|status| status.last_backup_time.clone());
        all.push(protection(&*backup, last, &backup.spec.interval));
    }
    for schedule in context.schedules.state() {
        let last = schedule.status.as_ref().and_then(|status| status.last_snapshot_time.clone());
        all.push(protection(&*schedule, last, &schedule.spec.interval));
    }
    AGE.replace(Vec::from_iter(all.iter().map(|(labels, age, _)| (labels.clone(), *age))));
    PERIOD.replace(Vec::from_iter(all.into_iter().map(|(labels, _, interval)| (labels, interval))));
}

pub async fn run(context: &Context) {
    loop {
        publish_clusters(&context.pools.clusters.state());
        publish_datasets(&context.datasets.state());
        publish_protections(context);
        tokio::time::sleep(INTERVAL).await;
    }
}

fn measured(conditions: &[Condition]) -> impl Iterator<Item = &Condition> {
    conditions.iter().filter(|condition| !is_copy(condition))
}

fn publish_clusters(clusters: &[Arc<StorageCluster>]) {
    let mut conditions = Vec::new();
    for cluster in clusters {
        for condition in cluster.status.iter().flat_map(|status| measured(&status.conditions)) {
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
        for condition in dataset.status.iter().flat_map(|status| measured(&status.conditions)) {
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::kube::conditions::{Reason, add_progress, condition};

    /// The alert on failing imports takes the highest value that has the reason.
    #[test]
    fn a_failing_import_is_not_hidden_by_the_condition_that_repeats_it() {
        let mut conditions = vec![condition("Ready", Err(Reason::ImportFailed.with("")), None, &[])];
        add_progress(&mut conditions, &[], true);
        let spec = json!({"source": {"s3": {"url": "s3://b"}}});
        let dataset = json!({"metadata": {"name": "d"}, "spec": spec, "status": {"conditions": conditions}});
        publish_datasets(&[Arc::new(serde_json::from_value(dataset).unwrap())]);

        let metrics = millrace_telemetry::metrics::render();
        let series = Vec::from_iter(metrics.lines().filter(|line| line.contains("ImportFailed")));
        assert!(matches!(series[..], [only] if only.contains("Ready")), "{series:?}");
    }
}
