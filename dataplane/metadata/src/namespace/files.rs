//! The operations that change a file's bytes, each as one edit.

use millrace_core::{
    blob::Blob,
    ids::{GroupId, InodeId, WriterId},
    pool_map::Group,
};
use millrace_protocol::{
    error::{Error, Result, errno},
    inode::{Attr, Extent, MAX_FILE_BYTES},
    metadata::{CachedFile, Commit, MAX_BLOBS, MAX_PIECES, PAGE_EXTENTS, Tenure, Written},
};

use super::Namespace;
use crate::{
    catalog::{Catalog, compaction::is_wasteful, queues::List},
    keys,
    records::{Inode, Replacement},
};

/// The keys that a commit may add to groups' lists and repair lists; its other writes take the rest of a batch.
const MAX_LIST_ENTRIES: usize = 768;

pub(super) fn end_of(offset: u64, len: u64) -> Result<u64> {
    offset.checked_add(len).filter(|&end| end <= MAX_FILE_BYTES).ok_or(Error::Errno(libc::EFBIG))
}

impl Namespace {
    /// An edit that changes what the file reads as, held to the quota.
    pub(super) async fn rewrite(
        &mut self,
        inode: &mut Inode,
        size: u64,
        replacements: Vec<Replacement>,
    ) -> Result<()> {
        let before = inode.attr;
        inode.attr.size = size;
        inode.attr.data_version += 1;
        inode.attr.touch(self.now);
        let file = CachedFile { inode: inode.attr.id, data_version: inode.attr.data_version };
        let replaced = replacements.iter().map(|replaced| replaced.start..replaced.end);
        // Other mounts must hear of a growth even if it replaces nothing.
        let last_byte = (size > before.size).then(|| size - 1..size);
        self.edited = Some((file, replaced.chain(last_byte).collect()));
        self.edit(inode, replacements).await?;
        // A pending edit has yet to free what it displaces, so count no more than the file can hold.
        let unfreed = inode.attr.stored_bytes.saturating_sub(size);
        let usage = self.usage().await?;
        let grew = inode.attr.stored_bytes - unfreed > before.stored_bytes;
        if grew && usage.quota_bytes.is_some_and(|quota| usage.stored_bytes - unfreed > quota) {
            return errno(libc::ENOSPC);
        }
        if grew { self.check_room() } else { Ok(()) }
    }

    /// Nothing here may fail with `Errno`, which has the blobs deleted: they may not be the caller's.
    async fn check_commit(&mut self, writer: WriterId, commit: &Commit) -> Result<()> {
        let invalid = |reason: &str| Err(Error::Invalid(format!("the commit {reason}")));
        if commit.pieces.len() > MAX_PIECES || commit.blobs.len() > MAX_BLOBS {
            return invalid("is too large");
        }
        let entries = |Written { blob, missing, .. }: &Written| blob.groups().len() + missing.len();
        if commit.blobs.iter().map(entries).sum::<usize>() > MAX_LIST_ENTRIES {
            return invalid("is too large");
        }
        for (position, Written { blob, missing, generations, holders }) in commit.blobs.iter().enumerate() {
            let is_newer =
                generations.iter().zip(blob.generations(&self.map)).any(|(theirs, ours)| *theirs > ours);
            if !blob.fits(&self.map)
                || is_newer
                || holders.iter().any(|target| self.map.target(*target).is_none())
            {
                self.map = Catalog { engine: self.store.engine.clone() }.map().await?;
            }
            let leased = (blob.id.volume, blob.id.incarnation, blob.id.writer)
                == (self.volume.id, self.map.pool.incarnation, writer);
            let repeated = commit.blobs[..position].iter().any(|other| other.blob.id == blob.id);
            if !leased || repeated || self.store.get::<Blob>(&self.keys.blob(blob.id)).await?.is_some() {
                return invalid("names a blob that is not a new one of this session");
            }
            let width = blob.layout.protection.width();
            if !blob.fits(&self.map)
                || blob.layout.protection.parity() != self.volume.spec.layout.protection.parity()
                || holders.len() > blob.groups().len() * usize::from(width)
                || holders.iter().any(|target| self.map.target(*target).is_none())
                || missing.len()
                    > blob.stripe_count() as usize * usize::from(blob.layout.protection.write_slack())
                || missing.iter().any(|shard| {
                    shard.blob != blob.id || shard.stripe >= blob.stripe_count() || shard.index >= width
                })
            {
                return invalid("describes an impossible blob");
            }
        }
        let within = |extent: &Extent| {
            let blob = commit.blobs.iter().find(|written| written.blob.id == extent.blob);
            extent.len > 0
                && blob
                    .is_some_and(|written| extent.blob_offset.saturating_add(extent.len) <= written.blob.len)
        };
        if commit.pieces.iter().all(|piece| within(&piece.extent)) {
            Ok(())
        } else {
            invalid("has a piece outside its blobs")
        }
    }

    fn is_narrow(&self, blob: &Blob) -> bool {
        blob.layout.protection != self.volume.spec.layout.protection
    }

    /// A move copies only the blobs that its group had when it began, so none may be added after that.
    async fn record(&mut self, Written { blob, missing, generations, .. }: &Written) -> Result<()> {
        let is_open = |id: &GroupId| self.map.group(*id).is_some_and(Group::is_open);
        if *generations != blob.generations(&self.map) || !blob.groups().iter().all(is_open) {
            return Err(Error::Moved);
        }
        self.store.assume(keys::FENCE.to_vec(), &self.map.fence()).await?;
        self.store.put(self.keys.blob(blob.id), blob);
        if self.is_narrow(blob) {
            self.store.put(keys::narrow(blob), &blob.id);
        }
        let lacking = missing.iter().filter_map(|shard| blob.target(&self.map, shard.stripe, shard.index));
        for list in blob.groups().iter().copied().map(List::Group).chain(lacking.map(List::Repairs)) {
            self.store.put(list.key(blob.id), &blob.id);
        }
        Ok(())
    }

    pub(super) async fn commit(&mut self, tenure: Tenure, commit: &Commit) -> Result<Attr> {
        self.check_commit(tenure.writer, commit).await?;
        let mut inode = self.finished(commit.inode).await?;
        match commit.ownership {
            _ if commit.pieces.is_empty() => {}
            None => self.check_unheld(&inode)?,
            Some(token) if token == inode.attr.ownership.token => {}
            Some(_) => return errno(libc::ESTALE),
        }
        if let Some(since) = commit.unchanged_since {
            let changed = self.history.by_others(&inode.attr, since, tenure.session);
            let mut written = commit.pieces.iter().map(|piece| piece.extent);
            if written
                .any(|extent| changed.overlaps(&(extent.offset..extent.offset.saturating_add(extent.len))))
            {
                return errno(libc::EAGAIN);
            }
        }
        for written in &commit.blobs {
            if commit.pieces.iter().any(|piece| piece.extent.blob == written.blob.id) {
                self.record(written).await?;
            } else {
                self.discard(written.blob.clone(), written.holders.clone());
            }
        }
        if commit.pieces.is_empty() {
            return Ok(inode.attr);
        }
        let mut size = inode.attr.size;
        let mut replacements = Vec::new();
        for piece in &commit.pieces {
            let offset = if piece.append { size } else { piece.extent.offset };
            size = size.max(end_of(offset, piece.extent.len)?);
            replacements.push(Extent { offset, ..piece.extent }.into());
        }
        let Some(replaces) = &commit.replaces else {
            if commit.ownership.is_some() {
                // The file has had these bytes, and has been charged for them, since they were synced.
                self.unreserve(&mut inode, commit.pieces.iter().map(|piece| piece.extent.len).sum()).await?;
                self.edit(&mut inode, replacements).await?;
            } else {
                self.rewrite(&mut inode, size, replacements).await?;
            }
            let mut blobs = commit.blobs.iter().map(|written| &written.blob);
            // A small file in one piece is as compact as it can be.
            let has_several = inode.attr.extents > 1;
            if blobs.any(|blob| self.is_narrow(blob) || (has_several && is_wasteful(blob, blob.len))) {
                self.note_for_compaction(&inode);
            }
            return Ok(inode.attr);
        };
        let is_in_use = self.volume.spec.tiers.archive_after_s.is_none_or(|after_s| inode.idle_s() < after_s);
        let is_archiving = commit.blobs.iter().any(|written| written.blob.is_archived());
        if size != inode.attr.size
            || (is_in_use && is_archiving)
            || !self.is_in_place(&inode, &replacements, replaces).await?
        {
            return errno(libc::EAGAIN);
        }
        self.edit(&mut inode, replacements).await?;
        Ok(inode.attr)
    }

    /// Whether the ranges that a rewrite covers hold exactly the extents that it read.
    async fn is_in_place(&mut self, inode: &Inode, rewrite: &[Replacement], read: &[Extent]) -> Result<bool> {
        let mut current = Vec::new();
        for run in rewrite.chunk_by(|a, b| a.end == b.start) {
            let start = run[0].start;
            let end = run[run.len() - 1].end;
            let found = self.extents(inode, start, end, PAGE_EXTENTS + 1).await?;
            current.extend(found.iter().filter_map(|extent| extent.clip(start, end)));
            if current.len() > PAGE_EXTENTS {
                return Ok(false);
            }
        }
        Ok(current == read)
    }

    /// Nothing is reserved, since nothing is ever written in place; a range that cannot fit is refused.
    pub(super) async fn allocate(
        &mut self,
        id: InodeId,
        offset: u64,
        len: u64,
        punch: bool,
        keep_size: bool,
    ) -> Result<Attr> {
        let mut inode = self.settled(id).await?;
        let end = end_of(offset, len)?;
        let usage = self.usage().await?;
        let needed = len.saturating_sub(inode.attr.stored_bytes);
        if !punch
            && needed > 0
            && usage.quota_bytes.is_some_and(|quota| usage.stored_bytes.saturating_add(needed) > quota)
        {
            return errno(libc::ENOSPC);
        }
        let size = if keep_size { inode.attr.size } else { inode.attr.size.max(end) };
        if punch || size != inode.attr.size {
            self.rewrite(
                &mut inode,
                size,
                punch.then(|| Replacement::hole(offset, end)).into_iter().collect(),
            )
            .await?;
        }
        Ok(inode.attr)
    }

    pub(super) async fn copy(
        &mut self,
        (source, from): (InodeId, u64),
        (id, to): (InodeId, u64),
        len: u64,
    ) -> Result<(u64, Attr)> {
        let source = self.settled(source).await?;
        let mut inode = self.settled(id).await?;
        let mut end = from.saturating_add(len).min(source.attr.size);
        if from >= end {
            return Ok((0, inode.attr));
        }
        let extents = self.extents(&source, from, end, PAGE_EXTENTS).await?;
        end = extents.get(PAGE_EXTENTS - 1).map_or(end, |last| last.end().min(end));
        self.check_gaps(&source, &extents, from..end).await?;
        let copied_end = end_of(to, end - from)?;
        let shared = extents.iter().filter_map(|extent| extent.clip(from, end));
        let shared = shared.map(|extent| Extent { offset: to + (extent.offset - from), ..extent }.into());
        let replacements = std::iter::once(Replacement::hole(to, copied_end)).chain(shared).collect();
        let size = inode.attr.size.max(copied_end);
        self.rewrite(&mut inode, size, replacements).await?;
        Ok((end - from, inode.attr))
    }
}
