//! How far a server has got in the kernel's request numbers, for kernels that cannot resend.

use std::{
    fs,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering},
};

/// How far request numbers may run ahead of the file.
const STEP: u64 = 4096;

pub struct Watermark {
    path: PathBuf,
    noted: AtomicU64,
}

impl Watermark {
    /// `state` is a folder that lasts as long as the connection does.
    pub fn new(state: &Path) -> Self {
        Self { path: state.join("watermark"), noted: 0.into() }
    }

    pub fn note(&self, unique: u64) {
        if self.noted.fetch_max(unique / STEP, Ordering::Relaxed) < unique / STEP {
            let draft = self.path.with_extension("new");
            let _ = fs::write(&draft, unique.to_string()).and_then(|()| fs::rename(draft, &self.path));
        }
    }

    /// A wait for a lock can outlast any range of request numbers, so it is noted by its own.
    pub fn begin_wait(&self, unique: u64) {
        let _ = fs::File::create(self.path.with_extension(unique.to_string()));
    }

    pub fn end_wait(&self, unique: u64) {
        let _ = fs::remove_file(self.path.with_extension(unique.to_string()));
    }

    /// Every request that an earlier server could have died holding.
    pub fn possibly_unanswered(&self) -> impl Iterator<Item = u64> + use<> {
        let entries =
            self.path.parent().and_then(|state| fs::read_dir(state).ok()).into_iter().flatten().flatten();
        let waits =
            entries.filter_map(|entry| entry.file_name().to_str()?.strip_prefix("watermark.")?.parse().ok());
        let noted: u64 = fs::read_to_string(&self.path).ok().and_then(|text| text.parse().ok()).unwrap_or(0);
        (noted.saturating_sub(128 * STEP).max(2)..noted + 32 * STEP).step_by(2).chain(waits)
    }
}
