//! What a successor must know after this process crashes: which files are open, and which had writes that
//! were accepted but not committed. A mount that carried on without that would drop data silently.
//!
//! Each fact is an empty file, so it is made and unmade atomically. The folder belongs on a memory file
//! system: it need only last as long as the kernel's FUSE connection does.

use std::{fs, io, path::PathBuf};

use millrace_core::ids::{InodeId, SessionId};

use crate::error::{Error, Result, Unwritable};

/// One entry of the journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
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

/// A mount's folder of facts. With no folder, nothing is recorded.
pub struct Journal(Option<PathBuf>);

fn failed(error: io::Error) -> Error {
    Error::Unwritable(Unwritable::Journal { cause: error.to_string() })
}

impl Journal {
    pub fn new(folder: Option<PathBuf>) -> Self {
        Self(folder)
    }

    pub fn record(&self, fact: Fact) -> Result<()> {
        if let Some(folder) = &self.0 {
            fs::File::create(folder.join(fact.name())).map_err(failed)?;
        }
        Ok(())
    }

    /// Removes a fact. One that stays by mistake errs on the safe side: a file stays open, or reports a failure.
    pub fn forget(&self, fact: Fact) {
        if let Some(folder) = &self.0 {
            let _ = fs::remove_file(folder.join(fact.name()));
        }
    }

    fn facts(&self) -> Result<Vec<Fact>> {
        let Some(folder) = &self.0 else { return Ok(Vec::new()) };
        fs::create_dir_all(folder).map_err(failed)?;
        let names: io::Result<Vec<_>> =
            fs::read_dir(folder).map_err(failed)?.map(|entry| Ok(entry?.file_name())).collect();
        Ok(names.map_err(failed)?.iter().filter_map(|name| Fact::parse(name.to_str()?)).collect())
    }

    /// Returns what is known of `session`. What an earlier session left is void, and is removed.
    pub fn begin(&self, session: SessionId, incarnation: u32) -> Result<Vec<Fact>> {
        let facts = self.facts()?;
        self.record(Fact::Incarnation(incarnation))?;
        if !facts.contains(&Fact::Session(session)) {
            for fact in facts {
                if !matches!(fact, Fact::Incarnation(_)) {
                    self.forget(fact);
                }
            }
            self.record(Fact::Session(session))?;
        }
        self.facts()
    }
}
