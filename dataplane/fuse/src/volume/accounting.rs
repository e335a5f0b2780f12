//! How each operation is timed and charged against the volume's limits.

use crate::{kernel::request::Operation, meter::Class};

pub struct Accounting {
    /// What it is timed as. That is `None` for setting a lock, since a wait for one is not the storage's doing.
    pub class: Option<Class>,
    /// The bytes that it is charged, besides counting as one request. It is `None` if the operation is free, as is what
    /// the kernel asks on its own account.
    pub charge: Option<u32>,
}

impl Accounting {
    pub fn of(operation: Operation) -> Self {
        use Operation::*;
        let free = |class| Self { class: Some(class), charge: None };
        let charged = |class, bytes| Self { class: Some(class), charge: Some(bytes) };
        match operation {
            Read(io) => charged(Class::Read, io.len),
            Write(io, _) => charged(Class::Write, io.len),
            Open { .. } => charged(Class::Open, 0),
            Make { .. } | Create(..) | CreateNameless(_) => charged(Class::Create, 0),
            Remove { .. } | Rename { .. } | Link { .. } | ReadDirectory(_) => charged(Class::Other, 0),
            SetAttr(_) | SetXattr { .. } | Allocate(_) | Copy(_) => charged(Class::Other, 0),
            Flush(_) | Sync { .. } | SyncDirectory => free(Class::Sync),
            SetLock { .. } => Self { class: None, charge: None },
            _ => free(Class::Other),
        }
    }
}
