//! Loans, by which the owner of one part of a volume gets the use of another part's keys for a moment.

use millrace_core::ids::{InodeId, WriterId};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::inode::Name;

/// It is random. Of two borrowers that want the same part, only the one with the lower id waits for the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LoanId(pub u64);

/// An inode that a mutation changes, with the name that changes in it if it is a directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Change {
    pub inode: InodeId,
    pub name: Option<Name>,
}

impl From<InodeId> for Change {
    fn from(inode: InodeId) -> Self {
        Self { inode, name: None }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum LoanStep {
    /// Has the owner do nothing more until the loan is returned. The answer is the value of its owner key, or EBUSY.
    Lend {
        /// Whether a copy of the volume is waiting, so that no file should become locally owned.
        is_copying: bool,
    },
    /// Recalls the cache grants that stand in the way of a writer's changes. It fails with EAGAIN until they are gone.
    MakeWay { writer: WriterId, changes: Vec<Change> },
    /// Ends the loan, once these keys have been committed. For a loan that is not running, it does nothing.
    Return {
        written: Vec<ByteBuf>,
        /// Whether the volume has been divided anew, so that the lender must stop.
        is_redivided: bool,
    },
}
