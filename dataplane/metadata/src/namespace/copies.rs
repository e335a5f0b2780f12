//! Snapshots and clones: new volumes with a copy of this one's keys, and so with its blobs.
//!
//! Changes to this volume wait meanwhile, which makes the copy one point in time. Every batch of it is fenced on
//! this owner, so no blob can be let go between being read here and being held there. The last batch gives the copy
//! its name. The manager deletes one whose fence has moved.

use std::time::Duration;

use millrace_core::{blob::Blob, clock::unix_seconds, ids::VolumeId, record};
use millrace_engine::{Batch, Key, MAX_BATCH_BYTES, decode, successor};
use millrace_protocol::{
    error::{Error, Result},
    volume::{Origin, Volume, VolumeCopy, VolumeInfo},
};
use serde_bytes::ByteBuf;
use tokio::time::Instant;

use super::Namespace;
use crate::{catalog::Catalog, keys};

const KEYS_PER_STEP: usize = 1024;
/// Half of what a client waits before it gives an application an error.
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

/// Kubernetes asks again without end, and copies that fail must take no more than a tenth of the writers' time.
const REST_FACTOR: u32 = 9;
const SHORTEST_REST: Duration = Duration::from_secs(10);

const ASKS_AGAIN_WITHIN: Duration = Duration::from_secs(2);

struct Copy {
    volume: Volume,
    quota_bytes: Option<u64>,
    began: Instant,
    /// The source's first key that has not been copied.
    next: Key,
}

#[derive(Default)]
pub struct Forks {
    copy: Option<Copy>,
    /// Since when changes have been waiting for a copy. No other begins until they have all been made.
    blocking: Option<Instant>,
    /// When a copy last had to wait for local tiers to drain.
    awaiting_holds: Option<Instant>,
    /// Why the last copy was given up, and until when no other is tried.
    failure: Option<(String, Instant)>,
}

/// Sessions, their slots, their locks and the count of batches stay behind, and the totals go last. `rest` follows the volume in the key.
fn is_copied(rest: &[u8]) -> bool {
    !matches!(rest, [b's' | b'q' | b't' | b'n', ..] | [b'i', _, _, _, _, _, _, _, _, b'l'])
}

impl Namespace {
    pub fn is_forking(&self) -> bool {
        self.forks.copy.is_some()
    }

    /// No new hold is given then, or the wait might never end.
    pub(super) fn is_awaiting_holds(&self) -> bool {
        self.forks.awaiting_holds.is_some_and(|asked| asked.elapsed() < ASKS_AGAIN_WITHIN)
    }

    fn catalog(&self) -> Catalog {
        Catalog { engine: self.store.engine.clone() }
    }

    fn fenced(&self, copy: Option<&Volume>) -> Batch {
        let (key, value) = self.store.fence.clone();
        let unchanged = copy.map(|volume| (keys::volume(volume.id), Some(record::stored(volume))));
        Batch { guards: [(key, Some(value))].into_iter().chain(unchanged).collect(), ..Batch::default() }
    }

    /// The copy once it is whole. Until then `None`, and the caller asks again.
    pub(super) async fn fork(
        &mut self,
        VolumeCopy { spec, quota_bytes, is_snapshot }: VolumeCopy,
    ) -> Result<Option<VolumeInfo>> {
        spec.check()?;
        let is_same = |origin: &Origin| (origin.source, origin.is_snapshot) == (self.volume.id, is_snapshot);
        match self.catalog().find_volume(&spec.name).await {
            Ok(found) if found.volume.spec == spec && found.volume.origin.as_ref().is_some_and(is_same) => {
                return Ok(Some(found));
            }
            Ok(_) => return Err(Error::Conflict(format!("the name {} is taken", spec.name))),
            Err(Error::NoSuchVolume) => {}
            Err(error) => return Err(error),
        }
        if let Some((reason, until)) =
            self.forks.failure.as_ref().filter(|(_, until)| *until > Instant::now())
        {
            let left_s = (*until - Instant::now()).as_secs() + 1;
            return Err(Error::Invalid(format!("{reason}; then try again, in {left_s} s or more")));
        }
        let source = self.volume.spec.clone();
        let usage = self.usage().await?;
        if source.is_dataset || spec.is_dataset {
            return Err(Error::Invalid("a Dataset has revisions, and cannot be copied".into()));
        }
        if spec.layout.protection != source.layout.protection {
            return Err(Error::Invalid(format!(
                "a copy shares its source's stripes, so its protection must be {}",
                source.layout.protection
            )));
        }
        if quota_bytes.is_some_and(|quota| quota < usage.stored_bytes) {
            return Err(Error::Invalid(format!(
                "the source holds {} bytes: ask for at least that",
                usage.stored_bytes
            )));
        }
        if let Some((_, held)) = self.store.scan(keys::under(&self.keys.locally_owned()), 1).await?.pop() {
            self.forks.awaiting_holds = Some(Instant::now());
            let inode = self.inode(held).await?;
            self.check_unheld(&inode)?;
        }
        // Even a reader would finish an unfinished edit, and so change the source.
        if self.is_forking() || self.forks.blocking.is_some() || self.advance_unfinished().await? {
            return Ok(None);
        }
        self.forks.awaiting_holds = None;
        self.store.commit().await?;

        let last = self.store.engine.get(keys::LAST_VOLUME).await?;
        let id = VolumeId(decode::<u64>(last.as_deref())?.unwrap_or(0) + 1);
        let fence = Some(ByteBuf::from(self.store.fence.1.clone()));
        let origin = Origin {
            source: self.volume.id,
            source_name: source.name,
            is_snapshot,
            unix_s: unix_seconds(),
            paused_ms: 0,
            fence,
        };
        let volume = Volume { origin: Some(origin), ..Volume::new(id, spec) };
        let mut batch = self.fenced(None);
        batch
            .guard(keys::LAST_VOLUME.to_vec(), last)
            .put(keys::LAST_VOLUME.to_vec(), &id)
            .put(keys::volume(id), &volume);
        if self.store.engine.commit(batch).await? {
            let quota_bytes = quota_bytes.or(usage.quota_bytes);
            self.forks.copy =
                Some(Copy { volume, quota_bytes, began: Instant::now(), next: self.keys.all() });
        } else if self.store.engine.get(&self.store.fence.0).await?.as_ref() != Some(&self.store.fence.1) {
            return Err(Error::Unavailable("the volume has a new owner".into()));
        }
        Ok(None)
    }

    /// Copies some more, and returns whether there was a copy to advance. `is_blocking` is whether any change is waiting.
    pub(super) async fn advance_fork(&mut self, is_blocking: bool) -> Result<bool> {
        self.forks.blocking =
            self.forks.blocking.or(self.is_forking().then(Instant::now)).filter(|_| is_blocking);
        let Some(mut copy) = self.forks.copy.take() else { return Ok(false) };
        match self.copy_some(&mut copy).await {
            Ok(is_whole) => self.forks.copy = (!is_whole).then_some(copy),
            Err(error @ Error::Unavailable(_)) => return Err(error),
            Err(error) => {
                self.catalog().abandon(&copy.volume).await?;
                let rest = SHORTEST_REST.max(REST_FACTOR * copy.began.elapsed());
                self.forks.failure = (!matches!(error, Error::Conflict(_)))
                    .then(|| (error.to_string(), Instant::now() + rest));
            }
        }
        Ok(true)
    }

    /// Returns whether the copy is now whole.
    async fn copy_some(&mut self, copy: &mut Copy) -> Result<bool> {
        if self.forks.blocking.is_some_and(|since| since.elapsed() > LONGEST_PAUSE) {
            return Err(Error::Invalid(
                "the volume has too many files to copy while it is being changed: stop its writers first"
                    .into(),
            ));
        }
        if self.store.engine.nearly_full() {
            return Err(Error::TooSmall(
                "the metadata engine is nearly full: delete files or snapshots".into(),
            ));
        }
        let ours = self.keys.all();
        let theirs = keys::Namespace(copy.volume.id);
        let mut batch = self.fenced(Some(&copy.volume));
        let page = self.store.engine.scan(copy.next.clone()..keys::under(&ours).end, KEYS_PER_STEP).await?;
        let is_whole = page.is_empty();
        let mut bytes = 0;
        for (key, value) in page {
            bytes += key.len() + value.len();
            copy.next = successor(&key);
            let rest = &key[ours.len()..];
            if rest.starts_with(b"b") {
                let blob: Blob = record::decode(&value)?;
                batch.writes.extend(theirs.borrowed(blob.id).map(|key| (key, Some(value.clone()))));
            }
            batch.writes.extend(is_copied(rest).then(|| ([&theirs.all(), rest].concat(), Some(value))));
            if bytes > MAX_BATCH_BYTES / 4 {
                break;
            }
        }
        let name = keys::volume_name(&copy.volume.spec.name);
        if is_whole {
            let mut totals = self.totals().await?;
            let mut volume = copy.volume.clone();
            totals.usage.quota_bytes = copy.quota_bytes;
            volume.origin = volume.origin.map(|origin| Origin {
                fence: None,
                paused_ms: copy.began.elapsed().as_millis() as u64,
                ..origin
            });
            batch
                .guard(name.clone(), None)
                .put(name.clone(), &volume.id)
                .put(keys::volume(volume.id), &volume)
                .put(theirs.totals(), &totals);
            batch.put(keys::with(&keys::users_of(volume.spec.layout.protection), volume.id.0), &volume.id);
        }
        match self.store.engine.commit(batch).await? {
            true => Ok(is_whole),
            false if self.store.engine.get(&name).await?.is_some() => {
                Err(Error::Conflict(format!("the name {} is taken", copy.volume.spec.name)))
            }
            false => Err(Error::Unavailable("the volume has a new owner".into())),
        }
    }
}
