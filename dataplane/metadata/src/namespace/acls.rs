//! Storing an inode's POSIX ACLs, and passing a directory's default on. The mounting kernel enforces them.

use millrace_core::ids::InodeId;
use millrace_protocol::{
    acl::{Acl, AclKind},
    error::{Error, Result, errno},
    inode::Attr,
};
use serde_bytes::ByteBuf;

use super::Namespace;
use crate::records::Inode;

impl Inode {
    /// One of the lists, as the value of its extended attribute.
    pub(super) fn acl(&self, kind: AclKind) -> Option<ByteBuf> {
        let value = match kind {
            AclKind::Access => self.rules.access_acl.as_ref()?.with_mode(self.attr.mode).encode(),
            AclKind::Default => self.rules.default_acl.as_ref()?.encode(),
        };
        Some(value.into())
    }

    /// Sets a list or, with no value, removes it. An access list also sets the mode, and is kept only if it says more.
    pub(super) fn set_acl(&mut self, kind: AclKind, value: Option<&ByteBuf>) -> Result<()> {
        let list = value.map_or(Ok(None), |value| Acl::parse(value)).map_err(Error::Errno)?;
        match kind {
            _ if self.attr.format() == libc::S_IFLNK => return errno(libc::EOPNOTSUPP),
            AclKind::Default if list.is_some() && !self.attr.is_directory() => return errno(libc::EACCES),
            AclKind::Default => self.rules.default_acl = list,
            AclKind::Access => {
                if let Some(list) = &list {
                    self.attr.mode = self.attr.mode & !0o777 | list.permissions();
                }
                self.rules.access_acl = list.filter(Acl::is_extended);
            }
        }
        self.attr.acls = self.rules.acls();
        Ok(())
    }

    /// Gives a new inode the default list of its directory, which takes the place of the caller's umask.
    pub(super) fn inherit_acls(&mut self, directory: &Self) {
        let Some(default) = &directory.rules.default_acl else { return };
        if self.attr.format() == libc::S_IFLNK {
            return;
        }
        self.attr.mode &= !0o777 | default.permissions();
        self.rules.access_acl = default.is_extended().then(|| default.clone());
        self.rules.default_acl = self.attr.is_directory().then(|| default.clone());
        self.attr.acls = self.rules.acls();
    }
}

impl Namespace {
    pub(super) async fn set_access_acl(
        &mut self,
        id: InodeId,
        value: Option<&ByteBuf>,
        clears_set_group: bool,
    ) -> Result<Attr> {
        let mut inode = self.inode(id).await?;
        inode.set_acl(AclKind::Access, value)?;
        if clears_set_group {
            inode.attr.mode &= !libc::S_ISGID;
        }
        inode.attr.changed = self.now;
        self.save(&inode);
        Ok(inode.attr)
    }
}
