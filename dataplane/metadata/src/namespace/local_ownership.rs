//! Files whose bytes are in a node's local tier.
//!
//! A node acquires *local ownership* of an empty file, and writes the file to a spool of its own. Each sync there
//! is recorded here, with the size, so that attributes and the quota are true on every node. Until the node has
//! committed it all and released its ownership, nobody else can read or change the bytes. Emptying or removing the
//! file ends the ownership.

use millrace_core::{ids::InodeId, ranges::Ranges};
use millrace_protocol::{
    error::{Error, Result, errno},
    inode::{Attr, LocalOwnership, MAX_FILE_BYTES},
    metadata::{CachedFile, OwnershipStep, drainer},
};

use super::{Edited, Namespace, exceeds_quota};
use crate::records::Inode;

const MAX_NODE_BYTES: usize = 4096;

impl Namespace {
    /// Fails with `LocallyOwned` unless all of the file's bytes are in the pool.
    pub(super) fn check_in_pool(&self, inode: &Inode) -> Result<()> {
        if !inode.attr.ownership.exists() {
            return Ok(());
        }
        let node = inode.tiering.node.clone();
        Err(Error::LocallyOwned { is_draining: self.sessions.has_client(&drainer(&node)), node })
    }

    pub(super) async fn own_locally(&mut self, id: InodeId, step: &OwnershipStep) -> Result<Attr> {
        let mut inode = self.finished(id).await?;
        match *step {
            OwnershipStep::Acquire { token, data_version, ref node } => {
                self.acquire(&mut inode, token, data_version, node)?
            }
            OwnershipStep::Confirm { data_version } => {
                // A new version makes any delayed `Acquire` of the old one fail.
                if data_version == inode.attr.data_version {
                    inode.attr.data_version += 1;
                }
            }
            OwnershipStep::Sync { ownership, size, stored_bytes } => {
                self.record_sync(&mut inode, ownership, size, stored_bytes).await?
            }
            OwnershipStep::Release(ownership) => {
                if ownership != inode.attr.ownership {
                    return errno(libc::EAGAIN);
                }
                self.end_local_ownership(&mut inode).await?;
            }
        }
        self.save(&inode);
        Ok(inode.attr)
    }

    fn acquire(&mut self, inode: &mut Inode, token: u64, data_version: u64, node: &str) -> Result<()> {
        if token == 0 || node.len() > MAX_NODE_BYTES {
            return errno(libc::EINVAL);
        }
        let attr = &mut inode.attr;
        let is_as_expected = attr.size == 0 && attr.data_version == data_version;
        if attr.ownership.exists() || !is_as_expected || self.is_awaiting_drains() {
            return errno(libc::EAGAIN);
        }

        attr.ownership = LocalOwnership { token, synced: 0 };
        attr.data_version += 1;
        inode.tiering.node = node.into();
        self.store.put(self.keys.locally_owned_file(attr.id), &attr.id);
        Ok(())
    }

    /// Makes more of the spool count, and charges the quota for it. A sync that is no longer the latest does nothing.
    async fn record_sync(
        &mut self,
        inode: &mut Inode,
        ownership: LocalOwnership,
        size: u64,
        stored_bytes: u64,
    ) -> Result<()> {
        let current = inode.attr.ownership;
        if !current.exists() || ownership.token != current.token {
            return errno(libc::ESTALE);
        }
        if size > MAX_FILE_BYTES || stored_bytes > size {
            return errno(libc::EINVAL);
        }
        if ownership.synced <= current.synced {
            return Ok(());
        }

        let added = stored_bytes.saturating_sub(inode.attr.stored_bytes);
        let usage = self.account_bytes(inode, added as i64).await?;
        if added > 0 && (exceeds_quota(usage, usage.stored_bytes) || self.has_outgrown_a_quota(0).await?) {
            return errno(libc::ENOSPC);
        }

        inode.tiering.reserved_bytes += added;
        inode.attr.stored_bytes += added;
        inode.attr.data_version += 1;
        inode.attr.ownership = ownership;
        inode.attr.size = size;
        inode.attr.touch(self.now);
        let file = CachedFile { inode: inode.attr.id, data_version: inode.attr.data_version };
        self.edited = Some(Edited { file, ranges: Ranges::everything() });
        Ok(())
    }

    /// Stops charging for up to `most` of the bytes that were synced to the local tier.
    pub(super) async fn unreserve(&mut self, inode: &mut Inode, most: u64) -> Result<()> {
        let freed = inode.tiering.reserved_bytes.min(most);
        inode.tiering.reserved_bytes -= freed;
        inode.attr.stored_bytes -= freed;
        self.account_bytes(inode, -(freed as i64)).await?;
        Ok(())
    }

    /// Ends the file's local ownership, if it has any. The caller saves the inode.
    pub(super) async fn end_local_ownership(&mut self, inode: &mut Inode) -> Result<()> {
        if std::mem::take(&mut inode.attr.ownership).exists() {
            inode.tiering.node.clear();
            self.store.delete(self.keys.locally_owned_file(inode.attr.id));
            self.unreserve(inode, u64::MAX).await?;
        }
        Ok(())
    }
}
