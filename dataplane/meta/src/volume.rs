//! Volumes as the catalog describes them. A Dataset's copy in the pool is a volume too.

use millrace_core::{
    ids::VolumeId,
    layout::{DEFAULT_CELL_BYTES, Layout, MAX_CELL_BYTES, Protection},
    size,
};
use serde::{Deserialize, Serialize};

use crate::{error::Error, inode::Striping};

pub const DEFAULT_STRIPE_COUNT: u8 = 8;
pub const MAX_STRIPE_COUNT: u8 = 64;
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

/// Fixed when the volume is created.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeSpec {
    pub name: String,
    pub layout: Layout,
    /// How many groups the stripes of a blob rotate over.
    pub stripe_count: u8,
    pub is_dataset: bool,
}

impl VolumeSpec {
    pub fn new(name: impl Into<String>, protection: Protection) -> Self {
        let layout = Layout { protection, cell_bytes: DEFAULT_CELL_BYTES };
        Self { name: name.into(), layout, stripe_count: DEFAULT_STRIPE_COUNT, is_dataset: false }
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
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// `None` leaves only the pool's own limit.
    pub quota_bytes: Option<u64>,
    pub stored_bytes: u64,
    pub inodes: u64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub usage: Usage,
    pub last_inode: u64,
    /// Sessions and leases are numbered from this one counter.
    pub last_lease: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DatasetState {
    /// Set once a whole, verified copy is in the pool.
    pub revision: Option<Revision>,
    /// The directory of the latest import to start. No other import can publish.
    pub importing: Option<String>,
    pub progress: Option<Progress>,
    /// Why the last import failed.
    pub failure: Option<String>,
    /// The client nodes that should keep a staged copy.
    pub warm_nodes: Vec<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Revision {
    /// Of paths, modes, sizes and contents, in hexadecimal.
    pub digest: String,
    /// The directory of the Dataset's volume that holds it.
    pub directory: String,
    /// A digest of the source's listing, which tells whether importing again would change anything.
    pub listing: String,
    pub files: u64,
    pub bytes: u64,
}

impl Revision {
    /// The digest names a folder on every node, and comes from a tenant's Job.
    pub fn is_well_formed(&self) -> bool {
        let word = |text: &str| {
            (1..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_alphanumeric())
        };
        self.digest.len() == 64 && word(&self.digest) && word(&self.directory) && word(&self.listing)
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub files: u64,
    pub bytes: u64,
    pub done_bytes: u64,
    pub elapsed_ms: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum DatasetUpdate {
    Started { directory: String },
    Progress(Progress),
    Failed(String),
    Imported(Revision),
    WarmNodes(Vec<String>),
}

impl DatasetState {
    pub(crate) fn apply(&mut self, update: DatasetUpdate) -> crate::error::Result<()> {
        let bounded = |text: String| Some(text.chars().take(2000).collect());
        match update {
            DatasetUpdate::Started { directory } => self.importing = bounded(directory),
            DatasetUpdate::Progress(progress) => (self.progress, self.failure) = (Some(progress), None),
            DatasetUpdate::Failed(reason) => (self.progress, self.failure) = (None, bounded(reason)),
            DatasetUpdate::Imported(revision) if !revision.is_well_formed() => {
                return Err(Error::Invalid("the revision is malformed".into()));
            }
            DatasetUpdate::Imported(revision) if self.importing.as_ref() != Some(&revision.directory) => {
                return Err(Error::Conflict("a later import of this Dataset has started".into()));
            }
            DatasetUpdate::Imported(revision) => {
                (self.revision, self.progress, self.failure) = (Some(revision), None, None)
            }
            DatasetUpdate::WarmNodes(nodes) => self.warm_nodes = nodes,
        }
        Ok(())
    }
}

/// What one client node has in its cache.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheReport {
    pub node: String,
    /// The transports over which it reaches the targets.
    pub transports: Vec<millrace_transport::Kind>,
    /// For each Dataset: the digest of the staged revision, or why staging failed.
    pub datasets: Vec<(VolumeId, Result<String, String>)>,
}
