//! The pool as it is now: the map, and which of its drives are being served.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    fmt,
    net::SocketAddr,
};

use millrace_core::{
    endpoint::Endpoint,
    ids::{GroupId, TargetId},
    layout::Protection,
    pool_map::{Group, PoolMap, reserve_bytes},
};
use serde::{Deserialize, Serialize};

use crate::volume::Usage;

/// How a working drive is doing.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activity {
    /// Clients have used it in the last few seconds.
    pub is_busy: bool,
    pub is_slow: bool,
    /// For the moves to it: the blobs that it has copied, and all that it must.
    pub copied: (u64, u64),
    /// Why a move to it cannot end.
    pub stuck_move: Option<String>,
    /// Why shards that it lacks cannot be rebuilt.
    pub stuck_repair: Option<String>,
    pub backup: Option<Stamp>,
    /// It is logging the metadata's changes, on top of its backup.
    #[serde(default)]
    pub is_logging: bool,
    /// It was found to be an old copy of itself, and may lack any shard until it has been scrubbed.
    #[serde(default)]
    pub is_unverified: bool,
    /// The groups that it is leaving or has lately left, and may still have shards of.
    #[serde(default)]
    pub left_groups: BTreeSet<GroupId>,
}

/// Tells backups of metadata apart. A later one is greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Stamp {
    pub incarnation: u32,
    pub serial: u64,
    pub unix_s: u64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Notices {
    /// The serial number of the last backup asked for.
    pub backup_wanted: u64,
    /// Changes when a writer has died, perhaps with shards uncommitted.
    pub last_crash: u64,
    /// About what purging the trash would free on the drives.
    pub trash_bytes: u64,
    /// The pool is short of room, and some is on its way.
    pub is_freeing: bool,
    /// The engine has too little room for new files.
    pub is_metadata_full: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum DriveState {
    /// `disk` tells apart the file systems of one node.
    Up { target: TargetId, disk: u64, capacity_bytes: u64, free_bytes: u64, activity: Activity },
    /// One of the pool's drives that no longer works.
    Failed { reason: String },
    /// One that has stopped answering, and may yet again.
    Hung { target: TargetId },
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
pub struct NodeReport {
    pub node: String,
    pub metadata: SocketAddr,
    pub data: Endpoint,
    pub drives: Vec<DriveReport>,
    /// Where it serves shards on the storage network, if there is one.
    pub rails: Vec<Endpoint>,
    /// How its last check of the archive went.
    #[serde(default)]
    pub archive: Option<Result<(), String>>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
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
    #[serde(rename = "members")]
    pub nodes: Vec<NodeReport>,
    /// The targets that lack shards which they should have.
    pub incomplete: BTreeSet<TargetId>,
    pub notices: Notices,
    /// The nodes that are about to be removed. Their local tiers drain, and take no more.
    #[serde(default)]
    pub leaving: BTreeSet<String>,
    /// Groups outlive the volumes that they were made for; only these protections bear on health.
    in_use: Vec<Protection>,
    served: BTreeMap<TargetId, Served>,
    /// The targets in groups of those protections.
    holders: BTreeSet<TargetId>,
}

impl PoolView {
    /// `nodes` are oldest first. A restarted node's earlier entry lingers until its lease ends.
    pub fn new(
        map: PoolMap,
        mut nodes: Vec<NodeReport>,
        mut incomplete: BTreeSet<TargetId>,
        in_use: Vec<Protection>,
        notices: Notices,
    ) -> Self {
        nodes.reverse();
        nodes.sort_by(|a, b| a.node.cmp(&b.node));
        nodes.dedup_by(|a, b| a.node == b.node);
        let mut served = BTreeMap::new();
        for member in &nodes {
            for drive in &member.drives {
                if let DriveState::Up { target, disk, capacity_bytes, free_bytes, activity } =
                    drive.state.clone()
                {
                    incomplete.extend(activity.is_unverified.then_some(target));
                    served.insert(
                        target,
                        Served { endpoint: member.data, disk, capacity_bytes, free_bytes, activity },
                    );
                }
            }
        }
        let groups = map.groups.iter().filter(|group| in_use.contains(&group.protection));
        let holders = groups.flat_map(|group| &group.targets).copied().collect();
        Self { map, nodes, incomplete, notices, leaving: BTreeSet::new(), in_use, served, holders }
    }

    /// `None` if the target is down.
    pub fn served(&self, target: TargetId) -> Option<&Served> {
        self.served.get(&target)
    }

    /// Whether the target's node is running without it, so that it is rebuilt at once.
    pub fn is_lost(&self, target: TargetId) -> bool {
        let node_is_up = |node: &str| self.nodes.iter().any(|member| member.node == node);
        self.served(target).is_none()
            && self.map.target(target).is_some_and(|target| node_is_up(&target.node))
    }

    /// Whether waiting will not bring the target back.
    pub fn is_hopeless(&self, target: TargetId) -> bool {
        let mut drives = self.nodes.iter().flat_map(|member| &member.drives);
        self.is_lost(target) && !drives.any(|drive| drive.state == DriveState::Hung { target })
    }

    /// Whether anything would be lost with the target.
    pub fn is_needed(&self, target: TargetId) -> bool {
        self.holders.contains(&target)
    }

    pub fn drives_up(&self) -> usize {
        self.served.len()
    }

    /// Those that are down and have been rebuilt or drained do not count.
    pub fn drives_down(&self) -> usize {
        self.holders.iter().filter(|target| !self.served.contains_key(target)).count()
    }

    /// The targets that are up and may have shards of these groups, though the map no longer says so.
    pub fn former_members(&self, groups: &[GroupId]) -> impl Iterator<Item = TargetId> {
        let has_left = |drive: &Served| groups.iter().any(|group| drive.activity.left_groups.contains(group));
        self.served.iter().filter(move |(_, drive)| has_left(drive)).map(|(target, _)| *target)
    }

    pub fn activities(&self) -> impl Iterator<Item = &Activity> {
        self.served.values().map(|drive| &drive.activity)
    }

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

    /// One drive in each of as many failure domains as must go for data to be lost. Full and draining drives come last.
    pub fn backup_drives(&self) -> Vec<TargetId> {
        // A backup may name the blobs of volumes that have all gone since.
        let parity = self.in_use.iter().map(|protection| protection.parity()).max();
        let parity = parity.or_else(|| self.map.groups.iter().map(|group| group.protection.parity()).max());
        let mut up: Vec<_> =
            self.map.targets.iter().filter(|target| self.served(target.id).is_some()).collect();
        up.sort_by_key(|target| (self.served[&target.id].room_bytes() == 0, target.draining));
        let mut domains = BTreeSet::new();
        up.into_iter()
            .filter(|target| domains.insert(&target.domain))
            .take(parity.map_or(0, |parity| usize::from(parity) + 1))
            .map(|target| target.id)
            .collect()
    }

    /// The oldest of the holders' backups, if they all have one.
    pub fn backup(&self) -> Option<Stamp> {
        self.backup_drives().iter().map(|target| self.served[target].activity.backup).min()?
    }

    /// Whether a restore would lose only the last seconds.
    pub fn is_backup_current(&self) -> bool {
        let holders = self.backup_drives();
        !holders.is_empty() && holders.iter().all(|target| self.served[target].activity.is_logging)
    }

    /// The size of the drives that are up, and what is free on them, before parity. Folders that share a
    /// disk count once, and the trash counts as free.
    pub fn raw_bytes(&self) -> (u64, u64) {
        let mut disks = HashSet::new();
        let drives = self.served.values().filter(|drive| disks.insert((drive.endpoint, drive.disk)));
        let (all, free) =
            drives.fold((0, 0), |(all, free), drive| (all + drive.capacity_bytes, free + drive.room_bytes()));
        (all, (free + self.notices.trash_bytes).min(all))
    }

    /// A volume's size and free space. A quota counts as the size, and nothing is free that the pool lacks.
    pub fn space(&self, protection: Protection, usage: Usage) -> (u64, u64) {
        let (all, free) = self.raw_bytes();
        let left = usage.quota_bytes.map_or(u64::MAX, |quota| quota.saturating_sub(usage.stored_bytes));
        (usage.quota_bytes.unwrap_or(protection.usable(all)), protection.usable(free).min(left))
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
                    && self.incomplete.is_disjoint(&self.holders) =>
            {
                Health::Healthy
            }
            Some(_) => Health::Degraded,
        }
    }
}
