//! What all the trees of a cache share.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Context as _, Result};
use millrace_client::pool::PoolClient;
use millrace_core::ids::VolumeId;
use millrace_protocol::dataset::Revision;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{
    references::MountReferences,
    room::{Limits, Room},
    trees::Trees,
};
use crate::store::{Directory, Packs};

/// The most that staging reads from the pool at once. Smaller files are staged many to a read.
pub const CHUNK_BYTES: u64 = 8 << 20;
/// With `CHUNK_BYTES`, this bounds the memory that staging takes.
const CHUNKS_IN_FLIGHT: usize = 12;

pub struct CacheState {
    pool: Arc<PoolClient>,
    node: String,
    pub trees: Trees,
    pub references: MountReferences,
    pub room: Arc<Room>,
    /// One permit for each chunk that has been asked of the pool and is not yet on the disk.
    pub chunks: Arc<Semaphore>,
    /// Locked for the whole of an eviction, and before `references`.
    pub evicting: Mutex<()>,
}

impl CacheState {
    pub fn new(
        pool: Arc<PoolClient>,
        node: String,
        root: PathBuf,
        limits: Limits,
        references: MountReferences,
    ) -> Self {
        Self {
            pool,
            node,
            trees: Trees::new(root.clone()),
            references,
            room: Room::new(root, limits),
            chunks: Arc::new(Semaphore::new(CHUNKS_IN_FLIGHT)),
            evicting: Mutex::default(),
        }
    }

    /// Opens a revision's directory in the pool, in a session of its own.
    pub async fn open_packs(&self, volume: VolumeId, revision: &Revision) -> Result<Packs> {
        let client = format!("stage:{}:{:.12}", self.node, revision.digest);
        let root = Directory::root(&self.pool, volume, client).await?;
        let directory = root.child(&revision.directory).await?;
        Ok(Packs::new(directory.context("the revision is no longer in the pool")?))
    }
}

/// Runs `work` on a thread that may block. Once begun, it runs to its end even if the future is dropped.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}
