//! The pool as it is now: the map, and which of its drives are being served.
//!
//! A view is made from a [picture](crate::picture) at one instant, and never changes by itself. Every daemon and command judges the
//! pool by the same functions of it, so they agree on what is lost, full or healthy.

mod health;
mod node_report;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, OnceLock},
};

use millrace_core::{
    endpoint::Endpoint,
    ids::{GroupId, TargetId},
    layout::Protection,
    pool_map::{PoolMap, reserve_bytes},
};

pub use self::{
    health::{Health, Room},
    node_report::{Activity, DriveReport, DriveState, Moving, NodeReport, Stamp},
};

/// What every daemon should know besides the map.
#[derive(Clone, Copy, Debug, Default)]
pub struct Notices {
    /// The serial number of the last backup asked for.
    pub backup_wanted: u64,
    /// About what purging the trash would free on the drives.
    pub trash_bytes: u64,
    /// The pool is short of room, and some is on its way.
    pub is_freeing: bool,
    /// The engine has too little room for new files.
    pub is_metadata_full: bool,
}

/// A target that is up: where it is served, and how its drive is doing.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Served {
    pub endpoint: Endpoint,
    pub disk: u64,
    pub capacity_bytes: u64,
    pub free_bytes: u64,
    pub activity: Activity,
}

impl Served {
    /// What clients can still write.
    pub fn room_bytes(&self) -> u64 {
        self.free_bytes.saturating_sub(reserve_bytes(self.capacity_bytes))
    }
}

#[derive(Clone, Debug)]
pub struct PoolView {
    pub map: PoolMap,
    /// In the order of their names.
    pub nodes: Vec<Arc<NodeReport>>,
    /// The targets that lack shards which they should have.
    pub incomplete: BTreeSet<TargetId>,
    pub notices: Notices,
    /// The nodes that are about to be removed. Their local tiers drain, and take no more.
    pub leaving: BTreeSet<String>,
    /// Groups outlive the volumes that they were made for; only these protections bear on health.
    in_use: Vec<Protection>,
    served: BTreeMap<TargetId, Served>,
    /// The targets in groups of those protections. Finding them visits every group, and few processes need to.
    in_groups: OnceLock<BTreeSet<TargetId>>,
}

impl PoolView {
    /// `nodes` are oldest first. A restarted node's earlier entry lingers until its lease ends.
    pub fn new(
        map: PoolMap,
        mut nodes: Vec<Arc<NodeReport>>,
        mut incomplete: BTreeSet<TargetId>,
        in_use: Vec<Protection>,
        notices: Notices,
    ) -> Self {
        nodes.reverse();
        nodes.sort_by(|a, b| a.node.cmp(&b.node));
        nodes.dedup_by(|a, b| a.node == b.node);
        let mut served = BTreeMap::new();
        for node in &nodes {
            for drive in &node.drives {
                if let DriveState::Up { target, disk, capacity_bytes, free_bytes, activity } =
                    drive.state.clone()
                {
                    if activity.is_unverified {
                        incomplete.insert(target);
                    }
                    served.insert(
                        target,
                        Served { endpoint: node.data, disk, capacity_bytes, free_bytes, activity },
                    );
                }
            }
        }
        Self {
            map,
            nodes,
            incomplete,
            notices,
            leaving: BTreeSet::new(),
            in_use,
            served,
            in_groups: OnceLock::new(),
        }
    }

    fn in_groups(&self) -> &BTreeSet<TargetId> {
        self.in_groups.get_or_init(|| {
            let mut is_member = vec![false; self.map.targets.len()];
            for group in self.map.groups.iter().filter(|group| self.in_use.contains(&group.protection)) {
                for target in &group.targets {
                    is_member[target.0 as usize] = true;
                }
            }
            (0..).map(TargetId).zip(is_member).filter(|(_, is_member)| *is_member).map(|(id, _)| id).collect()
        })
    }

    /// The protections that bear on health. The pool's first comes first.
    pub fn protections_in_use(&self) -> &[Protection] {
        &self.in_use
    }

    /// How a target is served, or `None` if it is down.
    pub fn served(&self, target: TargetId) -> Option<&Served> {
        self.served.get(&target)
    }

    /// Whether the target's node is running without it, so that it is rebuilt at once.
    pub fn is_lost(&self, target: TargetId) -> bool {
        let node_is_up = |node: &str| self.nodes.binary_search_by(|report| (*report.node).cmp(node)).is_ok();
        self.served(target).is_none()
            && self.map.target(target).is_some_and(|target| node_is_up(&target.node))
    }

    /// Whether waiting will not bring the target back.
    pub fn is_hopeless(&self, target: TargetId) -> bool {
        let mut drives = self.nodes.iter().flat_map(|node| &node.drives);
        self.is_lost(target) && !drives.any(|drive| drive.state == DriveState::Hung { target })
    }

    /// Whether anything would be lost with the target.
    pub fn is_needed(&self, target: TargetId) -> bool {
        self.in_groups().contains(&target)
    }

    pub fn drives_up(&self) -> usize {
        self.served.len()
    }

    /// Those that are down and have been rebuilt or drained do not count.
    pub fn drives_down(&self) -> usize {
        self.in_groups().iter().filter(|target| !self.served.contains_key(target)).count()
    }

    /// The targets that are up and may have shards of these groups, though the map no longer says so.
    pub fn former_members(&self, groups: &[GroupId]) -> impl Iterator<Item = TargetId> {
        let has_left = |drive: &Served| groups.iter().any(|group| drive.activity.left_groups.contains(group));
        self.served.iter().filter(move |(_, drive)| has_left(drive)).map(|(target, _)| *target)
    }

    /// The most telling of what the storage nodes say of moving the metadata.
    pub fn moving(&self) -> Option<&Moving> {
        self.nodes.iter().filter_map(|node| node.moving.as_ref()).max()
    }

    pub fn activities(&self) -> impl Iterator<Item = &Activity> {
        self.served.values().map(|drive| &drive.activity)
    }

    /// One drive in each of as many failure domains as must go for data to be lost. Full and draining drives come last.
    pub fn backup_drives(&self) -> Vec<TargetId> {
        // A backup may name the blobs of volumes that have all gone since.
        let parity = self.in_use.iter().map(|protection| protection.parity()).max();
        let parity = parity.or_else(|| self.map.groups.iter().map(|group| group.protection.parity()).max());
        let ranked = |rank: (bool, bool)| {
            self.map.targets.iter().filter(move |target| {
                self.served(target.id).is_some_and(|drive| (drive.room_bytes() == 0, target.draining) == rank)
            })
        };
        let mut domains = BTreeSet::new();
        [(false, false), (false, true), (true, false), (true, true)]
            .into_iter()
            .flat_map(ranked)
            .filter(|target| domains.insert(&target.domain))
            .take(parity.map_or(0, |parity| usize::from(parity) + 1))
            .map(|target| target.id)
            .collect()
    }

    /// The oldest of the backup drives' backups, if they all have one.
    pub fn backup(&self) -> Option<Stamp> {
        self.backup_drives().iter().map(|target| self.served[target].activity.backup).min()?
    }

    /// Whether a restore would lose only the last seconds.
    pub fn is_backup_current(&self) -> bool {
        let drives = self.backup_drives();
        !drives.is_empty() && drives.iter().all(|target| self.served[target].activity.is_logging)
    }
}
