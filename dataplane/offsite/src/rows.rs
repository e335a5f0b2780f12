//! The rows of a backup's table. They are a stored format.

use millrace_protocol::inode::{Name, Time};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

/// A file's number in a backup: its inode's, or in a Dataset a hash of its path.
pub type NodeId = u64;

pub const ROOT: NodeId = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PackId {
    pub run: u64,
    pub index: u32,
}

/// Some bytes of a pack, as they are before encryption.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Span {
    pub pack: PackId,
    pub start: u32,
    pub len: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key {
    pub node: NodeId,
    pub part: Part,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Part {
    #[serde(rename = "i")]
    Inode,
    /// A name in a directory.
    #[serde(rename = "n")]
    Name(Name),
    /// The range of a file that begins at this offset. What no range covers is a hole.
    #[serde(rename = "r")]
    Range(u64),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Row {
    #[serde(rename = "i")]
    Inode(Box<Inode>),
    #[serde(rename = "n")]
    Name(NodeId),
    #[serde(rename = "r")]
    Range(Origin, Span),
}

/// Where bytes were read from: a place whose contents never change, and an offset in that.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Origin {
    /// A blob's id, or the digest of a piece of a Dataset.
    pub id: ByteBuf,
    pub offset: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Inode {
    /// The type and permission bits, as in `st_mode`.
    pub mode: u32,
    pub uid: u32,
    pub gid: u32,
    pub device: u32,
    /// Zero unless it is a regular file.
    pub size: u64,
    pub accessed: Time,
    pub modified: Time,
    /// A symbolic link's.
    pub target: Option<ByteBuf>,
    /// With the ACLs.
    pub xattrs: Vec<(Name, ByteBuf)>,
}

impl Inode {
    pub fn format(&self) -> u32 {
        self.mode & libc::S_IFMT
    }
}

impl Row {
    pub fn span(&self) -> Option<Span> {
        if let Self::Range(_, span) = self { Some(*span) } else { None }
    }
}
