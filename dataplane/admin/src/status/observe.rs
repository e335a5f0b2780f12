//! Making a status report from a pool's view and catalog.

use millrace_core::{clock::unix_seconds, layout::Protection};
use millrace_protocol::{
    dataset::cache_report::{CacheReport, StagedCopy},
    error::Result,
    view::{Health, Moving, PoolView, Room},
    volume::{Volume, VolumeInfo},
};

use super::report::{Capacity, DATASET_PREFIX, DatasetStatus, Status, TrashStatus, VolumeStatus};
use crate::connection::MetadataClient;

impl VolumeStatus {
    pub(crate) fn new(VolumeInfo { volume, usage }: VolumeInfo) -> Self {
        let trash = volume.trashed.map(|trashed| TrashStatus {
            id: volume.id.0,
            kept_until: trashed.until_s,
            is_dataset: volume.spec.is_dataset,
        });
        let locked_until = volume.locked_until_s();
        let snapshot = volume.origin.filter(|origin| origin.is_snapshot);
        Self {
            taken: snapshot.as_ref().map(|origin| origin.unix_s),
            locked_until,
            name: volume.spec.name,
            claim: volume.label.owner.filter(|_| trash.is_some() || snapshot.is_some()),
            snapshot_of: snapshot.map(|origin| origin.source_name),
            protection: volume.spec.layout.protection.to_string(),
            quota_bytes: usage.quota_bytes,
            max_bandwidth: volume.spec.limits.bytes_per_second,
            max_iops: volume.spec.limits.requests_per_second,
            durability: volume.spec.tiers.durability,
            parts: volume.division.is_split().then_some(volume.division.parts),
            used_bytes: usage.stored_bytes,
            inodes: usage.inodes,
            trash,
        }
    }
}

impl DatasetStatus {
    fn new(VolumeInfo { volume, usage }: VolumeInfo, caches: &[CacheReport]) -> Self {
        let Volume { id, spec, dataset, label, .. } = volume;
        let current = dataset.claims.first().and_then(|claim| dataset.served(claim));
        let is_warm = |cache: &&CacheReport| {
            current.and_then(|revision| cache.staged_copy(id, &revision.digest)) == Some(&StagedCopy::Whole)
        };
        Self {
            name: spec.name.strip_prefix(DATASET_PREFIX).unwrap_or(&spec.name).to_owned(),
            last_object: label.owner,
            warm_nodes: caches.iter().filter(is_warm).map(|cache| cache.node.clone()).collect(),
            revision: current.map(|revision| revision.digest.clone()),
            revisions: dataset.revisions.iter().map(|revision| revision.digest.clone()).collect(),
            files: current.map_or(0, |revision| revision.files),
            bytes: current.map_or(0, |revision| revision.bytes),
            stored_bytes: usage.stored_bytes,
            failure: dataset.failure,
        }
    }
}

impl Capacity {
    fn new(protection: Protection, view: &PoolView, volumes: &[VolumeInfo]) -> Self {
        let Room { total_bytes: raw_bytes, free_bytes: raw_free_bytes } = view.raw_room();
        Self {
            raw_bytes,
            usable_bytes: protection.usable(raw_bytes),
            used_bytes: volumes.iter().map(|volume| volume.usage.stored_bytes).sum(),
            free_bytes: protection.usable(raw_free_bytes),
        }
    }
}

fn describe_move(moving: &Moving) -> Option<String> {
    match moving {
        Moving::Ready => Some("waiting for every storage node to reach PostgreSQL".into()),
        Moving::Working(progress) => Some(progress.clone()),
        Moving::Failing(cause) => Some(format!("failing: {cause}")),
        Moving::Done => None,
    }
}

impl Status {
    /// The report on a pool that does not answer.
    pub fn unavailable(protection: String, reason: String) -> Self {
        Self {
            health: Health::Unavailable,
            reason: Some(reason.clone()),
            is_silent: true,
            unwritable: Some(reason),
            progress: None,
            backup_age_seconds: None,
            backup_is_current: false,
            archive: None,
            metadata_move: None,
            protection,
            can_lose: 0,
            capacity: Capacity::default(),
            drives: Vec::new(),
            volumes: Vec::new(),
            datasets: Vec::new(),
            trash: Vec::new(),
        }
    }

    /// Reads the catalog, and reports on the pool. Capacity is counted at `protection`, or else at that of the pool's
    /// first group. A pool with neither is Unavailable, and its report has only the drives.
    pub async fn observe(
        metadata: &MetadataClient,
        view: &PoolView,
        protection: Option<Protection>,
    ) -> Result<Self> {
        let volumes = metadata.volumes().await?;
        let caches = metadata.cache_reports().await?;
        let trash = metadata.trash().await?;
        let Some(protection) = protection.or(view.map.groups.first().map(|group| group.protection)) else {
            let unavailable = Self::unavailable(String::new(), view.trouble().unwrap_or_default());
            return Ok(Self { is_silent: false, drives: view.drives(), ..unavailable });
        };

        let is_metadata_full = view.notices.is_metadata_full;
        let health = match view.health() {
            Health::Healthy if is_metadata_full => Health::Degraded,
            health => health,
        };
        let unwritable = view.unwritable();
        let capacity = Capacity::new(protection, view, &volumes);
        let (datasets, volumes): (Vec<_>, Vec<_>) =
            volumes.into_iter().partition(|info| info.volume.spec.is_dataset);

        Ok(Self {
            health,
            reason: view.trouble().or(unwritable.clone().filter(|_| is_metadata_full)),
            is_silent: false,
            unwritable,
            progress: view.progress(),
            backup_age_seconds: view.backup().map(|stamp| unix_seconds().saturating_sub(stamp.unix_s)),
            backup_is_current: view.is_backup_current(),
            archive: view.archive().map(|outcome| outcome.err().unwrap_or("working".into())),
            metadata_move: view.moving().and_then(describe_move),
            protection: protection.to_string(),
            can_lose: view.can_lose().unwrap_or(0),
            capacity,
            drives: view.drives(),
            volumes: volumes.into_iter().map(VolumeStatus::new).collect(),
            datasets: datasets.into_iter().map(|info| DatasetStatus::new(info, &caches)).collect(),
            trash: trash.into_iter().map(VolumeStatus::new).collect(),
        })
    }
}
