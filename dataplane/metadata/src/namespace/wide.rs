//! Wide folders, whose entries are shared out among all parts of a volume.
//!
//! If each change of a name wrote the folder's inode, the parts would take turns. So a part counts its changes in its own
//! totals, and the folder's attributes are its inode's plus those of every part. They are *composed* from the engine
//! when they are asked for, and no client may cache them. A change to the inode itself first *folds* the counts into it,
//! under a loan of all parts.

use millrace_core::ids::InodeId;
use millrace_engine::decode;
use millrace_protocol::{
    error::{Error, Result},
    inode::{Attr, Entry},
};

use super::Namespace;
use crate::records::{FolderChanges, Inode, Totals};

fn add_changes<'a>(attr: &mut Attr, parts: impl IntoIterator<Item = &'a FolderChanges>) {
    let mut entries = 0;
    let mut subfolders = 0;
    let mut latest = None;
    for part in parts {
        entries += part.entries;
        subfolders += part.subfolders;
        latest = latest.max(Some(part.latest));
    }
    attr.size = attr.size.saturating_add_signed(entries);
    attr.links = u64::from(attr.links).saturating_add_signed(subfolders).try_into().unwrap_or(u32::MAX);
    if let Some(latest) = latest {
        attr.touch(latest);
    }
}

impl Namespace {
    /// Counts a name that a wide folder has gained, or with -1 has lost.
    pub(super) async fn note_wide_change(
        &mut self,
        folder: InodeId,
        child: &Attr,
        change: i64,
    ) -> Result<()> {
        let now = self.now;
        self.update_totals(|totals| {
            let changes = totals.folders.entry(folder).or_insert(FolderChanges {
                entries: 0,
                subfolders: 0,
                latest: now,
            });
            changes.entries += change;
            changes.subfolders += change * i64::from(child.is_directory());
            changes.latest = changes.latest.max(now);
        })
        .await?;
        self.note_changed(folder);
        Ok(())
    }

    /// Moves what the parts have counted into the wide folders' inodes. The owner must hold every part.
    pub(super) async fn fold_folders(&mut self) -> Result<()> {
        let mut parts = self.totals_of_parts().await?;
        for folder in self.store.territory.division.wide.clone() {
            let changes =
                Vec::from_iter(parts.iter_mut().filter_map(|totals| totals.folders.remove(&folder)));
            if !changes.is_empty() {
                let mut inode = self.inode(folder).await?;
                add_changes(&mut inode.attr, &changes);
                self.store.put(self.keys.inode(folder), &inode);
            }
        }
        self.put_totals_of_parts(&parts);
        Ok(())
    }

    /// An inode's attributes. It must be this part's, or a wide folder.
    pub(super) async fn attr(&mut self, id: InodeId) -> Result<Attr> {
        if !self.store.territory.division.is_wide(id) {
            return Ok(self.inode(id).await?.attr);
        }
        if let Some(attr) = self.composed.get(&id) {
            return Ok(*attr);
        }

        // A fold changes the inode, so it is read on both sides of the totals.
        let inode = self.keys.inode(id);
        let totals = (0..self.store.territory.division.parts).map(|part| self.keys.totals_of(part));
        let wanted = Vec::from_iter([inode.clone()].into_iter().chain(totals).chain([inode]));
        loop {
            let found = self.store.layers.get_many(&wanted).await?;
            let [before, totals @ .., after] = &found[..] else { unreachable!("each key has an answer") };
            if before == after {
                let mut attr = decode::<Inode>(after.as_deref())?.ok_or(Error::Errno(libc::ESTALE))?.attr;
                let parts = totals
                    .iter()
                    .map(|value| decode::<Totals>(value.as_deref()))
                    .collect::<Result<Vec<_>>>()?;
                add_changes(&mut attr, parts.iter().flatten().filter_map(|totals| totals.folders.get(&id)));
                self.composed.insert(id, attr);
                return Ok(attr);
            }
        }
    }

    /// The attributes of a listing's entries. Those that other parts have are read from the engine.
    pub(super) async fn attrs_of(&mut self, entries: &[Entry]) -> Result<Vec<Attr>> {
        let keys_of = |is_own: bool| {
            let wanted = entries.iter().filter(|entry| self.store.territory.has_attr(entry.inode) == is_own);
            Vec::from_iter(wanted.map(|entry| self.keys.inode(entry.inode)))
        };
        let foreign = keys_of(false);
        let own = keys_of(true);
        let mut own = self.store.get_many::<Inode>(own).await?.into_iter();
        if !foreign.is_empty() {
            // The batch may have made a folder for another part.
            self.store.deferred = None;
            self.store.commit().await?;
        }
        let mut foreign = self.store.layers.get_many(&foreign).await?.into_iter();

        let mut attrs = Vec::new();
        for entry in entries {
            let inode = match self.store.territory.has_attr(entry.inode) {
                true => own.next().flatten(),
                false => decode(foreign.next().flatten().as_deref())?,
            };
            attrs.push(match self.store.territory.division.is_wide(entry.inode) {
                true => self.attr(entry.inode).await?,
                false => inode.ok_or(Error::Errno(libc::ESTALE))?.attr,
            });
        }
        Ok(attrs)
    }
}
