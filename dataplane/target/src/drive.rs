//! The shard store: a labelled folder, normally the root of a file system on one drive.
//!
//! `shards/NN/BLOB` holds this drive's shards of one blob. A drive has at most one shard of a stripe, in
//! the slot of that stripe's number. A slot is a header, padded to whole pages, and then the cell. The
//! header names the shard and carries its checksums, so a drive describes itself and needs no index.

use std::{
    fs::{self, File},
    io,
    num::NonZeroUsize,
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use lru::LruCache;
use millrace_core::{
    blob::MAX_BLOB_BYTES,
    buffer::{Buffer, PAGE_BYTES},
    checksum::{BLOCK_BYTES, Checksums},
    ids::{BlobId, DriveId, PoolId, ShardId},
    layout::is_valid_cell_size,
    record,
};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{
    direct_io::{DirectIo, blocking},
    flush::Flushed,
    label::{self, Label},
    protocol::Error,
};

const SHARDS: &str = "shards";
const FOLDERS: u64 = 16;
const OPEN_FILES: NonZeroUsize = NonZeroUsize::new(64).expect("not zero");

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
}

impl Slot {
    fn of(shard: ShardId, cell_bytes: u32) -> Result<Self, Error> {
        if !is_valid_cell_size(cell_bytes)
            || u64::from(shard.stripe) * u64::from(cell_bytes) >= MAX_BLOB_BYTES
        {
            return Err(Error::Invalid("the cell size or the stripe is out of range".into()));
        }
        let header_bytes = (128 + 4 * (cell_bytes / BLOCK_BYTES) as usize).next_multiple_of(PAGE_BYTES);
        Ok(Self {
            offset: u64::from(shard.stripe) * (header_bytes as u64 + u64::from(cell_bytes)),
            header_bytes,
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

    async fn header(self, io: &DirectIo, file: &Arc<File>) -> Result<Header, Error> {
        let bytes = io.read(file, self.offset, self.header_bytes).await?;
        match bytes.split_first_chunk::<4>().map(|(len, rest)| (u32::from_le_bytes(*len) as usize, rest)) {
            None | Some((0, _)) => Err(Error::NotFound),
            Some((len, rest)) => {
                rest.get(..len).and_then(|body| record::decode(body).ok()).ok_or(Error::Corrupt)
            }
        }
    }
}

struct BlobFile {
    flushed: Flushed,
    /// Set once the file's name is known to be durable.
    named: OnceLock<()>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    /// The device number of the file system.
    pub disk: u64,
    pub capacity_bytes: u64,
    pub free_bytes: u64,
}

pub struct Drive {
    root: PathBuf,
    label: Label,
    io: DirectIo,
    open_flags: i32,
    folders: Vec<Flushed>,
    files: Mutex<LruCache<BlobId, Arc<BlobFile>>>,
    /// The slots being written, so that two writers cannot both find one empty.
    writing: Mutex<Vec<(BlobId, u32)>>,
    failure: OnceLock<String>,
    /// Keeps a second daemon off the drive.
    _lock: File,
}

impl Drive {
    /// Whether the folder holds nothing but, at most, an interrupted format.
    pub fn is_blank(root: &Path) -> io::Result<bool> {
        let interrupted = root.join(label::DRAFT_FILE).exists();
        for entry in fs::read_dir(root)? {
            let name = entry?.file_name();
            if name != "lost+found" && !(interrupted && (name == label::DRAFT_FILE || name == SHARDS)) {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Labels a blank folder, and refuses any other.
    pub fn format(root: &Path, pool: PoolId) -> io::Result<()> {
        if !Self::is_blank(root)? {
            return Err(io::Error::other("it holds other files"));
        }
        Label::generate(pool).write(root, || {
            (0..FOLDERS).try_for_each(|number| fs::create_dir_all(folder(root, number)))?;
            File::open(root.join(SHARDS))?.sync_all()
        })
    }

    pub fn open(root: &Path, pool: PoolId) -> io::Result<Self> {
        Self::open_with(root, pool, DirectIo::best)
    }

    fn open_with(root: &Path, pool: PoolId, io: impl FnOnce() -> DirectIo) -> io::Result<Self> {
        let Some(label) = Label::read(root)? else {
            return Err(io::Error::other(match Self::is_blank(root) {
                Ok(true) => "it is empty".into(),
                Ok(false) => "it holds other files, and no label".into(),
                Err(error) if error.kind() == io::ErrorKind::NotFound => "it is missing".into(),
                Err(error) => error.to_string(),
            }));
        };
        if label.pool != pool {
            return Err(io::Error::other(format!("it belongs to another pool, {}", label.pool.uuid)));
        }
        let lock = File::open(root)?;
        lock.try_lock().map_err(|_| io::Error::other("another Millrace process is using it"))?;
        let direct =
            File::options().read(true).custom_flags(libc::O_DIRECT).open(root.join(label::FILE)).is_ok();
        if !direct {
            tracing::warn!(drive = %root.display(), "the file system has no O_DIRECT; using the page cache");
        }
        let folders = (0..FOLDERS).map(|number| File::open(folder(root, number)).map(Flushed::new));
        Ok(Self {
            root: root.into(),
            label,
            io: io(),
            open_flags: if direct { libc::O_DIRECT } else { 0 },
            folders: folders.collect::<io::Result<_>>()?,
            files: Mutex::new(LruCache::new(OPEN_FILES)),
            writing: Mutex::default(),
            failure: OnceLock::new(),
            _lock: lock,
        })
    }

    pub fn id(&self) -> DriveId {
        self.label.drive
    }

    /// Checks that the drive is still there and has not failed. This blocks.
    pub fn probe(&self) -> io::Result<Usage> {
        if let Some(failure) = self.failure.get() {
            return Err(io::Error::other(failure.clone()));
        }
        if Label::read(&self.root)? != Some(self.label) || !self.root.join(SHARDS).is_dir() {
            return Err(io::Error::other("its contents are gone"));
        }
        let stats = rustix::fs::statvfs(&self.root)?;
        Ok(Usage {
            disk: fs::metadata(&self.root)?.dev(),
            capacity_bytes: stats.f_blocks * stats.f_frsize,
            free_bytes: stats.f_bavail * stats.f_frsize,
        })
    }

    fn path(&self, blob: BlobId) -> PathBuf {
        folder(&self.root, blob.spread() % FOLDERS).join(blob.to_string())
    }

    async fn file(&self, blob: BlobId, create: bool) -> io::Result<Arc<BlobFile>> {
        if let Some(file) = self.files.lock().get(&blob) {
            return Ok(file.clone());
        }
        let mut options = File::options();
        options.read(true).write(true).create(create).mode(0o600).custom_flags(self.open_flags);
        let path = self.path(blob);
        let file = blocking(move || options.open(path)).await?;
        let mut files = self.files.lock();
        // Checked under the lock that `delete` takes, or a cached descriptor could pin a deleted file.
        if file.metadata()?.nlink() == 0 {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(files
            .get_or_insert(blob, || {
                Arc::new(BlobFile { flushed: Flushed::new(file), named: OnceLock::new() })
            })
            .clone())
    }

    /// Returns once the shard is durable. Storing the same bytes again is harmless.
    pub async fn put(
        &self,
        shard: ShardId,
        cell_bytes: u32,
        checksums: Checksums,
        bytes: Buffer,
    ) -> Result<(), Error> {
        let slot = Slot::of(shard, cell_bytes)?;
        if bytes.is_empty() || bytes.len() > cell_bytes as usize {
            return Err(Error::Invalid("a shard must hold from one byte to one cell".into()));
        }
        if !checksums.matches(shard, 0, &bytes) {
            return Err(Error::Corrupt);
        }
        if let Some(failure) = self.failure.get() {
            return Err(Error::Unavailable(failure.clone()));
        }
        let key = (shard.blob, shard.stripe);
        {
            let mut writing = self.writing.lock();
            if writing.contains(&key) {
                return Err(Error::Unavailable("the shard is being written".into()));
            }
            writing.push(key);
        }
        let outcome = self.store(slot, Header { shard, len: bytes.len() as u32, checksums }, bytes).await;
        self.writing.lock().retain(|other| *other != key);
        outcome
    }

    async fn store(&self, slot: Slot, header: Header, mut bytes: Buffer) -> Result<(), Error> {
        let blob = header.shard.blob;
        let entry = self.file(blob, true).await?;
        let file = &entry.flushed.file;
        if file.metadata()?.len() > slot.offset
            && slot.header(&self.io, file).await.is_ok_and(|old| old != header)
        {
            return Err(Error::Conflict);
        }
        bytes.pad_to_page();
        self.io.write(file, slot.offset, [slot.encode(&header), bytes]).await?;
        let name = async {
            if entry.named.get().is_none() {
                self.folders[(blob.spread() % FOLDERS) as usize].flush(&self.io).await?;
                let _ = entry.named.set(());
            }
            Ok(())
        };
        let (data, name) = tokio::join!(entry.flushed.flush(&self.io), name);
        if let Err(error) = data.and(name) {
            let _ = self.failure.set(format!("a flush failed: {error}"));
            return Err(Error::Unavailable(error.to_string()));
        }
        if file.metadata()?.nlink() == 0 {
            self.files.lock().pop(&blob);
            return Err(Error::Unavailable("the shard's file was removed".into()));
        }
        Ok(())
    }

    /// The bytes are not checked here: the reader does that, which covers the network as well.
    pub async fn get(
        &self,
        shard: ShardId,
        cell_bytes: u32,
        offset: u32,
        len: u32,
    ) -> Result<(Checksums, Buffer), Error> {
        let slot = Slot::of(shard, cell_bytes)?;
        if len == 0 || !offset.is_multiple_of(BLOCK_BYTES) || offset.saturating_add(len) > cell_bytes {
            return Err(Error::Invalid("the range must start at a block and lie within the cell".into()));
        }
        let entry = match self.file(shard.blob, false).await {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Err(Error::NotFound),
            other => other?,
        };
        let file = &entry.flushed.file;
        let start = slot.offset + slot.header_bytes as u64 + u64::from(offset);
        let data = self.io.read(file, start, (len as usize).next_multiple_of(PAGE_BYTES));
        let (header, data) = tokio::join!(slot.header(&self.io, file), data);
        let (header, mut data) = (header?, data?);
        if header.shard != shard || offset + len > header.len || data.len() < len as usize {
            return Err(Error::Corrupt);
        }
        data.set_len(len as usize);
        Ok((header.checksums.slice(offset, len).ok_or(Error::Corrupt)?, data))
    }

    pub async fn delete(&self, blobs: &[BlobId]) -> Result<(), Error> {
        let paths: Vec<PathBuf> = blobs.iter().map(|blob| self.path(*blob)).collect();
        blocking(move || {
            paths.iter().try_for_each(|path| match fs::remove_file(path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                other => other,
            })
        })
        .await?;
        let closing: Vec<_> = blobs.iter().filter_map(|blob| self.files.lock().pop(blob)).collect();
        // Closing the last descriptor of a large deleted file takes a while.
        tokio::task::spawn_blocking(|| drop(closing));
        // Unflushed, a deletion could be undone by a power cut after its record has gone.
        for (number, folder) in (0..).zip(&self.folders) {
            if blobs.iter().any(|blob| blob.spread() % FOLDERS == number) {
                folder.flush(&self.io).await?;
            }
        }
        Ok(())
    }
}

fn folder(root: &Path, number: u64) -> PathBuf {
    root.join(format!("{SHARDS}/{number:02}"))
}

#[cfg(test)]
mod tests;
