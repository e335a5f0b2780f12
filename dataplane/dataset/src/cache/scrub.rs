//! Checking staged files against their digests, and repairing them.
//!
//! A scrub goes through the index in steps of about one piece's bytes. It is also what makes a partial tree trusted
//! again after the machine has restarted.

use std::{
    fs::{self, File, Permissions},
    io,
    os::unix::fs::{FileExt, OpenOptionsExt, PermissionsExt},
    path::Path,
    sync::Arc,
    time::SystemTime,
};

use anyhow::{Result, ensure};
use millrace_telemetry::metrics::Counter;

use super::{contents::Contents, disk::Disk, pace::Pace};
use crate::{
    index::Index,
    manifest::{PIECE_BYTES, piece_len},
    store::Readahead,
};

const BUFFER_BYTES: usize = 1 << 20;
/// What `O_DIRECT` asks of a buffer's address and length.
const ALIGNMENT: usize = 4096;
const MAX_STEP_PIECES: usize = 256;
const OWNER_WRITE: u32 = 0o200;

static CORRUPT: Counter<0> =
    Counter::new("dataset_corrupt_pieces", "Pieces of staged files that a scrub found wrong", []);

/// One piece of a file of the index.
#[derive(Clone, Copy, Default)]
struct PieceId {
    file: u32,
    number: u64,
}

impl PieceId {
    fn offset(self) -> u64 {
        self.number * PIECE_BYTES
    }

    /// The piece's length, which is zero beyond the file's end.
    fn len(self, index: &Index) -> u64 {
        piece_len(index.node(self.file).size, self.number)
    }

    fn digest(self, index: &Index) -> [u8; 32] {
        index.locations(self.file)[self.number as usize].digest
    }
}

/// The pieces that are checked between two waits for the pace.
#[derive(Default)]
struct Step {
    pieces: Vec<PieceId>,
    bytes: u64,
}

impl Step {
    /// The step that begins at `next`, which is moved past it.
    fn take(index: &Index, next: &mut PieceId) -> Self {
        let mut step = Self::default();
        while next.file < index.len() && step.pieces.len() < MAX_STEP_PIECES && step.bytes < PIECE_BYTES {
            let len = next.len(index);
            if len == 0 {
                *next = PieceId { file: next.file + 1, number: 0 };
            } else {
                step.pieces.push(*next);
                step.bytes += len;
                next.number += 1;
            }
        }
        step
    }
}

/// What checking a step found.
struct Checked {
    /// The bytes to charge to the pace. A step whose first file is not staged is free.
    paced_bytes: u64,
    damaged: Vec<PieceId>,
}

/// What the disk has of one piece.
#[derive(PartialEq)]
enum Finding {
    Right,
    NotStaged,
    /// It has the wrong bytes, or reading it fails for any reason.
    Damaged,
}

/// Hashes a range of a file. It reads past the page cache where it can, because it is the disk that is in doubt, and
/// training needs the pages.
fn hash_range(path: &Path, offset: u64, len: u64, buffer: &mut [u8]) -> io::Result<blake3::Hash> {
    let direct = File::options().read(true).custom_flags(libc::O_DIRECT).open(path);
    let file = direct.or_else(|_| File::open(path))?;

    let mut hasher = blake3::Hasher::new();
    let mut done = 0;
    while done < len {
        let wanted = ((len - done) as usize).min(buffer.len());
        let aligned = &mut buffer[..wanted.next_multiple_of(ALIGNMENT)];
        let read = file.read_at(aligned, offset + done)?.min(wanted);
        if read == 0 {
            break;
        }
        hasher.update(&buffer[..read]);
        done += read as u64;
    }
    Ok(hasher.finalize())
}

impl Contents {
    /// Checks every staged file, and removes whatever is no part of the revision. Afterwards each file that is there is
    /// right, and a tree that was whole is so again if it can be.
    pub async fn scrub(self: &Arc<Self>, pace: &Pace) -> Result<()> {
        let began = SystemTime::now();
        let was_whole = self.tree.is_whole();
        let was_trusted = self.tree.is_trusted();

        let mut next = PieceId::default();
        while next.file < self.index.len() {
            let step = Step::take(&self.index, &mut next);
            let checked = self.on_disk(move |contents| Ok(contents.check(step))).await?;
            for piece in checked.damaged {
                tracing::warn!(path = %self.disk().path(piece.file).display(), "a staged file is damaged");
                CORRUPT.with([]).inc();
                // Nobody reads a tree that is not trusted, so its files need not be kept in place. Whatever keeps a
                // file from being repaired, its wrong bytes must not be read, and it can be staged again from the pool.
                let is_repaired = was_trusted && self.repair(piece).await.is_ok();
                if !is_repaired {
                    self.discard(piece.file).await?;
                }
            }
            pace.wait(checked.paced_bytes).await;
        }

        self.on_disk(move |contents| {
            contents.tree.mark_trusted()?;
            Ok(contents.tree.set_scrubbed(began)?)
        })
        .await?;
        let strays = self.on_disk(|contents| Ok(contents.disk().remove_strays()?)).await?;
        if strays > 0 {
            self.cache.room.mark_stale();
        }
        if was_whole {
            self.make_whole_again().await?;
        }
        Ok(())
    }

    /// This blocks.
    fn check(&self, Step { mut pieces, bytes }: Step) -> Checked {
        let is_staged = pieces.first().is_some_and(|first| self.disk().has(first.file));

        let mut disk = self.disk();
        let mut memory = vec![0; BUFFER_BYTES + ALIGNMENT];
        let start = memory.as_ptr().align_offset(ALIGNMENT);
        let buffer = &mut memory[start..][..BUFFER_BYTES];
        pieces.retain(|&piece| self.check_piece(piece, &mut disk, buffer) == Finding::Damaged);
        Checked { paced_bytes: if is_staged { bytes } else { 0 }, damaged: pieces }
    }

    fn check_piece(&self, piece: PieceId, disk: &mut Disk, buffer: &mut [u8]) -> Finding {
        if !disk.has(piece.file) {
            return Finding::NotStaged;
        }
        let found = hash_range(&disk.path(piece.file), piece.offset(), piece.len(&self.index), buffer);
        if found.is_ok_and(|found| found == piece.digest(&self.index)) {
            return Finding::Right;
        }
        // The file may have been evicted while it was being read.
        if disk.has(piece.file) { Finding::Damaged } else { Finding::NotStaged }
    }

    /// Rewrites a piece in place, so that open descriptors, mounts and other revisions' links all get the right bytes.
    async fn repair(self: &Arc<Self>, piece: PieceId) -> Result<()> {
        let id = piece.file;
        let bytes =
            self.read_pool(id, piece.offset(), piece.len(&self.index), Readahead::Off).await?.concat();
        self.on_disk(move |contents| {
            ensure!(blake3::hash(&bytes) == piece.digest(&contents.index), "the pool's copy is wrong too");

            let disk = contents.disk();
            let mode = contents.index.node(id).kind.mode();
            fs::set_permissions(disk.path(id), Permissions::from_mode(mode | OWNER_WRITE))?;
            let file = File::options().write(true).open(disk.path(id))?;
            file.write_all_at(&bytes, piece.offset())?;
            disk.finish(id, &file)?;
            Ok(file.sync_all()?)
        })
        .await
    }

    async fn discard(self: &Arc<Self>, id: u32) -> Result<()> {
        self.on_disk(move |contents| {
            contents.tree.unseal()?;
            contents.cache.room.mark_stale();
            match fs::remove_file(contents.disk().path(id)) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
                _ => Ok(()),
            }
        })
        .await
    }

    async fn make_whole_again(self: &Arc<Self>) -> Result<()> {
        // The tree is unsealed first, so that the node's label is withdrawn even if the pool is out of reach.
        self.on_disk(|contents| {
            if contents.disk().missing().next().is_some() {
                contents.tree.unseal()?;
            }
            Ok(())
        })
        .await?;
        self.fill(&Pace::default()).await?;
        Ok(())
    }
}
