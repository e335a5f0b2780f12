//! What the CSI plugin and a client daemon say to each other.
//!
//! The plugin sends [`Request::Sync`] a few times a second, and then attaches or fetches whichever connections one side
//! lacks. Neither process exits on purpose until a sync has shown that the other has every connection and is staying.
//! If both want to go, the plugin goes first.
//!
//! Fields and variants travel by name, and the last release must understand them. So a new field needs a default, and
//! a renamed one keeps its old name on the wire.

use std::path::PathBuf;

use millrace_core::{
    ids::{InodeId, PoolId, VolumeId},
    ranges::Ranges,
};
use millrace_protocol::{dataset::Revision, inode::Name, volume::Guest};
use serde::{Deserialize, Serialize};

use crate::pod_mounts::Subject;

/// What the plugin asks of a client daemon.
#[derive(Debug, Serialize, Deserialize)]
pub enum Request {
    /// Compares the two sides' connections. The reply is [`Reply::Synced`].
    Sync {
        /// The ids of the cluster's connections that the plugin has.
        #[serde(rename = "held")]
        connections: Vec<u64>,
        /// Whether the plugin wants to exit.
        #[serde(rename = "leaving")]
        is_leaving: bool,
    },
    /// Gives the daemon a connection to serve, with its descriptor. It is sent again whenever the connection has a new
    /// pod. The reply is [`Reply::Done`].
    Attach(Box<Attachment>),
    /// Asks for a copy of the connection of this id. The reply is [`Reply::Attached`].
    Fetch(u64),
    /// Asks about a volume by its own name or a guest's, or about a Dataset by the name of one of its claims. The reply is
    /// [`Reply::Described`].
    Describe(String),
    /// Records a mount reference to the revision that a claim has, for the mount that is about to be made at `target`.
    /// The reply is [`Reply::ReferenceAdded`].
    #[serde(rename = "Lend")]
    AddMountReference {
        volume: VolumeId,
        claim: String,
        target: PathBuf,
        /// Set if the pod has not itself asked for a read-only mount, so that a mount's own flag would not last.
        #[serde(rename = "guarded")]
        must_be_unwritable: bool,
    },
}

/// What the daemon asks of the plugin: to have the kernel drop something that it has cached. The reply is
/// [`Reply::Done`].
#[derive(Debug, Serialize, Deserialize)]
pub struct Invalidation {
    pub connection: u64,
    pub stale: Stale,
}

/// What a kernel must drop.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Stale {
    Pages {
        inode: InodeId,
        ranges: Ranges,
        /// The kernel raises the file's size to this, if it has a smaller one.
        least_size: u64,
    },
    /// At most [`MAX_STALE_NAMES`].
    Names(Vec<StaleName>),
}

/// So many of the longest names fit one packet.
pub const MAX_STALE_NAMES: usize = 256;

/// A name in a directory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StaleName {
    pub parent: InodeId,
    pub name: Name,
    /// Whether the kernel has it as missing.
    pub is_missing: bool,
}

/// The answer to a [`Request`] or an [`Invalidation`].
#[derive(Debug, Serialize, Deserialize)]
pub enum Reply {
    Synced {
        /// The ids of the connections that the daemon has.
        #[serde(rename = "held")]
        connections: Vec<u64>,
        /// Whether the plugin may exit: the daemon has all of the plugin's connections, and is staying.
        may_leave: bool,
    },
    Done,
    /// The revision that the mount gets. If its tree is whole, a detached, read-only mount of that comes with it.
    #[serde(rename = "Lent")]
    ReferenceAdded(Revision),
    /// A connection. Its descriptor comes with it.
    Attached(Box<Attachment>),
    Described(Description),
    /// There is no such connection or volume.
    NotFound,
    /// Why the request failed. It is worth sending again.
    Unavailable(String),
}

/// What a server needs to know about a connection, besides its descriptor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Attachment {
    /// The connection's id, which is random. It names the session, so a successor resumes that session.
    pub id: u64,
    /// The pool that the volume is in. A volume's id means nothing in another pool.
    pub pool: PoolId,
    pub volume: VolumeId,
    /// The path of the mount that the connection was made for. If the connection is shared, that mount may be gone.
    pub target: PathBuf,
    /// The group that every file appears to belong to: the pods' `fsGroup`.
    pub group: Option<u32>,
    /// The revision to serve, if the volume is a Dataset.
    pub revision: Option<Revision>,
    /// The kernel's INIT request.
    #[serde(with = "serde_bytes")]
    pub init: Vec<u8>,
    /// Whose mount `target` is.
    #[serde(default)]
    pub subject: Subject,
    /// Set if further pods may be given mounts of the connection.
    #[serde(default)]
    pub sharing: Option<Sharing>,
    /// Set if the pods are another team's than the volume.
    #[serde(default)]
    pub guest: Option<Guest>,
}

/// What the plugin needs to give another pod a mount of a connection.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Sharing {
    /// The file system's `major:minor`.
    pub device: String,
    /// Whether no mount of the connection can be written.
    pub is_unwritable: bool,
}

/// What a daemon tells of a volume or a Dataset.
#[derive(Debug, Serialize, Deserialize)]
pub struct Description {
    pub pool: PoolId,
    pub id: VolumeId,
    pub is_dataset: bool,
    pub total_bytes: u64,
    pub used_bytes: u64,
    pub free_bytes: u64,
    pub inodes: u64,
    /// What is wrong with the pool, if anything is.
    pub trouble: Option<String>,
    /// Whether the daemon can tell apart the pods of one connection.
    #[serde(default)]
    pub can_share: bool,
    /// Set if the name that was asked about is that of one of the volume's guests.
    #[serde(default)]
    pub guest: Option<Guest>,
}
