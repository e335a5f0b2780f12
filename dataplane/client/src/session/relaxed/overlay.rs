//! What a mount knows of a volume that is delegated to it: every name and inode that it has changed, and those that it
//! fetched in order to decide a change.
//!
//! Nobody else changes the volume, so nothing here goes out of date, and nothing is removed until the delegation ends.
//! What the overlay lacks is therefore as the owner has had it all along. An answer from the owner fills a gap whenever
//! it arrives, and never replaces what is here.

use std::{
    collections::{BTreeMap, HashMap},
    ops::Bound,
};

use millrace_core::ids::InodeId;
use millrace_protocol::{
    error::{Result, errno},
    folder::FolderXattr,
    inode::{Attr, Entry, Name, cookie},
    metadata::{Listing, MAX_LISTED_ATTRS, Query, Reply},
    names::check_name,
};

/// With this many names and inodes, which take about 50 MiB, the delegation is ended so that the overlay can go.
const MAX_ITEMS: usize = 1 << 18;

/// A name, in the order of a listing.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct Place {
    cookie: u64,
    name: Name,
}

impl Place {
    fn of(name: &[u8]) -> Self {
        Self { cookie: cookie(name), name: Name::from(name) }
    }
}

struct Inode {
    attr: Attr,
    /// The sequence number of the last logged change to it, or zero.
    changed_by: u64,
}

#[derive(Default)]
struct Directory {
    /// `None` is a name that is known to be free. Every inode that is named here is in the overlay.
    names: BTreeMap<Place, Option<InodeId>>,
    /// Whether every other name is free.
    is_whole: bool,
    parent: Option<InodeId>,
    /// How many names have had to be fetched one at a time.
    misses: u64,
}

/// A name that a change gives to an inode or, with `None`, frees.
pub struct Naming {
    pub parent: InodeId,
    pub name: Name,
    pub inode: Option<InodeId>,
}

/// All that one change does to the overlay.
#[derive(Default)]
pub struct Effect {
    pub attrs: Vec<Attr>,
    pub namings: Vec<Naming>,
    pub created: Option<InodeId>,
    /// The target of the symbolic link that it creates.
    pub target: Option<Name>,
}

/// How a query is to be answered.
#[expect(clippy::large_enum_variant, reason = "it is matched at once, and a box would cost every call")]
pub enum Source {
    Overlay(Result<Reply>),
    /// By the owner, once the log has been applied up to this change.
    Owner {
        after: u64,
    },
}

pub struct Overlay {
    inodes: HashMap<InodeId, Inode>,
    directories: HashMap<InodeId, Directory>,
    targets: HashMap<InodeId, Name>,
    names: usize,
    /// The last inode that was made before the delegation, and the last that was made at all.
    last_old_inode: InodeId,
    last_inode: InodeId,
}

impl Overlay {
    pub fn new(last_inode: InodeId) -> Self {
        Self {
            inodes: HashMap::new(),
            directories: HashMap::new(),
            targets: HashMap::new(),
            names: 0,
            last_old_inode: last_inode,
            last_inode,
        }
    }

    pub fn is_full(&self) -> bool {
        self.inodes.len() + self.names >= MAX_ITEMS
    }

    pub fn next_inode(&self) -> InodeId {
        InodeId(self.last_inode.0 + 1)
    }

    /// Whether the inode was made under this delegation, so that no other mount has ever seen it.
    pub fn is_new(&self, inode: InodeId) -> bool {
        inode > self.last_old_inode
    }

    pub fn attr(&self, inode: InodeId) -> Option<Attr> {
        self.inodes.get(&inode).map(|inode| inode.attr)
    }

    /// The sequence number of the last logged change to the inode, or zero.
    pub fn changed_by(&self, inode: InodeId) -> u64 {
        self.inodes.get(&inode).map_or(0, |inode| inode.changed_by)
    }

    pub fn parent(&self, directory: InodeId) -> Option<InodeId> {
        self.directories.get(&directory)?.parent
    }

    /// Which inode has the name. The outer `None` means that this is not known.
    pub fn named(&self, parent: InodeId, name: &[u8]) -> Option<Option<InodeId>> {
        let directory = self.directories.get(&parent)?;
        directory.names.get(&Place::of(name)).copied().or(directory.is_whole.then_some(None))
    }

    /// Notes that a name is not known, and returns whether it is time to fetch its whole directory. That is so once the
    /// single names have cost as many round trips as the directory would.
    pub fn note_miss(&mut self, parent: InodeId) -> bool {
        let entries = self.attr(parent).map_or(u64::MAX, |attr| attr.size);
        let directory = self.directories.entry(parent).or_default();
        directory.misses += 1;
        entries <= directory.misses * u64::from(MAX_LISTED_ATTRS) && entries < MAX_ITEMS as u64 / 4
    }

    /// Takes the result of a change that the owner has carried out, with the log applied.
    pub fn replace(&mut self, attr: Attr) {
        self.inodes.insert(attr.id, Inode { attr, changed_by: 0 });
    }

    pub fn learn_attr(&mut self, attr: Attr) {
        self.inodes.entry(attr.id).or_insert(Inode { attr, changed_by: 0 });
    }

    pub fn learn_name(&mut self, parent: InodeId, name: &[u8], found: Option<Attr>) {
        if self.named(parent, name).is_none() {
            self.set_name(parent, name, found.map(|attr| attr.id));
            if let Some(attr) = found {
                self.learn_attr(attr);
                if attr.is_directory() {
                    self.learn_parent(attr.id, parent);
                }
            }
        }
    }

    pub fn learn_parent(&mut self, directory: InodeId, parent: InodeId) {
        self.directories.entry(directory).or_default().parent.get_or_insert(parent);
    }

    /// Notes that every page of the directory's listing has been learned.
    pub fn learn_whole(&mut self, directory: InodeId) {
        let directory = self.directories.entry(directory).or_default();
        self.names -= directory.names.len();
        directory.names.retain(|_, inode| inode.is_some());
        self.names += directory.names.len();
        directory.is_whole = true;
    }

    fn set_name(&mut self, parent: InodeId, name: &[u8], inode: Option<InodeId>) {
        let directory = self.directories.entry(parent).or_default();
        self.names -= directory.names.len();
        if inode.is_none() && directory.is_whole {
            directory.names.remove(&Place::of(name));
        } else {
            directory.names.insert(Place::of(name), inode);
        }
        self.names += directory.names.len();
    }

    /// Carries out the change that the log has as `sequence`.
    pub fn apply(&mut self, Effect { attrs, namings, created, target }: Effect, sequence: u64) {
        for attr in attrs {
            self.inodes.insert(attr.id, Inode { attr, changed_by: sequence });
        }
        for Naming { parent, name, inode } in namings {
            self.set_name(parent, &name, inode);
            if let Some(child) = inode.filter(|child| self.inodes[child].attr.is_directory()) {
                let directory = self.directories.entry(child).or_default();
                directory.parent = Some(parent);
                directory.is_whole |= created == Some(child);
            }
        }
        if let Some(inode) = created {
            debug_assert_eq!(inode, self.next_inode());
            self.last_inode = inode;
            self.targets.extend(target.map(|target| (inode, target)));
        }
    }

    /// Answers a query if it can. `last_change` is the sequence number at the end of the log.
    pub fn source(&self, query: &Query, last_change: u64) -> Source {
        let id = match *query {
            // A folder's size depends on changes anywhere beneath it.
            Query::GetXattr { ref name, .. } if FolderXattr::of(name).is_some() => {
                return Source::Owner { after: last_change };
            }
            Query::Lookup { parent: inode, .. }
            | Query::GetAttr(inode)
            | Query::ReadLink(inode)
            | Query::List { directory: inode, .. }
            | Query::Map { inode, .. }
            | Query::GetXattr { inode, .. }
            | Query::ListXattrs(inode)
            | Query::TestLock { inode, .. }
            | Query::Kept(inode) => inode,
            Query::Usage | Query::QuotasOver(_) | Query::ChangedSince { .. } | Query::ListByName { .. } => {
                return Source::Owner { after: last_change };
            }
        };
        let Some(Inode { attr, changed_by }) = self.inodes.get(&id) else {
            return Source::Owner { after: 0 };
        };
        let after_changes = Source::Owner { after: *changed_by };
        // Only the owner knows when an inode with no name has gone.
        if attr.links == 0 {
            return after_changes;
        }

        let reply = match *query {
            Query::Lookup { ref name, .. } if attr.is_directory() && check_name(name).is_ok() => {
                match self.named(id, name) {
                    Some(Some(found)) => Some(Ok(self.inodes[&found].attr.into())),
                    Some(None) => Some(errno(libc::ENOENT)),
                    None => return Source::Owner { after: 0 },
                }
            }
            Query::GetAttr(_) => Some(Ok((*attr).into())),
            Query::ReadLink(_) => self.targets.get(&id).map(|target| Ok(target.clone().into())),
            Query::List { after, limit, with_attrs, .. } => {
                self.list(id, after, limit, with_attrs).map(|listing| Ok(listing.into()))
            }
            _ => None,
        };
        reply.map_or(after_changes, Source::Overlay)
    }

    fn list(&self, id: InodeId, after: u64, limit: u32, with_attrs: bool) -> Option<Listing> {
        let directory = self.directories.get(&id).filter(|directory| directory.is_whole)?;
        let mut listing = Listing { parent: directory.parent?, entries: Vec::new(), attrs: Vec::new() };
        let first = Place { cookie: after.saturating_add(1), name: Name::new() };
        let names = directory.names.range((Bound::Included(first), Bound::Unbounded));
        for (Place { name, .. }, inode) in names.take(limit as usize) {
            let attr = self.inodes[&(*inode)?].attr;
            listing.entries.push(Entry { name: name.clone(), inode: attr.id, format: attr.format() });
            listing.attrs.extend(with_attrs.then_some(attr));
        }
        Some(listing)
    }

    /// Brings the attributes in an answer of the owner's up to date with the log.
    pub fn correct(&self, reply: &mut Reply) {
        let latest = |attr: &Attr| self.attr(attr.id).unwrap_or(*attr);
        match reply {
            Reply::Attr(attr) => *attr = latest(attr),
            Reply::Listing(listing) => listing.attrs = listing.attrs.iter().map(latest).collect(),
            // A page's attributes must be of the same bytes as its extents.
            Reply::Page(page) if latest(&page.attr).data_version == page.attr.data_version => {
                page.attr = latest(&page.attr);
            }
            _ => {}
        }
    }
}
