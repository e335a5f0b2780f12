//! Cache grants, by which a client reuses the owner's answers until they are recalled.
//!
//! The metadata crate's `namespace::cache_grants` has the rules.

use millrace_core::{blob::Blob, ids::InodeId};
use serde::{Deserialize, Serialize};

use crate::inode::{Attr, Extent, Name};

/// A map with more extents than this is too much for a client to keep.
pub const MAX_GRANTED_EXTENTS: usize = 32;

/// The owner's number for its record of one process's grants. A new number voids the grants of the last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct GranteeId(pub u64);

/// The order in which the owner gave its answers and made its recalls. They can reach a client in any other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stamp(pub u64);

/// What a client may keep of an answer. It has a grant on every inode that the answer is about, except those withheld.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Grant {
    pub grantee: GranteeId,
    pub stamp: Stamp,
    /// The answer renews the client's earlier grants only once the client has heard of this recall.
    pub last_recall: Stamp,
    pub withheld: Vec<InodeId>,
    /// The inodes that a mutation has changed, as they now are.
    pub changed: Vec<Attr>,
    /// The names that a mutation has changed, in order.
    pub bindings: Vec<Binding>,
    /// The maps of the small files that a lookup or a listing has found.
    pub maps: Vec<WholeMap>,
}

/// What a name in a directory now leads to.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Binding {
    pub parent: InodeId,
    pub name: Name,
    pub child: Option<Child>,
}

/// The inode that a name leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Child {
    pub inode: InodeId,
    /// The type bits of the mode.
    pub format: u32,
}

impl From<&Attr> for Child {
    fn from(attr: &Attr) -> Self {
        Self { inode: attr.id, format: attr.format() }
    }
}

/// All of a file's extents, and the records of their blobs.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WholeMap {
    pub inode: InodeId,
    pub extents: Vec<Extent>,
    pub blobs: Vec<Blob>,
}

/// Something that a client must stop reusing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Recall {
    /// All that the client knows of an inode, and the attributes that its kernel has.
    Inode(InodeId),
    /// A name that its kernel may have, as present or as missing.
    Name { parent: InodeId, name: Name },
    /// All that the client knows. Nothing is about to change, so its kernel's answers may run out by themselves.
    Everything,
}

/// The answer to `Watch`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recalls {
    pub grantee: GranteeId,
    /// The stamp of the last of the recalls. The client's next `Watch` names it, once all are carried out.
    pub last: Stamp,
    pub recalls: Vec<Recall>,
}
