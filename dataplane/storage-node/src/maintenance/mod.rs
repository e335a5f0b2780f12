//! A drive's maintenance, done by its own node.
//!
//! | Task | Does |
//! |---|---|
//! | [`garbage`] | deletes the blobs on the drive's list of deletions |
//! | [`repair`] | rewrites the shards that are known to be missing or corrupt |
//! | [`backfill`] | carries out the moves that lead to the drive |
//! | [`sweep`] | finds what the drive has and should not have |
//! | [`crashes`] | finds what a writer that crashed had sent the drive, and never committed |
//! | [`orphans`] | deletes what the sweep set aside, after a grace period |
//! | [`scrub`] | verifies what the drive should have |
//!
//! The tasks take short [`turns`], so none can undo another, and nobody else deletes or overwrites on the drive. A
//! paused or deposed manager therefore cannot harm it. Every decision rests on records that were read within the same
//! turn, and on a map that was read after them. The cost is that one slow turn delays all of the drive's other tasks.
//!
//! A task that has nothing to do asks the engine nothing. It looks only at the node's mirror.

mod backfill;
mod crashes;
mod garbage;
mod holdings;
mod orphans;
mod rebuild;
mod repair;
mod scrub;
mod sweep;
mod turns;

use std::{sync::Arc, time::Duration};

use millrace_client::pool::PoolClient;
use millrace_core::ids::{PoolId, TargetId};
use millrace_metadata::catalog::Catalog;
use millrace_protocol::view::Activity;
use millrace_target::drive::Drive;
use parking_lot::Mutex;

use crate::{backup::files::Files, config::Timing};

/// How long a task with nothing to do waits for its next turn.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// How many blobs one turn looks at, so that the other tasks soon have theirs.
const BLOBS_PER_TURN: usize = 128;

/// What the maintenance tasks of one drive share.
pub(crate) struct Maintenance {
    pub drive: Arc<Drive>,
    pub files: Arc<dyn Files>,
    pub target: TargetId,
    pub pool: PoolId,
    pub catalog: Catalog,
    pub client: Arc<PoolClient>,
    pub timing: Timing,
    /// What the node reports of the drive's work.
    pub activity: Arc<Mutex<Activity>>,
}

/// Whether a task has more to do after its turn.
#[derive(Clone, Copy)]
enum Backlog {
    More,
    Empty,
}

impl Backlog {
    fn more_if(has_more: bool) -> Self {
        if has_more { Self::More } else { Self::Empty }
    }
}
