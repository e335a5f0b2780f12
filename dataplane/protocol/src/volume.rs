//! Volumes as the catalog describes them. A Dataset's copy in the pool is a volume too.

use std::fmt;

use millrace_core::{
    clock::unix_seconds,
    ids::{InodeId, VolumeId},
    layout::{DEFAULT_CELL_BYTES, Layout, MAX_CELL_BYTES, Protection, is_valid_cell_size},
    size,
};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{dataset::DatasetState, division::Division, error::Error, inode::Striping};

pub const DEFAULT_STRIPE_COUNT: u8 = 8;
pub const MAX_STRIPE_COUNT: u8 = 64;
const MAX_NAME_BYTES: usize = 512;
const MIN_CELL_BYTES: u32 = 64 << 10;

pub fn parse_stripe_count(text: &str) -> Result<u8, String> {
    let count = text.trim().parse().ok().filter(|count| (1..=MAX_STRIPE_COUNT).contains(count));
    count.ok_or_else(|| format!("stripeCount {text:?} must be a whole number from 1 to {MAX_STRIPE_COUNT}"))
}

pub fn parse_stripe_size(text: &str) -> Result<u32, String> {
    let bytes = size::parse(text.trim()).ok().and_then(|bytes| u32::try_from(bytes).ok());
    bytes
        .filter(|bytes| bytes.is_power_of_two() && (MIN_CELL_BYTES..=MAX_CELL_BYTES).contains(bytes))
        .ok_or_else(|| format!("stripeSize {text:?} must be a power of two from 64Ki to 4Mi"))
}

/// What a volume's mounts may do together, what one of them may, or what it wants to. `None` is without limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rates {
    pub bytes_per_second: Option<u64>,
    pub requests_per_second: Option<u64>,
}

/// A volume's settings. The trash changes its name, and a [`Modification`] its limits and tiers. The rest are fixed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeSpec {
    pub name: String,
    pub layout: Layout,
    /// How many groups the stripes of a blob rotate over.
    pub stripe_count: u8,
    pub is_dataset: bool,
    #[serde(default)]
    pub limits: Rates,
    #[serde(default, skip_serializing_if = "millrace_core::record::is_default")]
    pub tiers: Tiers,
}

/// Where a volume's files may be besides the pool.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tiers {
    /// How much each node may keep in its local tier.
    pub local_bytes: Option<u64>,
    /// How long a file must go unused to be archived.
    pub archive_after_s: Option<u64>,
    /// Whether changes may be only in a mount's memory for a while.
    #[serde(default, skip_serializing_if = "millrace_core::record::is_default")]
    pub durability: Durability,
}

/// What `archive_after_s` is once a volume has stopped archiving. It may still have files in the archive.
const ARCHIVE_NEVER_S: u64 = u64::MAX;

/// Changes to a volume that may be in use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Modification {
    pub bytes_per_second: Setting,
    pub requests_per_second: Setting,
    pub local_bytes: Setting,
    pub archive_after_s: Setting,
}

/// What becomes of one of a volume's limits or tiers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Setting {
    #[default]
    Unchanged,
    Removed,
    To(u64),
}

impl Setting {
    fn apply_to(self, value: &mut Option<u64>) {
        match self {
            Self::Unchanged => {}
            Self::Removed => *value = None,
            Self::To(new) => *value = Some(new),
        }
    }
}

impl Modification {
    pub fn apply_to(self, spec: &mut VolumeSpec) {
        self.bytes_per_second.apply_to(&mut spec.limits.bytes_per_second);
        self.requests_per_second.apply_to(&mut spec.limits.requests_per_second);
        self.local_bytes.apply_to(&mut spec.tiers.local_bytes);
        let has_archived = spec.tiers.archive_after_s.is_some();
        self.archive_after_s.apply_to(&mut spec.tiers.archive_after_s);
        if has_archived {
            spec.tiers.archive_after_s.get_or_insert(ARCHIVE_NEVER_S);
        }
    }
}

/// When a volume's changes become durable.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Durability {
    /// Before `close`, or a change of names or attributes, returns.
    #[default]
    Strict,
    /// At `fsync`, or by themselves within seconds, in the order in which they were made.
    Relaxed,
}

impl fmt::Display for Durability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Strict => "strict",
            Self::Relaxed => "relaxed",
        })
    }
}

pub fn parse_durability(text: &str) -> Result<Durability, String> {
    match text.trim() {
        "strict" => Ok(Durability::Strict),
        "relaxed" => Ok(Durability::Relaxed),
        _ => Err(format!("durability {text:?} must be strict or relaxed")),
    }
}

/// Parses the size of a local tier. The caller puts the setting's name before the error.
pub fn parse_local_tier(text: &str) -> Result<u64, String> {
    let bytes = size::parse(text.trim()).ok().filter(|bytes| *bytes >= 64 << 20);
    bytes.ok_or_else(|| format!("{text:?} must be a size of at least 64Mi: write, for example, 500Gi"))
}

impl VolumeSpec {
    pub fn new(name: impl Into<String>, protection: Protection) -> Self {
        let layout = Layout { protection, cell_bytes: DEFAULT_CELL_BYTES };
        Self {
            name: name.into(),
            layout,
            stripe_count: DEFAULT_STRIPE_COUNT,
            is_dataset: false,
            limits: Rates::default(),
            tiers: Tiers::default(),
        }
    }

    pub fn check(&self) -> crate::error::Result<()> {
        if !(1..=MAX_NAME_BYTES).contains(&self.name.len()) {
            return Err(Error::Invalid(format!("a volume's name must have 1 to {MAX_NAME_BYTES} bytes")));
        }
        if !is_valid_cell_size(self.layout.cell_bytes) || !(1..=MAX_STRIPE_COUNT).contains(&self.stripe_count)
        {
            return Err(Error::Invalid("the stripe size or count is out of range".into()));
        }
        if self.tiers.durability == Durability::Relaxed && self.tiers.local_bytes.is_some() {
            return Err(Error::Invalid(
                "durability relaxed cannot be combined with localTier: use a class for each".into(),
            ));
        }
        Ok(())
    }

    /// The layout and stripe count for a file that has these overrides.
    pub fn striped(&self, Striping(count, cell_bytes): Striping) -> (Layout, u8) {
        let layout = Layout { cell_bytes: cell_bytes.unwrap_or(self.layout.cell_bytes), ..self.layout };
        (layout, count.unwrap_or(self.stripe_count))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Volume {
    pub id: VolumeId,
    pub spec: VolumeSpec,
    /// Its name is already free, and its contents are on their way out.
    pub deleting: bool,
    pub dataset: DatasetState,
    #[serde(default)]
    pub origin: Option<Origin>,
    /// Set while it is in the trash, where it has no name and cannot be mounted.
    #[serde(default)]
    pub trashed: Option<Trashed>,
    #[serde(default)]
    pub label: Label,
    /// It has been deleted, and keeps what its copies have of it.
    #[serde(default)]
    pub is_retained: bool,
    #[serde(default)]
    pub division: Division,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub guests: Vec<Guest>,
}

/// When a volume was deleted, and until when it is kept, in seconds since the Unix epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trashed {
    pub unix_s: u64,
    pub until_s: u64,
}

/// What Kubernetes knew a volume as, for when its objects have gone.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    /// Its claim, its Dataset or its Snapshot, as NAMESPACE/NAME.
    pub owner: Option<String>,
    /// For a Dataset: a digest of its source.
    pub source: Option<String>,
    /// For a Dataset or a Snapshot: the UID of the CustomResourceDefinition that its object belongs to. An object that is missing
    /// has been deleted only if that definition still stands.
    pub definition: Option<String>,
}

impl Label {
    /// The owner's namespace and name.
    pub fn owner_parts(&self) -> Option<(&str, &str)> {
        self.owner.as_ref()?.split_once('/')
    }
}

/// What a snapshot or a clone is a copy of.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Origin {
    pub source: VolumeId,
    pub source_name: String,
    pub is_snapshot: bool,
    pub unix_s: u64,
    /// How long changes to the source had to wait.
    pub paused_ms: u64,
    /// Set only in a copy that version 0.1.0 left unfinished.
    pub fence: Option<ByteBuf>,
    /// Until when a snapshot cannot be deleted, in seconds since the Unix epoch.
    #[serde(default, skip_serializing_if = "millrace_core::record::is_default")]
    pub locked_until_s: u64,
}

impl Volume {
    pub fn new(id: VolumeId, spec: VolumeSpec) -> Self {
        Self {
            id,
            spec,
            deleting: false,
            dataset: DatasetState::default(),
            origin: None,
            trashed: None,
            label: Label::default(),
            is_retained: false,
            division: Division::default(),
            guests: Vec::new(),
        }
    }

    /// Whether it is whole, and has its name.
    pub fn exists(&self) -> bool {
        !self.deleting && self.trashed.is_none() && !self.is_unfinished()
    }

    pub fn is_unfinished(&self) -> bool {
        self.origin.as_ref().is_some_and(|origin| origin.fence.is_some())
    }

    pub fn is_snapshot(&self) -> bool {
        self.origin.as_ref().is_some_and(|origin| origin.is_snapshot)
    }

    /// Until when the snapshot, or any of the Dataset's revisions, is locked. It is `None` once that has passed.
    pub fn locked_until_s(&self) -> Option<u64> {
        let of_revisions = self.dataset.revisions.iter().map(|revision| revision.locked_until_s);
        let of_snapshot = self.origin.iter().map(|origin| origin.locked_until_s);
        of_revisions.chain(of_snapshot).max().filter(|until_s| *until_s > unix_seconds())
    }

    /// The namespace of its object, if it has had one.
    pub fn team(&self) -> Option<&str> {
        self.label.owner_parts().map(|(namespace, _)| namespace)
    }

    /// What users call it: the name of its object, or else its name in the pool.
    pub fn short_name(&self) -> &str {
        self.label.owner_parts().map_or(&self.spec.name, |(_, name)| name)
    }
}

/// Asks for a copy of a volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct VolumeCopy {
    pub spec: VolumeSpec,
    /// `None` keeps the source's.
    pub quota_bytes: Option<u64>,
    pub is_snapshot: bool,
    pub label: Label,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// `None` leaves only the pool's own limit.
    pub quota_bytes: Option<u64>,
    pub stored_bytes: u64,
    pub inodes: u64,
}

/// A volume, and how much it holds. It is encoded as a pair, without the names of its fields.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "(Volume, Usage)", into = "(Volume, Usage)")]
pub struct VolumeInfo {
    pub volume: Volume,
    pub usage: Usage,
}

impl From<(Volume, Usage)> for VolumeInfo {
    fn from((volume, usage): (Volume, Usage)) -> Self {
        Self { volume, usage }
    }
}

impl From<VolumeInfo> for (Volume, Usage) {
    fn from(info: VolumeInfo) -> Self {
        (info.volume, info.usage)
    }
}

/// Another team's way into one folder of a volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Guest {
    /// What its mounts ask for, in place of a volume's name.
    pub name: String,
    /// The folder that its mounts have as their root.
    pub folder: InodeId,
    pub is_writable: bool,
}

#[cfg(test)]
mod tests {
    use millrace_core::record;

    use super::*;

    #[test]
    fn durability_is_stored_only_when_it_is_relaxed_and_excludes_a_local_tier() {
        let mut spec = VolumeSpec::new("environments", "2+1".parse().unwrap());
        spec.tiers.archive_after_s = Some(60);
        assert_eq!(record::stored(&spec.tiers), record::stored(&(None::<u64>, 60)));

        spec.tiers = Tiers { durability: Durability::Relaxed, ..Tiers::default() };
        assert_eq!(record::decode::<VolumeSpec>(&record::stored(&spec)).unwrap(), spec);
        assert_eq!(spec.check(), Ok(()));
        spec.tiers.local_bytes = Some(1 << 30);
        assert!(spec.check().unwrap_err().to_string().contains("localTier"));
    }
}
