//! The folder `.snapshots` in a mount's root, which shows the volume's snapshots read-only.
//!
//! The folder is in no listing, and exists only while the volume has a snapshot and nothing of that name. Each snapshot
//! that a program enters is mounted in a session of its own, which ends when it has gone unused for a while. All else
//! follows from the [`numbers`] of inodes, so a successor serves the files that were open.

mod numbers;
mod operations;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    io,
    path::Path,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use millrace_client::{
    error::{Error, Result},
    fs::FileSystem,
};
use millrace_core::ids::{InodeId, VolumeId};
use millrace_protocol::inode::MAX_NAME_BYTES;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use self::numbers::Slots;

/// The second name is for a volume that has its own `.snapshots`.
const NAMES: [&[u8]; 2] = [b".snapshots", b".millrace-snapshots"];
const IDLE_AFTER: Duration = Duration::from_secs(30);

/// One snapshot's mount.
struct Visit {
    fs: Arc<OnceCell<Arc<FileSystem>>>,
    used: Instant,
}

/// A snapshot's file that is open.
#[derive(Clone)]
struct OpenFile {
    fs: Arc<FileSystem>,
    handle: u64,
}

pub struct Snapshots {
    source: Arc<FileSystem>,
    slots: Mutex<Slots>,
    /// It is locked while idle visits are ended, since a new session of the same name would be ended in their place.
    visits: tokio::sync::Mutex<HashMap<VolumeId, Visit>>,
    /// By the handle that the kernel has.
    open: Mutex<HashMap<u64, OpenFile>>,
}

impl Snapshots {
    pub fn new(source: Arc<FileSystem>, journal: Option<&Path>) -> io::Result<Arc<Self>> {
        let slots = Slots::open(journal)?.into();
        let snapshots = Arc::new(Self { source, slots, visits: Default::default(), open: Mutex::default() });
        tokio::spawn(end_idle_visits(Arc::downgrade(&snapshots)));
        Ok(snapshots)
    }

    /// The volume's snapshots by name. Of two with one name, the newer has it.
    async fn list(&self) -> Result<BTreeMap<Vec<u8>, VolumeId>> {
        let snapshots = self.source.pool().metadata.snapshots_of(self.source.volume()).await?;
        let named = snapshots.iter().map(|snapshot| {
            let name = snapshot.short_name().replace('/', "_");
            (name.bytes().take(MAX_NAME_BYTES).collect(), snapshot.id)
        });
        Ok(named.collect())
    }

    /// The slot of the snapshot that has a name.
    async fn find(&self, name: &[u8]) -> Result<u16> {
        let listed = self.list().await?;
        let snapshot = *listed.get(name).ok_or(Error::from_errno(libc::ENOENT))?;
        let existing = BTreeSet::from_iter(listed.into_values());
        self.slots
            .lock()
            .slot_of(snapshot, |id| existing.contains(&id))
            .map_err(|_| Error::from_errno(libc::EIO))
    }

    /// The file system of the snapshot in a slot.
    async fn visit(&self, slot: u16) -> Result<Arc<FileSystem>> {
        let snapshot = self.slots.lock().snapshot_in(slot).ok_or(Error::from_errno(libc::ESTALE))?;
        let cell = {
            let mut visits = self.visits.lock().await;
            let visit =
                visits.entry(snapshot).or_insert_with(|| Visit { fs: Arc::default(), used: Instant::now() });
            visit.used = Instant::now();
            visit.fs.clone()
        };
        cell.get_or_try_init(|| self.source.browse(snapshot)).await.cloned()
    }

    /// The file that the kernel has a handle of. It is opened again if an earlier server gave the handle.
    async fn opened(&self, handle: u64, slot: u16, inode: InodeId) -> Result<OpenFile> {
        if let Some(known) = self.open.lock().get(&handle) {
            return Ok(known.clone());
        }
        let fs = self.visit(slot).await?;
        let new = OpenFile { handle: fs.open(inode, false).await?.handle, fs };
        let kept = self.open.lock().entry(handle).or_insert_with(|| new.clone()).clone();
        if kept.handle != new.handle {
            new.fs.release(new.handle).await?;
        }
        Ok(kept)
    }

    async fn release(&self, handle: u64) -> Result<()> {
        let Some(OpenFile { fs, handle }) = self.open.lock().remove(&handle) else { return Ok(()) };
        fs.release(handle).await
    }
}

/// The sessions of a server that has gone expire by themselves.
async fn end_idle_visits(snapshots: Weak<Snapshots>) {
    loop {
        tokio::time::sleep(IDLE_AFTER / 2).await;
        let Some(snapshots) = snapshots.upgrade() else { return };
        let mut visits = snapshots.visits.lock().await;
        let in_use = BTreeSet::from_iter(snapshots.open.lock().values().map(|file| file.fs.volume()));
        let is_idle =
            |id: &VolumeId, visit: &mut Visit| visit.used.elapsed() > IDLE_AFTER && !in_use.contains(id);
        for (_, visit) in Vec::from_iter(visits.extract_if(is_idle)) {
            if let Some(fs) = visit.fs.get() {
                let _ = fs.unmount().await;
            }
        }
    }
}
