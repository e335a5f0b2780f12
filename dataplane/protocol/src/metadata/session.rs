//! How a client names its session, and the mutations that it makes in that session.

use millrace_core::ids::{SessionId, WriterId};
use serde::{Deserialize, Serialize};

use crate::inode::Time;

/// How many request slots a session has, and so how many mutations it can have in flight.
pub const SLOTS: u16 = 128;

/// One process's use of a session. Resuming the session takes a new writer id, which shuts out the old process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tenure {
    pub session: SessionId,
    #[serde(rename = "lease")]
    pub writer: WriterId,
}

/// Makes a mutation apply once. A request slot carries one mutation at a time, with rising sequence numbers,
/// and the owner stores the last one's result in the batch that applied it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Ticket {
    pub slot: u16,
    pub sequence: u64,
    /// The kernel's number for the request, by which a successor of this process finds the result.
    pub origin: Option<u64>,
    /// The time that the files get. It is the caller's, so that all times made on one node are in order.
    pub time: Option<Time>,
}

/// The names of the manager's sessions.
pub const ARCHIVER: &str = "archiver";
pub const BUNDLER: &str = "bundler";
pub const COMPACTOR: &str = "compactor";

/// The name of the session in which a node drains its local tier.
pub fn drainer(node: &str) -> String {
    format!("tier:{node}")
}

/// What begins the name of a session that reads a snapshot for a mount of its source, or for a backup.
pub const BROWSER_PREFIX: &str = "browse:";

/// Whether a volume can go to the trash while it has a session of this name.
pub fn gives_way_to_deletion(client: &str) -> bool {
    [ARCHIVER, BUNDLER, COMPACTOR].contains(&client) || client.starts_with(BROWSER_PREFIX)
}

/// Whether a session of this name is the manager's or a drainer's, and so serves no program.
pub fn is_background(client: &str) -> bool {
    [ARCHIVER, BUNDLER, COMPACTOR].contains(&client) || client.starts_with(&drainer(""))
}
