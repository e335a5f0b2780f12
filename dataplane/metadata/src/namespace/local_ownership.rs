//! Files whose bytes are in a node's local tier.
//!
//! A node takes a *hold* on an empty file, and writes it to a spool of its own. Each sync there is recorded here,
//! with the size, so attributes are true on every node and the quota holds. Until the node has committed it all and
//! released the hold, nobody else can read or change the bytes. Emptying or removing the file ends the hold.

use millrace_core::{ids::InodeId, ranges::Ranges};
use millrace_protocol::{
    error::{Error, Result, errno},
    inode::{Attr, LocalOwnership, MAX_FILE_BYTES},
    metadata::{CachedFile, OwnershipStep, drainer},
};

use super::Namespace;
use crate::{keys, records::Inode};

const MAX_NODE_BYTES: usize = 4096;

impl Namespace {
    pub(super) fn check_unheld(&self, inode: &Inode) -> Result<()> {
        if !inode.attr.ownership.exists() {
            return Ok(());
        }
        let node = inode.tiering.holder.clone();
        Err(Error::LocallyOwned { is_draining: self.sessions.has_client(&drainer(&node)), node })
    }

    pub(super) async fn hold(&mut self, id: InodeId, step: &OwnershipStep) -> Result<Attr> {
        let mut inode = self.finished(id).await?;
        let Attr { ownership: current, size, .. } = inode.attr;
        match *step {
            OwnershipStep::Acquire { token: 0, .. } => return errno(libc::EINVAL),
            OwnershipStep::Acquire { ref node, .. } if node.len() > MAX_NODE_BYTES => {
                return errno(libc::EINVAL);
            }
            OwnershipStep::Acquire { token, data_version, ref node } => {
                if current.exists()
                    || (size, inode.attr.data_version) != (0, data_version)
                    || self.is_awaiting_holds()
                {
                    return errno(libc::EAGAIN);
                }
                inode.attr.ownership = LocalOwnership { token, synced: 0 };
                inode.tiering.holder = node.clone();
                inode.attr.data_version += 1;
                self.store.put(keys::with(&self.keys.locally_owned(), id.0), &id);
            }
            OwnershipStep::Confirm { data_version } if data_version == inode.attr.data_version => {
                inode.attr.data_version += 1
            }
            OwnershipStep::Confirm { .. } => {}
            OwnershipStep::Sync { ownership, .. }
                if !current.exists() || ownership.token != current.token =>
            {
                return errno(libc::ESTALE);
            }
            OwnershipStep::Sync { size, stored_bytes, .. }
                if size > MAX_FILE_BYTES || stored_bytes > size =>
            {
                return errno(libc::EINVAL);
            }
            OwnershipStep::Sync { ownership, .. } if ownership.synced <= current.synced => {}
            OwnershipStep::Sync { ownership, size, stored_bytes } => {
                let added = stored_bytes.saturating_sub(inode.attr.stored_bytes);
                let usage = self.update_totals(|totals| totals.usage.stored_bytes += added).await?.usage;
                if added > 0 && usage.quota_bytes.is_some_and(|quota| usage.stored_bytes > quota) {
                    return errno(libc::ENOSPC);
                }
                inode.tiering.reserved_bytes += added;
                inode.attr.stored_bytes += added;
                inode.attr.data_version += 1;
                inode.attr.ownership = ownership;
                inode.attr.size = size;
                inode.attr.touch(self.now);
                let file = CachedFile { inode: id, data_version: inode.attr.data_version };
                self.edited = Some((file, Ranges::everything()));
            }
            OwnershipStep::Release(ownership) if ownership == current => self.end_hold(&mut inode).await?,
            OwnershipStep::Release(_) => return errno(libc::EAGAIN),
        }
        self.save(&inode);
        Ok(inode.attr)
    }

    pub(super) async fn unreserve(&mut self, inode: &mut Inode, most: u64) -> Result<()> {
        let freed = inode.tiering.reserved_bytes.min(most);
        inode.tiering.reserved_bytes -= freed;
        inode.attr.stored_bytes -= freed;
        self.update_totals(|totals| totals.usage.stored_bytes -= freed).await.map(drop)
    }

    /// The caller saves the inode.
    pub(super) async fn end_hold(&mut self, inode: &mut Inode) -> Result<()> {
        if std::mem::take(&mut inode.attr.ownership).exists() {
            inode.tiering.holder.clear();
            self.store.delete(keys::with(&self.keys.locally_owned(), inode.attr.id.0));
            self.unreserve(inode, u64::MAX).await?;
        }
        Ok(())
    }
}
