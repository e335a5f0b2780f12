//! Files whose bytes are in a node's local tier.
//!
//! A node takes a *hold* on an empty file, and writes it to a spool of its own. Each sync there is recorded here,
//! with the size, so attributes are true on every node and the quota holds. Until the node has committed it all and
//! released the hold, nobody else can read or change the bytes. Emptying or removing the file ends the hold.

use millrace_core::{ids::InodeId, ranges::Ranges};
use millrace_protocol::{
    error::{Error, Result, errno},
    inode::{Attr, Hold, MAX_FILE_BYTES},
    metadata::{CachedFile, HoldStep, drainer},
};

use super::Namespace;
use crate::{keys, records::Inode};

const MAX_NODE_BYTES: usize = 4096;

impl Namespace {
    pub(super) fn check_unheld(&self, inode: &Inode) -> Result<()> {
        if !inode.attr.hold.exists() {
            return Ok(());
        }
        let node = inode.tiering.holder.clone();
        Err(Error::Held { is_draining: self.sessions.has_client(&drainer(&node)), node })
    }

    pub(super) async fn hold(&mut self, id: InodeId, step: &HoldStep) -> Result<Attr> {
        let mut inode = self.finished(id).await?;
        let Attr { hold: current, size, .. } = inode.attr;
        match *step {
            HoldStep::Take { token: 0, .. } => return errno(libc::EINVAL),
            HoldStep::Take { ref node, .. } if node.len() > MAX_NODE_BYTES => return errno(libc::EINVAL),
            HoldStep::Take { token, data_version, ref node } => {
                if current.exists()
                    || (size, inode.attr.data_version) != (0, data_version)
                    || self.is_awaiting_holds()
                {
                    return errno(libc::EAGAIN);
                }
                (inode.attr.hold, inode.tiering.holder) = (Hold { token, synced: 0 }, node.clone());
                inode.attr.data_version += 1;
                self.store.put(keys::with(&self.keys.holds(), id.0), &id);
            }
            HoldStep::Confirm { data_version } if data_version == inode.attr.data_version => {
                inode.attr.data_version += 1
            }
            HoldStep::Confirm { .. } => {}
            HoldStep::Sync { hold, .. } if !current.exists() || hold.token != current.token => {
                return errno(libc::ESTALE);
            }
            HoldStep::Sync { size, stored_bytes, .. } if size > MAX_FILE_BYTES || stored_bytes > size => {
                return errno(libc::EINVAL);
            }
            HoldStep::Sync { hold, .. } if hold.synced <= current.synced => {}
            HoldStep::Sync { hold, size, stored_bytes } => {
                let added = stored_bytes.saturating_sub(inode.attr.stored_bytes);
                let usage = self.update_totals(|totals| totals.usage.stored_bytes += added).await?.usage;
                if added > 0 && usage.quota_bytes.is_some_and(|quota| usage.stored_bytes > quota) {
                    return errno(libc::ENOSPC);
                }
                inode.tiering.reserved_bytes += added;
                inode.attr.stored_bytes += added;
                inode.attr.data_version += 1;
                (inode.attr.hold, inode.attr.size) = (hold, size);
                inode.attr.touch(self.now);
                let file = CachedFile { inode: id, data_version: inode.attr.data_version };
                self.edited = Some((file, Ranges::everything()));
            }
            HoldStep::Release(hold) if hold == current => self.end_hold(&mut inode).await?,
            HoldStep::Release(_) => return errno(libc::EAGAIN),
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
        if std::mem::take(&mut inode.attr.hold).exists() {
            inode.tiering.holder.clear();
            self.store.delete(keys::with(&self.keys.holds(), inode.attr.id.0));
            self.unreserve(inode, u64::MAX).await?;
        }
        Ok(())
    }
}
