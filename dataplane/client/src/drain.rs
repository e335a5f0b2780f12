//! Draining the local tier: copying a volume's spools into the pool, one at a time, in the order in which they were
//! sealed.
//!
//! A drainer mounts the volume in a session of its own, so it needs no pod, and it writes as any client would. That is
//! why this module is above both [`crate::fs`] and [`crate::local_tier`]. For each spool, it:
//!
//! 1. confirms that the file's ownership record still names the spool, which also says how much of it is synced;
//! 2. replays that much into the pool, in commits that carry the spool's token;
//! 3. releases the local ownership, and has the tier keep the spool as a copy.
//!
//! Every step can be repeated, so after any failure the drainer starts the spool again.

use std::{io, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, stream};
use millrace_core::ids::VolumeId;
use millrace_protocol::{
    error::Error as MetadataError,
    inode::Attr,
    metadata::{Mutation, OwnershipStep, drainer},
};
use tokio::time::{Instant, sleep};

use crate::{
    error::{Error, Result},
    fs::{Context, FileSystem, Options, Placement},
    local_tier::{Piece, Spool, SpoolFolder, Stage, Tier},
    pool::PoolClient,
};

const POLL_INTERVAL: Duration = Duration::from_millis(50);
const RETRY_INTERVAL: Duration = Duration::from_secs(2);
/// How long the session outlasts the backlog.
const LINGER: Duration = Duration::from_secs(5);
/// How often a damaged spool is tried again, which also finds that its file has been removed.
const DAMAGED_INTERVAL: Duration = Duration::from_secs(10);
const CONCURRENT_READS: usize = 8;

impl Tier {
    /// Opens a node's tier, and goes on with whatever backlog the spool folder has. The folder must be this pool's
    /// alone.
    pub async fn open(
        pool: Arc<PoolClient>,
        spool_folder: Arc<dyn SpoolFolder>,
        node: String,
    ) -> io::Result<Arc<Self>> {
        Self::open_with_drainer(pool, spool_folder, node, Drainer::start).await
    }
}

/// What becomes of a spool after an attempt to drain it.
enum SpoolFate {
    /// Its bytes are in the pool, and it is kept as a copy.
    Drained,
    /// The metadata of this incarnation has no use for it, so it is removed once the backups agree.
    Abandon { incarnation: u32 },
    /// It cannot be read. It stays, but no longer holds up the queue.
    SetAside(Error),
    /// It stays at the head of the queue.
    Retry(Error),
}

impl SpoolFate {
    /// No failure removes a spool.
    fn after_failure(error: Error) -> Self {
        match error {
            Error::Unreadable(_) => Self::SetAside(error),
            _ => Self::Retry(error),
        }
    }
}

/// What the volume's owner says of a spool's file.
enum Confirmation {
    /// The file is locally owned, by this spool.
    Owned(Attr),
    /// The file has been removed or emptied, or has drained before.
    Ended,
}

impl Confirmation {
    /// Reads the answer to [`OwnershipStep::Confirm`]. An error is one that says nothing about the file.
    fn of(spool: &Spool, answer: Result<Attr>) -> Result<Self> {
        match answer {
            Ok(attr) if attr.ownership.token == spool.name.token => Ok(Self::Owned(attr)),
            Ok(_) => Ok(Self::Ended),
            // After a restore, the inode's number may have gone to something that is not a file.
            Err(Error::Metadata(MetadataError::Errno(libc::ESTALE | libc::EISDIR | libc::EINVAL))) => {
                Ok(Self::Ended)
            }
            Err(error) => Err(error),
        }
    }
}

/// What becomes of the spools of a volume that cannot be mounted because it was not found.
enum BacklogFate {
    /// The volume is in the trash under this name, and may come back with its ownership records.
    KeepForUndelete { name: String },
    /// The volume has just been undeleted.
    Retry,
    /// The volume is gone for good, so they are removed once the backups agree.
    Abandon,
}

/// A spool that the metadata of this incarnation has no ownership record for.
struct Abandoned {
    spool: Arc<Spool>,
    incarnation: u32,
}

/// The task that drains one volume.
struct Drainer {
    tier: Arc<Tier>,
    volume: VolumeId,
}

impl Drainer {
    fn start(tier: Arc<Tier>, volume: VolumeId) {
        tokio::spawn(Self { tier, volume }.run());
    }

    /// Runs while the volume has a backlog.
    async fn run(self) {
        loop {
            if let Err(error) = self.mount_and_drain().await {
                tracing::warn!(volume = %self.volume, %error, "the local tier will try again to drain");
                sleep(RETRY_INTERVAL).await;
            }
            if self.tier.retire_drainer(self.volume) {
                return;
            }
        }
    }

    async fn mount_and_drain(&self) -> Result<()> {
        let pool = &self.tier.pool;
        let incarnation = pool.view().map.pool.incarnation;
        let options = Options { client: drainer(&self.tier.node), journal: None };
        let fs = match FileSystem::mount(pool.clone(), self.volume, options).await {
            Err(Error::Metadata(MetadataError::NoSuchVolume)) => {
                return self.outlive_volume(incarnation).await;
            }
            fs => fs?,
        };
        self.tier.note_not_trashed(self.volume);

        let mut last_busy = Instant::now();
        while last_busy.elapsed() < LINGER {
            let mut abandoned = Vec::new();
            for (stage, spool) in self.queue() {
                let is_due = match stage {
                    Stage::Writing => false,
                    Stage::Damaged => spool.last_used().elapsed() >= DAMAGED_INTERVAL,
                    _ => true,
                };
                if is_due {
                    match self.drain(&fs, &spool).await.unwrap_or_else(SpoolFate::after_failure) {
                        SpoolFate::Drained => {}
                        SpoolFate::Abandon { incarnation } => {
                            abandoned.push(Abandoned { spool, incarnation })
                        }
                        SpoolFate::SetAside(error) => self.set_aside(&spool, &error),
                        SpoolFate::Retry(error) => return Err(error),
                    }
                }
                last_busy = Instant::now();
            }
            self.abandon(abandoned).await?;
            sleep(POLL_INTERVAL).await;
        }
        fs.unmount().await
    }

    /// The volume's backlog in order, with the stage that each spool has now.
    fn queue(&self) -> Vec<(Stage, Arc<Spool>)> {
        let backlog = self.tier.of_volume(self.volume).into_iter().filter(|spool| spool.is_backlog());
        let mut queue: Vec<_> = backlog.map(|spool| (spool.stage(), spool)).collect();
        queue.sort_by_key(|(stage, _)| *stage);
        queue
    }

    fn set_aside(&self, spool: &Spool, error: &Error) {
        tracing::error!(
            volume = %self.volume,
            inode = %spool.name.inode,
            %error,
            "a file cannot drain: remove it, or write it again"
        );
        spool.mark_damaged();
    }

    async fn drain(&self, fs: &Arc<FileSystem>, spool: &Spool) -> Result<SpoolFate> {
        let session = fs.session().await?;
        let incarnation = session.incarnation();
        self.tier.note_incarnation(incarnation);
        // A failure is its writers' to hear of, and what was synced before it still counts.
        let _ = spool.sync(&session).await;

        let step = async |step| {
            fs.mutate::<Attr>(&mut Context::default(), Mutation::Own(spool.name.inode, step)).await
        };
        let answer = step(OwnershipStep::Confirm { data_version: spool.name.data_version }).await;
        let attr = match Confirmation::of(spool, answer)? {
            Confirmation::Owned(attr) => attr,
            Confirmation::Ended => return Ok(SpoolFate::Abandon { incarnation }),
        };

        let pieces = spool.pieces(attr.ownership.synced).await?;
        let handle = fs.open_to_drain(attr)?;
        let replayed = self.replay(fs, handle, spool, pieces).await;
        let committed = fs.release(handle).await;
        replayed.and(committed)?;

        let released = step(OwnershipStep::Release(attr.ownership)).await?;
        self.tier.keep(spool, incarnation, released.data_version, attr.ownership.synced).await;
        Ok(SpoolFate::Drained)
    }

    /// Writes the pieces in their order, so that a later one overwrites an earlier one as it did in the spool.
    async fn replay(
        &self,
        fs: &Arc<FileSystem>,
        handle: u64,
        spool: &Spool,
        pieces: Vec<Piece>,
    ) -> Result<()> {
        let mut reads = stream::iter(pieces)
            .map(|piece| spool.read_piece(piece).map(move |bytes| (piece.offset, bytes)))
            .buffered(CONCURRENT_READS);
        while let Some((offset, bytes)) = reads.next().await {
            let bytes = bytes?;
            fs.write(&mut Context::default(), handle, Placement::At(offset), &bytes).await?;
            self.tier.note_drained(bytes.len() as u64);
        }
        Ok(())
    }

    /// Deals with the spools of a volume that was not found in this incarnation.
    async fn outlive_volume(&self, incarnation: u32) -> Result<()> {
        match self.backlog_fate().await? {
            BacklogFate::KeepForUndelete { name } => {
                if self.tier.note_trashed(self.volume) {
                    tracing::warn!(
                        volume = name,
                        "the local tier keeps files of a volume that is in the trash: `millrace volume \
                         undelete` lets them drain, and `millrace volume purge` drops them"
                    );
                }
                sleep(RETRY_INTERVAL).await;
                Ok(())
            }
            BacklogFate::Retry => Ok(()),
            BacklogFate::Abandon => {
                let spools = self.tier.of_volume(self.volume).into_iter();
                self.abandon(spools.map(|spool| Abandoned { spool, incarnation }).collect()).await
            }
        }
    }

    async fn backlog_fate(&self) -> Result<BacklogFate> {
        let metadata = &self.tier.pool.metadata;
        let trash = metadata.trash().await?;
        if let Some(entry) = trash.into_iter().find(|entry| entry.volume.id == self.volume) {
            return Ok(BacklogFate::KeepForUndelete { name: entry.volume.spec.name });
        }

        // It may have left the trash by being undeleted.
        match metadata.volume(self.volume).await {
            Ok(_) => Ok(BacklogFate::Retry),
            Err(MetadataError::NoSuchVolume) => Ok(BacklogFate::Abandon),
            Err(error) => Err(error.into()),
        }
    }

    /// Removes spools, once the backups have the state in which nothing needs them. Another pool's servers would not
    /// know the spools either, and nor would an old copy of the metadata, but the backups vouch for neither.
    async fn abandon(&self, spools: Vec<Abandoned>) -> Result<()> {
        let found = Instant::now();
        for Abandoned { spool, incarnation } in spools {
            self.tier.await_backups(incarnation, found).await?;
            self.tier.discard(&spool).await;
        }
        Ok(())
    }
}
