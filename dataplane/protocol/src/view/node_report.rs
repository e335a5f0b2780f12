//! What a storage node reports of itself and its drives.

use std::{collections::BTreeSet, net::SocketAddr};

use millrace_core::{
    endpoint::Endpoint,
    ids::{GroupId, TargetId},
    pool_map::reserve_bytes,
};
use serde::{Deserialize, Serialize};

/// How a working drive is doing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activity {
    /// Clients have used it in the last few seconds.
    pub is_busy: bool,
    pub is_slow: bool,
    /// For the moves to it: the blobs that it has copied, and all that it must.
    pub copied: (u64, u64),
    /// Why a move to it cannot end.
    pub stuck_move: Option<String>,
    /// Why shards that it lacks cannot be rebuilt.
    pub stuck_repair: Option<String>,
    pub backup: Option<Stamp>,
    /// It is logging the metadata's changes, on top of its backup.
    #[serde(default)]
    pub is_logging: bool,
    /// It was found to be an old copy of itself, and may lack any shard until it has been scrubbed.
    #[serde(default)]
    pub is_unverified: bool,
    /// The groups that it is leaving or has lately left, and may still have shards of.
    #[serde(default)]
    pub left_groups: BTreeSet<GroupId>,
    /// The log of its backup has grown long beside the full copy.
    #[serde(default)]
    pub has_long_log: bool,
}

/// Tells backups of metadata apart. A later one is greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stamp {
    pub incarnation: u32,
    pub serial: u64,
    pub unix_s: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DriveState {
    /// `disk` tells apart the file systems of one node.
    Up { target: TargetId, disk: u64, capacity_bytes: u64, free_bytes: u64, activity: Activity },
    /// One of the pool's drives that no longer works.
    Failed { reason: String },
    /// One that has stopped answering, and may yet again.
    Hung { target: TargetId },
    /// Named by the selector, and left untouched.
    Refused {
        reason: String,
        /// The pool that the drive belongs to: its UUID, or as much of that as the drive shows.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        other_pool: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DriveReport {
    pub path: String,
    pub state: DriveState,
}

/// A live storage node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeReport {
    pub node: String,
    pub metadata: SocketAddr,
    pub data: Endpoint,
    pub drives: Vec<DriveReport>,
    /// Where it serves shards on the storage network, if there is one.
    pub rails: Vec<Endpoint>,
    /// How its last check of the archive went.
    #[serde(default)]
    pub archive: Option<Result<(), String>>,
    /// Its part in moving the metadata to another engine, if it has been given one.
    #[serde(default)]
    pub moving: Option<Moving>,
}

/// In the order of how much each says of the whole pool.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Moving {
    /// It can reach the new engine.
    Ready,
    /// It is moving the metadata, and has come this far.
    Working(String),
    Failing(String),
    Done,
}

impl NodeReport {
    /// The report without the figures that change whenever the pool is used, and that can wait. Free space counts
    /// only on a drive that is running short of it.
    pub fn outline(&self) -> Self {
        let mut outline = self.clone();
        for drive in &mut outline.drives {
            if let DriveState::Up { capacity_bytes, free_bytes, activity, .. } = &mut drive.state {
                let reserve = reserve_bytes(*capacity_bytes);
                *free_bytes = (*free_bytes).min(16 * reserve) / (reserve / 8);
                activity.is_busy = false;
                activity.copied = (0, 0);
            }
        }
        outline
    }
}
