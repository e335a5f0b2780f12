//! A node's local tier: files that are durable on its own disk, and drain to the pool in the order in which they
//! were finished. All of the node's mounts share it.
//!
//! Each file is one *spool*. Those that have yet to drain are the *backlog*. A drained one is *kept* as a copy while
//! there is room, which an empty file beside it records: its name, the pool's incarnation, the data version and the
//! synced length. A restore brings old holds back and uses data versions again, so it makes every spool backlog.
//! For the same reason, a spool is removed only once the backups have the end of its hold.

mod drain;
mod log;
mod spool;
mod spool_folder;

use std::{
    collections::{BTreeMap, BTreeSet},
    io,
    sync::{Arc, Weak},
    time::Duration,
};

use millrace_core::ids::{InodeId, PoolId, VolumeId};
use millrace_protocol::inode::LocalOwnership;
use millrace_telemetry::metrics::{Counter, Gauge};
use parking_lot::{Mutex, MutexGuard};
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::{Instant, sleep, timeout},
};

pub(crate) use self::spool::Spool;
use self::spool::{Name, Stage};
pub use self::spool_folder::{Folder, SpoolFolder};
use crate::{
    error::{Error, Result},
    fs::LocalTier,
    pool::PoolClient,
    session::Session,
};

/// Of one volume.
const MAX_SPOOLS: usize = 10_000;
/// Of one volume. Each has a segment in memory.
const MAX_WRITING: usize = 128;
const WRITES_IN_FLIGHT: usize = 16;
/// Room is promised to a spool in steps of at most this.
const STEP_BYTES: u64 = 16 << 20;
const KEPT_FOR: Duration = Duration::from_hours(24);
const TICK: Duration = Duration::from_secs(1);
/// How long a write waits for the backups, before it goes to the pool in place of dropping a copy.
const BACKUP_PATIENCE: Duration = Duration::from_secs(5);
const WAIT_INTERVAL: Duration = Duration::from_millis(20);

static BACKLOG: Gauge<0> =
    Gauge::new("local_tier_backlog_bytes", "Bytes that are only on this node, and have yet to drain", []);
static OLDEST: Gauge<0> =
    Gauge::new("local_tier_oldest_seconds", "How long the oldest file of the backlog has been in it", []);
static DRAINED: Counter<0> =
    Counter::new("local_tier_drained_bytes", "Bytes sent from the local tier to the pool", []);
static READ: Counter<0> =
    Counter::new("local_tier_read_bytes", "Bytes that applications read from the local tier", []);
static FULL: Counter<0> =
    Counter::new("local_tier_overflows", "Files that the local tier had no room for", []);

#[derive(Default)]
struct Contents {
    spools: BTreeMap<(VolumeId, InodeId, u64), Arc<Spool>>,
    /// The volumes that have a drainer.
    draining: BTreeSet<VolumeId>,
    /// Those of them that are in the trash, and so cannot drain.
    trashed: BTreeSet<VolumeId>,
    last_serial: u64,
    /// The pool's, for which the spools' stages hold.
    incarnation: u32,
}

impl Contents {
    fn of_volume(&self, volume: VolumeId) -> impl Iterator<Item = &Arc<Spool>> {
        self.spools
            .range((volume, InodeId(0), 0)..=(volume, InodeId(u64::MAX), u64::MAX))
            .map(|(_, spool)| spool)
    }
}

pub struct Tier {
    /// Among the pool's clients. It must be the same after a restart.
    pub(crate) node: String,
    pool: Arc<PoolClient>,
    spool_folder: Arc<dyn SpoolFolder>,
    contents: Mutex<Contents>,
    writes: Arc<Semaphore>,
    /// When a drainer last got anywhere.
    progressed: Mutex<Instant>,
    /// The backups of this incarnation have every change from before this instant.
    secured: tokio::sync::Mutex<Option<(u32, Instant)>>,
    /// Each mount that may add to the backlog has a clone.
    users: Arc<()>,
}

fn key(name: &Name) -> (VolumeId, InodeId, u64) {
    (name.volume, name.inode, name.token)
}

fn kept_name(spool: &Spool, incarnation: u32, data_version: u64, synced: u64) -> String {
    format!("{}+{incarnation}+{data_version}+{synced}", spool.file)
}

impl Tier {
    /// Goes on with whatever backlog the shelf has. The shelf must be this pool's alone.
    pub async fn open(
        pool: Arc<PoolClient>,
        spool_folder: Arc<dyn SpoolFolder>,
        node: String,
    ) -> io::Result<Arc<Self>> {
        let files = BTreeMap::from_iter(spool_folder.list().await?);
        let mut kept = BTreeMap::new();
        let incarnation = pool.view().map.pool.incarnation;
        for file in files.keys() {
            if let [spool, kept_in, version, synced] = file.split('+').collect::<Vec<_>>()[..] {
                let is_valid = files.contains_key(spool) && kept_in.parse() == Ok(incarnation);
                match (version.parse().ok().zip(synced.parse().ok()), is_valid) {
                    (Some(copy), true) => _ = kept.insert(spool, copy),
                    _ => spool_folder.remove(file).await?,
                }
            }
        }
        let contents = Mutex::new(Contents { incarnation, ..Contents::default() });
        let writes = Arc::new(Semaphore::new(WRITES_IN_FLIGHT));
        let tier = Arc::new(Self {
            node,
            pool,
            spool_folder: spool_folder.clone(),
            contents,
            writes,
            progressed: Instant::now().into(),
            secured: Default::default(),
            users: Arc::default(),
        });
        let mut spools = Vec::new();
        for (file, bytes) in files.iter().filter(|(file, _)| !file.contains('+')) {
            let name = Name::parse(file)
                .ok_or_else(|| io::Error::other(format!("this build does not know the file {file}")))?;
            let (stage, synced) =
                kept.get(&**file).map_or((Stage::Sealed(name.serial), 0), |(version, synced)| {
                    (Stage::Kept(*version), *synced)
                });
            let spool = Spool::new(spool_folder.clone(), name, stage, *bytes, synced);
            spool_folder.mark(file, spool.is_backlog())?;
            spools.push(spool);
        }
        // No drainer may run before all are known, or it would take them out of order.
        tier.add(&mut tier.contents.lock(), spools);
        tokio::spawn(tend(Arc::downgrade(&tier)));
        Ok(tier)
    }

    fn add(self: &Arc<Self>, contents: &mut Contents, spools: Vec<Arc<Spool>>) {
        for spool in spools {
            contents.last_serial = contents.last_serial.max(spool.name.serial);
            if spool.is_backlog() && contents.draining.insert(spool.name.volume) {
                *self.progressed.lock() = Instant::now();
                tokio::spawn(self.clone().run_drainer(spool.name.volume));
            }
            contents.spools.insert(key(&spool.name), spool);
        }
    }

    /// The contents, unless the pool has been restored since `incarnation`.
    fn contents_in(self: &Arc<Self>, incarnation: u32) -> Option<MutexGuard<'_, Contents>> {
        let mut contents = self.contents.lock();
        if incarnation > contents.incarnation {
            let earlier = std::mem::replace(&mut contents.incarnation, incarnation);
            let spools: Vec<_> = contents.spools.values().cloned().collect();
            for spool in &spools {
                if let (Stage::Kept(version), synced) = spool.requeue() {
                    let spool_folder = self.spool_folder.clone();
                    let record = kept_name(spool, earlier, version, synced);
                    tokio::spawn(async move { spool_folder.remove(&record).await });
                }
            }
            self.add(&mut contents, spools);
        }
        (incarnation == contents.incarnation).then_some(contents)
    }

    fn retire_drainer(&self, volume: VolumeId) -> bool {
        let mut contents = self.contents.lock();
        let is_idle = !contents.of_volume(volume).any(|spool| spool.is_backlog());
        is_idle && contents.draining.remove(&volume)
    }

    fn of_volume(&self, volume: VolumeId) -> Vec<Arc<Spool>> {
        self.contents.lock().of_volume(volume).cloned().collect()
    }

    fn all(&self) -> Vec<Arc<Spool>> {
        self.contents.lock().spools.values().cloned().collect()
    }

    /// Its files, and their bytes.
    pub fn backlog(&self) -> (usize, u64) {
        let backlog: Vec<_> = self.all().into_iter().filter(|spool| spool.is_backlog()).collect();
        (backlog.len(), backlog.iter().map(|spool| spool.state.lock().room_bytes).sum())
    }

    /// Counts a mount as one that may add to the backlog, until the result is dropped.
    pub fn add_user(&self) -> Arc<()> {
        self.users.clone()
    }

    /// Whether the node has, or may at any moment have, the only copy of a file.
    pub fn is_in_use(&self) -> bool {
        Arc::strong_count(&self.users) > 1 || self.backlog().0 > 0
    }

    fn is_leaving(&self) -> bool {
        self.pool.view().leaving.contains(&self.node)
    }

    pub(crate) fn find(
        self: &Arc<Self>,
        session: &Session,
        inode: InodeId,
        ownership: LocalOwnership,
        data_version: u64,
    ) -> Option<Arc<Spool>> {
        let contents = self.contents_in(session.incarnation())?;
        let volume = session.volume.id;
        let mut spools =
            contents.spools.range((volume, inode, 0)..=(volume, inode, u64::MAX)).map(|(_, spool)| spool);
        spools
            .find(|spool| spool.name.token == ownership.token || spool.stage() == Stage::Kept(data_version))
            .cloned()
    }

    /// Returns once no restore can undo what was committed in `incarnation` before `instant`.
    async fn await_backups(&self, incarnation: u32, instant: Instant) -> Result<()> {
        let mut secured = self.secured.lock().await;
        if secured.is_none_or(|(secured_in, until)| secured_in != incarnation || until < instant) {
            let began = Instant::now();
            let pool = PoolId { incarnation, ..self.pool.view().map.pool };
            self.pool.metadata.await_backups(pool).await?;
            *secured = Some((incarnation, began));
        }
        Ok(())
    }

    fn is_draining(&self, spool: &Spool) -> bool {
        matches!(spool.stage(), Stage::Sealed(_))
            && !self.contents.lock().trashed.contains(&spool.name.volume)
    }

    /// Returns false if the backups are behind, so that the copy must stay.
    async fn drop_copy(&self, spool: &Spool) -> bool {
        let incarnation = self.contents.lock().incarnation;
        let drained = spool.state.lock().drained;
        let secured = timeout(BACKUP_PATIENCE, self.await_backups(incarnation, drained)).await;
        let is_secure = matches!(secured, Ok(Ok(())));
        if is_secure && !spool.is_backlog() {
            self.discard(spool).await;
        }
        is_secure
    }

    /// Drops copies, and then waits for the drain, until the volume can have `more` bytes. Returns false if only
    /// files that cannot drain yet, or copies that must stay, are in the way.
    async fn make_room(&self, volume: VolumeId, limit_bytes: u64, more: u64) -> Result<bool> {
        let began = Instant::now();
        loop {
            let mut spools = self.of_volume(volume);
            let used: u64 = spools.iter().map(|spool| spool.state.lock().room_bytes).sum();
            if used + more <= limit_bytes && spools.len() < MAX_SPOOLS {
                if more <= self.spool_folder.room_bytes() {
                    return Ok(true);
                }
                spools = self.all();
            }
            let copies = spools.iter().filter(|spool| !spool.is_backlog());
            if let Some(oldest) = copies.min_by_key(|spool| (spool.state.lock().used, spool.name.serial)) {
                if !self.drop_copy(oldest).await {
                    FULL.with([]).inc();
                    return Ok(false);
                }
            } else if !spools.iter().any(|spool| self.is_draining(spool)) {
                FULL.with([]).inc();
                return Ok(false);
            } else if began.max(*self.progressed.lock()).elapsed() > self.pool.metadata.io_timeout {
                return Err(Error::Unwritable("to the local tier: it is full, and does not drain".into()));
            } else {
                sleep(WAIT_INTERVAL).await;
            }
        }
    }

    /// `None` if the file is to go to the pool.
    pub(crate) async fn begin(
        self: &Arc<Self>,
        local: &LocalTier,
        writer: Option<&str>,
        volume: VolumeId,
        inode: InodeId,
        data_version: u64,
    ) -> Result<Option<Arc<Spool>>> {
        let writing =
            self.contents.lock().of_volume(volume).filter(|spool| spool.stage() == Stage::Writing).count();
        if writing >= MAX_WRITING
            || self.is_leaving()
            || !self.make_room(volume, local.limit_bytes, STEP_BYTES.min(local.limit_bytes / 64)).await?
        {
            return Ok(None);
        }
        let name = Name {
            volume,
            inode,
            data_version,
            token: fastrand::u64(1..),
            serial: self.next_serial(),
            writer: writer.unwrap_or("local").into(),
        };
        let spool = Spool::new(self.spool_folder.clone(), name, Stage::Writing, 0, 0);
        if let Err(error) = self
            .spool_folder
            .create(&spool.file)
            .await
            .and_then(|()| self.spool_folder.mark(&spool.file, true))
        {
            tracing::warn!(%error, "cannot use the local tier; writing to the pool");
            FULL.with([]).inc();
            return Ok(None);
        }
        self.add(&mut self.contents.lock(), vec![spool.clone()]);
        Ok(Some(spool))
    }

    fn next_serial(&self) -> u64 {
        let mut contents = self.contents.lock();
        contents.last_serial += 1;
        contents.last_serial
    }

    /// Waits until the spool may be given `len` more bytes, or returns `None` if it never may.
    pub(crate) async fn admit(
        &self,
        spool: &Spool,
        limit_bytes: u64,
        len: u64,
    ) -> Result<Option<OwnedSemaphorePermit>> {
        let lack = Some(spool.state.lock())
            .filter(|state| state.stage == Stage::Writing)
            .map(|state| (state.bytes() + len).saturating_sub(state.room_bytes));
        let Some(lack) = lack else { return Ok(None) };
        if lack > 0 {
            let more = lack.max(STEP_BYTES.min(limit_bytes / 64));
            if !self.make_room(spool.name.volume, limit_bytes, more).await? {
                return Ok(None);
            }
            spool.state.lock().room_bytes += more;
        }
        Ok(self.writes.clone().acquire_owned().await.ok())
    }

    /// Puts a spool at the end of the queue, if it is not there yet.
    pub(crate) fn seal(&self, spool: &Spool) {
        let place = self.next_serial();
        let mut state = spool.state.lock();
        if state.stage == Stage::Writing {
            state.stage = Stage::Sealed(place);
            state.room_bytes = state.bytes().max(state.synced);
        }
    }

    async fn keep(self: &Arc<Self>, spool: &Spool, incarnation: u32, data_version: u64, synced: u64) {
        let _ = self.spool_folder.mark(&spool.file, false);
        // Without its record, a successor takes the copy for the spool of a hold that has ended, and removes it.
        let _ = self.spool_folder.create(&kept_name(spool, incarnation, data_version, synced)).await;
        let Some(_contents) = self.contents_in(incarnation) else { return };
        let mut state = spool.state.lock();
        state.stage = Stage::Kept(data_version);
        state.synced = synced;
        state.used = Instant::now();
        state.drained = state.used;
        state.unload();
    }

    /// Only for a spool whose hold has ended. What cannot be removed is met again after a restart.
    pub(crate) async fn discard(&self, spool: &Spool) {
        let (stage, synced) = Some(spool.state.lock()).map_or((Stage::Gone, 0), |mut state| {
            (std::mem::replace(&mut state.stage, Stage::Gone), state.synced)
        });
        let incarnation = {
            let mut contents = self.contents.lock();
            contents.spools.remove(&key(&spool.name));
            contents.incarnation
        };
        *self.progressed.lock() = Instant::now();
        let _ = self.spool_folder.mark(&spool.file, false);
        let record = if let Stage::Kept(version) = stage {
            Some(kept_name(spool, incarnation, version, synced))
        } else {
            None
        };
        let spool_folder = self.spool_folder.clone();
        let files = [Some(spool.file.clone()), record];
        // As a task, since the caller may be dropped.
        let remove = async move {
            for file in files.iter().flatten() {
                let _ = spool_folder.remove(file).await;
            }
        };
        let _ = tokio::spawn(remove).await;
    }
}

async fn tend(tier: Weak<Tier>) {
    while let Some(tier) = tier.upgrade() {
        drop(tier.contents_in(tier.pool.view().map.pool.incarnation));
        let mut oldest = Duration::ZERO;
        for spool in tier.all() {
            match spool.stage() {
                Stage::Writing if spool.is_slow() || tier.is_leaving() => tier.seal(&spool),
                Stage::Kept(_) if spool.state.lock().used.elapsed() > KEPT_FOR => tier.discard(&spool).await,
                _ => {}
            }
            oldest = oldest.max(if spool.is_backlog() { spool.began.elapsed() } else { Duration::ZERO });
        }
        BACKLOG.with([]).set(tier.backlog().1 as f64);
        OLDEST.with([]).set(oldest.as_secs_f64());
        drop(tier);
        sleep(TICK).await;
    }
}
