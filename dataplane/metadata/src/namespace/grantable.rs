//! Which inodes an answer rests on, and which a mutation changes.

use millrace_core::ids::InodeId;
use millrace_protocol::{
    error::{Error, Result},
    inode::Entry,
    metadata::{Call, Mutation, Query, Reply, Response, Tenure},
};
use tokio::sync::oneshot;

use super::Namespace;

/// A file with more is too much for a client to keep.
const MAX_LEASED_EXTENTS: usize = 32;

/// A call's wish for a lease.
pub(super) struct Wish {
    tenure: Tenure,
    epoch: u64,
    inode: InodeId,
}

impl Wish {
    pub(super) fn of(call: &Call) -> Option<Self> {
        let &Call::QueryWithGrant { tenure, epoch, ref query } = call else { return None };
        let (&Query::Lookup { parent: inode, .. } | &Query::GetAttr(inode) | &Query::Map { inode, .. }) =
            query
        else {
            return None;
        };
        Some(Self { tenure, epoch, inode })
    }
}

impl Namespace {
    pub(super) fn grant(&mut self, Wish { tenure, epoch, inode }: Wish, reply: &Result<Reply>) -> bool {
        let found = match reply {
            Ok(Reply::Attr(attr)) => attr.id,
            Ok(Reply::Page(page)) if page.extents.len() <= MAX_LEASED_EXTENTS => inode,
            Err(Error::Errno(libc::ENOENT)) => inode,
            _ => return false,
        };
        self.leases.lock().grant(tenure.writer, epoch, &[inode, found])
    }

    pub fn watch(&mut self, tenure: Tenure, epoch: u64, caller: oneshot::Sender<Response>) {
        match self.sessions.check(tenure) {
            Ok(()) => self.leases.lock().watch(tenure.writer, epoch, caller),
            Err(error) => drop(caller.send(Err(error).into())),
        }
    }

    /// Recalls the leases that stand in a mutation's way, and returns whether it can go ahead now.
    pub async fn make_way(&mut self, tenure: Tenure, mutation: &Mutation) -> Result<bool> {
        if self.sessions.check(tenure).is_err() {
            return Ok(true);
        }
        if self.is_forking() {
            return Ok(!mutation.changes_files());
        }
        let (mut inodes, names) = match mutation {
            Mutation::Create { parent, .. } => (vec![*parent], vec![]),
            Mutation::Link { inode, parent, .. } => (vec![*inode, *parent], vec![]),
            Mutation::Remove { parent, name, .. } => (vec![], vec![(*parent, name)]),
            Mutation::Rename { parent, name, new_parent, new_name, .. } => {
                (vec![], vec![(*parent, name), (*new_parent, new_name)])
            }
            Mutation::Commit(commit) => (vec![commit.inode], vec![]),
            Mutation::SetAttr(inode, _)
            | Mutation::Allocate { inode, .. }
            | Mutation::Copy { inode, .. }
            | Mutation::Borrow { inode, .. }
            | Mutation::Own(inode, _)
            | Mutation::SetXattr { inode, .. } => (vec![*inode], vec![]),
            Mutation::CreateNameless { .. }
            | Mutation::SetLock { .. }
            | Mutation::DropLocks { .. }
            | Mutation::Barrier => return Ok(true),
        };
        for (parent, name) in names {
            inodes.push(parent);
            // The mutation itself refuses a name that is too long to be a key.
            if name.len() <= millrace_protocol::inode::MAX_NAME_BYTES {
                match self.store.get::<Entry>(&self.keys.entry(parent, name)).await {
                    Err(error @ Error::Unavailable(_)) => return Err(error),
                    entry => inodes.extend(entry.ok().flatten().map(|entry| entry.inode)),
                }
            }
        }
        Ok(self.leases.lock().clear(&inodes))
    }
}
