//! Changing an inode's attributes, plain and extended.

use millrace_core::ids::InodeId;
use millrace_protocol::{
    acl::{ACCESS_XATTR, AclKind, DEFAULT_XATTR},
    error::{Error, Result, errno},
    folder::FolderXattr,
    inode::{Attr, MAX_FILE_BYTES, MAX_NAME_BYTES, Name},
    metadata::{Changes, MAX_TOUCHED},
    volume::{parse_stripe_count, parse_stripe_size},
};
use serde_bytes::ByteBuf;

use super::Namespace;
use crate::{
    keys,
    records::{Inode, Replacement},
};

const MAX_XATTRS: u32 = 4096;
const MAX_XATTR_BYTES: usize = 64 << 10;
/// A listing reads every value, so an inode with more attributes than this takes only small ones.
pub(super) const FEW_XATTRS: u32 = 128;
const SMALL_XATTR_BYTES: usize = 1 << 10;
/// These are views of the inode's striping. They are not listed, so that copying a tree to another
/// volume does not carry them along.
const STRIPE_COUNT: &[u8] = b"user.millrace.stripeCount";
const STRIPE_SIZE: &[u8] = b"user.millrace.stripeSize";
const RESERVED: &[u8] = b"user.millrace.";

/// The override that an extended attribute's value asks for. No value removes the override.
fn parse_striping<T>(
    value: Option<&ByteBuf>,
    parse: fn(&str) -> std::result::Result<T, String>,
) -> Result<Option<T>> {
    value.map(|value| parse(&String::from_utf8_lossy(value)).or(errno(libc::EINVAL))).transpose()
}

impl Namespace {
    pub(super) async fn set_attr(&mut self, id: InodeId, changes: Changes) -> Result<Attr> {
        let mut inode = match changes.size {
            None => self.inode(id).await?,
            Some(size) if size > MAX_FILE_BYTES => return errno(libc::EFBIG),
            Some(size) => {
                // Emptying a file needs none of its bytes, so it works even if the node that has them is gone.
                let mut inode = if size == 0 { self.finished(id).await? } else { self.settled(id).await? };
                self.end_local_ownership(&mut inode).await?;
                self.change_bytes(&mut inode, size, vec![Replacement::hole(size, MAX_FILE_BYTES)]).await?;
                inode
            }
        };

        changes.apply_to(&mut inode.attr, self.now);
        self.save(&inode);
        Ok(inode.attr)
    }

    /// Notes that files are in use, so that they are not archived. The time is kept only to within an eighth of the
    /// volume's `archiveAfter`, so that most calls write nothing.
    pub(super) async fn touch(&mut self, inodes: &[InodeId]) -> Result<()> {
        let Some(after_s) = self.volume.spec.tiers.archive_after_s else { return Ok(()) };
        for id in inodes.iter().take(MAX_TOUCHED) {
            if !self.store.territory.has_attr(*id) {
                continue;
            }
            let inode = self.find_inode(*id).await?;
            if let Some(mut inode) = inode.filter(|inode| inode.idle_s() >= after_s / 8) {
                inode.tiering.used_s = millrace_core::clock::unix_seconds();
                self.save(&inode);
                self.store.keep().await?;
            }
        }
        Ok(())
    }

    fn xattr_key(&self, id: InodeId, name: &[u8]) -> Vec<u8> {
        [&self.keys.xattrs(id), name].concat()
    }

    pub(super) async fn get_xattr(&mut self, id: InodeId, name: &[u8]) -> Result<ByteBuf> {
        if let Some(xattr) = FolderXattr::of(name) {
            return self.get_folder_xattr(id, xattr).await;
        }
        let inode = self.inode(id).await?;
        let (layout, stripe_count) = self.volume.spec.striped(inode.attr.striping);
        let value = match name {
            STRIPE_COUNT => Some(ByteBuf::from(stripe_count.to_string())),
            STRIPE_SIZE => Some(ByteBuf::from(layout.cell_bytes.to_string())),
            ACCESS_XATTR => inode.acl(AclKind::Access),
            DEFAULT_XATTR => inode.acl(AclKind::Default),
            _ if inode.xattrs == 0 => None,
            _ => self.store.get(&self.xattr_key(id, name)).await?,
        };
        value.ok_or(Error::Errno(libc::ENODATA))
    }

    pub(super) async fn list_xattrs(&mut self, id: InodeId) -> Result<Vec<Name>> {
        let inode = self.inode(id).await?;
        let prefix = self.keys.xattrs(id);
        let found = self.store.scan::<ByteBuf>(keys::under(&prefix), inode.xattrs as usize).await?;
        let mut names = Vec::from_iter(found.into_iter().map(|(key, _)| Name::from(&key[prefix.len()..])));
        names.extend(inode.attr.acls.access.then(|| Name::from(ACCESS_XATTR)));
        names.extend(inode.attr.acls.default.then(|| Name::from(DEFAULT_XATTR)));
        Ok(names)
    }

    pub(super) async fn set_xattr(
        &mut self,
        id: InodeId,
        name: &[u8],
        value: Option<&ByteBuf>,
        must_exist: Option<bool>,
    ) -> Result<()> {
        if let Some(xattr) = FolderXattr::of(name) {
            return self.set_folder_quota(id, xattr, value).await;
        }
        let mut inode = self.inode(id).await?;
        match name {
            ACCESS_XATTR => inode.set_acl(AclKind::Access, value)?,
            DEFAULT_XATTR => inode.set_acl(AclKind::Default, value)?,
            STRIPE_COUNT => inode.attr.striping.0 = parse_striping(value, parse_stripe_count)?,
            STRIPE_SIZE => inode.attr.striping.1 = parse_striping(value, parse_stripe_size)?,
            _ if name.starts_with(RESERVED) => return errno(libc::EINVAL),
            _ if name.is_empty() || name.len() > MAX_NAME_BYTES => return errno(libc::ERANGE),
            _ => self.store_xattr(&mut inode, name, value, must_exist).await?,
        }
        inode.attr.changed = self.now;
        self.save(&inode);
        Ok(())
    }

    /// Stores or removes an ordinary extended attribute. The caller saves the inode.
    async fn store_xattr(
        &mut self,
        inode: &mut Inode,
        name: &[u8],
        value: Option<&ByteBuf>,
        must_exist: Option<bool>,
    ) -> Result<()> {
        let key = self.xattr_key(inode.attr.id, name);
        let exists = self.store.get::<ByteBuf>(&key).await?.is_some();
        if !exists && (value.is_none() || must_exist == Some(true)) {
            return errno(libc::ENODATA);
        }
        if exists && must_exist == Some(false) {
            return errno(libc::EEXIST);
        }
        let Some(value) = value else {
            self.store.delete(key);
            inode.xattrs -= 1;
            return Ok(());
        };

        if value.len() > MAX_XATTR_BYTES {
            return errno(libc::E2BIG);
        }
        let count = inode.xattrs + u32::from(!exists);
        let is_one_too_many = !exists && count > MAX_XATTRS;
        if is_one_too_many || (value.len() > SMALL_XATTR_BYTES && count > FEW_XATTRS) {
            return errno(libc::ENOSPC);
        }
        self.check_room()?;
        self.store.put(key, value);
        inode.xattrs = count;
        Ok(())
    }
}
