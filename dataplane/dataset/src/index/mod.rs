//! A manifest as a tree. It takes 84 bytes and a name for each file, which a large one keeps on the cache's disk.
//!
//! Each file and directory is a [`Node`], whose *id* is its number in the manifest's order. Ids therefore depend only
//! on the revision, and can serve as inode numbers across restarts.

mod column;
mod load;

use std::{
    ffi::OsStr,
    ops::Range,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

use self::column::Column;
pub use self::column::Scratch;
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
}

/// A node as the index keeps it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Row {
    size: u64,
    parent: u32,
    /// Where its name begins in `Index::names`.
    name_at: u32,
    /// Where its pieces begin in `Index::locations`.
    first_location: u32,
    /// Its part of `Index::children`.
    first_child: u32,
    child_count: u32,
    name_len: u16,
    /// Its place in [`KINDS`].
    kind: u16,
}

const KINDS: [Kind; 3] = [Kind::File, Kind::Executable, Kind::Directory];

/// A revision's tree. Every method but `get` panics on an id that is not from this index.
pub struct Index {
    /// In the manifest's order, so a directory comes before its contents.
    rows: Column<Row>,
    names: Column<u8>,
    locations: Column<Location>,
    /// Every node but the root, by parent and then by name.
    children: Column<u32>,
}

impl Index {
    /// How many nodes there are, with the root.
    pub(crate) fn len(&self) -> u32 {
        self.rows.len() as u32
    }

    pub fn get(&self, id: u32) -> Option<Node> {
        (id < self.len()).then(|| self.node(id))
    }

    fn row(&self, id: u32) -> &Row {
        &self.rows[id as usize]
    }

    pub fn node(&self, id: u32) -> Node {
        let &Row { size, kind, parent, .. } = self.row(id);
        Node { size, kind: KINDS[usize::from(kind)], parent }
    }

    pub fn name(&self, id: u32) -> &[u8] {
        let row = self.row(id);
        &self.names[row.name_at as usize..][..row.name_len.into()]
    }

    /// The location of each of a file's pieces. An empty file or a directory has none.
    pub(crate) fn locations(&self, id: u32) -> &[Location] {
        &self.locations[self.row(id).first_location as usize..self.locations_end(id) as usize]
    }

    fn locations_end(&self, id: u32) -> u64 {
        let row = self.row(id);
        let count = if row.size == 0 { 0 } else { piece_count(row.size) };
        u64::from(row.first_location) + count
    }

    /// A directory's children, in order of name.
    pub fn children(&self, id: u32) -> &[u32] {
        let row = self.row(id);
        &self.children[row.first_child as usize..][..row.child_count as usize]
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
