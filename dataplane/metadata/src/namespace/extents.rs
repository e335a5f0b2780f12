//! A file's map of extents, and the references that keep blobs alive.
//!
//! Every change to the map is an *edit*: a list of replacements. An edit can displace any number of
//! extents, so it may not fit one batch. What is left over is stored in the inode, and whatever touches
//! the map next finishes it first. An edit is therefore atomic from its first batch on, crash or not.
//!
//! A blob has one reference key for each inode that uses it, counting that inode's extents, pending ones
//! included. The batch that drops the last key also queues the blob for deletion, which happens unless a copy of
//! the volume has it too.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use millrace_core::{
    blob::Blob,
    ids::{BlobId, InodeId, TargetId},
};
use millrace_engine::Key;
use millrace_protocol::{
    error::{Error, Result, errno},
    inode::{Attr, Extent},
    metadata::{PAGE_EXTENTS, Page},
};

use super::{Namespace, territory::Keeper};
use crate::{
    catalog::compaction::Note,
    keys,
    records::{Garbage, Inode, Replacement},
};

/// How many extents one step of an edit may remove or add. Each costs at most five writes.
const STEP_EXTENTS: usize = 384;
/// Few edits are unfinished at once, so a part reads those of all to find its own.
const UNFINISHED_IN_ALL_PARTS: usize = 1 << 20;
/// The pages of a longer map are not kept, since they would push out the keys of many small files.
const MAX_KEPT_EXTENTS: u64 = 1 << 15;
/// How many extents are fetched first, since most ranges overlap no more.
const FEW_EXTENTS: usize = 4;

/// The inode that was found, provided that it is a regular file. Every error is an errno.
pub(super) fn regular_file(found: Option<Inode>) -> Result<Inode> {
    match found {
        None => errno(libc::ESTALE),
        Some(inode) if inode.attr.is_file() => Ok(inode),
        Some(inode) if inode.attr.is_directory() => errno(libc::EISDIR),
        Some(_) => errno(libc::EINVAL),
    }
}

/// Whether the file's whole map is one extent with no hole beside it. That extent's key follows from the size.
fn is_one_dense_extent(attr: &Attr) -> bool {
    attr.is_file() && attr.extents == 1 && attr.stored_bytes == attr.size && !attr.ownership.exists()
}

/// Passes over what is missing or damaged, which is for a call that asks for it alone to report.
pub(super) fn if_sound<T>(found: Result<Option<T>>) -> Result<Option<T>> {
    match found {
        Err(error @ Error::Unavailable(_)) => Err(error),
        found => Ok(found.ok().flatten()),
    }
}

impl Namespace {
    /// The first `limit` extents that overlap a range.
    pub(super) async fn extents(
        &mut self,
        inode: &Inode,
        start: u64,
        end: u64,
        limit: usize,
    ) -> Result<Vec<Extent>> {
        let limit = limit.min(inode.attr.extents as usize);
        if limit == 0 || start >= end {
            return Ok(Vec::new());
        }
        let range = keys::from(&self.keys.extents(inode.attr.id), start + 1);
        let mut found = self.scan_map(inode, range.clone(), limit.min(FEW_EXTENTS)).await?;
        if limit > FEW_EXTENTS && found.get(FEW_EXTENTS - 1).is_some_and(|(_, last)| last.end() < end) {
            found = self.scan_map(inode, range, limit).await?;
        }
        if found.iter().any(|(key, extent)| *key != self.extent_key(inode, extent)) {
            return Err(Error::Damaged(format!(
                "an extent of inode {} is under the wrong key",
                inode.attr.id
            )));
        }
        Ok(found.into_iter().map(|(_, extent)| extent).take_while(|extent| extent.offset < end).collect())
    }

    /// Scans a file's map. The pages of a very long map come from the engine. The few extents that an edit displaces
    /// need not.
    async fn scan_map(
        &mut self,
        inode: &Inode,
        range: Range<Key>,
        limit: usize,
    ) -> Result<Vec<(Key, Extent)>> {
        if limit > FEW_EXTENTS && inode.attr.extents > MAX_KEPT_EXTENTS {
            self.store.scan_afresh(range, limit).await
        } else {
            self.store.scan(range, limit).await
        }
    }

    /// A regular file with no edit pending. See `finish_edit` for when this may be called.
    pub(super) async fn finished(&mut self, id: InodeId) -> Result<Inode> {
        let mut inode = regular_file(self.find_inode(id).await?)?;
        self.finish_edit(&mut inode).await?;
        Ok(inode)
    }

    /// Does the rest of the file's pending edit. It must come before an operation's own writes, because it is kept
    /// even if the operation then fails.
    pub(super) async fn finish_edit(&mut self, inode: &mut Inode) -> Result<()> {
        while !inode.pending.is_empty() {
            self.advance(inode).await?;
            self.store.keep().await?;
        }
        Ok(())
    }

    /// A regular file with no edit pending, and with all of its bytes in the pool.
    pub(super) async fn settled(&mut self, id: InodeId) -> Result<Inode> {
        let inode = self.finished(id).await?;
        self.check_in_pool(&inode)?;
        Ok(inode)
    }

    /// A page of a file's map from an offset on, with the records of its blobs.
    pub(super) async fn page(&mut self, id: InodeId, offset: u64) -> Result<Page> {
        let inode = self.settled(id).await?;
        let extents = match self.dense_extent(&inode).await? {
            Some(extent) if offset < extent.end() => vec![extent],
            _ => self.extents(&inode, offset, inode.attr.size, PAGE_EXTENTS).await?,
        };
        self.store.prefetch(extents.iter().map(|extent| self.keys.blob(extent.blob)).collect()).await?;
        let mut blobs = BTreeMap::new();
        for extent in &extents {
            blobs.insert(extent.blob, self.blob(extent.blob).await?);
        }
        let end = extents.get(PAGE_EXTENTS - 1).map_or(u64::MAX, Extent::end);
        self.check_gaps(&inode, &extents, offset..end.min(inode.attr.size)).await?;
        Ok(Page { attr: inode.attr, extents, blobs: blobs.into_values().collect(), end })
    }

    /// The whole maps of those files that are one dense extent each, in order. It skips every other inode and any
    /// that is damaged, writes nothing, and fails only with `Unavailable`. They share their reads of the engine.
    pub(super) async fn small_pages(&mut self, attrs: &[Attr]) -> Result<Vec<Page>> {
        let small: Vec<&Attr> = attrs.iter().filter(|attr| is_one_dense_extent(attr)).collect();
        let wanted = small.iter().flat_map(|attr| [self.keys.inode(attr.id), self.dense_extent_key(attr)]);
        if_sound(self.store.prefetch(wanted.collect()).await.map(Some))?;

        let mut mapped = Vec::new();
        for attr in small {
            if let Some(inode) = if_sound(self.find_inode(attr.id).await)?
                && let Some(extent) = if_sound(self.dense_extent(&inode).await)?
            {
                mapped.push((inode.attr, extent));
            }
        }
        let wanted = mapped.iter().map(|(_, extent)| self.keys.blob(extent.blob));
        if_sound(self.store.prefetch(wanted.collect()).await.map(Some))?;

        let mut pages = Vec::new();
        for (attr, extent) in mapped {
            if let Some(blob) = if_sound(self.store.get(&self.keys.blob(extent.blob)).await)? {
                pages.push(Page { attr, extents: vec![extent], blobs: vec![blob], end: u64::MAX });
            }
        }
        Ok(pages)
    }

    /// The extent that is the file's whole map, found with no scan. It is `None` if the map has another shape, or is
    /// not what the inode says.
    async fn dense_extent(&mut self, inode: &Inode) -> Result<Option<Extent>> {
        if !is_one_dense_extent(&inode.attr) || !inode.pending.is_empty() {
            return Ok(None);
        }
        let found = self.store.get::<Extent>(&self.dense_extent_key(&inode.attr)).await?;
        Ok(found.filter(|extent| extent.offset == 0 && extent.len == inode.attr.size))
    }

    fn dense_extent_key(&self, attr: &Attr) -> Vec<u8> {
        keys::with(&self.keys.extents(attr.id), attr.size)
    }

    /// Has the manager see whether the file's blobs are worth rewriting.
    pub(super) fn note_for_compaction(&mut self, inode: &Inode) {
        let note =
            Note { volume: self.volume.id, inode: inode.attr.id, data_version: inode.attr.data_version };
        self.store.put(note.key(), &note);
    }

    pub(super) async fn blob(&mut self, id: BlobId) -> Result<Blob> {
        self.store
            .get(&self.keys.blob(id))
            .await?
            .ok_or_else(|| Error::Damaged(format!("blob {id} has no record")))
    }

    /// Begins an edit of a file that has none pending, and saves the inode.
    pub(super) async fn edit(&mut self, inode: &mut Inode, replacements: Vec<Replacement>) -> Result<()> {
        debug_assert!(inode.pending.is_empty(), "an edit would overwrite the rest of an earlier one");
        let mut added = 0;
        for extent in replacements.iter().filter_map(|replacement| replacement.with) {
            self.refer(inode.attr.id, extent.blob, 1).await?;
            added += extent.len;
        }
        inode.attr.stored_bytes += added;
        self.account_bytes(inode, added as i64).await?;

        inode.pending = replacements;
        self.step(inode).await?;
        if !inode.pending.is_empty() {
            self.store.put(self.keys.unfinished_edit(inode.attr.id), &inode.attr.id);
            self.has_unfinished = true;
        }
        Ok(())
    }

    /// Does one more step of the file's pending edit, and saves the inode.
    pub(super) async fn advance(&mut self, inode: &mut Inode) -> Result<()> {
        self.step(inode).await?;
        if inode.pending.is_empty() {
            self.store.delete(self.keys.unfinished_edit(inode.attr.id));
        }
        Ok(())
    }

    /// Does one step of any file's pending edit, and returns whether there may be more to do.
    pub(super) async fn advance_unfinished(&mut self) -> Result<bool> {
        if self.has_unfinished {
            let limit = if self.store.territory.is_split() { UNFINISHED_IN_ALL_PARTS } else { 1 };
            let unfinished = self.store.scan::<InodeId>(keys::under(&self.keys.unfinished()), limit).await?;
            match unfinished.into_iter().find(|(_, id)| self.store.territory.is_home(*id)) {
                Some((_, id)) => {
                    let mut inode = self.inode(id).await?;
                    self.advance(&mut inode).await?;
                    self.store.keep().await?;
                }
                None => self.has_unfinished = false,
            }
        }
        Ok(self.has_unfinished)
    }

    /// Applies as much of the pending edit as fits one step, and saves the inode.
    async fn step(&mut self, inode: &mut Inode) -> Result<()> {
        let mut allowance = STEP_EXTENTS;
        let mut done = 0;
        let mut freed = 0;
        while let Some(&Replacement { start, end, with }) = inode.pending.get(done).filter(|_| allowance > 0)
        {
            let displaced = self.extents(inode, start, end, allowance).await?;
            allowance -= displaced.len();
            for old in displaced {
                freed += self.unmap_within(inode, old, start..end).await?;
            }
            // With the allowance used up, the range may hold more; the next step looks again.
            if allowance > 0 {
                if let Some(extent) = &with {
                    self.map_extent(inode, extent);
                }
                allowance -= 1;
                done += 1;
            }
        }

        // A file that is now one new extent has left no blob partly used.
        let is_replaced =
            inode.attr.extents == 1 && matches!(inode.pending[..done], [only] if only.with.is_some());
        inode.pending.drain(..done);
        inode.attr.stored_bytes -= freed;
        if freed > 0 && inode.attr.extents > 0 && inode.attr.links > 0 && !is_replaced {
            self.note_for_compaction(inode);
        }
        self.save(inode);
        self.account_bytes(inode, -(freed as i64)).await?;
        Ok(())
    }

    /// Unmaps the part of an extent that is within a range, and returns how many bytes that is.
    async fn unmap_within(&mut self, inode: &mut Inode, old: Extent, range: Range<u64>) -> Result<u64> {
        self.store.delete(self.extent_key(inode, &old));
        self.holes.punch(inode.attr.id, &old);
        inode.attr.extents -= 1;

        let mut freed = old.len;
        let mut references = -1;
        for kept in [old.clip(0, range.start), old.clip(range.end, u64::MAX)].into_iter().flatten() {
            self.map_extent(inode, &kept);
            freed -= kept.len;
            references += 1;
        }
        self.refer(inode.attr.id, old.blob, references).await?;
        Ok(freed)
    }

    fn extent_key(&self, inode: &Inode, extent: &Extent) -> Vec<u8> {
        keys::with(&self.keys.extents(inode.attr.id), extent.end())
    }

    fn map_extent(&mut self, inode: &mut Inode, extent: &Extent) {
        self.store.put(self.extent_key(inode, extent), extent);
        self.holes.fill(inode.attr.id, extent);
        inode.attr.extents += 1;
    }

    /// Changes how many of an inode's extents refer to a blob. A blob that loses its last reference becomes
    /// garbage.
    async fn refer(&mut self, inode: InodeId, blob: BlobId, change: i64) -> Result<()> {
        let references = self.keys.references(blob);
        let key = keys::with(&references, inode.0);
        let count = self.store.get::<u64>(&key).await?.unwrap_or(0).checked_add_signed(change);
        let count = count.ok_or_else(|| Error::Damaged(format!("blob {blob} has too few references")))?;
        if count > 0 {
            self.store.put(key, &count);
            return Ok(());
        }

        self.store.delete(key);
        if !self.store.territory.is_home(inode) {
            self.forget_blob(blob);
        }
        let mut other = self.store.scan::<u64>(keys::under(&references), 1).await?.pop().map(|(key, _)| key);
        if other.is_none() && self.store.territory.is_split() {
            // Other parts can pass the blob on among themselves, which this one does not hear of.
            other = self.store.first_at_once(keys::under(&references)).await?;
        }
        let Some(other) = other else {
            let record = self.blob(blob).await?;
            return self.give_up(record).await;
        };
        self.note_thinned_blob(blob);
        // The other file's part may be letting the blob go at this moment, and see this reference still there.
        if self.store.territory.keeper(&other) != Keeper::Own || !self.store.territory.is_home(inode) {
            self.store.put(self.keys.let_go(blob, inode), &blob);
        }
        Ok(())
    }

    /// Removes the record of a blob that no file refers to, and queues its deletion.
    pub(super) async fn give_up(&mut self, blob: Blob) -> Result<()> {
        self.store.delete(self.keys.blob(blob.id));
        if let Some(key) = self.keys.borrowed(blob.id) {
            self.store.delete(key);
        }
        self.note_given_up(&blob).await?;
        // A move that ends before the garbage is sorted leaves the blob on its old target.
        let targets = blob.targets(&self.map);
        self.discard(blob, targets);
        Ok(())
    }

    /// Queues the deletion of a blob that has no record. `targets` are those that may have its shards.
    pub(super) fn discard(&mut self, blob: Blob, targets: BTreeSet<TargetId>) {
        self.store.put(self.keys.garbage(blob.id), &Garbage { blob, targets });
    }
}
