//! Deciding a change from the overlay, exactly as the volume's owner will when the log reaches it.
//!
//! The steps are those of the metadata crate's `namespace::directories`, and both take their rules from
//! [`millrace_protocol::names`]. A test runs the same random calls on a relaxed and a strict volume, and compares every
//! result. What is rare, such as a malformed name, is not decided here at all.

use millrace_core::ids::InodeId;
use millrace_protocol::{
    inode::{Attr, MAX_FILE_BYTES, MAX_LINKS, Name, Time},
    metadata::{Changes, DirectoryName, Mutation, NewInode, RenameMode, Reply},
    names::{check_name, initial_size},
};

use super::overlay::{Effect, Naming, Overlay};

/// Something that must be fetched from the owner before a change can be decided.
pub enum Gap {
    Attr(InodeId),
    Name { parent: InodeId, name: Name },
    Parent(InodeId),
}

/// Why a change is not to be logged now.
pub enum Obstacle {
    Unknown(Gap),
    /// It fails with this errno.
    Refused(i32),
    /// Only the owner can decide it.
    Undecidable,
}

type Decided<T> = Result<T, Obstacle>;

/// A change that will succeed.
pub struct Decision {
    pub effect: Effect,
    pub reply: Reply,
}

/// Whether a mutation is of a kind that can be logged.
pub fn is_loggable(mutation: &Mutation) -> bool {
    matches!(
        mutation,
        Mutation::Create { .. }
            | Mutation::CreateNameless { .. }
            | Mutation::Link { .. }
            | Mutation::Remove { .. }
            | Mutation::Rename { .. }
            | Mutation::SetAttr(_, Changes { size: None, .. })
    )
}

pub fn decide(overlay: &Overlay, mutation: &Mutation, now: Time) -> Decided<Decision> {
    let mut draft = Draft { overlay, now, effect: Effect::default() };
    let reply = match *mutation {
        Mutation::Create { parent, ref name, mode, uid, gid, device, ref target, umask } => draft
            .create(
                DirectoryName { parent, name },
                NewInode { mode, uid, gid, umask },
                device,
                target.clone(),
            )?
            .into(),
        Mutation::CreateNameless { parent, new } => {
            let attr = Attr { links: 0, ..draft.new_attr(parent, new.as_file())? };
            draft.save(attr).into()
        }
        Mutation::Link { inode, parent, ref name } => {
            draft.link(inode, DirectoryName { parent, name })?.into()
        }
        Mutation::Remove { parent, ref name, directory } => {
            draft.remove(DirectoryName { parent, name }, directory).map(Reply::from)?
        }
        Mutation::Rename { parent, ref name, new_parent, ref new_name, mode } => {
            let to = DirectoryName { parent: new_parent, name: new_name };
            draft.rename(DirectoryName { parent, name }, to, mode).map(Reply::from)?
        }
        Mutation::SetAttr(inode, changes) if changes.size.is_none() => draft.set_attr(inode, changes)?.into(),
        _ => return Err(Obstacle::Undecidable),
    };
    Ok(Decision { effect: draft.effect, reply })
}

/// A file's attributes once `len` bytes have been added at `offset`, or with `None` wherever it ends. The write can be
/// logged only if it carries on from the end of a file that no other mount can have open.
pub fn extend(overlay: &Overlay, inode: InodeId, offset: Option<u64>, len: u64, now: Time) -> Option<Attr> {
    let mut attr = overlay.attr(inode).filter(|attr| attr.is_file() && attr.links > 0)?;
    if !overlay.is_new(inode) || offset.is_some_and(|offset| offset != attr.size) {
        return None;
    }
    attr.size = attr.size.checked_add(len).filter(|end| *end <= MAX_FILE_BYTES)?;
    attr.stored_bytes += len;
    attr.extents += 1;
    attr.data_version += 1;
    attr.touch(now);
    Some(attr)
}

fn refuse<T>(errno: i32) -> Decided<T> {
    Err(Obstacle::Refused(errno))
}

/// A change that is being worked out, and has not touched the overlay.
struct Draft<'a> {
    overlay: &'a Overlay,
    now: Time,
    effect: Effect,
}

impl Draft<'_> {
    fn attr(&self, id: InodeId) -> Decided<Attr> {
        let changed = self.effect.attrs.iter().find(|attr| attr.id == id).copied();
        changed.or_else(|| self.overlay.attr(id)).ok_or(Obstacle::Unknown(Gap::Attr(id)))
    }

    /// An inode that has a name. One that has none may be reclaimed before the log arrives.
    fn linked(&self, id: InodeId) -> Decided<Attr> {
        let attr = self.attr(id)?;
        if attr.links > 0 { Ok(attr) } else { Err(Obstacle::Undecidable) }
    }

    fn save(&mut self, attr: Attr) -> Attr {
        self.effect.attrs.retain(|other| other.id != attr.id);
        self.effect.attrs.push(attr);
        attr
    }

    fn directory(&self, id: InodeId) -> Decided<Attr> {
        match self.attr(id)? {
            attr if !attr.is_directory() && attr.links == 0 => Err(Obstacle::Undecidable),
            attr if !attr.is_directory() => refuse(libc::ENOTDIR),
            attr if attr.links == 0 => refuse(libc::ENOENT),
            attr => Ok(attr),
        }
    }

    fn find(&self, DirectoryName { parent, name }: DirectoryName<'_>) -> Decided<Option<Attr>> {
        check_name(name).map_err(|_| Obstacle::Undecidable)?;
        self.directory(parent)?;
        let gap = || Obstacle::Unknown(Gap::Name { parent, name: Name::from(name) });
        self.overlay.named(parent, name).ok_or_else(gap)?.map(|inode| self.attr(inode)).transpose()
    }

    fn existing(&self, at: DirectoryName<'_>) -> Decided<Attr> {
        self.find(at)?.ok_or(Obstacle::Refused(libc::ENOENT))
    }

    fn check_free(&self, at: DirectoryName<'_>) -> Decided<()> {
        if self.find(at)?.is_some() { refuse(libc::EEXIST) } else { Ok(()) }
    }

    fn attach(&mut self, DirectoryName { parent, name }: DirectoryName<'_>, child: Attr) -> Decided<Attr> {
        let mut directory = self.directory(parent)?;
        directory.add_entry(&child, self.now);
        self.save(directory);
        self.effect.namings.push(Naming { parent, name: Name::from(name), inode: Some(child.id) });
        Ok(self.save(Attr { changed: self.now, ..child }))
    }

    fn detach(&mut self, DirectoryName { parent, name }: DirectoryName<'_>, child: &Attr) -> Decided<()> {
        let mut directory = self.directory(parent)?;
        directory.remove_entry(child, self.now);
        self.save(directory);
        self.effect.namings.push(Naming { parent, name: Name::from(name), inode: None });
        Ok(())
    }

    fn unlinked(&mut self, mut attr: Attr) {
        attr.lose_name(self.now);
        self.save(attr);
    }

    fn new_attr(&mut self, parent: InodeId, new: NewInode) -> Decided<Attr> {
        let directory = self.directory(parent)?;
        // Only the owner has the list that the new inode would inherit.
        if directory.acls.default {
            return Err(Obstacle::Undecidable);
        }
        let id = self.overlay.next_inode();
        self.effect.created = Some(id);
        Ok(directory.new_child(id, new, self.now))
    }

    fn create(
        &mut self,
        at: DirectoryName<'_>,
        new: NewInode,
        device: u32,
        target: Option<Name>,
    ) -> Decided<Attr> {
        let size = initial_size(new.mode, target.as_deref().map(Vec::as_slice))
            .map_err(|_| Obstacle::Undecidable)?;
        self.check_free(at)?;
        self.effect.target = target;
        let attr = Attr { device, size, ..self.new_attr(at.parent, new)? };
        self.attach(at, attr)
    }

    fn link(&mut self, id: InodeId, at: DirectoryName<'_>) -> Decided<Attr> {
        let attr = self.linked(id)?;
        if attr.is_directory() {
            return refuse(libc::EPERM);
        }
        if attr.links >= MAX_LINKS {
            return refuse(libc::EMLINK);
        }
        self.check_free(at)?;
        self.attach(at, Attr { links: attr.links + 1, ..attr })
    }

    fn remove(&mut self, at: DirectoryName<'_>, as_directory: bool) -> Decided<()> {
        let attr = self.existing(at)?;
        attr.check_removable(as_directory).map_err(Obstacle::Refused)?;
        self.detach(at, &attr)?;
        self.unlinked(attr);
        Ok(())
    }

    fn rename(&mut self, from: DirectoryName<'_>, to: DirectoryName<'_>, mode: RenameMode) -> Decided<()> {
        let moved = self.existing(from)?;
        let other = self.find(to)?;
        match (other, mode) {
            (Some(_), RenameMode::NoReplace) => return refuse(libc::EEXIST),
            (None, RenameMode::Exchange) => return refuse(libc::ENOENT),
            (Some(other), _) if other.id == moved.id => return Ok(()),
            _ => self.check_outside(&moved, to.parent)?,
        }

        self.detach(from, &moved)?;
        let Some(other) = other else { return self.attach(to, moved).map(drop) };
        if mode == RenameMode::Exchange {
            self.check_outside(&other, from.parent)?;
        } else {
            other.check_removable(moved.is_directory()).map_err(Obstacle::Refused)?;
        }
        self.detach(to, &other)?;
        self.attach(to, moved)?;
        if mode == RenameMode::Exchange {
            self.attach(from, other)?;
        } else {
            self.unlinked(other);
        }
        Ok(())
    }

    /// Refuses to move a directory into itself.
    fn check_outside(&self, moved: &Attr, mut destination: InodeId) -> Decided<()> {
        while moved.is_directory() && destination != InodeId::ROOT {
            if destination == moved.id {
                return refuse(libc::EINVAL);
            }
            destination =
                self.overlay.parent(destination).ok_or(Obstacle::Unknown(Gap::Parent(destination)))?;
        }
        Ok(())
    }

    fn set_attr(&mut self, id: InodeId, changes: Changes) -> Decided<Attr> {
        let mut attr = self.linked(id)?;
        changes.apply_to(&mut attr, self.now);
        Ok(self.save(attr))
    }
}
