//! How much is beneath each folder, kept exact at almost no cost to the engine.
//!
//! A change to a file's size or names is a change to every folder above it. Writing a key for each would multiply the
//! cost of small files, so changes travel in three steps, and a folder's size is the sum of what is at each:
//!
//! ```text
//! the totals' recent changes ─ when there are many ─▶ a key of changes ─ in the background ─▶ the folder's own key
//! ```
//!
//! The totals are in nearly every batch anyway. Each part of a split volume has its own, and writes its own keys of
//! changes. Only the first part *settles* those into the folders' keys, so no part waits for another.
//!
//! An inode with several names counts once, in the first folder of its list. The root has no key, since its size is the
//! volume's. All changes to a folder that has been removed add up to nothing, so its key goes by itself.

use std::{collections::BTreeMap, time::Duration};

use millrace_core::ids::InodeId;
use millrace_engine::decode;
use millrace_protocol::{
    error::{Result, errno},
    folder::{FolderQuota, FolderSize},
    volume::Usage,
};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::Namespace;
use crate::{
    keys::{self, kind},
    records::{Inode, SizeChanges, Totals, add_change},
};

/// Each change to a file reads all the folders above it.
const MAX_DEPTH: usize = 8192;
/// How many of an inode's names are remembered. If all of those go, it counts in no folder until it gets another.
const MAX_LISTED_FOLDERS: usize = 64;
/// The totals are encoded several times for each mutation, so they have this many folders beyond the last change's.
const MAX_RECENT: usize = 12;
const FOLDERS_PER_KEY: usize = 256;
const KEYS_PER_ROUND: usize = 32;
/// More keys of changes than can be waiting.
const ALL_KEYS: usize = 1 << 20;
const SETTLE_INTERVAL: Duration = Duration::from_secs(2);
const MAX_REMEMBERED: usize = 1 << 16;

/// What accounting needs to know of a folder.
#[derive(Clone, Copy)]
pub(super) struct Ancestor {
    pub id: InodeId,
    parent: InodeId,
    pub quota: FolderQuota,
}

/// The value of a key of changes.
#[derive(Serialize, Deserialize)]
struct Unsettled {
    number: u64,
    part: u8,
    changes: SizeChanges,
}

pub struct FolderSizes {
    /// Other parts' folders. A folder moves, or gets a quota, only while every part is lent, and so each hears of it.
    foreign: BTreeMap<InodeId, Ancestor>,
    /// When to look for keys of changes, if there may be any.
    settle_at: Option<Instant>,
}

impl FolderSizes {
    pub fn new() -> Self {
        Self { foreign: BTreeMap::new(), settle_at: Some(Instant::now() + SETTLE_INTERVAL) }
    }

    pub fn forget(&mut self, inode: InodeId) {
        self.foreign.remove(&inode);
    }
}

/// What an inode itself adds to the folders above it.
fn own_size(inode: &Inode) -> FolderSize {
    FolderSize { bytes: inode.attr.stored_bytes as i64, files: 1 }
}

impl Namespace {
    /// A folder of any part, or `None` if the inode is no folder or has gone.
    pub(super) async fn ancestor(&mut self, id: InodeId) -> Result<Option<Ancestor>> {
        let of = |inode: Inode| Some(Ancestor { id, parent: inode.parent?, quota: inode.rules.quota });
        let division = &self.store.territory.division;
        if self.store.holds(division.home(id)) || division.is_wide(id) {
            return Ok(self.find_inode(id).await?.and_then(of));
        }
        if let Some(known) = self.sizes.foreign.get(&id) {
            return Ok(Some(*known));
        }

        let found = self.store.layers.record::<Inode>(&self.keys.inode(id)).await?.and_then(of);
        if self.sizes.foreign.len() >= MAX_REMEMBERED {
            self.sizes.foreign.clear();
        }
        self.sizes.foreign.extend(found.map(|ancestor| (id, ancestor)));
        Ok(found)
    }

    /// A folder and those above it, without the root.
    pub(super) async fn ancestors(&mut self, mut folder: InodeId) -> Result<Vec<Ancestor>> {
        let mut chain = Vec::new();
        while folder != InodeId::ROOT
            && let Some(ancestor) = self.ancestor(folder).await?
        {
            folder = ancestor.parent;
            chain.push(ancestor);
        }
        Ok(chain)
    }

    /// Refuses a new folder beneath one that is too deep.
    pub(super) async fn check_depth(&mut self, parent: InodeId) -> Result<()> {
        let is_too_deep = !self.delegation.is_applying && self.ancestors(parent).await?.len() >= MAX_DEPTH;
        if is_too_deep { errno(libc::ENAMETOOLONG) } else { Ok(()) }
    }

    /// Adds a change to a folder and those above it, and `volume_bytes` to the volume. Returns the owner's usage.
    async fn account(&mut self, folder: InodeId, change: FolderSize, volume_bytes: i64) -> Result<Usage> {
        let chain = if change == FolderSize::default() { Vec::new() } else { self.ancestors(folder).await? };
        for ancestor in chain.iter().filter(|ancestor| ancestor.quota.exists()) {
            self.quotas.note(ancestor, change);
        }

        let part = self.store.territory.part;
        let mut overflow = Vec::new();
        let totals = self
            .update_totals(|totals| {
                totals.usage.stored_bytes = totals.usage.stored_bytes.wrapping_add_signed(volume_bytes);
                let sizes = &mut totals.sizes;
                if sizes.recent.len() > chain.len() + MAX_RECENT && !chain.is_empty() {
                    for some in Vec::from_iter(std::mem::take(&mut sizes.recent)).chunks(FOLDERS_PER_KEY) {
                        let changes = some.iter().copied().collect();
                        overflow.push(Unsettled { number: sizes.next_key, part, changes });
                        sizes.next_key += 1;
                    }
                }
                for ancestor in &chain {
                    add_change(&mut sizes.recent, ancestor.id, change);
                }
            })
            .await?;
        for unsettled in overflow {
            self.store.put(self.keys.size_changes(unsettled.number, part), &unsettled);
            self.sizes.settle_at.get_or_insert_with(|| Instant::now() + SETTLE_INTERVAL);
        }
        Ok(totals.usage)
    }

    async fn account_in(&mut self, folder: InodeId, change: FolderSize) -> Result<()> {
        if folder != InodeId::ROOT {
            self.account(folder, change, 0).await?;
        }
        Ok(())
    }

    /// Charges the volume, and the file's folders, for a change of the file's stored bytes.
    pub(super) async fn account_bytes(&mut self, file: &Inode, bytes: i64) -> Result<Usage> {
        let folder = file.folders.first().copied().unwrap_or(InodeId::ROOT);
        self.account(folder, FolderSize { bytes, files: 0 }, bytes).await
    }

    /// Accounts for a name that an inode has gained. The caller saves the inode.
    pub(super) async fn count_name(&mut self, inode: &mut Inode, folder: InodeId) -> Result<()> {
        if inode.folders.is_empty() {
            self.account_in(folder, own_size(inode)).await?;
        } else if inode.folders.len() == MAX_LISTED_FOLDERS {
            // The newest names tend to outlive the others.
            inode.folders.remove(1);
        }
        inode.folders.push(folder);
        Ok(())
    }

    /// Accounts for a name that an inode has lost. The caller saves the inode.
    pub(super) async fn uncount_name(&mut self, inode: &mut Inode, folder: InodeId) -> Result<()> {
        let Some(place) = inode.folders.iter().rposition(|listed| *listed == folder) else { return Ok(()) };
        inode.folders.remove(place);
        if place == 0 {
            self.account_in(folder, -own_size(inode)).await?;
            if let Some(&heir) = inode.folders.first() {
                self.account_in(heir, own_size(inode)).await?;
            }
        }
        Ok(())
    }

    /// Accounts for all that is beneath a folder which moves. The owner then holds every part.
    pub(super) async fn move_contents(&mut self, moved: &Inode, from: InodeId, to: InodeId) -> Result<()> {
        if moved.attr.is_directory() && from != to {
            let contents = self.size_of(moved.attr.id).await?;
            self.account_in(from, -contents).await?;
            self.account_in(to, contents).await?;
        }
        Ok(())
    }

    /// The totals of each part, whether or not it is held.
    async fn totals_of_any_parts(&mut self) -> Result<Vec<Totals>> {
        let count = if self.store.territory.is_split() { self.store.territory.division.parts } else { 0 };
        let wanted = Vec::from_iter((0..count).map(|part| self.keys.totals_of(part)));
        let committed =
            if self.store.holds_all() { Vec::new() } else { self.store.layers.get_many(&wanted).await? };

        let mut parts = Vec::new();
        for (part, key) in (0..).zip(&wanted) {
            let totals = match self.store.holds(part) {
                true => self.store.get(key).await?,
                false => decode(committed[usize::from(part)].as_deref())?,
            };
            parts.push(totals.unwrap_or_default());
        }
        Ok(parts)
    }

    /// What is beneath a folder other than the root. It is exact if the owner holds the first part. Any other may miss
    /// changes that are being settled at that moment.
    pub(super) async fn size_of(&mut self, folder: InodeId) -> Result<FolderSize> {
        // Some of these keys are never remembered, so deferring their reads would never end.
        self.store.deferred = None;
        let key = self.keys.folder_size(folder);
        let settled = match self.store.holds(0) {
            true => self.store.get(&key).await?,
            false => self.store.layers.record(&key).await?,
        };
        let mut size: FolderSize = settled.unwrap_or_default();

        let parts = self.totals_of_any_parts().await?;
        let volume = self.volume_totals().await?;
        for totals in parts.iter().chain([&volume]) {
            size += totals.sizes.recent.get(&folder).copied().unwrap_or_default();
        }
        if parts.iter().chain([&volume]).any(|totals| totals.sizes.next_key > 0) {
            let range = keys::under(&self.keys.kind(kind::SIZE_CHANGES));
            for (_, Unsettled { number, part, changes }) in self.store.scan(range, ALL_KEYS).await? {
                // A key that is newer than its part's totals, as they were read, has what those had.
                if parts.get(usize::from(part)).is_none_or(|totals| number < totals.sizes.next_key) {
                    size += changes.get(&folder).copied().unwrap_or_default();
                }
            }
        }
        Ok(size)
    }

    /// Settles some keys of changes into the folders' own keys, and returns whether there may be more.
    pub(super) async fn settle_sizes(&mut self) -> Result<bool> {
        let is_due = self.sizes.settle_at.is_some_and(|at| at <= Instant::now());
        if !is_due || self.store.territory.part > 0 || self.volume.is_snapshot() {
            return Ok(false);
        }
        let is_split = self.store.territory.is_split();
        let waiting: Vec<(_, Unsettled)> = match is_split || self.totals().await?.sizes.next_key > 0 {
            true => self.store.scan(keys::under(&self.keys.kind(kind::SIZE_CHANGES)), KEYS_PER_ROUND).await?,
            false => Vec::new(),
        };
        let mut has_more = waiting.len() == KEYS_PER_ROUND;

        let mut sums = SizeChanges::new();
        for (key, unsettled) in waiting {
            if sums.len() > FOLDERS_PER_KEY {
                has_more = true;
                break;
            }
            for (folder, change) in unsettled.changes {
                add_change(&mut sums, folder, change);
            }
            self.store.delete(key);
        }
        let wanted = Vec::from_iter(sums.keys().map(|folder| self.keys.folder_size(*folder)));
        let settled = self.store.get_many::<FolderSize>(wanted.clone()).await?;
        for ((key, settled), change) in wanted.into_iter().zip(settled).zip(sums.into_values()) {
            match settled.unwrap_or_default() + change {
                size if size == FolderSize::default() => self.store.delete(key),
                size => self.store.put(key, &size),
            }
        }
        self.store.keep().await?;

        if !has_more {
            // Other parts do not say when they have written a key.
            self.sizes.settle_at = is_split.then(|| Instant::now() + SETTLE_INTERVAL);
        }
        Ok(has_more)
    }
}
