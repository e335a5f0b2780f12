//! Reading the files of a tree that may be partial, and staging what is read.
//!
//! A read of a small file that is not staged waits while the file is staged. A large file is staged in the background,
//! and read from the pool meanwhile. A failure to stage never fails the read.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use anyhow::Result;
use bytes::Bytes;
use millrace_telemetry::metrics::Counter;

use super::{contents::Contents, pace::Pace, state::CHUNK_BYTES};
use crate::store::Readahead;

/// How long reads stop staging after that has failed.
const STAGING_BACKOFF: Duration = Duration::from_secs(30);

static READ: Counter<1> = Counter::new("dataset_read_bytes", "Bytes of Datasets read through FUSE", ["from"]);

/// The result of a read.
pub struct Read {
    pub parts: Vec<Bytes>,
    /// Whether the file was staged already.
    pub is_hit: bool,
}

/// What the disk has of a range.
enum Lookup {
    Hit(Bytes),
    /// The file is not staged, or cannot be read.
    Miss,
    /// Nothing may be read from the tree, or staged into it, until it has been scrubbed.
    Untrusted,
}

impl Contents {
    /// Reads a range, which comes back short only where the file ends. `id` must be a file of the index.
    pub async fn read(self: &Arc<Self>, id: u32, offset: u64, len: u32) -> Result<Read> {
        let size = self.index.node(id).size;
        let len = size.saturating_sub(offset).min(len.into());
        if len == 0 {
            return Ok(Read { parts: Vec::new(), is_hit: true });
        }

        let mut found = self.read_staged(id, offset, len as usize).await?;
        let is_hit = matches!(found, Lookup::Hit(_));
        READ.with([if is_hit { "cache" } else { "pool" }]).inc_by(len);

        let is_large = size > CHUNK_BYTES;
        if matches!(found, Lookup::Miss) && self.may_stage_on_use(id) {
            if is_large {
                tokio::spawn(self.clone().stage_on_use(id));
            } else if self.clone().stage_on_use(id).await {
                found = self.read_staged(id, offset, len as usize).await?;
            }
        }

        let readahead = if is_large { Readahead::On } else { Readahead::Off };
        let parts = match found {
            Lookup::Hit(bytes) => vec![bytes],
            Lookup::Miss | Lookup::Untrusted => self.read_pool(id, offset, len, readahead).await?,
        };
        Ok(Read { parts, is_hit })
    }

    async fn read_staged(self: &Arc<Self>, id: u32, offset: u64, len: usize) -> Result<Lookup> {
        self.on_disk(move |contents| {
            let is_trusted = contents.is_trusted.load(Relaxed) || contents.tree.is_trusted();
            contents.is_trusted.store(is_trusted, Relaxed);
            if !is_trusted {
                return Ok(Lookup::Untrusted);
            }
            Ok(contents.disk().read(id, offset, len).map_or(Lookup::Miss, Lookup::Hit))
        })
        .await
    }

    fn may_stage_on_use(&self, id: u32) -> bool {
        // With a stale count, the read would wait for a walk of the whole cache.
        !self.cache.room.is_stale()
            && !self.staging.lock().contains(&id)
            && self.staging_failed_at.lock().is_none_or(|at| at.elapsed() > STAGING_BACKOFF)
    }

    /// Stages the file if there is room, and returns whether the disk is worth another look.
    async fn stage_on_use(self: Arc<Self>, id: u32) -> bool {
        let lacking_bytes = self.stage_batch(vec![id], &Pace::default()).await;
        if let Err(error) = &lacking_bytes {
            tracing::warn!(volume = %self.tree.volume(), "cannot stage a file that was read: {error:#}");
            *self.staging_failed_at.lock() = Some(Instant::now());
        }
        self.tree.mark_grown();
        matches!(lacking_bytes, Ok(0))
    }
}
