//! The list of a revision's files: pages of entries, each a 32-bit little-endian length and a record.
//! It is a tenant's input, so every page is bounded and every path is checked as it is read.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use millrace_core::record;
use serde::{Deserialize, Serialize};

pub const PAGE_ENTRIES: usize = 1024;
const MAX_PAGE_BYTES: usize = 8 << 20;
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

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    #[serde(with = "serde_bytes")]
    pub path: Vec<u8>,
    pub kind: Kind,
    pub size: u64,
    /// BLAKE3 of the contents.
    #[serde(with = "serde_bytes")]
    pub digest: [u8; 32],
    /// Where the contents are in the pack.
    pub offset: u64,
}

impl Entry {
    /// A revision's digest covers content only, so the same files give the same revision anywhere.
    pub fn add_to(&self, revision: &mut blake3::Hasher) {
        let mode: u32 = match self.kind {
            Kind::File => 0o100_444,
            Kind::Executable => 0o100_555,
            Kind::Directory => 0o040_755,
        };
        revision
            .update(&self.path)
            .update(&[0])
            .update(&mode.to_le_bytes())
            .update(&self.size.to_le_bytes())
            .update(&self.digest);
    }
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

pub fn encode_page(entries: &[Entry]) -> Vec<u8> {
    let body = record::stored(&entries);
    [&(body.len() as u32).to_le_bytes()[..], &body].concat()
}

/// `None` at the end of the manifest.
pub fn read_page(reader: &mut impl Read) -> Result<Option<Vec<Entry>>> {
    let mut len = [0; 4];
    if reader.read(&mut len[..1])? == 0 {
        return Ok(None);
    }
    reader.read_exact(&mut len[1..])?;
    let len = u32::from_le_bytes(len) as usize;
    ensure!(len <= MAX_PAGE_BYTES, "the manifest has a page of {len} bytes");
    let mut body = vec![0; len];
    reader.read_exact(&mut body)?;
    let entries: Vec<Entry> = record::decode(&body).context("the manifest")?;
    for entry in &entries {
        if let Some(fault) = path_fault(&entry.path) {
            anyhow::bail!("the manifest's path {:?} {fault}", String::from_utf8_lossy(&entry.path));
        }
    }
    Ok(Some(entries))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(path: &[u8]) -> Vec<u8> {
        encode_page(&[Entry { path: path.into(), kind: Kind::File, size: 1, digest: [7; 32], offset: 0 }])
    }

    #[test]
    fn no_path_leaves_the_root() {
        for bad in [&b""[..], b"/c", b"a//b", b"x/../y", b"..", b"a/", b"a\0b", &[b'n'; 300]] {
            assert!(read_page(&mut &page(bad)[..]).is_err(), "{bad:?}");
        }
        assert_eq!(read_page(&mut &page(b"a/\xff..b")[..]).unwrap().unwrap()[0].path, b"a/\xff..b");
    }

    #[test]
    fn a_cut_or_oversized_page_is_an_error() {
        let whole = page(b"a");
        assert!(read_page(&mut &[][..]).unwrap().is_none());
        assert!((1..whole.len()).all(|len| read_page(&mut &whole[..len]).is_err()));
        assert!(read_page(&mut &[0xff; 8][..]).is_err());
    }
}
