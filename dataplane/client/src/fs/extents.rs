//! From a *map page*, which is the owner's list of a file's extents from some offset on, to the file's bytes.

use std::ops::Range;

use bytes::Bytes;
use futures::future::try_join_all;
use millrace_protocol::{inode::Extent, metadata::Page};

use crate::{
    blob::reader,
    error::{Error, Result, Unreadable},
    parts::push_zeros,
    pool::PoolClient,
};

/// A page's extents, in order, cut to a range of the file.
pub fn extents_within(page: &Page, start: u64, end: u64) -> impl Iterator<Item = Extent> {
    let first = page.extents.partition_point(|extent| extent.end() <= start);
    page.extents[first..].iter().map_while(move |extent| extent.clip(start, end))
}

/// The ranges of the file that runs of adjacent extents cover. A rewrite makes each one extent, so holes stay holes.
pub fn runs(extents: &[Extent]) -> Vec<Range<u64>> {
    extents.chunk_by(|a, b| a.end() == b.offset).map(|run| run[0].offset..run[run.len() - 1].end()).collect()
}

/// Reads a range that `page` describes, all of its extents at once. What no extent covers is a hole.
pub async fn fetch(pool: &PoolClient, page: &Page, start: u64, end: u64) -> Result<Vec<Bytes>> {
    debug_assert!(end <= page.end, "extents that the page does not list would be read as holes");
    let read = async |extent: Extent| {
        let blob = page
            .blobs
            .iter()
            .find(|blob| blob.id == extent.blob && extent.blob_offset + extent.len <= blob.len)
            .ok_or(Error::Unreadable(Unreadable::Extent { blob: extent.blob }))?;
        Ok::<_, Error>((extent, reader::read(pool, blob, None, extent.blob_offset, extent.len).await?))
    };
    let reads: Vec<_> = extents_within(page, start, end).map(read).collect();

    let mut parts = Vec::new();
    let mut at = start;
    for (extent, bytes) in try_join_all(reads).await? {
        push_zeros(&mut parts, extent.offset - at);
        parts.extend(bytes);
        at = extent.end();
    }
    push_zeros(&mut parts, end - at);
    Ok(parts)
}
