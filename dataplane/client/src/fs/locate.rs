//! Which drives store a file.

use std::collections::{BTreeMap, HashSet};

use millrace_core::ids::{InodeId, TargetId};
use millrace_protocol::metadata::{Page, Query};

use super::{Context, FileSystem};
use crate::error::Result;

/// Where a file's bytes are.
#[derive(Default)]
pub struct Whereabouts {
    pub stripes: usize,
    pub archived_bytes: u64,
    /// The bytes of data and of parity that each target has of those stripes.
    pub targets: BTreeMap<TargetId, TargetBytes>,
}

/// How much of a file one target stores.
#[derive(Default)]
pub struct TargetBytes {
    pub data: u64,
    pub parity: u64,
}

impl FileSystem {
    /// Adds up the stripes that a file uses, by target.
    pub async fn locate(&self, inode: InodeId) -> Result<Whereabouts> {
        let mut found = Whereabouts::default();
        let mut seen = HashSet::new();
        let mut offset = 0;
        while offset < u64::MAX {
            let page: Page = self.query(&mut Context::default(), Query::Map { inode, offset }).await?;
            let view = self.pool.refresh().await?;
            for extent in &page.extents {
                let Some(blob) = page.blobs.iter().find(|blob| blob.id == extent.blob) else { continue };
                if blob.is_archived() {
                    found.archived_bytes += extent.len;
                    continue;
                }
                let protection = blob.layout.protection;
                let stripe_bytes = blob.layout.stripe_bytes();
                let stripes = (extent.blob_offset / stripe_bytes) as u32
                    ..(extent.blob_offset + extent.len).div_ceil(stripe_bytes) as u32;
                for stripe in stripes.filter(|stripe| seen.insert((blob.id, *stripe))) {
                    for index in (0..protection.width()).filter(|index| blob.shard_len(stripe, *index) > 0) {
                        let Some(target) = blob.target(&view.map, stripe, index) else { continue };
                        let TargetBytes { data, parity } = found.targets.entry(target).or_default();
                        let bytes = if index < protection.data() { data } else { parity };
                        *bytes += u64::from(blob.shard_len(stripe, index));
                    }
                }
            }
            offset = page.end;
        }
        Ok(Whereabouts { stripes: seen.len(), ..found })
    }
}
