//! File locks, as `flock` and `fcntl` take them.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// For this long after a `close`, the locks of its handle may be about to go. The kernel releases them only after
/// the last `close` has returned, and does not say which is the last.
pub const RELEASE_DELAY: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LockMode {
    Shared,
    Exclusive,
    Unlock,
}

/// A lock on a range of a file's bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lock {
    /// `flock` and `fcntl` locks do not see each other.
    pub is_flock: bool,
    pub mode: LockMode,
    /// The kernel's id for the lock's owner, unique within a session.
    pub owner: u64,
    pub handle: u64,
    pub pid: u32,
    pub start: u64,
    /// The last byte that is locked.
    pub end: u64,
    /// Set by the owner on the shared locks of a session that uses the file as shared memory.
    #[serde(default, skip_serializing_if = "millrace_core::record::is_default")]
    pub guards_memory: bool,
}

/// What a session knows of its kernel's mappings of a file whose locks it changes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum MappedPages {
    /// Nothing has been written through a mapping.
    #[default]
    Clean,
    /// Something has, and it is committed.
    Written,
    /// The kernel may have changes that it has not written back.
    Unchecked,
}
