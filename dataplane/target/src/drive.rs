//! The shard store: putting shards into their slots on one drive, and reading them back.
//!
//! A slot has one writer at a time, and a second is refused rather than made to wait. Reads take no lock, since the
//! reader's checksum catches a shard that changed under it. A drive that has failed stays failed, and takes no writes.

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
    buffer::{Buffer, PAGE_BYTES},
    checksum::{BLOCK_BYTES, Checksums},
    ids::{BlobId, DriveId, PoolId, ShardId},
    pool_map::reserve_bytes,
};
use millrace_protocol::target::Error;
use parking_lot::Mutex;

use crate::{
    backend::{Backend, BlobFile, Usage},
    direct_io::DirectIo,
    folder::{Folder, OpenError},
    slot::{Header, Slot, SlotId},
};

/// A few bad blocks are rewritten. After this many I/O errors a drive is given up.
const MAX_IO_ERRORS: u32 = 32;
/// How many damaged blobs a drive remembers. The scrub finds any others.
const MAX_DAMAGED: usize = 4096;
const CACHED_HEADERS: NonZeroUsize = NonZeroUsize::new(2048).expect("not zero");

/// Who is writing.
#[derive(Clone, Copy, PartialEq)]
enum Writer {
    Client,
    /// The drive's own node, which knows from metadata what belongs in the slot. It may replace other
    /// bytes, and use most of the reserve.
    Repair,
}

impl Writer {
    /// The free space below which a drive refuses this writer.
    fn least_free_bytes(self, capacity_bytes: u64) -> u64 {
        match self {
            Self::Client => reserve_bytes(capacity_bytes),
            Self::Repair => reserve_bytes(capacity_bytes) / 4,
        }
    }
}

/// The right to write a slot, so that two writers cannot both find it empty.
struct SlotLock<'a> {
    drive: &'a Drive,
    slot: SlotId,
}

impl Drop for SlotLock<'_> {
    fn drop(&mut self) {
        self.drive.headers.lock().pop(&self.slot);
        let was_locked = self.drive.locked_slots.lock().remove(&self.slot);
        debug_assert!(was_locked, "only its lock unlocks a slot");
    }
}

/// A slot's header, or why it has none, and the pages of its cell that were read with it.
struct SlotRead {
    header: Result<Arc<Header>, Error>,
    data: Buffer,
}

/// The shards of one drive.
pub struct Drive {
    id: DriveId,
    root: Option<PathBuf>,
    backend: Box<dyn Backend>,
    locked_slots: Mutex<BTreeSet<SlotId>>,
    /// The blobs in which a read has met damage, until the node takes them to repair.
    damaged: Mutex<BTreeSet<BlobId>>,
    /// The headers of the slots that are being read in parts. An outdated one can only fail the reader's checksum.
    headers: Mutex<LruCache<SlotId, Arc<Header>>>,
    /// Why the drive has been given up, if it has.
    failure: OnceLock<String>,
    io_errors: AtomicU32,
    /// How many requests have come from clients, as opposed to background work, since this was last reset.
    pub client_requests: AtomicU32,
    /// Whether a shard has been stored since this was last reset.
    pub is_written: AtomicBool,
}

impl Drive {
    /// Opens a labelled folder as one of the pool's drives, and locks it against other processes.
    pub fn open(root: &Path, pool: PoolId) -> Result<Self, OpenError> {
        Self::open_with(root, pool, DirectIo::best)
    }

    fn open_with(root: &Path, pool: PoolId, io: impl FnOnce() -> DirectIo) -> Result<Self, OpenError> {
        let folder = Folder::open(root, pool, io)?;
        Ok(Self { root: Some(root.into()), ..Self::on(folder.label.drive, Box::new(folder)) })
    }

    /// A drive on any backend.
    pub fn on(id: DriveId, backend: Box<dyn Backend>) -> Self {
        Self {
            id,
            root: None,
            backend,
            locked_slots: Mutex::default(),
            damaged: Mutex::default(),
            headers: LruCache::new(CACHED_HEADERS).into(),
            failure: OnceLock::new(),
            io_errors: AtomicU32::new(0),
            client_requests: AtomicU32::new(0),
            is_written: AtomicBool::new(false),
        }
    }

    pub fn id(&self) -> DriveId {
        self.id
    }

    /// The drive's folder, if it was opened from one.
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

    /// Converts an error, and counts it towards the drive's failure if it is an I/O error.
    fn count_error(&self, error: io::Error) -> Error {
        if error.raw_os_error() == Some(libc::EIO) {
            let count = self.io_errors.fetch_add(1, Ordering::Relaxed) + 1;
            if count >= MAX_IO_ERRORS {
                let _ = self.failure.set(format!("it has returned {MAX_IO_ERRORS} I/O errors"));
            }
        }
        error.into()
    }

    fn lock_slot(&self, slot: SlotId) -> Result<SlotLock<'_>, Error> {
        if let Some(failure) = self.failure.get() {
            return Err(Error::Unavailable(failure.clone()));
        }
        let was_free = self.locked_slots.lock().insert(slot);
        if !was_free {
            return Err(Error::Unavailable("the shard is being written".into()));
        }
        Ok(SlotLock { drive: self, slot })
    }

    /// Stores a client's shard, and returns once it is durable. Storing the same bytes again is harmless, but other
    /// bytes are a `Conflict`.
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
        let header = Header { shard, len: bytes.len() as u32, checksums };
        self.store(Writer::Client, cell_bytes, header, bytes).await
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
        let slot = Slot::of(header.shard.stripe, cell_bytes)?;
        if bytes.is_empty() || bytes.len() > cell_bytes as usize {
            return Err(Error::Invalid("a shard must hold from one byte to one cell".into()));
        }

        let _lock = self.lock_slot(SlotId::of(header.shard))?;
        let usage = self.backend.usage()?;
        if usage.free_bytes < writer.least_free_bytes(usage.capacity_bytes) {
            return Err(Error::Full);
        }

        let file =
            self.backend.file(header.shard.blob, true).await.map_err(|error| self.count_error(error))?;
        if writer == Writer::Client && has_other_shard(&*file, slot, &header).await? {
            return Err(Error::Conflict);
        }

        bytes.pad_to_page();
        self.is_written.store(true, Ordering::Relaxed);
        let written = file.write(slot.offset, [slot.encode_header(&header), bytes]).await;
        written.map_err(|error| self.count_error(error))?;
        self.flush(&*file).await
    }

    /// Flushes a file. Unless the file has merely been removed, a failure fails the drive: what it lost is unknown.
    async fn flush(&self, file: &dyn BlobFile) -> Result<(), Error> {
        file.flush().await.map_err(|error| {
            if error.kind() != io::ErrorKind::NotFound {
                let _ = self.failure.set(format!("a flush failed: {error}"));
            }
            Error::Unavailable(error.to_string())
        })
    }

    /// Reads part of a shard, with the checksums of that part. The bytes are not verified here: the reader does
    /// that, which covers the network as well.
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
            Ok(file) => file,
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(Error::NotFound),
            Err(error) => return Err(self.count_error(error)),
        };
        let read = self.read_slot(&*file, SlotId::of(shard), slot, offset, len).await;
        let SlotRead { header, mut data } = read.map_err(|error| {
            self.note_damage(shard.blob);
            self.count_error(error)
        })?;

        let header = header?;
        if header.shard != shard || offset + len > header.len || data.len() < len as usize {
            return Err(Error::Corrupt);
        }
        data.set_len(len as usize);
        let checksums = header.checksums.slice(offset, len).ok_or(Error::Corrupt)?;
        Ok((checksums, data))
    }

    /// Reads a slot's header, and the pages that cover `len` bytes at `offset` in its cell.
    async fn read_slot(
        &self,
        file: &dyn BlobFile,
        id: SlotId,
        slot: Slot,
        offset: u32,
        len: u32,
    ) -> io::Result<SlotRead> {
        let data_bytes = (len as usize).next_multiple_of(PAGE_BYTES);
        // At the start of the cell, the header comes with the data in one read.
        if offset == 0 {
            self.headers.lock().pop(&id);
            let [header, data] = file.read_both(slot.offset, [slot.header_bytes, data_bytes]).await?;
            return Ok(SlotRead { header: Header::decode(&header).map(Arc::new), data });
        }

        let start = slot.cell_offset() + u64::from(offset);
        let cached = self.headers.lock().get(&id).cloned();
        if let Some(header) = cached {
            return Ok(SlotRead { header: Ok(header), data: file.read(start, data_bytes).await? });
        }

        let (header, data) = tokio::try_join!(slot.read_header(file), file.read(start, data_bytes))?;
        let header = header.map(Arc::new);
        if let Ok(header) = &header {
            self.headers.lock().put(id, header.clone());
        }
        Ok(SlotRead { header, data })
    }

    /// Reads a whole shard, and verifies it.
    pub async fn check(&self, shard: ShardId, cell_bytes: u32, len: u32) -> Result<(), Error> {
        let (checksums, bytes) = self.get(shard, cell_bytes, 0, len).await?;
        if checksums.matches(shard, 0, &bytes) { Ok(()) } else { Err(Error::Corrupt) }
    }

    /// Flushes a blob's file. A shard that reads back right may still be one whose writer died before it was
    /// flushed.
    pub async fn make_durable(&self, blob: BlobId) -> Result<(), Error> {
        self.flush(&*self.backend.file(blob, false).await?).await
    }

    /// Empties a stripe's slot, and returns whether anything was in it. The caller must know that the shard is not
    /// needed.
    pub async fn clear(&self, blob: BlobId, stripe: u32, cell_bytes: u32) -> Result<bool, Error> {
        let slot = Slot::of(stripe, cell_bytes)?;
        let _lock = self.lock_slot(SlotId { blob, stripe })?;
        let file = self.backend.file(blob, false).await?;
        if slot.read_header(&*file).await?.is_err_and(|error| error == Error::NotFound) {
            return Ok(false);
        }
        file.punch(slot.offset, slot.total_bytes()).await?;
        Ok(true)
    }

    /// Asks for a blob to be looked at ahead of the next scrub.
    pub fn note_damage(&self, blob: BlobId) {
        let mut damaged = self.damaged.lock();
        if damaged.len() < MAX_DAMAGED {
            damaged.insert(blob);
        }
    }

    /// Removes and returns up to `limit` of the blobs that were noted as damaged.
    pub fn take_damaged(&self, limit: usize) -> Vec<BlobId> {
        let mut damaged = self.damaged.lock();
        std::iter::from_fn(|| damaged.pop_first()).take(limit).collect()
    }
}

/// Whether the slot has a sound header other than `wanted`. A header that cannot be read protects nothing.
async fn has_other_shard(file: &dyn BlobFile, slot: Slot, wanted: &Header) -> io::Result<bool> {
    if file.size()? <= slot.offset {
        return Ok(false);
    }
    Ok(matches!(slot.read_header(file).await, Ok(Ok(found)) if found != *wanted))
}

#[cfg(test)]
mod tests;
