//! A disk that loses and tears what was not flushed, rots, stalls and dies.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use async_trait::async_trait;
use millrace_core::{
    blob::Blob,
    buffer::{Buffer, PAGE_BYTES},
    ids::{BlobId, DriveId},
};
use millrace_storage_node::backup::files::Files;
use millrace_target::{
    backend::{Backend, BlobFile, FOLDERS, Usage},
    drive::Drive,
};
use parking_lot::Mutex;
use tokio::time::Instant;

use super::world::{Bug, Checker, Process, World};

const SECTOR_BYTES: usize = 512;

/// The size of a blob's shard slots: a page of header, and a cell. A bundle's cells may be larger than its volume's.
pub fn slot_bytes(blob: &Blob) -> usize {
    PAGE_BYTES + blob.layout.cell_bytes as usize
}

#[derive(Clone, Default)]
pub struct Contents {
    pub bytes: Vec<u8>,
    /// `None` until the file's name is durable.
    pub durable: Option<Vec<u8>>,
    version: u64,
    durable_version: u64,
    is_removed: bool,
}

#[derive(Clone, Default)]
pub struct Named {
    pub bytes: Vec<u8>,
    flushed: usize,
}

pub struct Disk {
    pub id: DriveId,
    pub files: Mutex<BTreeMap<BlobId, Arc<Mutex<Contents>>>>,
    /// The backup, and the drive's other files of its own.
    pub named: Mutex<BTreeMap<String, Named>>,
    pub is_dead: Mutex<bool>,
    pub stalled_until: Mutex<Instant>,
}

impl Disk {
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            id: DriveId(uuid::Uuid::from_u128(fastrand::u128(..))),
            files: Default::default(),
            named: Default::default(),
            is_dead: false.into(),
            stalled_until: Instant::now().into(),
        })
    }

    /// Each sector that was not flushed may or may not have reached the disk.
    pub fn lose_power(&self) {
        for file in self.named.lock().values_mut() {
            // A fraction, since the length of a record depends on the real clock.
            let kept = (file.bytes.len() - file.flushed) * fastrand::usize(..=2) / 2;
            file.bytes.truncate(file.flushed + kept);
        }
        self.files.lock().retain(|_, file| {
            let mut file = file.lock();
            let mut kept = match file.durable.take() {
                None if fastrand::bool() => return false,
                durable => durable.unwrap_or_default(),
            };
            if kept != file.bytes {
                kept.resize(if fastrand::bool() { file.bytes.len() } else { kept.len() }, 0);
                for (old, new) in kept
                    .chunks_mut(SECTOR_BYTES)
                    .zip(file.bytes.chunks(SECTOR_BYTES))
                    .filter(|_| fastrand::bool())
                {
                    old.copy_from_slice(new);
                }
            }
            file.durable = Some(kept.clone());
            file.bytes = kept;
            true
        });
    }

    /// What would be there after a power cut that kept nothing unflushed.
    pub fn durable_copy(&self) -> Arc<Self> {
        let durable = |(blob, file): (&BlobId, &Arc<Mutex<Contents>>)| {
            Some((
                *blob,
                Arc::new(Mutex::new(Contents { bytes: file.lock().durable.clone()?, ..Contents::default() })),
            ))
        };
        let files = self.files.lock().iter().filter_map(durable).collect::<BTreeMap<_, _>>().into();
        Arc::new(Self {
            id: self.id,
            files,
            named: Default::default(),
            is_dead: (*self.is_dead.lock()).into(),
            stalled_until: Instant::now().into(),
        })
    }

    /// The checker for whatever is deleted. `stripe` is `None` for a whole file.
    fn check_freeing(&self, world: &World, id: BlobId, stripe: Option<u32>) {
        let (map, blobs) = world.truth(|store| (store.map(), store.blobs()));
        let Some(blob) = world.recorded.lock().get(&id).cloned() else {
            world.note_freed(id, Some(self.id));
            return;
        };
        let target = map.targets.iter().find(|target| target.drive == self.id).map(|target| target.id);
        let live_shard = blob.shards().find(|shard| {
            stripe.is_none_or(|stripe| stripe == shard.stripe)
                && blob.target(&map, shard.stripe, shard.index) == target
        });
        // A copy that a move left behind may go at any time.
        let Some(shard) = live_shard else { return };
        if blobs.iter().any(|blob| blob.id == id) {
            world.violate(Checker::NothingLiveIsFreed, format!("shard {shard} was deleted from its target"));
        } else {
            world.note_freed(id, Some(self.id));
        }
    }
}

/// A disk as one process has it. With no process, it is read at once, for a checker.
#[derive(Clone)]
pub struct Attached(pub Arc<Disk>, pub Option<Arc<Process>>);

struct File(Attached, BlobId, Arc<Mutex<Contents>>);

impl Attached {
    async fn access(&self) -> io::Result<()> {
        if let Some(process) = &self.1 {
            let ready = (*self.0.stalled_until.lock())
                .max(Instant::now() + Duration::from_millis(fastrand::u64(..3)));
            tokio::time::sleep_until(ready).await;
            process.step().await;
        }
        if *self.0.is_dead.lock() { Err(io::Error::from_raw_os_error(libc::EIO)) } else { Ok(()) }
    }

    fn world(&self) -> &World {
        &self.1.as_ref().unwrap().world
    }
}

#[async_trait]
impl Backend for Attached {
    async fn file(&self, blob: BlobId, create: bool) -> io::Result<Arc<dyn BlobFile>> {
        self.access().await?;
        let mut files = self.0.files.lock();
        if !create && !files.contains_key(&blob) {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(Arc::new(File(self.clone(), blob, files.entry(blob).or_default().clone())))
    }

    async fn remove(&self, blobs: &[BlobId]) -> io::Result<()> {
        for blob in blobs.iter().filter(|_| self.world().bug != Some(Bug::FilesAreNotRemoved)) {
            self.access().await?;
            if let Some(file) = self.0.files.lock().remove(blob) {
                file.lock().is_removed = true;
                self.0.check_freeing(self.world(), *blob, None);
            }
        }
        Ok(())
    }

    async fn list(&self, folder: u64) -> io::Result<Vec<BlobId>> {
        self.access().await?;
        Ok(self.0.files.lock().keys().copied().filter(|blob| blob.spread() % FOLDERS == folder).collect())
    }

    async fn probe(&self) -> io::Result<()> {
        self.access().await
    }

    fn usage(&self) -> io::Result<Usage> {
        Ok(Usage { disk: 0, capacity_bytes: 1 << 40, free_bytes: 1 << 39 })
    }
}

#[async_trait]
impl Files for Attached {
    async fn read(&self, name: &str, offset: u64, len: usize) -> io::Result<Vec<u8>> {
        self.access().await?;
        let named = self.0.named.lock();
        let bytes = &named.get(name).ok_or(io::ErrorKind::NotFound)?.bytes[offset as usize..];
        Ok(bytes[..len.min(bytes.len())].to_vec())
    }

    async fn write(&self, name: &str, offset: u64, bytes: Vec<u8>) -> io::Result<()> {
        self.access().await?;
        let mut named = self.0.named.lock();
        let file = named.entry(name.into()).or_default();
        file.flushed = file.flushed.min(offset as usize);
        file.bytes.splice(offset as usize.., bytes);
        Ok(())
    }

    async fn flush(&self, name: &str) -> io::Result<()> {
        self.access().await?;
        let mut named = self.0.named.lock();
        let file = named.get_mut(name).ok_or(io::ErrorKind::NotFound)?;
        file.flushed = file.bytes.len();
        Ok(())
    }

    async fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.access().await?;
        let mut named = self.0.named.lock();
        let file = named.remove(from).ok_or(io::ErrorKind::NotFound)?;
        named.insert(to.into(), file);
        Ok(())
    }

    async fn remove(&self, name: &str) -> io::Result<()> {
        self.access().await?;
        self.0.named.lock().remove(name);
        Ok(())
    }
}

impl File {
    /// Whether the slot has a whole shard that is another drive's now, which even the stripe's target may empty.
    async fn has_others_shard(&self, stripe: u32) -> bool {
        let Attached(disk, _) = &self.0;
        let Some(blob) = self.0.world().recorded.lock().get(&self.1).cloned() else { return false };
        let map = self.0.world().truth(|store| store.map());
        let drive = Drive::on(disk.id, Box::new(Attached(disk.clone(), None)));
        for shard in blob.shards().filter(|shard| shard.stripe == stripe).collect::<Vec<_>>() {
            let len = blob.shard_len(stripe, shard.index);
            if drive.check(shard, blob.layout.cell_bytes, len).await.is_ok() {
                let target = blob.target(&map, stripe, shard.index).and_then(|target| map.target(target));
                return target.is_some_and(|target| target.drive != disk.id);
            }
        }
        false
    }

    fn change(&self, offset: usize, bytes: &[u8]) {
        let mut file = self.2.lock();
        let len = file.bytes.len().max(offset + bytes.len());
        file.bytes.resize(len, 0);
        file.bytes[offset..offset + bytes.len()].copy_from_slice(bytes);
        file.version += 1;
    }
}

#[async_trait]
impl BlobFile for File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.2.lock().bytes.len() as u64)
    }

    fn is_removed(&self) -> io::Result<bool> {
        Ok(self.2.lock().is_removed)
    }

    async fn read(&self, offset: u64, len: usize) -> io::Result<Buffer> {
        self.0.access().await?;
        let bytes = &self.2.lock().bytes;
        Ok(Buffer::copy_of(&bytes[bytes.len().min(offset as usize)..bytes.len().min(offset as usize + len)]))
    }

    async fn write(&self, offset: u64, buffers: [Buffer; 2]) -> io::Result<()> {
        self.0.access().await?;
        self.change(offset as usize, &[&buffers[0][..], &buffers[1][..]].concat());
        Ok(())
    }

    async fn punch(&self, offset: u64, len: u64) -> io::Result<()> {
        self.0.access().await?;
        // Of a blob that has never had a record, no stripe is live.
        let slot_bytes = self.0.world().recorded.lock().get(&self.1).map(slot_bytes);
        let stripe = slot_bytes.map_or(0, |slot_bytes| offset as usize / slot_bytes) as u32;
        if !self.has_others_shard(stripe).await {
            self.0.0.check_freeing(self.0.world(), self.1, Some(stripe));
        }
        self.change(offset as usize, &vec![0; len as usize]);
        Ok(())
    }

    async fn flush(&self) -> io::Result<()> {
        let Contents { bytes, version, .. } = self.2.lock().clone();
        self.0.access().await?;
        let mut file = self.2.lock();
        if version >= file.durable_version && self.0.world().bug != Some(Bug::FlushDoesNothing) {
            file.durable = Some(bytes);
            file.durable_version = version;
        }
        if file.is_removed { Err(io::ErrorKind::NotFound.into()) } else { Ok(()) }
    }
}
