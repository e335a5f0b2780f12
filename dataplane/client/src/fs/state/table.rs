//! A mount's index of its open files and handles, and what it remembers of other inodes.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    num::NonZeroUsize,
    sync::Arc,
};

use lru::LruCache;
use millrace_core::ids::InodeId;
use millrace_protocol::inode::Attr;
use tokio::time::Instant;

use super::{Handle, OpenFile};

const REMEMBERED_INODES: NonZeroUsize = NonZeroUsize::new(16_384).expect("not zero");
const REMEMBERED_COMMITS: NonZeroUsize = NonZeroUsize::new(4096).expect("not zero");

/// One of the equal ranges into which compaction cuts a file.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct FileWindow {
    pub inode: InodeId,
    pub index: u64,
}

/// The small pieces that a window has been given since compaction last looked at it.
pub struct Fragments {
    /// When the last was committed.
    pub written: Instant,
    /// How much they call for a look while the window is still being written.
    pub urgency: u32,
}

/// The state that a whole mount shares. No lock of a file is taken while this is locked.
pub struct Table {
    pub handles: HashMap<u64, Arc<Handle>>,
    pub files: BTreeMap<InodeId, Arc<OpenFile>>,
    pub last_handle: u32,
    /// The results of this client's latest commits, which an answer already under way may not show.
    pub committed: LruCache<InodeId, Attr>,
    /// The data version of each file that the kernel may have cached pages of.
    pub kernel_versions: LruCache<InodeId, u64>,
    /// Windows of files that were written in small pieces, for compaction to look at.
    pub fragmented: BTreeMap<FileWindow, Fragments>,
    /// If the volume is archived: the files opened since the owner was last told.
    pub opened: BTreeSet<InodeId>,
    /// Nameless files that the owner may have been told this client does not have open.
    pub releasing: BTreeSet<InodeId>,
    /// Directories as last seen, for `stat` of one that is removed while it is open.
    pub directories: LruCache<InodeId, Attr>,
}

impl Table {
    pub fn new() -> Self {
        Self {
            handles: HashMap::new(),
            files: BTreeMap::new(),
            last_handle: 0,
            committed: LruCache::new(REMEMBERED_COMMITS),
            kernel_versions: LruCache::new(REMEMBERED_INODES),
            fragmented: BTreeMap::new(),
            opened: BTreeSet::new(),
            releasing: BTreeSet::new(),
            directories: LruCache::new(REMEMBERED_INODES),
        }
    }
}
