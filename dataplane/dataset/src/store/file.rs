//! An open file of a Dataset's volume.

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use bytes::Bytes;
use millrace_client::{
    error::Error,
    fs::{Context, HandleOffset, Placement},
};
use millrace_protocol::metadata::{Lock, LockMode};
use tokio_util::sync::CancellationToken;

use super::session::{Session, in_background, none_if};
use crate::manifest::{PAGE_HEADER_BYTES, Page};

const WRITE_BYTES: usize = 1 << 20;

/// Whether the client library may fetch more than a read asks for.
#[derive(Clone, Copy)]
pub enum Readahead {
    /// For a caller that plans its own reads.
    Off,
    /// For a caller that passes on an application's reads, and so cannot foresee the next.
    On,
}

/// An open file. Dropping it closes it in the background, which releases its locks.
pub struct File {
    session: Arc<Session>,
    handle: u64,
    pub len: u64,
}

impl Drop for File {
    fn drop(&mut self) {
        let session = self.session.clone();
        let handle = self.handle;
        in_background(async move {
            let _ = session.fs.release(handle).await;
        });
    }
}

impl File {
    pub(super) fn new(session: Arc<Session>, handle: u64, len: u64) -> Self {
        Self { session, handle, len }
    }

    pub async fn append(&mut self, bytes: &[u8]) -> Result<()> {
        let fs = &self.session.fs;
        for part in bytes.chunks(WRITE_BYTES) {
            fs.write(&mut Context::default(), self.handle, Placement::At(self.len), part)
                .await
                .context("cannot write to the pool")?;
            self.len += part.len() as u64;
        }
        Ok(())
    }

    /// Appends a range of the file that `version` names, by borrowing its blobs. Returns whether it could.
    pub async fn borrow(&mut self, version: &str, offset: u64, len: u64) -> Result<bool> {
        let fs = &self.session.fs;
        let Some(source) = fs.parse_version(version) else { return Ok(false) };
        let is_borrowed =
            fs.borrow(source, offset, HandleOffset { handle: self.handle, offset: self.len }, len).await?;
        if is_borrowed {
            self.len += len;
        }
        Ok(is_borrowed)
    }

    pub async fn sync(&self) -> Result<()> {
        self.session.fs.sync(self.handle).await.context("cannot write to the pool")
    }

    /// Reads exactly `len` bytes.
    pub async fn read(&self, offset: u64, len: u32, readahead: Readahead) -> Result<Vec<Bytes>> {
        let fs = &self.session.fs;
        let parts = match readahead {
            Readahead::On => fs.read(self.handle, offset, len).await?,
            Readahead::Off => fs.read_fixed(self.handle, offset, len).await?,
        };
        let read: usize = parts.iter().map(Bytes::len).sum();
        ensure!(read == len as usize, "a file of the Dataset ends early");
        Ok(parts)
    }

    /// Reads exactly `len` bytes, and copies them into one buffer.
    pub async fn read_to_vec(&self, offset: u64, len: u32) -> Result<Vec<u8>> {
        Ok(self.read(offset, len, Readahead::Off).await?.concat())
    }

    /// The page at `offset`, which is moved past it, or `None` at the file's end.
    pub async fn next_page(&self, offset: &mut u64) -> Result<Option<Page>> {
        if *offset >= self.len {
            return Ok(None);
        }
        let len = Page::body_len(&self.read_to_vec(*offset, PAGE_HEADER_BYTES as u32).await?)?;
        let body = self.read_to_vec(*offset + PAGE_HEADER_BYTES, len as u32).await?;
        *offset += PAGE_HEADER_BYTES + len as u64;
        Page::decode(&body).map(Some)
    }

    /// Acquires an exclusive lock on one byte, which need not be within the file.
    pub async fn lock(&self, byte: u64) -> Result<()> {
        let never_cancelled = CancellationToken::new();
        Ok(self.set_lock(byte, LockMode::Exclusive, Some(&never_cancelled)).await?)
    }

    /// Acquires the lock unless another open file has it, and returns whether it did.
    pub async fn try_lock(&self, byte: u64) -> Result<bool> {
        let locked = self.set_lock(byte, LockMode::Exclusive, None).await;
        Ok(none_if(libc::EAGAIN, locked)?.is_some())
    }

    pub async fn unlock(&self, byte: u64) -> Result<()> {
        Ok(self.set_lock(byte, LockMode::Unlock, None).await?)
    }

    async fn set_lock(
        &self,
        byte: u64,
        mode: LockMode,
        wait: Option<&CancellationToken>,
    ) -> Result<(), Error> {
        let lock = Lock {
            is_flock: false,
            mode,
            owner: self.handle,
            handle: self.handle,
            pid: 0,
            start: byte,
            end: byte,
            guards_memory: false,
        };
        self.session.fs.set_lock(&mut Context::default(), lock, wait).await
    }
}
