//! Listing a directory in the order of its names, from any name on.
//!
//! Entries are stored by the hashes of their names. A small directory is simply sorted. A large one gets an *index*, a
//! second key for each entry, when it is first listed in this way, and keeps it. Other directories pay nothing.
//!
//! The inode is marked first, so that every later change is made to the index too. The older entries are then copied a
//! page at a time, each guarded on the entry, since other parts of the volume may be changing them.

use std::collections::BTreeMap;

use millrace_core::ids::InodeId;
use millrace_engine::{Key, decode, successor};
use millrace_protocol::{
    error::{Result, errno},
    inode::{Entry, MAX_NAME_BYTES},
    metadata::{Listing, MAX_LISTED_ATTRS, MAX_LISTED_NAMES},
};

use super::Namespace;
use crate::{
    keys,
    records::{Inode, NameIndex},
};

/// A directory of up to this many entries needs no index.
const SORTED_ENTRIES: usize = 2048;
const ENTRIES_PER_STEP: usize = 1024;

/// For each directory whose index is being built, the key of the next entry to copy, or `None` once all have been. A
/// new owner begins again.
pub(super) type Indexing = BTreeMap<InodeId, Option<Key>>;

impl Namespace {
    pub(super) async fn list_by_name(
        &mut self,
        id: InodeId,
        from: &[u8],
        limit: u32,
        with_attrs: bool,
    ) -> Result<Listing> {
        let directory = self.directory(id).await?;
        let limit = limit.min(if with_attrs { MAX_LISTED_ATTRS } else { MAX_LISTED_NAMES }) as usize;
        // No name is longer, so only whether `from` goes on matters.
        let from = &from[..from.len().min(MAX_NAME_BYTES + 1)];
        let is_small =
            !self.store.territory.division.is_wide(id) && directory.attr.size <= SORTED_ENTRIES as u64;

        let found = if is_small {
            self.store.scan::<Entry>(keys::under(&self.keys.entries(id)), SORTED_ENTRIES).await?
        } else if directory.index == NameIndex::Whole {
            let end = keys::under(&self.keys.indexed_name(id, b"")).end;
            self.store.scan(self.keys.indexed_name(id, from)..end, limit).await?
        } else {
            self.build_index(directory).await?;
            return errno(libc::EINPROGRESS);
        };
        let mut entries =
            Vec::from_iter(found.into_iter().map(|(_, entry)| entry).filter(|entry| entry.name[..] >= *from));
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        entries.truncate(limit);

        let attrs = if with_attrs { self.attrs_of(&entries).await? } else { Vec::new() };
        Ok(Listing { parent: directory.parent.unwrap_or(id), entries, attrs })
    }

    /// Whether the next step of building a directory's index changes its inode.
    pub(super) fn will_mark_index(&self, directory: &Inode) -> bool {
        match directory.index {
            NameIndex::Absent => true,
            NameIndex::Building => self.indexing.get(&directory.attr.id) == Some(&None),
            NameIndex::Whole => false,
        }
    }

    /// Takes one step, which is kept although the query is refused.
    async fn build_index(&mut self, mut directory: Inode) -> Result<()> {
        self.check_room()?;
        let id = directory.attr.id;
        if self.will_mark_index(&directory) {
            directory.index =
                if directory.index == NameIndex::Absent { NameIndex::Building } else { NameIndex::Whole };
            self.indexing.remove(&id);
            self.save(&directory);
            return self.store.keep().await;
        }

        self.store.commit().await?;
        let mut range = keys::under(&self.keys.entries(id));
        if let Some(Some(next)) = self.indexing.get(&id) {
            range.start.clone_from(next);
        }
        // A copy has no key of its own for an entry that it inherits, so those keys are read apart. They are read before
        // the entries' values, which the guards then prove to be current.
        let page = self.store.layers.scan(range, ENTRIES_PER_STEP).await?;
        let wanted = Vec::from_iter(page.iter().map(|(key, _)| key.clone()));
        let own = self.store.engine.get_many(&wanted).await?;
        let entries = self.store.layers.get_many(&wanted).await?;

        let mut batch = self.store.fenced();
        for ((key, own), entry) in wanted.into_iter().zip(own).zip(entries) {
            if let Some(entry) = decode::<Entry>(entry.as_deref())? {
                batch.guard(key, own).put(self.keys.indexed_name(id, &entry.name), &entry);
            }
        }
        if self.store.layers.commit(batch, &Default::default()).await?.is_some() {
            self.indexing.insert(id, page.get(ENTRIES_PER_STEP - 1).map(|(last, _)| successor(last)));
            return Ok(());
        }
        self.check_fence().await
    }
}
