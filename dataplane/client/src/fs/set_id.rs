//! Clearing a file's set-id bits before an unprivileged write. The kernel says which writes are such.

use std::sync::{Arc, atomic::Ordering};

use millrace_core::ids::InodeId;
use millrace_protocol::metadata::Changes;

use super::{Context, FileSystem};
use crate::error::Result;

impl FileSystem {
    /// Whether a handle's file may have a bit that [`clear_set_id`](Self::clear_set_id) would clear.
    pub fn has_set_id(&self, handle: u64) -> bool {
        self.handle(handle).is_ok_and(|handle| handle.file.has_set_id.load(Ordering::Relaxed))
    }

    pub async fn clear_set_id(self: &Arc<Self>, handle: u64) -> Result<()> {
        let inode = self.handle(handle)?.file.inode;
        let attr = self.attr(&mut Context::default(), inode).await?;
        if !attr.has_set_id() {
            return Ok(());
        }
        let changes = Changes { clears_set_id: true, ..Changes::default() };
        self.set_attr(&mut Context::default(), inode, None, changes).await.map(drop)
    }

    pub fn is_open_to_write(&self, inode: InodeId) -> bool {
        self.table.lock().handles.values().any(|handle| handle.writable && handle.file.inode == inode)
    }
}
