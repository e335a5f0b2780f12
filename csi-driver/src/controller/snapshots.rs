//! The Controller service's calls for snapshots. In the pool, a snapshot is a volume copy that cannot change.

use csi_proto::v1::{list_snapshots_response::Entry, *};
use millrace_protocol::volume::{Label, VolumeInfo};

use super::{
    capacity::capacity_bytes,
    clusters::Clusters,
    ids::{Found, IdKind, find, name_in_pool},
    parameters::is_for_sidecars,
};
use crate::{error::Error, handle::Handle};

pub async fn create(
    clusters: &dyn Clusters,
    request: CreateSnapshotRequest,
) -> Result<CreateSnapshotResponse, Error> {
    let name = name_in_pool(&request.name)?;
    if let Some(key) = request.parameters.keys().find(|key| !is_for_sidecars(key)) {
        return Err(Error::SnapshotClassParameter { key: key.clone() });
    }

    let Found { cluster, volume: source } = find(clusters, IdKind::Volume, &request.source_volume_id).await?;
    let given = |key: &str| request.parameters.get(&format!("csi.storage.k8s.io/volumesnapshot/{key}"));
    let owner = given("namespace").zip(given("name")).map(|(namespace, name)| format!("{namespace}/{name}"));
    let made = clusters.take_snapshot(&cluster, &source, name, Label { owner, ..Label::default() }).await?;
    Ok(CreateSnapshotResponse { snapshot: describe(&cluster.name, made) })
}

/// Deletes a snapshot. One that is already gone counts as deleted.
pub async fn delete(
    clusters: &dyn Clusters,
    request: DeleteSnapshotRequest,
) -> Result<DeleteSnapshotResponse, Error> {
    match find(clusters, IdKind::Snapshot, &request.snapshot_id).await {
        Ok(Found { cluster, volume }) => cluster.metadata.delete_volume(volume.id).await?,
        Err(Error::NoSuchVolume(_)) => {}
        Err(error) => return Err(error),
    }
    Ok(DeleteSnapshotResponse {})
}

/// Lists snapshots in the order of their ids. A page's token is the id of the first snapshot of the next page.
pub async fn list(
    clusters: &dyn Clusters,
    request: ListSnapshotsRequest,
) -> Result<ListSnapshotsResponse, Error> {
    let max_entries = match usize::try_from(request.max_entries) {
        Ok(0) => usize::MAX,
        Ok(max_entries) => max_entries,
        Err(_) => return Err(Error::NegativeMaxEntries),
    };
    if !request.starting_token.is_empty() && Handle::parse(&request.starting_token).is_none() {
        return Err(Error::UnknownToken);
    }

    let mut snapshots = Vec::new();
    for name in clusters.names() {
        if may_be_in_cluster(&request, &name) {
            let cluster = clusters.find(Some(&name)).await.map_err(Error::Operator)?;
            let volumes = cluster.metadata.volumes().await?;
            snapshots.extend(volumes.into_iter().filter_map(|volume| describe(&name, volume)));
        }
    }
    snapshots.retain(|snapshot| is_asked_for(&request, snapshot));
    snapshots.sort_by(|a, b| a.snapshot_id.cmp(&b.snapshot_id));

    let next_token = snapshots.get(max_entries).map(|next| next.snapshot_id.clone()).unwrap_or_default();
    snapshots.truncate(max_entries);
    let entries = snapshots.into_iter().map(|snapshot| Entry { snapshot: Some(snapshot) }).collect();
    Ok(ListSnapshotsResponse { entries, next_token })
}

/// Whether the request's filters allow a snapshot of this cluster. Other clusters are not asked, and so may be down.
fn may_be_in_cluster(request: &ListSnapshotsRequest, cluster: &str) -> bool {
    let prefix = format!("{cluster}/");
    let allows = |filter: &str| filter.is_empty() || filter.starts_with(&prefix);
    allows(&request.source_volume_id) && allows(&request.snapshot_id)
}

fn is_asked_for(request: &ListSnapshotsRequest, snapshot: &Snapshot) -> bool {
    let allows = |filter: &str, id: &str| filter.is_empty() || filter == id;
    allows(&request.source_volume_id, &snapshot.source_volume_id)
        && allows(&request.snapshot_id, &snapshot.snapshot_id)
        && snapshot.snapshot_id >= request.starting_token
}

/// The CSI's view of a volume of the pool, or `None` if that is not a snapshot.
fn describe(cluster: &str, VolumeInfo { volume, usage }: VolumeInfo) -> Option<Snapshot> {
    let origin = volume.origin.filter(|origin| origin.is_snapshot)?;
    let id = |name| Handle { cluster: cluster.into(), name }.to_string();
    Some(Snapshot {
        size_bytes: capacity_bytes(usage),
        snapshot_id: id(volume.spec.name),
        source_volume_id: id(origin.source_name),
        creation_time: Some(Timestamp { seconds: origin.unix_s as i64 }),
        ready_to_use: true,
    })
}
