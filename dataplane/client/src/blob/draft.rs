//! Blobs that have an id, and perhaps shards, but no record yet.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use millrace_core::{
    blob::Blob,
    ids::{BlobId, ShardId},
};
use millrace_protocol::{metadata::Written, view::PoolView};

/// Makes the blob ids of one writer id. Sweeps leave those blobs alone while the writer id is live.
pub struct BlobIds {
    first: BlobId,
    used: AtomicU64,
}

impl BlobIds {
    pub fn new(first: BlobId) -> Self {
        Self { first, used: AtomicU64::new(0) }
    }

    /// The incarnation of the pool that the ids belong to.
    pub fn incarnation(&self) -> u32 {
        self.first.incarnation
    }

    pub fn next(&self) -> BlobId {
        BlobId { serial: self.used.fetch_add(1, Ordering::Relaxed), ..self.first }
    }
}

/// A blob that is not committed.
#[derive(Clone)]
pub struct Draft {
    pub blob: Blob,
    /// The view by which all of the blob is written, whatever changes meanwhile.
    pub view: Arc<PoolView>,
    /// The shards that were not stored, which the commit queues for repair.
    pub missing: Vec<ShardId>,
}

impl Draft {
    pub fn new(blob: Blob, view: Arc<PoolView>) -> Self {
        Self { blob, view, missing: Vec::new() }
    }

    /// The blob as a commit describes it, with the generations on which that commit is fenced.
    pub fn written(&self) -> Written {
        let blob = self.blob.clone();
        let map = &self.view.map;
        Written {
            generations: blob.generations(map),
            targets: blob.targets(map),
            missing: self.missing.clone(),
            blob,
        }
    }
}
