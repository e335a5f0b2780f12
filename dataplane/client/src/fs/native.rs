//! *Native* reads and writes, whose bytes are in memory that the caller shares, and which the kernel knows nothing of.
//!
//! A native read is like a direct one. Its caller plans its own reads, so nothing is fetched ahead. Where it can, the read
//! has the bytes put straight into the caller's memory. That is only a short cut: after any trouble it reads as usual.
//!
//! A request may be for several cells. It is cut into *parts*, which are fetched at once, or become a cell each.
//!
//! A native write leaves the kernel's pages and attributes out of date. It is therefore accepted only while no handle of
//! this mount can read the file, so that no page of it is in use, and the kernel is told to drop the rest. Otherwise the
//! caller writes through the kernel.

use std::{io, ops::Range, sync::Arc};

use bytes::Bytes;
use millrace_core::{buffer::Buffer, layout::DEFAULT_CELL_BYTES, shared::Span};
use millrace_protocol::{inode::Extent, metadata::Page};
use tokio::task::JoinSet;

use super::{
    Context, FileSystem, Placement,
    extents::extents_within,
    state::OpenFile,
    write::{Parts, Written},
};
use crate::{
    blob::reader,
    error::{Error, Result, Unwritable},
    local_tier::PIECE_BYTES,
};

/// What a request takes however few its bytes: a task, and whole blocks.
const LEAST_COST_BYTES: usize = 16 << 10;
/// The most that one part has.
const PART_BYTES: usize = DEFAULT_CELL_BYTES as usize;

/// What a handle may do natively.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NativeAccess {
    /// It was opened for reading alone.
    Read,
    Write,
    /// It is for writing, and the kernel may be using pages of the file.
    Nothing,
}

/// Whether the kernel has had a handle through which to fill its cache, since the file was first opened.
fn may_be_cached(file: &OpenFile) -> bool {
    file.pages.lock().agreed.is_some()
}

/// The offset and the place of each part of a request.
fn parts_of(offset: u64, place: &Span) -> impl Iterator<Item = (u64, Span)> {
    (0..place.len()).step_by(PART_BYTES).map(move |start| {
        let part = place.part(start..place.len().min(start + PART_BYTES)).expect("it is within the place");
        (offset.saturating_add(start as u64), part)
    })
}

/// Copies the parts of a read to their place, and returns how many bytes they had.
fn copy_out(parts: &[Bytes], place: &Span) -> usize {
    place.write(|place| {
        let mut done = 0;
        for part in parts {
            place[done..][..part.len()].copy_from_slice(part);
            done += part.len();
        }
        done
    })
}

impl FileSystem {
    pub fn native_access(&self, handle: u64) -> Result<NativeAccess> {
        let handle = self.handle(handle)?;
        Ok(if !handle.writable {
            NativeAccess::Read
        } else if may_be_cached(&handle.file) {
            NativeAccess::Nothing
        } else {
            NativeAccess::Write
        })
    }

    /// How much of the daemon's memory a native request of this length may take.
    pub fn native_cost(&self, len: usize) -> usize {
        // The local tier reads whole pieces.
        len.next_power_of_two().max(if self.local.get().is_some() { PIECE_BYTES } else { LEAST_COST_BYTES })
    }

    /// Fills `place` from `offset` on, and returns how many bytes that was. It is short only where the file ends.
    ///
    /// The handle must [check each read](Self::check_each_read). Once this has returned, nothing more is written to the
    /// place.
    pub async fn read_native(self: &Arc<Self>, handle: u64, offset: u64, place: &Span) -> Result<usize> {
        self.check_readable()?;
        if place.len() <= PART_BYTES {
            return self.read_part(handle, offset, place).await;
        }

        let mut reads = JoinSet::new();
        for (start, part) in parts_of(offset, place) {
            let fs = self.clone();
            reads.spawn(async move {
                let len = fs.read_part(handle, start, &part).await?;
                Ok((len < part.len()).then_some((start - offset) as usize + len))
            });
        }
        let mut ends = Vec::new();
        while let Some(end) = reads.join_next().await {
            ends.push(end.unwrap_or_else(|_| Err(Error::from_errno(libc::EIO))));
        }
        let ends: Result<Vec<_>> = ends.into_iter().collect();
        Ok(ends?.into_iter().flatten().min().unwrap_or(place.len()))
    }

    async fn read_part(self: &Arc<Self>, handle: u64, offset: u64, place: &Span) -> Result<usize> {
        let file = self.begin_read(handle).await?;
        if let Some(parts) = self.read_locally(&file, offset, place.len() as u32).await? {
            return Ok(copy_out(&parts, place));
        }

        // The rare steps are boxed, since each read is a task that is as large as its largest step.
        let range = offset..offset.saturating_add(place.len() as u64);
        let cached = file.reads.lock().page(offset);
        let page = match cached {
            Some(page) => page,
            None => {
                let _turn = file.loading.lock().await;
                Box::pin(self.page_at(&file, offset)).await?
            }
        };
        if let Some(len) = self.land(&page, range.clone(), place).await {
            return Ok(len);
        }
        Ok(copy_out(&Box::pin(self.read_from_pool(&file, None, range)).await?.parts, place))
    }

    /// Has a range put straight into its place, if it lies within one extent. Returns its length if that worked.
    async fn land(&self, page: &Page, range: Range<u64>, place: &Span) -> Option<usize> {
        let end = range.end.min(page.attr.size);
        let len = end.checked_sub(range.start).filter(|len| *len > 0)?;
        let Extent { blob, blob_offset, .. } =
            extents_within(page, range.start, end).next().filter(|extent| extent.len == len)?;
        let blob = page.blobs.iter().find(|known| known.id == blob && blob_offset + len <= known.len)?;
        let place = place.part(0..len as usize)?;
        reader::land(&self.pool, blob, blob_offset, &place).await.then_some(place.len())
    }

    /// Copies a write's bytes out of the caller's memory, for [`write_native`](Self::write_native).
    pub fn take_native_bytes(&self, place: &Span) -> Vec<Buffer> {
        // The local tier takes a write whole.
        let part_bytes = if self.local.get().is_some() { usize::MAX } else { PART_BYTES };
        place.read(|bytes| bytes.chunks(part_bytes).map(Buffer::copy_of).collect())
    }

    /// Accepts a write through a handle that [may](Self::native_access) make it. It waits only before it has any effect.
    ///
    /// The write may be answered once the future that this returns has ended. If a reader has opened the file meanwhile,
    /// the kernel is told to drop the range, whether or not that future is kept.
    pub async fn write_native(
        self: &Arc<Self>,
        context: &mut Context,
        handle: u64,
        offset: u64,
        parts: Vec<Buffer>,
    ) -> Result<impl Future<Output = Result<()>> + use<>> {
        self.check_writable()?;
        if self.has_set_id(handle) {
            self.clear_set_id(handle).await?;
        }
        let file = self.handle(handle)?.file.clone();
        let inode = file.inode;
        let parts = Vec::from_iter(parts.into_iter().map(Written::Owned));
        let range = offset..offset.saturating_add(parts.total_len() as u64);
        self.accept(context, handle, Placement::At(offset), parts).await?;

        self.table.lock().kernel_versions.pop(&inode);
        let dropping = may_be_cached(&file).then(|| {
            let fs = self.clone();
            tokio::spawn(async move { fs.invalidate(&file, &std::iter::once(range).collect(), 0).await })
        });
        if let Some(cache) = self.page_cache.get() {
            let failed = |error: io::Error| Unwritable::KernelPages { inode, cause: error.to_string() };
            cache.kernel.forget_attr(inode).map_err(failed).map_err(Error::Unwritable)?;
        }
        Ok(async {
            let Some(dropping) = dropping else { return Ok(()) };
            dropping.await.map_err(Error::writer_crashed)?
        })
    }
}
