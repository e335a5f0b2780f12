//! Joining the finished parts into a manifest, and publishing it.

use std::collections::HashSet;

use anyhow::{Context as _, Result};
use futures::{StreamExt, TryStreamExt, stream};
use millrace_protocol::dataset::{DatasetUpdate, Revision};
use ring::{digest, digest::SHA256};
use tokio_util::task::AbortOnDropHandle;

use super::{
    Import, Site, done_name,
    pack::{RANGE_BYTES, check_sha256},
    plan::{PAGES, PLAN},
};
use crate::{
    manifest::{Page, Piece, piece_count},
    store::{Directory, MANIFEST, Packs, pack_name},
};

const CONCURRENT_CHECKS: usize = 8;

async fn finished(site: &Site, part: usize) -> Result<Page> {
    if site.plan.parts[part].bytes_to_do == 0 {
        return site.plan.page(part).await;
    }
    let done = site.directory().open(&done_name(part)).await?.context("a finished part has gone")?;
    done.page(&mut 0).await?.context("a finished part is empty")
}

async fn sha256(packs: &Packs, pieces: &[(usize, Piece)]) -> Result<digest::Context> {
    let mut digest = digest::Context::new(&SHA256);
    for (place, len) in pieces.iter().filter_map(|(_, piece)| Some((piece.place?, piece.len()))) {
        for offset in (0..len).step_by(RANGE_BYTES as usize) {
            let parts = packs
                .read(place.pack, place.offset + offset, (len - offset).min(RANGE_BYTES) as u32, false)
                .await?;
            parts.iter().for_each(|bytes| digest.update(bytes));
        }
    }
    Ok(digest)
}

/// Checks whole files, each given as its pieces and their parts.
async fn check(site: &Site, files: Vec<Vec<(usize, Piece)>>) -> Result<()> {
    let start = |pieces: Vec<(usize, Piece)>| {
        let packs = site.packs.clone();
        AbortOnDropHandle::new(tokio::spawn(async move { (sha256(&packs, &pieces).await, pieces) }))
    };
    let mut digests = stream::iter(files).map(start).buffered(CONCURRENT_CHECKS);
    while let Some((digest, pieces)) = digests.try_next().await? {
        if let Err(error) = check_sha256(&pieces[0].1.object, digest?) {
            // Or the next attempt would take the same bytes for done.
            let names: Vec<String> =
                pieces.iter().map(|(part, _)| done_name(*part)).chain([PLAN.into(), PAGES.into()]).collect();
            site.directory().remove_all(&names).await?;
            return Err(error);
        }
    }
    Ok(())
}

/// Gives a revision that has been imported again the source's new versions, and leaves its bytes in place.
async fn adopt_versions(site: &Site, home: &Directory) -> Result<()> {
    let old = home.open(MANIFEST).await?;
    let new = site.directory().open(MANIFEST).await?;
    let (old, new) = old.zip(new).context("a manifest has gone")?;
    let mut merged = home.draft().await?;
    let mut places = std::collections::VecDeque::new();
    let mut offsets = (0, 0);
    while let Some(mut page) = new.page(&mut offsets.1).await? {
        while places.len() < page.pieces.len() {
            let earlier =
                old.page(&mut offsets.0).await?.context("the manifest does not match its revision")?;
            places.extend(earlier.pieces.iter().map(|piece| piece.place));
        }
        page.pieces.iter_mut().for_each(|piece| piece.place = places.pop_front().flatten());
        merged.file.append(&page.encode()?).await?;
    }
    merged.finish(MANIFEST).await
}

impl Import<'_> {
    pub(super) async fn finish(&self, root: &Directory, site: &Site) -> Result<()> {
        let mut manifest = site.directory().draft().await?;
        let mut digest = blake3::Hasher::new();
        let mut packs = HashSet::new();
        let mut unchecked = Vec::new();
        let mut file = Vec::new();
        let mut pages =
            stream::iter(0..site.plan.parts.len()).map(|part| finished(site, part)).buffered(4).enumerate();
        while let Some((part, page)) = pages.next().await {
            let mut page = page?;
            for piece in &mut page.pieces {
                if piece.object.sha256.is_some() {
                    file.push((part, piece.clone()));
                    if piece.number + 1 == piece_count(piece.object.size) {
                        unchecked.push(std::mem::take(&mut file));
                    }
                }
                piece.object.sha256 = None;
                piece.add_to(&mut digest);
                packs.extend(piece.place.map(|place| place.pack));
            }
            manifest.file.append(&page.encode()?).await?;
        }
        check(site, unchecked).await?;
        manifest.finish(MANIFEST).await?;

        let mut revision = Revision { digest: digest.finalize().to_string(), ..site.plan.revision.clone() };
        let known = self.state().await?.revision(Some(&revision.digest)).map(|known| known.directory.clone());
        if let Some(home) = known {
            adopt_versions(site, &root.child(&home).await?.context("a revision has gone")?).await?;
            revision.directory = home;
        }
        let is_new = revision.directory == site.name;
        self.update(DatasetUpdate::Imported { run: self.run.into(), revision }).await?;
        if is_new {
            // What a crash leaves here goes with the revision.
            let mut names = site.directory().names().await?;
            let packs = packs.into_iter().map(pack_name).collect::<HashSet<_>>();
            names.retain(|name| name != MANIFEST && !packs.contains(name));
            site.directory().remove_all(&names).await?;
        }
        Ok(())
    }
}
