//! Joining the finished parts into a manifest, and publishing it. All of this is done under the root's lock.

use std::{
    collections::{HashSet, VecDeque},
    mem,
};

use anyhow::{Context as _, Result};
use futures::{StreamExt, TryStreamExt, stream};
use millrace_protocol::dataset::{DatasetUpdate, Revision};
use tokio_util::task::AbortOnDropHandle;

use super::{Import, fetch::RANGE_BYTES, sha256::Sha256, workspace::Workspace};
use crate::{
    manifest::{Piece, piece_count},
    store::{Directory, File, MANIFEST, Packs, Readahead, pack_name},
};

const CONCURRENT_PAGES: usize = 4;
const CONCURRENT_CHECKS: usize = 8;

impl Import<'_> {
    pub(super) async fn finish(&self, root: &Directory, workspace: &Workspace) -> Result<()> {
        let mut manifest = workspace.directory().draft().await?;
        let Joined { digest, packs, unchecked } = join_pages(workspace, &mut manifest.file).await?;
        check_files(workspace, unchecked).await?;
        manifest.finish(MANIFEST).await?;

        let mut revision = Revision { digest, ..workspace.plan.revision.clone() };
        if let Some(same) = self.state().await?.revision(Some(&revision.digest)) {
            if same.locked_until_s == 0 {
                let directory = root.child(&same.directory).await?.context("a revision has gone")?;
                adopt_versions(workspace, &directory).await?;
            }
            revision.directory = same.directory.clone();
        }

        let is_new = revision.directory == workspace.name;
        self.update(DatasetUpdate::Imported { run: self.run.into(), revision }).await?;
        if is_new {
            remove_all_but_revision(workspace, packs).await?;
        }
        Ok(())
    }
}

/// What was learned from writing the manifest.
struct Joined {
    /// The revision's digest.
    digest: String,
    /// The packs that the manifest names.
    packs: HashSet<u64>,
    unchecked: Vec<UncheckedFile>,
}

/// A file whose SHA-256 has yet to be checked.
#[derive(Default)]
struct UncheckedFile {
    pieces: Vec<Piece>,
    /// The part that each piece is in.
    parts: Vec<usize>,
}

/// Appends every part's page to `manifest`. That records no SHA-256, so it must not get its name until they are
/// checked.
async fn join_pages(workspace: &Workspace, manifest: &mut File) -> Result<Joined> {
    let mut digest = blake3::Hasher::new();
    let mut packs = HashSet::new();
    let mut unchecked = Vec::new();
    let mut current = UncheckedFile::default();

    let mut pages = stream::iter(0..workspace.plan.parts.len())
        .map(|part| workspace.finished_page(part))
        .buffered(CONCURRENT_PAGES)
        .enumerate();
    while let Some((part, page)) = pages.next().await {
        let mut page = page?;
        for piece in &mut page.pieces {
            if piece.object.sha256.is_some() {
                current.pieces.push(piece.clone());
                current.parts.push(part);
                if piece.number + 1 == piece_count(piece.object.size) {
                    unchecked.push(mem::take(&mut current));
                }
                piece.object.sha256 = None;
            }
            piece.add_to(&mut digest);
            if let Some(location) = piece.place {
                packs.insert(location.pack);
            }
        }
        manifest.append(&page.encode()?).await?;
    }
    Ok(Joined { digest: digest.finalize().to_string(), packs, unchecked })
}

/// Reads each file back from the pool, and checks its SHA-256.
///
/// Only a mismatch discards anything: the file's parts, whose bytes the next attempt would otherwise reuse. A failure
/// to read says nothing of the bytes.
async fn check_files(workspace: &Workspace, files: Vec<UncheckedFile>) -> Result<()> {
    let start = |file: UncheckedFile| {
        let packs = workspace.packs.clone();
        AbortOnDropHandle::new(tokio::spawn(async move { (read_back(&packs, &file).await, file) }))
    };
    let mut read = stream::iter(files).map(start).buffered(CONCURRENT_CHECKS);
    while let Some((sha256, file)) = read.try_next().await? {
        if let Err(mismatch) = sha256?.check(&file.pieces[0].object) {
            workspace.discard_parts(file.parts.into_iter()).await?;
            return Err(mismatch.into());
        }
    }
    Ok(())
}

async fn read_back(packs: &Packs, file: &UncheckedFile) -> Result<Sha256> {
    let mut sha256 = Sha256::new();
    for piece in &file.pieces {
        let Some(location) = piece.place else { continue };
        for offset in (0..piece.len()).step_by(RANGE_BYTES as usize) {
            let len = (piece.len() - offset).min(RANGE_BYTES) as u32;
            for bytes in &packs.read(location.pack, location.offset + offset, len, Readahead::Off).await? {
                sha256.update(bytes);
            }
        }
    }
    Ok(sha256)
}

/// Gives a revision that has been imported again the source's new versions, so that the next refresh need not read the
/// same files once more. The revision keeps its packs and locations, which nodes may be reading.
async fn adopt_versions(workspace: &Workspace, revision: &Directory) -> Result<()> {
    let old = revision.open(MANIFEST).await?;
    let new = workspace.directory().open(MANIFEST).await?;
    let (old, new) = old.zip(new).context("a manifest has gone")?;

    // The manifests have the same pieces, but their pages may end at different ones.
    let mut merged = revision.draft().await?;
    let mut old_locations = VecDeque::new();
    let mut old_offset = 0;
    let mut new_offset = 0;
    while let Some(mut page) = new.next_page(&mut new_offset).await? {
        while old_locations.len() < page.pieces.len() {
            let old_page =
                old.next_page(&mut old_offset).await?.context("the manifest does not match its revision")?;
            old_locations.extend(old_page.pieces.iter().map(|piece| piece.place));
        }
        for piece in &mut page.pieces {
            piece.place = old_locations.pop_front().flatten();
        }
        merged.file.append(&page.encode()?).await?;
    }
    merged.finish(MANIFEST).await
}

/// Leaves only the manifest and its packs. If a crash interrupts this, the rest is removed with the revision.
async fn remove_all_but_revision(workspace: &Workspace, packs: HashSet<u64>) -> Result<()> {
    let mut names = workspace.directory().names().await?;
    let packs: HashSet<String> = packs.into_iter().map(pack_name).collect();
    names.retain(|name| name != MANIFEST && !packs.contains(name));
    workspace.directory().remove_all(&names).await
}
