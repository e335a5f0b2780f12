//! What a server leaves for its successor about the requests that it has read and not answered.
//!
//! One that stops on purpose leaves the requests themselves. After a crash, Linux 6.9 and later send them again.
//! Earlier kernels wait for ever and cannot list them, so for those a server keeps a *progress mark*: how far it has got
//! in the kernel's request numbers, and which earlier ones were still in progress then.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU64, Ordering},
};

use millrace_core::record;
use serde_bytes::ByteBuf;

/// How far request numbers advance between marks.
const MARK_INTERVAL: u64 = 4096;
/// How far below and above the mark a successor looks for lost requests. Requests are not read in strict order,
/// and a mark may be late or may fail to be written.
const MARGIN_BELOW: u64 = 128 * MARK_INTERVAL;
const MARGIN_ABOVE: u64 = 32 * MARK_INTERVAL;

/// The mark, in decimal: the number that was reached and then those in progress, with spaces between them.
const MARK_FILE: &str = "watermark";
/// The journal's first format has a file for each wait for a lock, with this before the request's number in its name.
const OLD_LOCK_WAIT_PREFIX: &str = "watermark.";
/// The requests that a server left, as the kernel sent them.
const REQUESTS_FILE: &str = "requests-v1";

/// The files, in a connection's journal, that tell of its unanswered requests.
pub struct Unanswered {
    folder: PathBuf,
    /// The last mark's request number, divided by [`MARK_INTERVAL`].
    last_mark: AtomicU64,
}

impl Unanswered {
    /// `folder` lasts as long as the connection does.
    pub fn new(folder: &Path) -> Self {
        Self { folder: folder.into(), last_mark: 0.into() }
    }

    /// Notes that a request has been read, and writes a mark if one is due.
    pub fn note(&self, unique: u64, in_progress: impl FnOnce() -> Vec<u64>) {
        let mark = unique / MARK_INTERVAL;
        if self.last_mark.fetch_max(mark, Ordering::Relaxed) < mark {
            let mut numbers = vec![unique.to_string()];
            numbers.extend(in_progress().iter().map(u64::to_string));
            let _ = self.replace_file(MARK_FILE, numbers.join(" ").as_bytes());
        }
    }

    /// The number of every request that an earlier server could have read and not answered when it died.
    pub fn possibly_lost(&self) -> impl Iterator<Item = u64> + use<> {
        let text = fs::read_to_string(self.folder.join(MARK_FILE)).unwrap_or_default();
        let mut numbers = text.split(' ').filter_map(|number| number.parse::<u64>().ok());
        let reached = numbers.next().unwrap_or(0);
        let in_progress: Vec<u64> = numbers.chain(self.old_lock_waits()).collect();

        // The kernel's request numbers are even, and begin at 2.
        let nearby = reached.saturating_sub(MARGIN_BELOW).max(2)..reached + MARGIN_ABOVE;
        nearby.step_by(2).chain(in_progress)
    }

    /// Records the requests that this server will not answer.
    pub fn leave(&self, requests: &[ByteBuf]) -> io::Result<()> {
        self.replace_file(REQUESTS_FILE, &record::stored(&requests))
    }

    /// The requests that the last server left, or `None` if it did not stop on purpose. Their file is removed, so that
    /// a crash of this server is not taken for a planned stop.
    pub fn take(&self) -> Option<Vec<ByteBuf>> {
        let path = self.folder.join(REQUESTS_FILE);
        let bytes = fs::read(&path).ok()?;
        fs::remove_file(path).ok()?;
        record::decode(&bytes).ok()
    }

    fn old_lock_waits(&self) -> impl Iterator<Item = u64> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        entries
            .filter_map(|entry| entry.file_name().to_str()?.strip_prefix(OLD_LOCK_WAIT_PREFIX)?.parse().ok())
    }

    /// Replaces a file atomically. There is no sync, since the connection would not outlive the machine either.
    fn replace_file(&self, name: &str, contents: &[u8]) -> io::Result<()> {
        let draft = self.folder.join(format!("draft.{}", fastrand::u64(..)));
        fs::write(&draft, contents)?;
        fs::rename(draft, self.folder.join(name))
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
