//! Listing a source, and starting an import of it. All of this is done under the root's lock.

use std::{convert::Infallible, time::Instant};

use anyhow::{Context as _, Result};
use millrace_protocol::dataset::{DatasetState, DatasetUpdate, Revision};

use super::{
    Import, LOCK, POLL_INTERVAL, pause_after_report,
    plan::{PAGES, Plan},
    reuse::Reusable,
    room::room_for,
    sha256::Sha256,
    workspace::{DONE_PREFIX, Workspace},
};
use crate::{
    index,
    manifest::{Kind, Object},
    source::{Listing, Tally},
    store::{Directory, MANIFEST},
};

/// A source as it was listed, after the filter.
pub struct Survey {
    /// The revision that it would make, with no digest or directory yet.
    pub revision: Revision,
    /// Its objects, in the manifest's order.
    objects: Vec<Object>,
}

/// A digest that tells whether a source has changed, with no need to read it. The catalog stores these, so the text
/// that is hashed is a format, with the names of `Kind`'s variants.
fn listing_digest(source_id: &str, objects: &[Object]) -> String {
    let mut digest = blake3::Hasher::new();
    digest.update(source_id.as_bytes());
    for Object { path, kind, size, version, .. } in objects {
        digest.update(format!("\0{kind:?}\0{size}\0{version}\0").as_bytes()).update(path);
    }
    digest.finalize().to_string()
}

/// Checks the SHA-256 of each empty file, which no part will read.
fn check_empty_files(objects: &mut [Object]) -> Result<()> {
    for object in objects.iter_mut().filter(|object| object.size == 0) {
        Sha256::new().check(object)?;
        object.sha256 = None;
    }
    Ok(())
}

fn is_revision(state: &DatasetState, directory: &str) -> bool {
    state.revisions.iter().any(|revision| revision.directory == directory)
}

/// The workspaces that earlier attempts left. Starting an import retires them.
async fn abandoned_workspaces(root: &Directory, state: &DatasetState) -> Result<Vec<String>> {
    let mut names = root.names().await?;
    names.retain(|name| name != LOCK && !is_revision(state, name) && !state.retired.contains(name));
    Ok(names)
}

/// Finds what the newest revision and the abandoned workspaces have of these objects. None of those directories can be
/// removed until this import has started.
async fn find_reusable(
    root: &Directory,
    state: &DatasetState,
    abandoned: &[String],
    source_id: &str,
    objects: Vec<Object>,
) -> Result<Reusable> {
    let mut reusable = Reusable::new(objects);
    let newest = state.revision(None).map(|newest| &newest.directory);
    for earlier in newest.into_iter().chain(abandoned) {
        let Some(directory) = root.child(earlier).await? else { continue };
        let mut names = directory.names().await?;
        if is_revision(state, earlier) {
            names.retain(|name| name == MANIFEST);
        } else {
            names.retain(|name| name == PAGES || name.starts_with(DONE_PREFIX));
        }
        // The first location that is found for a piece counts, and this puts finished parts before the plan's pages.
        names.sort();
        for name in names {
            reusable.learn(source_id, &directory, &name).await?;
        }
    }
    reusable.settle();
    Ok(reusable)
}

impl Import<'_> {
    /// What stands for the source in a manifest.
    fn source_id(&self) -> String {
        blake3::hash(self.source.location().as_bytes()).to_string()
    }

    pub(super) async fn survey(&self, found: &Tally) -> Result<Survey> {
        let mut listing = self.source.list(&self.filter, found).await?;
        let skipped = self.filter.select(&self.source.location(), &mut listing)?;
        let Listing { objects, snapshot, .. } = listing;
        let revision = Revision {
            listing: listing_digest(&self.source_id(), &objects),
            snapshot,
            files: objects.iter().filter(|object| object.kind != Kind::Directory).count() as u64,
            bytes: objects.iter().map(|object| object.size).sum(),
            skipped,
            ..Revision::default()
        };
        Ok(Survey { revision, objects })
    }

    /// Reports the count whenever it has grown. A report that fails is no reason to lose the listing.
    async fn report_listing(&self, found: &Tally) -> Infallible {
        let mut reported = 0;
        loop {
            let began = Instant::now();
            let files = found.files();
            if files > reported
                && self.update(DatasetUpdate::Found { run: self.run.into(), files }).await.is_ok()
            {
                reported = files;
            }
            pause_after_report(began).await;
        }
    }

    /// Lists the source, and writes a plan in a new workspace. If the source is as the newest revision found it, this
    /// publishes that revision again and returns `None`.
    pub(super) async fn plan(&self, root: &Directory, state: &DatasetState) -> Result<Option<Workspace>> {
        let found = Tally::default();
        let Survey { mut revision, mut objects } = tokio::select! {
            survey = self.survey(&found) => survey?,
            never = self.report_listing(&found) => match never {},
        };
        index::check_size(&objects)?;
        check_empty_files(&mut objects)?;
        let name = format!("{:032x}", fastrand::u128(..));
        revision.directory = name.clone();

        if state.proof.is_some() {
            self.offer_proof(&revision.listing).await?;
        }
        let abandoned = abandoned_workspaces(root, state).await?;
        let started = DatasetUpdate::Started {
            run: self.run.into(),
            directory: name.clone(),
            abandoned: abandoned.clone(),
        };

        if let Some(newest) = state.revision(None)
            && newest.listing == revision.listing
        {
            revision.digest = newest.digest.clone();
            revision.directory = newest.directory.clone();
            self.update(started).await?;
            self.update(DatasetUpdate::Imported { run: self.run.into(), revision }).await?;
            return Ok(None);
        }

        let source_id = self.source_id();
        let reusable = find_reusable(root, state, &abandoned, &source_id, objects).await?;
        self.await_room(room_for(reusable.pieces())).await?;
        let directory = root.make_child(&name).await?;
        reusable.link_packs(&directory).await?;
        Plan::write(&directory, revision, &source_id, reusable.pieces()).await?;

        // This retires the abandoned workspaces, so it comes only after their packs have been linked.
        self.update(started).await?;
        let workspace = Workspace::open(name, directory).await?;
        Ok(Some(workspace.context("the import's plan has gone")?))
    }

    /// Records the listing's digest, by which this Dataset may prove its right to adopt an earlier one's volume.
    /// Returns once the listing has turned out to match none.
    async fn offer_proof(&self, listing: &str) -> Result<()> {
        self.update(DatasetUpdate::Listed { run: self.run.into(), listing: listing.into() }).await?;
        loop {
            let state = self.state().await?;
            self.check_wanted(&state)?;
            if state.proof.is_none() {
                return Ok(());
            }
            tokio::time::sleep(POLL_INTERVAL).await;
        }
    }
}
