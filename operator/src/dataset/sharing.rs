//! Datasets that read the files of another Dataset, their *owner*, and the pool that each Dataset is in.

use std::sync::Arc;

use kube::{ResourceExt, runtime::reflector::ObjectRef};
use millrace_admin::connection::MetadataClient;
use millrace_crds::{cluster::StorageCluster, dataset::Dataset};
use millrace_protocol::volume::Volume;

use super::{error::Error, names::volume_name};
use crate::context::Context;

/// Whether the Dataset reads another's files, and so imports none.
pub fn is_reader(dataset: &Dataset) -> bool {
    dataset.spec.source.dataset.is_some()
}

/// Whether `owner` lets `reader` read its files. A reader cannot pass its own access on.
pub fn grants(owner: &Dataset, reader: &Dataset) -> bool {
    let covers_reader = |entry: &String| entry == "*" || Some(entry) == reader.metadata.namespace.as_ref();
    let is_listed = owner.spec.share_with.iter().any(covers_reader);
    !is_reader(owner) && (owner.namespace() == reader.namespace() || is_listed)
}

/// The Dataset that this one reads, if it may.
pub fn owner_of(dataset: &Dataset, context: &Context) -> Option<Arc<Dataset>> {
    let shared = dataset.spec.source.dataset.as_ref()?;
    let owner = context.datasets.get(&ObjectRef::new(&shared.name).within(&shared.namespace))?;
    grants(&owner, dataset).then_some(owner)
}

/// The name of the StorageCluster that the spec asks for, or else of the one that the Dataset is already in.
pub fn cluster_name(dataset: &Dataset) -> Option<&str> {
    let current = dataset.status.as_ref().and_then(|status| status.cluster.as_deref());
    dataset.spec.cluster.as_deref().or(current)
}

/// The Dataset's StorageCluster: the one that it names, or else its owner's, or else the only one.
pub fn cluster_of(
    dataset: &Dataset,
    owner: Option<&Dataset>,
    context: &Context,
) -> Result<Arc<StorageCluster>, Error> {
    let name = cluster_name(dataset).or(owner.and_then(cluster_name));
    if name.is_none() && is_reader(dataset) && owner.is_none() {
        return Err(Error::NotShared);
    }
    Ok(context.pools.cluster(name)?)
}

/// The volume that a reader reads. A reader has a claim on only one volume at a time.
pub async fn owners_volume(
    reader: &Dataset,
    owner: Option<&Dataset>,
    cluster: &StorageCluster,
    metadata: &MetadataClient,
) -> Result<Volume, Error> {
    let volumes = metadata.datasets().await?;
    let wanted = volume_name(owner.ok_or(Error::NotShared)?);

    // The sweep ends a claim that is no longer granted.
    let claim = volume_name(reader);
    if volumes.iter().any(|volume| volume.spec.name != wanted && volume.dataset.claim(&claim).is_some()) {
        return Err(Error::OwnerReplaced);
    }
    let volume = volumes.into_iter().find(|volume| volume.spec.name == wanted);
    volume.ok_or_else(|| Error::OwnerElsewhere { cluster: cluster.name_any() })
}
