//! Keeping a tree within its *allowance*: what is left for it of its team's part of the cache. Everything here blocks.
//!
//! Most trees have none, and cost nothing here. One that has is counted by a walk, and then charged for each reservation.

use super::{room::size_of, state::CacheState, tree::Tree};

impl Tree {
    /// Charges for room, and returns whether the allowance has that much.
    pub(super) fn charge(&self, bytes: u64) -> bool {
        let mut charged = self.charged_bytes.lock();
        let Some(allowance) = self.rank().allowance_bytes else {
            *charged = None;
            return true;
        };
        let charged = charged.get_or_insert_with(|| size_of(&self.files()));
        let fits = charged.saturating_add(bytes) <= allowance;
        if fits {
            *charged += bytes;
        }
        fits
    }

    pub(super) fn refund(&self, bytes: u64) {
        if let Some(charged) = &mut *self.charged_bytes.lock() {
            *charged = charged.saturating_sub(bytes);
        }
    }

    /// Has the tree counted again before its next charge.
    pub(super) fn forget_charges(&self) {
        *self.charged_bytes.lock() = None;
    }
}

impl CacheState {
    /// Trims the trees that have more than their allowance. One that a pod has mounted is trimmed when the pod has gone.
    pub fn keep_allowances(&self) {
        for tree in self.trees.on_disk() {
            let rank = tree.rank();
            if let Some(allowance) = rank.allowance_bytes.filter(|_| !rank.in_use && !tree.charge(0))
                && let Err(error) = self.trim(&tree, size_of(&tree.files()).saturating_sub(allowance))
            {
                tracing::warn!(%error, "cannot trim a tree to its team's part of the cache");
            }
        }
    }
}
