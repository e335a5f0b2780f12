//! The operations besides commits that change a file's bytes, and the accounting that they share with commits. Each
//! is one edit.

use millrace_core::ids::InodeId;
use millrace_protocol::{
    error::{Error, Result, errno},
    inode::{Attr, Extent, MAX_FILE_BYTES},
    metadata::{Allocation, CachedFile, PAGE_EXTENTS},
};

use super::{Edited, Namespace, exceeds_quota};
use crate::records::{Inode, Replacement};

/// Whether the quota and the engine have room for a change.
#[must_use]
pub(super) enum Room {
    Enough,
    /// The change must be rolled back.
    Lacking,
}

#[derive(Clone, Copy)]
pub(super) struct FileOffset {
    pub inode: InodeId,
    pub offset: u64,
}

/// Where a range ends. It fails with EFBIG if no file can reach that far.
pub(super) fn end_of(offset: u64, len: u64) -> Result<u64> {
    offset.checked_add(len).filter(|&end| end <= MAX_FILE_BYTES).ok_or(Error::Errno(libc::EFBIG))
}

impl Namespace {
    /// Makes an edit that changes what the file reads as, or fails with ENOSPC.
    pub(super) async fn change_bytes(
        &mut self,
        inode: &mut Inode,
        size: u64,
        replacements: Vec<Replacement>,
    ) -> Result<()> {
        match self.try_change_bytes(inode, size, replacements).await? {
            Room::Enough => Ok(()),
            Room::Lacking => errno(libc::ENOSPC),
        }
    }

    /// Makes an edit that changes what the file reads as, and says whether there was room for it.
    pub(super) async fn try_change_bytes(
        &mut self,
        inode: &mut Inode,
        size: u64,
        replacements: Vec<Replacement>,
    ) -> Result<Room> {
        let before = inode.attr;
        inode.attr.size = size;
        inode.attr.data_version += 1;
        inode.attr.touch(self.now);

        let file = CachedFile { inode: inode.attr.id, data_version: inode.attr.data_version };
        let replaced = replacements.iter().map(|replaced| replaced.start..replaced.end);
        // Other mounts must hear of a growth even if it replaces nothing.
        let last_byte = (size > before.size).then(|| size - 1..size);
        self.edited = Some(Edited { file, ranges: replaced.chain(last_byte).collect() });
        self.edit(inode, replacements).await?;

        // A pending edit has yet to free what it displaces, so count no more than the file's size.
        let unfreed = inode.attr.stored_bytes.saturating_sub(size);
        let usage = self.usage().await?;
        let grew = inode.attr.stored_bytes - unfreed > before.stored_bytes;
        let stored_bytes = usage.stored_bytes.saturating_sub(unfreed);
        if grew && (exceeds_quota(usage, stored_bytes) || self.check_room().is_err()) {
            return Ok(Room::Lacking);
        }
        if grew && self.has_outgrown_a_quota(unfreed).await? {
            return Ok(Room::Lacking);
        }
        Ok(Room::Enough)
    }

    /// Extends a file or punches a hole in it. It refuses a range that cannot fit in the quota, but reserves nothing,
    /// since nothing is ever written in place.
    pub(super) async fn allocate(&mut self, id: InodeId, allocation: Allocation) -> Result<Attr> {
        let Allocation { offset, len, punch, keep_size } = allocation;
        let mut inode = self.settled(id).await?;
        let end = end_of(offset, len)?;

        let usage = self.usage().await?;
        let needed = len.saturating_sub(inode.attr.stored_bytes);
        let exceeds_volumes = exceeds_quota(usage, usage.stored_bytes.saturating_add(needed));
        if !punch && needed > 0 && (exceeds_volumes || !self.folders_have_room(&inode, needed).await?) {
            return errno(libc::ENOSPC);
        }

        let size = if keep_size { inode.attr.size } else { inode.attr.size.max(end) };
        if punch {
            self.change_bytes(&mut inode, size, vec![Replacement::hole(offset, end)]).await?;
        } else if size != inode.attr.size {
            self.change_bytes(&mut inode, size, Vec::new()).await?;
        }
        Ok(inode.attr)
    }

    /// Makes one file share another's blobs, for at most a page of extents. Returns how many bytes that copied, and
    /// the destination's attributes.
    pub(super) async fn copy_range(
        &mut self,
        from: FileOffset,
        to: FileOffset,
        len: u64,
    ) -> Result<(u64, Attr)> {
        let source = self.settled(from.inode).await?;
        let mut destination = self.settled(to.inode).await?;
        let start = from.offset;
        let mut end = start.saturating_add(len).min(source.attr.size);
        if start >= end {
            return Ok((0, destination.attr));
        }

        let extents = self.extents(&source, start, end, PAGE_EXTENTS).await?;
        if let Some(last) = extents.get(PAGE_EXTENTS - 1) {
            end = end.min(last.end());
        }
        self.check_gaps(&source, &extents, start..end).await?;

        if !self.store.territory.is_home(from.inode) {
            for extent in &extents {
                self.forget_blob(extent.blob);
            }
        }

        let copied_end = end_of(to.offset, end - start)?;
        let mut replacements = vec![Replacement::hole(to.offset, copied_end)];
        for extent in extents.iter().filter_map(|extent| extent.clip(start, end)) {
            replacements.push(Extent { offset: to.offset + (extent.offset - start), ..extent }.into());
        }
        let size = destination.attr.size.max(copied_end);
        self.change_bytes(&mut destination, size, replacements).await?;
        Ok((end - start, destination.attr))
    }
}
