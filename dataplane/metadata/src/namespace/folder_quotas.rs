//! Holding folders to their quotas, and showing their sizes and quotas as extended attributes.
//!
//! An operation makes its changes first, and is refused if a folder that it has grown is then too large. A move within
//! a full folder therefore works. The owner remembers the sizes of the folders that have quotas. In a split volume it
//! learns what other parts have added twice a second, so a folder can overshoot by what they add meanwhile.

use std::{collections::BTreeMap, time::Duration};

use millrace_core::ids::InodeId;
use millrace_protocol::{
    error::{Error, Result, errno},
    folder::{FolderQuota, FolderSize, FolderXattr, QuotaUse, parse_limit},
};
use serde_bytes::ByteBuf;
use tokio::time::Instant;

use super::{Namespace, folder_sizes::Ancestor};
use crate::records::Inode;

const FRESH_IN_SPLIT_VOLUME: Duration = Duration::from_millis(500);
const MAX_REMEMBERED: usize = 1 << 16;

struct Remembered {
    size: FolderSize,
    read: Instant,
}

#[derive(Default)]
pub struct Quotas {
    sizes: BTreeMap<InodeId, Remembered>,
    /// The folders with quotas that the operation in hand has changed, and by how much.
    changed: BTreeMap<InodeId, (FolderQuota, FolderSize)>,
}

impl Quotas {
    pub(super) fn note(&mut self, folder: &Ancestor, change: FolderSize) {
        self.changed.entry(folder.id).or_insert((folder.quota, FolderSize::default())).1 += change;
        if let Some(remembered) = self.sizes.get_mut(&folder.id) {
            remembered.size += change;
        }
    }

    pub fn keep(&mut self) {
        self.changed.clear();
    }

    pub fn roll_back(&mut self) {
        for folder in std::mem::take(&mut self.changed).keys() {
            self.sizes.remove(folder);
        }
    }
}

impl Namespace {
    /// The size of a folder that has a quota.
    async fn charged(&mut self, folder: InodeId) -> Result<FolderSize> {
        let is_split = self.store.territory.is_split();
        if let Some(Remembered { size, read }) = self.quotas.sizes.get(&folder)
            && (!is_split || read.elapsed() < FRESH_IN_SPLIT_VOLUME)
        {
            return Ok(*size);
        }
        let size = self.size_of(folder).await?;
        if self.quotas.sizes.len() >= MAX_REMEMBERED {
            self.quotas.sizes.clear();
        }
        self.quotas.sizes.insert(folder, Remembered { size, read: Instant::now() });
        Ok(size)
    }

    /// Whether the operation in hand has taken a folder beyond its quota, once `unfreed_bytes` more have been freed.
    pub(super) async fn has_outgrown_a_quota(&mut self, unfreed_bytes: u64) -> Result<bool> {
        // A change log's changes have returned already.
        if self.delegation.is_applying {
            return Ok(false);
        }
        let freed = -FolderSize { bytes: unfreed_bytes as i64, files: 0 };
        for (folder, (quota, growth)) in self.quotas.changed.clone() {
            if quota.refuses(growth + freed, self.charged(folder).await? + freed) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    pub(super) async fn check_folder_quotas(&mut self) -> Result<()> {
        if self.has_outgrown_a_quota(0).await? { errno(libc::ENOSPC) } else { Ok(()) }
    }

    /// Whether the folders above a file could take so many more bytes.
    pub(super) async fn folders_have_room(&mut self, file: &Inode, bytes: u64) -> Result<bool> {
        let growth = FolderSize { bytes: bytes.min(1 << 62) as i64, files: 0 };
        let uses = self.uses_from(file.folders.first().copied()).await?;
        Ok(!uses.iter().any(|QuotaUse { quota, size }| quota.refuses(growth, *size + growth)))
    }

    /// The quotas of a folder and of those above it.
    async fn uses_from(&mut self, folder: Option<InodeId>) -> Result<Vec<QuotaUse>> {
        let mut uses = Vec::new();
        for Ancestor { id, quota, .. } in self.ancestors(folder.unwrap_or(InodeId::ROOT)).await? {
            if quota.exists() {
                uses.push(QuotaUse { quota, size: self.charged(id).await? });
            }
        }
        Ok(uses)
    }

    pub(super) async fn quotas_over(&mut self, id: InodeId) -> Result<Vec<QuotaUse>> {
        // It may be in a change log still.
        let Some(inode) = self.find_inode(id).await? else { return Ok(Vec::new()) };
        self.uses_from(if inode.attr.is_directory() { Some(id) } else { inode.folders.first().copied() })
            .await
    }

    pub(super) async fn get_folder_xattr(&mut self, id: InodeId, xattr: FolderXattr) -> Result<ByteBuf> {
        let Some(Ancestor { quota, .. }) = self.ancestor(id).await? else { return errno(libc::ENODATA) };
        let value = match xattr {
            FolderXattr::MaxBytes => quota.bytes,
            FolderXattr::MaxFiles => quota.files,
            FolderXattr::Bytes => Some(self.shown_size(id).await?.bytes as u64),
            FolderXattr::Files => Some(self.shown_size(id).await?.files as u64),
        };
        value.map(|number| ByteBuf::from(number.to_string())).ok_or(Error::Errno(libc::ENODATA))
    }

    async fn shown_size(&mut self, folder: InodeId) -> Result<FolderSize> {
        if folder == InodeId::ROOT {
            let usage = self.whole_usage().await?;
            return Ok(FolderSize { bytes: usage.stored_bytes as i64, files: usage.inodes as i64 - 1 });
        }
        self.check_census().await?;
        self.size_of(folder).await
    }

    /// Sets one limit of a folder's quota or, with no value, removes it. The owner holds every part.
    pub(super) async fn set_folder_quota(
        &mut self,
        id: InodeId,
        xattr: FolderXattr,
        value: Option<&ByteBuf>,
    ) -> Result<()> {
        let mut folder = self.directory(id).await?;
        let had_quota = folder.rules.quota.exists();
        let limit = match xattr {
            FolderXattr::MaxBytes if id != InodeId::ROOT => &mut folder.rules.quota.bytes,
            FolderXattr::MaxFiles if id != InodeId::ROOT => &mut folder.rules.quota.files,
            _ => return errno(libc::EINVAL),
        };
        *limit = value.map(|value| parse_limit(value).ok_or(Error::Errno(libc::EINVAL))).transpose()?;
        self.check_census().await?;

        let added = i64::from(folder.rules.quota.exists()) - i64::from(had_quota);
        self.update_totals(|totals| totals.sizes.quotas += added).await?;
        folder.attr.changed = self.now;
        self.save(&folder);
        self.quotas.sizes.remove(&id);
        self.delegation.recall();
        Ok(())
    }
}
