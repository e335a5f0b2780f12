//! The shard store.
//!
//! A drive has at most one shard of a stripe, in the slot of that stripe's number in its blob's file. A
//! slot is a header, padded to whole pages, and then the cell. The header names the shard and carries its
//! checksums, so a drive describes itself and needs no index.

use std::{
    collections::BTreeSet,
    io,
    num::NonZeroUsize,
    path::{Path, PathBuf},
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
};

use lru::LruCache;
use millrace_core::{
    blob::MAX_BLOB_BYTES,
    buffer::{Buffer, PAGE_BYTES},
    checksum::{BLOCK_BYTES, Checksums},
    ids::{BlobId, DriveId, PoolId, ShardId},
    layout::is_valid_cell_size,
    pool_map::reserve_bytes,
    record,
};
use millrace_protocol::target::Error;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    backend::{Backend, BlobFile, Usage},
    direct_io::DirectIo,
    folder::Folder,
};

/// A few bad blocks are rewritten. After this many I/O errors a drive is given up.
const MAX_IO_ERRORS: u32 = 32;
const MAX_DAMAGED: usize = 4096;
const REMEMBERED_HEADERS: NonZeroUsize = NonZeroUsize::new(2048).expect("not zero");

#[derive(PartialEq, Serialize, Deserialize)]
struct Header {
    shard: ShardId,
    len: u32,
    checksums: Checksums,
}

#[derive(Clone, Copy)]
struct Slot {
    offset: u64,
    header_bytes: usize,
    cell_bytes: u32,
}

impl Slot {
    fn of(stripe: u32, cell_bytes: u32) -> Result<Self, Error> {
        if !is_valid_cell_size(cell_bytes) || u64::from(stripe) * u64::from(cell_bytes) >= MAX_BLOB_BYTES {
            return Err(Error::Invalid("the cell size or the stripe is out of range".into()));
        }
        let header_bytes = (128 + 4 * (cell_bytes / BLOCK_BYTES) as usize).next_multiple_of(PAGE_BYTES);
        Ok(Self {
            offset: u64::from(stripe) * (header_bytes as u64 + u64::from(cell_bytes)),
            header_bytes,
            cell_bytes,
        })
    }

    fn encode(self, header: &Header) -> Buffer {
        let body = record::stored(header);
        let mut buffer = Buffer::new(self.header_bytes);
        buffer.fill(0);
        buffer[..4].copy_from_slice(&(body.len() as u32).to_le_bytes());
        buffer[4..4 + body.len()].copy_from_slice(&body);
        buffer
    }

    async fn header(self, file: &dyn BlobFile) -> io::Result<Result<Header, Error>> {
        Ok(Header::decode(&file.read(self.offset, self.header_bytes).await?))
    }
}

impl Header {
    fn decode(bytes: &[u8]) -> Result<Self, Error> {
        match bytes.split_first_chunk::<4>().map(|(len, rest)| (u32::from_le_bytes(*len) as usize, rest)) {
            None | Some((0, _)) => Err(Error::NotFound),
            Some((len, rest)) => {
                rest.get(..len).and_then(|body| record::decode(body).ok()).ok_or(Error::Corrupt)
            }
        }
    }
}

/// Who is writing.
#[derive(Clone, Copy, PartialEq)]
enum Writer {
    Client,
    /// The drive's own node, which knows from metadata what belongs in the slot. It may replace other
    /// bytes, and use most of the reserve.
    Repair,
}

/// Held while a slot is written, so that two writers cannot both find it empty.
struct Turn<'a>(&'a Drive, (BlobId, u32));

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.0.headers.lock().pop(&self.1);
        self.0.writing.lock().remove(&self.1);
    }
}

pub struct Drive {
    id: DriveId,
    root: Option<PathBuf>,
    backend: Box<dyn Backend>,
    writing: Mutex<BTreeSet<(BlobId, u32)>>,
    damaged: Mutex<BTreeSet<BlobId>>,
    /// Of the slots that are being read in parts. An outdated one can only fail the reader's checksum.
    headers: Mutex<LruCache<(BlobId, u32), Arc<Header>>>,
    failure: OnceLock<String>,
    io_errors: AtomicU32,
    /// Requests from clients, as opposed to other drives, since this was last reset.
    pub client_requests: AtomicU32,
    /// Whether a shard has been stored since this was last reset.
    pub is_written: AtomicBool,
}

impl Drive {
    pub fn open(root: &Path, pool: PoolId) -> io::Result<Self> {
        Self::open_with(root, pool, DirectIo::best)
    }

    fn open_with(root: &Path, pool: PoolId, io: impl FnOnce() -> DirectIo) -> io::Result<Self> {
        let folder = Folder::open(root, pool, io)?;
        Ok(Self { root: Some(root.into()), ..Self::on(folder.label.drive, Box::new(folder)) })
    }

    pub fn on(id: DriveId, backend: Box<dyn Backend>) -> Self {
        Self {
            id,
            root: None,
            backend,
            writing: Mutex::default(),
            damaged: Mutex::default(),
            headers: LruCache::new(REMEMBERED_HEADERS).into(),
            failure: OnceLock::new(),
            io_errors: AtomicU32::new(0),
            client_requests: AtomicU32::new(0),
            is_written: AtomicBool::new(false),
        }
    }

    pub fn id(&self) -> DriveId {
        self.id
    }

    /// Its folder, if it was opened from one.
    pub fn root(&self) -> Option<&Path> {
        self.root.as_deref()
    }

    pub fn backend(&self) -> &dyn Backend {
        &*self.backend
    }

    /// Checks that the drive is still there and has not failed.
    pub async fn probe(&self) -> io::Result<Usage> {
        if let Some(failure) = self.failure.get() {
            return Err(io::Error::other(failure.clone()));
        }
        self.backend.probe().await?;
        self.backend.usage()
    }

    fn count(&self, error: io::Error) -> Error {
        if error.raw_os_error() == Some(libc::EIO)
            && self.io_errors.fetch_add(1, Ordering::Relaxed) + 1 >= MAX_IO_ERRORS
        {
            let _ = self.failure.set(format!("it has returned {MAX_IO_ERRORS} I/O errors"));
        }
        error.into()
    }

    fn turn(&self, blob: BlobId, stripe: u32) -> Result<Turn<'_>, Error> {
        if let Some(failure) = self.failure.get() {
            return Err(Error::Unavailable(failure.clone()));
        }
        let is_free = self.writing.lock().insert((blob, stripe));
        is_free
            .then(|| Turn(self, (blob, stripe)))
            .ok_or_else(|| Error::Unavailable("the shard is being written".into()))
    }

    /// Returns once the shard is durable. Storing the same bytes again is harmless.
    pub async fn put(
        &self,
        shard: ShardId,
        cell_bytes: u32,
        checksums: Checksums,
        bytes: Buffer,
    ) -> Result<(), Error> {
        if !checksums.matches(shard, 0, &bytes) {
            return Err(Error::Corrupt);
        }
        self.store(Writer::Client, cell_bytes, Header { shard, len: bytes.len() as u32, checksums }, bytes)
            .await
    }

    /// Stores a shard that was rebuilt or copied, whatever is in its slot.
    pub async fn replace(&self, shard: ShardId, cell_bytes: u32, bytes: Buffer) -> Result<(), Error> {
        let header = Header { shard, len: bytes.len() as u32, checksums: Checksums::of(shard, 0, &bytes) };
        self.store(Writer::Repair, cell_bytes, header, bytes).await
    }

    async fn store(
        &self,
        writer: Writer,
        cell_bytes: u32,
        header: Header,
        mut bytes: Buffer,
    ) -> Result<(), Error> {
        let ShardId { blob, stripe, .. } = header.shard;
        let slot = Slot::of(header.shard.stripe, cell_bytes)?;
        if bytes.is_empty() || bytes.len() > cell_bytes as usize {
            return Err(Error::Invalid("a shard must hold from one byte to one cell".into()));
        }
        let _turn = self.turn(blob, stripe)?;
        let usage = self.backend.usage()?;
        if usage.free_bytes
            < reserve_bytes(usage.capacity_bytes) / if writer == Writer::Client { 1 } else { 4 }
        {
            return Err(Error::Full);
        }
        let file = self.backend.file(blob, true).await.map_err(|error| self.count(error))?;
        if writer == Writer::Client
            && file.size()? > slot.offset
            && matches!(slot.header(&*file).await, Ok(Ok(old)) if old != header)
        {
            return Err(Error::Conflict);
        }
        bytes.pad_to_page();
        self.is_written.store(true, Ordering::Relaxed);
        file.write(slot.offset, [slot.encode(&header), bytes]).await.map_err(|error| self.count(error))?;
        self.flush(&*file).await
    }

    async fn flush(&self, file: &dyn BlobFile) -> Result<(), Error> {
        file.flush().await.map_err(|error| {
            if error.kind() != io::ErrorKind::NotFound {
                let _ = self.failure.set(format!("a flush failed: {error}"));
            }
            Error::Unavailable(error.to_string())
        })
    }

    /// The bytes are not checked here: the reader does that, which covers the network as well.
    pub async fn get(
        &self,
        shard: ShardId,
        cell_bytes: u32,
        offset: u32,
        len: u32,
    ) -> Result<(Checksums, Buffer), Error> {
        let slot = Slot::of(shard.stripe, cell_bytes)?;
        if len == 0 || !offset.is_multiple_of(BLOCK_BYTES) || offset.saturating_add(len) > cell_bytes {
            return Err(Error::Invalid("the range must start at a block and lie within the cell".into()));
        }
        let file = match self.backend.file(shard.blob, false).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(Error::NotFound),
            other => other.map_err(|error| self.count(error))?,
        };
        let start = slot.offset + slot.header_bytes as u64 + u64::from(offset);
        let key = (shard.blob, shard.stripe);
        let pages = (len as usize).next_multiple_of(PAGE_BYTES);
        let read = async {
            if offset == 0 {
                self.headers.lock().pop(&key);
                let [header, data] = file.read_both(slot.offset, [slot.header_bytes, pages]).await?;
                return Ok((Header::decode(&header).map(Arc::new), data));
            }
            let known = self.headers.lock().get(&key).cloned();
            if let Some(header) = known {
                return Ok((Ok(header), file.read(start, pages).await?));
            }
            let (header, data) = tokio::try_join!(slot.header(&*file), file.read(start, pages))?;
            Ok((
                header.map(Arc::new).inspect(|header| drop(self.headers.lock().put(key, header.clone()))),
                data,
            ))
        };
        let (header, mut data) = read.await.map_err(|error| {
            self.note_damage(shard.blob);
            self.count(error)
        })?;
        let header = header?;
        if header.shard != shard || offset + len > header.len || data.len() < len as usize {
            return Err(Error::Corrupt);
        }
        data.set_len(len as usize);
        Ok((header.checksums.slice(offset, len).ok_or(Error::Corrupt)?, data))
    }

    /// Reads a whole shard, and verifies it.
    pub async fn check(&self, shard: ShardId, cell_bytes: u32, len: u32) -> Result<(), Error> {
        let (checksums, bytes) = self.get(shard, cell_bytes, 0, len).await?;
        if checksums.matches(shard, 0, &bytes) { Ok(()) } else { Err(Error::Corrupt) }
    }

    /// A shard that reads back right may still be one whose writer died before it was flushed.
    pub async fn make_durable(&self, blob: BlobId) -> Result<(), Error> {
        self.flush(&*self.backend.file(blob, false).await?).await
    }

    /// Empties the slot of a shard that the drive no longer holds. Returns whether it had one.
    pub async fn clear(&self, blob: BlobId, stripe: u32, cell_bytes: u32) -> Result<bool, Error> {
        let slot = Slot::of(stripe, cell_bytes)?;
        let _turn = self.turn(blob, stripe)?;
        let file = self.backend.file(blob, false).await?;
        if slot.header(&*file).await?.is_err_and(|error| error == Error::NotFound) {
            return Ok(false);
        }
        file.punch(slot.offset, slot.header_bytes as u64 + u64::from(slot.cell_bytes)).await?;
        Ok(true)
    }

    /// Asks for a blob to be looked at ahead of the next scrub.
    pub fn note_damage(&self, blob: BlobId) {
        let mut damaged = self.damaged.lock();
        if damaged.len() < MAX_DAMAGED {
            damaged.insert(blob);
        }
    }

    pub fn take_damaged(&self, limit: usize) -> Vec<BlobId> {
        let mut damaged = self.damaged.lock();
        std::iter::from_fn(|| damaged.pop_first()).take(limit).collect()
    }
}

#[cfg(test)]
mod tests;
