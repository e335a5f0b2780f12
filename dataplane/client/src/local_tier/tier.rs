//! The set of a node's spools: finding them again after a restart, and moving them from stage to stage.

use std::{
    collections::BTreeMap,
    io,
    sync::{Arc, Weak},
    time::Duration,
};

use millrace_core::ids::{InodeId, PoolId, VolumeId};
use millrace_protocol::inode::LocalOwnership;
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::Semaphore,
    time::{Instant, sleep},
};

use super::{
    contents::Contents,
    metrics::{BACKLOG, DRAINED, OLDEST},
    names::{FolderEntry, KeptCopy, KeptRecord},
    spool::{Spool, Stage},
    spool_folder::SpoolFolder,
};
use crate::{error::Result, pool::PoolClient, session::Session};

const WRITES_IN_FLIGHT: usize = 16;
/// How long a copy may go unused.
const KEPT_FOR: Duration = Duration::from_hours(24);
const TICK: Duration = Duration::from_secs(1);

/// Starts a task that drains a volume until [`Tier::retire_drainer`] lets it stop. The tier is given this from above,
/// since draining takes a file system, and a file system uses the tier.
type StartDrainer = fn(Arc<Tier>, VolumeId);

/// The backups of this incarnation have every change from before this instant.
#[derive(Clone, Copy)]
struct BackedUp {
    incarnation: u32,
    until: Instant,
}

/// A node's local tier for one pool.
pub struct Tier {
    /// The node's name among the pool's clients. It must be the same after a restart.
    pub(crate) node: String,
    pub(crate) pool: Arc<PoolClient>,
    pub(super) spool_folder: Arc<dyn SpoolFolder>,
    pub(super) contents: Mutex<Contents>,
    /// Limits the writes to the spool folder that are under way.
    pub(super) writes: Arc<Semaphore>,
    /// When a drainer last got anywhere.
    pub(super) progressed: Mutex<Instant>,
    backed_up: tokio::sync::Mutex<Option<BackedUp>>,
    /// Each mount that may add to the backlog has a clone.
    users: Arc<()>,
    start_drainer: StartDrainer,
}

/// What a tier has yet to drain.
pub struct Backlog {
    pub files: usize,
    pub bytes: u64,
}

/// Finds the spools that an earlier process left, and removes the records that are void.
async fn recover_spools(
    folder: &Arc<dyn SpoolFolder>,
    files: &BTreeMap<String, u64>,
    incarnation: u32,
) -> io::Result<Vec<Arc<Spool>>> {
    let mut kept = BTreeMap::new();
    for file in files.keys() {
        match FolderEntry::parse(file) {
            FolderEntry::Record(record)
                if record.incarnation == incarnation && files.contains_key(record.spool_file) =>
            {
                kept.insert(record.spool_file, record.copy);
            }
            FolderEntry::Record(_) | FolderEntry::MalformedRecord => folder.remove(file).await?,
            FolderEntry::Spool(_) | FolderEntry::UnknownSpool | FolderEntry::Other => {}
        }
    }

    let mut spools = Vec::new();
    for (file, bytes) in files {
        match FolderEntry::parse(file) {
            FolderEntry::Spool(name) => {
                let spool = Spool::recovered(folder.clone(), name, *bytes, kept.get(&**file).copied());
                folder.mark(file, spool.is_backlog())?;
                spools.push(spool);
            }
            FolderEntry::UnknownSpool => {
                return Err(io::Error::other(format!("this build does not know the file {file}")));
            }
            FolderEntry::Record(_) | FolderEntry::MalformedRecord | FolderEntry::Other => {}
        }
    }
    Ok(spools)
}

impl Tier {
    /// As [`Tier::open`], which supplies the drainer.
    pub(crate) async fn open_with_drainer(
        pool: Arc<PoolClient>,
        spool_folder: Arc<dyn SpoolFolder>,
        node: String,
        start_drainer: StartDrainer,
    ) -> io::Result<Arc<Self>> {
        let files = BTreeMap::from_iter(spool_folder.list().await?);
        let incarnation = pool.view().map.pool.incarnation;
        let spools = recover_spools(&spool_folder, &files, incarnation).await?;

        let tier = Arc::new(Self {
            node,
            pool,
            spool_folder,
            contents: Mutex::new(Contents::new(incarnation)),
            writes: Arc::new(Semaphore::new(WRITES_IN_FLIGHT)),
            progressed: Instant::now().into(),
            backed_up: tokio::sync::Mutex::default(),
            users: Arc::default(),
            start_drainer,
        });
        // No drainer may run before all are known, or it would take them out of order.
        tier.add(&mut tier.contents.lock(), spools);
        tokio::spawn(tend(Arc::downgrade(&tier)));
        Ok(tier)
    }

    /// How many files have yet to drain, and their bytes.
    pub fn backlog(&self) -> Backlog {
        let backlog: Vec<_> = self.all().into_iter().filter(|spool| spool.is_backlog()).collect();
        Backlog { files: backlog.len(), bytes: backlog.iter().map(|spool| spool.room_bytes()).sum() }
    }

    /// Counts a mount as one that may add to the backlog, until the result is dropped.
    pub fn add_user(&self) -> Arc<()> {
        self.users.clone()
    }

    /// Whether the node has, or may at any moment have, the only copy of a file.
    pub fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.users) > 1 || self.all().iter().any(|spool| spool.is_backlog())
    }

    /// Whether the node is being taken out of the pool, and so must empty its backlog.
    pub(super) fn is_leaving(&self) -> bool {
        self.pool.view().leaving.contains(&self.node)
    }

    pub(super) fn all(&self) -> Vec<Arc<Spool>> {
        self.contents.lock().all()
    }

    pub(crate) fn of_volume(&self, volume: VolumeId) -> Vec<Arc<Spool>> {
        self.contents.lock().of_volume(volume).cloned().collect()
    }

    /// The spool that has a file's bytes: the one that its ownership record names, or a copy of its data version.
    pub(crate) fn find(
        self: &Arc<Self>,
        session: &Session,
        inode: InodeId,
        ownership: LocalOwnership,
        data_version: u64,
    ) -> Option<Arc<Spool>> {
        let contents = self.contents_in(session.incarnation())?;
        let mut spools = contents.of_file(session.volume.id, inode);
        spools
            .find(|spool| {
                spool.name.token == ownership.token || spool.stage() == Stage::Kept { data_version }
            })
            .cloned()
    }

    /// Adds spools, and starts a drainer for each volume that gains a backlog.
    pub(super) fn add(self: &Arc<Self>, contents: &mut Contents, spools: Vec<Arc<Spool>>) {
        for spool in spools {
            if spool.is_backlog() && contents.draining.insert(spool.name.volume) {
                *self.progressed.lock() = Instant::now();
                (self.start_drainer)(self.clone(), spool.name.volume);
            }
            contents.insert(spool);
        }
    }

    /// Makes every spool backlog, if this is news of a restore.
    pub(crate) fn note_incarnation(self: &Arc<Self>, incarnation: u32) {
        self.requeue_if_restored(&mut self.contents.lock(), incarnation);
    }

    /// The contents, unless the pool has been restored since `incarnation`.
    fn contents_in(self: &Arc<Self>, incarnation: u32) -> Option<MutexGuard<'_, Contents>> {
        let mut contents = self.contents.lock();
        self.requeue_if_restored(&mut contents, incarnation);
        (incarnation == contents.incarnation).then_some(contents)
    }

    fn requeue_if_restored(self: &Arc<Self>, contents: &mut Contents, incarnation: u32) {
        if incarnation <= contents.incarnation {
            return;
        }
        let earlier = std::mem::replace(&mut contents.incarnation, incarnation);
        let spools = contents.all();
        for spool in &spools {
            if let Some(copy) = spool.requeue() {
                let spool_folder = self.spool_folder.clone();
                let record = record_name(spool, earlier, copy);
                tokio::spawn(async move { spool_folder.remove(&record).await });
            }
        }
        self.add(contents, spools);
    }

    /// Returns true if the volume has no backlog, and its drainer must stop. The next spool starts another.
    pub(crate) fn retire_drainer(&self, volume: VolumeId) -> bool {
        let mut contents = self.contents.lock();
        let is_idle = !contents.of_volume(volume).any(|spool| spool.is_backlog());
        is_idle && contents.draining.remove(&volume)
    }

    /// Notes that a drainer has copied some bytes, so that writers go on waiting for it.
    pub(crate) fn note_drained(&self, bytes: u64) {
        *self.progressed.lock() = Instant::now();
        DRAINED.with([]).inc_by(bytes);
    }

    /// Notes that a volume is in the trash, so that no writer waits for it to drain. Returns whether that is news.
    pub(crate) fn note_trashed(&self, volume: VolumeId) -> bool {
        self.contents.lock().trashed.insert(volume)
    }

    pub(crate) fn note_not_trashed(&self, volume: VolumeId) {
        self.contents.lock().trashed.remove(&volume);
    }

    /// Returns once no restore can undo what was committed in `incarnation` before `instant`.
    pub(crate) async fn await_backups(&self, incarnation: u32, instant: Instant) -> Result<()> {
        let mut backed_up = self.backed_up.lock().await;
        if backed_up.is_some_and(|known| known.incarnation == incarnation && known.until >= instant) {
            return Ok(());
        }

        let began = Instant::now();
        let pool = PoolId { incarnation, ..self.pool.view().map.pool };
        self.pool.metadata.await_backups(pool).await?;
        *backed_up = Some(BackedUp { incarnation, until: began });
        Ok(())
    }

    /// Puts a spool at the end of the queue to drain, if it is still being written.
    pub(crate) fn seal(&self, spool: &Spool) {
        let queue_position = self.contents.lock().next_serial();
        spool.seal(queue_position);
    }

    /// Makes a spool that has just drained a copy, unless the pool has been restored meanwhile.
    pub(crate) async fn keep(
        self: &Arc<Self>,
        spool: &Spool,
        incarnation: u32,
        data_version: u64,
        synced: u64,
    ) {
        let copy = KeptCopy { data_version, synced };
        let _ = self.spool_folder.mark(&spool.file, false);
        // Without its record, a successor takes the copy for backlog, finds its local ownership ended, and removes it.
        let _ = self.spool_folder.create(&record_name(spool, incarnation, copy)).await;

        // The lock keeps news of a restore from coming between the check and the change.
        if let Some(_contents) = self.contents_in(incarnation) {
            spool.keep(copy);
        }
    }

    /// Removes a spool, whose local ownership must have ended. What cannot be removed is met again after a restart.
    pub(crate) async fn discard(&self, spool: &Spool) {
        let copy = spool.mark_gone();
        let incarnation = {
            let mut contents = self.contents.lock();
            contents.remove(spool);
            contents.incarnation
        };
        *self.progressed.lock() = Instant::now();
        let _ = self.spool_folder.mark(&spool.file, false);

        let spool_folder = self.spool_folder.clone();
        let file = spool.file.clone();
        let record = copy.map(|copy| record_name(spool, incarnation, copy));
        // As a task, since the caller may be dropped.
        let remove = tokio::spawn(async move {
            let _ = spool_folder.remove(&file).await;
            if let Some(record) = record {
                let _ = spool_folder.remove(&record).await;
            }
        });
        let _ = remove.await;
    }
}

fn record_name(spool: &Spool, incarnation: u32, copy: KeptCopy) -> String {
    KeptRecord { spool_file: &spool.file, incarnation, copy }.to_string()
}

/// Seals the spools that should wait no longer, removes unused copies, and keeps the gauges up to date.
async fn tend(tier: Weak<Tier>) {
    while let Some(tier) = tier.upgrade() {
        tier.note_incarnation(tier.pool.view().map.pool.incarnation);

        let mut oldest = Duration::ZERO;
        for spool in tier.all() {
            match spool.stage() {
                Stage::Writing if spool.is_slow() || tier.is_leaving() => tier.seal(&spool),
                Stage::Kept { .. } if spool.last_used().elapsed() > KEPT_FOR => tier.discard(&spool).await,
                _ => {}
            }
            if spool.is_backlog() {
                oldest = oldest.max(spool.began.elapsed());
            }
        }

        let backlog_bytes = tier.backlog().bytes;
        BACKLOG.with([]).set(backlog_bytes as f64);
        OLDEST.with([]).set(oldest.as_secs_f64());
        drop(tier);
        sleep(TICK).await;
    }
}
