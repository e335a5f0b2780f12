//! Names: creating, linking, removing, renaming and listing.

use millrace_core::ids::{InodeId, SessionId};
use millrace_protocol::{
    error::{Error, Result, errno},
    inode::{Attr, Entry, MAX_LINKS},
    metadata::{
        Binding, Child, DirectoryName, Listing, MAX_LISTED_ATTRS, MAX_LISTED_NAMES, NewInode, RenameMode,
        Reply,
    },
    names::{check_name, initial_size},
};
use serde_bytes::ByteBuf;

use super::{Namespace, attributes::FEW_XATTRS, territory::Territory};
use crate::{
    keys,
    records::{Inode, NameIndex},
};

/// The inodes that have a rename's two names.
pub(super) struct Renaming {
    pub moved: Inode,
    pub other: Option<Inode>,
}

impl Namespace {
    /// A directory that has not been removed. One that has gives ENOENT, as on a local disk.
    pub(super) async fn directory(&mut self, id: InodeId) -> Result<Inode> {
        match self.find_inode(id).await? {
            Some(inode) if !inode.attr.is_directory() => errno(libc::ENOTDIR),
            Some(inode) if inode.attr.links > 0 => Ok(inode),
            _ => errno(libc::ENOENT),
        }
    }

    /// Fails as `directory` does. A directory that exists both before and after the batch passes whatever else the
    /// batch does to it, so a lookup need not wait for the commit of another name in its directory.
    async fn check_directory(&mut self, id: InodeId) -> Result<()> {
        let had_read_batch = self.store.has_read_batch;
        self.directory(id).await?;
        if self.store.has_read_batch && self.store.is_committed(&self.keys.inode(id)) {
            self.store.has_read_batch = had_read_batch;
        }
        Ok(())
    }

    /// The entry of a name, if it has one. It fails if no inode could have that name.
    pub(super) async fn entry(
        &mut self,
        DirectoryName { parent, name }: DirectoryName<'_>,
    ) -> Result<Option<Entry>> {
        check_name(name).map_err(Error::Errno)?;
        self.check_directory(parent).await?;
        self.store.get(&self.keys.entry(parent, name)).await
    }

    /// The inode that has a name, if any has.
    async fn find(&mut self, at: DirectoryName<'_>) -> Result<Option<Inode>> {
        match self.entry(at).await? {
            Some(entry) => self.inode(entry.inode).await.map(Some),
            None => Ok(None),
        }
    }

    async fn existing(&mut self, at: DirectoryName<'_>) -> Result<Inode> {
        self.find(at).await?.ok_or(Error::Errno(libc::ENOENT))
    }

    pub(super) async fn check_absent(&mut self, at: DirectoryName<'_>) -> Result<()> {
        if self.entry(at).await?.is_some() { errno(libc::EEXIST) } else { Ok(()) }
    }

    async fn check_free(&mut self, at: DirectoryName<'_>) -> Result<()> {
        self.check_absent(at).await?;
        self.check_room()
    }

    fn note_binding(&mut self, DirectoryName { parent, name }: DirectoryName<'_>, child: Option<Child>) {
        if let Some(effects) = &mut self.effects {
            effects.bindings.push(Binding { parent, name: ByteBuf::from(name), child });
        }
    }

    /// Gives `child` the name, and saves both it and the directory.
    async fn attach(
        &mut self,
        DirectoryName { parent, name }: DirectoryName<'_>,
        child: &mut Inode,
    ) -> Result<()> {
        let mut directory = self.directory(parent).await?;
        if self.store.territory.division.is_wide(parent) {
            self.note_wide_change(parent, &child.attr, 1).await?;
        } else {
            directory.attr.add_entry(&child.attr, self.now);
            self.save(&directory);
        }

        if child.parent.is_some() {
            child.parent = Some(parent);
        }
        child.attr.changed = self.now;
        self.count_name(child, parent).await?;
        self.save(child);

        let entry = Entry { name: ByteBuf::from(name), inode: child.attr.id, format: child.attr.format() };
        self.store.put(self.keys.entry(parent, name), &entry);
        if directory.index != NameIndex::Absent {
            self.store.put(self.keys.indexed_name(parent, name), &entry);
        }
        self.note_binding(DirectoryName { parent, name }, Some(Child::from(&child.attr)));
        Ok(())
    }

    /// Takes the name from `child`, and saves the directory. The caller saves the child.
    async fn detach(
        &mut self,
        DirectoryName { parent, name }: DirectoryName<'_>,
        child: &mut Inode,
    ) -> Result<()> {
        self.uncount_name(child, parent).await?;
        let mut directory = self.directory(parent).await?;
        if self.store.territory.division.is_wide(parent) {
            self.note_wide_change(parent, &child.attr, -1).await?;
        } else {
            directory.attr.remove_entry(&child.attr, self.now);
            self.save(&directory);
        }
        self.store.delete(self.keys.entry(parent, name));
        if directory.index != NameIndex::Absent {
            self.store.delete(self.keys.indexed_name(parent, name));
        }
        self.note_binding(DirectoryName { parent, name }, None);
        Ok(())
    }

    /// Accounts for a name that `inode` has lost. It must be an operation's last step, since an orphan is
    /// also noted in memory, which is not rolled back.
    async fn unlinked(&mut self, mut inode: Inode) -> Result<()> {
        inode.attr.lose_name(self.now);
        // Anything else may have just been looked up, and be about to be opened or followed.
        if inode.attr.is_directory() && inode.xattrs <= FEW_XATTRS {
            return self.erase(&mut inode).await;
        }
        self.save(&inode);
        if inode.attr.links == 0 {
            self.add_orphan(inode.attr.id);
        }
        Ok(())
    }

    pub(super) async fn lookup(&mut self, parent: InodeId, name: &[u8]) -> Result<Reply> {
        let Entry { inode, format, .. } =
            self.entry(DirectoryName { parent, name }).await?.ok_or(Error::Errno(libc::ENOENT))?;
        if self.store.territory.has_attr(inode) {
            Ok(self.inode(inode).await?.attr.into())
        } else {
            Ok(Child { inode, format }.into())
        }
    }

    pub(super) async fn list(
        &mut self,
        id: InodeId,
        after: u64,
        limit: u32,
        with_attrs: bool,
    ) -> Result<Listing> {
        let parent = self.directory(id).await?.parent.unwrap_or(id);
        let prefix = self.keys.entries(id);
        let Territory { division, part } = &self.store.territory;
        let cookies = if division.is_wide(id) { division.cookies(*part) } else { 0..u64::MAX };
        let first = after.saturating_add(1).max(cookies.start);
        if first >= cookies.end {
            return Ok(Listing { parent, entries: Vec::new(), attrs: Vec::new() });
        }
        let range = keys::with(&prefix, first)..keys::with(&prefix, cookies.end);
        let limit = limit.min(if with_attrs { MAX_LISTED_ATTRS } else { MAX_LISTED_NAMES });
        let entries: Vec<Entry> =
            self.store.scan(range, limit as usize).await?.into_iter().map(|(_, entry)| entry).collect();
        let attrs = if with_attrs { self.attrs_of(&entries).await? } else { Vec::new() };
        Ok(Listing { parent, entries, attrs })
    }

    pub(super) async fn create(
        &mut self,
        at: DirectoryName<'_>,
        new: NewInode,
        device: u32,
        target: Option<ByteBuf>,
    ) -> Result<Attr> {
        let size = initial_size(new.mode, target.as_deref().map(Vec::as_slice)).map_err(Error::Errno)?;
        self.check_free(at).await?;
        let mut inode = Inode { target, ..self.new_inode(at.parent, new).await? };
        inode.attr.device = device;
        inode.attr.size = size;
        if inode.attr.is_directory() {
            self.check_depth(at.parent).await?;
        }
        self.attach(at, &mut inode).await?;
        self.check_folder_quotas().await?;
        Ok(inode.attr)
    }

    pub(super) async fn create_nameless(&mut self, parent: InodeId, new: NewInode) -> Result<Attr> {
        self.check_room()?;
        let mut inode = self.new_inode(parent, new.as_file()).await?;
        inode.attr.links = 0;
        self.save(&inode);
        self.add_orphan(inode.attr.id);
        Ok(inode.attr)
    }

    /// Numbers a new inode, and gives it what it inherits from its directory.
    async fn new_inode(&mut self, parent: InodeId, new: NewInode) -> Result<Inode> {
        let directory = self.directory(parent).await?;
        let totals = self
            .update_totals(|totals| {
                totals.last_inode += 1;
                totals.usage.inodes += 1;
            })
            .await?;
        let Territory { division, part } = &self.store.territory;
        let id = division.number(*part, totals.last_inode, new.mode & libc::S_IFMT == libc::S_IFDIR);
        self.store.note_unused(&self.keys.of(id));

        let mut inode = Inode::new(directory.attr.new_child(id, new, self.now), parent);
        inode.inherit_acls(&directory);
        Ok(inode)
    }

    /// Gives a file another name. A file with none can get one while it is kept for the session, since only the
    /// kernel knows if it came from `O_TMPFILE`.
    pub(super) async fn link(
        &mut self,
        session: SessionId,
        id: InodeId,
        at: DirectoryName<'_>,
    ) -> Result<Attr> {
        let mut inode = self.inode(id).await?;
        if inode.attr.is_directory() {
            return errno(libc::EPERM);
        }
        match inode.attr.links {
            0 if !self.sessions.orphans.keeps(session, id) => return errno(libc::ENOENT),
            MAX_LINKS.. => return errno(libc::EMLINK),
            _ => inode.attr.links += 1,
        }

        self.check_free(at).await?;
        self.attach(at, &mut inode).await?;
        self.check_folder_quotas().await?;
        if inode.attr.links == 1 {
            self.store.delete(self.keys.orphan(id));
            self.sessions.orphans.remove(id);
        }
        Ok(inode.attr)
    }

    /// The inode that has a name, provided that the name can be removed.
    pub(super) async fn removable(&mut self, at: DirectoryName<'_>, as_directory: bool) -> Result<Inode> {
        let inode = self.existing(at).await?;
        inode.attr.check_removable(as_directory).map_err(Error::Errno)?;
        Ok(inode)
    }

    pub(super) async fn remove(&mut self, at: DirectoryName<'_>, as_directory: bool) -> Result<()> {
        let mut inode = self.removable(at, as_directory).await?;
        self.detach(at, &mut inode).await?;
        self.unlinked(inode).await
    }

    /// The inodes that a rename would move, provided that it can be done. It is `None` if both names are of one inode.
    pub(super) async fn check_rename(
        &mut self,
        from: DirectoryName<'_>,
        to: DirectoryName<'_>,
        mode: RenameMode,
    ) -> Result<Option<Renaming>> {
        let moved = self.existing(from).await?;
        let other = self.find(to).await?;
        match (&other, mode) {
            (Some(_), RenameMode::NoReplace) => return errno(libc::EEXIST),
            (None, RenameMode::Exchange) => return errno(libc::ENOENT),
            (Some(other), _) if other.attr.id == moved.attr.id => return Ok(None),
            _ if from.parent == to.parent => {}
            _ => self.check_outside(&moved.attr, to.parent).await?,
        }
        match &other {
            Some(_) if mode == RenameMode::Exchange && from.parent == to.parent => {}
            Some(other) if mode == RenameMode::Exchange => {
                self.check_outside(&other.attr, from.parent).await?
            }
            Some(other) => other.attr.check_removable(moved.attr.is_directory()).map_err(Error::Errno)?,
            None => {}
        }
        Ok(Some(Renaming { moved, other }))
    }

    pub(super) async fn rename(
        &mut self,
        from: DirectoryName<'_>,
        to: DirectoryName<'_>,
        mode: RenameMode,
    ) -> Result<()> {
        let Some(Renaming { mut moved, other }) = self.check_rename(from, to, mode).await? else {
            return Ok(());
        };
        self.move_contents(&moved, from.parent, to.parent).await?;
        self.detach(from, &mut moved).await?;
        let Some(mut other) = other else {
            self.attach(to, &mut moved).await?;
            return self.check_folder_quotas().await;
        };

        self.detach(to, &mut other).await?;
        self.attach(to, &mut moved).await?;
        if mode == RenameMode::Exchange {
            self.move_contents(&other, to.parent, from.parent).await?;
            self.attach(from, &mut other).await?;
            return self.check_folder_quotas().await;
        }
        self.check_folder_quotas().await?;
        self.unlinked(other).await
    }

    /// Refuses to move a directory into itself. Each kernel checks this too, but only the owner sees the renames of
    /// all of them.
    async fn check_outside(&mut self, moved: &Attr, mut destination: InodeId) -> Result<()> {
        while moved.is_directory() && destination != InodeId::ROOT {
            if destination == moved.id {
                return errno(libc::EINVAL);
            }
            destination = self.directory(destination).await?.parent.unwrap_or(InodeId::ROOT);
        }
        Ok(())
    }
}
