//! What a client can ask of a target. Nothing here deletes or overwrites: only a drive's own node does.

use millrace_core::{
    checksum::Checksums,
    crowd::{Sender, Standing},
    ids::{DriveId, ShardId},
};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    /// The label, not an address, so that a request can never land on the wrong drive or pool.
    pub drive: DriveId,
    pub operation: Operation,
    /// `None` for maintenance's own traffic, which repair does not slow down for.
    pub sender: Option<Sender>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Operation {
    /// Stores the payload as a shard, and answers once it is durable.
    Put { shard: ShardId, cell_bytes: u32, checksums: Checksums },
    /// Reads whole blocks of a shard; the range may end with the shard instead.
    Get { shard: ShardId, cell_bytes: u32, offset: u32, len: u32 },
    /// Verifies a shard of this length where it is. The drive then repairs one that is wrong.
    Check { shard: ShardId, cell_bytes: u32, len: u32 },
    /// For measuring the network: drops the payload, and sends this many zeros. It touches no drive.
    Echo { len: u32 },
}

/// The checksums are those of the payload, which only `Get` has.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Ok(Checksums),
    /// The same, for a team whose standing is not clear.
    Crowded(Checksums, Standing),
    Err(Error),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    #[error("the shard is not on its drive")]
    NotFound,
    #[error("the shard failed its checksum")]
    Corrupt,
    #[error("the drive holds different bytes for this shard")]
    Conflict,
    #[error("the drive is full")]
    Full,
    #[error("the drive is unavailable: {0}")]
    Unavailable(String),
    #[error("the credential does not cover this blob")]
    Denied,
    #[error("invalid request: {0}")]
    Invalid(String),
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::StorageFull | std::io::ErrorKind::QuotaExceeded => Self::Full,
            _ => Self::Unavailable(error.to_string()),
        }
    }
}
