//! A modelled PCIe 5 NVMe drive. It keeps its shards' headers, and reads their cells as zeros.

use std::{collections::BTreeMap, io, sync::Arc, time::Duration};

use async_trait::async_trait;
use millrace_core::{buffer::Buffer, ids::BlobId};
use millrace_target::backend::{Backend, BlobFile, FOLDERS, Usage};
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::clock::{Clock, Servers, at_rate};

const READ_BYTES_PER_SECOND: f64 = 12e9;
const WRITE_BYTES_PER_SECOND: f64 = 5e9;
const READ_LATENCY: Duration = Duration::from_micros(90);
const WRITE_LATENCY: Duration = Duration::from_micros(30);
/// A flush includes a commit of the file system's journal.
const FLUSH_LATENCY: Duration = Duration::from_micros(300);
const OPEN_LATENCY: Duration = Duration::from_micros(50);
/// One request in a hundred takes this much longer, and one in a thousand four times as much.
const TAIL: Duration = Duration::from_millis(1);

#[derive(Clone)]
pub struct Nvme(Arc<Device>);

struct Device {
    clock: Arc<Clock>,
    bus: Servers,
    depth: Semaphore,
    files: Mutex<BTreeMap<BlobId, Arc<Headers>>>,
}

/// By their offsets in the file.
type Headers = Mutex<BTreeMap<u64, Vec<u8>>>;

struct File(Arc<Device>, Arc<Headers>);

impl Nvme {
    pub fn new(clock: &Arc<Clock>, depth: usize) -> Self {
        let bus = Servers::new(clock, 1);
        Self(Arc::new(Device {
            clock: clock.clone(),
            bus,
            depth: Semaphore::new(depth),
            files: Mutex::default(),
        }))
    }
}

impl Device {
    async fn serve(&self, latency: Duration, transfer: Duration) {
        let _in_flight = self.depth.acquire().await;
        let tail = match fastrand::u32(..1000) {
            0 => 4 * TAIL,
            1..=10 => TAIL,
            _ => Duration::ZERO,
        };
        self.clock.wait(latency + tail).await;
        if !transfer.is_zero() {
            self.bus.serve(transfer).await;
        }
    }
}

#[async_trait]
impl Backend for Nvme {
    async fn file(&self, blob: BlobId, create: bool) -> io::Result<Arc<dyn BlobFile>> {
        if create && !self.0.files.lock().contains_key(&blob) {
            self.0.clock.wait(OPEN_LATENCY).await;
            self.0.files.lock().entry(blob).or_default();
        }
        let headers = self.0.files.lock().get(&blob).cloned().ok_or(io::ErrorKind::NotFound)?;
        Ok(Arc::new(File(self.0.clone(), headers)))
    }

    async fn remove(&self, blobs: &[BlobId]) -> io::Result<()> {
        self.0.files.lock().retain(|blob, _| !blobs.contains(blob));
        Ok(())
    }

    async fn list(&self, folder: u64) -> io::Result<Vec<BlobId>> {
        Ok(self.0.files.lock().keys().copied().filter(|blob| blob.spread() % FOLDERS == folder).collect())
    }

    async fn probe(&self) -> io::Result<()> {
        Ok(())
    }

    fn usage(&self) -> io::Result<Usage> {
        Ok(Usage { disk: Arc::as_ptr(&self.0) as u64, capacity_bytes: 15 << 40, free_bytes: 14 << 40 })
    }
}

impl File {
    fn bytes_at(&self, offset: u64, len: usize) -> Buffer {
        let mut buffer = Buffer::new(len);
        match self.1.lock().get(&offset) {
            Some(header) => buffer.copy_from_slice(header),
            None => buffer.fill(0),
        }
        buffer
    }
}

#[async_trait]
impl BlobFile for File {
    /// No slot is written twice here, and a real file system finds that one is a hole with no I/O.
    fn size(&self) -> io::Result<u64> {
        Ok(0)
    }

    fn is_removed(&self) -> io::Result<bool> {
        Ok(false)
    }

    async fn read(&self, offset: u64, len: usize) -> io::Result<Buffer> {
        self.0.serve(READ_LATENCY, at_rate(len, READ_BYTES_PER_SECOND)).await;
        Ok(self.bytes_at(offset, len))
    }

    async fn read_both(&self, offset: u64, [first, second]: [usize; 2]) -> io::Result<[Buffer; 2]> {
        self.0.serve(READ_LATENCY, at_rate(first + second, READ_BYTES_PER_SECOND)).await;
        Ok([self.bytes_at(offset, first), self.bytes_at(offset + first as u64, second)])
    }

    async fn write(&self, offset: u64, [header, cell]: [Buffer; 2]) -> io::Result<()> {
        let len = header.len() + cell.len();
        self.1.lock().insert(offset, header.to_vec());
        drop((header, cell));
        self.0.serve(WRITE_LATENCY, at_rate(len, WRITE_BYTES_PER_SECOND)).await;
        Ok(())
    }

    async fn punch(&self, offset: u64, _: u64) -> io::Result<()> {
        self.1.lock().remove(&offset);
        Ok(())
    }

    async fn flush(&self) -> io::Result<()> {
        self.0.serve(FLUSH_LATENCY, Duration::ZERO).await;
        Ok(())
    }
}
