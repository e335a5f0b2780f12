//! How a mount learns which of its cached pages other mounts have made stale.

use millrace_core::{ids::InodeId, ranges::Ranges};
use serde::{Deserialize, Serialize};

/// The most files in one `Follow`.
pub const MAX_FOLLOWED: usize = 65_536;

/// A file, and a data version that a kernel's cached pages agree with.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "(InodeId, u64)", into = "(InodeId, u64)")]
pub struct CachedFile {
    pub inode: InodeId,
    pub data_version: u64,
}

impl From<(InodeId, u64)> for CachedFile {
    fn from((inode, data_version): (InodeId, u64)) -> Self {
        Self { inode, data_version }
    }
}

/// A mount lists tens of thousands, so they are sent without the names of their fields.
impl From<CachedFile> for (InodeId, u64) {
    fn from(file: CachedFile) -> Self {
        (file.inode, file.data_version)
    }
}

/// The answer to `Follow`. With no files, it asks for the list again.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stale {
    pub serial: u64,
    pub files: Vec<StaleFile>,
}

/// The pages to drop, after which the rest agree with this data version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StaleFile {
    pub inode: InodeId,
    pub data_version: u64,
    /// The file's size at that version.
    pub size: u64,
    pub ranges: Ranges,
}
