//! A volume that no claim is bound to yet, written straight to the pool. That needs no privilege to give files their
//! owners.

use std::sync::Arc;

use anyhow::{Context as _, Result, anyhow, ensure};
use bytes::Bytes;
use futures::{TryStreamExt, stream};
use millrace_client::{
    error::Error,
    fs::{Context, FileSystem, Options, Placement},
    pool::PoolClient,
};
use millrace_core::ids::{InodeId, VolumeId};
use millrace_protocol::{
    acl::{ACCESS_XATTR, DEFAULT_XATTR},
    inode::Entry,
    metadata::{BROWSER_PREFIX, Changes, DirectoryName, NewInode, SetTime},
};

use super::Target;
use crate::rows::Inode;

const WRITE_BYTES: usize = 1 << 20;
const REMOVALS_IN_FLIGHT: usize = 32;

pub struct NewVolume(Arc<FileSystem>);

fn explain(error: Error) -> anyhow::Error {
    match error.errno() {
        libc::ENOSPC => {
            anyhow!("the files do not fit: make the claim again with a larger size, or free room in the pool")
        }
        _ => error.into(),
    }
}

impl NewVolume {
    /// Its session ends that of any earlier attempt, and does not keep the volume from being deleted.
    pub async fn open(pool: &Arc<PoolClient>, volume: VolumeId) -> Result<Self> {
        // Beginning empties the volume, so a pod that is somehow started again must find that it is too late.
        let owner = pool.metadata.volume(volume).await?.volume.label.owner;
        ensure!(owner.is_none(), "the volume is in use as the claim {}", owner.unwrap_or_default());
        let options = Options { client: format!("{BROWSER_PREFIX}restore"), journal: None };
        Ok(Self(FileSystem::mount(pool.clone(), volume, options).await?))
    }

    pub async fn close(self) -> Result<()> {
        Ok(self.0.unmount().await?)
    }

    /// Removes all that is in a folder.
    async fn empty(&self, folder: InodeId) -> Result<()> {
        loop {
            let entries = self.0.list(folder, 0, 1024).await?.entries;
            if entries.is_empty() {
                return Ok(());
            }
            for inner in entries.iter().filter(|entry| entry.format == libc::S_IFDIR) {
                Box::pin(self.empty(inner.inode)).await?;
            }
            let remove = async |entry: Entry| {
                self.0
                    .remove(&mut Context::default(), folder, &entry.name, entry.format == libc::S_IFDIR)
                    .await
            };
            stream::iter(entries.into_iter().map(Ok))
                .try_for_each_concurrent(REMOVALS_IN_FLIGHT, remove)
                .await?;
        }
    }
}

impl Target for NewVolume {
    type Node = InodeId;

    async fn begin(&self) -> Result<InodeId> {
        self.undo().await.context("cannot remove what an earlier attempt left")?;
        Ok(InodeId::ROOT)
    }

    async fn make(&self, parent: &InodeId, name: &[u8], inode: &Inode) -> Result<InodeId> {
        let context = &mut Context::default();
        let at = DirectoryName { parent: *parent, name };
        let made = self
            .0
            .create(context, at, NewInode::with_mode(inode.mode), inode.device, inode.target.clone())
            .await;
        Ok(made.map_err(explain)?.id)
    }

    async fn link(&self, existing: &InodeId, parent: &InodeId, name: &[u8]) -> Result<()> {
        self.0.link(&mut Context::default(), *existing, *parent, name).await.map(drop).map_err(explain)
    }

    async fn write(&self, file: &InodeId, pieces: Vec<(u64, Bytes)>) -> Result<()> {
        let handle = self.0.open(*file, true).await?.handle;
        let write = async {
            for (offset, bytes) in pieces {
                for (offset, part) in (offset..).step_by(WRITE_BYTES).zip(bytes.chunks(WRITE_BYTES)) {
                    self.0.write(&mut Context::default(), handle, Placement::At(offset), part).await?;
                }
            }
            self.0.sync(handle).await
        };
        let written = write.await;
        written.and(self.0.release(handle).await).map_err(explain)
    }

    async fn finish(&self, node: &InodeId, inode: &Inode) -> Result<()> {
        let context = &mut Context::default();
        for (name, value) in &inode.xattrs {
            self.0.set_xattr(context, *node, name, Some(value.clone()), None).await.map_err(explain)?;
        }
        let changes = Changes {
            permissions: Some(inode.mode),
            uid: Some(inode.uid),
            gid: Some(inode.gid),
            size: (inode.format() == libc::S_IFREG).then_some(inode.size),
            accessed: Some(SetTime::To(inode.accessed)),
            modified: Some(SetTime::To(inode.modified)),
            clears_set_id: false,
        };
        self.0.set_attr(context, *node, None, changes).await.map(drop).map_err(explain)
    }

    async fn commit(&self) -> Result<()> {
        Ok(self.0.sync_names().await?)
    }

    async fn undo(&self) -> Result<()> {
        let context = &mut Context::default();
        for list in [DEFAULT_XATTR, ACCESS_XATTR] {
            self.0.set_xattr(context, InodeId::ROOT, list, None, None).await?;
        }
        self.0
            .set_attr(
                context,
                InodeId::ROOT,
                None,
                Changes { permissions: Some(0o777), ..Changes::default() },
            )
            .await?;
        self.empty(InodeId::ROOT).await
    }
}
