//! The shard store: putting shards into their slots on one drive, and reading them back.
//!
//! A slot has one writer at a time, and a second is refused rather than made to wait. Reads take no lock, since the
//! reader's checksum catches a shard that changed under it. A drive that has failed stays failed, and takes no writes.
//!
//! A client's small shard goes to the drive's log if its blob has neither a record there nor a file. Every other write
//! goes to the blob's file, and then erases the slot's record. Callers see one drive, wherever a shard is.

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU32, Ordering},
    },
};

use millrace_core::{
    buffer::{Buffer, PAGE_BYTES},
    checksum::{BLOCK_BYTES, Checksums},
    ids::{BlobId, DriveId, PoolId, ShardId},
    pool_map::reserve_bytes,
};
use millrace_protocol::target::Error;
use parking_lot::Mutex;

use crate::{
    backend::{Backend, BlobFile, FOLDERS, Usage},
    direct_io::DirectIo,
    failure::Failure,
    folder::{Folder, OpenError},
    log::{self, Appended, Entry, Exclusive, Log, NewShard, record::Record},
    log_folder,
    slot::{Header, Slot, SlotId},
    slot_table::{SlotLock, SlotTable},
    unsettled::Unsettled,
};

/// A few bad blocks are rewritten. After this many I/O errors a drive is given up.
const MAX_IO_ERRORS: u32 = 32;
/// How many damaged blobs a drive remembers. The scrub finds any others.
const MAX_DAMAGED: usize = 4096;
/// A blob that has come to this stripe is being streamed.
const MANY_STRIPES: u32 = 4;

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

/// A slot's header, or why it has none, and the pages of its cell that were read with it.
struct SlotRead {
    header: Result<Arc<Header>, Error>,
    data: Buffer,
}

/// The shards of one drive.
pub struct Drive {
    id: DriveId,
    root: Option<PathBuf>,
    backend: Arc<dyn Backend>,
    /// `None` on a backend that has only blobs' files.
    log: Option<Arc<Log>>,
    slots: Arc<SlotTable>,
    /// The blobs in which a read has met damage, until the node takes them to repair.
    damaged: Mutex<BTreeSet<BlobId>>,
    failure: Failure,
    io_errors: AtomicU32,
    /// How many requests have come from clients, as opposed to background work, since this was last reset.
    pub client_requests: AtomicU32,
    /// Whether a shard has been stored since this was last reset.
    pub is_written: AtomicBool,
    pub unsettled: Unsettled,
}

impl Drive {
    /// Opens a labelled folder as one of the pool's drives, and locks it against other processes.
    pub fn open(root: &Path, pool: PoolId) -> Result<Self, OpenError> {
        Self::open_with(root, pool, DirectIo::best)
    }

    fn open_with(root: &Path, pool: PoolId, io: impl FnOnce() -> DirectIo) -> Result<Self, OpenError> {
        let folder = Arc::new(Folder::open(root, pool, io)?);
        let parts = log_folder::open(&folder)?;
        Ok(Self { root: Some(root.into()), ..Self::with_log(folder.label.drive, folder, parts) })
    }

    pub(crate) fn with_log(id: DriveId, backend: Arc<dyn Backend>, parts: log::Parts) -> Self {
        let drive = Self::without_log(id, backend);
        Self { log: Some(Log::open(drive.backend.clone(), drive.failure.clone(), parts)), ..drive }
    }

    /// A drive on any backend. It keeps every shard in its blob's file.
    pub fn on(id: DriveId, backend: Box<dyn Backend>) -> Self {
        Self::without_log(id, backend.into())
    }

    fn without_log(id: DriveId, backend: Arc<dyn Backend>) -> Self {
        Self {
            id,
            root: None,
            backend,
            log: None,
            slots: SlotTable::new(),
            damaged: Mutex::default(),
            failure: Failure::default(),
            io_errors: AtomicU32::new(0),
            client_requests: AtomicU32::new(0),
            is_written: AtomicBool::new(false),
            unsettled: Unsettled::default(),
        }
    }

    pub fn id(&self) -> DriveId {
        self.id
    }

    /// The drive's folder, if it was opened from one.
    pub fn root(&self) -> Option<&Path> {
        self.root.as_deref()
    }

    pub fn usage(&self) -> io::Result<Usage> {
        self.backend.usage()
    }

    /// Checks that the drive is still there and has not failed.
    pub async fn probe(&self) -> io::Result<Usage> {
        if let Some(failure) = self.failure.reason() {
            return Err(io::Error::other(failure));
        }
        self.backend.probe().await?;
        self.backend.usage()
    }

    /// Converts an error, and counts it towards the drive's failure if it is an I/O error.
    fn count_error(&self, error: io::Error) -> Error {
        if error.raw_os_error() == Some(libc::EIO) {
            let count = self.io_errors.fetch_add(1, Ordering::Relaxed) + 1;
            if count >= MAX_IO_ERRORS {
                self.failure.set(format!("it has returned {MAX_IO_ERRORS} I/O errors"));
            }
        }
        error.into()
    }

    fn lock_slot(&self, slot: SlotId) -> Result<SlotLock, Error> {
        self.failure.check()?;
        self.slots.try_lock(slot).ok_or_else(|| Error::Unavailable("the shard is being written".into()))
    }

    /// The slot's record in the log, if it has one.
    fn logged(&self, slot: SlotId) -> Option<Arc<Entry>> {
        self.log.as_ref().filter(|_| slot.stripe == 0)?.find(slot.blob)
    }

    /// The right to change the slot's record, if it has one. The record may have moved out by the time this returns.
    async fn exclusive_if_logged(&self, slot: SlotId) -> Option<Exclusive> {
        self.logged(slot)?;
        Some(self.log.as_ref()?.exclusive().await)
    }

    /// Opens a blob's file, if it has one.
    async fn existing_file(&self, blob: BlobId) -> Result<Option<Arc<dyn BlobFile>>, Error> {
        match self.backend.file(blob, false).await {
            Ok(file) => Ok(Some(file)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(self.count_error(error)),
        }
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
        let stored = self.store(Writer::Client, cell_bytes, header, bytes).await;
        // Any earlier, a sweep could clear the note and then miss the file.
        self.unsettled.note(shard.blob);
        stored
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
        bytes: Buffer,
    ) -> Result<(), Error> {
        let slot = Slot::of(header.shard.stripe, cell_bytes)?;
        if bytes.is_empty() || bytes.len() > cell_bytes as usize {
            return Err(Error::Invalid("a shard must hold from one byte to one cell".into()));
        }

        let lock = self.lock_slot(SlotId::of(header.shard))?;
        let usage = self.backend.usage()?;
        if usage.free_bytes < writer.least_free_bytes(usage.capacity_bytes) {
            return Err(Error::Full);
        }

        let mut shard = NewShard { record: Record { cell_bytes, header }, bytes, lock };
        if writer == Writer::Client
            && let Some(log) = self.log_for(&shard).await?
        {
            self.is_written.store(true, Ordering::Relaxed);
            match log.append(shard).await? {
                Appended::Durable => return Ok(()),
                Appended::Declined(declined) => shard = declined,
            }
        }
        self.store_in_file(writer, slot, shard).await
    }

    /// The log, if the shard suits it and the drive has nothing of the shard's blob.
    async fn log_for(&self, shard: &NewShard) -> Result<Option<&Arc<Log>>, Error> {
        let blob = shard.record.header.shard.blob;
        let Some(log) = &self.log else { return Ok(None) };
        // The log is asked first, since a shard may be moving from it to the file.
        if !shard.record.suits(&shard.bytes) || log.find(blob).is_some() {
            return Ok(None);
        }
        let has_file = self.backend.may_have_file(blob) && self.existing_file(blob).await?.is_some();
        Ok((!has_file).then_some(log))
    }

    async fn store_in_file(&self, writer: Writer, slot: Slot, shard: NewShard) -> Result<(), Error> {
        let NewShard { record: Record { header, .. }, mut bytes, lock: _lock } = shard;
        let id = SlotId::of(header.shard);
        let exclusive = self.exclusive_if_logged(id).await;
        let logged = self.logged(id);
        if writer == Writer::Client && logged.as_ref().is_some_and(|entry| entry.record.header != header) {
            return Err(Error::Conflict);
        }

        let file = self.backend.file(id.blob, true).await.map_err(|error| self.count_error(error))?;
        if writer == Writer::Client && logged.is_none() && has_other_shard(&*file, slot, &header).await? {
            return Err(Error::Conflict);
        }

        if id.stripe >= MANY_STRIPES {
            file.expect_writes(slot.end_of_last()).await;
        }
        bytes.pad_to_page();
        self.is_written.store(true, Ordering::Relaxed);
        let written = file.write(slot.offset, [slot.encode_header(&header), bytes]).await;
        written.map_err(|error| self.count_error(error))?;
        self.failure.flush(&*file).await?;
        if let Some(exclusive) = exclusive {
            exclusive.erase(&[id.blob]).await?;
        }
        Ok(())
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

        let damaged = |error| {
            self.note_damage(shard.blob);
            self.count_error(error)
        };
        while let Some(log) = &self.log
            && let Some(entry) = self.logged(SlotId::of(shard))
        {
            if let Some(data) = log.read(&entry, offset, len).await.map_err(damaged)? {
                return part_of(shard, &entry.record.header, offset, len, data);
            }
        }

        let file = self.existing_file(shard.blob).await?.ok_or(Error::NotFound)?;
        let read = self.read_slot(&*file, SlotId::of(shard), slot, offset, len).await;
        let SlotRead { header, data } = read.map_err(damaged)?;
        part_of(shard, &*header?, offset, len, data)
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
            self.slots.headers.lock().pop(&id);
            let [header, data] = file.read_both(slot.offset, [slot.header_bytes, data_bytes]).await?;
            return Ok(SlotRead { header: Header::decode(&header).map(Arc::new), data });
        }

        let start = slot.cell_offset() + u64::from(offset);
        let cached = self.slots.headers.lock().get(&id).cloned();
        if let Some(header) = cached {
            return Ok(SlotRead { header: Ok(header), data: file.read(start, data_bytes).await? });
        }

        let (header, data) = tokio::try_join!(slot.read_header(file), file.read(start, data_bytes))?;
        let header = header.map(Arc::new);
        if let Ok(header) = &header {
            self.slots.headers.lock().put(id, header.clone());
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
        // A record is durable, and is all that a drive has of its blob unless there is a file too.
        let is_logged = self.logged(SlotId { blob, stripe: 0 }).is_some();
        match self.existing_file(blob).await? {
            Some(file) => self.failure.flush(&*file).await,
            None if is_logged => self.failure.check(),
            None => Err(io::Error::from(io::ErrorKind::NotFound).into()),
        }
    }

    /// Empties a stripe's slot, and returns whether anything was in it. The caller must know that the shard is not
    /// needed.
    pub async fn clear(&self, blob: BlobId, stripe: u32, cell_bytes: u32) -> Result<bool, Error> {
        let slot = Slot::of(stripe, cell_bytes)?;
        let id = SlotId { blob, stripe };
        let _lock = self.lock_slot(id)?;
        let exclusive = self.exclusive_if_logged(id).await;

        let mut had_shard = exclusive.is_some();
        if let Some(file) = self.existing_file(blob).await?
            && !slot.read_header(&*file).await?.is_err_and(|error| error == Error::NotFound)
        {
            file.punch(slot.offset, slot.total_bytes()).await?;
            had_shard = true;
        }
        if let Some(exclusive) = exclusive {
            exclusive.erase(&[blob]).await?;
        }
        Ok(had_shard)
    }

    /// Deletes all that the drive has of these blobs, durably. It needs no free space.
    pub async fn remove(&self, blobs: &[BlobId]) -> Result<(), Error> {
        let Some(log) = &self.log else { return Ok(self.backend.remove(blobs).await?) };
        // Without this, a shard that is moving out of the log could get its file after the deletion.
        let exclusive = log.exclusive().await;
        self.backend.remove(blobs).await?;
        exclusive.erase(blobs).await
    }

    /// The blobs that the drive has anything of, among those that belong in one of the [`FOLDERS`].
    pub async fn list(&self, folder: u64) -> io::Result<Vec<BlobId>> {
        let Some(log) = &self.log else { return self.backend.list(folder).await };
        // The log is listed first, since a shard may be moving from it to a file.
        let mut blobs = log.blobs(|blob| blob.spread() % FOLDERS == folder);
        blobs.extend(self.backend.list(folder).await?);
        blobs.sort_unstable();
        blobs.dedup();
        Ok(blobs)
    }

    /// Whether the drive has anything of a blob.
    pub async fn has(&self, blob: BlobId) -> Result<bool, Error> {
        Ok(self.logged(SlotId { blob, stripe: 0 }).is_some() || self.existing_file(blob).await?.is_some())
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

/// Cuts the pages that were read for a part of a shard to that part, and finds its checksums.
fn part_of(
    shard: ShardId,
    header: &Header,
    offset: u32,
    len: u32,
    mut data: Buffer,
) -> Result<(Checksums, Buffer), Error> {
    if header.shard != shard || offset + len > header.len || data.len() < len as usize {
        return Err(Error::Corrupt);
    }
    data.set_len(len as usize);
    let checksums = header.checksums.slice(offset, len).ok_or(Error::Corrupt)?;
    Ok((checksums, data))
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
