//! Page-aligned reads, writes and flushes: on io_uring, or on threads where that is forbidden.
#![cfg_attr(not(test), expect(clippy::disallowed_methods, reason = "the simulation uses no real disk"))]

use std::{
    fs::File,
    io::{self, IoSlice, IoSliceMut},
    os::unix::fs::FileExt,
    sync::Arc,
};

use millrace_core::buffer::Buffer;

use crate::ring::{Ring, Work};

pub enum DirectIo {
    Ring(Ring),
    Threads,
}

pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    tokio::task::spawn_blocking(work).await?
}

impl DirectIo {
    pub fn best() -> Self {
        Ring::new().map(Self::Ring).unwrap_or_else(|error| {
            tracing::warn!(%error, "io_uring is not available; using threads");
            Self::Threads
        })
    }

    async fn run(&self, file: &Arc<File>, mut work: Work) -> io::Result<(usize, Work)> {
        let file = file.clone();
        if let Self::Ring(ring) = self {
            return ring.run(file, work).await;
        }
        blocking(move || {
            let count = match &mut work {
                Work::Read(offset, buffer) => file.read_at(buffer, *offset)?,
                Work::ReadBoth(offset, buffers) => {
                    rustix::io::preadv(&file, &mut buffers.each_mut().map(|b| IoSliceMut::new(b)), *offset)?
                }
                Work::Write(offset, buffers) => {
                    rustix::io::pwritev(&file, &buffers.each_ref().map(|b| IoSlice::new(b)), *offset)?
                }
                Work::Sync => file.sync_data().map(|()| 0)?,
            };
            Ok((count, work))
        })
        .await
    }

    /// The result is short where the file ends.
    pub async fn read(&self, file: &Arc<File>, offset: u64, len: usize) -> io::Result<Buffer> {
        let (count, Work::Read(_, mut buffer)) = self.run(file, Work::Read(offset, Buffer::new(len))).await?
        else {
            unreachable!("work comes back as it was given");
        };
        buffer.set_len(count);
        Ok(buffer)
    }

    pub async fn read_both(
        &self,
        file: &Arc<File>,
        offset: u64,
        lengths: [usize; 2],
    ) -> io::Result<[Buffer; 2]> {
        let (count, Work::ReadBoth(_, [mut first, mut second])) =
            self.run(file, Work::ReadBoth(offset, lengths.map(Buffer::new))).await?
        else {
            unreachable!("work comes back as it was given");
        };
        first.set_len(count.min(first.len()));
        second.set_len(count - first.len());
        Ok([first, second])
    }

    pub async fn write(&self, file: &Arc<File>, offset: u64, buffers: [Buffer; 2]) -> io::Result<()> {
        let len = buffers[0].len() + buffers[1].len();
        match self.run(file, Work::Write(offset, buffers)).await? {
            (count, _) if count == len => Ok(()),
            _ => Err(io::ErrorKind::StorageFull.into()),
        }
    }

    pub async fn sync(&self, file: &Arc<File>) -> io::Result<()> {
        self.run(file, Work::Sync).await.map(drop)
    }
}
