//! The pool as it is now: the map, and which of its drives are being served.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    net::SocketAddr,
};

use millrace_core::{ids::TargetId, layout::Protection, pool_map::PoolMap};
use millrace_transport::peers::Endpoint;
use serde::{Deserialize, Serialize};

use crate::volume::Usage;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DriveState {
    /// `disk` tells apart the file systems of one node.
    Up { target: TargetId, disk: u64, capacity_bytes: u64, free_bytes: u64 },
    /// One of the pool's drives that no longer works.
    Failed { reason: String },
    /// Named by the selector, and left untouched.
    Refused { reason: String },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DriveReport {
    pub path: String,
    pub state: DriveState,
}

/// A live storage node.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Member {
    pub node: String,
    pub metadata: SocketAddr,
    pub data: Endpoint,
    pub drives: Vec<DriveReport>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Served {
    pub endpoint: Endpoint,
    pub disk: u64,
    pub capacity_bytes: u64,
    pub free_bytes: u64,
}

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

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PoolView {
    pub map: PoolMap,
    pub members: Vec<Member>,
    /// Whether any blob was written with a shard missing, and awaits repair.
    pub repairs_pending: bool,
    /// Groups outlive the volumes that they were made for; only these protections bear on health.
    in_use: Vec<Protection>,
    served: HashMap<TargetId, Served>,
}

impl PoolView {
    /// `members` are oldest first. A restarted node's earlier entry lingers until its lease ends.
    pub fn new(
        map: PoolMap,
        mut members: Vec<Member>,
        repairs_pending: bool,
        in_use: Vec<Protection>,
    ) -> Self {
        members.reverse();
        members.sort_by(|a, b| a.node.cmp(&b.node));
        members.dedup_by(|a, b| a.node == b.node);
        let mut served = HashMap::new();
        for member in &members {
            for drive in &member.drives {
                if let DriveState::Up { target, disk, capacity_bytes, free_bytes } = drive.state {
                    served.insert(target, Served { endpoint: member.data, disk, capacity_bytes, free_bytes });
                }
            }
        }
        Self { map, members, repairs_pending, in_use, served }
    }

    /// `None` if the target is down.
    pub fn served(&self, target: TargetId) -> Option<&Served> {
        self.served.get(&target)
    }

    /// Whether the target's node is running without it, so that waiting will not bring it back.
    pub fn is_lost(&self, target: TargetId) -> bool {
        let node_is_up = |node: &str| self.members.iter().any(|member| member.node == node);
        self.served(target).is_none()
            && self.map.target(target).is_some_and(|target| node_is_up(&target.node))
    }

    pub fn drives_up(&self) -> usize {
        self.served.len()
    }

    /// The size of the drives that are up, and what is free on them, before parity. Folders that share a
    /// disk count once.
    pub fn raw_bytes(&self) -> (u64, u64) {
        let mut disks = HashSet::new();
        let drives = self.served.values().filter(|drive| disks.insert((drive.endpoint, drive.disk)));
        drives.fold((0, 0), |(all, free), drive| (all + drive.capacity_bytes, free + drive.free_bytes))
    }

    /// A volume's size and free space. A quota counts as the size, and nothing is free that the pool lacks.
    pub fn space(&self, protection: Protection, usage: Usage) -> (u64, u64) {
        let (all, free) = self.raw_bytes();
        let left = usage.quota_bytes.map_or(u64::MAX, |quota| quota.saturating_sub(usage.stored_bytes));
        (usage.quota_bytes.unwrap_or(protection.usable(all)), protection.usable(free).min(left))
    }

    /// Why the pool is not healthy.
    pub fn trouble(&self) -> Option<String> {
        let (known, down) = (self.map.targets.len(), self.map.targets.len().saturating_sub(self.drives_up()));
        Some(match self.health() {
            Health::Healthy => return None,
            Health::Unavailable if self.map.groups.is_empty() => {
                "the pool has too few drives to hold a stripe".into()
            }
            Health::Unavailable => {
                format!("{down} of {known} drives are down, which is more than parity covers")
            }
            Health::Degraded if down > 0 => format!("{down} of {known} drives are down"),
            Health::Degraded if self.repairs_pending => {
                "shards that were written while a drive was down await repair".into()
            }
            Health::Degraded => "drives that share stripes have moved into one failure domain".into(),
        })
    }

    /// How many more failure domains can go with no loss, or `None` if data is already out of reach or
    /// the pool has no groups yet. A blob that awaits repair counts as one loss more, to be safe.
    pub fn can_lose(&self) -> Option<u32> {
        let margin =
            u32::try_from(self.map.can_lose(&self.in_use, |target| self.served.contains_key(&target))?)
                .ok()?;
        Some(margin.saturating_sub(self.repairs_pending.into()))
    }

    pub fn health(&self) -> Health {
        let least_parity = self.in_use.iter().map(|protection| u32::from(protection.parity())).min();
        match self.can_lose() {
            None => Health::Unavailable,
            whole
                if whole == least_parity
                    && self.drives_up() >= self.map.targets.len()
                    && !self.repairs_pending =>
            {
                Health::Healthy
            }
            Some(_) => Health::Degraded,
        }
    }
}
