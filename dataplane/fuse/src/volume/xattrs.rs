//! Extended attributes.

use std::sync::Arc;

use millrace_client::{
    error::{Error, Result},
    fs::{Context, FileSystem},
};
use millrace_core::ids::InodeId;
use millrace_protocol::{acl::AclKind, folder::FolderXattr, inode::Name};

use super::VolumeHandler;
use crate::kernel::{abi::InHeader, caller, reply::Reply};

/// Whether a volume can have an attribute of this name. Others are refused at once: the kernel asks for
/// `security.capability` before writes, and that must cost no round trip.
pub fn is_stored_xattr(name: &[u8]) -> bool {
    name.starts_with(b"user.") || name.starts_with(b"trusted.") || AclKind::of_xattr(name).is_some()
}

pub async fn get(fs: &Arc<FileSystem>, inode: InodeId, name: &[u8], max_bytes: u32) -> Result<Reply> {
    bytes_or_size(&fs.get_xattr(inode, name).await?, max_bytes)
}

/// Replies with the names, each ended by a zero. Only root sees those in `trusted.`.
pub async fn list(fs: &FileSystem, inode: InodeId, header: InHeader, max_bytes: u32) -> Result<Reply> {
    let mut list = Vec::new();
    for name in fs.list_xattrs(inode).await? {
        if !name.starts_with(b"trusted.") || caller::is_root(header) {
            list.extend_from_slice(&name);
            list.push(0);
        }
    }
    bytes_or_size(&list, max_bytes)
}

impl VolumeHandler {
    /// Sets an attribute or, with no value, removes it.
    pub(super) async fn set_xattr(
        &self,
        context: &mut Context,
        header: InHeader,
        name: &[u8],
        value: Option<&[u8]>,
        flags: i32,
    ) -> Result<()> {
        let inode = InodeId(header.inode);
        // The kernel lets anyone who can write to a folder set its attributes.
        if FolderXattr::of(name).is_some_and(FolderXattr::is_quota)
            && !caller::is_root(header)
            && caller::user(header) != Some(self.fs.attr(&mut Context::default(), inode).await?.uid)
        {
            return Err(Error::from_errno(libc::EPERM));
        }
        // XATTR_REPLACE needs the attribute to exist, and XATTR_CREATE needs it not to.
        let must_exist = if flags == 0 { None } else { Some(flags & libc::XATTR_REPLACE != 0) };
        self.fs.set_xattr(context, inode, name, value.map(Name::from), must_exist).await
    }
}

/// Replies with the bytes or, to a caller that has no room at all, with their size.
fn bytes_or_size(bytes: &[u8], max_bytes: u32) -> Result<Reply> {
    match max_bytes as usize {
        0 => Ok(Reply::count(bytes.len())),
        max_bytes if max_bytes < bytes.len() => Err(Error::from_errno(libc::ERANGE)),
        _ => Ok(Reply::of(bytes)),
    }
}
