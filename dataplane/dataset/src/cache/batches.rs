//! Grouping missing files into batches, so that small files which lie together in a pack cost one read of the pool.
//!
//! A batch is one file that is larger than a chunk, or small files within one chunk of a pack, or entries with no
//! bytes.

use super::{
    room::{DIRECTORY_BYTES, MAX_RESERVATION_BYTES, file_cost},
    state::CHUNK_BYTES,
};
use crate::{
    index::{Index, Kind},
    manifest::Location,
};

const MAX_BATCH_FILES: usize = 1024;
/// The most unwanted bytes between two files that are cheaper to read than to skip with a second request.
const MAX_GAP_BYTES: u64 = 64 << 10;

/// A range of one pack.
#[derive(Default)]
pub struct PackRange {
    pub pack: u64,
    pub offset: u64,
    pub len: u64,
}

/// Where a file begins, or `None` for an entry with no bytes.
pub fn first_location(index: &Index, id: u32) -> Option<&Location> {
    index.locations(id).first()
}

/// Cuts the entries into batches, in the order of their bytes in the packs.
pub fn group(index: &Index, mut ids: Vec<u32>) -> Vec<Vec<u32>> {
    ids.sort_by_key(|&id| first_location(index, id).map(|location| (location.pack, location.offset)));
    let mut batches = Vec::<Vec<u32>>::new();
    for id in ids {
        match batches.last_mut() {
            Some(batch) if can_join(index, batch, id) => batch.push(id),
            _ => batches.push(vec![id]),
        }
    }
    batches
}

/// Whether `id` can be added to a batch, which is not empty, and whose entries all come before it.
fn can_join(index: &Index, batch: &[u32], id: u32) -> bool {
    if batch.len() >= MAX_BATCH_FILES {
        return false;
    }
    let last_id = batch[batch.len() - 1];
    match [batch[0], last_id, id].map(|id| first_location(index, id)) {
        [None, _, None] => true,
        [Some(first), Some(last), Some(next)] if first.pack == next.pack => {
            let last_size = index.node(last_id).size;
            let joined_len = (next.offset - first.offset).saturating_add(index.node(id).size);
            last_size <= CHUNK_BYTES
                && joined_len <= CHUNK_BYTES
                && next.offset - last.offset <= last_size + MAX_GAP_BYTES
        }
        _ => false,
    }
}

/// The range that covers a batch of small files, or `None` if they have no bytes.
pub fn covering_range(index: &Index, batch: &[u32]) -> Option<PackRange> {
    let first = first_location(index, *batch.first()?)?;
    let end_of = |&id: &u32| Some(first_location(index, id)?.offset.saturating_add(index.node(id).size));
    let end = batch.iter().filter_map(end_of).max()?;
    Some(PackRange { pack: first.pack, offset: first.offset, len: end - first.offset })
}

/// The room that a batch takes on the disk.
pub fn cost(index: &Index, batch: &[u32]) -> u64 {
    let cost_of = |&id: &u32| {
        let node = index.node(id);
        if node.kind == Kind::Directory { DIRECTORY_BYTES } else { file_cost(node.size) }
    };
    batch.iter().map(cost_of).fold(0, u64::saturating_add).min(MAX_RESERVATION_BYTES)
}
