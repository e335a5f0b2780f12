//! The operations that the volume's owner carries out whole.

use std::sync::Arc;

use millrace_core::ids::InodeId;
use millrace_meta::{
    inode::{Attr, Name},
    protocol::{Changes, Listing, Mutation, Query, RenameMode},
};

use super::{Context, FileSystem};
use crate::error::Result;

impl FileSystem {
    pub async fn lookup(&self, context: &mut Context, parent: InodeId, name: &[u8]) -> Result<Attr> {
        Ok(self.observe(self.query(context, Query::Lookup { parent, name: Name::from(name) }).await?))
    }

    pub async fn attr(&self, context: &mut Context, inode: InodeId) -> Result<Attr> {
        Ok(self.observe(self.query(context, Query::GetAttr(inode)).await?))
    }

    pub async fn read_link(&self, inode: InodeId) -> Result<Name> {
        self.query(&mut Context::default(), Query::ReadLink(inode)).await
    }

    pub async fn list(&self, directory: InodeId, after: u64, limit: u32) -> Result<Listing> {
        self.query(&mut Context::default(), Query::List { directory, after, limit, with_attrs: false }).await
    }

    pub async fn list_with_attrs(
        &self,
        context: &mut Context,
        directory: InodeId,
        after: u64,
        limit: u32,
    ) -> Result<Listing> {
        let mut listing: Listing =
            self.query(context, Query::List { directory, after, limit, with_attrs: true }).await?;
        listing.attrs.iter_mut().for_each(|attr| *attr = self.observe(*attr));
        Ok(listing)
    }

    /// `mode` includes the type. `device` is for device nodes, and `target` for symbolic links.
    pub async fn create(
        &self,
        context: &mut Context,
        (parent, name): (InodeId, &[u8]),
        (mode, uid, gid): (u32, u32, u32),
        device: u32,
        target: Option<Name>,
    ) -> Result<Attr> {
        self.mutate(
            context,
            Mutation::Create { parent, name: Name::from(name), mode, uid, gid, device, target },
        )
        .await
    }

    pub async fn link(
        &self,
        context: &mut Context,
        inode: InodeId,
        parent: InodeId,
        name: &[u8],
    ) -> Result<Attr> {
        Ok(self
            .observe(self.mutate(context, Mutation::Link { inode, parent, name: Name::from(name) }).await?))
    }

    pub async fn remove(
        &self,
        context: &mut Context,
        parent: InodeId,
        name: &[u8],
        directory: bool,
    ) -> Result<()> {
        self.mutate(context, Mutation::Remove { parent, name: Name::from(name), directory }).await
    }

    pub async fn rename(
        &self,
        context: &mut Context,
        from: (InodeId, &[u8]),
        to: (InodeId, &[u8]),
        mode: RenameMode,
    ) -> Result<()> {
        let (name, new_name) = (Name::from(from.1), Name::from(to.1));
        self.mutate(context, Mutation::Rename { parent: from.0, name, new_parent: to.0, new_name, mode })
            .await
    }

    /// Orders this client's buffered writes before what follows. Their failure is their handles' to report.
    async fn settle(self: &Arc<Self>, inode: InodeId) {
        if let Some(file) = self.file(inode) {
            let _ = self.flush(&file).await;
        }
    }

    /// `handle` is the one through which the change is made, if any; it must still be valid.
    pub async fn set_attr(
        self: &Arc<Self>,
        context: &mut Context,
        inode: InodeId,
        handle: Option<u64>,
        changes: Changes,
    ) -> Result<Attr> {
        let session = match handle.filter(|_| changes.size.is_some()) {
            Some(handle) => self.handle(handle)?.file.session.clone(),
            None => self.session().await?,
        };
        self.settle(inode).await;
        Ok(self.changed(session.mutate(context, Mutation::SetAttr(inode, changes)).await?))
    }

    pub async fn allocate(
        self: &Arc<Self>,
        context: &mut Context,
        handle: u64,
        (offset, len): (u64, u64),
        punch: bool,
        keep_size: bool,
    ) -> Result<()> {
        self.sync(handle).await?;
        let file = self.handle(handle)?.file.clone();
        self.changed(
            file.session
                .mutate(context, Mutation::Allocate { inode: file.inode, offset, len, punch, keep_size })
                .await?,
        );
        Ok(())
    }

    /// Copies by sharing blobs, and returns how much, which may be less than `len`.
    pub async fn copy(
        self: &Arc<Self>,
        context: &mut Context,
        (from, source_offset): (u64, u64),
        (to, offset): (u64, u64),
        len: u64,
    ) -> Result<u64> {
        let (source, file) = (self.handle(from)?.file.inode, self.handle(to)?.file.clone());
        self.settle(source).await;
        self.sync(to).await?;
        let (copied, attr) = file
            .session
            .mutate(context, Mutation::Copy { source, source_offset, inode: file.inode, offset, len })
            .await?;
        self.changed(attr);
        Ok(copied)
    }

    pub async fn get_xattr(&self, inode: InodeId, name: &[u8]) -> Result<Name> {
        self.query(&mut Context::default(), Query::GetXattr { inode, name: Name::from(name) }).await
    }

    pub async fn list_xattrs(&self, inode: InodeId) -> Result<Vec<Name>> {
        self.query(&mut Context::default(), Query::ListXattrs(inode)).await
    }

    pub async fn set_xattr(
        &self,
        context: &mut Context,
        inode: InodeId,
        name: &[u8],
        value: Option<Name>,
        must_exist: Option<bool>,
    ) -> Result<()> {
        self.mutate(context, Mutation::SetXattr { inode, name: Name::from(name), value, must_exist }).await
    }
}
