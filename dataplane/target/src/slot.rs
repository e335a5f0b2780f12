//! The layout of a blob's file on a drive.
//!
//! A drive has at most one shard of a stripe, in the *shard slot* of that stripe's number. A slot is a header, padded
//! to whole pages, and then the cell. The header names the shard and carries its checksums, so a drive describes itself
//! and needs no index. A slot that was never written, or was cleared, is a hole, and its header's length reads as zero.

use std::io;

use millrace_core::{
    blob::MAX_BLOB_BYTES,
    buffer::{Buffer, PAGE_BYTES},
    checksum::{BLOCK_BYTES, Checksums},
    ids::{BlobId, ShardId},
    layout::is_valid_cell_size,
    record,
};
use millrace_protocol::target::Error;
use serde::{Deserialize, Serialize};

use crate::backend::BlobFile;

/// The room in a header for everything but its checksums.
const FIXED_HEADER_BYTES: usize = 128;
const CHECKSUM_BYTES: usize = 4;
/// A header begins with the length of its record, in this many little-endian bytes.
const PREFIX_BYTES: usize = 4;

/// Names a shard slot on a drive.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct SlotId {
    pub blob: BlobId,
    pub stripe: u32,
}

impl SlotId {
    pub fn of(shard: ShardId) -> Self {
        Self { blob: shard.blob, stripe: shard.stripe }
    }
}

#[derive(PartialEq, Serialize, Deserialize)]
pub(crate) struct Header {
    pub shard: ShardId,
    pub len: u32,
    pub checksums: Checksums,
}

impl Header {
    /// Decodes the start of a slot. An empty slot is `NotFound`, and a damaged header is `Corrupt`.
    pub fn decode(bytes: &[u8]) -> Result<Self, Error> {
        let (prefix, rest) = bytes.split_first_chunk::<PREFIX_BYTES>().ok_or(Error::NotFound)?;
        let len = u32::from_le_bytes(*prefix) as usize;
        if len == 0 {
            return Err(Error::NotFound);
        }
        let body = rest.get(..len).ok_or(Error::Corrupt)?;
        record::decode(body).map_err(|_| Error::Corrupt)
    }
}

/// Where a shard slot is in its blob's file.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub offset: u64,
    pub header_bytes: usize,
    cell_bytes: u32,
}

impl Slot {
    /// The slot of a stripe. Both numbers come from a peer, so they are checked.
    pub fn of(stripe: u32, cell_bytes: u32) -> Result<Self, Error> {
        if !is_valid_cell_size(cell_bytes) || u64::from(stripe) * u64::from(cell_bytes) >= MAX_BLOB_BYTES {
            return Err(Error::Invalid("the cell size or the stripe is out of range".into()));
        }
        let blocks = (cell_bytes / BLOCK_BYTES) as usize;
        let header_bytes = (FIXED_HEADER_BYTES + CHECKSUM_BYTES * blocks).next_multiple_of(PAGE_BYTES);
        let offset = u64::from(stripe) * (header_bytes as u64 + u64::from(cell_bytes));
        debug_assert!(offset.is_multiple_of(PAGE_BYTES as u64), "O_DIRECT needs whole pages");
        Ok(Self { offset, header_bytes, cell_bytes })
    }

    pub fn cell_offset(self) -> u64 {
        self.offset + self.header_bytes as u64
    }

    /// The size of the header and the cell together.
    pub fn total_bytes(self) -> u64 {
        self.header_bytes as u64 + u64::from(self.cell_bytes)
    }

    /// Where the last slot that a blob with these cells can have ends.
    pub fn end_of_last(self) -> u64 {
        MAX_BLOB_BYTES.div_ceil(self.cell_bytes.into()) * self.total_bytes()
    }

    pub fn encode_header(self, header: &Header) -> Buffer {
        let body = record::stored(header);
        let mut buffer = Buffer::new(self.header_bytes);
        buffer.fill(0);
        buffer[..PREFIX_BYTES].copy_from_slice(&(body.len() as u32).to_le_bytes());
        buffer[PREFIX_BYTES..][..body.len()].copy_from_slice(&body);
        buffer
    }

    /// Reads the slot's header. The outer error is the drive's, and the inner one is that of [`Header::decode`].
    pub async fn read_header(self, file: &dyn BlobFile) -> io::Result<Result<Header, Error>> {
        Ok(Header::decode(&file.read(self.offset, self.header_bytes).await?))
    }
}
