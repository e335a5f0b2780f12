//! Committing a mapping's pages when another mount has written to them since the kernel read them.
//!
//! The pages are read afresh, given only the bytes that the mapping changed, and committed if they are still as
//! they were read. Of mounts that race for a page, one always wins.

use std::{collections::BTreeMap, sync::Arc};

use millrace_admin::backoff::Backoff;

use crate::{
    error::{Conflict, Error, Result, Unwritable},
    fs::{
        FileSystem,
        commit::{Terms, add_piece},
        extents::fetch,
        state::{BLOCK_BYTES, Dirty, OpenFile},
    },
};

/// A file's present bytes, by the offset of each block. One that the file ends in is short.
type Blocks = BTreeMap<u64, Vec<u8>>;

/// Gives `current` the bytes in which `ours` differs from `original`. The error is the first byte that both sides
/// have changed, to different values.
fn merge(original: &[u8], ours: &[u8], current: &mut [u8]) -> std::result::Result<(), usize> {
    for (at, ((original, ours), current)) in original.iter().zip(ours).zip(current).enumerate() {
        if ours != original {
            if current != original && current != ours {
                return Err(at);
            }
            *current = *ours;
        }
    }
    Ok(())
}

/// Merges written-back pages into the file's blocks, and returns the blocks that have changed.
fn apply(dirty: &[Dirty], before: &Blocks) -> std::result::Result<Blocks, Conflict> {
    let mut blocks = before.clone();
    for Dirty { offset, bytes, original, is_trusted, .. } in dirty {
        let offsets = (*offset..).step_by(BLOCK_BYTES as usize);
        let pairs = bytes.chunks(BLOCK_BYTES as usize).zip(original.bytes.chunks(BLOCK_BYTES as usize));
        for ((offset, (ours, original)), version) in offsets.zip(pairs).zip(&original.versions) {
            // What another mount has truncated away stays away.
            let Some(current) = blocks.get_mut(&offset) else { continue };
            let len = ours.len().min(current.len());
            if version.is_some() {
                merge(original, ours, current)
                    .map_err(|at| Conflict::SameByte { offset: offset + at as u64 })?;
            } else if *is_trusted {
                current[..len].copy_from_slice(&ours[..len]);
            } else if current[..len] != ours[..len] {
                return Err(Conflict::SamePage { offset });
            }
        }
    }
    blocks.retain(|offset, block| before[offset] != *block);
    Ok(blocks)
}

impl FileSystem {
    /// The blocks that the pages cover, and a data version that none of them is older than.
    async fn read_blocks(&self, file: &OpenFile, dirty: &[Dirty]) -> Result<(Blocks, u64)> {
        let mut blocks = Blocks::new();
        let mut oldest = u64::MAX;
        for Dirty { offset, bytes: ours, .. } in dirty {
            let end = (offset + ours.len() as u64).next_multiple_of(BLOCK_BYTES);
            let mut bytes = Vec::new();
            loop {
                let at = offset + bytes.len() as u64;
                let page = self.page_at(file, at).await?;
                oldest = oldest.min(page.attr.data_version);
                let stop = end.min(page.end).min(page.attr.size);
                if stop > at {
                    bytes.extend(fetch(&self.pool, &page, at, stop).await?.concat());
                }
                if stop < page.end || stop == end {
                    break;
                }
            }
            let offsets = (*offset..).step_by(BLOCK_BYTES as usize);
            blocks.extend(offsets.zip(bytes.chunks(BLOCK_BYTES as usize).map(<[u8]>::to_vec)));
        }
        Ok((blocks, oldest))
    }

    async fn merge_once(&self, file: &Arc<OpenFile>, dirty: &[Dirty], terms: Terms) -> Result<()> {
        file.reads.lock().forget_pages();
        let (before, data_version) = self.read_blocks(file, dirty).await?;
        let changed = apply(dirty, &before).map_err(|conflict| self.report(file, conflict))?;
        if changed.is_empty() {
            return Ok(());
        }
        let mut share = self.pool.write_budget.take(changed.len() * BLOCK_BYTES as usize).await;
        let mut writer = self.blob_writer(file);
        let mut pieces = Vec::new();
        for (offset, block) in &changed {
            add_piece(&mut pieces, writer.append(*offset, block, &mut share), false);
        }
        let terms = Terms { unchanged_since: Some(data_version), ..terms };
        self.commit(file, writer.seal(pieces).await, terms).await.map(drop)
    }

    /// Merges and commits, again for as long as other mounts get in between, up to the I/O timeout.
    pub(in crate::fs) async fn commit_merged(
        &self,
        file: &Arc<OpenFile>,
        dirty: &[Dirty],
        terms: Terms,
    ) -> Result<()> {
        let mut backoff = Backoff::new(self.pool.metadata.io_timeout);
        loop {
            match self.merge_once(file, dirty, terms).await {
                // A blob that cannot be read may just have been overwritten.
                Err(error) if error.errno() == libc::EAGAIN || matches!(error, Error::Unreadable(_)) => {
                    if !backoff.wait().await {
                        let pages = Unwritable::MappedPages { inode: file.inode, cause: Box::new(error) };
                        return Err(Error::Unwritable(pages));
                    }
                }
                outcome => return outcome,
            }
        }
    }
}
