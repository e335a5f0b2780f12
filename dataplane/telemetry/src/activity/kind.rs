//! The kinds of request that a mount counts apart.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Lookup,
    Getattr,
    Setattr,
    Readlink,
    /// Makes an inode of any type.
    Create,
    Remove,
    Rename,
    Link,
    Open,
    Read,
    Write,
    /// A descriptor is closed.
    Flush,
    /// An open file's last descriptor or mapping has gone.
    Release,
    Fsync,
    Opendir,
    Readdir,
    Fsyncdir,
    Releasedir,
    Statfs,
    Getxattr,
    Listxattr,
    Setxattr,
    Getlk,
    /// Takes or drops a lock. Its time includes the wait for the lock's holder.
    Lock,
    Fallocate,
    Lseek,
    Copy,
    /// What Millrace does not support, or a kind that only a later release knows.
    #[serde(other)]
    Other,
}

impl Kind {
    /// Its name in metrics, logs and reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Lookup => "lookup",
            Self::Getattr => "getattr",
            Self::Setattr => "setattr",
            Self::Readlink => "readlink",
            Self::Create => "create",
            Self::Remove => "remove",
            Self::Rename => "rename",
            Self::Link => "link",
            Self::Open => "open",
            Self::Read => "read",
            Self::Write => "write",
            Self::Flush => "flush",
            Self::Release => "release",
            Self::Fsync => "fsync",
            Self::Opendir => "opendir",
            Self::Readdir => "readdir",
            Self::Fsyncdir => "fsyncdir",
            Self::Releasedir => "releasedir",
            Self::Statfs => "statfs",
            Self::Getxattr => "getxattr",
            Self::Listxattr => "listxattr",
            Self::Setxattr => "setxattr",
            Self::Getlk => "getlk",
            Self::Lock => "lock",
            Self::Fallocate => "fallocate",
            Self::Lseek => "lseek",
            Self::Copy => "copy",
            Self::Other => "other",
        }
    }

    /// Whether it changes the names in a folder.
    pub fn changes_names(self) -> bool {
        matches!(self, Self::Create | Self::Remove | Self::Rename | Self::Link)
    }

    /// Whether it is about names or attributes, so that an answer with no round trip is a cache hit. The trips that
    /// reads and writes cause are shared between requests, and belong to none.
    pub fn is_metadata(self) -> bool {
        self.changes_names()
            || matches!(self, Self::Lookup | Self::Getattr | Self::Setattr | Self::Open | Self::Readdir)
    }
}
