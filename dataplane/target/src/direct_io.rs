//! Page-aligned reads, writes and flushes: on io_uring, or on threads where that is forbidden.
#![cfg_attr(not(test), expect(clippy::disallowed_methods, reason = "the simulation uses no real disk"))]

use std::{
    fs::File,
    io::{self, IoSlice, IoSliceMut},
    os::unix::fs::FileExt,
    sync::Arc,
};

use millrace_core::buffer::Buffer;
use millrace_telemetry::metrics::Counter;

use crate::ring::{Done, Ring, Work};

static FLUSHES: Counter<0> =
    Counter::new("target_flushes", "Flushes of the files and folders in which drives keep shards", []);

/// How one drive does its I/O.
pub(crate) enum DirectIo {
    Ring(Ring),
    Threads,
}

/// Runs work that blocks on a thread.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

/// Flushes a file or a folder on the calling thread.
pub(crate) fn sync_blocking(file: &File) -> io::Result<()> {
    FLUSHES.with([]).inc();
    file.sync_all()
}

impl DirectIo {
    /// io_uring if this process may use it, and otherwise threads.
    pub fn best() -> Self {
        Ring::new().map(Self::Ring).unwrap_or_else(|error| {
            tracing::warn!(%error, "io_uring is not available; using threads");
            Self::Threads
        })
    }

    async fn run(&self, file: &Arc<File>, work: Work) -> io::Result<Done> {
        let file = file.clone();
        match self {
            Self::Ring(ring) => ring.run(file, work).await,
            Self::Threads => blocking(move || run_blocking(&file, work)).await,
        }
    }

    /// Reads `len` bytes, or fewer where the file ends.
    pub async fn read(&self, file: &Arc<File>, offset: u64, len: usize) -> io::Result<Buffer> {
        let Done { bytes, work } = self.run(file, Work::Read { offset, buffer: Buffer::new(len) }).await?;
        let Work::Read { mut buffer, .. } = work else { unreachable!("work comes back as it was given") };
        buffer.set_len(bytes);
        Ok(buffer)
    }

    pub async fn read_both(
        &self,
        file: &Arc<File>,
        offset: u64,
        lengths: [usize; 2],
    ) -> io::Result<[Buffer; 2]> {
        let buffers = lengths.map(Buffer::new);
        let Done { bytes, work } = self.run(file, Work::ReadBoth { offset, buffers }).await?;
        let Work::ReadBoth { buffers: [mut first, mut second], .. } = work else {
            unreachable!("work comes back as it was given");
        };
        first.set_len(bytes.min(first.len()));
        second.set_len(bytes - first.len());
        Ok([first, second])
    }

    /// Writes two buffers back to back. A short write is taken for a full drive.
    pub async fn write(&self, file: &Arc<File>, offset: u64, buffers: [Buffer; 2]) -> io::Result<()> {
        let len = buffers[0].len() + buffers[1].len();
        let done = self.run(file, Work::Write { offset, buffers }).await?;
        if done.bytes == len { Ok(()) } else { Err(io::ErrorKind::StorageFull.into()) }
    }

    pub async fn sync(&self, file: &Arc<File>) -> io::Result<()> {
        FLUSHES.with([]).inc();
        self.run(file, Work::Sync).await?;
        Ok(())
    }
}

fn run_blocking(file: &File, mut work: Work) -> io::Result<Done> {
    let bytes = match &mut work {
        Work::Read { offset, buffer } => file.read_at(buffer, *offset)?,
        Work::ReadBoth { offset, buffers } => {
            let mut slices = buffers.each_mut().map(|buffer| IoSliceMut::new(buffer));
            rustix::io::preadv(file, &mut slices, *offset)?
        }
        Work::Write { offset, buffers } => {
            let slices = buffers.each_ref().map(|buffer| IoSlice::new(buffer));
            rustix::io::pwritev(file, &slices, *offset)?
        }
        Work::Sync => {
            file.sync_data()?;
            0
        }
    };
    Ok(Done { bytes, work })
}
