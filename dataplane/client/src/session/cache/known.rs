//! The attributes, names and maps that a session has cache grants on.
//!
//! Answers and recalls can arrive in any order, so all that is kept has the owner's stamp. What is forgotten leaves a
//! *floor*, at or below which nothing more is taken in about that inode.

use std::{collections::HashMap, time::Duration};

use millrace_core::ids::InodeId;
use millrace_protocol::{
    error::{Error, Result, errno},
    inode::{Attr, FIRST_COOKIE, Name, cookie},
    metadata::{
        Binding, Child, Grant, Listing, MAX_GRANTED_EXTENTS, MAX_LISTED_ATTRS, MAX_LISTED_NAMES, Page, Query,
        Reply, Stamp, WholeMap,
    },
    names::check_name,
};
use tokio::time::Instant;

use super::directory::{Directory, END, Prefetch};

/// With more inodes or names than these, the older half is forgotten.
const MAX_INODES: usize = 1 << 16;
const MAX_NAMES: usize = 1 << 18;
/// A listing with attributes costs the owner about as much as this many single queries.
const MISSES_PER_PREFETCH: u32 = 4;
/// A larger directory would push out what it had itself brought.
const MAX_PREFETCHED_ENTRIES: u64 = MAX_INODES as u64 / 2;
/// Nothing is fetched ahead for this long after the cache was full, since it would be forgotten before it was used.
const CROWDED_FOR: Duration = Duration::from_secs(10);
/// The fewest names that a listing without attributes asks for.
const LISTED_NAMES: u32 = 1024;

#[derive(Default)]
struct Node {
    floor: Stamp,
    /// The stamp of the latest answer about the inode.
    latest: Stamp,
    /// With the stamp of the answer that gave them.
    attr: Option<(Stamp, Attr)>,
    /// It goes with `attr`.
    map: Option<Box<WholeMap>>,
    /// A directory in which it has a name, with the stamp of the answer that said so.
    parent: Option<(Stamp, InodeId)>,
    directory: Option<Box<Directory>>,
}

#[derive(Default)]
pub struct Known {
    /// Boxed, so that a growing table moves and wastes little.
    nodes: HashMap<InodeId, Box<Node>>,
    /// How many names the directories have in all.
    names: usize,
    /// The floor of every inode, which rises when some are forgotten for room.
    floor: Stamp,
    full_at: Option<Instant>,
}

/// Answering queries.
impl Known {
    pub fn attr(&self, inode: InodeId) -> Option<&Attr> {
        self.nodes.get(&inode)?.attr.as_ref().map(|(_, attr)| attr)
    }

    fn directory(&self, inode: InodeId) -> Option<&Directory> {
        self.nodes.get(&inode)?.directory.as_deref()
    }

    /// The inode that has a name, if any has. It is `None` if that is not known.
    pub fn find(&self, parent: InodeId, name: &[u8]) -> Option<Option<InodeId>> {
        // The owner has the errors for names that are not possible.
        let found = self.directory(parent).filter(|_| check_name(name).is_ok())?.find(name)?;
        Some(found.map(|child| child.inode))
    }

    /// What a name is known to lead to.
    pub fn child(&self, parent: InodeId, name: &[u8]) -> Option<Child> {
        self.directory(parent)?.find(name)?
    }

    pub fn answer(&self, query: &Query) -> Option<Result<Reply>> {
        Some(match *query {
            Query::GetAttr(inode) => Ok((*self.attr(inode)?).into()),
            Query::Lookup { parent, ref name } => match self.find(parent, name)? {
                Some(inode) => Ok((*self.attr(inode)?).into()),
                None => errno(libc::ENOENT),
            },
            Query::Map { inode, offset } => Ok(self.page(inode, offset)?.into()),
            Query::List { directory, after, limit, with_attrs } => {
                Ok(self.listing(directory, after, limit, with_attrs)?.into())
            }
            _ => return None,
        })
    }

    fn page(&self, inode: InodeId, offset: u64) -> Option<Page> {
        let attr = *self.attr(inode).filter(|attr| attr.is_file() && !attr.ownership.exists())?;
        let mut page = Page { attr, extents: Vec::new(), blobs: Vec::new(), end: u64::MAX };
        if attr.extents > 0 {
            let map = self.nodes.get(&inode)?.map.as_ref()?;
            page.extents.extend(map.extents.iter().filter(|extent| extent.end() > offset));
            let used =
                map.blobs.iter().filter(|blob| page.extents.iter().any(|extent| extent.blob == blob.id));
            page.blobs = used.cloned().collect();
        }
        Some(page)
    }

    /// A page of a listing. One with attributes stops before the first entry whose attributes are not known.
    fn listing(&self, inode: InodeId, after: u64, limit: u32, with_attrs: bool) -> Option<Listing> {
        let (_, parent) = self.nodes.get(&inode)?.parent?;
        let directory = self.directory(inode)?;
        let mut listing = Listing { parent, entries: Vec::new(), attrs: Vec::new() };
        for entry in directory.entries(after).take(limit as usize) {
            if with_attrs {
                let Some(attr) = self.attr(entry.inode) else {
                    return (!listing.entries.is_empty()).then_some(listing);
                };
                listing.attrs.push(*attr);
            }
            listing.entries.push(entry);
        }
        let is_enough =
            listing.entries.len() == limit as usize || (with_attrs && !listing.entries.is_empty());
        (is_enough || directory.is_whole()).then_some(listing)
    }
}

/// Fetching more than was asked for.
impl Known {
    /// A kernel lists a few dozen entries at a time, so more are fetched if they can be kept.
    pub fn widen(&self, mut query: Query) -> Query {
        if let Query::List { directory, after, limit, with_attrs } = &mut query
            && self.attr(*directory).is_some()
        {
            let known = self.directory(*directory);
            if !*with_attrs && known.is_none_or(|known| !known.is_listed_beyond(*after)) {
                *limit = LISTED_NAMES.max(*limit);
            } else if *with_attrs && known.is_none_or(|known| known.prefetch.reached <= *after) {
                *limit = MAX_LISTED_ATTRS.max(*limit);
            }
        }
        query
    }

    /// Counts a query that cannot be answered against its directory. After a few, it returns the directory's next
    /// listing, so the cost of fetching ahead stays in proportion to that of the queries.
    pub fn prefetch_for(&mut self, query: &Query, with_maps: bool) -> Option<Query> {
        let inode = match *query {
            Query::Lookup { parent, .. } => parent,
            Query::Map { inode, offset: 0 } if self.attr(inode)?.extents == 1 => {
                self.nodes.get(&inode)?.parent?.1
            }
            _ => return None,
        };
        let entries = self.attr(inode).filter(|attr| attr.is_directory())?.size;
        if entries > MAX_PREFETCHED_ENTRIES || self.full_at.is_some_and(|at| at.elapsed() < CROWDED_FOR) {
            return None;
        }

        let prefetch = &mut self.nodes.get_mut(&inode)?.directory.get_or_insert_default().prefetch;
        if with_maps && !prefetch.has_maps {
            *prefetch = Prefetch { reached: 0, has_maps: true, ..*prefetch };
        }
        prefetch.misses = prefetch.misses.saturating_add(1);
        if prefetch.reached == END || prefetch.misses < MISSES_PER_PREFETCH {
            return None;
        }
        prefetch.misses = 0;
        Some(Query::List {
            directory: inode,
            after: prefetch.reached,
            limit: MAX_LISTED_ATTRS,
            with_attrs: true,
        })
    }
}

/// Taking in answers and recalls.
impl Known {
    /// An inode's node, unless the answer has no grant on it or has been overtaken.
    fn node(&mut self, inode: InodeId, grant: &Grant) -> Option<&mut Node> {
        if grant.stamp <= self.floor || grant.withheld.contains(&inode) {
            return None;
        }
        let node: &mut Node = self.nodes.entry(inode).or_default();
        node.latest = node.latest.max(grant.stamp);
        (grant.stamp > node.floor).then_some(node)
    }

    fn set_attr(&mut self, attr: &Attr, grant: &Grant) {
        let Some(node) = self.node(attr.id, grant) else { return };
        if node.attr.is_some_and(|(stamp, _)| stamp > grant.stamp) {
            return;
        }
        node.map.take_if(|_| node.attr.is_none_or(|(_, known)| known != *attr));
        node.attr = Some((grant.stamp, *attr));
        if attr.is_directory() && attr.size == 0 {
            node.directory.get_or_insert_default().note_listed(0, END);
        }
    }

    /// Keeps a map, if the attributes that came with it are the ones that are kept.
    fn set_map(&mut self, map: WholeMap, grant: &Grant) {
        if let Some(node) = self.node(map.inode, grant)
            && node.attr.is_some_and(|(stamp, _)| stamp == grant.stamp)
        {
            node.map = Some(Box::new(map));
        }
    }

    fn set_parent(&mut self, inode: InodeId, parent: InodeId, grant: &Grant) {
        if let Some(node) = self.node(inode, grant)
            && node.parent.is_none_or(|(stamp, _)| stamp <= grant.stamp)
        {
            node.parent = Some((grant.stamp, parent));
        }
    }

    fn bind(&mut self, parent: InodeId, name: &Name, child: Option<Child>, grant: &Grant) {
        let Some(node) = self.node(parent, grant) else { return };
        let directory = node.directory.get_or_insert_default();
        let before = directory.len();
        directory.bind(name, child, grant.stamp);
        let added = directory.len() - before;
        self.names += added;
    }

    /// Takes in the reply to a query.
    pub fn learn(&mut self, query: &Query, with_maps: bool, reply: &Result<Reply>, grant: &Grant) {
        match (query, reply) {
            (Query::GetAttr(_), Ok(Reply::Attr(attr))) => self.set_attr(attr, grant),
            (Query::Lookup { parent, name }, Ok(Reply::Attr(attr))) => {
                self.bind(*parent, name, Some(attr.into()), grant);
                self.set_attr(attr, grant);
                self.set_parent(attr.id, *parent, grant);
            }
            (Query::Lookup { parent, name }, Ok(Reply::Child(child))) => {
                self.bind(*parent, name, Some(*child), grant)
            }
            (Query::Lookup { parent, name }, Err(Error::Errno(libc::ENOENT))) => {
                self.bind(*parent, name, None, grant)
            }
            (&Query::Map { inode, offset }, Ok(Reply::Page(page))) => {
                self.set_attr(&page.attr, grant);
                if offset == 0 && page.end == u64::MAX && page.extents.len() <= MAX_GRANTED_EXTENTS {
                    self.set_map(
                        WholeMap { inode, extents: page.extents.clone(), blobs: page.blobs.clone() },
                        grant,
                    );
                }
            }
            (&Query::List { directory, after, limit, with_attrs }, Ok(Reply::Listing(listing))) => {
                let most = limit.min(if with_attrs { MAX_LISTED_ATTRS } else { MAX_LISTED_NAMES });
                let reached = match listing.entries.last() {
                    _ if listing.entries.len() < most as usize => END,
                    Some(last) => cookie(&last.name),
                    None => return,
                };
                self.learn_listing(directory, listing, grant);
                if let Some(node) = self.node(directory, grant) {
                    let known = node.directory.get_or_insert_default();
                    known.note_listed(after, reached);
                    let prefetch = &mut known.prefetch;
                    if with_attrs && after < FIRST_COOKIE {
                        *prefetch = Prefetch { reached, has_maps: with_maps, ..*prefetch };
                    } else if with_attrs && after <= prefetch.reached {
                        prefetch.reached = prefetch.reached.max(reached);
                    }
                }
            }
            _ => {}
        }
        for map in &grant.maps {
            self.set_map(map.clone(), grant);
        }
        self.make_room();
    }

    fn learn_listing(&mut self, directory: InodeId, listing: &Listing, grant: &Grant) {
        self.set_parent(directory, listing.parent, grant);
        for entry in &listing.entries {
            self.bind(
                directory,
                &entry.name,
                Some(Child { inode: entry.inode, format: entry.format }),
                grant,
            );
        }
        for attr in &listing.attrs {
            self.set_attr(attr, grant);
            self.set_parent(attr.id, directory, grant);
        }
    }

    /// Takes in what one of the session's own mutations has changed.
    pub fn apply(&mut self, grant: &Grant) {
        if grant.stamp <= self.floor {
            return self.forget_changed(grant);
        }
        for inode in &grant.withheld {
            self.forget(*inode, grant.stamp);
        }
        for attr in &grant.changed {
            // A rewrite changes the map, and perhaps none of the attributes.
            if let Some(node) = self.node(attr.id, grant) {
                node.map = None;
            }
            self.set_attr(attr, grant);
        }
        for Binding { parent, name, child } in &grant.bindings {
            self.bind(*parent, name, *child, grant);
            if let Some(child) = child {
                self.set_parent(child.inode, *parent, grant);
            }
        }
        self.make_room();
    }

    /// Forgets the inodes that one of the session's own mutations has changed.
    pub fn forget_changed(&mut self, grant: &Grant) {
        for inode in grant.changed.iter().map(|attr| attr.id).chain(grant.withheld.iter().copied()) {
            self.forget(inode, grant.stamp);
        }
    }

    /// Forgets an inode, and refuses from now on what was said of it up to `stamp`.
    pub fn forget(&mut self, inode: InodeId, stamp: Stamp) {
        let node: &mut Node = self.nodes.entry(inode).or_default();
        let floor = node.latest.max(stamp);
        let old = std::mem::replace(node, Node { floor, latest: floor, ..Node::default() });
        self.names -= old.directory.map_or(0, |directory| directory.len());
    }

    pub fn forget_attr(&mut self, inode: InodeId) {
        if self.attr(inode).is_some() {
            self.forget(inode, Stamp::default());
        }
    }

    fn make_room(&mut self) {
        while self.nodes.len() > MAX_INODES || self.names > MAX_NAMES {
            let mut stamps: Vec<_> = self.nodes.values().map(|node| node.latest).collect();
            let middle = stamps.len() / 2;
            let cutoff = *stamps.select_nth_unstable(middle).1;
            self.nodes.retain(|_, node| node.latest > cutoff);
            self.names = 0;
            for directory in self.nodes.values_mut().filter_map(|node| node.directory.as_mut()) {
                directory.forget_absent(cutoff);
                directory.prefetch = Prefetch::default();
                self.names += directory.len();
            }
            self.floor = self.floor.max(cutoff);
            self.full_at = Some(Instant::now());
        }
    }
}
