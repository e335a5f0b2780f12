//! The layout of a segment of the shard log.
//!
//! A record is one page that begins with [`MAGIC`] and describes the shard, and then the shard's bytes, padded to whole
//! pages. No page of a logged shard begins with the magic, since [`Record::suits`] keeps such shards out. Each record is
//! therefore found by its own first page, whatever has become of its neighbours, and no file's contents can pass for one.

use std::io;

use millrace_core::{
    buffer::{Buffer, PAGE_BYTES},
    record,
};
use serde::{Deserialize, Serialize};

use crate::slot::Header;

const MAGIC: &[u8] = b"millrace logged shard\n";
/// Beyond this size, writing a shard twice would cost more than its own file does. A record of this size still has its
/// whole description in its first sector.
const MAX_SHARD_BYTES: u32 = 256 << 10;
const SCAN_BYTES: usize = 1 << 20;
/// A segment with more unreadable pages than this keeps its drive from opening.
const MAX_UNREADABLE_PAGES: usize = 32;

/// The description of a logged shard.
#[derive(Serialize, Deserialize)]
pub(crate) struct Record {
    /// The cell size of the shard's blob, which decides the layout of the blob's file.
    pub cell_bytes: u32,
    pub header: Header,
}

/// A record, and where its first page is in its segment.
pub(crate) struct Placed {
    pub offset: u64,
    pub record: Record,
}

impl Record {
    /// Whether the shard belongs in the log. A shard of the first stripe that does not fill its cell is all that the
    /// drive gets of its blob.
    pub fn suits(&self, bytes: &[u8]) -> bool {
        self.header.shard.stripe == 0
            && self.header.len < self.cell_bytes
            && self.header.len <= MAX_SHARD_BYTES
            && !bytes.chunks(PAGE_BYTES).any(begins_like_record)
    }

    /// The room that the record takes in a segment.
    pub fn stored_bytes(&self) -> u64 {
        (PAGE_BYTES + (self.header.len as usize).next_multiple_of(PAGE_BYTES)) as u64
    }

    /// Adds the record and its shard's bytes to a buffer of whole pages.
    pub fn encode(&self, bytes: &[u8], pages: &mut Buffer) {
        let body = record::stored(self);
        pages.append(MAGIC);
        pages.append(&(body.len() as u16).to_le_bytes());
        pages.append(&body);
        pages.pad_to_page();
        pages.append(bytes);
        pages.pad_to_page();
    }

    fn decode(page: &[u8]) -> Option<Self> {
        let (prefix, rest) = page.strip_prefix(MAGIC)?.split_first_chunk()?;
        record::decode(rest.get(..usize::from(u16::from_le_bytes(*prefix)))?).ok()
    }
}

/// The magic has no zero in it, so padding cannot complete it.
fn begins_like_record(page: &[u8]) -> bool {
    page.starts_with(MAGIC)
}

/// Finds a segment's records. `read` fills a buffer from an offset. The shards' bytes are not verified: as in a blob's
/// file, a torn or rotten shard fails its reader's checksum, and is repaired.
pub(crate) fn scan(
    segment_bytes: u64,
    mut read: impl FnMut(&mut [u8], u64) -> io::Result<()>,
) -> io::Result<Vec<Placed>> {
    let end = segment_bytes - segment_bytes % PAGE_BYTES as u64;
    let mut found = Vec::new();
    let mut unreadable_pages = 0;
    let mut buffer = Buffer::new(SCAN_BYTES);
    for start in (0..end).step_by(SCAN_BYTES) {
        buffer.set_len(SCAN_BYTES.min((end - start) as usize));
        let is_read = read(&mut buffer, start).is_ok();
        for (offset, page) in (start..).step_by(PAGE_BYTES).zip(buffer.chunks_mut(PAGE_BYTES)) {
            // A record that is skipped is lost to this drive, so a passing error must not be enough.
            if !is_read
                && let Err(error) =
                    read(page, offset).or_else(|_| read(page, offset)).or_else(|_| read(page, offset))
            {
                unreadable_pages += 1;
                if error.raw_os_error() != Some(libc::EIO) || unreadable_pages > MAX_UNREADABLE_PAGES {
                    return Err(error);
                }
                tracing::warn!(offset, %error, "a page of the shard log cannot be read");
            } else if let Some(record) = Record::decode(page) {
                found.push(Placed { offset, record });
            }
        }
    }
    Ok(found)
}
