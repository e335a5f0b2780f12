//! From a *map page*, which is the owner's list of a file's extents from some offset on, to the file's bytes.

use std::ops::Range;

use bytes::Bytes;
use futures::future::try_join_all;
use millrace_core::{checksum::BLOCK_BYTES, ids::BlobId};
use millrace_protocol::{inode::Extent, metadata::Page};

use crate::{
    blob::reader,
    error::{Error, Result, Unreadable},
    parts::{push_zeros, slice},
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

/// A range of a blob that is read in one go, for one extent or several.
struct Span {
    blob: BlobId,
    start: u64,
    end: u64,
}

/// The fewest spans that have these extents' bytes and no block besides, in the order of their blobs and offsets.
///
/// Writers that take turns in a file leave extents which are apart in the file, but side by side in each writer's blob.
fn spans(extents: &[Extent]) -> Vec<Span> {
    let block_bytes = u64::from(BLOCK_BYTES);
    let mut extents = extents.to_vec();
    extents.sort_unstable_by_key(|extent| (extent.blob, extent.blob_offset));

    let mut spans: Vec<Span> = Vec::new();
    for Extent { blob, blob_offset: start, len, .. } in extents {
        match spans.last_mut() {
            Some(span) if span.blob == blob && start / block_bytes <= span.end.div_ceil(block_bytes) => {
                span.end = span.end.max(start + len);
            }
            _ => spans.push(Span { blob, start, end: start + len }),
        }
    }
    spans
}

/// Reads a range that `page` describes, all of its extents at once. What no extent covers is a hole.
pub async fn fetch(pool: &PoolClient, page: &Page, start: u64, end: u64) -> Result<Vec<Bytes>> {
    debug_assert!(end <= page.end, "extents that the page does not list would be read as holes");
    let extents: Vec<Extent> = extents_within(page, start, end).collect();
    let spans = spans(&extents);
    let read = async |span: &Span| {
        let blob = page
            .blobs
            .iter()
            .find(|blob| blob.id == span.blob && span.end <= blob.len)
            .ok_or(Error::Unreadable(Unreadable::Extent { blob: span.blob }))?;
        reader::read(pool, blob, None, span.start, span.end - span.start).await
    };
    let reads: Vec<_> = spans.iter().map(read).collect();
    let fetched = try_join_all(reads).await?;

    let mut parts = Vec::new();
    let mut at = start;
    for extent in extents {
        let index =
            spans.partition_point(|span| (span.blob, span.start) <= (extent.blob, extent.blob_offset)) - 1;
        let skipped = extent.blob_offset - spans[index].start;
        push_zeros(&mut parts, extent.offset - at);
        parts.extend(slice(&fetched[index], skipped as usize, extent.len as usize));
        at = extent.end();
    }
    push_zeros(&mut parts, end - at);
    Ok(parts)
}
