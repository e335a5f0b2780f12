//! What a backup can be of.

mod dataset;
mod snapshot;

use anyhow::Result;
use bytes::Bytes;
use millrace_protocol::inode::Name;

pub use self::{dataset::DatasetRevision, snapshot::VolumeSnapshot};
use crate::{
    head::Provenance,
    rows::{Inode, NodeId, Origin},
};

/// The pool has given ids out again, so they say nothing of what an earlier backup has.
#[derive(Debug, thiserror::Error)]
#[error("the pool has been rolled back to before the last backup")]
pub struct RolledBack;

/// A tree of files that does not change.
pub trait Source: Sync {
    /// What the source needs in order to read an extent.
    type Place: Clone + Send;

    fn provenance(&self) -> Provenance;

    /// The nodes of an earlier source that this one has changed or lacks, if that is known without looking at them all.
    fn changed_since(&self, earlier: &Provenance) -> impl Future<Output = Result<Option<Vec<NodeId>>>>;

    /// `None` if the tree has no such node.
    fn describe(&self, node: NodeId) -> impl Future<Output = Result<Option<Described<Self::Place>>>>;

    /// Reads exactly `len` bytes of an extent, after its first `skipped`.
    fn read(&self, place: Self::Place, skipped: u64, len: u32) -> impl Future<Output = Result<Vec<Bytes>>>;
}

#[derive(Clone)]
pub struct Described<Place> {
    pub inode: Inode,
    pub names: Vec<(Name, NodeId)>,
    pub extents: Vec<Extent<Place>>,
}

/// A range of a file that is no hole.
#[derive(Clone)]
pub struct Extent<Place> {
    pub offset: u64,
    pub len: u64,
    pub origin: Origin,
    pub place: Place,
}
