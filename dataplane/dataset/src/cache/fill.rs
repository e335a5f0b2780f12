//! Staging: from the pool, in large reads, and from the trees of a Dataset's other revisions.

use std::{
    fs::{self, File},
    os::unix::fs::FileExt,
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use anyhow::{Context as _, Result, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use millrace_telemetry::metrics::Counter;
use parking_lot::Mutex;
use tokio::time::Instant;

use super::{
    Contents,
    disk::Disk,
    room::{DIRECTORY_BYTES, Reservation, cost},
    tree::{DRAFTS, SCRUBBED},
};
use crate::{
    index::Kind,
    manifest::{PIECE_BYTES, Place, piece_len},
};

/// The most that is read from the pool at once. Smaller files are staged many to a read.
pub const CHUNK_BYTES: u64 = 8 << 20;
const BATCH_FILES: usize = 1024;
/// Unwanted bytes between two files that are cheaper to read than to ask around.
const GAP_BYTES: u64 = 64 << 10;
const CONCURRENT_BATCHES: usize = 4;
const CONCURRENT_PIECES: usize = 4;
const PASS_INTERVAL: Duration = Duration::from_millis(50);

static STAGED: Counter<0> =
    Counter::new("dataset_staged_bytes", "Bytes staged from the pool into this node's cache", []);

/// Spaces work out to a rate, and tells of it.
#[derive(Default)]
pub struct Pace {
    bytes_per_second: Option<u64>,
    on_bytes: Option<Box<dyn Fn(u64) + Send + Sync>>,
    next: Mutex<Option<Instant>>,
}

impl Pace {
    pub fn new(bytes_per_second: Option<u64>, on_bytes: impl Fn(u64) + Send + Sync + 'static) -> Self {
        Self { bytes_per_second, on_bytes: Some(Box::new(on_bytes)), next: None.into() }
    }

    pub(super) async fn wait(&self, bytes: u64) {
        if let Some(rate) = self.bytes_per_second {
            let due = {
                let mut next = self.next.lock();
                let now = Instant::now();
                let start = next.map_or(now, |next| next.max(now));
                *next.insert(start + Duration::from_secs_f64(bytes as f64 / rate.max(1) as f64))
            };
            tokio::time::sleep_until(due).await;
        }
        self.on_bytes.iter().for_each(|tell| tell(bytes));
    }
}

/// The sole right to stage these files, and the room for them.
struct Batch {
    contents: Arc<Contents>,
    ids: Vec<u32>,
    _room: Option<Reservation>,
}

impl Batch {
    fn release(&mut self, keep: usize) {
        let mut staging = self.contents.staging.lock();
        self.ids.drain(keep..).for_each(|id| _ = staging.remove(&id));
    }
}

impl Drop for Batch {
    fn drop(&mut self) {
        self.release(0);
    }
}

struct Draft(PathBuf, File);

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.0);
    }
}

/// The bytes of `parts` from `start`, for `len`.
fn cut(parts: &[Bytes], mut start: usize, mut len: usize) -> Vec<Bytes> {
    let mut found = Vec::new();
    for part in parts {
        let from = start.min(part.len());
        let to = (start + len).min(part.len());
        found.extend((from < to).then(|| part.slice(from..to)));
        start -= from;
        len -= to - from;
    }
    found
}

impl Contents {
    fn place(&self, id: u32) -> Option<&Place> {
        self.index.places(id).first()
    }

    fn cost(&self, ids: &[u32]) -> u64 {
        let one = |&id: &u32| {
            if self.index.node(id).kind == Kind::Directory {
                DIRECTORY_BYTES
            } else {
                cost(self.index.node(id).size)
            }
        };
        ids.iter().map(one).fold(0, u64::saturating_add).min(1 << 61)
    }

    /// The pack, offset and length that cover a batch of small files.
    fn span(&self, ids: &[u32]) -> Option<(u64, u64, u64)> {
        let first = self.place(*ids.first()?)?;
        let end = ids
            .iter()
            .filter_map(|&id| Some(self.place(id)?.offset.saturating_add(self.index.node(id).size)))
            .max()?;
        Some((first.pack, first.offset, end - first.offset))
    }

    /// Each is one large file, or small ones that lie together in a pack, or entries that have no bytes.
    fn batches(&self, mut ids: Vec<u32>) -> Vec<Vec<u32>> {
        ids.sort_by_key(|&id| self.place(id).map(|place| (place.pack, place.offset)));
        let mut batches = Vec::<Vec<u32>>::new();
        let size = |id: u32| self.index.node(id).size;
        for id in ids {
            let joins = |batch: &&mut Vec<u32>| {
                let last = batch[batch.len() - 1];
                batch.len() < BATCH_FILES
                    && match (self.place(batch[0]), self.place(last), self.place(id)) {
                        (Some(first), Some(before), Some(next)) if first.pack == next.pack => {
                            size(last) <= CHUNK_BYTES
                                && (next.offset - first.offset).saturating_add(size(id)) <= CHUNK_BYTES
                                && next.offset - before.offset <= size(last) + GAP_BYTES
                        }
                        (first, _, next) => first.is_none() && next.is_none(),
                    }
            };
            match batches.last_mut().filter(joins) {
                Some(batch) => batch.push(id),
                None => batches.push(vec![id]),
            }
        }
        batches
    }

    /// Takes as many of the files as no one else has and there is room for. Returns too what did not fit.
    fn begin(self: &Arc<Self>, mut ids: Vec<u32>) -> Result<(Batch, u64)> {
        let mut staging = self.staging.lock();
        ids.retain(|id| staging.insert(*id));
        drop(staging);
        let mut batch = Batch { contents: self.clone(), ids, _room: None };
        // A reader or a fill may have staged some since they were found missing.
        let mut disk = self.disk();
        let staged: Vec<u32> = batch.ids.extract_if(.., |id| disk.has(*id)).collect();
        let absent = batch.ids.len();
        batch.ids.extend(staged);
        batch.release(absent);
        let wanted = self.cost(&batch.ids);
        while !batch.ids.is_empty() && batch._room.is_none() {
            batch._room = self
                .cache
                .reserve(&self.tree, self.cost(&batch.ids))
                .context("cannot use the cache's disk")?;
            batch.release(if batch._room.is_some() { batch.ids.len() } else { batch.ids.len() / 2 });
        }
        if !batch.ids.is_empty() {
            self.tree
                .unseal()
                .and_then(|()| fs::create_dir_all(&self.tree.folder))
                .context("cannot write to the cache's disk")?;
        }
        let lacking = wanted - self.cost(&batch.ids);
        Ok((batch, lacking))
    }

    /// Stages one batch, and returns how many bytes there was no room for.
    pub(super) async fn stage(self: &Arc<Self>, ids: Vec<u32>, pace: &Pace) -> Result<u64> {
        let (batch, lacking) = self.on_disk(move |contents| contents.begin(ids)).await?;
        match batch.ids[..] {
            [] => {}
            [id] if self.index.node(id).size > CHUNK_BYTES => self
                .stage_large(id, batch, pace)
                .await
                .with_context(|| format!("cannot stage {:?}", self.index.path(id)))?,
            _ => self.stage_small(batch, pace).await?,
        }
        Ok(lacking)
    }

    async fn stage_small(self: &Arc<Self>, batch: Batch, pace: &Pace) -> Result<()> {
        let (pack, start, len) = self.span(&batch.ids).unwrap_or_default();
        pace.wait(len).await;
        let chunk = self.cache.chunks.clone().acquire_owned().await?;
        let parts = if len == 0 {
            Vec::new()
        } else {
            self.packs().await?.read(pack, start, len as u32, false).await?
        };
        self.on_disk(move |contents| {
            let mut disk = contents.disk();
            let _chunk = chunk;
            let batch = batch;
            let mut put = |id: u32, change: &mut i64| {
                let node = contents.index.node(id);
                if node.kind == Kind::Directory {
                    return Ok(disk.finish_directory(id, change)?);
                }
                let place = contents.place(id);
                let mut digest = blake3::Hasher::new();
                let own = place.map_or(Vec::new(), |place| {
                    cut(&parts, (place.offset - start) as usize, node.size as usize)
                });
                own.iter().for_each(|part| _ = digest.update(part));
                ensure!(
                    place.is_none_or(|place| digest.finalize() == place.digest),
                    "its contents do not match their digest"
                );
                Ok(disk.write(id, &own, change)?)
            };
            let put_all = |change: &mut i64| {
                batch.ids.iter().try_for_each(|&id| {
                    put(id, change).with_context(|| format!("cannot stage {:?}", contents.index.path(id)))
                })
            };
            contents.cache.room.change(put_all)
        })
        .await?;
        STAGED.with([]).inc_by(len);
        Ok(())
    }

    /// Writes one piece where it belongs in `file`, and fails if it was not right.
    async fn stage_piece(
        self: &Arc<Self>,
        id: u32,
        number: u64,
        draft: &Arc<Draft>,
        pace: &Pace,
    ) -> Result<()> {
        let start = number * PIECE_BYTES;
        let mut digest = Box::new(blake3::Hasher::new());
        let end = start + piece_len(self.index.node(id).size, number);
        for mut offset in (start..end).step_by(CHUNK_BYTES as usize) {
            let len = (end - offset).min(CHUNK_BYTES);
            pace.wait(len).await;
            let _chunk = self.cache.chunks.acquire().await?;
            let parts = self.read_pool(id, offset, len, false).await?;
            let draft = draft.clone();
            let write = move |_: &Arc<Self>| {
                for part in parts {
                    digest.update(&part);
                    draft.1.write_all_at(&part, offset)?;
                    offset += part.len() as u64;
                }
                Ok(digest)
            };
            digest = self.on_disk(write).await?;
            STAGED.with([]).inc_by(len);
        }
        ensure!(
            digest.finalize() == self.index.places(id)[number as usize].digest,
            "its contents do not match their digest"
        );
        Ok(())
    }

    async fn stage_large(self: &Arc<Self>, id: u32, batch: Batch, pace: &Pace) -> Result<()> {
        let create = |contents: &Arc<Self>| {
            let path = contents.tree.folder.join(DRAFTS).join(format!("{:016x}", fastrand::u64(..)));
            fs::create_dir_all(contents.tree.folder.join(DRAFTS))?;
            Ok(Arc::new(File::create_new(&path).map(|file| Draft(path, file))?))
        };
        let draft = self.on_disk(create).await?;
        let pieces = stream::iter(0..self.index.places(id).len() as u64).map(Ok);
        pieces
            .try_for_each_concurrent(CONCURRENT_PIECES, |number| self.stage_piece(id, number, &draft, pace))
            .await?;
        self.on_disk(move |contents| {
            let mut disk = contents.disk();
            let _batch = batch;
            disk.finish(id, &draft.1)?;
            Ok(contents.cache.room.change(|change| disk.adopt(id, &draft.0, change))?)
        })
        .await
    }

    /// Stages whatever is missing, and seals the tree. Returns how many bytes there was no room for.
    /// Dropping the future stops the work, and keeps the files that are done.
    pub async fn fill(self: &Arc<Self>, pace: &Pace) -> Result<u64> {
        let mut least_lacking = u64::MAX;
        loop {
            let survey = |contents: &Arc<Self>| {
                ensure!(
                    contents.tree.is_trusted(),
                    "the tree has not been checked since the machine started"
                );
                let mark = contents.tree.mark();
                let missing = contents.disk().missing().collect::<Vec<_>>();
                let is_whole =
                    missing.is_empty() && (contents.tree.is_whole() || contents.tree.seal(&mark)?);
                Ok((!is_whole).then(|| contents.batches(missing)))
            };
            let Some(batches) = self.on_disk(survey).await? else { return Ok(0) };
            let began = Instant::now();
            let staged =
                stream::iter(batches).map(|ids| self.stage(ids, pace)).buffer_unordered(CONCURRENT_BATCHES);
            let lacking = staged
                .try_fold(0u64, |sum, lacking| std::future::ready(Ok(sum.saturating_add(lacking))))
                .await?;
            if lacking >= least_lacking {
                return Ok(lacking);
            }
            // More may fit now that no batch is holding room.
            least_lacking = if lacking > 0 { lacking } else { least_lacking };
            // What is left may be in a reader's hands.
            tokio::time::sleep_until(began + PASS_INTERVAL).await;
        }
    }

    /// Seals a tree whose every byte has been staged by use.
    pub async fn settle(self: &Arc<Self>) -> Result<()> {
        if self
            .on_disk(|contents| Ok(contents.disk().missing().all(|id| contents.index.node(id).size == 0)))
            .await?
        {
            self.fill(&Pace::default()).await?;
        }
        Ok(())
    }

    /// Takes by hard link each file that the tree of another revision has the same.
    pub async fn inherit(self: &Arc<Self>) -> Result<()> {
        self.on_disk(|contents| {
            let Self { tree, index, cache, .. } = &**contents;
            for other in cache
                .trees_of(tree.key.0)
                .iter()
                .filter(|other| other.key != tree.key && other.exists() && other.is_trusted())
            {
                let missing: Vec<u32> =
                    contents.disk().missing().filter(|&id| index.node(id).size > 0).collect();
                let Some(theirs) = (!missing.is_empty()).then(|| other.index().ok()).flatten() else {
                    continue;
                };
                tree.unseal()?;
                let mut disk = contents.disk();
                let mut their_disk = Disk::new(other.files(), &theirs);
                cache.room.change(|change| {
                    for id in missing {
                        // One that cannot be linked is staged like any other.
                        if let Some(twin) = index.twin(id, &theirs).filter(|twin| their_disk.has(*twin)) {
                            let _ = disk.link(id, &mut their_disk, twin, change);
                        }
                    }
                });
                tree.set_time(SCRUBBED, tree.scrubbed().min(other.scrubbed()))?;
            }
            Ok(())
        })
        .await
    }
}
