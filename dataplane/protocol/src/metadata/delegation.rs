//! What the holder of a relaxed volume's delegation and the volume's owner agree on.

use millrace_core::ids::InodeId;
use serde::{Deserialize, Serialize};

use crate::volume::Usage;

/// The most changes in one batch of a change log. They nearly always fit one batch of the engine.
pub const MAX_BATCH_CHANGES: usize = 512;
/// The most batches that a mount's change log has at once.
pub const MAX_LOG_BATCHES: usize = 8;

/// A delegation, as the owner has it after one of its steps.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Delegated {
    /// The sequence number of the last change of the log that has been applied.
    pub applied: u64,
    /// The last inode number that has been used. The holder's new inodes take the next ones, in order.
    pub last_inode: InodeId,
    pub usage: Usage,
    /// For how long, from when any call of the holder's was sent, its session cannot expire.
    pub term_ms: u64,
}
