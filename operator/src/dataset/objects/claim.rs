//! The claim through which pods mount a Dataset, and the PersistentVolume that it binds to at Ready.

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::ResourceExt;
use millrace_crds::{cluster::StorageCluster, dataset::Dataset};
use millrace_csi::handle::Handle;

use crate::{
    dataset::names::{metadata, volume_name},
    kube::reserved::Reserved,
};

fn reserved(dataset: &Dataset) -> Reserved {
    Reserved { metadata: metadata(dataset, dataset.name_any()), is_read_only: true }
}

pub fn claim(dataset: &Dataset) -> PersistentVolumeClaim {
    reserved(dataset).claim()
}

pub fn volume(
    dataset: &Dataset,
    cluster: &StorageCluster,
    claim: &PersistentVolumeClaim,
    bytes: u64,
) -> PersistentVolume {
    reserved(dataset).volume(claim, Handle { cluster: cluster.name_any(), name: volume_name(dataset) }, bytes)
}
