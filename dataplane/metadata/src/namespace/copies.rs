//! Making a volume copy, which is a snapshot or a clone. It takes one small batch, whatever the source's size.
//!
//! The batch ends the source's era, and gives the new volume that era as its base. [`crate::layers`] has the rest.

use std::time::Duration;

use millrace_core::{
    blob::Blob,
    clock::unix_seconds,
    ids::{InodeId, VolumeId},
};
use millrace_engine::{Batch, decode};
use millrace_protocol::{
    error::{Error, Result},
    volume::{Origin, Usage, Volume, VolumeCopy, VolumeInfo},
};
use tokio::time::Instant;

use super::Namespace;
use crate::{
    catalog::{
        flags::Flag,
        lineage::{Pin, Request},
    },
    keys,
    layers::{Base, Chain, INHERITED_KINDS, Lineage, MAX_DEPTH},
    records::Totals,
};

/// A copy that waits for local tiers to drain is taken to be wanted for this long after it was last asked for.
const ASKS_AGAIN_WITHIN: Duration = Duration::from_secs(2);
/// A volume with this many bases beneath it is flattened when it is copied, since each makes a cold read dearer.
const DEEP: usize = 4;
/// A copy is flattened once it has given up this part of its bytes, which its base would otherwise keep.
const ABANDONED_PARTS: u64 = 8;
/// How many copies one volume can have at a time.
const MAX_COPIES: usize = 10_000;

#[derive(Default)]
pub struct Copies {
    /// When a copy last had to wait for local tiers to drain.
    awaiting_drains: Option<Instant>,
}

impl Namespace {
    /// Whether a copy is waiting for local tiers to drain. No file becomes locally owned then, or the wait might
    /// never end.
    pub fn is_awaiting_drains(&self) -> bool {
        self.copies.awaiting_drains.is_some_and(|asked| asked.elapsed() < ASKS_AGAIN_WITHIN)
    }

    pub fn note_copy_waiting(&mut self) {
        self.copies.awaiting_drains = Some(Instant::now());
    }

    /// Makes the copy and returns it, or returns `None` if the caller must ask again.
    pub(super) async fn copy_volume(&mut self, request: VolumeCopy) -> Result<Option<VolumeInfo>> {
        let began = Instant::now();
        request.spec.check()?;
        if let Some(found) = self.find_copy(&request).await? {
            return Ok(Some(found));
        }
        let usage = self.whole_totals().await?.usage;
        self.check_copyable(&request, usage)?;

        if let Some((_, id)) = self.store.scan(keys::under(&self.keys.locally_owned()), 1).await?.pop() {
            self.note_copy_waiting();
            let inode = self.inode(id).await?;
            self.check_in_pool(&inode)?;
        }
        // Even a snapshot would have to finish an unfinished edit, with keys of its own.
        self.advance_unfinished().await?;
        if !self.store.scan::<InodeId>(keys::under(&self.keys.unfinished()), 1).await?.is_empty() {
            return Ok(None);
        }
        self.copies.awaiting_drains = None;
        self.store.commit().await?;

        let totals = self.whole_totals().await?;
        let chain = self.store.layers.reload().await?;
        let mut batch = self.store.fenced();
        batch.guard(keys::lineage(self.volume.id), chain.own.value.clone());
        if chain.bases.len() >= DEEP {
            Request::add(keys::FLATTENINGS, self.volume.id, &mut batch);
        }
        let copy = if chain.bases.len() < MAX_DEPTH {
            let base = self.pin_era(&chain, &mut batch).await?;
            Some(self.add_copy(request, base, totals, began, &mut batch).await?)
        } else {
            None
        };

        if self.store.engine.commit(batch).await? {
            self.store.layers.reload().await?;
            return Ok(copy);
        }
        self.check_fence().await.map(|()| None)
    }

    /// The whole copy that an earlier request like this one made. It fails if another volume has the name.
    async fn find_copy(&self, request: &VolumeCopy) -> Result<Option<VolumeInfo>> {
        let spec = &request.spec;
        let is_same =
            |origin: &Origin| origin.source == self.volume.id && origin.is_snapshot == request.is_snapshot;
        // The source's limits and tiers, which a snapshot is asked for with, may have changed since.
        let is_alike = |found: &VolumeInfo| request.is_snapshot || found.volume.spec == *spec;
        match self.catalog.find_volume(&spec.name).await {
            Ok(found) if is_alike(&found) && found.volume.origin.as_ref().is_some_and(is_same) => {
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
        if self.store.engine.nearly_full() {
            return Err(Error::TooSmall(
                "the metadata engine is nearly full: delete files or snapshots".into(),
            ));
        }
        if request.quota_bytes.is_some_and(|quota| quota < usage.stored_bytes) {
            return Err(Error::Invalid(format!(
                "the source holds {} bytes: ask for at least that",
                usage.stored_bytes
            )));
        }
        Ok(())
    }

    /// The era that a new copy is of. A volume that has changed nothing lends its own base, so that a clone of a snapshot
    /// is no deeper than the snapshot, and does not depend on it.
    async fn pin_era(&self, chain: &Chain, batch: &mut Batch) -> Result<Base> {
        let lineage = chain.own.lineage;
        if let Some(base) = lineage.base {
            let own = INHERITED_KINDS.map(|kind| (keys::under(&self.keys.kind(kind)), 1));
            let source = keys::volume(base.volume);
            let stored = self.store.engine.get(&source).await?;
            if self.store.engine.scan_many(&own).await?.iter().all(Vec::is_empty)
                && decode::<Volume>(stored.as_deref())?.is_some_and(|source| !source.deleting)
            {
                batch.guard(source, stored);
                return Ok(base);
            }
        }
        let ended = Lineage { era: lineage.era + 1, last_pinned: Some(lineage.era), ..lineage };
        batch.put(keys::lineage(self.volume.id), &ended);
        Ok(Base { volume: self.volume.id, era: lineage.era })
    }

    /// Adds the writes that make the new volume.
    async fn add_copy(
        &self,
        request: VolumeCopy,
        base: Base,
        totals: Totals,
        began: Instant,
        batch: &mut Batch,
    ) -> Result<VolumeInfo> {
        let pins = keys::namespace(base.volume).pins();
        // The mirror may lag, so the pins are counted long before it shows that many volumes.
        if self.catalog.known(|picture| Ok(picture.under(keys::VOLUMES).nth(MAX_COPIES / 2).is_some()))?
            && self.store.engine.scan(keys::under(&pins), MAX_COPIES).await?.len() == MAX_COPIES
        {
            return Err(Error::Invalid(format!(
                "a volume can have {MAX_COPIES} snapshots and clones: purge some, which the trash still counts"
            )));
        }

        let last = self.store.engine.get(keys::LAST_VOLUME).await?;
        let id = VolumeId(decode::<u64>(last.as_deref())?.unwrap_or(0) + 1);
        let origin = Origin {
            source: self.volume.id,
            source_name: self.volume.spec.name.clone(),
            is_snapshot: request.is_snapshot,
            unix_s: unix_seconds(),
            paused_ms: began.elapsed().as_millis() as u64,
            fence: None,
            locked_until_s: 0,
        };
        let volume = Volume { origin: Some(origin), label: request.label, ..Volume::new(id, request.spec) };
        let usage = Usage { quota_bytes: request.quota_bytes.or(totals.usage.quota_bytes), ..totals.usage };

        let name = keys::volume_name(&volume.spec.name);
        batch.guard(keys::LAST_VOLUME.to_vec(), last).guard(name.clone(), None);
        batch
            .put(keys::LAST_VOLUME.to_vec(), &id)
            .put(name, &id)
            .put(keys::volume(id), &volume)
            .put(keys::lineage(id), &Lineage { base: Some(base), ..Lineage::default() })
            .put(keys::namespace(base.volume).pin(base.era, id), &Pin { era: base.era, copy: id })
            .put(keys::namespace(id).totals(), &Totals { usage, abandoned_bytes: 0, ..totals })
            .put(keys::user_of(volume.spec.layout.protection, id), &id);
        Flag::InUse(volume.spec.layout.protection).raise(batch);
        Ok(VolumeInfo { volume, usage })
    }

    /// Accounts for a blob that the volume has given up, and asks to be flattened if its base keeps too many such.
    pub(super) async fn note_given_up(&mut self, blob: &Blob) -> Result<()> {
        if blob.id.volume == self.volume.id || self.store.layers.chain().bases.is_empty() {
            return Ok(());
        }
        let totals = self.update_totals(|totals| totals.abandoned_bytes += blob.len).await?;
        let mut whole = totals.clone();
        if self.store.territory.is_split() {
            whole = self.volume_totals().await?.with_parts([&totals]);
            whole.abandoned_bytes *= u64::from(self.store.territory.division.parts);
        }
        if ABANDONED_PARTS * whole.abandoned_bytes >= whole.usage.stored_bytes {
            let (key, request) = Request::new(keys::FLATTENINGS, self.volume.id);
            self.store.put(key, &request);
        }
        Ok(())
    }
}
