//! Which inodes an answer rests on and which a mutation changes, and so which cache grants to give and to recall.

use millrace_core::ids::InodeId;
use millrace_protocol::{
    error::{Error, Result},
    inode::{Entry, MAX_NAME_BYTES},
    metadata::{Call, Mutation, Query, Reply, Response, Tenure},
};
use tokio::sync::oneshot;

use super::Namespace;

/// A file with more is too much for a client to keep.
const MAX_GRANTED_EXTENTS: usize = 32;

/// A query's request for a cache grant on its answer.
pub(super) struct GrantRequest {
    tenure: Tenure,
    grant_epoch: u64,
    inode: InodeId,
}

impl GrantRequest {
    pub(super) fn of(call: &Call) -> Option<Self> {
        let &Call::QueryWithGrant { tenure, epoch: grant_epoch, ref query } = call else { return None };
        let (&Query::Lookup { parent: inode, .. } | &Query::GetAttr(inode) | &Query::Map { inode, .. }) =
            query
        else {
            return None;
        };
        Some(Self { tenure, grant_epoch, inode })
    }
}

impl Namespace {
    /// Gives a grant on the inode that was asked about and the one that was found, and returns whether it did.
    pub(super) fn grant(
        &mut self,
        GrantRequest { tenure, grant_epoch, inode }: GrantRequest,
        reply: &Result<Reply>,
    ) -> bool {
        let found = match reply {
            Ok(Reply::Attr(attr)) => attr.id,
            Ok(Reply::Page(page)) if page.extents.len() <= MAX_GRANTED_EXTENTS => inode,
            Err(Error::Errno(libc::ENOENT)) => inode,
            _ => return false,
        };
        self.grants.lock().grant(tenure.writer, grant_epoch, &[inode, found])
    }

    pub fn watch(&mut self, tenure: Tenure, grant_epoch: u64, caller: oneshot::Sender<Response>) {
        match self.sessions.check(tenure) {
            Ok(()) => self.grants.lock().watch(tenure.writer, grant_epoch, caller),
            Err(error) => {
                let _ = caller.send(Err(error).into());
            }
        }
    }

    /// Recalls the cache grants that stand in a mutation's way, and returns whether it can go ahead now. Changes to
    /// files also wait for a volume copy. A mutation whose session has ended goes ahead, to be refused.
    pub async fn make_way(&mut self, tenure: Tenure, mutation: &Mutation) -> Result<bool> {
        if self.sessions.check(tenure).is_err() {
            return Ok(true);
        }
        if self.is_copying() {
            return Ok(!mutation.changes_files());
        }

        let inodes = match mutation {
            Mutation::Create { parent, .. } => vec![*parent],
            Mutation::Link { inode, parent, .. } => vec![*inode, *parent],
            Mutation::Remove { parent, name, .. } => {
                let mut inodes = vec![*parent];
                inodes.extend(self.named_inode(*parent, name).await?);
                inodes
            }
            Mutation::Rename { parent, name, new_parent, new_name, .. } => {
                let mut inodes = vec![*parent];
                inodes.extend(self.named_inode(*parent, name).await?);
                inodes.push(*new_parent);
                inodes.extend(self.named_inode(*new_parent, new_name).await?);
                inodes
            }
            Mutation::Commit(commit) => vec![commit.inode],
            Mutation::SetAttr(inode, _)
            | Mutation::Allocate { inode, .. }
            | Mutation::Copy { inode, .. }
            | Mutation::Borrow { inode, .. }
            | Mutation::Own(inode, _)
            | Mutation::SetXattr { inode, .. } => vec![*inode],
            Mutation::CreateNameless { .. }
            | Mutation::SetLock { .. }
            | Mutation::DropLocks { .. }
            | Mutation::Barrier => return Ok(true),
        };
        Ok(self.grants.lock().recall(&inodes))
    }

    /// The inode that has a name. A name that is too long, or whose entry is damaged, is for the mutation itself to
    /// refuse.
    async fn named_inode(&mut self, parent: InodeId, name: &[u8]) -> Result<Option<InodeId>> {
        if name.len() > MAX_NAME_BYTES {
            return Ok(None);
        }
        match self.store.get::<Entry>(&self.keys.entry(parent, name)).await {
            Ok(entry) => Ok(entry.map(|entry| entry.inode)),
            Err(error @ Error::Unavailable(_)) => Err(error),
            Err(_) => Ok(None),
        }
    }
}
