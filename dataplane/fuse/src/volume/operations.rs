//! Which call of the file system each operation becomes.

use std::sync::Arc;

use millrace_client::{
    error::{Error, Result},
    fs::Context,
};
use millrace_core::ids::InodeId;
use millrace_protocol::{
    acl::ACCESS_XATTR,
    inode::Name,
    metadata::{DirectoryName, NewInode, RenameMode},
};
use tokio_util::sync::CancellationToken;

use super::{VolumeHandler, xattrs};
use crate::{
    kernel::{
        abi,
        reply::{Reply, Space},
        request::{Operation, Request},
    },
    pods::Pod,
};

impl VolumeHandler {
    pub(super) async fn perform(
        &self,
        request: Request<'_>,
        context: &mut Context,
        interrupted: Option<&CancellationToken>,
        pod: &Arc<Pod>,
    ) -> Result<Reply> {
        use Operation::*;
        let abi::InHeader { uid, gid, .. } = request.header;
        let inode = InodeId(request.header.inode);
        let fs = &self.fs;
        match request.operation {
            // Names.
            Lookup(name) => self.lookup(context, DirectoryName { parent: inode, name }).await,
            Make { name, mode, umask, device, target } => {
                let target = target.map(Name::from);
                let made = fs
                    .create(
                        context,
                        DirectoryName { parent: inode, name },
                        NewInode { mode, uid, gid, umask },
                        device,
                        target,
                    )
                    .await?;
                Ok(self.new_entry(context, DirectoryName { parent: inode, name }, &made))
            }
            Link { existing, name } => {
                let linked = fs.link(context, InodeId(existing), inode, name).await?;
                Ok(self.new_entry(context, DirectoryName { parent: inode, name }, &linked))
            }
            Remove { name, is_directory } => fs.remove(context, inode, name, is_directory).await.map(done),
            Rename { name, new_parent, new_name, flags } => {
                let mode = rename_mode(flags)?;
                fs.rename(
                    context,
                    DirectoryName { parent: inode, name },
                    DirectoryName { parent: InodeId(new_parent), name: new_name },
                    mode,
                )
                .await
                .map(done)
            }
            SyncDirectory => fs.sync_names().await.map(done),
            ReadLink => Ok(Reply::of(&fs.read_link(inode).await?[..])),
            ReadDirectory(asked) => self.list(context, inode, asked).await,

            // Attributes.
            GetAttr => self.get_attr(context, inode).await,
            Statx => self.statx(context, inode).await,
            SetAttr(asked) => {
                let asked = self.interpret_empty(request.header, asked).await?;
                self.set_attr(context, inode, asked).await
            }
            GetXattr { name, max_bytes } => xattrs::get(fs, inode, name, max_bytes).await,
            ListXattrs { max_bytes } => xattrs::list(fs, inode, request.header, max_bytes).await,
            SetXattr { name: ACCESS_XATTR, value, clears_set_group, .. } => {
                fs.set_access_acl(context, inode, value.map(Name::from), clears_set_group).await.map(done)
            }
            SetXattr { name, value, flags, .. } => {
                self.set_xattr(context, request.header, name, value, flags).await.map(done)
            }
            Statfs => self.statfs(inode).await,

            // Opening and closing.
            Open { flags } => context.including(self.open(inode, flags)).await,
            Create(asked, name) => self.create(context, request.header, asked, name).await,
            CreateNameless(asked) => self.create_nameless(context, request.header, asked).await,
            Flush(asked) => {
                self.native.tickets.stop_writes(asked.handle).await;
                fs.close(asked.handle, asked.lock_owner).await.map(done)
            }
            Release { handle } => {
                self.native.tickets.end(handle).await;
                fs.release(handle).await.map(done)
            }
            Ioctl(asked, argument) => self.native.ioctl(request.header, asked, argument, pod.clone()).await,

            // Contents.
            Read(io) => self.read(io, pod).await,
            Write(io, bytes) => self.write(context, io, bytes, pod).await,
            Sync { handle } => fs.sync(handle).await.map(done),
            Allocate(asked) => {
                self.clear_set_id_for(request.header, asked.handle).await?;
                self.allocate(context, asked).await.map(done)
            }
            Seek(asked) => self.seek(asked).await,
            Copy(asked) => {
                self.clear_set_id_for(request.header, asked.handle).await?;
                self.copy(context, asked).await
            }

            // Locks.
            TestLock(asked) => self.test_lock(asked).await,
            SetLock { lock, .. } => self.set_lock(context, lock, interrupted).await.map(done),

            _ => Err(Error::from_errno(libc::ENOSYS)),
        }
    }

    pub(super) async fn statfs(&self, inode: InodeId) -> Result<Reply> {
        let space = self.fs.space_at(inode).await?;
        Ok(Reply::statfs(Space {
            total_bytes: space.total_bytes,
            free_bytes: space.free_bytes,
            used_inodes: space.inodes,
            free_inodes: space.free_inodes,
        }))
    }
}

/// The reply to a call that returns nothing.
fn done((): ()) -> Reply {
    Reply::empty()
}

fn rename_mode(flags: u32) -> Result<RenameMode> {
    match flags {
        0 => Ok(RenameMode::Replace),
        libc::RENAME_NOREPLACE => Ok(RenameMode::NoReplace),
        libc::RENAME_EXCHANGE => Ok(RenameMode::Exchange),
        _ => Err(Error::from_errno(libc::EINVAL)),
    }
}
