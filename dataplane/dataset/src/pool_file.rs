//! The files of a Dataset's volume, written and read from start to end.

use std::{collections::VecDeque, io, sync::Arc};

use anyhow::Result;
use bytes::{Buf, Bytes};
use millrace_client::fs::{Context, FileSystem, Placement};
use millrace_core::ids::InodeId;
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

pub const PACK: &[u8] = b"pack";
pub const MANIFEST: &[u8] = b"manifest";
const TRANSFER_BYTES: u32 = 1 << 20;

pub struct Writer {
    fs: Arc<FileSystem>,
    handle: u64,
    pub len: u64,
}

impl Writer {
    pub async fn create(fs: &Arc<FileSystem>, directory: InodeId, name: &[u8]) -> Result<Self> {
        let attr = fs.create(&mut Context::default(), (directory, name), (0o100_444, 0, 0), 0, None).await?;
        Ok(Self { fs: fs.clone(), handle: fs.open_created(attr, true)?.handle, len: 0 })
    }

    pub async fn write(&mut self, bytes: &[u8]) -> Result<()> {
        for part in bytes.chunks(TRANSFER_BYTES as usize) {
            self.fs.write(&mut Context::default(), self.handle, Placement::At(self.len), part).await?;
            self.len += part.len() as u64;
        }
        Ok(())
    }

    /// Returns once all of it is durable.
    pub async fn finish(self) -> Result<()> {
        self.fs.sync(self.handle).await?;
        Ok(self.fs.release(self.handle).await?)
    }
}

/// For a blocking thread. The file stays open until its file system is unmounted.
pub struct Reader {
    fs: Arc<FileSystem>,
    runtime: Handle,
    cancel: CancellationToken,
    handle: u64,
    fetched: u64,
    parts: VecDeque<Bytes>,
}

impl Reader {
    pub async fn open(
        fs: &Arc<FileSystem>,
        directory: InodeId,
        name: &[u8],
        cancel: &CancellationToken,
    ) -> Result<Self> {
        let inode = fs.lookup(&mut Context::default(), directory, name).await?.id;
        let handle = fs.open(inode, false).await?.handle;
        Ok(Self {
            fs: fs.clone(),
            runtime: Handle::current(),
            cancel: cancel.clone(),
            handle,
            fetched: 0,
            parts: VecDeque::new(),
        })
    }

    /// Up to `limit` of the next bytes, and none at the end of the file.
    pub fn next(&mut self, limit: usize) -> io::Result<Bytes> {
        if self.parts.is_empty() {
            let read =
                self.cancel.run_until_cancelled(self.fs.read(self.handle, self.fetched, TRANSFER_BYTES));
            self.parts = self
                .runtime
                .block_on(read)
                .ok_or_else(|| io::Error::other("cancelled"))?
                .map_err(io::Error::other)?
                .into();
            self.fetched += self.parts.iter().map(|part| part.len() as u64).sum::<u64>();
        }
        let Some(part) = self.parts.front_mut() else { return Ok(Bytes::new()) };
        let taken = part.split_to(limit.min(part.len()));
        self.parts.pop_front_if(|part| part.is_empty());
        Ok(taken)
    }
}

impl io::Read for Reader {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let mut bytes = self.next(buffer.len())?;
        let count = bytes.len();
        bytes.copy_to_slice(&mut buffer[..count]);
        Ok(count)
    }
}
