//! The numbers by which the kernel knows the inodes of snapshots.
//!
//! The kernel keeps them when a server is succeeded, so each must say by itself which snapshot and inode it stands for.
//! A snapshot gets a *slot* when it is first looked up, and the slots are kept in the connection's journal.
//!
//! ```text
//! bit   63    62 … 49    48 … 35                   34 … 0
//!       set   slot       the inode's bits 61 … 48  its bits 34 … 0
//! ```

use std::{
    fs::{self, File},
    io,
    os::unix::fs::FileExt,
    path::Path,
};

use millrace_core::ids::{InodeId, VolumeId};

const FILE_NAME: &str = "snapshots-v1";
const MARK: u64 = 1 << 63;
const LOW_BITS: u32 = 35;
const SLOT_SHIFT: u32 = 49;
const HIGH_SHIFT: u32 = 48;
/// More than a volume can have snapshots at one time. Slot zero is for the folders that list them.
const SLOTS: usize = 1 << 14;

/// What a number stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Node {
    /// A folder that lists the snapshots. Each of its names has a number, since a folder can have only one name.
    Index(u8),
    Inode {
        slot: u16,
        inode: InodeId,
    },
}

impl Node {
    /// `None` for an inode of the volume itself.
    pub fn of(number: u64) -> Option<Self> {
        let slot = ((number & !MARK) >> SLOT_SHIFT) as u16;
        let low = number & ((1 << LOW_BITS) - 1);
        let high = (number & ((1 << SLOT_SHIFT) - 1)) >> LOW_BITS;
        let node = match slot {
            0 => Self::Index(low as u8),
            _ => Self::Inode { slot, inode: InodeId(high << HIGH_SHIFT | low) },
        };
        (number & MARK != 0).then_some(node)
    }

    /// `None` if the volume had numbered 2³⁵ inodes before this one.
    pub fn number(self) -> Option<u64> {
        let number = match self {
            Self::Index(name) => MARK | u64::from(name),
            Self::Inode { slot, inode: InodeId(id) } => {
                MARK | u64::from(slot) << SLOT_SHIFT
                    | (id >> HIGH_SHIFT) << LOW_BITS
                    | id & ((1 << LOW_BITS) - 1)
            }
        };
        (Self::of(number) == Some(self)).then_some(number)
    }
}

/// The snapshot in each slot.
pub struct Slots {
    /// Zero stands for none.
    ids: Vec<u64>,
    file: Option<File>,
}

impl Slots {
    pub fn open(journal: Option<&Path>) -> io::Result<Self> {
        let Some(journal) = journal else { return Ok(Self { ids: Vec::new(), file: None }) };
        fs::create_dir_all(journal)?;
        let path = journal.join(FILE_NAME);
        let file = File::options().create(true).truncate(false).write(true).open(&path)?;
        let ids = fs::read(path)?.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        Ok(Self { ids, file: Some(file) })
    }

    pub fn snapshot_in(&self, slot: u16) -> Option<VolumeId> {
        self.ids.get(usize::from(slot)).copied().map(VolumeId)
    }

    /// The snapshot's slot. Once all are taken, a new snapshot gets that of the oldest which no longer `exists`.
    pub fn slot_of(&mut self, snapshot: VolumeId, exists: impl Fn(VolumeId) -> bool) -> io::Result<u16> {
        if let Some(slot) = self.ids.iter().position(|id| *id == snapshot.0) {
            return Ok(slot as u16);
        }
        let slot = match self.ids.len() {
            len if len < SLOTS => len.max(1),
            _ => {
                let free = (1..SLOTS).filter(|slot| !exists(VolumeId(self.ids[*slot])));
                free.min_by_key(|slot| self.ids[*slot]).ok_or(io::ErrorKind::QuotaExceeded)?
            }
        };
        if let Some(file) = &self.file {
            file.write_all_at(&snapshot.0.to_le_bytes(), 8 * slot as u64)?;
        }
        self.ids.resize(self.ids.len().max(slot + 1), 0);
        self.ids[slot] = snapshot.0;
        Ok(slot as u16)
    }
}

#[cfg(test)]
mod tests {
    use millrace_protocol::division::Division;

    use super::*;

    #[test]
    fn a_number_gives_back_its_snapshot_and_inode_to_a_successor() {
        let journal = tempfile::tempdir().unwrap();
        let mut slots = Slots::open(Some(journal.path())).unwrap();
        let mut random = fastrand::Rng::with_seed(1);
        let mut given = Vec::new();
        for _ in 0..1000 {
            let division = Division { parts: random.u8(1..=64), ..Division::default() };
            let inode = division.number(random.u8(..division.parts), random.u64(1..1 << 35), random.bool());
            let snapshot = VolumeId(random.u64(1..300));
            let slot = slots.slot_of(snapshot, |_| true).unwrap();
            assert_eq!(Node::of(inode.0), None);
            given.push((Node::Inode { slot, inode }.number().unwrap(), snapshot, inode));
        }

        let successor = Slots::open(Some(journal.path())).unwrap();
        for (number, snapshot, wanted) in given {
            let Some(Node::Inode { slot, inode }) = Node::of(number) else { panic!("{number:x}") };
            assert_eq!((successor.snapshot_in(slot), inode), (Some(snapshot), wanted));
        }
        assert_eq!(Node::Inode { slot: 1, inode: InodeId(1 << 35) }.number(), None);
    }
}
