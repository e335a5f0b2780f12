//! What a server leaves for its successor about the requests that it has read and not answered.
//!
//! One that stops on purpose leaves the requests themselves. After a crash, Linux 6.9 and later send them again.
//! Earlier kernels wait for ever and cannot list them, so for those a server keeps a *watermark*: how far it has got in
//! the kernel's request numbers, and which earlier ones were still waiting then.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering},
};

use millrace_core::record;
use serde_bytes::ByteBuf;

/// How far request numbers may run ahead of the watermark.
const STEP: u64 = 4096;
const WATERMARK: &str = "watermark";
const REQUESTS: &str = "requests-v1";

pub struct Unanswered {
    folder: PathBuf,
    noted: AtomicU64,
}

impl Unanswered {
    /// `folder` lasts as long as the connection does.
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), noted: 0.into() }
    }

    fn write(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        let draft = self.folder.join(format!("draft.{}", fastrand::u64(..)));
        fs::write(&draft, contents).and_then(|()| fs::rename(draft, self.folder.join(name)))
    }

    pub fn note(&self, unique: u64, waiting: impl FnOnce() -> Vec<u64>) {
        if self.noted.fetch_max(unique / STEP, Ordering::Relaxed) < unique / STEP {
            let numbers: Vec<String> =
                [unique].into_iter().chain(waiting()).map(|number| number.to_string()).collect();
            let _ = self.write(WATERMARK, numbers.join(" ").as_bytes());
        }
    }

    /// Every request that an earlier server could have died holding.
    pub fn possibly_lost(&self) -> impl Iterator<Item = u64> + use<> {
        let text = fs::read_to_string(self.folder.join(WATERMARK)).unwrap_or_default();
        let mut numbers = text.split(' ').filter_map(|number| number.parse::<u64>().ok());
        let noted = numbers.next().unwrap_or(0);
        let mut waiting: Vec<u64> = numbers.collect();
        // The journal's first format has a file for each wait for a lock.
        for entry in fs::read_dir(&self.folder).into_iter().flatten().flatten() {
            let name = entry.file_name();
            waiting
                .extend(name.to_str().and_then(|name| name.strip_prefix("watermark.")?.parse::<u64>().ok()));
        }
        (noted.saturating_sub(128 * STEP).max(2)..noted + 32 * STEP).step_by(2).chain(waiting)
    }

    pub fn leave(&self, requests: &[ByteBuf]) -> io::Result<()> {
        self.write(REQUESTS, &record::stored(&requests))
    }

    /// `None` if the last server did not stop on purpose.
    pub fn take(&self) -> Option<Vec<ByteBuf>> {
        let path = self.folder.join(REQUESTS);
        let bytes = fs::read(&path).ok()?;
        fs::remove_file(path).ok()?;
        record::decode(&bytes).ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_that_has_waited_through_millions_of_others_is_not_forgotten() {
        let folder = tempfile::tempdir().unwrap();
        let server = Unanswered::new(folder.path());
        for unique in (10..3_000_000).step_by(2) {
            server.note(unique, || vec![8]);
        }
        let lost: Vec<u64> = Unanswered::new(folder.path()).possibly_lost().collect();
        assert!(lost.contains(&8) && lost.contains(&2_999_998) && !lost.contains(&10));
    }
}
