//! Counting the files that version 0.1.0 made into their folders' sizes.
//!
//! That rewrites every inode, so it waits until a program first asks for a size or sets a quota. The *census* goes
//! through all directory entries in the order of their keys, while the volume is in use. An entry that is made
//! meanwhile is counted as it is made, and the census passes over it.

use millrace_core::record;
use millrace_engine::successor;
use millrace_protocol::{
    error::{Result, errno},
    inode::Entry,
};

use super::Namespace;
use crate::{
    keys::{self, kind, part},
    records::Census,
};

const KEYS_PER_STEP: usize = 256;

impl Namespace {
    /// Fails with EINPROGRESS until every file has been counted.
    pub(super) async fn check_census(&mut self) -> Result<()> {
        match self.volume_totals().await?.sizes.census {
            Census::Done => Ok(()),
            _ if self.volume.is_snapshot() => errno(libc::ENODATA),
            _ => errno(libc::EINPROGRESS),
        }
    }

    /// Takes one step of the census, and returns whether it is done. The owner holds every part.
    pub(super) async fn count_folders(&mut self) -> Result<bool> {
        let mut range = keys::under(&self.keys.kind(kind::INODE));
        match self.volume_totals().await?.sizes.census {
            Census::Done => return Ok(true),
            Census::At(suffix) => range.start = [&self.keys.all(), &suffix[..]].concat(),
            Census::NotBegun => {}
        }
        // The range has keys of every kind and every part, and so is read from the engine.
        self.store.commit().await?;
        let page = self.store.layers.scan(range, KEYS_PER_STEP).await?;

        let mut entries = Vec::new();
        for (key, value) in
            page.iter().filter(|(key, _)| key.get(keys::SUFFIX_START + 9) == Some(&part::ENTRY))
        {
            entries.extend(keys::inode_of(key).zip(Some(record::decode::<Entry>(value)?.inode)));
        }
        self.store.prefetch(entries.iter().map(|(_, child)| self.keys.inode(*child)).collect()).await?;
        for (folder, child) in entries {
            let mut inode = self.inode(child).await?;
            if !inode.folders.contains(&folder) {
                self.count_name(&mut inode, folder).await?;
                self.store.put(self.keys.inode(child), &inode);
            }
        }

        let next = page.get(KEYS_PER_STEP - 1).map(|(last, _)| successor(&last[keys::SUFFIX_START..]));
        let census = next.map_or(Census::Done, |suffix| Census::At(suffix.into()));
        let totals = self.update_volume_totals(|totals| totals.sizes.census = census).await?;
        Ok(totals.sizes.census == Census::Done)
    }
}
