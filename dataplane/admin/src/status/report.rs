//! The fields of a status report.
//!
//! Their JSON names are an interface. The plugin also reads them from a storage pod, which may run another release, so
//! a new field needs a default.

use millrace_protocol::{report::DriveStatus, view::Health, volume::Durability};
use serde::{Deserialize, Serialize};

/// What the name of a local Dataset's volume begins with, before NAMESPACE/NAME.
pub const DATASET_PREFIX: &str = "dataset/";

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Status {
    pub health: Health,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// Whether the pool did not answer, so that its empty lists say nothing of it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_silent: bool,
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
    /// The state of the archive, if there is one: `working`, or what is wrong with it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub archive: Option<String>,
    /// How the move of the metadata to PostgreSQL stands, while there is one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata_move: Option<String>,
    pub protection: String,
    /// How many more failure domains can be lost. A local pool's failure domains are its drives.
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
    /// The room on those disks after parity.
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
    /// When a snapshot was taken, and until when it is locked, in seconds since the Unix epoch.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub taken: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub locked_until: Option<u64>,
    pub protection: String,
    pub used_bytes: u64,
    pub inodes: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub quota_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_bandwidth: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_iops: Option<u64>,
    #[serde(default)]
    pub durability: Durability,
    /// Present only for a volume that is split.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parts: Option<u8>,
    /// Present only for a volume in the trash.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub trash: Option<TrashStatus>,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct TrashStatus {
    /// Tells apart volumes that had the same name.
    pub id: u64,
    /// When it will be purged, in seconds since the Unix epoch. A full pool may need the room sooner.
    pub kept_until: u64,
    pub is_dataset: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DatasetStatus {
    pub name: String,
    /// In Kubernetes: the Dataset that last had it, as NAMESPACE/NAME. The plugin shows it only if that has gone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub last_object: Option<String>,
    pub revision: Option<String>,
    /// Every revision that is kept, newest first.
    pub revisions: Vec<String>,
    pub files: u64,
    pub bytes: u64,
    /// What it takes in the pool, with every kept revision and all that an unfinished import has copied.
    #[serde(default)]
    pub stored_bytes: u64,
    /// The nodes that have staged all of the revision. A local pool has none.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub warm_nodes: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub failure: Option<String>,
}
