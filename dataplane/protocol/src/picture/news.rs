//! The messages by which one process keeps its [`super::Picture`] in step with another's.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{Head, keys};

/// Which keys a follower wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Scope {
    /// What a view is made of.
    Pool,
    /// The Datasets, and the map's head to say whose they are.
    Datasets,
    /// Every volume's record, and the map's head.
    Volumes,
    /// The reports of client nodes. Only a node that follows the engine itself has them.
    Caches,
    /// All that a storage node needs, which is all but those reports.
    StorageNode,
}

impl Scope {
    /// Whether the scope has a key. `Datasets` has every volume's, and the sender leaves out the other volumes' values.
    pub fn has(self, key: &[u8]) -> bool {
        let is_under = |prefixes: &[&[u8]]| prefixes.iter().any(|prefix| key.starts_with(prefix));
        match self {
            Self::Pool => is_under(&[
                keys::GROUPS,
                keys::TARGETS,
                keys::POOL,
                keys::STORAGE_NODES,
                keys::LEAVING,
                keys::BACKUP_WANTED,
                keys::IS_FREEING,
                keys::INCOMPLETE,
                keys::TRASH_BYTES,
                keys::IN_USE,
            ]),
            Self::Datasets | Self::Volumes => is_under(&[keys::VOLUMES, keys::POOL]),
            Self::Caches => is_under(&[keys::CACHES]),
            Self::StorageNode => !is_under(&[keys::CACHES]),
        }
    }
}

/// A state of one server's picture.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// Differs between processes.
    pub source: u64,
    pub serial: u64,
}

/// What a server waits for before it gives the news.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Wait {
    /// For its picture to have all that the engine had when the request came.
    UntilCurrent,
    /// For something in the scope to change, or for a few seconds.
    ForChange,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Question {
    /// Asks what has changed. The answer is the first page of everything, if the server cannot say.
    Since {
        after: Option<Cursor>,
        wait: Wait,
        /// The head of the map that the follower has. If the server's is the same, the pages leave its records out.
        map: Option<Head>,
    },
    /// Asks for the next page of everything.
    From { key: ByteBuf, has_map: bool },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Extent {
    /// The entries are what has changed.
    Changes,
    /// The entries are a page of everything. Pages are not of one instant, until the changes since the first follow.
    Page { next: Option<ByteBuf>, has_map: bool },
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct News {
    pub cursor: Cursor,
    pub extent: Extent,
    /// Keys and their values. `None` deletes.
    pub entries: Vec<(ByteBuf, Option<ByteBuf>)>,
    /// Whether the engine has too little room for new files.
    pub is_metadata_full: bool,
}
