//! Which of a volume's keys one part's owner may remember and write.

use millrace_core::ids::InodeId;
use millrace_protocol::division::{self, Division};

use crate::keys::{self, kind, part};

const AFTER_KIND: usize = keys::SUFFIX_START + 1;
const AFTER_INODE: usize = AFTER_KIND + 8;
const AFTER_BLOB: usize = AFTER_KIND + 28;

/// Who keeps a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Keeper {
    /// This owner. That covers the keys which every part may remember, because they change only under a loan of all
    /// parts: the sessions, the volume's totals, and the inodes of wide folders. It also covers request slots and
    /// blobs' records, of which an old value does no harm.
    Own,
    /// The owner of this part, from which the key must be borrowed.
    Other(u8),
    /// Nobody remembers it, so it is always read from the engine.
    Nobody,
}

/// One part of a volume. A volume that is not split is its own only part.
#[derive(Clone, Default)]
pub struct Territory {
    pub division: Division,
    pub part: u8,
}

fn number_at(key: &[u8], at: usize) -> Option<u64> {
    Some(u64::from_be_bytes(*key.get(at..)?.first_chunk()?))
}

impl Territory {
    pub fn is_split(&self) -> bool {
        self.division.is_split()
    }

    pub fn is_home(&self, inode: InodeId) -> bool {
        self.division.home(inode) == self.part
    }

    /// Whether this owner knows all of an inode's attributes.
    pub fn has_attr(&self, inode: InodeId) -> bool {
        self.is_home(inode) && !self.division.is_wide(inode)
    }

    /// Whether a key is of an inode that another part can make at any time, so that its absence proves nothing.
    pub fn may_appear(&self, key: &[u8]) -> bool {
        self.is_split()
            && keys::namespace_kind(key) == Some(kind::INODE)
            && key.get(AFTER_INODE) == Some(&part::INODE)
            && number_at(key, AFTER_KIND).is_some_and(|inode| division::is_placed(InodeId(inode)))
    }

    fn of_part(&self, part: u8) -> Keeper {
        if part == self.part { Keeper::Own } else { Keeper::Other(part) }
    }

    fn of_inode(&self, inode: u64) -> Keeper {
        self.of_part(self.division.home(InodeId(inode)))
    }

    /// Who keeps a key, or the keys of a range that begins with it.
    pub fn keeper(&self, key: &[u8]) -> Keeper {
        let inode = number_at(key, AFTER_KIND);
        match (keys::namespace_kind(key), key.get(AFTER_INODE)) {
            (Some(kind::INODE), Some(&part::NAME)) | (Some(kind::LET_GO) | None, _) => Keeper::Nobody,
            _ if !self.is_split() => Keeper::Own,
            (Some(kind::SIZE_CHANGES), _) => Keeper::Nobody,
            (Some(kind::FOLDER_SIZE), _) => self.of_part(0),
            (Some(kind::INODE), which) => {
                match (inode.filter(|id| self.division.is_wide(InodeId(*id))), which) {
                    (Some(_), Some(&part::INODE)) => Keeper::Own,
                    (Some(_), Some(&part::ENTRY)) => self
                        .of_part(self.division.part_of_cookie(number_at(key, AFTER_INODE + 1).unwrap_or(0))),
                    _ => inode.map_or(Keeper::Nobody, |inode| self.of_inode(inode)),
                }
            }
            (Some(kind::ORPHAN | kind::LOCALLY_OWNED | kind::UNFINISHED), _) => {
                inode.map_or(Keeper::Nobody, |inode| self.of_inode(inode))
            }
            (Some(kind::REFERENCE), _) => {
                number_at(key, AFTER_BLOB).map_or(Keeper::Own, |inode| self.of_inode(inode))
            }
            (Some(kind::TOTALS), _) => key.get(AFTER_KIND).map_or(Keeper::Own, |part| self.of_part(*part)),
            _ => Keeper::Own,
        }
    }
}
