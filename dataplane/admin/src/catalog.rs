//! The typed calls on a pool's catalog. Each is safe to repeat, and is retried until the client's I/O timeout.

use std::{collections::BTreeSet, time::Duration};

use millrace_core::{
    ids::{BlobId, InodeId, PoolId, TargetId, VolumeId},
    layout::Protection,
};
use millrace_protocol::{
    dataset::{DatasetUpdate, cache_report::CacheReport},
    division::Redivision,
    error::{Error, Result},
    inode::Name,
    lease::Lease,
    metadata::{Call, Opened, Request},
    picture::{Picture, Scope, Wait, keys, no_pool},
    teams::TeamLimits,
    volume::{Guest, Label, Modification, Usage, Volume, VolumeCopy, VolumeInfo, VolumeSpec},
};

use crate::{backoff::DrainWait, connection::MetadataClient};

/// The Datasets that one pool has.
pub struct Datasets {
    pub pool: PoolId,
    pub volumes: Vec<Volume>,
}

/// Volumes.
impl MetadataClient {
    /// Makes a volume, or returns the existing one if it has the same spec.
    pub async fn create_volume(&self, spec: VolumeSpec, quota_bytes: Option<u64>) -> Result<VolumeInfo> {
        self.call(Request::CreateVolume { spec, quota_bytes }).await
    }

    pub async fn volume(&self, volume: VolumeId) -> Result<VolumeInfo> {
        self.call(Request::GetVolume(volume)).await
    }

    pub async fn find_volume(&self, name: &str) -> Result<Option<VolumeInfo>> {
        match self.call(Request::FindVolume(name.into())).await {
            Err(Error::NoSuchVolume) => Ok(None),
            other => other.map(Some),
        }
    }

    /// Every volume, snapshot and Dataset that is not in the trash.
    pub async fn volumes(&self) -> Result<Vec<VolumeInfo>> {
        self.call(Request::ListVolumes).await
    }

    /// Raises a volume's quota to at least `quota_bytes`.
    pub async fn expand_volume(&self, volume: VolumeId, quota_bytes: u64) -> Result<Usage> {
        self.call(Request::Namespace(volume, Call::Expand { quota_bytes })).await
    }

    /// Splits a volume into this many parts, with these folders wide, and keeps it so. With one part, the volume is
    /// again split only when it is busy.
    pub async fn divide_volume(&self, volume: VolumeId, parts: u8, widen: Vec<InodeId>) -> Result<()> {
        self.call(Request::Namespace(volume, Call::Divide(Redivision { parts, widen, replaces: None }))).await
    }

    pub async fn modify_volume(&self, volume: VolumeId, modification: Modification) -> Result<()> {
        self.call(Request::ModifyVolume(volume, modification)).await
    }

    /// The record of every volume, with those in the trash and those that are being purged. Only those that have
    /// changed since the last call are fetched.
    pub async fn volume_records(&self) -> Result<Vec<Volume>> {
        self.follow(Scope::Volumes, Wait::UntilCurrent, |picture| picture.records(keys::VOLUMES)).await
    }

    pub async fn label_volume(&self, volume: VolumeId, label: Label) -> Result<()> {
        self.call(Request::LabelVolume(volume, label)).await
    }

    /// Makes a snapshot or a clone, and returns once it is whole. Asking again for one that exists returns it.
    pub async fn copy_volume(&self, source: VolumeId, copy: VolumeCopy) -> Result<VolumeInfo> {
        let mut delay = Duration::from_millis(2);
        let mut drain = DrainWait::new(self.io_timeout);
        loop {
            let request = Request::Namespace(source, Call::CopyVolume(copy.clone()));
            let outcome = self.call::<Option<VolumeInfo>>(request).await;
            let awaits_local_tier = drain.after(outcome.as_ref().err()).await;
            if !awaits_local_tier && let Some(copy) = outcome? {
                return Ok(copy);
            }
            tokio::time::sleep(delay).await;
            delay = (2 * delay).min(Duration::from_millis(250));
        }
    }
}

/// Snapshots.
impl MetadataClient {
    /// The snapshots that were taken of a volume, oldest first.
    pub async fn snapshots_of(&self, volume: VolumeId) -> Result<Vec<Volume>> {
        self.call(Request::ListSnapshots(volume)).await
    }

    /// Keeps a snapshot until a time, in seconds since the Unix epoch. It fails if the snapshot is locked for longer.
    pub async fn lock_snapshot(&self, snapshot: VolumeId, until_s: u64) -> Result<()> {
        self.call(Request::LockSnapshot(snapshot, until_s)).await
    }

    /// How many bytes these snapshots have, counting once what they share. A volume among them stands for a snapshot
    /// of it that is taken now.
    pub async fn measure_snapshots(&self, snapshots: Vec<VolumeId>) -> Result<u64> {
        self.call(Request::MeasureSnapshots(snapshots)).await
    }

    /// The volumes to which the blobs of this one were written.
    pub async fn blob_sources(&self, volume: VolumeId) -> Result<Vec<VolumeId>> {
        self.call(Request::ListBlobSources(volume)).await
    }
}

/// Teams.
impl MetadataClient {
    pub async fn set_team_limits(&self, limits: TeamLimits) -> Result<()> {
        self.call(Request::SetTeamLimits(limits)).await
    }

    pub async fn find_folder(&self, volume: VolumeId, path: &str) -> Result<InodeId> {
        self.call(Request::FindFolder(volume, path.into())).await
    }

    /// Gives a volume exactly these guests. The mounts of any other lose their access within seconds.
    pub async fn set_guests(&self, volume: VolumeId, guests: Vec<Guest>) -> Result<()> {
        self.call(Request::SetGuests(volume, guests)).await
    }

    /// The volume that has a guest of this name.
    pub async fn find_host(&self, guest: &str) -> Result<Option<VolumeInfo>> {
        match self.call(Request::FindHost(guest.into())).await {
            Err(Error::NoSuchVolume) => Ok(None),
            other => other.map(Some),
        }
    }
}

/// What a mount needs outside its session.
impl MetadataClient {
    /// Opens a session named `client`. An earlier one of that name is resumed if `resume` is set, and otherwise ended.
    pub async fn open_session(&self, volume: VolumeId, client: &str, resume: bool) -> Result<Box<Opened>> {
        let open = Call::Open { client: client.into(), resume, nonce: fastrand::u64(1..) };
        self.call(Request::Namespace(volume, open)).await
    }

    /// Reads part of an archived blob's object through a storage node. The caller verifies its frames.
    pub async fn read_archive(&self, blob: BlobId, offset: u64, len: u32) -> Result<Vec<u8>> {
        let stored: Name = self.call(Request::ReadArchive { blob, offset, len }).await?;
        Ok(stored.into_vec())
    }
}

/// The trash.
impl MetadataClient {
    /// Moves a volume to the trash.
    pub async fn delete_volume(&self, volume: VolumeId) -> Result<()> {
        self.call(Request::DeleteVolume(volume)).await
    }

    /// What is in the trash, oldest first.
    pub async fn trash(&self) -> Result<Vec<VolumeInfo>> {
        self.call(Request::ListTrash).await
    }

    /// Brings a volume back from the trash, under a name that must be free.
    pub async fn undelete_volume(&self, volume: VolumeId, name: String) -> Result<()> {
        self.call(Request::UndeleteVolume { volume, name }).await
    }

    /// Deletes a volume that is in the trash, for good.
    pub async fn purge_volume(&self, volume: VolumeId) -> Result<()> {
        self.call(Request::PurgeVolume(volume)).await
    }
}

/// Datasets, and the nodes that stage them.
impl MetadataClient {
    pub async fn datasets(&self) -> Result<Vec<Volume>> {
        Ok(self.datasets_after(Wait::UntilCurrent).await?.volumes)
    }

    /// The Datasets once `wait` is over. Only those that have changed since the last call are fetched.
    pub async fn datasets_after(&self, wait: Wait) -> Result<Datasets> {
        let look = |picture: &Picture| {
            let pool = picture.head()?.ok_or_else(no_pool)?.pool;
            Ok(Datasets { pool, volumes: picture.records(keys::VOLUMES)? })
        };
        self.follow(Scope::Datasets, wait, look).await
    }

    pub async fn update_dataset(&self, volume: VolumeId, update: DatasetUpdate) -> Result<()> {
        self.call(Request::UpdateDataset(volume, update)).await
    }

    pub async fn set_dataset_quota(&self, volume: VolumeId, quota_bytes: Option<u64>) -> Result<Usage> {
        self.call(Request::Namespace(volume, Call::SetQuota(quota_bytes))).await
    }

    /// Gives a Dataset's volume to the Dataset whose own volume is called `name`.
    pub async fn adopt_dataset(&self, volume: VolumeId, name: String) -> Result<()> {
        self.call(Request::AdoptDataset { volume, name }).await
    }

    /// The latest report of each client node that is up.
    pub async fn cache_reports(&self) -> Result<Vec<CacheReport>> {
        self.cache_reports_after(Wait::UntilCurrent).await
    }

    /// The reports once `wait` is over. Only those that have changed since the last call are fetched.
    pub async fn cache_reports_after(&self, wait: Wait) -> Result<Vec<CacheReport>> {
        self.follow(Scope::Caches, wait, |picture| picture.records(keys::CACHES)).await
    }

    /// Publishes a node's report, and returns the lease to pass with the next one.
    pub async fn report_cache(&self, report: CacheReport, lease: Option<Lease>) -> Result<Lease> {
        self.call(Request::ReportCache { report, lease }).await
    }
}

/// Drives and backups.
impl MetadataClient {
    /// Makes sure that the pool has groups of this protection.
    pub async fn cover(&self, protection: Protection) -> Result<()> {
        self.call(Request::Cover(protection)).await
    }

    /// Drains exactly these targets, and stops draining any other.
    pub async fn set_draining(&self, targets: BTreeSet<TargetId>) -> Result<()> {
        self.call(Request::SetDraining(targets)).await
    }

    /// Says that exactly these nodes are about to be removed.
    pub async fn set_leaving(&self, nodes: BTreeSet<String>) -> Result<()> {
        self.call(Request::SetLeaving(nodes)).await
    }

    /// Asks for a full backup of the metadata, and returns its serial number.
    pub async fn request_backup(&self) -> Result<u64> {
        self.call(Request::BackUp).await
    }

    /// Returns once the backups of this pool have every change that has been committed.
    pub async fn await_backups(&self, pool: PoolId) -> Result<()> {
        self.call(Request::Secure(pool)).await
    }

    /// Lets drives set aside, and later delete, the shards that restored metadata does not know.
    pub async fn reclaim(&self) -> Result<()> {
        self.call(Request::Reclaim).await
    }
}
