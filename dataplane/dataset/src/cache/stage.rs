//! Staging files from the pool, in large reads.
//!
//! A small file is verified in memory, and then written under its own name. A large one is written to a draft, and
//! renamed once all its pieces are verified. Any number of tasks may stage into one tree, since each first takes the
//! sole right to its files as a [`Batch`].

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, future::ready, stream};
use millrace_telemetry::metrics::Counter;
use tokio::time::Instant;

use super::{
    batches::{self, PackRange},
    contents::Contents,
    disk::Disk,
    pace::Pace,
    room::{Reservation, UsageChange},
    state::CHUNK_BYTES,
    tree::Tree,
};
use crate::{
    index::Kind,
    manifest::{PIECE_BYTES, piece_len},
    store::Readahead,
};

const CONCURRENT_BATCHES: usize = 4;
/// It bounds the memory that batches take.
const GROUPED_AT_ONCE: usize = 1 << 20;
const CONCURRENT_PIECES: usize = 4;
/// The least time between two passes over a tree, so that waiting for another task's files does not spin.
const PASS_INTERVAL: Duration = Duration::from_millis(50);

static STAGED: Counter<0> =
    Counter::new("dataset_staged_bytes", "Bytes staged from the pool into this node's cache", []);

/// The sole right to stage some files, and the room for them. Dropping it releases both.
struct Batch {
    contents: Arc<Contents>,
    ids: Vec<u32>,
    reservation: Option<Reservation>,
    /// The cost of the missing files that were left out for want of room.
    lacking_bytes: u64,
}

impl Batch {
    /// Takes as many of the files as are missing, are in no other batch, and fit. This blocks.
    fn acquire(contents: &Arc<Contents>, mut ids: Vec<u32>) -> Result<Self> {
        let mut staging = contents.staging.lock();
        ids.retain(|id| staging.insert(*id));
        drop(staging);
        let mut batch = Self { contents: contents.clone(), ids, reservation: None, lacking_bytes: 0 };

        batch.release_staged();
        let wanted = batch.cost();
        batch.shrink_to_fit().context("cannot use the cache's disk")?;
        batch.lacking_bytes = wanted - batch.cost();

        if !batch.ids.is_empty() {
            let tree = &contents.tree;
            tree.unseal()
                .and_then(|()| fs::create_dir_all(&tree.folder))
                .context("cannot write to the cache's disk")?;
        }
        Ok(batch)
    }

    fn cost(&self) -> u64 {
        batches::cost(&self.contents.index, &self.ids)
    }

    /// Releases the files that another task has staged since they were found missing.
    fn release_staged(&mut self) {
        let mut disk = self.contents.disk();
        let staged: Vec<u32> = self.ids.extract_if(.., |id| disk.has(*id)).collect();
        let missing = self.ids.len();
        self.ids.extend(staged);
        self.truncate(missing);
    }

    /// Halves the batch until there is room for it, or nothing is left of it.
    fn shrink_to_fit(&mut self) -> std::io::Result<()> {
        while !self.ids.is_empty() {
            self.reservation = self.contents.cache.reserve(&self.contents.tree, self.cost())?;
            if self.reservation.is_some() {
                break;
            }
            self.truncate(self.ids.len() / 2);
        }
        Ok(())
    }

    /// Releases all but the first `len` files.
    fn truncate(&mut self, len: usize) {
        let mut staging = self.contents.staging.lock();
        for id in self.ids.drain(len..) {
            let was_staging = staging.remove(&id);
            debug_assert!(was_staging, "a file is in one batch at most");
        }
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.truncate(0);
    }
}

/// A large file on its way. Dropping it removes the file, unless that has been renamed.
struct Draft {
    path: PathBuf,
    file: File,
}

impl Draft {
    fn create(tree: &Tree) -> Result<Self> {
        let path = tree.drafts().join(format!("{:016x}", fastrand::u64(..)));
        fs::create_dir_all(tree.drafts())?;
        let file = File::create_new(&path)?;
        Ok(Self { path, file })
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// The bytes of a range of a pack, as the pool gave them.
struct Chunk {
    /// Where in the pack it begins.
    offset: u64,
    parts: Vec<Bytes>,
}

impl Chunk {
    /// The `len` bytes at `offset` in the pack, without a copy.
    fn slice(&self, offset: u64, mut len: usize) -> Vec<Bytes> {
        let mut skip = (offset - self.offset) as usize;
        let mut found = Vec::new();
        for part in &self.parts {
            let from = skip.min(part.len());
            let to = (skip + len).min(part.len());
            if from < to {
                found.push(part.slice(from..to));
            }
            skip -= from;
            len -= to - from;
        }
        found
    }
}

fn check_digest(hasher: &blake3::Hasher, expected: [u8; 32]) -> Result<()> {
    ensure!(hasher.finalize() == expected, "its contents do not match their digest");
    Ok(())
}

/// What a look at the whole tree found.
enum Survey {
    Whole,
    /// The entries that are missing. There are none if the tree changed before it could be sealed.
    Partial(Vec<u32>),
}

impl Contents {
    /// Stages whatever is missing, and seals the tree. Returns how many bytes there was no room for.
    ///
    /// Dropping the future stops the work, and keeps the files that are done.
    pub async fn fill(self: &Arc<Self>, pace: &Pace) -> Result<u64> {
        let mut least_lacking = u64::MAX;
        loop {
            let missing = match self.on_disk(|contents| contents.seal_or_list_missing()).await? {
                Survey::Whole => return Ok(0),
                Survey::Partial(missing) => missing,
            };

            let began = Instant::now();
            let mut lacking = 0u64;
            for some in missing.chunks(GROUPED_AT_ONCE) {
                let some = some.to_vec();
                let batches = self.on_disk(|contents| Ok(batches::group(&contents.index, some))).await?;
                lacking = stream::iter(batches)
                    .map(|ids| self.stage_batch(ids, pace))
                    .buffer_unordered(CONCURRENT_BATCHES)
                    .try_fold(lacking, |sum, lacking| ready(Ok(sum.saturating_add(lacking))))
                    .await?;
            }
            if lacking >= least_lacking {
                return Ok(lacking);
            }
            if lacking > 0 {
                least_lacking = lacking;
            }

            // More may fit now that no batch has a reservation, and a reader may be staging what is left.
            tokio::time::sleep_until(began + PASS_INTERVAL).await;
        }
    }

    /// Seals the tree if reads have staged all its bytes. Reads never stage empty files and directories, so this does.
    pub async fn settle(self: &Arc<Self>) -> Result<()> {
        let has_all_bytes = self
            .on_disk(|contents| Ok(contents.disk().missing().all(|id| contents.index.node(id).size == 0)))
            .await?;
        if has_all_bytes {
            self.fill(&Pace::default()).await?;
        }
        Ok(())
    }

    /// This blocks.
    fn seal_or_list_missing(&self) -> Result<Survey> {
        ensure!(self.tree.is_trusted(), "the tree has not been checked since the machine started");
        let before = self.tree.observe();
        let missing: Vec<u32> = self.disk().missing().collect();
        if missing.is_empty() && (self.tree.is_whole() || self.tree.seal(&before)?) {
            return Ok(Survey::Whole);
        }
        Ok(Survey::Partial(missing))
    }

    /// Stages one batch, and returns how many bytes there was no room for.
    pub(super) async fn stage_batch(self: &Arc<Self>, ids: Vec<u32>, pace: &Pace) -> Result<u64> {
        let batch = self.on_disk(move |contents| Batch::acquire(contents, ids)).await?;
        let lacking_bytes = batch.lacking_bytes;
        match batch.ids[..] {
            [] => {}
            [id] if self.index.node(id).size > CHUNK_BYTES => {
                self.stage_large(id, batch, pace).await.with_context(|| self.cannot_stage(id))?;
            }
            _ => self.stage_small(batch, pace).await?,
        }
        Ok(lacking_bytes)
    }

    fn cannot_stage(&self, id: u32) -> String {
        format!("cannot stage {:?}", self.index.path(id))
    }

    async fn stage_small(self: &Arc<Self>, batch: Batch, pace: &Pace) -> Result<()> {
        let PackRange { pack, offset, len } =
            batches::covering_range(&self.index, &batch.ids).unwrap_or_default();
        debug_assert!(len <= CHUNK_BYTES, "a batch of small files is within one chunk");

        pace.wait(len).await;
        let permit = self.cache.chunks.clone().acquire_owned().await?;
        let mut chunk = Chunk { offset, parts: Vec::new() };
        if len > 0 {
            chunk.parts = self.packs().await?.read(pack, offset, len as u32, Readahead::Off).await?;
        }

        self.on_disk(move |contents| {
            let mut disk = contents.disk();
            // The thread owns these, so that they last until the writes end even if the future is dropped.
            let _permit = permit;
            let batch = batch;
            contents.cache.room.change(|change| {
                for &id in &batch.ids {
                    contents
                        .write_small(id, &chunk, &mut disk, change)
                        .with_context(|| contents.cannot_stage(id))?;
                }
                Ok(())
            })
        })
        .await?;
        STAGED.with([]).inc_by(len);
        Ok(())
    }

    /// Makes one entry of a batch, whose bytes, if it has any, are in `chunk`. This blocks.
    fn write_small(&self, id: u32, chunk: &Chunk, disk: &mut Disk, change: &mut UsageChange) -> Result<()> {
        let node = self.index.node(id);
        if node.kind == Kind::Directory {
            return Ok(disk.finish_directory(id, change)?);
        }
        let Some(location) = batches::first_location(&self.index, id) else {
            return Ok(disk.write(id, &[], change)?);
        };

        let parts = chunk.slice(location.offset, node.size as usize);
        let mut hasher = blake3::Hasher::new();
        for part in &parts {
            hasher.update(part);
        }
        check_digest(&hasher, location.digest)?;
        Ok(disk.write(id, &parts, change)?)
    }

    async fn stage_large(self: &Arc<Self>, id: u32, batch: Batch, pace: &Pace) -> Result<()> {
        let draft = Arc::new(self.on_disk(|contents| Draft::create(&contents.tree)).await?);
        stream::iter(0..self.index.locations(id).len() as u64)
            .map(Ok)
            .try_for_each_concurrent(CONCURRENT_PIECES, |number| self.stage_piece(id, number, &draft, pace))
            .await?;

        self.on_disk(move |contents| {
            let mut disk = contents.disk();
            // The thread owns this, so that it lasts until the rename even if the future is dropped.
            let _batch = batch;
            disk.finish(id, &draft.file)?;
            Ok(contents.cache.room.change(|change| disk.adopt(id, &draft.path, change))?)
        })
        .await
    }

    /// Writes one piece where it belongs in the draft, a chunk at a time, and then fails if it was not right.
    async fn stage_piece(
        self: &Arc<Self>,
        id: u32,
        number: u64,
        draft: &Arc<Draft>,
        pace: &Pace,
    ) -> Result<()> {
        let start = number * PIECE_BYTES;
        let end = start + piece_len(self.index.node(id).size, number);
        let mut hasher = Box::new(blake3::Hasher::new());
        for mut offset in (start..end).step_by(CHUNK_BYTES as usize) {
            let len = (end - offset).min(CHUNK_BYTES);
            pace.wait(len).await;
            let _permit = self.cache.chunks.acquire().await?;
            let parts = self.read_pool(id, offset, len, Readahead::Off).await?;

            let draft = draft.clone();
            let write = move |_: &Arc<Self>| {
                for part in parts {
                    hasher.update(&part);
                    draft.file.write_all_at(&part, offset)?;
                    offset += part.len() as u64;
                }
                Ok(hasher)
            };
            hasher = self.on_disk(write).await?;
            STAGED.with([]).inc_by(len);
        }
        check_digest(&hasher, self.index.locations(id)[number as usize].digest)
    }
}
