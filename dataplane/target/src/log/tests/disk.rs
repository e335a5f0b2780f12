//! A drive in memory, with a log of a few pages. It delays and reorders requests, counts them, and can fail or lose power.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use async_trait::async_trait;
use millrace_core::{
    buffer::Buffer,
    ids::{BlobId, DriveId},
};
use parking_lot::{Mutex, MutexGuard};

use crate::{
    backend::{Backend, BlobFile, FOLDERS, Usage},
    drive::Drive,
    log::{Limits, Parts, Recovered, Segment, SegmentStore, record},
};

pub const LIMITS: Limits =
    Limits { total_bytes: 320 << 10, least_segment_bytes: 32 << 10, most_segment_bytes: 64 << 10 };
pub const CAPACITY_BYTES: u64 = 1 << 30;
const SECTOR_BYTES: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Name {
    Blob(BlobId),
    Segment(u64),
}

#[derive(Default)]
pub struct Contents {
    pub bytes: Vec<u8>,
    /// `None` until the file's name is durable.
    durable: Option<Vec<u8>>,
    is_removed: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Counts {
    pub opens: u32,
    pub reads: u32,
    pub writes: u32,
    pub flushes: u32,
}

pub struct State {
    pub files: BTreeMap<Name, Arc<Mutex<Contents>>>,
    pub counts: Counts,
    pub free_bytes: u64,
    /// The share of writes to segments that report an error, although they land.
    pub write_failures: f32,
    pub do_flushes_fail: bool,
    /// How long a read waits before it looks at the file.
    pub read_delay: Duration,
    /// The longest that any other request takes.
    pub most_delay_ms: u64,
    rng: fastrand::Rng,
    /// Counts the crashes. A request of an earlier process never ends.
    process: u64,
}

#[derive(Clone)]
pub struct Disk(Arc<Mutex<State>>);

/// A disk as one process has it.
#[derive(Clone)]
struct Attached {
    disk: Disk,
    process: u64,
}

struct File {
    attached: Attached,
    name: Name,
    contents: Arc<Mutex<Contents>>,
}

impl Disk {
    pub fn new(seed: u64) -> Self {
        Self(Arc::new(Mutex::new(State {
            files: BTreeMap::new(),
            counts: Counts::default(),
            free_bytes: 1 << 29,
            write_failures: 0.0,
            do_flushes_fail: false,
            read_delay: Duration::ZERO,
            most_delay_ms: 0,
            rng: fastrand::Rng::with_seed(seed),
            process: 0,
        })))
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock()
    }

    pub fn take_counts(&self) -> Counts {
        std::mem::take(&mut self.state().counts)
    }

    pub fn segment_bytes(&self) -> u64 {
        let state = self.state();
        let segments = state.files.iter().filter(|(name, _)| matches!(name, Name::Segment(_)));
        segments.map(|(_, contents)| contents.lock().bytes.len() as u64).sum()
    }

    /// Each sector and each name that was not flushed may or may not have reached the disk.
    pub fn lose_power(&self) {
        let State { files, rng, process, .. } = &mut *self.state();
        *process += 1;
        files.retain(|_, contents| {
            let mut contents = contents.lock();
            let mut kept = match contents.durable.take() {
                None if rng.bool() => return false,
                durable => durable.unwrap_or_default(),
            };
            if rng.bool() {
                kept.resize(contents.bytes.len(), 0);
            }
            for (old, new) in kept.chunks_mut(SECTOR_BYTES).zip(contents.bytes.chunks(SECTOR_BYTES)) {
                if rng.bool() {
                    old.copy_from_slice(new);
                }
            }
            contents.durable = Some(kept.clone());
            contents.bytes = kept;
            true
        });
    }

    /// Kills the process that has the disk, and opens the drive in another.
    pub fn open(&self) -> Arc<Drive> {
        let mut state = self.state();
        state.process += 1;
        let attached = Attached { disk: self.clone(), process: state.process };

        let mut recovered = Vec::new();
        for (&name, shared) in &state.files {
            let Name::Segment(number) = name else { continue };
            let mut contents = shared.lock();
            contents.durable = Some(contents.bytes.clone());
            let bytes = contents.bytes.len() as u64;
            let records = record::scan(bytes, |buffer, offset| {
                buffer.copy_from_slice(&contents.bytes[offset as usize..][..buffer.len()]);
                Ok(())
            });
            let file = Arc::new(File { attached: attached.clone(), name, contents: shared.clone() });
            recovered.push(Recovered { segment: Segment { number, bytes, file }, records: records.unwrap() });
        }
        let parts = Parts { store: Box::new(attached.clone()), recovered, limits: LIMITS };
        Arc::new(Drive::with_log(DriveId(uuid::Uuid::nil()), Arc::new(attached), parts))
    }
}

impl Attached {
    async fn wait(&self) {
        let delay_ms = {
            let state = &mut *self.disk.state();
            state.rng.u64(0..=state.most_delay_ms)
        };
        tokio::time::sleep(Duration::from_millis(1 + delay_ms)).await;
        if self.disk.state().process != self.process {
            std::future::pending::<()>().await;
        }
    }

    async fn open(&self, name: Name, create: bool) -> io::Result<Arc<dyn BlobFile>> {
        self.wait().await;
        let mut state = self.disk.state();
        state.counts.opens += 1;
        if !create && !state.files.contains_key(&name) {
            return Err(io::ErrorKind::NotFound.into());
        }
        Ok(Arc::new(File {
            attached: self.clone(),
            name,
            contents: state.files.entry(name).or_default().clone(),
        }))
    }

    async fn unlink(&self, name: Name) {
        self.wait().await;
        if let Some(contents) = self.disk.state().files.remove(&name) {
            contents.lock().is_removed = true;
        }
    }
}

#[async_trait]
impl Backend for Attached {
    async fn file(&self, blob: BlobId, create: bool) -> io::Result<Arc<dyn BlobFile>> {
        self.open(Name::Blob(blob), create).await
    }

    fn may_have_file(&self, blob: BlobId) -> bool {
        self.disk.state().files.contains_key(&Name::Blob(blob))
    }

    async fn remove(&self, blobs: &[BlobId]) -> io::Result<()> {
        for blob in blobs {
            self.unlink(Name::Blob(*blob)).await;
        }
        Ok(())
    }

    async fn list(&self, folder: u64) -> io::Result<Vec<BlobId>> {
        self.wait().await;
        let in_folder = |name: &Name| match name {
            Name::Blob(blob) if blob.spread() % FOLDERS == folder => Some(*blob),
            _ => None,
        };
        Ok(self.disk.state().files.keys().filter_map(in_folder).collect())
    }

    async fn probe(&self) -> io::Result<()> {
        Ok(())
    }

    fn usage(&self) -> io::Result<Usage> {
        Ok(Usage { disk: 0, capacity_bytes: CAPACITY_BYTES, free_bytes: self.disk.state().free_bytes })
    }
}

#[async_trait]
impl SegmentStore for Attached {
    async fn create(&self, number: u64) -> io::Result<Arc<dyn BlobFile>> {
        self.open(Name::Segment(number), true).await
    }

    async fn delete(&self, number: u64) -> io::Result<()> {
        self.unlink(Name::Segment(number)).await;
        Ok(())
    }
}

impl File {
    fn change(&self, offset: u64, bytes: &[u8]) {
        let mut contents = self.contents.lock();
        let end = offset as usize + bytes.len();
        if contents.bytes.len() < end {
            let missing = vec![0; end - contents.bytes.len()];
            contents.bytes.extend_from_slice(&missing);
        }
        contents.bytes[offset as usize..end].copy_from_slice(bytes);
    }
}

#[async_trait]
impl BlobFile for File {
    fn size(&self) -> io::Result<u64> {
        Ok(self.contents.lock().bytes.len() as u64)
    }

    fn is_removed(&self) -> io::Result<bool> {
        Ok(self.contents.lock().is_removed)
    }

    async fn read(&self, offset: u64, len: usize) -> io::Result<Buffer> {
        let delay = self.attached.disk.state().read_delay;
        tokio::time::sleep(delay).await;
        self.attached.wait().await;
        self.attached.disk.state().counts.reads += 1;
        let contents = self.contents.lock();
        let rest = contents.bytes.get(offset as usize..).unwrap_or_default();
        Ok(Buffer::copy_of(&rest[..len.min(rest.len())]))
    }

    async fn write(&self, offset: u64, buffers: [Buffer; 2]) -> io::Result<()> {
        self.attached.wait().await;
        self.change(offset, &[&buffers[0][..], &buffers[1][..]].concat());
        let mut state = self.attached.disk.state();
        state.counts.writes += 1;
        if matches!(self.name, Name::Segment(_)) && state.rng.f32() < state.write_failures {
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        Ok(())
    }

    async fn punch(&self, offset: u64, len: u64) -> io::Result<()> {
        self.attached.wait().await;
        self.change(offset, &vec![0; len.min(self.size()?.saturating_sub(offset)) as usize]);
        Ok(())
    }

    async fn flush(&self) -> io::Result<()> {
        self.attached.wait().await;
        let mut state = self.attached.disk.state();
        state.counts.flushes += 1;
        if state.do_flushes_fail {
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        let mut contents = self.contents.lock();
        contents.durable = Some(contents.bytes.clone());
        if contents.is_removed { Err(io::ErrorKind::NotFound.into()) } else { Ok(()) }
    }
}
