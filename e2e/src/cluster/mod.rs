//! A real cluster of four nodes, with the chart installed and the StorageCluster `fast` healthy.
//!
//! `e2e/test.sh` brings the cluster up, and each test leaves it healthy. The nodes are `node-1` to `node-4`, and
//! functions here take their numbers.

mod checkpoints;
mod commands;
mod daemons;
mod datasets;
mod manifests;
mod metrics;
mod namespace;
mod storage;
mod team;
pub use self::{
    checkpoints::Checkpoints,
    commands::{expect_condition, get, kubectl_millrace, sh, try_apply, try_sh},
    daemons::{administer, crash, on_node, signal, wait_for_pods},
    datasets::{Bucket, DIGEST, S3_ADDRESS},
    manifests::{
        claim, claim_from, dataset, dataset_reader, only_node, pod, resource, storage_class, storage_cluster,
    },
    metrics::{client_metric, metrics_token, scrape, try_client_metric},
    namespace::{Namespace, claim_again},
    storage::{
        OtherPools, edit_spec, etcd_members, expect_drained, guard_on, purge_trash, shard_files,
        try_evicting, wait_for_health, wait_until,
    },
    team::Team,
};
