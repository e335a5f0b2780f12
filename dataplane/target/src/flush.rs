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
pub struct Flushed {
    pub file: Arc<File>,
    requested: AtomicU64,
    /// The last request that a flush covered. `None` after a failure: the kernel reports a lost write
    /// once, so a later success would prove nothing.
    covered: tokio::sync::Mutex<Option<u64>>,
}

impl Flushed {
    pub fn new(file: File) -> Self {
        Self { file: Arc::new(file), requested: AtomicU64::new(0), covered: Some(0).into() }
    }

    /// Returns after a flush that began after this call did.
    pub async fn flush(&self, io: &DirectIo) -> io::Result<()> {
        let request = self.requested.fetch_add(1, Ordering::SeqCst) + 1;
        let mut covered = self.covered.lock().await;
        if covered.ok_or_else(|| io::Error::other("an earlier flush failed"))? < request {
            let latest = self.requested.load(Ordering::SeqCst);
            let outcome = io.sync(&self.file).await;
            *covered = outcome.is_ok().then_some(latest);
            outcome?;
        }
        Ok(())
    }
}
