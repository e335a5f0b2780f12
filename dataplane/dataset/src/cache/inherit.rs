//! Staging from the trees of a Dataset's other revisions, by hard link, so that a refresh copies only what has changed.

use std::sync::Arc;

use anyhow::Result;

use super::{contents::Contents, disk::Disk, manifest_copy, tree::Tree};

impl Contents {
    /// Links each missing file that a trusted tree of another revision has with the same path, mode and contents.
    pub async fn inherit(self: &Arc<Self>) -> Result<()> {
        self.on_disk(|contents| {
            for other in &contents.cache.trees.of_volume(contents.tree.volume()) {
                if other.key != contents.tree.key && other.exists() && other.is_trusted() {
                    contents.inherit_from(other)?;
                }
            }
            Ok(())
        })
        .await
    }

    /// This blocks.
    fn inherit_from(&self, other: &Tree) -> Result<()> {
        let missing: Vec<u32> = self.disk().missing().filter(|&id| self.index.node(id).size > 0).collect();
        if missing.is_empty() {
            return Ok(());
        }
        let Ok(their_index) = manifest_copy::load(other) else { return Ok(()) };

        self.tree.unseal()?;
        let mut disk = self.disk();
        let mut their_disk = Disk::new(other.files(), &their_index);
        self.cache.room.change(|change| {
            for id in missing {
                if let Some(twin) = self.index.twin(id, &their_index)
                    && their_disk.has(twin)
                {
                    // A file that cannot be linked is staged from the pool like any other.
                    let _ = disk.link(id, &mut their_disk, twin, change);
                }
            }
        });

        // The linked files were last checked when their own tree was.
        self.tree.set_scrubbed(self.tree.scrubbed().min(other.scrubbed()))?;
        Ok(())
    }
}
