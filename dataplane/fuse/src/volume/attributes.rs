//! Getting and setting attributes, and converting between Millrace's and the kernel's.

use std::time::Duration;

use millrace_client::{error::Result, fs::Context};
use millrace_core::ids::InodeId;
use millrace_protocol::{
    inode::{Attr, Time},
    metadata::{Changes, DirectoryName, SetTime},
};

use super::VolumeHandler;
use crate::kernel::{
    abi::{self, set},
    reply::{CacheTimes, PREFERRED_IO_BYTES, Reply},
};

impl VolumeHandler {
    /// For how long the kernel may keep a name that a query has found, and its attributes.
    pub(super) fn times(&self, context: &Context, at: DirectoryName<'_>, attr: &Attr) -> CacheTimes {
        CacheTimes {
            name: self.fs.name_time(context, at, Some(attr.id)),
            attr: self.fs.attr_time(context, attr),
        }
    }

    pub(super) async fn lookup(&self, context: &mut Context, at: DirectoryName<'_>) -> Result<Reply> {
        match self.fs.lookup(context, at.parent, at.name).await {
            Ok(attr) => {
                self.drop_former_name(&attr, at).await;
                Ok(Reply::entry(for_kernel(&attr, self.group), self.times(context, at, &attr)))
            }
            Err(error) if error.errno() == libc::ENOENT && self.is_snapshots_name(at) => {
                self.look_up_snapshots(at.name).await
            }
            // The dots are asked for only to open a file by its handle, and the kernel takes no missing name there.
            Err(error) if error.errno() == libc::ENOENT && !matches!(at.name, b"." | b"..") => {
                match self.fs.name_time(context, at, None) {
                    Duration::ZERO => Err(error),
                    time => Ok(Reply::missing(time)),
                }
            }
            Err(error) => Err(error),
        }
    }

    /// The reply that gives the kernel a name that has just been made.
    pub(super) fn new_entry(&self, context: &Context, at: DirectoryName<'_>, attr: &Attr) -> Reply {
        let times =
            CacheTimes { name: self.fs.name_time(context, at, Some(attr.id)), attr: context.cache_time() };
        Reply::entry(for_kernel(attr, self.group), times)
    }

    pub(super) async fn get_attr(&self, context: &mut Context, inode: InodeId) -> Result<Reply> {
        let attr = self.fs.attr(context, inode).await?;
        Ok(Reply::attr(for_kernel(&attr, self.group), self.fs.attr_time(context, &attr)))
    }

    pub(super) async fn statx(&self, context: &mut Context, inode: InodeId) -> Result<Reply> {
        let attr = self.fs.attr(context, inode).await?;
        Ok(Reply::statx(for_kernel(&attr, self.group), attr.born, self.fs.attr_time(context, &attr)))
    }

    pub(super) async fn set_attr(
        &self,
        context: &mut Context,
        inode: InodeId,
        asked: abi::SetattrIn,
    ) -> Result<Reply> {
        let handle = (asked.valid & set::HANDLE != 0).then_some(asked.handle);
        let attr = self.fs.set_attr(context, inode, handle, changes(&asked)).await?;
        Ok(Reply::attr(for_kernel(&attr, self.group), Duration::ZERO))
    }
}

fn changes(asked: &abi::SetattrIn) -> Changes {
    let has = |bit: u32| asked.valid & bit != 0;
    let time = |now: u32, time: Time| if has(now) { SetTime::Now } else { SetTime::To(time) };
    Changes {
        permissions: has(set::MODE).then_some(asked.mode),
        uid: has(set::UID).then_some(asked.uid),
        gid: has(set::GID).then_some(asked.gid),
        size: has(set::SIZE).then_some(asked.size),
        accessed: has(set::ATIME).then(|| time(set::ATIME_NOW, Time(asked.atime, asked.atime_nanos))),
        modified: has(set::MTIME).then(|| time(set::MTIME_NOW, Time(asked.mtime, asked.mtime_nanos))),
        clears_set_id: has(set::CLEAR_SET_ID),
    }
}

/// An inode's attributes, as the kernel is told them.
///
/// With a mount group, every inode appears to belong to it and to give it the owner's rights. That is
/// what the kubelet's recursive `chown` would do for `fsGroup`, at no cost and changing nothing stored.
pub fn for_kernel(attr: &Attr, group: Option<u32>) -> abi::Attr {
    let with_owners_rights = attr.mode | (attr.mode & 0o700) >> 3;
    let mode = match group {
        Some(_) if attr.is_directory() => with_owners_rights | libc::S_ISGID,
        // A file must never become set-group-id for a group that its owner did not choose.
        Some(_) => with_owners_rights & !libc::S_ISGID,
        None => attr.mode,
    };
    abi::Attr {
        inode: attr.id.0,
        size: attr.size,
        blocks: attr.stored_bytes.div_ceil(abi::STAT_BLOCK_BYTES),
        atime: attr.accessed.0,
        atime_nanos: attr.accessed.1,
        mtime: attr.modified.0,
        mtime_nanos: attr.modified.1,
        ctime: attr.changed.0,
        ctime_nanos: attr.changed.1,
        mode,
        links: attr.links,
        uid: attr.uid,
        gid: group.unwrap_or(attr.gid),
        device: attr.device,
        block_bytes: PREFERRED_IO_BYTES,
        ..Default::default()
    }
}
