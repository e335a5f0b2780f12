//! Which session lately changed which bytes of a file.
//!
//! It is kept in memory only. What it has forgotten counts as changed by somebody else, which costs a client its
//! cached pages or a merge, and never a wrong byte.

use std::{collections::VecDeque, num::NonZeroUsize};

use lru::LruCache;
use millrace_core::{
    ids::{InodeId, SessionId},
    ranges::Ranges,
};
use millrace_protocol::inode::Attr;

const REMEMBERED_FILES: NonZeroUsize = NonZeroUsize::new(1024).expect("not zero");
/// Past this many changes to a file, the oldest are joined.
const MAX_CHANGES: usize = 64;

pub struct Change {
    /// The file's data version after the change.
    pub data_version: u64,
    /// The session whose kernel knows the new bytes. An append has none, since the owner chose its offset.
    pub author: Option<SessionId>,
    pub ranges: Ranges,
}

/// Every change since the file had the version `before`.
struct Log {
    before: u64,
    changes: VecDeque<Change>,
}

impl Log {
    fn latest(&self) -> u64 {
        self.changes.back().map_or(self.before, |change| change.data_version)
    }
}

pub struct History {
    logs: LruCache<InodeId, Log>,
}

impl Default for History {
    fn default() -> Self {
        Self { logs: LruCache::new(REMEMBERED_FILES) }
    }
}

impl History {
    pub fn record(&mut self, inode: InodeId, change: Change) {
        let before = change.data_version - 1;
        let empty = || Log { before, changes: VecDeque::new() };
        let log = self.logs.get_or_insert_mut(inode, empty);
        if log.latest() != before {
            *log = empty();
        }
        log.changes.push_back(change);

        if log.changes.len() > MAX_CHANGES
            && let Some(oldest) = log.changes.pop_front()
        {
            let next = &mut log.changes[0];
            if next.author != oldest.author {
                next.author = None;
            }
            next.ranges.extend(oldest.ranges.iter());
        }
    }

    /// The bytes that anyone but `session` may have changed since the file had the version `since`.
    pub fn by_others(&mut self, file: &Attr, since: u64, session: SessionId) -> Ranges {
        if since == file.data_version {
            return Ranges::default();
        }
        let covers =
            |log: &&Log| (log.before..log.latest()).contains(&since) && log.latest() == file.data_version;
        let Some(log) = self.logs.get(&file.id).filter(covers) else { return Ranges::everything() };
        log.changes
            .iter()
            .filter(|change| change.data_version > since && change.author != Some(session))
            .flat_map(|change| change.ranges.iter())
            .collect()
    }
}
