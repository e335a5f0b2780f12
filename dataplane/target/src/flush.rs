//! One flush for all the writes that were waiting for one.

use std::{
    fs::File,
    io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use crate::direct_io::DirectIo;

/// A file or folder whose flushes are shared.
pub(crate) struct Flusher {
    pub file: Arc<File>,
    /// How many flushes have been asked for. The first request stands for what an earlier process left unflushed.
    requested: AtomicU64,
    /// The last request that a flush covered. `None` after a failure: the kernel reports a lost write
    /// once, so a later success would prove nothing.
    covered: tokio::sync::Mutex<Option<u64>>,
}

impl Flusher {
    pub fn new(file: File) -> Self {
        Self { file: Arc::new(file), requested: AtomicU64::new(1), covered: Some(0).into() }
    }

    /// Returns after a flush that began after this call did.
    pub async fn flush(&self, io: &DirectIo) -> io::Result<()> {
        self.note_change();
        self.flush_changes(io).await
    }

    /// Notes a change that has been made, for [`Self::flush_changes`].
    pub fn note_change(&self) {
        self.requested.fetch_add(1, Ordering::SeqCst);
    }

    /// Returns once the changes that have been noted are durable, which may take no flush.
    pub async fn flush_changes(&self, io: &DirectIo) -> io::Result<()> {
        let request = self.requested.load(Ordering::SeqCst);
        let mut covered = self.covered.lock().await;
        let Some(last_covered) = *covered else { return Err(io::Error::other("an earlier flush failed")) };
        if last_covered >= request {
            return Ok(());
        }

        let latest = self.requested.load(Ordering::SeqCst);
        debug_assert!(latest >= request, "a flush covers the request that began it");
        let outcome = io.sync(&self.file).await;
        *covered = outcome.is_ok().then_some(latest);
        outcome
    }
}
