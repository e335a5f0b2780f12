//! Telling a sparse file's holes from extents that the engine has lost.
//!
//! No record says where a hole is, so a gap between two extents is proved to be a hole by counting: if the engine has
//! as many extents as the inode says, none is lost. To count a long map for each page that is read would take quadratic
//! time, so the owner remembers the holes that a count has proved, and keeps them up to date as it edits the map.
//!
//! The invariant is that a remembered hole is a true hole. It is always safe to remember less, since a gap that is not
//! remembered only causes a new count. The cost is about 30 bytes of memory for each hole of the last [`MAX_FILES`]
//! long sparse files that were read.

use std::{collections::BTreeSet, num::NonZeroUsize, ops::Range};

use lru::LruCache;
use millrace_core::ids::InodeId;
use millrace_protocol::{
    error::{Error, Result},
    inode::Extent,
    metadata::PAGE_EXTENTS,
};
use rangemap::RangeSet;

use super::Namespace;
use crate::records::Inode;

const MAX_FILES: NonZeroUsize = NonZeroUsize::new(256).expect("not zero");
const COUNTED_AT_ONCE: usize = 4096;

/// The holes of the files whose maps are longer than a page and have been counted.
pub(super) struct ProvenHoles {
    files: LruCache<InodeId, RangeSet<u64>>,
    /// The files in which the call in hand has made holes. Those holes are not real if the call is rolled back.
    punched: BTreeSet<InodeId>,
}

impl ProvenHoles {
    pub fn new() -> Self {
        Self { files: LruCache::new(MAX_FILES), punched: BTreeSet::new() }
    }

    /// Notes that an extent now maps its range.
    pub fn fill(&mut self, inode: InodeId, extent: &Extent) {
        if let Some(holes) = self.files.peek_mut(&inode) {
            remove(holes, extent);
        }
    }

    /// Notes that an extent has been taken out of the map.
    pub fn punch(&mut self, inode: InodeId, extent: &Extent) {
        self.punched.insert(inode);
        if let Some(holes) = self.files.peek_mut(&inode)
            && extent.len > 0
        {
            holes.insert(extent.offset..extent.end());
        }
    }

    /// Notes that the edits so far can no longer be rolled back.
    pub fn keep(&mut self) {
        self.punched.clear();
    }

    pub fn roll_back(&mut self) {
        while let Some(inode) = self.punched.pop_first() {
            self.files.pop(&inode);
        }
    }

    pub fn forget(&mut self, inode: InodeId) {
        self.files.pop(&inode);
    }

    pub fn retain(&mut self, is_kept: impl Fn(InodeId) -> bool) {
        for inode in
            Vec::from_iter(self.files.iter().map(|(inode, _)| *inode).filter(|inode| !is_kept(*inode)))
        {
            self.forget(inode);
        }
    }

    fn cover(&mut self, inode: InodeId, gaps: &[Range<u64>]) -> bool {
        self.files.get(&inode).is_some_and(|holes| gaps.iter().all(|gap| holes.gaps(gap).next().is_none()))
    }
}

/// `RangeSet` panics on an empty range.
fn remove(holes: &mut RangeSet<u64>, extent: &Extent) {
    if extent.len > 0 {
        holes.remove(extent.offset..extent.end());
    }
}

/// The parts of `range` that none of the extents maps. The extents are in order.
fn gaps(extents: &[Extent], range: Range<u64>) -> Vec<Range<u64>> {
    let mut gaps = Vec::new();
    let mut covered = range.start;
    for extent in extents {
        gaps.push(covered..extent.offset.min(range.end));
        covered = covered.max(extent.end());
    }
    gaps.push(covered..range.end);
    gaps.retain(|gap| !gap.is_empty());
    gaps
}

impl Namespace {
    /// Fails unless the gaps between `extents`, which are all that were found in `range`, are holes.
    pub(super) async fn check_gaps(
        &mut self,
        inode: &Inode,
        extents: &[Extent],
        range: Range<u64>,
    ) -> Result<()> {
        let gaps = gaps(extents, range);
        if gaps.is_empty() || self.holes.cover(inode.attr.id, &gaps) {
            return Ok(());
        }
        let holes = self.count_extents(inode).await?;
        if inode.attr.extents > PAGE_EXTENTS as u64 {
            self.holes.files.put(inode.attr.id, holes);
        }
        Ok(())
    }

    /// Returns the holes of a file that has a gap, or an error if the engine lacks any of the file's extents.
    async fn count_extents(&mut self, inode: &Inode) -> Result<RangeSet<u64>> {
        let missing = || Error::Damaged(format!("inode {} lacks some of its extents", inode.attr.id));
        if inode.attr.stored_bytes == inode.attr.size {
            return Err(missing());
        }
        let mut holes = RangeSet::new();
        holes.insert(0..u64::MAX);
        let mut count = 0;
        let mut offset = 0;
        while count < inode.attr.extents {
            let page = self.extents(inode, offset, u64::MAX, COUNTED_AT_ONCE).await?;
            offset = page.last().ok_or_else(missing)?.end();
            count += page.len() as u64;
            for extent in &page {
                remove(&mut holes, extent);
            }
        }
        Ok(holes)
    }
}

#[cfg(test)]
mod tests {
    use millrace_core::ids::{BlobId, VolumeId, WriterId};

    use super::*;

    #[test]
    fn a_hole_that_is_rolled_back_is_forgotten_and_other_files_keep_theirs() {
        let blob = BlobId { volume: VolumeId(1), incarnation: 1, writer: WriterId(1), serial: 1 };
        let extent = Extent { offset: 10, len: 10, blob, blob_offset: 0 };
        let range = std::slice::from_ref(&(10..20));
        let mut holes = ProvenHoles::new();
        for inode in [InodeId(1), InodeId(2)] {
            holes.files.put(inode, RangeSet::new());
        }
        holes.punch(InodeId(1), &extent);
        holes.keep();
        holes.punch(InodeId(2), &extent);
        assert!(holes.cover(InodeId(2), range));

        holes.roll_back();
        assert!(holes.cover(InodeId(1), range) && !holes.cover(InodeId(2), range));
        holes.fill(InodeId(1), &extent);
        assert!(!holes.cover(InodeId(1), range));
    }
}
