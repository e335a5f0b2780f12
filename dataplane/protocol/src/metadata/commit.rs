//! The mutation by which stored blobs become part of a file.

use std::collections::BTreeSet;

use millrace_core::{
    blob::Blob,
    ids::{InodeId, ShardId, TargetId},
};
use serde::{Deserialize, Serialize};

use crate::inode::Extent;

/// The most pieces, and the most blobs, in one commit.
pub const MAX_PIECES: usize = 1024;
pub const MAX_BLOBS: usize = 256;

/// Seals blobs and maps them into a file, all at once. A blob that no piece uses is deleted.
///
/// If the commit is refused with an errno, all of its blobs have been discarded. After any other error they are still
/// on the drives. The metadata crate's `namespace::refusal` lists the cases.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Commit {
    pub inode: InodeId,
    pub blobs: Vec<Written>,
    /// In the order they were written.
    pub pieces: Vec<Piece>,
    /// For draining: the token of the file's local ownership.
    #[serde(rename = "hold")]
    pub ownership: Option<u64>,
    /// For compaction, archiving and recall: the pieces have the same bytes as these extents, which must still be in
    /// place.
    pub replaces: Option<Vec<Extent>>,
    /// For a mapping's pages: fails with EAGAIN if another session may have changed them since this data version.
    pub unchanged_since: Option<u64>,
}

/// A blob that a client has stored on the drives.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Written {
    pub blob: Blob,
    /// Shards that could not be stored, and need repair.
    pub missing: Vec<ShardId>,
    /// The generations of the blob's groups when it was written. If one has changed, the commit is refused.
    pub generations: Vec<u32>,
    /// The targets that it was sent to, which may no longer be where the map says.
    #[serde(rename = "holders")]
    pub targets: BTreeSet<TargetId>,
}

/// A range of one of a commit's blobs, and where it goes in the file.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Piece {
    pub extent: Extent,
    /// The owner puts the piece at the end of the file, whatever the extent's offset says.
    pub append: bool,
}
