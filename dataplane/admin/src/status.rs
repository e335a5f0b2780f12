//! What `millrace status` reports. The JSON field names are an interface.

use std::fmt;

use millrace_core::{clock::unix_seconds, layout::Protection, size};
use millrace_protocol::{
    dataset::cache_report::{CacheReport, StagedCopy},
    report::DriveStatus,
    view::{Health, PoolView},
    volume::{Volume, VolumeInfo},
};
use serde::{Deserialize, Serialize};

/// What the volumes behind a local pool's Datasets are named with.
pub const DATASET_PREFIX: &str = "dataset/";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub health: Health,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Why a write would fail, if it would.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub unwritable: Option<String>,
    /// What is being rebuilt, drained or balanced.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub progress: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backup_age_seconds: Option<u64>,
    /// Whether the backup has every change, up to the last second or so.
    #[serde(default)]
    pub backup_is_current: bool,
    /// `working`, or what is wrong with it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub archive: Option<String>,
    pub protection: String,
    /// Failure domains, which in a local pool are drives.
    pub can_lose: u32,
    pub capacity: Capacity,
    pub drives: Vec<DriveStatus>,
    pub volumes: Vec<VolumeStatus>,
    pub datasets: Vec<DatasetStatus>,
    /// Deleted volumes, snapshots and Datasets, oldest first.
    #[serde(default)]
    pub trash: Vec<VolumeStatus>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Capacity {
    /// The size of the disks of the drives that are up.
    pub raw_bytes: u64,
    /// What that holds after parity.
    pub usable_bytes: u64,
    /// The bytes in files.
    pub used_bytes: u64,
    pub free_bytes: u64,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct VolumeStatus {
    pub name: String,
    /// In Kubernetes: its PersistentVolumeClaim, as NAMESPACE/NAME.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub claim: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub snapshot_of: Option<String>,
    pub protection: String,
    pub used_bytes: u64,
    pub inodes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quota_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_bandwidth: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_iops: Option<u64>,
    /// Only for what is in the trash.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trash: Option<TrashStatus>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TrashStatus {
    /// Tells apart volumes that had the same name.
    pub id: u64,
    /// In seconds since the Unix epoch. A full pool may need the room sooner.
    pub kept_until: u64,
    pub is_dataset: bool,
}

impl VolumeStatus {
    pub fn new(VolumeInfo { volume, usage }: VolumeInfo) -> Self {
        let trash = volume.trashed.map(|trashed| TrashStatus {
            id: volume.id.0,
            kept_until: trashed.until_s,
            is_dataset: volume.spec.is_dataset,
        });
        Self {
            snapshot_of: volume.origin.filter(|origin| origin.is_snapshot).map(|origin| origin.source_name),
            name: volume.spec.name,
            claim: volume.label.owner.filter(|_| trash.is_some()),
            protection: volume.spec.layout.protection.to_string(),
            quota_bytes: usage.quota_bytes,
            max_bandwidth: volume.spec.limits.bytes_per_second,
            max_iops: volume.spec.limits.requests_per_second,
            used_bytes: usage.stored_bytes,
            inodes: usage.inodes,
            trash,
        }
    }
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DatasetStatus {
    pub name: String,
    /// In Kubernetes: the Dataset that last had it, as NAMESPACE/NAME. The plugin shows it only if that has gone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_object: Option<String>,
    pub revision: Option<String>,
    /// All that are kept, newest first.
    pub revisions: Vec<String>,
    pub files: u64,
    pub bytes: u64,
    /// The client daemons that hold all of the revision. A local pool has none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warm_nodes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
}

impl Status {
    pub fn unavailable(protection: String, reason: String) -> Self {
        let (drives, volumes, datasets) = Default::default();
        Self {
            health: Health::Unavailable,
            unwritable: Some(reason.clone()),
            reason: Some(reason),
            trash: Vec::new(),
            progress: None,
            backup_age_seconds: None,
            backup_is_current: false,
            archive: None,
            protection,
            can_lose: 0,
            capacity: Capacity::default(),
            drives,
            volumes,
            datasets,
        }
    }

    pub fn new(
        protection: Protection,
        view: &PoolView,
        volumes: Vec<VolumeInfo>,
        trash: Vec<VolumeInfo>,
        caches: &[CacheReport],
    ) -> Self {
        let (raw_bytes, raw_free) = view.raw_bytes();
        let used_bytes = volumes.iter().map(|VolumeInfo { usage, .. }| usage.stored_bytes).sum();
        let capacity = Capacity {
            raw_bytes,
            usable_bytes: protection.usable(raw_bytes),
            used_bytes,
            free_bytes: protection.usable(raw_free),
        };
        let (datasets, volumes): (Vec<_>, Vec<_>) =
            volumes.into_iter().partition(|VolumeInfo { volume, .. }| volume.spec.is_dataset);
        let datasets = datasets.into_iter().map(
            |VolumeInfo { volume: Volume { id, spec, dataset, label, .. }, .. }| {
                let current = dataset.claims.first().and_then(|claim| dataset.served(claim));
                let (files, bytes) = current.map_or((0, 0), |revision| (revision.files, revision.bytes));
                let name = spec.name.strip_prefix(DATASET_PREFIX).unwrap_or(&spec.name).to_owned();
                let is_warm = |cache: &&CacheReport| {
                    current.and_then(|revision| cache.staged_copy(id, &revision.digest))
                        == Some(&StagedCopy::Whole)
                };
                DatasetStatus {
                    name,
                    last_object: label.owner,
                    warm_nodes: caches.iter().filter(is_warm).map(|cache| cache.node.clone()).collect(),
                    revision: current.map(|revision| revision.digest.clone()),
                    revisions: dataset.revisions.iter().map(|revision| revision.digest.clone()).collect(),
                    files,
                    bytes,
                    failure: dataset.failure,
                }
            },
        );
        let unwritable = view.unwritable();
        Self {
            health: if view.health() == Health::Healthy && view.notices.is_metadata_full {
                Health::Degraded
            } else {
                view.health()
            },
            reason: view.trouble().or(unwritable.clone().filter(|_| view.notices.is_metadata_full)),
            unwritable,
            trash: trash.into_iter().map(VolumeStatus::new).collect(),
            protection: protection.to_string(),
            can_lose: view.can_lose().unwrap_or(0),
            capacity,
            progress: view.progress(),
            backup_age_seconds: view.backup().map(|stamp| unix_seconds().saturating_sub(stamp.unix_s)),
            backup_is_current: view.is_backup_current(),
            archive: view.archive().map(|outcome| outcome.err().unwrap_or("working".into())),
            drives: view.drives(),
            volumes: volumes.into_iter().map(VolumeStatus::new).collect(),
            datasets: datasets.collect(),
        }
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let note =
            |reason: &Option<String>| reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        writeln!(f, "health      {}{}", self.health, note(&self.reason))?;
        if self.drives.is_empty() {
            return Ok(());
        }
        if let Some(reason) = &self.unwritable {
            writeln!(f, "writes      fail: {reason}")?;
        }
        if let Some(progress) = &self.progress {
            writeln!(f, "moves       {progress}")?;
        }
        writeln!(
            f,
            "protection  {}; failure domains that can still be lost: {}",
            self.protection, self.can_lose
        )?;
        let [used, free, usable] =
            [self.capacity.used_bytes, self.capacity.free_bytes, self.capacity.usable_bytes]
                .map(size::display);
        writeln!(f, "capacity    {used} in files, {free} free of {usable} usable")?;
        if let Some(age) = self.backup_age_seconds {
            let log = if self.backup_is_current { "with every change since" } else { "and behind" };
            writeln!(f, "backup      of metadata, {age} s old, {log}")?;
        }
        if let Some(archive) = &self.archive {
            writeln!(f, "archive     {archive}")?;
        }
        for drive in &self.drives {
            let node = if drive.node.is_empty() { String::new() } else { format!("{}:", drive.node) };
            writeln!(f, "drive       {node}{}  {:?}{}", drive.path, drive.state, note(&drive.reason))?;
        }
        for volume in &self.volumes {
            writeln!(
                f,
                "volume      {}  {}, {} inodes",
                volume.claim.as_ref().unwrap_or(&volume.name),
                size::display(volume.used_bytes),
                volume.inodes
            )?;
        }
        if !self.trash.is_empty() {
            writeln!(f, "trash       {} deleted, which `millrace volumes` lists", self.trash.len())?;
        }
        for DatasetStatus { name, revision, files, bytes, failure, .. } in &self.datasets {
            let revision = revision.as_deref().unwrap_or("none");
            writeln!(
                f,
                "dataset     {name}  {}, {files} files, revision {revision:.12}{}",
                size::display(*bytes),
                note(failure)
            )?;
        }
        Ok(())
    }
}
