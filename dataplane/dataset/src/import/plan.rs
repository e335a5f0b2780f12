//! Listing a source, and deciding what of it must be read.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

use anyhow::{Context as _, Result};
use millrace_core::{ids::InodeId, record};
use millrace_protocol::dataset::{DatasetState, DatasetUpdate, Revision};
use ring::{digest, digest::SHA256};
use serde::{Deserialize, Serialize};

use super::{Import, LOCK, Site, pack::check_sha256, parts::Parts};
use crate::{
    index,
    manifest::{Kind, Object, Page, Piece, Place, order, piece_count, piece_len},
    source::Listing,
    store::{Directory, File, MANIFEST, Packs, pack_name},
};

/// The outline, which is written last. Removing it voids the plan.
pub const PLAN: &str = "plan";
pub const PAGES: &str = "pages";

#[derive(Serialize, Deserialize)]
pub struct Part {
    offset: u64,
    pub bytes_to_do: u64,
}

pub struct Plan {
    /// With no digest yet.
    pub revision: Revision,
    pub parts: Vec<Part>,
    pub file: File,
}

impl Plan {
    pub async fn open(directory: &Directory) -> Result<Option<Self>> {
        let (Some(outline), Some(file)) = (directory.open(PLAN).await?, directory.open(PAGES).await?) else {
            return Ok(None);
        };
        let (revision, parts) =
            record::decode(&outline.read(0, outline.len.try_into()?, false).await?.concat())?;
        Ok(Some(Self { revision, parts, file }))
    }

    pub async fn page(&self, part: usize) -> Result<Page> {
        self.file.page(&mut { self.parts[part].offset }).await?.context("the import's plan is cut short")
    }
}

/// What the pool already has of a listing.
struct Known {
    objects: Vec<Object>,
    /// Where each object's pieces begin in `places`.
    starts: Vec<usize>,
    places: Vec<Option<Place>>,
    /// Whether each place is of a file that has no SHA-256 left to check.
    checked: Vec<bool>,
    /// Each pack's inode and size.
    packs: HashMap<u64, (InodeId, u64)>,
}

impl Known {
    fn new(objects: Vec<Object>) -> Self {
        let mut count = 0;
        let start = |object: &Object| {
            count += piece_count(object.size) as usize;
            count - piece_count(object.size) as usize
        };
        let starts = objects.iter().map(start).collect();
        Self {
            objects,
            starts,
            places: vec![None; count],
            checked: vec![false; count],
            packs: HashMap::new(),
        }
    }

    /// Notes the pieces of a manifest, a plan or a finished part that are still what the source has.
    async fn learn(&mut self, source: &str, directory: &Directory, name: &str) -> Result<()> {
        let (Some(file), mut offset) = (directory.open(name).await?, 0) else { return Ok(()) };
        while let Some(page) = file.page(&mut offset).await?.filter(|page| page.source == source) {
            for Piece { object, number, place, .. } in page.pieces {
                let found = self.objects.binary_search_by(|listed| order(&listed.path, &object.path));
                let (Ok(at), Some(place)) = (found, place) else { continue };
                let listed = &self.objects[at];
                let slot = self.starts[at] + number as usize;
                if (listed.size, &listed.version) != (object.size, &object.version)
                    || self.places[slot].is_some()
                {
                    continue;
                }
                if let Entry::Vacant(vacant) = self.packs.entry(place.pack) {
                    let Some(attr) = directory.stat(&pack_name(place.pack)).await? else { continue };
                    vacant.insert((attr.id, attr.size));
                }
                self.places[slot] = Some(place);
                self.checked[slot] = object.sha256.is_none();
            }
        }
        Ok(())
    }

    /// Decides about whole files, once every piece has been learned.
    fn settle(&mut self) {
        for (object, &start) in self.objects.iter_mut().zip(&self.starts) {
            let slots = start..start + piece_count(object.size) as usize;
            // A version covers the checksum, which need not be checked twice.
            object.sha256.take_if(|_| !self.checked[slots.clone()].contains(&false));
            // A file that can now be read only from its start cannot be continued.
            if object.sequential && self.places[slots.clone()].contains(&None) {
                self.places[slots].fill(None);
            }
        }
    }

    /// How much of each pack is still wanted.
    fn live_bytes(&self) -> HashMap<u64, u64> {
        let lens = self
            .objects
            .iter()
            .flat_map(|object| (0..piece_count(object.size)).map(|number| piece_len(object.size, number)));
        let mut live = HashMap::new();
        for (place, len) in self.places.iter().zip(lens) {
            place.inspect(|place| *live.entry(place.pack).or_default() += len);
        }
        live
    }

    fn pieces(&self) -> impl Iterator<Item = Piece> + Send {
        let live = self.live_bytes();
        let numbered = self
            .objects
            .iter()
            .flat_map(|object| (0..piece_count(object.size)).map(move |number| (object, number)));
        numbered.zip(&self.places).map(move |((object, number), &place)| {
            let repack = place.is_some_and(|place| 2 * live[&place.pack] < self.packs[&place.pack].1);
            Piece { object: object.clone(), number, place, repack }
        })
    }

    async fn write(&self, source: &str, dataset_bytes: u64, file: &mut File) -> Result<Vec<Part>> {
        let mut parts = Vec::new();
        for (pieces, bytes_to_do) in Parts::new(self.pieces(), dataset_bytes) {
            parts.push(Part { offset: file.len, bytes_to_do });
            file.append(&Page { source: source.into(), pieces }.encode()?).await?;
        }
        file.sync().await.map(|()| parts)
    }
}

fn listing_digest(source: &str, objects: &[Object]) -> String {
    let mut digest = blake3::Hasher::new();
    digest.update(source.as_bytes());
    for Object { path, kind, size, version, .. } in objects {
        digest.update(format!("\0{kind:?}\0{size}\0{version}\0").as_bytes()).update(path);
    }
    digest.finalize().to_string()
}

impl Import<'_> {
    /// Returns if the listing turns out to match no Dataset that this one could adopt.
    async fn prove(&self, listing: &str) -> Result<()> {
        self.update(DatasetUpdate::Listed { run: self.run.into(), listing: listing.into() }).await?;
        loop {
            let state = self.state().await?;
            self.check_wanted(&state)?;
            if state.proof.is_none() {
                return Ok(());
            }
            tokio::time::sleep(super::REPORT_INTERVAL).await;
        }
    }

    /// What stands for the source in a manifest.
    fn source_id(&self) -> String {
        blake3::hash(self.source.location().as_bytes()).to_string()
    }

    /// Lists the source. Returns the revision that it would make, with no digest or directory yet, and its objects.
    pub(super) async fn survey(&self) -> Result<(Revision, Vec<Object>)> {
        let mut listing = self.source.list(&self.filter).await?;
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
        Ok((revision, objects))
    }

    /// `None` if the source has not changed, in which case the import is over.
    pub(super) async fn plan(&self, root: &Directory, state: &DatasetState) -> Result<Option<Site>> {
        let (mut revision, mut objects) = self.survey().await?;
        index::check_size(&objects)?;
        for object in objects.iter_mut().filter(|object| object.size == 0) {
            check_sha256(object, digest::Context::new(&SHA256))?;
            object.sha256 = None;
        }
        let source = self.source_id();
        let name = format!("{:032x}", fastrand::u128(..));
        revision.directory = name.clone();
        if state.proof.is_some() {
            self.prove(&revision.listing).await?;
        }
        let mut abandoned = root.names().await?;
        let is_kept = |name: &String| state.revisions.iter().any(|revision| revision.directory == *name);
        abandoned.retain(|name| name != LOCK && !is_kept(name) && !state.retired.contains(name));
        let started = DatasetUpdate::Started {
            run: self.run.into(),
            directory: name.clone(),
            abandoned: abandoned.clone(),
        };

        if let Some(Revision { digest, directory, .. }) =
            state.revision(None).filter(|newest| newest.listing == revision.listing).cloned()
        {
            self.update(started).await?;
            self.update(DatasetUpdate::Imported {
                run: self.run.into(),
                revision: Revision { digest, directory, ..revision },
            })
            .await?;
            return Ok(None);
        }
        // Neither the newest revision nor an abandoned attempt can be removed until this one has started.
        let mut known = Known::new(objects);
        for earlier in state.revision(None).map(|newest| &newest.directory).into_iter().chain(&abandoned) {
            let Some(directory) = root.child(earlier).await? else { continue };
            let mut names = directory.names().await?;
            names.retain(|name| {
                if is_kept(earlier) { name == MANIFEST } else { name == PAGES || name.starts_with("done-") }
            });
            names.sort();
            for name in names {
                known.learn(&source, &directory, &name).await?;
            }
        }
        known.settle();
        let directory = root.make_child(&name).await?;
        let links: Vec<_> = known.packs.iter().map(|(pack, (inode, _))| (*inode, pack_name(*pack))).collect();
        for batch in links.chunks(64) {
            futures::future::try_join_all(batch.iter().map(|(inode, name)| directory.link(*inode, name)))
                .await?;
        }
        let mut pages = directory.draft().await?;
        let parts = known.write(&source, revision.bytes, &mut pages.file).await?;
        pages.finish(PAGES).await?;
        let mut outline = directory.draft().await?;
        outline.file.append(&record::stored(&(revision, parts))).await?;
        outline.finish(PLAN).await?;
        self.update(started).await?;
        let plan = Plan::open(&directory).await?.context("the import's plan has gone")?;
        Ok(Some(Site { name, packs: Arc::new(Packs::new(directory)), plan }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_keeps_its_checksum_unless_all_of_it_was_checked() {
        let sha256 = Some(Box::new([7; 32].into()));
        let object = Object { sha256, ..Object::new(b"f", Kind::File, 40 << 20, "") };
        for checked in [[true, true], [true, false], [false, true], [false, false]] {
            let mut known = Known { checked: checked.into(), ..Known::new(vec![object.clone()]) };
            known.settle();
            assert_eq!(known.objects[0].sha256.is_none(), checked == [true, true]);
        }
    }
}
