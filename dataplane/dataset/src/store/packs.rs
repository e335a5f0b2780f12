//! Reading the packs of a revision.

use std::{num::NonZeroUsize, sync::Arc};

use anyhow::{Context as _, Result};
use bytes::Bytes;
use lru::LruCache;
use parking_lot::Mutex;

use super::{
    directory::Directory,
    file::{File, Readahead},
};

const MAX_OPEN_PACKS: NonZeroUsize = NonZeroUsize::new(256).expect("not zero");

pub fn pack_name(pack: u64) -> String {
    format!("pack-{pack:016x}")
}

/// The packs of one directory. Those that were read most recently are kept open.
pub struct Packs {
    pub directory: Directory,
    open: Mutex<LruCache<u64, Arc<File>>>,
}

impl Packs {
    pub fn new(directory: Directory) -> Self {
        Self { directory, open: Mutex::new(LruCache::new(MAX_OPEN_PACKS)) }
    }

    /// Reads exactly `len` bytes of a pack.
    pub async fn read(&self, pack: u64, offset: u64, len: u32, readahead: Readahead) -> Result<Vec<Bytes>> {
        let already_open = self.open.lock().get(&pack).cloned();
        // A handle fails once its session has ended, and a new one then works.
        if let Some(file) = already_open
            && let Ok(parts) = file.read(offset, len, readahead).await
        {
            return Ok(parts);
        }

        let file = self.directory.open(&pack_name(pack)).await?;
        let file = Arc::new(file.context("a pack of the revision is missing")?);
        self.open.lock().put(pack, file.clone());
        file.read(offset, len, readahead).await
    }
}
