//! What a successor must know after this process crashes: which files are open, and which had writes that
//! were accepted but not committed. A mount that carried on without that would drop data silently.
//!
//! The facts are in one file of fixed *slots*. A slot has a fact's name padded with zeros, or only zeros. Making or
//! unmaking a fact is one write within one page, which a crash of the process cannot tear. The folder belongs on a
//! memory file system: it need only last as long as the kernel's FUSE connection does.
//!
//! The journal's first format had an empty file for each fact. Those are moved into slots when the journal is opened.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Read},
    os::unix::fs::FileExt,
    path::{Path, PathBuf},
};

use millrace_core::ids::{InodeId, SessionId};
use parking_lot::Mutex;

use crate::error::{Error, Result, Unwritable};

const SLOTS_FILE: &str = "facts-v2";
/// It has room for the longest name, and divides a page.
const SLOT_BYTES: usize = 64;

/// One entry of the journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fact {
    /// The session that the other facts are about.
    Session(SessionId),
    Open {
        handle: u64,
        inode: InodeId,
        writable: bool,
    },
    /// Writes through the handle have been lost.
    Failed(u64),
    /// The handle is written with `O_DIRECT`.
    Direct(u64),
    /// The file has writes that were accepted and may not have committed.
    Unsynced(InodeId),
    /// When the last process stopped, the kernel's pages of the file agreed with this version.
    Cached {
        inode: InodeId,
        data_version: u64,
    },
    /// The mount has had a session with this incarnation of the pool. It outlasts that session.
    Incarnation(u32),
}

impl Fact {
    fn name(self) -> String {
        match self {
            Self::Session(session) => format!("v1.session.{session}"),
            Self::Open { handle, inode, writable } => format!("v1.open.{handle}.{inode}.{writable}"),
            Self::Failed(handle) => format!("v1.failed.{handle}"),
            Self::Direct(handle) => format!("v1.direct.{handle}"),
            Self::Unsynced(inode) => format!("v1.unsynced.{inode}"),
            Self::Cached { inode, data_version } => format!("v1.cached.{inode}.{data_version}"),
            Self::Incarnation(number) => format!("v1.incarnation.{number}"),
        }
    }

    fn parse(name: &str) -> Option<Self> {
        Some(match name.split('.').collect::<Vec<_>>()[..] {
            ["v1", "session", id] => Self::Session(SessionId(id.parse().ok()?)),
            ["v1", "open", handle, inode, writable] => Self::Open {
                handle: handle.parse().ok()?,
                inode: InodeId(inode.parse().ok()?),
                writable: writable.parse().ok()?,
            },
            ["v1", "failed", handle] => Self::Failed(handle.parse().ok()?),
            ["v1", "direct", handle] => Self::Direct(handle.parse().ok()?),
            ["v1", "unsynced", inode] => Self::Unsynced(InodeId(inode.parse().ok()?)),
            ["v1", "cached", inode, version] => {
                Self::Cached { inode: InodeId(inode.parse().ok()?), data_version: version.parse().ok()? }
            }
            ["v1", "incarnation", number] => Self::Incarnation(number.parse().ok()?),
            _ => return None,
        })
    }
}

/// The file of slots, and what is in each.
struct Slots {
    file: File,
    used: BTreeMap<Fact, u64>,
    /// Every other slot of the file.
    free: Vec<u64>,
}

impl Slots {
    fn open(folder: &Path) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        let mut file = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .open(folder.join(SLOTS_FILE))?;
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;

        let mut slots = Self { file, used: BTreeMap::new(), free: Vec::new() };
        for (slot, name) in (0..).zip(bytes.chunks(SLOT_BYTES)) {
            match str::from_utf8(name).ok().and_then(|name| Fact::parse(name.trim_end_matches('\0'))) {
                Some(fact) => _ = slots.used.insert(fact, slot),
                None => slots.free.push(slot),
            }
        }

        for entry in fs::read_dir(folder)? {
            let entry = entry?;
            if let Some(fact) = entry.file_name().to_str().and_then(Fact::parse) {
                slots.record(fact)?;
                fs::remove_file(entry.path())?;
            }
        }
        Ok(slots)
    }

    fn write(&self, slot: u64, name: &str) -> io::Result<()> {
        let mut bytes = [0; SLOT_BYTES];
        bytes[..name.len()].copy_from_slice(name.as_bytes());
        self.file.write_all_at(&bytes, slot * SLOT_BYTES as u64)
    }

    fn record(&mut self, fact: Fact) -> io::Result<()> {
        if !self.used.contains_key(&fact) {
            let slot = self.free.last().copied().unwrap_or(self.used.len() as u64);
            self.write(slot, &fact.name())?;
            self.free.pop();
            self.used.insert(fact, slot);
        }
        Ok(())
    }

    fn forget(&mut self, fact: Fact) -> io::Result<()> {
        if let Some(&slot) = self.used.get(&fact) {
            self.write(slot, "")?;
            self.used.remove(&fact);
            self.free.push(slot);
        }
        Ok(())
    }

    fn facts(&self) -> Vec<Fact> {
        self.used.keys().copied().collect()
    }

    fn begin(&mut self, session: SessionId, incarnation: u32) -> io::Result<Vec<Fact>> {
        self.record(Fact::Incarnation(incarnation))?;
        if !self.used.contains_key(&Fact::Session(session)) {
            for fact in self.facts() {
                if !matches!(fact, Fact::Incarnation(_)) {
                    self.forget(fact)?;
                }
            }
            self.record(Fact::Session(session))?;
        }
        Ok(self.facts())
    }
}

/// A mount's facts. With no folder, nothing is recorded.
pub struct Journal(Option<Mutex<Slots>>);

fn failed(error: io::Error) -> Error {
    Error::Unwritable(Unwritable::Journal { cause: error.to_string() })
}

impl Journal {
    /// Opens the journal in a folder, or makes one. The last process that had it must have stopped.
    pub fn open(folder: Option<PathBuf>) -> Result<Self> {
        let slots = folder.as_deref().map(Slots::open).transpose().map_err(failed)?;
        Ok(Self(slots.map(Mutex::new)))
    }

    pub fn record(&self, fact: Fact) -> Result<()> {
        self.0.as_ref().map_or(Ok(()), |slots| slots.lock().record(fact).map_err(failed))
    }

    /// Removes a fact. One that stays by mistake errs on the safe side: a file stays open, or reports a failure.
    pub fn forget(&self, fact: Fact) {
        if let Some(slots) = &self.0 {
            let _ = slots.lock().forget(fact);
        }
    }

    /// Returns what is known of `session`. What an earlier session left is void, and is removed.
    pub fn begin(&self, session: SessionId, incarnation: u32) -> Result<Vec<Fact>> {
        self.0
            .as_ref()
            .map_or(Ok(Vec::new()), |slots| slots.lock().begin(session, incarnation).map_err(failed))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    const SESSION: SessionId = SessionId(7);

    fn resume(folder: &Path) -> (Journal, BTreeSet<Fact>) {
        let journal = Journal::open(Some(folder.into())).unwrap();
        let facts = journal.begin(SESSION, 1).unwrap();
        (journal, facts.into_iter().collect())
    }

    fn files_in(folder: &Path) -> BTreeSet<String> {
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }

    #[test]
    fn a_successor_finds_exactly_the_facts_that_stood_and_they_take_one_small_file() {
        let folder = tempfile::tempdir().unwrap();
        let mut rng = fastrand::Rng::with_seed(1);
        let mut expected = BTreeSet::from([Fact::Session(SESSION), Fact::Incarnation(1)]);
        for _ in 0..50 {
            let (journal, found) = resume(folder.path());
            assert_eq!(found, expected);
            for _ in 0..rng.usize(..200) {
                let number = u64::MAX - rng.u64(..20);
                let inode = InodeId(number);
                let facts = [
                    Fact::Open { handle: number, inode, writable: false },
                    Fact::Failed(number),
                    Fact::Direct(number),
                    Fact::Unsynced(inode),
                    Fact::Cached { inode, data_version: number },
                ];
                let fact = rng.choice(facts).unwrap();
                if rng.bool() {
                    journal.record(fact).unwrap();
                    expected.insert(fact);
                } else {
                    journal.forget(fact);
                    expected.remove(&fact);
                }
            }
        }
        assert_eq!(files_in(folder.path()), [SLOTS_FILE.into()].into());
        assert!(fs::metadata(folder.path().join(SLOTS_FILE)).unwrap().len() <= 102 * SLOT_BYTES as u64);

        let (journal, _) = resume(folder.path());
        let fresh = journal.begin(SessionId(8), 2).unwrap();
        assert_eq!(fresh, [Fact::Session(SessionId(8)), Fact::Incarnation(1), Fact::Incarnation(2)]);
    }

    #[test]
    fn the_first_format_is_taken_over_and_other_files_are_left_alone() {
        let folder = tempfile::tempdir().unwrap();
        for name in ["v1.session.7", "v1.open.12.34.true", "v1.unsynced.34", "watermark"] {
            fs::write(folder.path().join(name), "").unwrap();
        }
        let open = Fact::Open { handle: 12, inode: InodeId(34), writable: true };
        let (journal, found) = resume(folder.path());
        assert_eq!(
            found,
            [Fact::Session(SESSION), Fact::Incarnation(1), open, Fact::Unsynced(InodeId(34))].into()
        );
        assert_eq!(files_in(folder.path()), [SLOTS_FILE.into(), "watermark".into()].into());

        journal.forget(Fact::Unsynced(InodeId(34)));
        assert_eq!(resume(folder.path()).1, [Fact::Session(SESSION), Fact::Incarnation(1), open].into());
    }
}
