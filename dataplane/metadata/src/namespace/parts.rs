//! What the owner of one part of a split volume needs of the others, and what it does with them while it has them.
//!
//! Most calls touch one part. The rest run at one part under *loans* of the others that they touch, and so are still one
//! batch, which is guarded on every lender's owner key. `owner::loans` arranges those.
//!
//! | Needs | Calls |
//! |---|---|
//! | The parts of its names and inodes | A link, a removal, a rename, a copy of a range. |
//! | Every part | Starting or ending a session. Changing a wide folder's inode. Moving a folder to another folder, which could make a loop. Setting a folder's quota. A write that the part's share of the quota cannot cover. Copying, expanding or dividing the volume. |

use std::{collections::BTreeSet, time::Duration};

use millrace_core::{
    ids::{BlobId, InodeId, SessionId},
    record,
};
use millrace_engine::{Key, decode};
use millrace_protocol::{
    division::{Division, MAX_PARTS, MAX_WIDE_FOLDERS, Redivision},
    error::{Error, Result},
    folder::FolderXattr,
    metadata::{Call, DirectoryName, MemberSource, Mutation, OwnershipStep, Piece, Query},
    volume::{Durability, Usage, Volume},
};
use tokio::time::Instant;

use super::{Namespace, exceeds_quota};
use crate::{
    keys::{self, kind},
    membership::MembershipId,
    records::{OwnerRecord, PART_ZERO, Session, SizeTotals, Totals},
};

const LET_GO_INTERVAL: Duration = Duration::from_secs(2);
const LET_GO_PER_ROUND: usize = 128;

/// The parts that a call must hold, as far as can be told from those that are held already.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Needs {
    /// These others. If there are none, the call is an ordinary one.
    Parts(BTreeSet<u8>),
    Everything,
}

impl Needs {
    const NOTHING: Self = Self::Parts(BTreeSet::new());

    pub fn is_nothing(&self) -> bool {
        *self == Self::NOTHING
    }
}

fn total_len(pieces: &[Piece]) -> u64 {
    pieces.iter().map(|piece| piece.extent.len).fold(0, u64::saturating_add)
}

/// A part's totals when it has added nothing.
fn empty_part(volume: &Totals) -> Totals {
    let usage = Usage { quota_bytes: None, stored_bytes: PART_ZERO, inodes: PART_ZERO };
    let sizes = SizeTotals { next_key: volume.sizes.next_key, ..SizeTotals::default() };
    Totals { usage, last_inode: volume.last_inode, sizes, ..Totals::default() }
}

/// Shares out what is left of the quota: evenly, or all to one part.
fn share_quota(whole: Usage, parts: &mut [Totals], taker: Option<u8>) {
    let count = parts.len() as u64;
    for (part, totals) in (0..).zip(parts) {
        let share = |quota: u64| {
            // No volume can come near this, and a part's figures must not overflow.
            let left = quota.saturating_sub(whole.stored_bytes).min(PART_ZERO);
            taker.map_or(left / count, |taker| if taker == part { left } else { 0 })
        };
        totals.usage.quota_bytes = whole.quota_bytes.map(|quota| totals.usage.stored_bytes + share(quota));
    }
}

/// Finding what a call needs.
impl Namespace {
    pub async fn needs(&mut self, call: &Call) -> Result<Needs> {
        let outcome = match call {
            Call::Divide(_) => Ok(Needs::Everything),
            _ if !self.store.territory.is_split() => Ok(Needs::NOTHING),
            Call::Open { .. } | Call::Close(_) | Call::Expand { .. } | Call::CopyVolume(_) => {
                Ok(Needs::Everything)
            }
            Call::Mutate(_, _, mutation) => self.needs_of(mutation).await,
            &Call::Query(_, Query::ListByName { directory, .. })
            | &Call::QueryWithGrant { query: Query::ListByName { directory, .. }, .. }
                if self.store.territory.division.is_wide(directory) =>
            {
                let found = self.directory(directory).await;
                found.map(
                    |found| if self.will_mark_index(&found) { Needs::Everything } else { Needs::NOTHING },
                )
            }
            _ => Ok(Needs::NOTHING),
        };
        match outcome {
            Err(error @ Error::Unavailable(_)) => Err(error),
            // The call makes the same read, and is refused.
            Err(_) => Ok(Needs::Parts(
                (0..self.store.territory.division.parts).filter(|part| self.is_borrowed(*part)).collect(),
            )),
            needs => needs,
        }
    }

    fn is_borrowed(&self, part: u8) -> bool {
        part != self.store.territory.part && self.store.holds(part)
    }

    async fn needs_of(&mut self, mutation: &Mutation) -> Result<Needs> {
        let division = self.store.territory.division.clone();
        let mut parts = BTreeSet::new();
        let mut changed = Vec::new();
        let mut growth = 0;
        match *mutation {
            Mutation::Link { parent, ref name, .. } => _ = parts.insert(division.part_of_name(parent, name)),
            Mutation::Remove { parent, ref name, .. } => {
                changed.extend(self.entry(DirectoryName { parent, name }).await?.map(|entry| entry.inode));
            }
            Mutation::Rename { parent, ref name, new_parent, ref new_name, .. } => {
                let destination = division.part_of_name(new_parent, new_name);
                parts.insert(destination);
                let mut entries = Vec::from_iter(self.entry(DirectoryName { parent, name }).await?);
                if self.store.holds(destination) {
                    // If this fails, the rename does too, but only after it has read the first inode.
                    let other = self.entry(DirectoryName { parent: new_parent, name: new_name }).await;
                    entries.extend(super::extents::if_sound(other)?);
                }
                if parent != new_parent && entries.iter().any(|entry| entry.format == libc::S_IFDIR) {
                    return Ok(Needs::Everything);
                }
                changed.extend(entries.iter().map(|entry| entry.inode));
            }
            Mutation::SetXattr { ref name, .. } if FolderXattr::of(name).is_some() => {
                return Ok(Needs::Everything);
            }
            Mutation::CountFolders => return Ok(Needs::Everything),
            Mutation::SetAttr(inode, _)
            | Mutation::SetXattr { inode, .. }
            | Mutation::SetAccessAcl { inode, .. } => changed.push(inode),
            Mutation::Commit(ref commit) if commit.replaces.is_none() && commit.ownership.is_none() => {
                growth = total_len(&commit.pieces);
            }
            Mutation::CommitBundle(ref bundle) => {
                let written =
                    bundle.members.iter().filter(|member| matches!(member.source, MemberSource::Writes(_)));
                growth = written.map(|member| total_len(&member.pieces)).fold(0, u64::saturating_add);
            }
            Mutation::Allocate { len, punch: false, .. } => growth = len,
            Mutation::Copy { source, len, .. } => {
                parts.insert(division.home(source));
                if self.store.holds(division.home(source)) {
                    growth = len.min(self.inode(source).await?.attr.stored_bytes);
                }
            }
            Mutation::Own(inode, OwnershipStep::Sync { stored_bytes, .. }) => {
                growth = stored_bytes.saturating_sub(self.inode(inode).await?.attr.stored_bytes);
            }
            _ => {}
        }

        let is_short = growth > 0 && {
            let usage = self.usage().await?;
            exceeds_quota(usage, usage.stored_bytes.saturating_add(growth))
        };
        if is_short || changed.iter().any(|inode| division.is_wide(*inode)) {
            return Ok(Needs::Everything);
        }
        parts.extend(changed.iter().map(|inode| division.home(*inode)));
        parts.remove(&self.store.territory.part);
        Ok(Needs::Parts(parts))
    }
}

/// The totals of the whole volume.
impl Namespace {
    pub(super) async fn volume_totals(&mut self) -> Result<Totals> {
        self.store.get(&self.keys.totals()).await?.ok_or(Error::NoSuchVolume)
    }

    /// Changes the totals that are no one part's. In a split volume, the owner must hold every part.
    pub(super) async fn update_volume_totals(&mut self, change: impl FnOnce(&mut Totals)) -> Result<Totals> {
        if !self.store.territory.is_split() {
            return self.update_totals(change).await;
        }
        let mut totals = self.volume_totals().await?;
        change(&mut totals);
        self.store.put(self.keys.totals(), &totals);
        Ok(totals)
    }

    /// Each part's totals, or none if the volume is not split. The owner must hold every part.
    pub(super) async fn totals_of_parts(&mut self) -> Result<Vec<Totals>> {
        let division = &self.store.territory.division;
        let wanted =
            (0..division.parts).filter(|_| division.is_split()).map(|part| self.keys.totals_of(part));
        let found: Option<_> = self.store.get_many(wanted.collect()).await?.into_iter().collect();
        found.ok_or_else(|| Error::Damaged("the totals of a part of the volume are missing".into()))
    }

    pub(super) fn put_totals_of_parts(&mut self, parts: &[Totals]) {
        for (part, totals) in (0..).zip(parts) {
            self.store.put(self.keys.totals_of(part), totals);
        }
    }

    /// What the volume's totals would be if it were merged. The owner must hold every part.
    pub(super) async fn whole_totals(&mut self) -> Result<Totals> {
        let parts = self.totals_of_parts().await?;
        Ok(self.volume_totals().await?.with_parts(&parts))
    }

    /// The usage of the whole volume, whichever parts the owner holds.
    pub(super) async fn whole_usage(&mut self) -> Result<Usage> {
        if self.store.holds_all() {
            Ok(self.whole_totals().await?.usage)
        } else {
            self.catalog.usage(self.volume.id).await
        }
    }

    /// Readies the volume for a call that holds every part, and that can then work as if there were only one: the wide
    /// folders' inodes are true, and all that is left of the quota is this part's.
    pub async fn gather_parts(&mut self) -> Result<()> {
        if self.store.territory.is_split() {
            self.fold_folders().await?;
            self.reshare_quota(Some(self.store.territory.part)).await?;
        }
        Ok(())
    }

    /// Gives all that is left of the quota to one part, or else shares it evenly.
    pub async fn reshare_quota(&mut self, taker: Option<u8>) -> Result<()> {
        let whole = self.whole_totals().await?.usage;
        let mut parts = self.totals_of_parts().await?;
        share_quota(whole, &mut parts, taker);
        self.put_totals_of_parts(&parts);
        self.store.keep().await
    }
}

/// Dividing, and lending.
impl Namespace {
    /// Why the volume is never split, if it is not.
    pub fn why_indivisible(&self) -> Option<&'static str> {
        if self.volume.spec.is_dataset {
            Some("a Dataset is read from its packs, and has little metadata to share out")
        } else if self.volume.spec.tiers.durability == Durability::Relaxed && !self.volume.is_snapshot() {
            Some("its durability is relaxed, and only strict volumes can be split")
        } else {
            None
        }
    }

    /// Gives the volume a new division, and each part to a node. Every owner of the volume must stop after the commit.
    pub(super) async fn divide(&mut self, request: Redivision) -> Result<()> {
        let old = self.store.territory.division.clone();
        if !(1..=MAX_PARTS).contains(&request.parts) {
            return Err(Error::Invalid(format!("a volume can have from 1 to {MAX_PARTS} parts")));
        }
        if let Some(reason) = self.why_indivisible().filter(|_| request.parts > 1) {
            return Err(Error::Invalid(format!("the volume cannot be split: {reason}")));
        }
        let mut wide = Vec::new();
        for folder in old.wide.iter().chain(&request.widen).filter(|_| request.parts > 1) {
            let is_folder = self
                .find_inode(*folder)
                .await?
                .is_some_and(|inode| inode.attr.is_directory() && inode.attr.links > 0);
            if is_folder && !wide.contains(folder) {
                wide.push(*folder);
            }
        }
        wide.drain(..wide.len().saturating_sub(MAX_WIDE_FOLDERS));
        let is_chosen = if request.replaces.is_some() { old.is_chosen } else { request.parts > 1 };
        let new = Division { generation: old.generation, parts: request.parts, wide, is_chosen };
        if new == old || request.replaces.is_some_and(|generation| generation != old.generation) {
            return Ok(());
        }
        let division = Division { generation: old.generation + 1, ..new };

        let key = keys::volume(self.volume.id);
        let stored = self.store.engine.get(&key).await?;
        let volume =
            decode::<Volume>(stored.as_deref())?.filter(Volume::exists).ok_or(Error::NoSuchVolume)?;
        self.store.assume_stored(key.clone(), stored.unwrap_or_default());
        self.merge_totals(division.parts).await?;
        self.assign_parts(&division)?;
        tracing::info!(
            volume = volume.spec.name,
            parts = division.parts,
            wide = division.wide.len(),
            "dividing a volume"
        );
        self.store.put(key, &Volume { division, ..volume });
        self.is_redivided = true;
        Ok(())
    }

    /// Adds the parts' totals to the volume's, and starts those of so many new parts.
    async fn merge_totals(&mut self, count: u8) -> Result<()> {
        let whole = self.whole_totals().await?;
        for part in 0..self.store.territory.division.parts {
            self.store.delete(self.keys.totals_of(part));
        }
        let mut parts = vec![empty_part(&whole); if count > 1 { count.into() } else { 0 }];
        share_quota(whole.usage, &mut parts, None);
        self.put_totals_of_parts(&parts);
        self.store.put(self.keys.totals(), &whole);
        Ok(())
    }

    /// Fences every owner, and names a node for each new part: this one for the first, and others as far as they go.
    fn assign_parts(&mut self, division: &Division) -> Result<()> {
        let own = record::decode::<OwnerRecord>(&self.store.fence.value)?.node;
        let mut nodes = self.catalog.known(|picture| {
            Ok(Vec::from_iter(
                picture.under(keys::STORAGE_NODES).filter_map(|(key, _)| MembershipId::of_key(key)),
            ))
        })?;
        nodes.retain(|node| *node != own);
        fastrand::shuffle(&mut nodes);
        nodes.insert(0, own);

        for part in division.parts..self.store.territory.division.parts {
            self.store.delete(keys::owner(self.volume.id, part));
        }
        for (part, &node) in (0..division.parts).zip(nodes.iter().cycle()) {
            let owner_epoch = u64::from(division.generation) << 32;
            self.store.put(keys::owner(self.volume.id, part), &OwnerRecord { node, owner_epoch });
        }
        Ok(())
    }

    /// Takes in what a borrower has written.
    pub async fn take_back(&mut self, written: Vec<Key>) -> Result<()> {
        let mut lists = Vec::new();
        for key in written {
            self.store.forget(&key);
            let number = key
                .get(keys::SUFFIX_START + 1..)
                .and_then(<[u8]>::first_chunk)
                .map(|bytes| u64::from_be_bytes(*bytes));
            match (keys::namespace_kind(&key), number) {
                (Some(kind::INODE), Some(inode)) => {
                    self.holes.forget(InodeId(inode));
                    self.sizes.forget(InodeId(inode));
                }
                (Some(kind::UNFINISHED), _) => self.has_unfinished = true,
                (Some(kind::ORPHAN), Some(inode)) if !self.store.territory.is_home(InodeId(inode)) => {}
                (Some(kind::ORPHAN | kind::SESSION), Some(number)) => lists.push((key, number)),
                _ => {}
            }
        }

        let values =
            self.store.layers.get_many(&Vec::from_iter(lists.iter().map(|(key, _)| key.clone()))).await?;
        for ((key, number), value) in lists.into_iter().zip(values) {
            match (keys::namespace_kind(&key), value) {
                (Some(kind::SESSION), Some(value)) => {
                    self.sessions.insert(record::decode::<Session>(&value)?)
                }
                (Some(kind::SESSION), None) => {
                    self.sessions.remove(SessionId(number));
                    self.readers.forget(SessionId(number));
                }
                (_, Some(_)) => self.sessions.orphans.add(InodeId(number)),
                (_, None) => self.sessions.orphans.remove(InodeId(number)),
            }
        }
        Ok(())
    }

    /// Ends the loans that this owner has, and returns the keys that it has committed under them.
    pub fn end_loans(&mut self) -> BTreeSet<Key> {
        let territory = &self.store.territory;
        self.holes.retain(|inode| territory.is_home(inode));
        self.store.end_loans()
    }

    /// Gives up the blobs whose last files were in different parts, neither of which could know that it was the last.
    /// Only the first part does this, so that no blob is given up twice. Returns whether there were any.
    pub async fn collect_let_go(&mut self) -> Result<bool> {
        if self.store.territory.part > 0 {
            return Ok(false);
        }
        let notes =
            self.store.scan::<BlobId>(keys::under(&self.keys.kind(kind::LET_GO)), LET_GO_PER_ROUND).await?;
        if notes.len() < LET_GO_PER_ROUND {
            // A volume that is not split gets no new notes.
            let rest =
                if self.store.territory.is_split() { LET_GO_INTERVAL } else { Duration::from_hours(24) };
            self.let_go_due = Instant::now() + rest;
        }
        let has_any = !notes.is_empty();
        for (note, blob) in notes {
            self.forget_blob(blob);
            let is_unused =
                self.store.first_at_once(keys::under(&self.keys.references(blob))).await?.is_none();
            if is_unused && let Some(record) = self.store.get(&self.keys.blob(blob)).await? {
                self.give_up(record).await?;
            }
            self.store.delete(note);
            self.store.keep().await?;
        }
        Ok(has_any)
    }

    /// Stops knowing a blob's record and references, which other parts may have written.
    pub(super) fn forget_blob(&mut self, blob: BlobId) {
        self.store.forget(&self.keys.blob(blob));
        self.store.forget_under(&self.keys.references(blob));
    }
}
