//! Giving a Dataset's file the blobs of another volume's, with no help from that volume's owner.
//!
//! The batch is guarded on a record that keeps each blob alive, so none is gained after it has been let go.

use millrace_core::{blob::Blob, ids::BlobId};
use millrace_engine::{Key, Value};
use millrace_protocol::{
    error::{Error, Result, errno},
    inode::{Attr, Extent},
    metadata::FileVersion,
};

use super::{
    Namespace,
    files::{FileOffset, end_of},
};
use crate::{keys, layers::Layers, records::Inode};

/// A range in more pieces than this is better copied.
const MAX_EXTENTS: usize = 16;

impl Namespace {
    /// The extents of a range that has no holes. Whatever a file maps while it has one version is that version's.
    async fn lent_extents(layers: &Layers, source: FileVersion, start: u64, end: u64) -> Result<Vec<Extent>> {
        let lender = keys::namespace(source.volume);
        let check = async || match layers.record::<Inode>(&lender.inode(source.inode)).await? {
            Some(inode) if inode.attr.data_version != source.data_version || !inode.pending.is_empty() => {
                errno(libc::EXDEV)
            }
            Some(inode) if inode.attr.ownership.exists() => {
                Err(Error::LocallyOwned { node: inode.tiering.node, is_draining: true })
            }
            Some(_) => Ok(()),
            None => errno(libc::EXDEV),
        };

        // The lender's owner may change the file at any time, so its version is checked on both sides of the scan.
        check().await?;
        let found = layers
            .records::<Extent>(keys::from(&lender.extents(source.inode), start + 1), MAX_EXTENTS)
            .await?;
        check().await?;
        let extents: Vec<Extent> = found.iter().filter_map(|(_, extent)| extent.clip(start, end)).collect();
        if extents.iter().map(|extent| extent.len).sum::<u64>() == end - start {
            Ok(extents)
        } else {
            errno(libc::EXDEV)
        }
    }

    /// A record by which some volume has a blob: the one that it was written to, or else any other.
    async fn keeper_of(&self, blob: BlobId) -> Result<Option<(Key, Value)>> {
        let home = keys::namespace(blob.volume).blob(blob);
        let scans = [(keys::under(&home), 1), (keys::under(&keys::with_blob(keys::BORROWED, blob)), 1)];
        Ok(self.store.engine.scan_many(&scans).await?.into_iter().flatten().next())
    }

    /// Appends a range of another volume's file. It fails with EXDEV if the bytes must be copied instead.
    pub(super) async fn borrow(
        &mut self,
        source: FileVersion,
        from: u64,
        destination: FileOffset,
        len: u64,
    ) -> Result<Attr> {
        let FileOffset { inode: id, offset: to } = destination;
        let mut inode = self.settled(id).await?;
        if source.volume == self.volume.id || !self.volume.spec.is_dataset || to != inode.attr.size {
            return errno(libc::EXDEV);
        }

        let size = end_of(to, len)?;
        let lender = self.catalog.layers(source.volume).await?;
        let mut extents = Self::lent_extents(&lender, source, from, end_of(from, len)?).await?;
        for extent in &mut extents {
            extent.offset = to + (extent.offset - from);
            let key = keys::namespace(source.volume).blob(extent.blob);
            let blob = lender.record::<Blob>(&key).await?;
            let fits = |blob: &Blob| {
                !blob.is_archived() && blob.layout.protection == self.volume.spec.layout.protection
            };
            let blob = blob.filter(fits).ok_or(Error::Errno(libc::EXDEV))?;
            let (key, value) = self.keeper_of(blob.id).await?.ok_or(Error::Errno(libc::EXDEV))?;
            self.store.assume_stored(key, value);
            self.store.put(self.keys.blob(blob.id), &blob);
            if let Some(key) = self.keys.borrowed(blob.id) {
                self.store.put(key, &blob);
            }
        }

        // A large file arrives in many steps, and should not cost an extent for each.
        let last = self.store.get::<Extent>(&keys::with(&self.keys.extents(id), to)).await?;
        if let (Some(last), Some(first)) = (last, extents.first_mut())
            && last.blob == first.blob
            && last.blob_offset + last.len == first.blob_offset
        {
            *first = Extent { len: last.len + first.len, ..last };
        }
        self.change_bytes(&mut inode, size, extents.into_iter().map(Into::into).collect()).await?;
        Ok(inode.attr)
    }
}
