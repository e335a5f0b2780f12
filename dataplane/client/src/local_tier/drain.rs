//! Copying a volume's spools into the pool, one at a time, in a session of their own. Every step can be repeated.

use std::{sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, stream};
use millrace_core::ids::VolumeId;
use millrace_protocol::{
    error::Error as MetadataError,
    inode::Attr,
    metadata::{Mutation, OwnershipStep, drainer},
    volume::VolumeInfo,
};
use tokio::time::{Instant, sleep};

use super::{Spool, Tier, spool::Stage};
use crate::{
    error::{Error, Result},
    fs::{Context, FileSystem, Options, Placement},
};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// How long the session outlasts the backlog.
const LINGER: Duration = Duration::from_secs(5);
/// How often a damaged spool is tried again, which also finds that its file has been removed.
const DAMAGED_INTERVAL: Duration = Duration::from_secs(10);
const CONCURRENT_READS: usize = 8;

enum Outcome {
    Drained,
    /// The file has been removed or emptied, so the spool is of no use.
    Ended {
        incarnation: u32,
    },
}

impl Tier {
    /// Runs while the volume has a backlog.
    pub(super) async fn run_drainer(self: Arc<Self>, volume: VolumeId) {
        loop {
            if let Err(error) = self.drain_volume(volume).await {
                tracing::warn!(%volume, %error, "the local tier will try again to drain");
                sleep(RETRY_INTERVAL).await;
            }
            if self.retire_drainer(volume) {
                return;
            }
        }
    }

    async fn drain_volume(self: &Arc<Self>, volume: VolumeId) -> Result<()> {
        let incarnation = self.pool.view().map.pool.incarnation;
        let options = Options { client: drainer(&self.node), journal: None };
        let fs = match FileSystem::mount(self.pool.clone(), volume, options).await {
            Err(Error::Metadata(MetadataError::NoSuchVolume)) => {
                return self.outlive(volume, incarnation).await;
            }
            fs => fs?,
        };
        self.contents.lock().trashed.remove(&volume);
        let mut busy = Instant::now();
        while busy.elapsed() < LINGER {
            let mut ended = Vec::new();
            let backlog = self.of_volume(volume).into_iter().filter(|spool| spool.is_backlog());
            let mut backlog: Vec<_> = backlog.map(|spool| (spool.stage(), spool)).collect();
            backlog.sort_by_key(|(stage, _)| *stage);
            for (stage, spool) in &backlog {
                match stage {
                    Stage::Writing => {}
                    Stage::Damaged if spool.state.lock().used.elapsed() < DAMAGED_INTERVAL => {}
                    _ => match self.drain(&fs, spool).await {
                        Err(error @ Error::Unreadable(_)) => {
                            tracing::error!(%volume, inode = %spool.name.inode, %error, "a file cannot drain: remove it, or write it again");
                            let mut state = spool.state.lock();
                            state.stage = Stage::Damaged;
                            state.used = Instant::now();
                        }
                        Ok(Outcome::Ended { incarnation }) => ended.push((spool.clone(), incarnation)),
                        Ok(Outcome::Drained) => {}
                        Err(error) => return Err(error),
                    },
                }
                busy = Instant::now();
            }
            self.abandon(ended).await?;
            sleep(POLL_INTERVAL).await;
        }
        fs.unmount().await
    }

    /// A volume that is in the trash may come back, with its holds.
    async fn outlive(&self, volume: VolumeId, incarnation: u32) -> Result<()> {
        let trash = self.pool.metadata.trash().await?;
        if let Some(VolumeInfo { volume: trashed, .. }) = trash.iter().find(|entry| entry.volume.id == volume)
        {
            if self.contents.lock().trashed.insert(volume) {
                tracing::warn!(
                    volume = trashed.spec.name,
                    "the local tier keeps files of a volume that is in the trash: `millrace volume undelete` lets them \
                     drain, and `millrace volume purge` drops them"
                );
            }
            sleep(RETRY_INTERVAL).await;
            return Ok(());
        }
        // It may have left the trash by being undeleted.
        match self.pool.metadata.volume(volume).await {
            Err(MetadataError::NoSuchVolume) => {}
            other => return Ok(other.map(drop)?),
        }
        self.abandon(self.of_volume(volume).into_iter().map(|spool| (spool, incarnation)).collect()).await
    }

    /// Removes spools that the metadata of that incarnation has no hold for. Another pool's servers would not know
    /// them either, and nor would an old copy of the metadata, but the backups vouch for neither.
    async fn abandon(&self, spools: Vec<(Arc<Spool>, u32)>) -> Result<()> {
        let found = Instant::now();
        for (spool, incarnation) in spools {
            self.await_backups(incarnation, found).await?;
            self.discard(&spool).await;
        }
        Ok(())
    }

    async fn drain(self: &Arc<Self>, fs: &Arc<FileSystem>, spool: &Spool) -> Result<Outcome> {
        let session = fs.session().await?;
        drop(self.contents_in(session.incarnation()));
        // A failure is its writers' to hear of, and what was synced before it still counts.
        let _ = spool.sync(&session).await;
        let step = async |step| {
            fs.mutate::<Attr>(&mut Context::default(), Mutation::Own(spool.name.inode, step)).await
        };
        let attr = match step(OwnershipStep::Confirm { data_version: spool.name.data_version }).await {
            Ok(attr) if attr.ownership.token == spool.name.token => attr,
            // After a restore, its number may have gone to something that is not a file.
            Ok(_)
            | Err(Error::Metadata(MetadataError::Errno(libc::ESTALE | libc::EISDIR | libc::EINVAL))) => {
                return Ok(Outcome::Ended { incarnation: session.incarnation() });
            }
            Err(error) => return Err(error),
        };
        let pieces = spool.pieces(attr.ownership.synced).await?;
        let handle = fs.open_to_drain(attr)?;
        let copy = async {
            let mut read = stream::iter(pieces)
                .map(|piece| spool.read_piece(piece).map(move |bytes| (piece.offset, bytes)))
                .buffered(CONCURRENT_READS);
            while let Some((offset, bytes)) = read.next().await {
                let bytes = bytes?;
                fs.write(&mut Context::default(), handle, Placement::At(offset), &bytes).await?;
                *self.progressed.lock() = Instant::now();
                super::DRAINED.with([]).inc_by(bytes.len() as u64);
            }
            Ok(())
        };
        let copied: Result<()> = copy.await;
        copied.and(fs.release(handle).await)?;
        let released = step(OwnershipStep::Release(attr.ownership)).await?;
        self.keep(spool, session.incarnation(), released.data_version, attr.ownership.synced).await;
        Ok(Outcome::Drained)
    }
}
