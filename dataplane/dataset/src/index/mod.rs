//! A manifest in memory, as a tree. It takes about 90 bytes and a name for each file.
//!
//! Each file and directory is a [`Node`], whose *id* is its number in the manifest's order. Ids therefore depend only
//! on the revision, and can serve as inode numbers across restarts.

mod load;

use std::{
    ffi::OsStr,
    ops::Range,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

pub(crate) use self::load::check_size;
pub use crate::manifest::Kind;
use crate::manifest::{Location, piece_count};

pub const ROOT: u32 = 0;

/// The modification times that files can have: the years 2000 to 2019, in seconds since the Unix epoch.
const TIMES: Range<u64> = 946_684_800..1_577_836_800;

/// A file or a directory.
pub struct Node {
    pub size: u64,
    pub kind: Kind,
    /// The directory that it is in. The root is its own parent.
    pub parent: u32,
    name_len: u8,
    /// Where its name begins in `Index::names`.
    name_at: u32,
    /// Where its pieces begin in `Index::locations`.
    first_location: u32,
}

/// A revision's tree. Every method but `get` panics on an id that is not from this index.
pub struct Index {
    /// In the manifest's order, so a directory comes before its contents.
    nodes: Vec<Node>,
    names: Vec<u8>,
    locations: Vec<Location>,
    /// Every node but the root, by parent and then by name.
    children: Vec<u32>,
}

impl Index {
    /// How many nodes there are, with the root.
    pub(crate) fn len(&self) -> u32 {
        self.nodes.len() as u32
    }

    pub fn get(&self, id: u32) -> Option<&Node> {
        self.nodes.get(id as usize)
    }

    pub fn node(&self, id: u32) -> &Node {
        &self.nodes[id as usize]
    }

    pub fn name(&self, id: u32) -> &[u8] {
        let node = self.node(id);
        &self.names[node.name_at as usize..][..node.name_len.into()]
    }

    /// The location of each of a file's pieces. An empty file or a directory has none.
    pub(crate) fn locations(&self, id: u32) -> &[Location] {
        &self.locations[self.node(id).first_location as usize..self.locations_end(id) as usize]
    }

    fn locations_end(&self, id: u32) -> u64 {
        let node = self.node(id);
        let count = if node.size == 0 { 0 } else { piece_count(node.size) };
        u64::from(node.first_location) + count
    }

    /// A directory's children, in order of name.
    pub fn children(&self, id: u32) -> &[u32] {
        let start_of = |parent: u32| self.children.partition_point(|&child| self.node(child).parent < parent);
        &self.children[start_of(id)..start_of(id + 1)]
    }

    pub fn child(&self, id: u32, name: &[u8]) -> Option<u32> {
        let children = self.children(id);
        children.binary_search_by(|&child| self.name(child).cmp(name)).ok().map(|at| children[at])
    }

    /// The node at a path that is relative to the root.
    pub fn find(&self, path: &[u8]) -> Option<u32> {
        path.split(|&byte| byte == b'/').try_fold(ROOT, |id, name| self.child(id, name))
    }

    /// A node's path, relative to the root.
    pub(crate) fn path(&self, mut id: u32) -> PathBuf {
        let mut upwards = Vec::new();
        while id != ROOT {
            upwards.push(id);
            id = self.node(id).parent;
        }
        upwards.into_iter().rev().map(|id| OsStr::from_bytes(self.name(id))).collect()
    }

    /// The file of another index that has the same path, mode and contents.
    pub(crate) fn twin(&self, id: u32, other: &Self) -> Option<u32> {
        let twin = other.find(self.path(id).as_os_str().as_bytes())?;
        let ours = self.node(id);
        let theirs = other.node(twin);
        let is_same =
            ours.kind == theirs.kind && ours.size == theirs.size && self.digests(id).eq(other.digests(twin));
        is_same.then_some(twin)
    }

    fn digests(&self, id: u32) -> impl Iterator<Item = &[u8; 32]> {
        self.locations(id).iter().map(|location| &location.digest)
    }

    /// The modification time that pods see. It is drawn from the contents, so that it is the same on every node, and so
    /// that a refresh does not mislead a program that tells files' versions apart by size and time.
    ///
    /// Staged files are recognised by this time, so a change to it would discard every node's cache.
    pub fn modified(&self, id: u32) -> SystemTime {
        let mut mixed = 0u64;
        for digest in self.digests(id) {
            let first_word = u64::from_le_bytes(std::array::from_fn(|at| digest[at]));
            mixed = mixed.wrapping_mul(31).wrapping_add(first_word);
        }
        UNIX_EPOCH + Duration::from_secs(TIMES.start + mixed % (TIMES.end - TIMES.start))
    }
}
