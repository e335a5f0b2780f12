//! Building an index from a manifest, and checking that the manifest is a tree within the limits.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use zerocopy::FromZeros;

use super::{Index, KINDS, ROOT, Row, Scratch, column::Column};
use crate::manifest::{Kind, Object, PAGE_HEADER_BYTES, Page, Piece, piece_count};

// These bound what a tenant's manifest can take of a node's disk, and keep every offset within a `u32`.
const MAX_ENTRIES: usize = 100_000_000;
const MAX_NAMES_BYTES: usize = 4_000_000_000;

fn components(path: &[u8]) -> impl Iterator<Item = &[u8]> {
    path.split(|&byte| byte == b'/')
}

/// Fails unless an index can be built for a revision of these objects, which are in order.
pub fn check_size(objects: &[Object]) -> Result<()> {
    let mut nodes = 1;
    let mut names_bytes = 0;
    let mut previous: &[u8] = &[];
    for Object { path, .. } in objects {
        // The directories that a path shares with the previous one have been counted.
        let mut counted = components(previous);
        for name in components(path).skip_while(|name| counted.next() == Some(name)) {
            nodes += 1;
            names_bytes += name.len();
        }
        previous = path;
    }

    let pieces = objects.iter().map(|object| piece_count(object.size)).fold(0, u64::saturating_add);
    ensure!(
        nodes.max(pieces) <= MAX_ENTRIES as u64 && names_bytes <= MAX_NAMES_BYTES,
        "a revision can have {MAX_ENTRIES} files and directories, with 4 GB of names: narrow spec.include, \
         or pack the files in archives"
    );
    Ok(())
}

/// The manifest's next page, or `None` at its end.
fn next_page(manifest: &mut impl Read) -> Result<Option<Page>> {
    let mut header = Vec::new();
    if manifest.by_ref().take(PAGE_HEADER_BYTES).read_to_end(&mut header)? == 0 {
        return Ok(None);
    }
    let mut body = vec![0; Page::body_len(&header)?];
    manifest.read_exact(&mut body).context("the manifest is cut short")?;
    Page::decode(&body).map(Some)
}

impl Index {
    /// Reads a manifest, which must be a tree, in order, with this digest. This blocks.
    pub fn read(mut manifest: impl Read, digest: &str, scratch: Scratch) -> Result<Self> {
        let mut builder = Builder::new(scratch);
        let mut hasher = blake3::Hasher::new();
        while let Some(page) = next_page(&mut manifest)? {
            for piece in page.pieces {
                piece.add_to(&mut hasher);
                builder.add(&piece).with_context(|| format!("the manifest, at {:?}", piece.object.name()))?;
            }
        }
        ensure!(
            builder.is_between_files() && hasher.finalize().to_string() == digest,
            "the manifest does not match its revision"
        );
        Ok(builder.finish())
    }
}

struct Builder {
    /// The index so far, with no `children` yet.
    index: Index,
    /// The path to the node that was added last, from a child of the root down to that node.
    trail: Vec<u32>,
    scratch: Scratch,
}

impl Builder {
    fn new(scratch: Scratch) -> Self {
        let index = Index {
            rows: Column::new(),
            names: Column::new(),
            locations: Column::new(),
            children: Column::new(),
        };
        let mut builder = Self { index, trail: Vec::new(), scratch };
        builder.add_node(b"", Kind::Directory, 0);
        builder.trail.clear();
        builder
    }

    /// Whether the last node has all its pieces.
    fn is_between_files(&self) -> bool {
        self.index.locations.len() as u64 == self.index.locations_end(self.index.len() - 1)
    }

    fn add(&mut self, piece: &Piece) -> Result<()> {
        let object = &piece.object;
        let begins_object = piece.number == 0;
        ensure!(begins_object == self.is_between_files(), "a file's pieces are out of order");
        ensure!(object.kind != Kind::Directory || object.size == 0, "a directory has a size");

        if begins_object {
            self.add_object(object)?;
        }
        if object.size > 0 {
            let place = piece.place.context("it has no location")?;
            self.index.locations.extend(&[place], &self.scratch);
        }

        let Index { rows, names, locations, .. } = &self.index;
        ensure!(
            rows.len().max(locations.len()) <= MAX_ENTRIES && names.len() <= MAX_NAMES_BYTES,
            "it is too large"
        );
        Ok(())
    }

    /// Adds a node for the object, after one for each directory on its path that is new.
    fn add_object(&mut self, object: &Object) -> Result<()> {
        let count = components(&object.path).count();
        for (depth, name) in components(&object.path).enumerate() {
            let is_object = depth + 1 == count;
            if let Some(&previous) = self.trail.get(depth) {
                let is_same_directory = !is_object
                    && self.index.name(previous) == name
                    && self.index.node(previous).kind == Kind::Directory;
                if is_same_directory {
                    continue;
                }
                ensure!(self.index.name(previous) < name, "it is out of order, or clashes with another");
            }

            self.trail.truncate(depth);
            if is_object {
                self.add_node(name, object.kind, object.size);
            } else {
                self.add_node(name, Kind::Directory, 0);
            }
        }
        Ok(())
    }

    /// Adds a child to the end of the trail.
    fn add_node(&mut self, name: &[u8], kind: Kind, size: u64) {
        debug_assert!(name.len() <= u8::MAX.into(), "decoding a page bounds its names");
        let row = Row {
            size,
            kind: KINDS.iter().position(|known| *known == kind).expect("every kind is listed") as u16,
            parent: self.trail.last().copied().unwrap_or(ROOT),
            name_len: name.len() as u16,
            name_at: self.index.names.len() as u32,
            first_location: self.index.locations.len() as u32,
            ..Row::new_zeroed()
        };
        if let Some(parent) = self.index.rows.get_mut(row.parent as usize) {
            parent.child_count += 1;
            self.index.children.extend(&[ROOT], &self.scratch);
        }
        self.trail.push(self.index.len());
        self.index.names.extend(name, &self.scratch);
        self.index.rows.extend(&[row], &self.scratch);
    }

    /// Gives each directory its part of `children`, and fills that in. A directory comes before its children, which are
    /// in order of name.
    fn finish(self) -> Index {
        let mut index = self.index;
        let rows = &mut *index.rows;
        let children = &mut *index.children;
        let mut taken = 0;
        for id in 0..rows.len() {
            if rows[id].child_count > 0 {
                rows[id].first_child = taken;
                taken += std::mem::take(&mut rows[id].child_count);
            }
            if id != ROOT as usize {
                let parent = rows[id].parent as usize;
                children[(rows[parent].first_child + rows[parent].child_count) as usize] = id as u32;
                rows[parent].child_count += 1;
            }
        }
        index
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStrExt;

    use super::*;
    use crate::manifest::{Location, PIECE_BYTES, order};

    fn index(paths: &[Vec<u8>], damage: bool) -> Result<Index> {
        let piece = |path: &Vec<u8>| Piece {
            object: Object::new(path, Kind::File, 1, ""),
            number: 0,
            place: Some(Location::default()),
            repack: false,
        };
        let page = Page { source: String::new(), pieces: paths.iter().map(piece).collect() };
        let mut digest = blake3::Hasher::new();
        for piece in page.pieces.iter().skip(damage.into()) {
            piece.add_to(&mut digest);
        }
        // Columns of all sizes go to the disk, and grow there, unless it refuses them.
        let folder =
            if paths[0].len().is_multiple_of(3) { "/dev/null/refused".into() } else { std::env::temp_dir() };
        let scratch = Scratch { folder, from_bytes: paths.concat().len() % 8 * 40 };
        Index::read(&page.encode()?[..], &digest.finalize().to_string(), scratch)
    }

    #[test]
    fn a_revision_has_room_above_fifty_million_files_and_is_refused_past_its_limit() {
        // A piece counts as a file does, so one large object stands for many.
        let check = |pieces: u64| check_size(&[Object::new(b"a", Kind::File, pieces * PIECE_BYTES, "")]);
        check(100_000_000).unwrap();
        let refusal = check(100_000_001).unwrap_err().to_string();
        assert!(refusal.contains("narrow spec.include"), "{refusal}");
    }

    #[test]
    fn a_manifest_loads_exactly_when_it_is_a_tree_in_order() {
        for seed in 0..2000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut path = || {
                (0..rng.usize(1..4))
                    .map(|_| ["a", "a-b", "a.", "ab", "b"][rng.usize(..5)])
                    .collect::<Vec<_>>()
                    .join("/")
            };
            let mut paths: Vec<Vec<u8>> = (0..5).map(|_| path().into()).collect();
            paths.sort_by(|a, b| order(a, b));
            let clash = |a: &Vec<u8>, b: &Vec<u8>| a == b || b.starts_with(&[a, &b"/"[..]].concat());
            let is_tree = (0..5).all(|a| (0..5).all(|b| a == b || !clash(&paths[a], &paths[b])));
            assert_eq!(index(&paths, false).is_ok(), is_tree, "{paths:?}");
            if let Ok(index) = index(&paths, false) {
                assert!(
                    paths
                        .iter()
                        .all(|path| index.path(index.find(path).unwrap()).as_os_str().as_bytes() == path)
                );
            }
            assert!(index(&paths, true).is_err());
            paths.swap(0, 1);
            assert!(index(&paths, false).is_err());
        }
    }
}
