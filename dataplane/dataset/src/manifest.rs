//! The list of a revision's files, and of where their bytes are.
//!
//! A manifest is a run of [`Page`]s, each a 32-bit little-endian length and a record. A page lists [`Piece`]s, which
//! are in [`order`] of their paths, and then of their numbers. An import's plan has the same form, with no [`Location`]
//! yet for the pieces that are still to be read.
//!
//! A manifest is a tenant's input, so every page is bounded and every path is checked as it is read.

use std::{borrow::Cow, cmp::Ordering};

use anyhow::{Context, Result, bail, ensure};
use millrace_core::record;
use serde::{Deserialize, Serialize};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};

/// Files are cut into pieces of this size, each with its own digest, so that an import's workers can divide a large
/// one between them.
pub const PIECE_BYTES: u64 = 32 << 20;
/// The length that comes before each page.
pub(crate) const PAGE_HEADER_BYTES: u64 = 4;
const MAX_PAGE_BYTES: usize = 32 << 20;
/// This leaves room below PATH_MAX for the cache's own prefix.
const MAX_PATH_BYTES: usize = 3072;
const MAX_NAME_BYTES: usize = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    File,
    Executable,
    /// A directory is listed only where the source lists it. The parents of files are implied.
    Directory,
}

impl Kind {
    /// The `st_mode` that pods see. It is part of a revision's digest.
    pub fn mode(self) -> u32 {
        match self {
            Self::File => 0o100_444,
            Self::Executable => 0o100_555,
            Self::Directory => 0o040_755,
        }
    }
}

/// A file or a directory, as its source lists it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Object {
    /// The path, relative to the source's root.
    #[serde(with = "serde_bytes")]
    pub path: Box<[u8]>,
    pub kind: Kind,
    pub size: u64,
    /// Text from the source that changes whenever the contents do. It is not a checksum.
    pub version: Box<str>,
    /// What the source says that the contents' SHA-256 is, until that has been checked.
    pub sha256: Option<Box<serde_bytes::ByteArray<32>>>,
    /// Whether it can be read only from start to end.
    pub sequential: bool,
}

impl Object {
    pub fn new(path: &[u8], kind: Kind, size: u64, version: &str) -> Self {
        Self { path: path.into(), kind, size, version: version.into(), sha256: None, sequential: false }
    }

    /// The path, for messages.
    pub fn name(&self) -> Cow<'_, str> {
        String::from_utf8_lossy(&self.path)
    }
}

/// How many pieces an object of this size has. An empty file or a directory is one piece, of no bytes.
pub(crate) fn piece_count(size: u64) -> u64 {
    size.div_ceil(PIECE_BYTES).max(1)
}

/// The length of one piece of an object of this size, which is zero beyond the object's end.
pub(crate) fn piece_len(size: u64, number: u64) -> u64 {
    size.saturating_sub(number.saturating_mul(PIECE_BYTES)).min(PIECE_BYTES)
}

/// Where a piece's bytes are, and what they must be.
#[derive(
    Clone,
    Copy,
    Debug,
    Default,
    PartialEq,
    Eq,
    Serialize,
    Deserialize,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
)]
#[repr(C)]
pub struct Location {
    pub pack: u64,
    pub offset: u64,
    /// The piece's BLAKE3 hash.
    #[serde(with = "serde_bytes")]
    pub digest: [u8; 32],
}

/// Up to [`PIECE_BYTES`] of one object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    pub object: Object,
    pub number: u64,
    /// The piece's location. It is `None` if the piece has no bytes, or in a plan if they have yet to be read.
    pub place: Option<Location>,
    /// Whether a plan asks for the bytes to be copied to a new pack, because their present one is mostly waste.
    pub repack: bool,
}

impl Piece {
    pub(crate) fn len(&self) -> u64 {
        piece_len(self.object.size, self.number)
    }

    /// Whether an import has yet to write the piece to a pack.
    pub(crate) fn is_to_do(&self) -> bool {
        self.len() > 0 && (self.place.is_none() || self.repack)
    }

    /// Adds the piece to a revision's digest. That covers only paths, modes and contents, so the same files give the
    /// same revision anywhere.
    pub fn add_to(&self, revision: &mut blake3::Hasher) {
        let Object { path, kind, size, .. } = &self.object;
        revision.update(path).update(&[0]).update(&kind.mode().to_le_bytes()).update(&size.to_le_bytes());
        revision.update(&self.place.unwrap_or_default().digest);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Page {
    /// What stands for the source that the pieces came from. Their versions mean nothing at another source.
    pub source: String,
    pub pieces: Vec<Piece>,
}

/// The order of a manifest: by components, so that a directory's contents come straight after it.
pub fn order(a: &[u8], b: &[u8]) -> Ordering {
    let common = a.iter().zip(b).take_while(|(a, b)| a == b).count();
    let rank = |path: &[u8]| path.get(common).map(|&byte| (byte != b'/', byte));
    rank(a).cmp(&rank(b))
}

/// Why a path cannot be used beneath a root, if it cannot.
pub fn path_fault(path: &[u8]) -> Option<&'static str> {
    let fault = |name: &[u8]| match name {
        b"" => Some("has an empty component"),
        b"." | b".." => Some("has a . or .. component"),
        _ if name.len() > MAX_NAME_BYTES => Some("has a name over 255 bytes"),
        _ if name.contains(&0) => Some("has a NUL byte"),
        _ => None,
    };
    if path.len() > MAX_PATH_BYTES {
        Some("is over 3,072 bytes")
    } else {
        path.split(|&byte| byte == b'/').find_map(fault)
    }
}

impl Page {
    /// The page with its header.
    pub fn encode(&self) -> Result<Vec<u8>> {
        let body = record::stored(self);
        let header = (body.len() as u32).to_le_bytes();
        // A page that could not be read must not be written.
        Self::body_len(&header)?;
        Ok([&header[..], &body].concat())
    }

    /// The length that a page's header gives, if that is within bounds.
    pub(crate) fn body_len(header: &[u8]) -> Result<usize> {
        let len = u32::from_le_bytes(header.try_into().context("the manifest is cut short")?) as usize;
        ensure!(len <= MAX_PAGE_BYTES, "the manifest has a page of {len} bytes");
        Ok(len)
    }

    /// Decodes what follows the header, and checks each piece on its own.
    pub fn decode(body: &[u8]) -> Result<Self> {
        let page: Self = record::decode(body).context("the manifest")?;
        for Piece { object, number, .. } in &page.pieces {
            if let Some(fault) = path_fault(&object.path) {
                bail!("the manifest's path {:?} {fault}", object.name());
            }
            ensure!(*number < piece_count(object.size), "the manifest has a piece beyond its file");
        }
        Ok(page)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(path: &[u8]) -> Vec<u8> {
        let piece =
            Piece { object: Object::new(path, Kind::File, 1, "v"), number: 0, place: None, repack: false };
        Page { source: "s".into(), pieces: vec![piece] }.encode().unwrap().split_off(4)
    }

    #[test]
    fn no_path_leaves_the_root() {
        for bad in [&b""[..], b"/c", b"a//b", b"x/../y", b"..", b"a/", b"a\0b", &[b'n'; 300]] {
            assert!(Page::decode(&page(bad)).is_err(), "{bad:?}");
        }
        assert_eq!(&*Page::decode(&page(b"a/\xff..b")).unwrap().pieces[0].object.path, b"a/\xff..b");
    }

    #[test]
    fn a_cut_or_oversized_page_is_an_error() {
        let whole = page(b"a");
        assert!((0..whole.len()).all(|len| Page::decode(&whole[..len]).is_err()));
        assert!(Page::body_len(&[0xff; 4]).is_err() && Page::body_len(&[1]).is_err());
    }
}
