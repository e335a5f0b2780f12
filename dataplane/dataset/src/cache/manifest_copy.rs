//! Loading a tree's index: from the disk's copy of the manifest, or from the pool. Everything here blocks.
//!
//! The copy lets a staged tree be opened while the pool is out of reach. A tree works without one, so a failure to
//! write it is ignored.

use std::{
    fs::{self, File},
    io::{self, BufReader, Write},
    path::Path,
};

use anyhow::Result;
use bytes::{Buf, Bytes};
use tokio::runtime::Handle;

use super::{
    room::file_cost,
    state::{CHUNK_BYTES, CacheState},
    tree::Tree,
};
use crate::{
    index::{Index, Scratch},
    store::{self, MANIFEST, Readahead},
};

/// Reads the disk's copy, and checks it against the tree's digest.
pub fn load(tree: &Tree) -> Result<Index> {
    Index::read(BufReader::new(File::open(tree.manifest())?), tree.digest(), Scratch::new(&tree.drafts()))
}

/// Reads the pool's manifest, and keeps a copy of it if it is right and there is room.
pub fn download(cache: &CacheState, tree: &Tree, manifest: store::File, runtime: Handle) -> Result<Index> {
    let draft = tree.drafts().join(MANIFEST);
    let cost = file_cost(manifest.len);
    let reservation = cache.reserve(tree, cost).ok().flatten();
    let copy = if reservation.is_some() { create_draft(tree, &draft).ok() } else { None };

    let mut download = Download { manifest, offset: 0, unread: Bytes::new(), copy, runtime };
    let index = Index::read(&mut download, tree.digest(), Scratch::new(&tree.drafts()));
    if index.is_ok() && download.copy.is_some() {
        cache.room.change(|change| {
            if fs::rename(&draft, tree.manifest()).is_ok() {
                change.store(cost);
            }
        });
    }
    let _ = fs::remove_file(draft);
    index
}

fn create_draft(tree: &Tree, path: &Path) -> io::Result<File> {
    fs::create_dir_all(tree.drafts())?;
    File::create(path)
}

/// A blocking reader of the pool's manifest, which copies what it reads to the disk.
struct Download {
    manifest: store::File,
    /// Where the next chunk begins.
    offset: u64,
    /// What is left of the last chunk.
    unread: Bytes,
    /// The copy, unless it could not be made or a write to it has failed.
    copy: Option<File>,
    runtime: Handle,
}

impl io::Read for Download {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = (self.manifest.len - self.offset).min(CHUNK_BYTES);
        if self.unread.is_empty() && len > 0 {
            let reading = self.manifest.read(self.offset, len as u32, Readahead::Off);
            self.unread = self.runtime.block_on(reading).map_err(io::Error::other)?.concat().into();
            self.offset += len;

            if let Some(copy) = &mut self.copy
                && copy.write_all(&self.unread).is_err()
            {
                self.copy = None;
            }
        }
        (&mut self.unread).reader().read(buffer)
    }
}
