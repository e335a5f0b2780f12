//! Finding the pieces of a listing that the pool already has, so that they are not read again.
//!
//! A piece is reused if an earlier page from the same source gives a location for the same path, size and version, and
//! its pack is still there. A pack of which less than half is wanted is rewritten, which bounds the waste that
//! refreshes leave.

use std::collections::{HashMap, hash_map::Entry};

use anyhow::Result;
use millrace_core::ids::InodeId;

use crate::{
    manifest::{Location, Object, Piece, order, piece_count, piece_len},
    store::{Directory, pack_name},
};

/// A pack in an earlier directory.
struct EarlierPack {
    inode: InodeId,
    size: u64,
}

/// A listing, with what the pool already has of it.
pub struct Reusable {
    /// The objects, in the manifest's order.
    objects: Vec<Object>,
    /// Where each object's pieces begin in `locations` and `is_checked`.
    starts: Vec<usize>,
    /// Where each piece is, if the pool has it.
    locations: Vec<Option<Location>>,
    /// Whether each piece was found with no SHA-256 left to check.
    is_checked: Vec<bool>,
    /// Every pack that `locations` names, and perhaps others.
    packs: HashMap<u64, EarlierPack>,
}

impl Reusable {
    pub fn new(objects: Vec<Object>) -> Self {
        let mut starts = Vec::with_capacity(objects.len());
        let mut count = 0;
        for object in &objects {
            starts.push(count);
            count += piece_count(object.size) as usize;
        }
        Self {
            objects,
            starts,
            locations: vec![None; count],
            is_checked: vec![false; count],
            packs: HashMap::new(),
        }
    }

    /// Notes the pieces that are still what the source has, from a manifest, a plan's pages or a finished part.
    pub async fn learn(&mut self, source_id: &str, directory: &Directory, name: &str) -> Result<()> {
        let Some(file) = directory.open(name).await? else { return Ok(()) };
        let mut offset = 0;
        while let Some(page) = file.next_page(&mut offset).await?
            && page.source == source_id
        {
            for piece in page.pieces {
                let Some(location) = piece.place else { continue };
                let Some(at) = self.still_wanted(&piece) else { continue };
                if let Entry::Vacant(vacant) = self.packs.entry(location.pack) {
                    let Some(attr) = directory.stat(&pack_name(location.pack)).await? else { continue };
                    vacant.insert(EarlierPack { inode: attr.id, size: attr.size });
                }
                self.locations[at] = Some(location);
                self.is_checked[at] = piece.object.sha256.is_none();
            }
        }
        Ok(())
    }

    /// An earlier piece's index in `locations`, if the listing has that very piece and it has not been found yet.
    fn still_wanted(&self, Piece { object, number, .. }: &Piece) -> Option<usize> {
        let found = self.objects.binary_search_by(|listed| order(&listed.path, &object.path)).ok()?;
        let listed = &self.objects[found];
        if listed.size != object.size || listed.version != object.version {
            return None;
        }
        debug_assert!(*number < piece_count(listed.size), "decoding a page bounds its pieces' numbers");
        let at = self.starts[found] + *number as usize;
        self.locations[at].is_none().then_some(at)
    }

    /// Makes the decisions that concern whole files. It must follow the last `learn`.
    pub fn settle(&mut self) {
        for (object, &start) in self.objects.iter_mut().zip(&self.starts) {
            let pieces = start..start + piece_count(object.size) as usize;
            // A version covers the checksum, which need not be checked twice.
            if !self.is_checked[pieces.clone()].contains(&false) {
                object.sha256 = None;
            }
            // A file that can now be read only from its start cannot be continued.
            let locations = &mut self.locations[pieces];
            if object.sequential && locations.contains(&None) {
                locations.fill(None);
            }
        }
    }

    /// Links the earlier packs into a new workspace, where they outlive the directories that they came from.
    pub async fn link_packs(&self, directory: &Directory) -> Result<()> {
        let links: Vec<_> = self.packs.iter().map(|(id, pack)| (pack.inode, pack_name(*id))).collect();
        directory.link_all(&links).await
    }

    /// The pieces of the plan, in order.
    pub fn pieces(&self) -> impl Iterator<Item = Piece> + Send {
        let live_bytes = self.live_bytes();
        self.numbered().zip(&self.locations).map(move |((object, number), &location)| {
            let repack =
                location.is_some_and(|Location { pack, .. }| 2 * live_bytes[&pack] < self.packs[&pack].size);
            Piece { object: object.clone(), number, place: location, repack }
        })
    }

    /// The object and the number of each piece, in the order of `locations`.
    fn numbered(&self) -> impl Iterator<Item = (&Object, u64)> + Send {
        self.objects
            .iter()
            .flat_map(|object| (0..piece_count(object.size)).map(move |number| (object, number)))
    }

    /// How much of each pack is still wanted.
    fn live_bytes(&self) -> HashMap<u64, u64> {
        let mut live = HashMap::new();
        for ((object, number), location) in self.numbered().zip(&self.locations) {
            if let Some(location) = location {
                *live.entry(location.pack).or_default() += piece_len(object.size, number);
            }
        }
        live
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manifest::Kind;

    #[test]
    fn a_file_keeps_its_checksum_unless_all_of_it_was_checked() {
        let sha256 = Some(Box::new([7; 32].into()));
        let object = Object { sha256, ..Object::new(b"f", Kind::File, 40 << 20, "") };
        for checked in [[true, true], [true, false], [false, true], [false, false]] {
            let mut reusable = Reusable { is_checked: checked.into(), ..Reusable::new(vec![object.clone()]) };
            reusable.settle();
            assert_eq!(reusable.objects[0].sha256.is_none(), checked == [true, true]);
        }
    }
}
