//! Volume copies, which are snapshots and clones: new volumes with a copy of this one's keys, and so with its
//! blobs.
//!
//! Changes to this volume wait meanwhile, which makes the copy one point in time. Every batch of it is fenced on
//! this owner, so no blob can be given up between being read here and being borrowed there. The last batch gives
//! the copy its name. The manager deletes an unfinished copy whose fence has moved.

use std::time::Duration;

use millrace_core::{blob::Blob, clock::unix_seconds, ids::VolumeId, record};
use millrace_engine::{Batch, Key, MAX_BATCH_BYTES, decode, successor};
use millrace_protocol::{
    error::{Error, Result},
    volume::{Origin, Usage, Volume, VolumeCopy, VolumeInfo},
};
use serde_bytes::ByteBuf;
use tokio::time::Instant;

use super::{Namespace, transaction::Transaction};
use crate::{
    catalog::flags::Flag,
    keys::{self, kind, part},
};

const KEYS_PER_STEP: usize = 1024;

/// Kubernetes asks again without end, and copies that fail must take no more than a tenth of the writers' time.
const REST_FACTOR: u32 = 9;
const SHORTEST_REST: Duration = Duration::from_secs(10);

/// A copy that waits for local tiers to drain is taken to be wanted for this long after it was last asked for.
const ASKS_AGAIN_WITHIN: Duration = Duration::from_secs(2);

struct UnfinishedCopy {
    volume: Volume,
    quota_bytes: Option<u64>,
    began: Instant,
    /// The source's first key that has not been copied.
    next: Key,
}

/// A pause after a copy was given up, during which no other is tried.
struct Rest {
    reason: String,
    until: Instant,
}

pub struct Copies {
    /// The longest that programs' changes wait for a copy.
    longest_pause: Duration,
    unfinished: Option<UnfinishedCopy>,
    /// Since when changes have been waiting for a copy. No other begins until they have all been made.
    blocking: Option<Instant>,
    /// When a copy last had to wait for local tiers to drain.
    awaiting_drains: Option<Instant>,
    rest: Option<Rest>,
}

impl Copies {
    pub fn new(longest_pause: Duration) -> Self {
        Self { longest_pause, unfinished: None, blocking: None, awaiting_drains: None, rest: None }
    }
}

enum Progress {
    Partial,
    Whole,
}

/// Why a step of a copy failed, and so what becomes of the unfinished copy. There is no `From<Error>`, so that `?`
/// cannot choose unseen.
enum Setback {
    /// The step may have been applied, and may have been the last. The copy is left as it is, and the owner stops.
    LeaveCopy(Error),
    /// The copy is deleted, and a rest follows.
    DeleteCopyAndRest(Error),
    /// Another volume has taken the name. The copy is deleted, and another can begin at once.
    DeleteCopy,
}

impl Setback {
    /// The setback for a read or a commit that failed. Only an engine that is unavailable leaves the outcome in doubt.
    fn of_engine(error: Error) -> Self {
        match error {
            Error::Unavailable(_) => Self::LeaveCopy(error),
            _ => Self::DeleteCopyAndRest(error),
        }
    }
}

/// Whether a copy gets a key, given what follows the volume in that key. Sessions, their request slots, locks and the
/// count of batches stay behind. The totals go in the last batch.
fn is_copied(suffix: &[u8]) -> bool {
    !matches!(
        suffix,
        [kind::SESSION | kind::REQUEST_SLOT | kind::TOTALS | kind::SEQUENCE, ..]
            | [kind::INODE, _, _, _, _, _, _, _, _, part::LOCKS]
    )
}

fn new_owner() -> Error {
    Error::Unavailable("the volume has a new owner".into())
}

impl Namespace {
    pub fn is_copying(&self) -> bool {
        self.copies.unfinished.is_some()
    }

    /// Whether a copy is waiting for local tiers to drain. No file becomes locally owned then, or the wait might
    /// never end.
    pub(super) fn is_awaiting_drains(&self) -> bool {
        self.copies.awaiting_drains.is_some_and(|asked| asked.elapsed() < ASKS_AGAIN_WITHIN)
    }

    /// Returns the copy once it is whole. Until then it returns `None`, having begun the copy if it can, and the
    /// caller asks again.
    pub(super) async fn copy_volume(&mut self, request: VolumeCopy) -> Result<Option<VolumeInfo>> {
        request.spec.check()?;
        if let Some(found) = self.find_copy(&request).await? {
            return Ok(Some(found));
        }
        if let Some(Rest { reason, until }) = &self.copies.rest
            && *until > Instant::now()
        {
            let left_s = (*until - Instant::now()).as_secs() + 1;
            return Err(Error::Invalid(format!("{reason}; then try again, in {left_s} s or more")));
        }
        let usage = self.usage().await?;
        self.check_copyable(&request, usage)?;

        if let Some((_, id)) = self.store.scan(keys::under(&self.keys.locally_owned()), 1).await?.pop() {
            self.copies.awaiting_drains = Some(Instant::now());
            let inode = self.inode(id).await?;
            self.check_in_pool(&inode)?;
        }
        // Even a reader would finish an unfinished edit, and so change the source.
        if self.is_copying() || self.copies.blocking.is_some() || self.advance_unfinished().await? {
            return Ok(None);
        }
        self.copies.awaiting_drains = None;

        self.store.commit().await?;
        self.begin_copy(request, usage).await?;
        Ok(None)
    }

    /// The whole copy that an earlier request like this one made. It fails if another volume has the name.
    async fn find_copy(&self, request: &VolumeCopy) -> Result<Option<VolumeInfo>> {
        let spec = &request.spec;
        let is_same =
            |origin: &Origin| origin.source == self.volume.id && origin.is_snapshot == request.is_snapshot;
        match self.catalog.find_volume(&spec.name).await {
            Ok(found) if found.volume.spec == *spec && found.volume.origin.as_ref().is_some_and(is_same) => {
                Ok(Some(found))
            }
            Ok(_) => Err(Error::Conflict(format!("the name {} is taken", spec.name))),
            Err(Error::NoSuchVolume) => Ok(None),
            Err(error) => Err(error),
        }
    }

    fn check_copyable(&self, request: &VolumeCopy, usage: Usage) -> Result<()> {
        let source = &self.volume.spec;
        if source.is_dataset || request.spec.is_dataset {
            return Err(Error::Invalid("a Dataset has revisions, and cannot be copied".into()));
        }
        if request.spec.layout.protection != source.layout.protection {
            return Err(Error::Invalid(format!(
                "a copy shares its source's stripes, so its protection must be {}",
                source.layout.protection
            )));
        }
        if request.quota_bytes.is_some_and(|quota| quota < usage.stored_bytes) {
            return Err(Error::Invalid(format!(
                "the source holds {} bytes: ask for at least that",
                usage.stored_bytes
            )));
        }
        Ok(())
    }

    /// Records the copy as a volume with no name yet. It does nothing if another volume takes the next id first.
    async fn begin_copy(&mut self, request: VolumeCopy, usage: Usage) -> Result<()> {
        debug_assert!(
            !self.store.is_dirty(),
            "a copy reads the engine, and would miss what is not committed"
        );
        let Transaction { engine, fence, .. } = &self.store;
        let last = engine.get(keys::LAST_VOLUME).await?;
        let id = VolumeId(decode::<u64>(last.as_deref())?.unwrap_or(0) + 1);
        let origin = Origin {
            source: self.volume.id,
            source_name: self.volume.spec.name.clone(),
            is_snapshot: request.is_snapshot,
            unix_s: unix_seconds(),
            paused_ms: 0,
            fence: Some(ByteBuf::from(fence.value.clone())),
        };
        let volume = Volume { origin: Some(origin), ..Volume::new(id, request.spec) };

        let mut batch = fence.batch();
        batch
            .guard(keys::LAST_VOLUME.to_vec(), last)
            .put(keys::LAST_VOLUME.to_vec(), &id)
            .put(keys::volume(id), &volume);
        if engine.commit(batch).await? {
            let quota_bytes = request.quota_bytes.or(usage.quota_bytes);
            self.copies.unfinished =
                Some(UnfinishedCopy { volume, quota_bytes, began: Instant::now(), next: self.keys.all() });
        } else if engine.get(&fence.key).await?.as_ref() != Some(&fence.value) {
            return Err(new_owner());
        }
        Ok(())
    }

    /// Copies some more, and returns whether there was a copy to advance. `is_blocking` is whether any program's
    /// change is waiting.
    pub(super) async fn advance_copy(&mut self, is_blocking: bool) -> Result<bool> {
        if !is_blocking {
            self.copies.blocking = None;
        } else if self.is_copying() {
            self.copies.blocking.get_or_insert_with(Instant::now);
        }

        let Some(mut copy) = self.copies.unfinished.take() else { return Ok(false) };
        match self.copy_step(&mut copy).await {
            Ok(Progress::Partial) => self.copies.unfinished = Some(copy),
            Ok(Progress::Whole) => {}
            Err(Setback::LeaveCopy(error)) => return Err(error),
            Err(Setback::DeleteCopy) => {
                self.catalog.abandon(&copy.volume).await?;
                self.copies.rest = None;
            }
            Err(Setback::DeleteCopyAndRest(error)) => {
                self.catalog.abandon(&copy.volume).await?;
                let length = SHORTEST_REST.max(REST_FACTOR * copy.began.elapsed());
                self.copies.rest = Some(Rest { reason: error.to_string(), until: Instant::now() + length });
            }
        }
        Ok(true)
    }

    /// Commits one batch of the copy.
    async fn copy_step(&mut self, copy: &mut UnfinishedCopy) -> std::result::Result<Progress, Setback> {
        if self.copies.blocking.is_some_and(|since| since.elapsed() > self.copies.longest_pause) {
            let reason =
                "the volume has too many files to copy while it is being changed: stop its writers first";
            return Err(Setback::DeleteCopyAndRest(Error::Invalid(reason.into())));
        }
        if self.store.engine.nearly_full() {
            let reason = "the metadata engine is nearly full: delete files or snapshots";
            return Err(Setback::DeleteCopyAndRest(Error::TooSmall(reason.into())));
        }

        let (batch, progress) = self.next_batch(copy).await.map_err(Setback::of_engine)?;
        let engine = &self.store.engine;
        if engine.commit(batch).await.map_err(Setback::of_engine)? {
            return Ok(progress);
        }
        match engine.get(&keys::volume_name(&copy.volume.spec.name)).await.map_err(Setback::of_engine)? {
            Some(_) => Err(Setback::DeleteCopy),
            None => Err(Setback::LeaveCopy(new_owner())),
        }
    }

    /// The batch that copies the next page of keys or, when there are no more, finishes the copy.
    async fn next_batch(&mut self, copy: &mut UnfinishedCopy) -> Result<(Batch, Progress)> {
        let mut batch = self.store.fence.batch();
        batch.guard(keys::volume(copy.volume.id), Some(record::stored(&copy.volume)));
        let ours = self.keys.all();
        let page = self.store.engine.scan(copy.next.clone()..keys::under(&ours).end, KEYS_PER_STEP).await?;
        if page.is_empty() {
            self.finish_copy(copy, &mut batch).await?;
            return Ok((batch, Progress::Whole));
        }

        let theirs = keys::namespace(copy.volume.id);
        let mut bytes = 0;
        for (key, value) in page {
            bytes += key.len() + value.len();
            copy.next = successor(&key);
            let suffix = &key[ours.len()..];
            if suffix.starts_with(&[kind::BLOB]) {
                let blob: Blob = record::decode(&value)?;
                if let Some(borrowed) = theirs.borrowed(blob.id) {
                    batch.writes.insert(borrowed, Some(value.clone()));
                }
            }
            if is_copied(suffix) {
                batch.writes.insert([&theirs.all(), suffix].concat(), Some(value));
            }
            if bytes > MAX_BATCH_BYTES / 4 {
                break;
            }
        }
        Ok((batch, Progress::Partial))
    }

    /// Adds the writes that give the copy its totals and its name.
    async fn finish_copy(&mut self, copy: &UnfinishedCopy, batch: &mut Batch) -> Result<()> {
        let mut totals = self.totals().await?;
        totals.usage.quota_bytes = copy.quota_bytes;
        let mut volume = copy.volume.clone();
        if let Some(origin) = &mut volume.origin {
            origin.fence = None;
            origin.paused_ms = copy.began.elapsed().as_millis() as u64;
        }

        let name = keys::volume_name(&volume.spec.name);
        batch
            .guard(name.clone(), None)
            .put(name, &volume.id)
            .put(keys::volume(volume.id), &volume)
            .put(keys::namespace(volume.id).totals(), &totals)
            .put(keys::user_of(volume.spec.layout.protection, volume.id), &volume.id);
        Flag::InUse(volume.spec.layout.protection).raise(batch);
        Ok(())
    }
}
