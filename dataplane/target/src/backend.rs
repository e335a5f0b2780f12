//! What a drive's shards are kept on: a file for each blob. The simulation puts a faulty disk behind these traits.

use std::{io, sync::Arc};

use async_trait::async_trait;
use millrace_core::{buffer::Buffer, ids::BlobId};

/// How many folders a drive's files are spread over. This is part of the drive's format.
pub const FOLDERS: u64 = 16;

/// The size of a drive's file system, and its free space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    /// The device number of the file system.
    pub disk: u64,
    pub capacity_bytes: u64,
    pub free_bytes: u64,
}

/// The files of one drive.
#[async_trait]
pub trait Backend: Send + Sync {
    /// Opens a blob's file. Without `create`, a missing file is `NotFound`.
    async fn file(&self, blob: BlobId, create: bool) -> io::Result<Arc<dyn BlobFile>>;
    /// Whether the blob may have a file. It does no I/O, so a backend that cannot tell says that it may.
    fn may_have_file(&self, _blob: BlobId) -> bool {
        true
    }
    /// Deletes these blobs' files, durably. A file that is not there is no error.
    async fn remove(&self, blobs: &[BlobId]) -> io::Result<()>;
    /// The blobs that have a file in one of the [`FOLDERS`].
    async fn list(&self, folder: u64) -> io::Result<Vec<BlobId>>;
    /// Reads from the device itself, to see that it is there and is still this drive.
    async fn probe(&self) -> io::Result<()>;
    fn usage(&self) -> io::Result<Usage>;
}

/// One blob's file, or a segment of the shard log. Offsets and lengths are whole pages.
#[async_trait]
pub trait BlobFile: Send + Sync {
    fn size(&self) -> io::Result<u64>;
    /// Whether the file has lost its name since it was opened.
    fn is_removed(&self) -> io::Result<bool>;
    /// Reads `len` bytes, or fewer where the file ends.
    async fn read(&self, offset: u64, len: usize) -> io::Result<Buffer>;
    /// Reads two ranges that lie back to back.
    async fn read_both(&self, offset: u64, [first, second]: [usize; 2]) -> io::Result<[Buffer; 2]> {
        Ok([self.read(offset, first).await?, self.read(offset + first as u64, second).await?])
    }
    /// Writes two buffers back to back. They are durable only after a flush.
    async fn write(&self, offset: u64, buffers: [Buffer; 2]) -> io::Result<()>;
    /// Says that writes will come in any order, up to `len`. The file may then grow to that, with a hole.
    async fn expect_writes(&self, _len: u64) {}
    /// Frees a range, which then reads as zeros.
    async fn punch(&self, offset: u64, len: u64) -> io::Result<()>;
    /// Makes the file's bytes and its name durable. `NotFound` means that it has been removed.
    async fn flush(&self) -> io::Result<()>;
}
