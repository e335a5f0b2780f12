//! Folders' sizes and quotas, and the room that `df` shows.

use millrace_core::ids::InodeId;
use millrace_protocol::{
    folder::QuotaUse,
    metadata::{Mutation, Query},
    view::Room,
    volume::Usage,
};

use super::{Context, FileSystem};
use crate::error::Result;

/// Inode numbers are not a fixed stock, but `df -i` needs a figure.
const FREE_INODES: u64 = 1 << 40;

/// The room in a volume or beneath a folder, as `statfs` shows it.
pub struct Space {
    pub total_bytes: u64,
    pub free_bytes: u64,
    pub inodes: u64,
    pub free_inodes: u64,
}

impl Space {
    /// The room in a folder that has a quota, and lies within this.
    fn within(mut self, QuotaUse { quota, size }: QuotaUse) -> Self {
        let bytes = size.bytes.max(0) as u64;
        let files = size.files.max(0) as u64;
        if let Some(most) = quota.bytes {
            self.free_bytes = self.free_bytes.min(most.saturating_sub(bytes));
            self.total_bytes = bytes + self.free_bytes;
        }
        if let Some(most) = quota.files {
            self.free_inodes = self.free_inodes.min(most.saturating_sub(files));
            self.inodes = files;
        }
        self
    }
}

impl FileSystem {
    pub async fn space(&self) -> Result<Space> {
        let usage: Usage = self.query(&mut Context::default(), Query::Usage).await?;
        let protection = self.session.read().volume.spec.layout.protection;
        let Room { total_bytes, free_bytes } = self.pool.view().room(protection, usage);
        Ok(Space { total_bytes, free_bytes, inodes: usage.inodes, free_inodes: FREE_INODES })
    }

    /// The room at an inode: that of the nearest folder with a quota, or else the volume's.
    pub async fn space_at(&self, inode: InodeId) -> Result<Space> {
        let space = self.space().await?;
        if inode == InodeId::ROOT {
            return Ok(space);
        }
        let uses: Vec<QuotaUse> = self.query(&mut Context::default(), Query::QuotasOver(inode)).await?;
        Ok(uses.into_iter().rev().fold(space, Space::within))
    }

    /// Counts the files that version 0.1.0 made into their folders' sizes, which takes about as long as a walk.
    pub(super) async fn count_folders(&self) -> Result<()> {
        while !self.mutate::<bool>(&mut Context::default(), Mutation::CountFolders).await? {}
        Ok(())
    }
}
