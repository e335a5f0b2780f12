//! Bundles: committing one blob into many files, and noting the blobs that the manager may want to bundle.
//!
//! A bundle is one operation, so all of it is in one batch with its stored result. An operation can only be rolled back
//! whole. Each member is therefore *admitted* before anything is written for it, by checks that leave no reason to
//! refuse it later. A member that is not admitted is declined, and its writer can send it in an ordinary commit, which
//! knows how to wait for a drain, finish an edit and count the quota exactly.
//!
//! Damage to a file's map may show only as the map is edited. The operation is then rolled back and every member is
//! declined, so that the damaged file fails alone. The error would not do as an answer, since a damaged request slot
//! gives the same one, and then the client cannot know whether the bundle was applied.
//!
//! # Invariants
//!
//! - No file is in a bundle twice, and no member's pieces overlap. The operation therefore never drops a reference to
//!   a blob that it brought, which could delete that blob before a later member referred to it.
//! - A blob is recorded only when an admitted member uses it, so every record has a reference.

use std::{collections::BTreeSet, time::Duration};

use millrace_core::{
    bundle::{MAX_FILES, is_small},
    ids::BlobId,
};
use millrace_engine::MAX_BATCH_WRITES;
use millrace_protocol::{
    error::{Error, Result},
    metadata::{Bundle, Member, MemberSource, Tenure, Verdict, Written},
};
use tokio::time::Instant;

use super::{
    Namespace,
    commits::{MAX_LIST_ENTRIES, Placement},
    exceeds_quota,
    files::Room,
    grantable::Effects,
    refusal::Refusal,
};
use crate::{catalog::bundling::Note, keys, records::Inode};

/// A run of blobs is noted at most this often. The manager waits longer than this for a note to settle.
const NOTING_INTERVAL: Duration = Duration::from_secs(1);
/// The most keys that one extent costs an edit that removes or adds it.
const WRITES_PER_EXTENT: usize = 5;
/// The most keys that a member costs besides: its inode, the totals, and the notes of the file.
const WRITES_PER_MEMBER: usize = 4;

/// The runs of blobs that have been noted lately, so that most small commits cost no key for a note.
pub(super) struct LatelyNoted {
    since: Instant,
    runs: BTreeSet<BlobId>,
}

impl LatelyNoted {
    pub fn new() -> Self {
        Self { since: Instant::now(), runs: BTreeSet::new() }
    }

    /// Returns whether the run that begins with `first` is due to be noted, and takes it to be noted from now on.
    fn insert(&mut self, first: BlobId) -> bool {
        if self.since.elapsed() > NOTING_INTERVAL {
            *self = Self::new();
        }
        self.runs.insert(first)
    }
}

/// A member that nothing stands in the way of.
struct Admitted {
    inode: Inode,
    placement: Placement,
}

impl Namespace {
    pub(super) async fn commit_bundle(
        &mut self,
        tenure: Tenure,
        bundle: &Bundle,
    ) -> std::result::Result<Vec<Verdict>, Refusal> {
        self.check_bundle(tenure, bundle).await.map_err(Refusal::keeping_blobs)?;
        match self.map_members(tenure, bundle).await {
            Err(Refusal { error: Error::Damaged(_), .. }) => Ok(self.decline_all(bundle)),
            outcome => outcome,
        }
    }

    /// Undoes what has been written for a bundle whose blobs are known to be the caller's new ones, and discards them.
    fn decline_all(&mut self, bundle: &Bundle) -> Vec<Verdict> {
        self.roll_back();
        self.edited = None;
        self.effects = Some(Effects::default());
        for written in &bundle.blobs {
            self.discard_unused(written);
        }
        bundle.members.iter().map(|_| Verdict::Declined).collect()
    }

    async fn map_members(
        &mut self,
        tenure: Tenure,
        bundle: &Bundle,
    ) -> std::result::Result<Vec<Verdict>, Refusal> {
        self.prefetch_members(bundle).await.map_err(Refusal::keeping_blobs)?;

        let mut unused = Vec::from_iter(&bundle.blobs);
        let mut verdicts = Vec::new();
        let mut edits = Vec::new();
        for member in &bundle.members {
            let admitted = match self.admit(bundle, member).await {
                Ok(Some(admitted)) => admitted,
                Ok(None) | Err(Error::Damaged(_)) => {
                    verdicts.push(Verdict::Declined);
                    continue;
                }
                Err(error) => return Err(Refusal::keeping_blobs(error)),
            };
            let is_used = |written: &mut &Written| {
                member.pieces.iter().any(|piece| piece.extent.blob == written.blob.id)
            };
            for written in Vec::from_iter(unused.extract_if(.., is_used)) {
                self.record_blob(written).await.map_err(Refusal::keeping_blobs)?;
            }
            verdicts.push(self.map_member(member, admitted).await?);
            edits.extend(self.edited.take().map(|edited| (edited, member)));
        }

        // Nothing is refused from here on.
        let is_full_of_rewrites = verdicts.iter().all(|verdict| matches!(verdict, Verdict::Rewritten));
        for written in &bundle.blobs {
            if unused.iter().any(|other| other.blob.id == written.blob.id) {
                self.discard_unused(written);
            } else if !is_full_of_rewrites {
                self.note_new_blob(written.blob.id);
            }
        }
        for (edited, member) in edits {
            self.note_edit(tenure.session, edited, &member.pieces);
        }
        Ok(verdicts)
    }

    /// Checks that a bundle is well formed, and that its blobs are new ones of the caller's.
    async fn check_bundle(&mut self, tenure: Tenure, Bundle { blobs, members }: &Bundle) -> Result<()> {
        let invalid = |reason| Err(Error::Invalid(format!("the bundle {reason}")));
        let files = BTreeSet::from_iter(members.iter().map(|member| member.inode));
        if files.len() > MAX_FILES || files.len() < members.len() {
            return invalid("has too many files, or one file twice");
        }
        if self.volume.is_snapshot()
            && members.iter().any(|member| matches!(member.source, MemberSource::Writes(_)))
        {
            return invalid("would change a snapshot");
        }
        // Compaction widens only the blobs that one file has to itself.
        let is_unfit = |Written { blob, .. }: &Written| blob.is_archived() || self.is_narrow(blob);
        if !members.is_empty() && blobs.iter().any(is_unfit) {
            return invalid("is not in stripes of the volume's width");
        }
        let pieces = Vec::from_iter(members.iter().flat_map(|member| &member.pieces).copied());
        self.check_blobs(tenure.writer, blobs, &pieces).await
    }

    /// Reads in one round trip the keys that the members would otherwise read one at a time.
    async fn prefetch_members(&mut self, bundle: &Bundle) -> Result<()> {
        let mut wanted = BTreeSet::new();
        for Member { inode, source, .. } in &bundle.members {
            wanted.insert(self.keys.inode(*inode));
            if let MemberSource::Extents(extents) = source
                && let Some(first) = extents.first()
            {
                wanted.insert(self.keys.blob(first.blob));
                wanted.insert(keys::with(&self.keys.references(first.blob), inode.0));
            }
        }
        for Member { inode, pieces, .. } in &bundle.members {
            let references = pieces.first().map(|piece| self.keys.references(piece.extent.blob));
            wanted.extend(references.map(|references| keys::with(&references, inode.0)));
        }
        self.store.prefetch(wanted.into_iter().collect()).await
    }

    /// Checks everything that could refuse a member, and writes nothing.
    async fn admit(&mut self, bundle: &Bundle, member: &Member) -> Result<Option<Admitted>> {
        let is_plain = |inode: &Inode| {
            inode.attr.is_file() && inode.pending.is_empty() && !inode.attr.ownership.exists()
        };
        if !self.store.territory.is_home(member.inode) {
            return Ok(None);
        }
        let Some(inode) = self.find_inode(member.inode).await?.filter(is_plain) else { return Ok(None) };
        let Ok(placement) = Placement::of(&member.pieces, inode.attr.size) else { return Ok(None) };
        if member.pieces.is_empty() || placement.has_overlaps() {
            return Ok(None);
        }

        let displaced = match &member.source {
            MemberSource::Writes(_) => inode.attr.extents as usize,
            MemberSource::Extents(read) => read.len(),
        };
        let writes = WRITES_PER_MEMBER + WRITES_PER_EXTENT * (displaced + member.pieces.len());
        // Each blob has a record or is garbage, and has a note. The request slot and the batch's count take two more.
        let reserved = MAX_LIST_ENTRIES + 2 * bundle.blobs.len() + 2;
        if self.store.operation_writes() + writes + reserved > MAX_BATCH_WRITES {
            return Ok(None);
        }

        let is_admitted = match &member.source {
            MemberSource::Writes(_) => {
                let usage = self.usage().await?;
                let added: u64 = member.pieces.iter().map(|piece| piece.extent.len).sum();
                !exceeds_quota(usage, usage.stored_bytes.saturating_add(added))
                    && self.check_room().is_ok()
                    && self.folders_have_room(&inode, added).await?
            }
            MemberSource::Extents(read) => {
                placement.size == inode.attr.size
                    && self.is_in_place(&inode, &placement.replacements, read).await?
            }
        };
        Ok(is_admitted.then_some(Admitted { inode, placement }))
    }

    async fn map_member(
        &mut self,
        member: &Member,
        admitted: Admitted,
    ) -> std::result::Result<Verdict, Refusal> {
        let Admitted { mut inode, placement: Placement { replacements, size } } = admitted;
        let MemberSource::Writes(written) = member.source else {
            self.edit(&mut inode, replacements).await.map_err(Refusal::keeping_blobs)?;
            return Ok(Verdict::Rewritten);
        };

        self.now = written;
        match self.try_change_bytes(&mut inode, size, replacements).await.map_err(Refusal::keeping_blobs)? {
            Room::Enough => {}
            // The engine has filled up since the member was admitted.
            Room::Lacking => return Err(Refusal::discarding_blobs(Error::Errno(libc::ENOSPC))),
        }
        if inode.attr.extents > 1 {
            self.note_for_compaction(&inode);
        }
        Ok(Verdict::Written(inode.attr))
    }

    /// Notes the blobs that a commit has given to a file, if the file is small. The commit must be past refusal.
    pub(super) fn note_if_small(&mut self, inode: &Inode, blobs: &[Written]) {
        if is_small(self.volume.spec.layout, inode.attr.stored_bytes) {
            for written in blobs {
                self.note_new_blob(written.blob.id);
            }
        }
    }

    pub(super) fn note_new_blob(&mut self, blob: BlobId) {
        let note = Note::of_run(self.volume.id, blob, self.store.sequence.committed.unwrap_or(0));
        if self.lately_noted.insert(note.first) {
            self.store.put(note.key(), &note);
        }
    }

    /// Notes that one of the files that shared a blob no longer uses it.
    pub(super) fn note_thinned_blob(&mut self, blob: BlobId) {
        let note = Note::of_blob(self.volume.id, blob, self.store.sequence.committed.unwrap_or(0));
        self.store.put(note.key(), &note);
    }
}
