//! The Controller service's calls for snapshots. One is a volume of the pool that cannot change.

use csi_proto::v1::*;
use millrace_protocol::volume::{VolumeCopy, VolumeInfo, VolumeSpec};

use super::{Controller, capacity, pool_name};
use crate::{error::Error, handle::Handle};

fn describe(cluster: &str, VolumeInfo { volume, usage }: VolumeInfo) -> Option<Snapshot> {
    let origin = volume.origin.filter(|origin| origin.is_snapshot)?;
    let id = |name| Handle { cluster: cluster.into(), name }.to_string();
    Some(Snapshot {
        size_bytes: capacity(usage),
        snapshot_id: id(volume.spec.name),
        source_volume_id: id(origin.source_name),
        creation_time: Some(Timestamp { seconds: origin.unix_s as i64 }),
        ready_to_use: true,
    })
}

pub async fn create(
    controller: &Controller,
    request: CreateSnapshotRequest,
) -> Result<CreateSnapshotResponse, Error> {
    let name = pool_name(&request.name)?;
    if let Some(key) = request.parameters.keys().find(|key| !key.starts_with("csi.storage.k8s.io/")) {
        return Err(Error::Invalid(format!("a VolumeSnapshotClass has no parameters: remove {key:?}")));
    }
    let (cluster, source) = controller.find(&request.source_volume_id).await?;
    let fork = VolumeCopy { spec: VolumeSpec { name, ..source.spec }, quota_bytes: None, is_snapshot: true };
    Ok(CreateSnapshotResponse {
        snapshot: describe(&cluster.name, cluster.metadata.copy_volume(source.id, fork).await?),
    })
}

pub async fn delete(
    controller: &Controller,
    request: DeleteSnapshotRequest,
) -> Result<DeleteSnapshotResponse, Error> {
    match controller.find_either(&request.snapshot_id, true).await {
        Ok((cluster, snapshot)) => cluster.metadata.delete_volume(snapshot.id).await?,
        Err(Error::NoSuchVolume(_)) => {}
        Err(error) => return Err(error),
    }
    Ok(DeleteSnapshotResponse {})
}

/// In order of id. A token is the next one's.
pub async fn list(
    controller: &Controller,
    request: ListSnapshotsRequest,
) -> Result<ListSnapshotsResponse, Error> {
    let ListSnapshotsRequest { max_entries, starting_token, source_volume_id, snapshot_id } = request;
    let most = usize::try_from(max_entries).map_err(|_| Error::Invalid("max_entries is negative".into()))?;
    if !starting_token.is_empty() && Handle::parse(&starting_token).is_none() {
        return Err(Error::Token);
    }
    let mut found = Vec::new();
    for name in controller.0.names() {
        if [&source_volume_id, &snapshot_id]
            .iter()
            .all(|id| id.is_empty() || id.starts_with(&format!("{name}/")))
        {
            let cluster = controller.0.find(Some(&name)).await.map_err(Error::Unavailable)?;
            let volumes = cluster.metadata.volumes().await?;
            found.extend(volumes.into_iter().filter_map(|volume| describe(&name, volume)));
        }
    }
    let fits = |wanted: &str, id: &str| wanted.is_empty() || wanted == id;
    found.retain(|it| {
        fits(&source_volume_id, &it.source_volume_id)
            && fits(&snapshot_id, &it.snapshot_id)
            && it.snapshot_id >= starting_token
    });
    found.sort_by(|a, b| a.snapshot_id.cmp(&b.snapshot_id));
    let rest = found.split_off(if most == 0 { found.len() } else { most.min(found.len()) });
    Ok(ListSnapshotsResponse {
        entries: found
            .into_iter()
            .map(|snapshot| list_snapshots_response::Entry { snapshot: Some(snapshot) })
            .collect(),
        next_token: rest.into_iter().next().map(|next| next.snapshot_id).unwrap_or_default(),
    })
}
