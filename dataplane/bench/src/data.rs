//! File contents that do not compress and that say where they belong, at next to no cost.

use std::{fs::File, os::unix::fs::FileExt, path::Path};

use anyhow::{Context, Result, ensure};
use rustix::fs::{Advice, fadvise};

use crate::run::Run;

pub const TRANSFER_BYTES: usize = 1 << 20;
const STAMP_INTERVAL: usize = 4096;

/// One transfer's bytes: random ones, with the file's key and the offset stamped on each page. A transfer must
/// be read as it was written.
pub struct Block(Vec<u8>);

fn stamps(key: u64, offset: u64) -> impl Iterator<Item = [u8; 8]> {
    (offset..)
        .step_by(STAMP_INTERVAL)
        .map(move |at| ((key + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15) ^ at).to_le_bytes())
}

impl Block {
    pub fn new() -> Self {
        let mut bytes = vec![0; TRANSFER_BYTES];
        fastrand::fill(&mut bytes);
        Self(bytes)
    }

    pub fn write(&mut self, file: &File, key: u64, offset: u64, len: usize) -> Result<()> {
        for (page, stamp) in self.0[..len].chunks_mut(STAMP_INTERVAL).zip(stamps(key, offset)) {
            for (byte, value) in page.iter_mut().zip(stamp) {
                *byte = value;
            }
        }
        file.write_all_at(&self.0[..len], offset).context("cannot write")
    }

    pub fn read(&mut self, file: &File, key: u64, offset: u64, len: usize) -> Result<()> {
        file.read_exact_at(&mut self.0[..len], offset).context("cannot read")?;
        let mut pages = self.0[..len].chunks(STAMP_INTERVAL).zip(stamps(key, offset));
        ensure!(
            pages.all(|(page, stamp)| page.iter().zip(stamp).all(|(byte, value)| *byte == value)),
            "WRONG DATA at byte {offset}"
        );
        Ok(())
    }

    /// Writes a new file durably, and leaves none of it in the page cache.
    pub fn save(&mut self, run: &Run, path: &Path, key: u64, len: u64) -> Result<()> {
        let file = File::create_new(path)?;
        for (offset, count) in transfers(len) {
            run.check_stop()?;
            self.write(&file, key, offset, count)?;
        }
        file.sync_all()?;
        forget(&file)
    }
}

/// The offset and length of each transfer of a file.
pub fn transfers(len: u64) -> impl Iterator<Item = (u64, usize)> {
    (0..len)
        .step_by(TRANSFER_BYTES)
        .map(move |offset| (offset, (len - offset).min(TRANSFER_BYTES as u64) as usize))
}

/// Drops a file from this machine's page cache, which needs no privilege.
pub fn forget(file: &File) -> Result<()> {
    Ok(fadvise(file, 0, None, Advice::DontNeed)?)
}
