//! Names: creating, linking, removing, renaming and listing.

use millrace_core::ids::{InodeId, SessionId};
use millrace_protocol::{
    error::{Error, Result, errno},
    inode::{Attr, Entry, MAX_LINKS, MAX_NAME_BYTES},
    metadata::{Call, Listing, Mutation, Query, RenameMode},
};
use serde_bytes::ByteBuf;

use super::{Namespace, attributes::FEW_XATTRS};
use crate::{keys, records::Inode};

const MAX_LISTING: u32 = 4096;
const MAX_LISTED_ATTRS: u32 = 256;
const MAX_TARGET_BYTES: usize = 4095;
const FORMATS: [u32; 7] = [
    libc::S_IFREG,
    libc::S_IFDIR,
    libc::S_IFLNK,
    libc::S_IFIFO,
    libc::S_IFSOCK,
    libc::S_IFBLK,
    libc::S_IFCHR,
];

/// A directory and a name in it.
type Place<'a> = (InodeId, &'a [u8]);

impl Namespace {
    /// One that has been removed gives ENOENT, as on a local disk.
    async fn directory(&mut self, id: InodeId) -> Result<Inode> {
        match self.store.get::<Inode>(&self.keys.inode(id)).await? {
            Some(inode) if !inode.attr.is_directory() => errno(libc::ENOTDIR),
            Some(inode) if inode.attr.links > 0 => Ok(inode),
            _ => errno(libc::ENOENT),
        }
    }

    async fn find(&mut self, (parent, name): Place<'_>) -> Result<Option<Inode>> {
        if name.len() > MAX_NAME_BYTES {
            return errno(libc::ENAMETOOLONG);
        }
        if matches!(name, b"" | b"." | b"..") || name.contains(&b'/') || name.contains(&0) {
            return errno(libc::EINVAL);
        }
        self.directory(parent).await?;
        match self.store.get::<Entry>(&self.keys.entry(parent, name)).await? {
            Some(entry) => self.inode(entry.inode).await.map(Some),
            None => Ok(None),
        }
    }

    async fn existing(&mut self, place: Place<'_>) -> Result<Inode> {
        self.find(place).await?.ok_or(Error::Errno(libc::ENOENT))
    }

    async fn check_free(&mut self, place: Place<'_>) -> Result<()> {
        if self.find(place).await?.is_some() { errno(libc::EEXIST) } else { self.check_room() }
    }

    /// Gives `child` the name, and saves both it and the directory.
    async fn attach(&mut self, (parent, name): Place<'_>, child: &mut Inode) -> Result<()> {
        let mut directory = self.directory(parent).await?;
        directory.attr.size += 1;
        directory.attr.links = directory.attr.links.saturating_add(child.attr.is_directory().into());
        directory.attr.touch(self.now);
        self.save(&directory);
        child.parent = child.parent.and(Some(parent));
        child.attr.changed = self.now;
        self.save(child);
        let entry = Entry { name: ByteBuf::from(name), inode: child.attr.id, format: child.attr.format() };
        self.store.put(self.keys.entry(parent, name), &entry);
        Ok(())
    }

    async fn detach(&mut self, (parent, name): Place<'_>, child: &Inode) -> Result<()> {
        let mut directory = self.directory(parent).await?;
        directory.attr.size -= 1;
        directory.attr.links -= u32::from(child.attr.is_directory());
        directory.attr.touch(self.now);
        self.save(&directory);
        self.store.delete(self.keys.entry(parent, name));
        Ok(())
    }

    /// Accounts for a name that `inode` has lost. It must be an operation's last step, since an orphan is
    /// also noted in memory, which is not rolled back.
    async fn unlinked(&mut self, mut inode: Inode) -> Result<()> {
        inode.attr.links = if inode.attr.is_directory() { 0 } else { inode.attr.links - 1 };
        inode.attr.changed = self.now;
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

    fn add_orphan(&mut self, id: InodeId) {
        self.store.put(keys::with(&self.keys.orphans(), id.0), &id);
        self.sessions.add_orphan(id);
    }

    /// Removes as many of an inode's extended attributes as one step may. The caller saves the inode.
    pub(super) async fn erase_xattrs(&mut self, inode: &mut Inode) -> Result<()> {
        let count = inode.xattrs.min(FEW_XATTRS);
        if count > 0 {
            let range = keys::under(&self.keys.xattrs(inode.attr.id));
            for (key, _) in self.store.scan::<ByteBuf>(range, count as usize).await? {
                self.store.delete(key);
            }
        }
        inode.xattrs -= count;
        Ok(())
    }

    /// Removes an inode that has no names, no extents and few extended attributes.
    pub(super) async fn erase(&mut self, inode: &mut Inode) -> Result<()> {
        let id = inode.attr.id;
        self.erase_xattrs(inode).await?;
        self.store.delete(self.keys.locks(id));
        self.store.delete(self.keys.inode(id));
        self.update_totals(|totals| totals.usage.inodes -= 1).await.map(drop)
    }

    /// Reads the names that these calls will look up, and then their inodes, in two round trips for all of them.
    pub async fn anticipate(&mut self, calls: impl Iterator<Item = &Call>) -> Result<()> {
        let entry = |call: &Call| match call {
            Call::Query(_, Query::Lookup { parent, name })
            | Call::Mutate(
                ..,
                Mutation::Create { parent, name, .. }
                | Mutation::Remove { parent, name, .. }
                | Mutation::Rename { parent, name, .. },
            ) if name.len() <= MAX_NAME_BYTES => Some(self.keys.entry(*parent, name)),
            _ => None,
        };
        let entries: Vec<_> = calls.filter_map(entry).collect();
        let mut inodes = Vec::new();
        if entries.len() < 2 {
            return Ok(());
        }
        self.store.prefetch(entries.clone()).await?;
        for key in &entries {
            // A damaged entry is for its own call to report.
            inodes.extend(
                self.store.get::<Entry>(key).await.ok().flatten().map(|entry| self.keys.inode(entry.inode)),
            );
        }
        self.store.prefetch(inodes).await
    }

    pub(super) async fn lookup(&mut self, parent: InodeId, name: &[u8]) -> Result<Attr> {
        Ok(self.existing((parent, name)).await?.attr)
    }

    pub(super) async fn list(
        &mut self,
        id: InodeId,
        after: u64,
        limit: u32,
        with_attrs: bool,
    ) -> Result<Listing> {
        let parent = self.directory(id).await?.parent.unwrap_or(id);
        let range = keys::from(&self.keys.entries(id), after.saturating_add(1));
        let limit = limit.min(if with_attrs { MAX_LISTED_ATTRS } else { MAX_LISTING });
        let entries: Vec<Entry> =
            self.store.scan(range, limit as usize).await?.into_iter().map(|(_, entry)| entry).collect();
        let wanted = || entries.iter().filter(|_| with_attrs).map(|entry| entry.inode);
        self.store.prefetch(wanted().map(|inode| self.keys.inode(inode)).collect()).await?;
        let mut attrs = Vec::new();
        for inode in wanted() {
            attrs.push(self.inode(inode).await?.attr);
        }
        Ok(Listing { parent, entries, attrs })
    }

    pub(super) async fn create(
        &mut self,
        parent: InodeId,
        name: &[u8],
        (mode, uid, gid): (u32, u32, u32),
        device: u32,
        target: Option<ByteBuf>,
    ) -> Result<Attr> {
        let format = mode & libc::S_IFMT;
        if !FORMATS.contains(&format) || (format == libc::S_IFLNK) != target.is_some() {
            return errno(libc::EINVAL);
        }
        let size = target.as_ref().map_or(0, |target| target.len());
        if size > MAX_TARGET_BYTES {
            return errno(libc::ENAMETOOLONG);
        }
        self.check_free((parent, name)).await?;
        let attr = Attr { device, size: size as u64, ..self.new_attr(parent, mode, uid, gid).await? };
        let mut inode = Inode { target, ..Inode::new(attr, parent) };
        self.attach((parent, name), &mut inode).await?;
        Ok(inode.attr)
    }

    pub(super) async fn create_nameless(
        &mut self,
        parent: InodeId,
        permissions: u32,
        uid: u32,
        gid: u32,
    ) -> Result<Attr> {
        self.check_room()?;
        let mode = libc::S_IFREG | (permissions & 0o7777);
        let attr = Attr { links: 0, ..self.new_attr(parent, mode, uid, gid).await? };
        self.save(&Inode::new(attr, parent));
        self.add_orphan(attr.id);
        Ok(attr)
    }

    /// Numbers a new inode, and gives it what it inherits from its directory.
    async fn new_attr(&mut self, parent: InodeId, mode: u32, uid: u32, gid: u32) -> Result<Attr> {
        let directory = self.directory(parent).await?.attr;
        let totals = self
            .update_totals(|totals| {
                totals.last_inode += 1;
                totals.usage.inodes += 1;
            })
            .await?;
        let mut attr =
            Attr::new(InodeId(totals.last_inode), mode & (libc::S_IFMT | 0o7777), uid, gid, self.now);
        attr.striping = directory.striping;
        if directory.mode & libc::S_ISGID != 0 {
            attr.gid = directory.gid;
            attr.mode |= if attr.is_directory() { libc::S_ISGID } else { 0 };
        }
        Ok(attr)
    }

    /// A file with no name can get one while it is kept for the session. Only the kernel knows if it came from `O_TMPFILE`.
    pub(super) async fn link(
        &mut self,
        session: SessionId,
        id: InodeId,
        parent: InodeId,
        name: &[u8],
    ) -> Result<Attr> {
        let mut inode = self.inode(id).await?;
        match inode.attr.links {
            _ if inode.attr.is_directory() => return errno(libc::EPERM),
            0 if !self.sessions.keeps(session, id) => return errno(libc::ENOENT),
            MAX_LINKS.. => return errno(libc::EMLINK),
            _ => inode.attr.links += 1,
        }
        self.check_free((parent, name)).await?;
        self.attach((parent, name), &mut inode).await?;
        if inode.attr.links == 1 {
            self.store.delete(keys::with(&self.keys.orphans(), id.0));
            self.sessions.remove_orphan(id);
        }
        Ok(inode.attr)
    }

    pub(super) async fn remove(&mut self, parent: InodeId, name: &[u8], directory: bool) -> Result<()> {
        let inode = self.existing((parent, name)).await?;
        check_removable(&inode.attr, directory)?;
        self.detach((parent, name), &inode).await?;
        self.unlinked(inode).await
    }

    pub(super) async fn rename(&mut self, from: Place<'_>, to: Place<'_>, mode: RenameMode) -> Result<()> {
        let mut moved = self.existing(from).await?;
        let other = self.find(to).await?;
        match (&other, mode) {
            (Some(_), RenameMode::NoReplace) => return errno(libc::EEXIST),
            (None, RenameMode::Exchange) => return errno(libc::ENOENT),
            (Some(other), _) if other.attr.id == moved.attr.id => return Ok(()),
            _ => self.check_outside(&moved.attr, to.0).await?,
        }
        self.detach(from, &moved).await?;
        let Some(mut other) = other else { return self.attach(to, &mut moved).await };
        if mode == RenameMode::Exchange {
            self.check_outside(&other.attr, from.0).await?;
        } else {
            check_removable(&other.attr, moved.attr.is_directory())?;
        }
        self.detach(to, &other).await?;
        self.attach(to, &mut moved).await?;
        if mode == RenameMode::Exchange {
            self.attach(from, &mut other).await
        } else {
            self.unlinked(other).await
        }
    }

    /// Each kernel checks this too, but only the owner sees the renames of all of them.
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

fn check_removable(attr: &Attr, as_directory: bool) -> Result<()> {
    match (attr.is_directory(), as_directory) {
        (true, false) => errno(libc::EISDIR),
        (false, true) => errno(libc::ENOTDIR),
        (true, true) if attr.size > 0 => errno(libc::ENOTEMPTY),
        _ => Ok(()),
    }
}
