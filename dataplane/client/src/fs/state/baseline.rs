//! A copy of the pages of one file as the kernel last got or gave them, by which a written-back page shows which of
//! its bytes a mapping changed.
//!
//! It is two sparse files on the node's disk: the bytes, at their own offsets, and for each block the data version
//! at which it was read. Zeros take no room. A successor finds the files by the inode's number. A block may be
//! unknown, but is never wrong: after any failure to write, all of them are forgotten.

use std::{
    fs::{self, File},
    io,
    ops::Range,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::{Path, PathBuf},
};

use millrace_core::{ids::InodeId, ranges::Ranges};
use rustix::fs::{FallocateFlags, fallocate};

/// It divides every kernel's page size.
pub const BLOCK_BYTES: u64 = 4096;
const VERSION_BYTES: u64 = size_of::<u64>() as u64;

/// Where a mount keeps its baselines.
#[derive(Clone)]
pub enum Folder {
    /// One of the mount's own, whose files a successor takes over.
    Lasting(PathBuf),
    /// Any folder. The files have no names there.
    Scratch(PathBuf),
}

pub struct Baseline {
    bytes: File,
    /// Each version is stored plus one, so that a hole is an unknown block.
    versions: File,
}

/// What the kernel had in a range.
pub struct Original {
    pub bytes: Vec<u8>,
    /// For each block; `None` if it is unknown.
    pub versions: Vec<Option<u64>>,
}

fn paths(folder: &Path, inode: InodeId) -> [PathBuf; 2] {
    ["bytes", "versions"].map(|part| folder.join(format!("v1.{inode}.{part}")))
}

fn punch(file: &File, range: Range<u64>) -> io::Result<()> {
    let end = range.end.min(file.metadata()?.len());
    if range.start < end {
        fallocate(
            file,
            FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE,
            range.start,
            end - range.start,
        )?;
    }
    Ok(())
}

/// Past the end of the file, it reads zeros.
fn read(file: &File, offset: u64, len: usize) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len];
    let stored = file.metadata()?.len().saturating_sub(offset).min(len as u64);
    file.read_exact_at(&mut bytes[..stored as usize], offset)?;
    Ok(bytes)
}

/// The place in the file of versions of the blocks that lie wholly within a range.
fn versions_within(range: Range<u64>) -> Range<u64> {
    range.start.div_ceil(BLOCK_BYTES) * VERSION_BYTES..range.end / BLOCK_BYTES * VERSION_BYTES
}

impl Folder {
    pub fn create(&self, inode: InodeId) -> io::Result<Baseline> {
        let mut options = File::options();
        options.read(true).write(true).mode(0o600);
        let [bytes, versions] = match self {
            Self::Lasting(folder) => {
                fs::create_dir_all(folder)?;
                self.remove(inode);
                paths(folder, inode).map(|path| options.create_new(true).open(path))
            }
            Self::Scratch(folder) => [(); 2].map(|()| tempfile::tempfile_in(folder)),
        };
        Ok(Baseline { bytes: bytes?, versions: versions? })
    }

    /// The one that an earlier process left.
    pub fn open(&self, inode: InodeId) -> Option<Baseline> {
        let Self::Lasting(folder) = self else { return None };
        let [bytes, versions] =
            paths(folder, inode).map(|path| File::options().read(true).write(true).open(path));
        Some(Baseline { bytes: bytes.ok()?, versions: versions.ok()? })
    }

    pub fn remove(&self, inode: InodeId) {
        if let Self::Lasting(folder) = self {
            for path in paths(folder, inode) {
                let _ = fs::remove_file(path);
            }
        }
    }
}

impl Baseline {
    /// Returns how much room that took.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<u64> {
        static ZEROS: [u8; BLOCK_BYTES as usize] = [0; _];
        if bytes.chunks(ZEROS.len()).all(|block| *block == ZEROS[..block.len()]) {
            self.zero(offset..offset + bytes.len() as u64).and(Ok(0))
        } else {
            self.bytes.write_all_at(bytes, offset).and(Ok(bytes.len() as u64))
        }
    }

    pub fn zero(&self, range: Range<u64>) -> io::Result<()> {
        punch(&self.bytes, range)
    }

    /// Makes known the blocks that lie wholly within the range, whose bytes must have been written.
    pub fn stamp(&self, range: Range<u64>, data_version: u64) -> io::Result<()> {
        let place = versions_within(range);
        let count = place.end.saturating_sub(place.start) / VERSION_BYTES;
        self.versions.write_all_at(&(data_version + 1).to_ne_bytes().repeat(count as usize), place.start)
    }

    /// `offset` is where a block begins.
    pub fn original(&self, offset: u64, len: usize) -> io::Result<Original> {
        let blocks = len.div_ceil(BLOCK_BYTES as usize);
        let stored =
            read(&self.versions, offset / BLOCK_BYTES * VERSION_BYTES, blocks * VERSION_BYTES as usize)?;
        let versions = stored.as_chunks().0.iter().map(|version| u64::from_ne_bytes(*version).checked_sub(1));
        Ok(Original { bytes: read(&self.bytes, offset, len)?, versions: versions.collect() })
    }

    /// Forgets every block that is not in these ranges, which are of whole blocks.
    pub fn keep_only(&self, kept: &Ranges) -> io::Result<()> {
        if kept.is_empty() {
            return self.versions.set_len(0).and_then(|()| self.bytes.set_len(0));
        }
        for gap in kept.gaps(u64::MAX) {
            punch(&self.versions, versions_within(gap.clone()))?;
            self.zero(gap)?;
        }
        Ok(())
    }
}
