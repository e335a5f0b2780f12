//! One blob's file in a drive's folder, or one segment of the drive's log.

use std::{
    fs::File,
    io,
    os::unix::fs::MetadataExt,
    sync::{Arc, OnceLock},
};

use async_trait::async_trait;
use millrace_core::buffer::{Buffer, PAGE_BYTES};
use rustix::fs::FallocateFlags;
use tokio::sync::OnceCell;

use crate::{
    backend::BlobFile,
    direct_io::{DirectIo, blocking},
    flush::Flusher,
};

/// The `f_type` of XFS.
const XFS: u64 = 0x5846_5342;

pub(crate) struct ShardFile {
    io: Arc<DirectIo>,
    flusher: Flusher,
    /// The folder that has the file's name.
    parent: Arc<Flusher>,
    /// Set once the file's name is known to be durable.
    named: OnceLock<()>,
    /// Set once the file has been given its full size, if it needs that.
    grown: OnceCell<()>,
}

impl ShardFile {
    pub fn new(file: File, parent: Arc<Flusher>, io: Arc<DirectIo>) -> Self {
        Self { io, flusher: Flusher::new(file), parent, named: OnceLock::new(), grown: OnceCell::new() }
    }
}

#[async_trait]
impl BlobFile for ShardFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.flusher.file.metadata()?.len())
    }

    fn is_removed(&self) -> io::Result<bool> {
        Ok(self.flusher.file.metadata()?.nlink() == 0)
    }

    async fn read(&self, offset: u64, len: usize) -> io::Result<Buffer> {
        self.io.read(&self.flusher.file, offset, len).await
    }

    async fn read_both(&self, offset: u64, lengths: [usize; 2]) -> io::Result<[Buffer; 2]> {
        self.io.read_both(&self.flusher.file, offset, lengths).await
    }

    async fn write(&self, offset: u64, buffers: [Buffer; 2]) -> io::Result<()> {
        self.io.write(&self.flusher.file, offset, buffers).await
    }

    /// On XFS, a direct write that begins beyond the end of its file waits for all of the file's other I/O. Allocating the
    /// last page moves the end, and can never cut anything off. If that fails, the writes are only slower.
    async fn expect_writes(&self, len: u64) {
        let grow = async || {
            let file = self.flusher.file.clone();
            if rustix::fs::fstatfs(&file).is_ok_and(|stats| stats.f_type as u64 == XFS) {
                let page = PAGE_BYTES as u64;
                let allocate =
                    move || rustix::fs::fallocate(&file, FallocateFlags::empty(), len - page, page);
                let _ = blocking(move || Ok(allocate()?)).await;
            }
        };
        self.grown.get_or_init(grow).await;
    }

    async fn punch(&self, offset: u64, len: u64) -> io::Result<()> {
        let file = self.flusher.file.clone();
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        blocking(move || Ok(rustix::fs::fallocate(&file, flags, offset, len)?)).await
    }

    async fn flush(&self) -> io::Result<()> {
        let name = async {
            if self.named.get().is_none() {
                self.parent.flush(&self.io).await?;
                let _ = self.named.set(());
            }
            Ok(())
        };
        let (data, name) = tokio::join!(self.flusher.flush(&self.io), name);
        data.and(name)?;

        // A write to a removed file succeeds, and must not be acknowledged.
        if self.is_removed()? {
            return Err(io::Error::new(io::ErrorKind::NotFound, "the shard's file was removed"));
        }
        Ok(())
    }
}
