//! The list of a revision's files: pages, each a 32-bit little-endian length and a record. An import's plan
//! has the same form, with the places that it has yet to fill left empty.
//!
//! It is a tenant's input, so every page is bounded and every path is checked as it is read.

use std::cmp::Ordering;

use anyhow::{Context, Result, bail, ensure};
use millrace_core::record;
use serde::{Deserialize, Serialize};

/// Files are cut into pieces of this size, each with its own digest, so that pods can share a large one.
pub const PIECE_BYTES: u64 = 32 << 20;
const MAX_PAGE_BYTES: usize = 32 << 20;
/// Leaves room below PATH_MAX for the cache's own prefix.
const MAX_PATH_BYTES: usize = 3072;
const MAX_NAME_BYTES: usize = 255;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    File,
    Executable,
    /// Listed only where the source says so; the parents of files are implied.
    Directory,
}

impl Kind {
    pub fn mode(self) -> u32 {
        match self {
            Self::File => 0o100_444,
            Self::Executable => 0o100_555,
            Self::Directory => 0o040_755,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Object {
    /// Relative to the source's root.
    #[serde(with = "serde_bytes")]
    pub path: Box<[u8]>,
    pub kind: Kind,
    pub size: u64,
    /// Changes whenever the contents do. It is not a checksum.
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

    pub fn name(&self) -> std::borrow::Cow<'_, str> {
        String::from_utf8_lossy(&self.path)
    }
}

/// An empty file or a directory is one piece, of no bytes.
pub fn piece_count(size: u64) -> u64 {
    size.div_ceil(PIECE_BYTES).max(1)
}

pub fn piece_len(size: u64, number: u64) -> u64 {
    size.saturating_sub(number.saturating_mul(PIECE_BYTES)).min(PIECE_BYTES)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Place {
    pub pack: u64,
    pub offset: u64,
    /// BLAKE3 of the piece.
    #[serde(with = "serde_bytes")]
    pub digest: [u8; 32],
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Piece {
    pub object: Object,
    pub number: u64,
    pub place: Option<Place>,
    /// In a plan: the bytes are to be copied from `place`, whose pack is mostly waste.
    pub repack: bool,
}

impl Piece {
    pub(crate) fn len(&self) -> u64 {
        piece_len(self.object.size, self.number)
    }

    pub fn is_to_do(&self) -> bool {
        self.len() > 0 && (self.place.is_none() || self.repack)
    }

    /// A revision's digest covers content only, so the same files give the same revision anywhere.
    pub fn add_to(&self, revision: &mut blake3::Hasher) {
        let Object { path, kind, size, .. } = &self.object;
        revision.update(path).update(&[0]).update(&kind.mode().to_le_bytes()).update(&size.to_le_bytes());
        revision.update(&self.place.unwrap_or_default().digest);
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Page {
    /// Versions mean nothing at another source.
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
    pub fn encode(&self) -> Result<Vec<u8>> {
        let body = record::stored(self);
        let header = (body.len() as u32).to_le_bytes();
        Self::body_len(&header).map(|_| [&header[..], &body].concat())
    }

    pub fn body_len(header: &[u8]) -> Result<usize> {
        let len = u32::from_le_bytes(header.try_into().context("the manifest is cut short")?) as usize;
        ensure!(len <= MAX_PAGE_BYTES, "the manifest has a page of {len} bytes");
        Ok(len)
    }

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
