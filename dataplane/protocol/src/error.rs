//! Why a metadata request failed.

use std::net::SocketAddr;

use millrace_core::record::DecodeError;
use serde::{Deserialize, Serialize};

use crate::division::Division;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub enum Error {
    /// A file system's ordinary refusal, as a Linux error number.
    #[error("{}", std::io::Error::from_raw_os_error(*.0))]
    Errno(i32),
    #[error("the volume does not exist")]
    NoSuchVolume,
    #[error("{0}")]
    Conflict(String),
    #[error("{0}")]
    Invalid(String),
    /// The pool cannot hold such a volume until it has more drives.
    #[error("{0}")]
    TooSmall(String),
    /// The volume cannot be deleted while this client has a session.
    #[error(
        "the volume is mounted by {0}: unmount it first, or wait for the session of a client that has died \
         to end"
    )]
    Mounted(String),
    #[error("{what} is locked until {}, and nothing can remove it before then", millrace_core::clock::date(*.until_s))]
    Locked { what: String, until_s: u64 },
    #[error("the credential does not allow this")]
    Denied,
    #[error("the session has ended")]
    SessionEnded,
    #[error("a group has changed since the blob was written to it")]
    Moved,
    /// The file is in a node's local tier. `is_draining` is whether that node has been heard from lately.
    #[error("a file is still in the local tier of {node}, and not yet in the pool")]
    #[serde(rename = "Held")]
    LocallyOwned { node: String, is_draining: bool },
    #[error("the lock is held through a file that is being closed")]
    Closing,
    #[error("pages that were written through a mapping must be committed before the lock is given up")]
    MustWriteBack,
    #[error("a program on the mount {client} uses the file as shared memory")]
    SharedMemory { client: String },
    #[error("the volume is served from {0}")]
    NotOwner(SocketAddr),
    /// The call was not run, and must be routed by this division.
    #[error("the volume has been divided anew among its servers")]
    Divided(Box<Division>),
    /// Worth retrying. A mutation may or may not have been applied.
    #[error("metadata is unavailable: {0}")]
    Unavailable(String),
    /// The metadata cannot be trusted, or is not this node's to use. The text gives the cause and the way out.
    #[error("the pool has stopped: {0}")]
    Halted(String),
    #[error("stored metadata cannot be read: {0}")]
    Damaged(String),
}

pub type Result<T> = std::result::Result<T, Error>;

impl From<DecodeError> for Error {
    fn from(error: DecodeError) -> Self {
        Self::Damaged(error.to_string())
    }
}

pub fn errno<T>(number: i32) -> Result<T> {
    Err(Error::Errno(number))
}
