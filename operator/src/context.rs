//! What all the reconcilers share: the settings, the clients and the caches of objects.

use std::sync::Arc;

use k8s_openapi::api::core::v1::{Node, PersistentVolume, PersistentVolumeClaim};
use kube::runtime::reflector::Store;
use millrace_crds::{
    backup::Backup,
    dataset::Dataset,
    grant::{SharedVolume, VolumeGrant},
    snapshot::{Snapshot, SnapshotSchedule},
};

use crate::{
    kube::Kubernetes,
    pool::{Pools, pod_cache::PodCache},
    settings::Settings,
    team::Quotas,
};

pub struct Context {
    pub settings: Settings,
    pub kubernetes: Kubernetes,
    pub nodes: Store<Node>,
    pub pods: PodCache,
    pub datasets: Store<Dataset>,
    /// The claims that were made for Datasets.
    pub dataset_claims: Store<PersistentVolumeClaim>,
    /// The PersistentVolumes that were made for Datasets.
    pub dataset_volumes: Store<PersistentVolume>,
    /// All PersistentVolumes.
    pub volumes: Store<PersistentVolume>,
    pub snapshots: Store<Snapshot>,
    pub schedules: Store<SnapshotSchedule>,
    pub backups: Store<Backup>,
    pub grants: Store<VolumeGrant>,
    pub shared_volumes: Store<SharedVolume>,
    pub quotas: Arc<Quotas>,
    pub pools: Arc<Pools>,
    pub csi: millrace_csi::controller::Controller,
}
