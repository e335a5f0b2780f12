//! The mutation by which one stored blob becomes part of many files.

use millrace_core::ids::InodeId;
use serde::{Deserialize, Serialize};

use super::commit::{Piece, Written};
use crate::inode::{Attr, Extent, Time};

/// Seals blobs and maps them into many files, in one batch. A blob that no file ends up using is deleted.
///
/// Each file gets a [`Verdict`] of its own, so that one file cannot fail the others. If the whole mutation is refused,
/// no file has changed, and its blobs fare as those of a refused [`Commit`](super::Commit) do.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bundle {
    /// The bundle and its detours. If there are members, none may be archived, or narrower than the volume.
    pub blobs: Vec<Written>,
    /// At most `millrace_core::bundle::MAX_FILES` different files, with at most `MAX_PIECES` pieces in all.
    pub members: Vec<Member>,
}

/// One file's part of a bundle.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Member {
    pub inode: InodeId,
    /// In the order they were written.
    pub pieces: Vec<Piece>,
    pub source: MemberSource,
}

/// Where a member's bytes have come from.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum MemberSource {
    /// From writes, the last of which was made at this time.
    Writes(Time),
    /// From these extents of the file, which must still be in place. The file reads as before.
    Extents(Vec<Extent>),
}

/// What became of one member of a bundle.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Verdict {
    /// The writes are committed, and left the file with these attributes.
    Written(Attr),
    /// The extents have been replaced.
    Rewritten,
    /// The file is as it was. It may have gone or changed, be locally owned or be near the quota, or its edit may be
    /// too large to share a batch. A commit of its own would succeed, or say what is wrong.
    Declined,
}
