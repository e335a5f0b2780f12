//! What a drive's shards are kept on: a file for each blob. Tests put a faulty disk behind this.

use std::{io, sync::Arc};

use async_trait::async_trait;
use millrace_core::{buffer::Buffer, ids::BlobId};

/// Files are spread over this many folders.
pub const FOLDERS: u64 = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Usage {
    /// The device number of the file system.
    pub disk: u64,
    pub capacity_bytes: u64,
    pub free_bytes: u64,
}

#[async_trait]
pub trait Backend: Send + Sync {
    async fn file(&self, blob: BlobId, create: bool) -> io::Result<Arc<dyn BlobFile>>;
    /// Durable when it returns. A file that is not there is no error.
    async fn remove(&self, blobs: &[BlobId]) -> io::Result<()>;
    async fn list(&self, folder: u64) -> io::Result<Vec<BlobId>>;
    /// Reads from the device itself, to see that it is there and is still this drive.
    async fn probe(&self) -> io::Result<()>;
    fn usage(&self) -> io::Result<Usage>;
}

/// Offsets and lengths are whole pages.
#[async_trait]
pub trait BlobFile: Send + Sync {
    fn size(&self) -> io::Result<u64>;
    /// Short where the file ends.
    async fn read(&self, offset: u64, len: usize) -> io::Result<Buffer>;
    /// Two ranges that lie back to back.
    async fn read_both(&self, offset: u64, [first, second]: [usize; 2]) -> io::Result<[Buffer; 2]> {
        Ok([self.read(offset, first).await?, self.read(offset + first as u64, second).await?])
    }
    async fn write(&self, offset: u64, buffers: [Buffer; 2]) -> io::Result<()>;
    async fn punch(&self, offset: u64, len: u64) -> io::Result<()>;
    /// Makes the file's bytes and its name durable. `NotFound` means that it has been removed.
    async fn flush(&self) -> io::Result<()>;
}
