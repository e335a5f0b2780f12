//! How each operation is counted, timed and charged against the volume's limits.

use crate::{kernel::request::Operation, meter::Class};

pub struct Accounting {
    /// The operation's name in metrics and logs.
    pub name: &'static str,
    /// What it is timed as. That is `None` for setting a lock, since a wait for one is not the storage's doing.
    pub class: Option<Class>,
    /// The bytes that it is charged, besides counting as one request. It is `None` if the operation is free, as is what
    /// the kernel asks on its own account.
    pub charge: Option<u32>,
}

impl Accounting {
    pub fn of(operation: Operation) -> Self {
        use Operation::*;
        let free = |name, class| Self { name, class: Some(class), charge: None };
        let charged = |name, class, bytes| Self { name, class: Some(class), charge: Some(bytes) };
        match operation {
            Read(io) => charged("read", Class::Read, io.len),
            Write(io, _) => charged("write", Class::Write, io.len),
            Open { .. } => charged("open", Class::Open, 0),
            Make { .. } | Create(..) | CreateNameless(_) => charged("create", Class::Create, 0),
            Remove { .. } => charged("remove", Class::Other, 0),
            Rename { .. } => charged("rename", Class::Other, 0),
            Link { .. } => charged("link", Class::Other, 0),
            SetAttr(_) => charged("setattr", Class::Other, 0),
            SetXattr { .. } => charged("setxattr", Class::Other, 0),
            Allocate(_) => charged("fallocate", Class::Other, 0),
            Copy(_) => charged("copy", Class::Other, 0),
            ReadDirectory(_) => charged("readdir", Class::Other, 0),
            Flush(_) => free("flush", Class::Sync),
            Sync { .. } => free("fsync", Class::Sync),
            Lookup(_) => free("lookup", Class::Other),
            GetAttr | Statx => free("getattr", Class::Other),
            ReadLink => free("readlink", Class::Other),
            Release { .. } => free("release", Class::Other),
            Statfs => free("statfs", Class::Other),
            GetXattr { .. } => free("getxattr", Class::Other),
            ListXattrs { .. } => free("listxattr", Class::Other),
            TestLock(_) => free("getlk", Class::Other),
            Seek(_) => free("lseek", Class::Other),
            SetLock { .. } => Self { name: "lock", class: None, charge: None },
            _ => free("other", Class::Other),
        }
    }
}
