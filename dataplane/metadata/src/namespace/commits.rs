//! Commits: recording the blobs that a client has stored, and mapping them into a file.
//!
//! A commit is checked in two stages. The first shows that its blobs are new ones of the caller's, and only after
//! that may a refusal delete them. See `refusal` for which do.

use millrace_core::{
    blob::Blob,
    ids::{GroupId, WriterId},
    pool_map::Group,
};
use millrace_protocol::{
    error::{Error, Result},
    inode::{Attr, Extent},
    metadata::{Commit, MAX_BLOBS, MAX_PIECES, PAGE_EXTENTS, Piece, Tenure, Written},
};

use super::{
    Namespace,
    extents::regular_file,
    files::{Room, end_of},
    refusal::Refusal,
};
use crate::{
    catalog::{
        compaction::is_wasteful,
        flags::Flag,
        queues::{List, listings},
    },
    keys,
    records::{Inode, Replacement},
};

/// The keys that a commit may add to groups' lists and repair lists. Its other writes take the rest of a batch.
pub(super) const MAX_LIST_ENTRIES: usize = 768;

type Verdict<T> = std::result::Result<T, Refusal>;

fn invalid<T>(reason: &str) -> Result<T> {
    Err(Error::Invalid(format!("the commit {reason}")))
}

fn refuse_and_discard<T>(errno: i32) -> Verdict<T> {
    Err(Refusal::discarding_blobs(Error::Errno(errno)))
}

/// Where a commit's pieces go in a file, and the size that the file then has.
pub(super) struct Placement {
    pub replacements: Vec<Replacement>,
    pub size: u64,
}

impl Placement {
    /// Fails only with EFBIG.
    pub fn of(pieces: &[Piece], mut size: u64) -> Result<Self> {
        let mut replacements = Vec::new();
        for piece in pieces {
            let offset = if piece.append { size } else { piece.extent.offset };
            size = size.max(end_of(offset, piece.extent.len)?);
            replacements.push(Extent { offset, ..piece.extent }.into());
        }
        Ok(Self { replacements, size })
    }

    /// Whether a piece overwrites part of another.
    pub fn has_overlaps(&self) -> bool {
        let mut sorted = self.replacements.clone();
        sorted.sort_by_key(|replacement| replacement.start);
        sorted.windows(2).any(|pair| pair[0].end > pair[1].start)
    }
}

impl Namespace {
    pub(super) async fn commit(&mut self, tenure: Tenure, commit: &Commit) -> Verdict<Attr> {
        self.check_commit(tenure.writer, commit).await.map_err(Refusal::keeping_blobs)?;

        let found = self.find_inode(commit.inode).await.map_err(Refusal::keeping_blobs)?;
        let mut inode = regular_file(found).map_err(Refusal::discarding_blobs)?;
        self.finish_edit(&mut inode).await.map_err(Refusal::keeping_blobs)?;
        self.check_conditions(tenure, commit, &inode)?;

        for written in &commit.blobs {
            if commit.pieces.iter().any(|piece| piece.extent.blob == written.blob.id) {
                self.record_blob(written).await.map_err(Refusal::keeping_blobs)?;
            } else {
                self.discard_unused(written);
            }
        }
        if commit.pieces.is_empty() {
            return Ok(inode.attr);
        }

        let placement = Placement::of(&commit.pieces, inode.attr.size).map_err(Refusal::discarding_blobs)?;
        match &commit.replaces {
            None => self.map_new_bytes(&mut inode, commit, placement).await?,
            Some(read) => self.map_same_bytes(&mut inode, commit, placement, read).await?,
        }
        self.note_if_small(&inode, &commit.blobs);
        Ok(inode.attr)
    }

    /// Checks that a commit is well formed, and that its blobs are new ones of this writer's.
    async fn check_commit(&mut self, writer: WriterId, commit: &Commit) -> Result<()> {
        // A snapshot's bytes can still move, as compaction and archiving move them.
        if self.volume.is_snapshot() && commit.replaces.is_none() {
            return Err(Error::Invalid("a snapshot cannot change".into()));
        }
        self.check_blobs(writer, &commit.blobs, &commit.pieces).await
    }

    /// Checks that blobs are new ones of this writer's, that the pieces are within them, and that all fit a commit.
    pub(super) async fn check_blobs(
        &mut self,
        writer: WriterId,
        blobs: &[Written],
        pieces: &[Piece],
    ) -> Result<()> {
        if pieces.len() > MAX_PIECES || blobs.len() > MAX_BLOBS {
            return invalid("is too large");
        }
        let list_entries = |Written { blob, missing, .. }: &Written| blob.groups().len() + missing.len();
        if blobs.iter().map(list_entries).sum::<usize>() > MAX_LIST_ENTRIES {
            return invalid("is too large");
        }

        // With an old map, a blob of a group that has changed would be refused only by the engine, with its whole batch.
        if let Ok(map) = self.catalog.known_map()
            && map.pool == self.map.pool
        {
            self.map = map;
        }
        for (index, written) in blobs.iter().enumerate() {
            if self.has_newer_map(written) {
                self.map = self.catalog.map().await?;
            }
            let id = written.blob.id;
            let is_own = id.volume == self.volume.id
                && id.incarnation == self.map.pool.incarnation
                && id.writer == writer;
            let is_repeated = blobs[..index].iter().any(|other| other.blob.id == id);
            if !is_own || is_repeated || self.store.get::<Blob>(&self.keys.blob(id)).await?.is_some() {
                return invalid("names a blob that is not a new one of this session");
            }
            if !self.is_possible(written) {
                return invalid("describes an impossible blob");
            }
        }

        let is_within_blob = |extent: &Extent| {
            let end = extent.blob_offset.saturating_add(extent.len);
            let written = blobs.iter().find(|written| written.blob.id == extent.blob);
            extent.len > 0 && written.is_some_and(|written| end <= written.blob.len)
        };
        if !pieces.iter().all(|piece| is_within_blob(&piece.extent)) {
            return invalid("has a piece outside its blobs");
        }
        Ok(())
    }

    /// Whether the owner's map has the blob's groups, and every target that the blob was sent to.
    fn is_in_map(&self, written: &Written) -> bool {
        written.blob.fits(&self.map)
            && written.targets.iter().all(|target| self.map.target(*target).is_some())
    }

    /// Whether the blob's writer seems to have had a newer map than the owner's.
    fn has_newer_map(&self, written: &Written) -> bool {
        let mut generations = written.generations.iter().zip(written.blob.generations(&self.map));
        generations.any(|(theirs, ours)| *theirs > ours) || !self.is_in_map(written)
    }

    /// Whether a writer that keeps the rules could have stored this blob for this volume.
    fn is_possible(&self, written: &Written) -> bool {
        if !self.is_in_map(written) {
            return false;
        }
        let Written { blob, missing, targets, .. } = written;
        let protection = blob.layout.protection;
        let width = protection.width();
        protection.parity() == self.volume.spec.layout.protection.parity()
            && targets.len() <= blob.groups().len() * usize::from(width)
            && missing.len() <= blob.stripe_count() as usize * usize::from(protection.write_slack())
            && missing.iter().all(|shard| {
                shard.blob == blob.id && shard.stripe < blob.stripe_count() && shard.index < width
            })
    }

    /// Checks what the commit assumes about the file: who owns it locally, and that its bytes have not changed.
    fn check_conditions(&mut self, tenure: Tenure, commit: &Commit, inode: &Inode) -> Verdict<()> {
        if !commit.pieces.is_empty() {
            match commit.ownership {
                None => self.check_in_pool(inode).map_err(Refusal::keeping_blobs)?,
                Some(token) if token == inode.attr.ownership.token => {}
                Some(_) => return refuse_and_discard(libc::ESTALE),
            }
        }

        if let Some(since) = commit.unchanged_since {
            let changed = self.history.by_others(&inode.attr, since, tenure.session);
            let is_changed = |Piece { extent, .. }: &Piece| {
                changed.overlaps(&(extent.offset..extent.offset.saturating_add(extent.len)))
            };
            if commit.pieces.iter().any(is_changed) {
                return refuse_and_discard(libc::EAGAIN);
            }
        }
        Ok(())
    }

    /// Stores a blob's record, and lists the blob under its groups and under the targets that lack shards of it.
    ///
    /// A move copies only the blobs that its group had when it began, so none may be added after that.
    pub(super) async fn record_blob(
        &mut self,
        Written { blob, missing, generations, .. }: &Written,
    ) -> Result<()> {
        let is_open = |id: &GroupId| self.map.group(*id).is_some_and(Group::is_open);
        if *generations != blob.generations(&self.map) || !blob.groups().iter().all(is_open) {
            return Err(Error::Moved);
        }
        for group in blob.groups().iter().filter_map(|id| self.map.group(*id)) {
            self.store.assume(keys::group(group.id), group);
        }

        let blob = &Blob { is_banded: blob.groups().len() > 1, ..blob.clone() };
        self.store.put(self.keys.blob(blob.id), blob);
        for (key, value) in listings(blob) {
            self.store.put_encoded(key, value);
        }
        if self.is_narrow(blob) {
            self.store.put(keys::narrow(blob), &blob.id);
            self.store.put(Flag::InUse(blob.layout.protection).key(), &Flag::new_value());
        }
        for target in missing.iter().filter_map(|shard| blob.target(&self.map, shard.stripe, shard.index)) {
            self.store.put(List::Repairs(target).key(blob.id), &blob.id);
            self.store.put(Flag::Incomplete(target).key(), &Flag::new_value());
        }
        Ok(())
    }

    /// Queues the deletion of a blob that a commit brought, and that no file will use.
    pub(super) fn discard_unused(&mut self, written: &Written) {
        self.discard(written.blob.clone(), written.targets.clone());
    }

    /// Maps bytes that the pool has not had before: those of a write, or of a local-tier drain.
    async fn map_new_bytes(
        &mut self,
        inode: &mut Inode,
        commit: &Commit,
        placement: Placement,
    ) -> Verdict<()> {
        let Placement { replacements, size } = placement;
        if commit.ownership.is_some() {
            // The file has had these bytes, and has been charged for them, since they were synced.
            let drained = commit.pieces.iter().map(|piece| piece.extent.len).sum();
            self.unreserve(inode, drained).await.map_err(Refusal::keeping_blobs)?;
            self.edit(inode, replacements).await.map_err(Refusal::keeping_blobs)?;
        } else {
            match self.try_change_bytes(inode, size, replacements).await.map_err(Refusal::keeping_blobs)? {
                Room::Enough => {}
                Room::Lacking => return refuse_and_discard(libc::ENOSPC),
            }
        }

        // A small file in one piece is as compact as it can be.
        let has_several = inode.attr.extents > 1;
        let is_worth_a_look = |Written { blob, .. }: &Written| {
            self.is_narrow(blob) || (has_several && is_wasteful(blob, blob.len))
        };
        if commit.blobs.iter().any(is_worth_a_look) {
            self.note_for_compaction(inode);
        }
        Ok(())
    }

    /// Maps a new copy of the extents `read`, for compaction, archiving or recall. The file reads as before.
    async fn map_same_bytes(
        &mut self,
        inode: &mut Inode,
        commit: &Commit,
        placement: Placement,
        read: &[Extent],
    ) -> Verdict<()> {
        let Placement { replacements, size } = placement;
        let is_in_use = self.volume.spec.tiers.archive_after_s.is_none_or(|after_s| inode.idle_s() < after_s);
        let is_archiving = commit.blobs.iter().any(|written| written.blob.is_archived());
        if size != inode.attr.size || (is_in_use && is_archiving) {
            return refuse_and_discard(libc::EAGAIN);
        }
        if !self.is_in_place(inode, &replacements, read).await.map_err(Refusal::keeping_blobs)? {
            return refuse_and_discard(libc::EAGAIN);
        }
        self.edit(inode, replacements).await.map_err(Refusal::keeping_blobs)
    }

    pub(super) fn is_narrow(&self, blob: &Blob) -> bool {
        blob.layout.protection != self.volume.spec.layout.protection
    }

    /// Whether the ranges that a rewrite covers still have exactly the extents that it read.
    pub(super) async fn is_in_place(
        &mut self,
        inode: &Inode,
        rewrite: &[Replacement],
        read: &[Extent],
    ) -> Result<bool> {
        let mut current = Vec::new();
        for run in rewrite.chunk_by(|a, b| a.end == b.start) {
            let start = run[0].start;
            let end = run[run.len() - 1].end;
            let found = self.extents(inode, start, end, PAGE_EXTENTS + 1).await?;
            current.extend(found.iter().filter_map(|extent| extent.clip(start, end)));
            if current.len() > PAGE_EXTENTS {
                return Ok(false);
            }
        }
        Ok(current == read)
    }
}
