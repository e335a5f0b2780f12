//! Keeping a guest's mount to its grant, which can be narrowed or taken back at any time.

use millrace_client::error::{Error, Result};
use millrace_core::ids::InodeId;
use millrace_protocol::folder::FolderXattr;

use super::VolumeHandler;
use crate::kernel::{
    abi,
    request::{Operation, Request},
};

impl VolumeHandler {
    pub(super) fn check_access(&self, request: Request) -> Result<()> {
        use Operation::*;
        let is_root = request.header.inode == abi::ROOT;
        let is_confined = self.top.0 != InodeId::ROOT;
        match request.operation {
            // What was written while that was allowed is kept, and the kubelet must be able to unmount.
            Flush(_) | Release { .. } | Sync { .. } => Ok(()),
            GetAttr | Statx | Statfs if is_root => Ok(()),
            // These are asked for only to open a file by its handle, which could be any in the volume.
            Lookup(b"." | b"..") if is_confined => Err(Error::from_errno(libc::ESTALE)),
            SetXattr { name, .. } if is_confined && is_root && FolderXattr::of(name).is_some() => {
                Err(Error::from_errno(libc::EPERM))
            }
            operation if operation.is_change() => self.fs.check_writable(),
            _ => self.fs.check_readable(),
        }
    }
}
