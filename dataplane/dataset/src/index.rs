//! A manifest in memory, as a tree: about 90 bytes and a name for each file. Its numbering depends only on
//! the revision, so the numbers can serve as inodes across restarts.

use std::{
    ffi::OsStr,
    io::Read,
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, Result, ensure};

pub use crate::manifest::Kind;
use crate::manifest::{Object, Page, Piece, Place, piece_count};

pub const ROOT: u32 = 0;
/// With the limit on names, this bounds what a tenant's manifest can take of a node's memory.
const MAX_ENTRIES: usize = 50_000_000;
const MAX_NAMES_BYTES: usize = 4_000_000_000;

/// The years 2000 to 2019, in seconds since the Unix epoch.
const TIMES: std::ops::Range<u64> = 946_684_800..1_577_836_800;

pub struct Node {
    pub size: u64,
    pub kind: Kind,
    pub parent: u32,
    name_len: u8,
    name_at: u32,
    first_place: u32,
}

pub struct Index {
    /// In the manifest's order, so a directory comes before its contents.
    nodes: Vec<Node>,
    names: Vec<u8>,
    places: Vec<Place>,
    /// Every node but the root, by parent and then by name.
    children: Vec<u32>,
}

/// Fails unless nodes will be able to load a revision of these objects, which are in order.
pub(crate) fn check_size(objects: &[Object]) -> Result<()> {
    let mut nodes = 1;
    let mut names = 0;
    let mut last = &[][..];
    for Object { path, .. } in objects {
        let mut shared = last.split(|&byte| byte == b'/');
        for name in path.split(|&byte| byte == b'/').skip_while(|name| shared.next() == Some(name)) {
            nodes += 1;
            names += name.len();
        }
        last = path;
    }
    let pieces = objects.iter().map(|object| piece_count(object.size)).fold(0, u64::saturating_add);
    ensure!(
        nodes.max(pieces) <= MAX_ENTRIES as u64 && names <= MAX_NAMES_BYTES,
        "a revision can have {MAX_ENTRIES} files and directories, with 4 GB of names: narrow spec.include, or pack the files in archives"
    );
    Ok(())
}

impl Index {
    /// Fails unless the manifest is a tree, in order, with this digest. This blocks.
    pub(crate) fn read(mut manifest: impl Read, digest: &str) -> Result<Self> {
        let root =
            Node { size: 0, kind: Kind::Directory, parent: ROOT, name_len: 0, name_at: 0, first_place: 0 };
        let mut index =
            Self { nodes: vec![root], names: Vec::new(), places: Vec::new(), children: Vec::new() };
        let mut hasher = blake3::Hasher::new();
        let mut trail = Vec::new();
        let mut header = Vec::new();
        while manifest.by_ref().take(4).read_to_end(&mut header)? > 0 {
            let mut body = vec![0; Page::body_len(&std::mem::take(&mut header))?];
            manifest.read_exact(&mut body).context("the manifest is cut short")?;
            for piece in Page::decode(&body)?.pieces {
                piece.add_to(&mut hasher);
                index
                    .add(&piece, &mut trail)
                    .with_context(|| format!("the manifest, at {:?}", piece.object.name()))?;
            }
        }
        ensure!(
            index.is_whole() && hasher.finalize().to_string() == digest,
            "the manifest does not match its revision"
        );
        let mut children: Vec<u32> = (1..index.len()).collect();
        children.sort_by_key(|&child| index.node(child).parent);
        Ok(Self { children, ..index })
    }

    /// Whether the last node has all its pieces.
    fn is_whole(&self) -> bool {
        self.places.len() as u64 == self.places_end(self.len() - 1)
    }

    fn places_end(&self, id: u32) -> u64 {
        let node = self.node(id);
        u64::from(node.first_place) + if node.size == 0 { 0 } else { piece_count(node.size) }
    }

    /// `trail` is the last node added, after its ancestors.
    fn add(&mut self, Piece { object, number, place, .. }: &Piece, trail: &mut Vec<u32>) -> Result<()> {
        ensure!((*number == 0) == self.is_whole(), "a file's pieces are out of order");
        ensure!(object.kind != Kind::Directory || object.size == 0, "a directory has a size");
        let count = object.path.split(|&byte| byte == b'/').count();
        for (depth, name) in object.path.split(|&byte| byte == b'/').enumerate().filter(|_| *number == 0) {
            let is_last = depth + 1 == count;
            let earlier = trail.get(depth).copied();
            if earlier
                .is_some_and(|id| !is_last && self.name(id) == name && self.node(id).kind == Kind::Directory)
            {
                continue;
            }
            ensure!(
                earlier.is_none_or(|id| self.name(id) < name),
                "it is out of order, or clashes with another"
            );
            trail.truncate(depth);
            let (size, kind) = if is_last { (object.size, object.kind) } else { (0, Kind::Directory) };
            let name_len = name.len() as u8;
            let name_at = self.names.len() as u32;
            let first_place = self.places.len() as u32;
            let parent = trail.last().copied().unwrap_or(ROOT);
            trail.push(self.len());
            self.names.extend(name);
            self.nodes.push(Node { size, kind, parent, name_len, name_at, first_place });
        }
        if object.size > 0 {
            self.places.push(place.context("it has no place")?);
        }
        let fits =
            self.nodes.len().max(self.places.len()) <= MAX_ENTRIES && self.names.len() <= MAX_NAMES_BYTES;
        ensure!(fits, "it is too large");
        Ok(())
    }

    pub(crate) fn len(&self) -> u32 {
        self.nodes.len() as u32
    }

    pub fn get(&self, id: u32) -> Option<&Node> {
        self.nodes.get(id as usize)
    }

    /// `id` must have come from this index, as for all below.
    pub fn node(&self, id: u32) -> &Node {
        &self.nodes[id as usize]
    }

    pub fn name(&self, id: u32) -> &[u8] {
        &self.names[self.node(id).name_at as usize..][..self.node(id).name_len.into()]
    }

    pub(crate) fn places(&self, id: u32) -> &[Place] {
        &self.places[self.node(id).first_place as usize..self.places_end(id) as usize]
    }

    pub fn children(&self, id: u32) -> &[u32] {
        let below = |parent: u32| self.children.partition_point(|&child| self.node(child).parent < parent);
        &self.children[below(id)..below(id + 1)]
    }

    pub fn child(&self, id: u32, name: &[u8]) -> Option<u32> {
        let children = self.children(id);
        children.binary_search_by(|&child| self.name(child).cmp(name)).ok().map(|at| children[at])
    }

    pub fn find(&self, path: &[u8]) -> Option<u32> {
        path.split(|&byte| byte == b'/').try_fold(ROOT, |id, name| self.child(id, name))
    }

    /// The file of another index that has the same path, mode and contents.
    pub(crate) fn twin(&self, id: u32, other: &Self) -> Option<u32> {
        let twin = other.find(self.path(id).as_os_str().as_bytes())?;
        let ours = self.node(id);
        let theirs = other.node(twin);
        let same = self
            .places(id)
            .iter()
            .map(|place| place.digest)
            .eq(other.places(twin).iter().map(|place| place.digest));
        (same && (ours.kind, ours.size) == (theirs.kind, theirs.size)).then_some(twin)
    }

    /// Drawn from the contents, so that it is the same on every node, and a program that tells files' versions
    /// apart by size and time is not misled by a refresh.
    pub fn modified(&self, id: u32) -> SystemTime {
        let word = |place: &Place| u64::from_le_bytes(std::array::from_fn(|at| place.digest[at]));
        let mixed = self
            .places(id)
            .iter()
            .fold(0u64, |mixed, place| mixed.wrapping_mul(31).wrapping_add(word(place)));
        UNIX_EPOCH + Duration::from_secs(TIMES.start + mixed % (TIMES.end - TIMES.start))
    }

    /// Relative to the root.
    pub(crate) fn path(&self, id: u32) -> PathBuf {
        let upwards =
            std::iter::successors(Some(id), |&id| Some(self.node(id).parent)).take_while(|&id| id != ROOT);
        upwards.collect::<Vec<_>>().into_iter().rev().map(|id| OsStr::from_bytes(self.name(id))).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::manifest::order;

    fn index(paths: &[Vec<u8>], damage: bool) -> Result<Index> {
        let piece = |path: &Vec<u8>| Piece {
            object: Object::new(path, Kind::File, 1, ""),
            number: 0,
            place: Some(Place::default()),
            repack: false,
        };
        let page = Page { source: String::new(), pieces: paths.iter().map(piece).collect() };
        let mut digest = blake3::Hasher::new();
        page.pieces.iter().skip(damage.into()).for_each(|piece| piece.add_to(&mut digest));
        Index::read(&page.encode()?[..], &digest.finalize().to_string())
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
