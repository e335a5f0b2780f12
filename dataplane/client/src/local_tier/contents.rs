//! The index of a tier's spools.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use millrace_core::ids::{InodeId, VolumeId};

use super::spool::Spool;

/// A file can have several spools: copies of its earlier contents, and the one that is being written.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Key {
    volume: VolumeId,
    inode: InodeId,
    token: u64,
}

impl Key {
    fn of(spool: &Spool) -> Self {
        Self { volume: spool.name.volume, inode: spool.name.inode, token: spool.name.token }
    }
}

/// Its lock is taken before any spool's.
pub struct Contents {
    spools: BTreeMap<Key, Arc<Spool>>,
    /// The volumes that have a drainer. Every volume that has a backlog is among them.
    pub draining: BTreeSet<VolumeId>,
    /// Those of them that are in the trash, and so cannot drain.
    pub trashed: BTreeSet<VolumeId>,
    last_serial: u64,
    /// The incarnation of the pool for which the spools' stages are true.
    pub incarnation: u32,
}

impl Contents {
    pub fn new(incarnation: u32) -> Self {
        Self {
            spools: BTreeMap::new(),
            draining: BTreeSet::new(),
            trashed: BTreeSet::new(),
            last_serial: 0,
            incarnation,
        }
    }

    pub fn insert(&mut self, spool: Arc<Spool>) {
        self.last_serial = self.last_serial.max(spool.name.serial);
        self.spools.insert(Key::of(&spool), spool);
    }

    pub fn remove(&mut self, spool: &Spool) {
        self.spools.remove(&Key::of(spool));
    }

    /// A number that is higher than any spool's serial or position in the queue.
    pub fn next_serial(&mut self) -> u64 {
        self.last_serial += 1;
        self.last_serial
    }

    pub fn all(&self) -> Vec<Arc<Spool>> {
        self.spools.values().cloned().collect()
    }

    pub fn of_volume(&self, volume: VolumeId) -> impl Iterator<Item = &Arc<Spool>> {
        self.of_inodes(volume, InodeId(0), InodeId(u64::MAX))
    }

    pub fn of_file(&self, volume: VolumeId, inode: InodeId) -> impl Iterator<Item = &Arc<Spool>> {
        self.of_inodes(volume, inode, inode)
    }

    fn of_inodes(
        &self,
        volume: VolumeId,
        first: InodeId,
        last: InodeId,
    ) -> impl Iterator<Item = &Arc<Spool>> {
        let keys = Key { volume, inode: first, token: 0 }..=Key { volume, inode: last, token: u64::MAX };
        self.spools.range(keys).map(|(_, spool)| spool)
    }
}
