//! Checking staged files against their digests, and mending them.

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

use super::{Contents, Pace, tree::SCRUBBED};
use crate::manifest::{PIECE_BYTES, piece_len};

const BUFFER_BYTES: usize = 1 << 20;
const ALIGNMENT: usize = 4096;
const STEP_FILES: usize = 256;

static CORRUPT: Counter<0> =
    Counter::new("dataset_corrupt_pieces", "Pieces of staged files that a scrub found wrong", []);

/// A file, and the number of one of its pieces.
type Piece = (u32, u64);

/// Past the page cache where that is possible: it is the disk that is in doubt, and training needs the pages.
fn digest(path: &Path, offset: u64, len: u64, buffer: &mut [u8]) -> io::Result<blake3::Hash> {
    let file =
        File::options().read(true).custom_flags(libc::O_DIRECT).open(path).or_else(|_| File::open(path))?;
    let mut hasher = blake3::Hasher::new();
    let mut done = 0;
    while done < len {
        let wanted = ((len - done) as usize).min(buffer.len());
        match file.read_at(&mut buffer[..wanted.next_multiple_of(ALIGNMENT)], offset + done)?.min(wanted) {
            0 => break,
            read => done += hasher.update(&buffer[..read]).count() - done,
        }
    }
    Ok(hasher.finalize())
}

impl Contents {
    fn piece_len(&self, (id, number): Piece) -> u64 {
        piece_len(self.index.node(id).size, number)
    }

    /// The pieces that are wrong, of files that are there.
    fn check(&self, mut pieces: Vec<Piece>) -> Vec<Piece> {
        let mut disk = self.disk();
        let mut buffer = vec![0; BUFFER_BYTES + ALIGNMENT];
        let start = buffer.as_ptr().align_offset(ALIGNMENT);
        pieces.retain(|&(id, number)| {
            let found = disk.has(id).then(|| {
                digest(
                    &disk.path(id),
                    number * PIECE_BYTES,
                    self.piece_len((id, number)),
                    &mut buffer[start..][..BUFFER_BYTES],
                )
            });
            found.is_some_and(|found| {
                !found.is_ok_and(|found| found == self.index.places(id)[number as usize].digest)
            }) && disk.has(id)
        });
        pieces
    }

    /// In place, so that open descriptors, mounts and other revisions' links all get the right bytes.
    async fn mend(self: &Arc<Self>, (id, number): Piece) -> Result<()> {
        let bytes =
            self.read_pool(id, number * PIECE_BYTES, self.piece_len((id, number)), false).await?.concat();
        self.on_disk(move |contents| {
            ensure!(
                blake3::hash(&bytes) == contents.index.places(id)[number as usize].digest,
                "the pool's copy is wrong too"
            );
            let disk = contents.disk();
            let mode = contents.index.node(id).kind.mode();
            fs::set_permissions(disk.path(id), Permissions::from_mode(mode | 0o200))?;
            let file = File::options().write(true).open(disk.path(id))?;
            file.write_all_at(&bytes, number * PIECE_BYTES)?;
            disk.finish(id, &file)?;
            Ok(file.sync_all()?)
        })
        .await
    }

    async fn discard(self: &Arc<Self>, id: u32) -> Result<()> {
        self.on_disk(move |contents| {
            contents.tree.unseal()?;
            contents.cache.room.forget();
            match fs::remove_file(contents.disk().path(id)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                other => Ok(other?),
            }
        })
        .await
    }

    /// Afterwards each file that is there is right, and a tree that was whole is so again if it can be.
    pub async fn scrub(self: &Arc<Self>, pace: &Pace) -> Result<()> {
        let began = SystemTime::now();
        let was_whole = self.tree.is_whole();
        let was_trusted = self.tree.is_trusted();
        let mut next: Piece = (0, 0);
        while next.0 < self.index.len() {
            let mut step = Vec::new();
            let mut bytes = 0;
            while next.0 < self.index.len() && step.len() < STEP_FILES && bytes < PIECE_BYTES {
                if self.piece_len(next) == 0 {
                    next = (next.0 + 1, 0);
                } else {
                    step.push(next);
                    bytes += self.piece_len(next);
                    next.1 += 1;
                }
            }
            let first = step.first().map(|piece| piece.0);
            let (is_there, wrong) = self
                .on_disk(move |contents| {
                    Ok((first.is_some_and(|id| contents.disk().has(id)), contents.check(step)))
                })
                .await?;
            for piece in wrong {
                tracing::warn!(path = %self.disk().path(piece.0).display(), "a staged file is damaged");
                CORRUPT.with([]).inc();
                if !was_trusted || self.mend(piece).await.is_err() {
                    self.discard(piece.0).await?;
                }
            }
            pace.wait(if is_there { bytes } else { 0 }).await;
        }
        self.on_disk(move |contents| {
            Ok(contents.tree.vouch().and_then(|()| contents.tree.set_time(SCRUBBED, began))?)
        })
        .await?;
        if self.on_disk(|contents| Ok(contents.disk().remove_strays()?)).await? > 0 {
            self.cache.room.forget();
        }
        if was_whole {
            // The label must not wait on the pool.
            self.on_disk(|contents| {
                Ok(contents.disk().missing().next().map_or(Ok(()), |_| contents.tree.unseal())?)
            })
            .await?;
            self.fill(&Pace::default()).await?;
        }
        Ok(())
    }
}
