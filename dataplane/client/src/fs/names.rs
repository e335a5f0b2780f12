//! Names and directories. The volume's owner carries out each of these operations whole.

use millrace_core::ids::InodeId;
use millrace_protocol::{
    inode::{Attr, Entry, Name, cookie},
    metadata::{DirectoryName, Listing, Mutation, NewInode, Query, RenameMode},
};

use super::{Context, FileSystem};
use crate::error::{Error, Result};

impl FileSystem {
    pub async fn lookup(&self, context: &mut Context, parent: InodeId, name: &[u8]) -> Result<Attr> {
        // The kernel asks for these two when a file is opened by handle.
        let inode = match name {
            b"." => parent,
            b".." => self.list(parent, 0, 1).await?.parent,
            _ => {
                let query = Query::Lookup { parent, name: Name::from(name) };
                return Ok(self.show(self.query(context, query).await?));
            }
        };
        let attr = self.attr(context, inode).await?;
        if attr.links > 0 { Ok(attr) } else { Err(Error::from_errno(libc::ESTALE)) }
    }

    pub async fn attr(&self, context: &mut Context, inode: InodeId) -> Result<Attr> {
        match self.query(context, Query::GetAttr(inode)).await {
            Ok(attr) => {
                self.drop_if_grown(&attr).await?;
                Ok(self.show(attr))
            }
            Err(error) => self.removed_directory(inode, &error).ok_or(error),
        }
    }

    /// The directory as it would be on a local disk, if this is the error for one that has been removed.
    fn removed_directory(&self, inode: InodeId, error: &Error) -> Option<Attr> {
        let last = self.table.lock().directories.get(&inode).copied();
        last.filter(|_| error.errno() == libc::ESTALE).map(|last| Attr { links: 0, size: 0, ..last })
    }

    /// Turns the error for a directory that has been removed into the one that a local disk gives.
    pub(super) fn or_removed<T>(&self, inode: InodeId, outcome: Result<T>) -> Result<T> {
        outcome.map_err(|error| {
            self.removed_directory(inode, &error).map_or(error, |_| Error::from_errno(libc::ENOENT))
        })
    }

    pub async fn read_link(&self, inode: InodeId) -> Result<Name> {
        self.query(&mut Context::default(), Query::ReadLink(inode)).await
    }

    pub async fn list(&self, directory: InodeId, after: u64, limit: u32) -> Result<Listing> {
        self.query(&mut Context::default(), Query::List { directory, after, limit, with_attrs: false }).await
    }

    /// A page of a directory's entries in the order of their names' bytes, from `from` on. The first such listing of a
    /// large directory builds its index, which takes about as long as reading and writing all of its entries.
    pub async fn list_by_name(
        &self,
        directory: InodeId,
        from: &[u8],
        limit: u32,
        with_attrs: bool,
    ) -> Result<Listing> {
        let query = Query::ListByName { directory, from: Name::from(from), limit, with_attrs };
        loop {
            match self.query::<Listing>(&mut Context::default(), query.clone()).await {
                Err(error) if error.errno() == libc::EINPROGRESS => {}
                Ok(listing) => {
                    let attrs = listing.attrs.into_iter().map(|attr| self.show(attr)).collect();
                    return Ok(Listing { attrs, ..listing });
                }
                refused => return refused,
            }
        }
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
        for attr in &mut listing.attrs {
            *attr = self.show(*attr);
        }
        Ok(listing)
    }

    /// Notes the entries that a program has been given, so that a walk of a tree can be fetched ahead.
    pub fn note_listed(&self, directory: InodeId, after: u64, entries: &[Entry]) {
        let session = self.session.read().clone();
        session.note_listed(directory, after, entries);
    }

    /// Makes an inode and its name. The mode includes the type. `device` is for device nodes, and `target` for symbolic
    /// links.
    pub async fn create(
        &self,
        context: &mut Context,
        DirectoryName { parent, name }: DirectoryName<'_>,
        new: NewInode,
        device: u32,
        target: Option<Name>,
    ) -> Result<Attr> {
        let NewInode { mode, uid, gid, umask } = new;
        let create =
            Mutation::Create { parent, name: Name::from(name), mode, uid, gid, device, target, umask };
        Ok(self.observe(self.mutate(context, create).await?))
    }

    pub async fn link(
        &self,
        context: &mut Context,
        inode: InodeId,
        parent: InodeId,
        name: &[u8],
    ) -> Result<Attr> {
        Ok(self.show(self.mutate(context, Mutation::Link { inode, parent, name: Name::from(name) }).await?))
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
        from: DirectoryName<'_>,
        to: DirectoryName<'_>,
        mode: RenameMode,
    ) -> Result<()> {
        let name = Name::from(from.name);
        let new_name = Name::from(to.name);
        let rename = Mutation::Rename { parent: from.parent, name, new_parent: to.parent, new_name, mode };
        let session = self.session().await?;
        let _renaming = session.begin_rename(from, to).await;
        session.mutate(context, rename).await
    }

    /// Calls `visit` for each regular file at or beneath an inode.
    pub async fn walk(&self, top: InodeId, mut visit: impl FnMut(&Attr)) -> Result<()> {
        let context = &mut Context::default();
        let mut found = vec![self.attr(context, top).await?];
        let mut listings = Vec::new();
        loop {
            for file in found.iter().filter(|attr| attr.is_file()) {
                visit(file);
            }
            listings.extend(found.drain(..).filter(Attr::is_directory).map(|attr| (attr.id, 0)));
            let Some((directory, after)) = listings.pop() else { return Ok(()) };
            match self.list_with_attrs(context, directory, after, 1024).await {
                Err(error) if matches!(error.errno(), libc::ESTALE | libc::ENOENT) => {}
                listing => {
                    let Listing { entries, attrs, .. } = listing?;
                    if let Some(last) = entries.last() {
                        listings.push((directory, cookie(&last.name)));
                    }
                    found = attrs;
                }
            }
        }
    }
}
