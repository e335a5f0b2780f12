//! How much the pool has to spare: failure domains to lose, drives to write to, and room.

use std::{
    collections::{BTreeSet, HashSet},
    fmt,
};

use millrace_core::{
    layout::Protection,
    pool_map::{Group, reserve_bytes},
};
use serde::{Deserialize, Serialize};

use super::{PoolView, Served};
use crate::volume::Usage;

/// Whether the pool's data can be read, and with how much to spare.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Health {
    Healthy,
    /// Everything can be read, with less to spare than was asked for.
    Degraded,
    /// Some data cannot be read.
    Unavailable,
}

impl fmt::Display for Health {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

/// The size of a pool or a volume, and how much of that is free.
#[derive(Clone, Copy, Debug)]
pub struct Room {
    pub total_bytes: u64,
    pub free_bytes: u64,
}

impl PoolView {
    /// Whether enough failure domains are left, or may yet return, to take a stripe, however narrow.
    pub fn may_become_writable(&self, protection: Protection) -> bool {
        let left = self.map.targets.iter().filter(|target| !self.is_hopeless(target.id));
        left.map(|target| &target.domain).collect::<BTreeSet<_>>().len() > protection.parity().into()
    }

    fn down_in(&self, group: &Group) -> usize {
        group.targets.iter().filter(|target| !self.served.contains_key(target)).count()
    }

    /// Whether an open group of this protection has all its drives up.
    pub fn has_whole_group(&self, protection: Protection) -> bool {
        self.map.groups_of(protection).any(|group| group.is_open() && self.down_in(group) == 0)
    }

    /// The narrower protection that writers need, if too many of this one's drives are down for it to be written.
    pub fn narrowing(&self, protection: Protection) -> Option<Protection> {
        let slack = protection.write_slack().into();
        if self.map.groups_of(protection).any(|group| self.down_in(group) <= slack) {
            return None;
        }
        let up =
            self.map.targets.iter().filter(|target| !target.draining && self.served.contains_key(&target.id));
        protection.narrowed_to(up.map(|target| &target.domain).collect::<BTreeSet<_>>().len())
    }

    /// The narrower protections that writers need, and the map has no groups of yet.
    pub fn missing_narrowings(&self) -> BTreeSet<Protection> {
        let needed = self.in_use.iter().filter_map(|protection| self.narrowing(*protection));
        needed.filter(|narrow| self.map.groups_of(*narrow).next().is_none()).collect()
    }

    /// Whether some protection has, in every one of its groups, a drive of which this holds.
    fn is_every_group(&self, is_short: impl Fn(&Served) -> bool) -> bool {
        let has_one =
            |group: &Group| group.targets.iter().filter_map(|target| self.served(*target)).any(&is_short);
        self.in_use.iter().any(|protection| self.map.groups_of(*protection).all(has_one))
    }

    /// Whether writes are failing for want of room, or are about to.
    pub fn is_short_of_room(&self) -> bool {
        self.is_every_group(|drive| drive.room_bytes() < reserve_bytes(drive.capacity_bytes) / 4)
    }

    /// Whether the drives or the engine need room.
    pub fn is_short(&self) -> bool {
        self.is_short_of_room() || self.notices.is_metadata_full
    }

    /// Why a write would fail, if it would.
    pub fn unwritable(&self) -> Option<String> {
        let lacks_drives = |protection: &&Protection| {
            let slack = protection.write_slack().into();
            self.map.groups_of(**protection).all(|group| self.down_in(group) > slack)
                && self.narrowing(**protection).is_none()
        };
        if self.map.groups.is_empty() {
            Some("the pool has too few drives to hold a stripe".into())
        } else if let Some(protection) = self.in_use.iter().find(lacks_drives) {
            Some(format!(
                "too few failure domains are up to keep the parity of {protection}: bring drives back"
            ))
        } else if self.notices.is_metadata_full {
            Some("the metadata store is full: delete files or snapshots, or make room on its disk".into())
        } else if !self.notices.is_freeing && self.is_every_group(|drive| drive.room_bytes() == 0) {
            Some("the drives are full: delete files, or add drives".into())
        } else {
            None
        }
    }

    /// The size of the drives that are up, and what is free on them, before parity. Folders that share a
    /// disk count once, and the trash counts as free.
    pub fn raw_room(&self) -> Room {
        let mut disks = HashSet::new();
        let mut total_bytes = 0;
        let mut free_bytes = self.notices.trash_bytes;
        for drive in self.served.values().filter(|drive| disks.insert((drive.endpoint, drive.disk))) {
            total_bytes += drive.capacity_bytes;
            free_bytes += drive.room_bytes();
        }
        Room { total_bytes, free_bytes: free_bytes.min(total_bytes) }
    }

    /// A volume's size and free space. A quota counts as the size, and nothing is free that the pool lacks.
    pub fn room(&self, protection: Protection, usage: Usage) -> Room {
        let raw = self.raw_room();
        let left = usage.quota_bytes.map_or(u64::MAX, |quota| quota.saturating_sub(usage.stored_bytes));
        Room {
            total_bytes: usage.quota_bytes.unwrap_or(protection.usable(raw.total_bytes)),
            free_bytes: protection.usable(raw.free_bytes).min(left),
        }
    }

    /// How many more failure domains can go with no loss, or `None` if data is already out of reach or
    /// the pool has no groups yet.
    pub fn can_lose(&self) -> Option<u32> {
        let is_up = |target| self.served.contains_key(&target);
        let if_complete = self.map.can_lose(&self.in_use, is_up).filter(|margin| *margin >= 0)?;
        let if_empty =
            self.map.can_lose(&self.in_use, |target| is_up(target) && !self.incomplete.contains(&target))?;
        // A writer leaves out at most one shard of a stripe, however many drives lack some. Rot and
        // old copies of drives know no such limit.
        let is_stuck =
            self.activities().any(|activity| activity.stuck_repair.is_some() || activity.is_unverified);
        Some(if_empty.max(if is_stuck { 0 } else { if_complete - 1 }).max(0) as u32)
    }

    /// Whether enough drives are up to vouch for the metadata: one of them would have halted an old copy.
    pub fn is_current(&self) -> bool {
        self.drives_up() > 0 && (self.drives_down() == 0 || self.can_lose().is_some())
    }

    pub fn health(&self) -> Health {
        let least_parity = self.in_use.iter().map(|protection| u32::from(protection.parity())).min();
        match self.can_lose() {
            None => Health::Unavailable,
            whole
                if whole == least_parity
                    && self.drives_down() == 0
                    && self.incomplete.is_disjoint(self.in_groups()) =>
            {
                Health::Healthy
            }
            Some(_) => Health::Degraded,
        }
    }
}
