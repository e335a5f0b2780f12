//! Reading a snapshot by its maps, as a backup does.

use std::{collections::BTreeSet, ops::Range};

use bytes::Bytes;
use millrace_core::ids::{InodeId, VolumeId};
use millrace_protocol::metadata::{ChangedInodes, Page, Query};

use super::{Context, FileSystem, extents::fetch};
use crate::error::Result;

impl FileSystem {
    /// The page of a file's map that begins at an offset.
    pub async fn map(&self, inode: InodeId, offset: u64) -> Result<Page> {
        self.query(&mut Context::default(), Query::Map { inode, offset }).await
    }

    /// Reads a range that a page of a snapshot's map describes.
    pub async fn read_mapped(&self, page: &Page, range: Range<u64>) -> Result<Vec<Bytes>> {
        fetch(&self.pool, page, range.start, range.end).await
    }

    /// The inodes that an earlier snapshot has, and that this one has changed or lacks. It fails as
    /// [`Query::ChangedSince`] does.
    pub async fn changed_since(&self, earlier: VolumeId, taken_s: u64) -> Result<BTreeSet<InodeId>> {
        let mut changed = BTreeSet::new();
        let mut cursor = Some(Default::default());
        while let Some(from) = cursor {
            let ChangedInodes { inodes, next } =
                self.query(&mut Context::default(), Query::ChangedSince { earlier, taken_s, from }).await?;
            changed.extend(inodes);
            cursor = next;
        }
        Ok(changed)
    }
}
