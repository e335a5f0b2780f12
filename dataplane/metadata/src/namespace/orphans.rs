//! Removing inodes that have lost their last name.
//!
//! Such an inode is stored as an *orphan* until no session has it open, which `sessions` finds out. It is then
//! emptied a step at a time, since it may have more extents and extended attributes than fit a batch.

use millrace_core::ids::InodeId;
use millrace_protocol::{error::Result, inode::MAX_FILE_BYTES};
use serde_bytes::ByteBuf;

use super::{Namespace, attributes::FEW_XATTRS};
use crate::{
    keys,
    records::{Inode, Replacement},
};

const ORPHANS_PER_ROUND: usize = 128;

impl Namespace {
    pub(super) fn add_orphan(&mut self, id: InodeId) {
        self.store.put(self.keys.orphan(id), &id);
        // Another part finds out when its loan is returned.
        if self.store.territory.is_home(id) {
            self.sessions.orphans.add(id);
        }
    }

    /// Removes as many of an inode's extended attributes as one step may. The caller saves the inode.
    async fn erase_xattrs(&mut self, inode: &mut Inode) -> Result<()> {
        let count = inode.xattrs.min(FEW_XATTRS);
        if count > 0 {
            let range = keys::under(&self.keys.xattrs(inode.attr.id));
            for (key, _) in self.store.scan::<ByteBuf>(range, count as usize).await? {
                self.store.delete(key);
            }
        }
        inode.xattrs -= count;
        Ok(())
    }

    /// Removes an inode that has no names, no extents and few extended attributes.
    pub(super) async fn erase(&mut self, inode: &mut Inode) -> Result<()> {
        let id = inode.attr.id;
        self.erase_xattrs(inode).await?;
        self.store.delete(self.keys.locks(id));
        self.store.delete(self.keys.inode(id));
        self.note_changed(id);
        self.update_totals(|totals| {
            totals.usage.inodes -= 1;
            totals.sizes.quotas -= i64::from(inode.rules.quota.exists());
        })
        .await?;
        Ok(())
    }

    /// Removes some of the orphans that no session has open, and returns whether there may be more.
    pub(super) async fn reap_orphans(&mut self) -> Result<bool> {
        let next = self.sessions.orphans.released.iter().take(ORPHANS_PER_ROUND);
        self.store.prefetch(next.map(|id| self.keys.inode(*id)).collect()).await?;
        for _ in 0..ORPHANS_PER_ROUND {
            let Some(id) = self.sessions.orphans.released.first().copied() else { return Ok(false) };
            let mut inode = self.inode(id).await?;
            self.end_local_ownership(&mut inode).await?;
            if inode.pending.is_empty() {
                self.edit(&mut inode, vec![Replacement::hole(0, MAX_FILE_BYTES)]).await?;
            } else {
                self.advance(&mut inode).await?;
            }

            let is_emptied =
                inode.pending.is_empty() && inode.attr.extents == 0 && inode.xattrs <= FEW_XATTRS;
            if is_emptied {
                self.erase(&mut inode).await?;
                self.store.delete(self.keys.orphan(id));
                self.sessions.orphans.released.remove(&id);
                self.grants.lock().remove(id);
            } else {
                // Its data is partly gone, so no reader may take the rest for the file.
                inode.attr.size = 0;
                self.erase_xattrs(&mut inode).await?;
                self.save(&inode);
            }
            self.store.keep().await?;
            if !is_emptied {
                break;
            }
        }
        Ok(true)
    }
}
