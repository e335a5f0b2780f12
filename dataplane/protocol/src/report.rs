//! The state of a pool and its drives, in words.

use millrace_core::pool_map::{Group, Purpose, Target, reserve_bytes};
use serde::{Deserialize, Serialize};

use crate::view::{DriveState, Health, PoolView, Served};

/// A drive's state, as status shows it. The worst come first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Standing {
    /// Its node is running without it.
    Lost,
    /// Its node is down.
    Away,
    Slow,
    Full,
    Draining,
    Drained,
    /// Down, and no longer needed.
    Retired,
    Refused,
    Up,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DriveStatus {
    #[serde(default, skip_serializing_if = "String::is_empty")]
    pub node: String,
    pub path: String,
    pub state: Standing,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub capacity_bytes: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub free_bytes: Option<u64>,
}

impl PoolView {
    /// Why the pool is not healthy.
    pub fn trouble(&self) -> Option<String> {
        let known = self.drives_up() + self.drives_down();
        let down = self.drives_down();
        Some(match self.health() {
            Health::Healthy => return None,
            Health::Unavailable if self.map.groups.is_empty() => {
                "the pool has too few drives to hold a stripe".into()
            }
            Health::Unavailable => {
                format!("{down} of {known} drives are down, which is more than parity covers")
            }
            Health::Degraded if down > 0 => format!("{down} of {known} drives are down"),
            Health::Degraded if self.activities().any(|activity| activity.is_unverified) => {
                "a drive is an old copy of itself, and is being scrubbed".into()
            }
            Health::Degraded if !self.incomplete.is_empty() => {
                let stuck = self.activities().find_map(|activity| activity.stuck_repair.clone());
                stuck.unwrap_or("shards that were written while a drive was down await repair".into())
            }
            Health::Degraded => "drives that share stripes have moved into one failure domain".into(),
        })
    }

    /// The worst of the nodes' checks of the archive.
    pub fn archive(&self) -> Option<Result<(), String>> {
        self.nodes.iter().filter_map(|node| node.archive.clone()).max()
    }

    /// What a group waits for, if one of its positions must move to another target.
    fn wait_of(&self, group: &Group) -> Option<&'static str> {
        let nodes = || group.targets.iter().filter_map(|id| self.map.target(*id));
        let leaving = nodes()
            .find(|target| self.is_needed(target.id) && (target.draining || self.is_lost(target.id)))?;
        let fits = |new: &Target| {
            let has_room = self.served(new.id).is_some_and(|drive| {
                drive.room_bytes() > reserve_bytes(drive.capacity_bytes) && !drive.activity.is_slow
            });
            has_room && !new.draining && nodes().all(|old| old.id == leaving.id || old.domain != new.domain)
        };
        Some(match self.map.targets.iter().any(fits) {
            true => "planning the next moves, or waiting to retry one that did not fit",
            false => "waiting for a drive with room, in a failure domain that the stripes do not use yet",
        })
    }

    /// For the moves under way: the blobs that have been copied, and all that must be.
    pub fn copied(&self) -> (u64, u64) {
        self.activities().fold((0, 0), |(done, all), drive| (done + drive.copied.0, all + drive.copied.1))
    }

    /// Whether shards should be rebuilt or moved, and none can be.
    pub fn is_stalled(&self) -> bool {
        let is_waiting = || self.map.groups.iter().any(|group| self.wait_of(group).is_some());
        self.activities().any(|activity| activity.stuck_move.is_some() || activity.stuck_repair.is_some())
            || (self.map.groups.iter().all(|group| group.moves.is_empty()) && is_waiting())
    }

    /// What is being moved, or why what should be is not.
    pub fn progress(&self) -> Option<String> {
        let moves = || self.map.groups.iter().flat_map(|group| &group.moves);
        let Some(purpose) = moves().map(|step| step.purpose).min() else {
            return self.map.groups.iter().filter_map(|group| self.wait_of(group)).max().map(Into::into);
        };
        let verb = match purpose {
            Purpose::Rebuild => "rebuilding",
            Purpose::Spread => "spreading over failure domains",
            Purpose::Drain => "draining",
            Purpose::Balance => "balancing",
        };
        let (done, all) = self.copied();
        let stuck = self.activities().find_map(|activity| activity.stuck_move.as_ref());
        let stuck = stuck.map(|reason| format!("; {reason}")).unwrap_or_default();
        Some(format!(
            "{verb}: {} moves under way, {}% copied{stuck}",
            moves().count(),
            (100 * done / all.max(1)).min(100)
        ))
    }

    fn standing(&self, target: &Target, served: &Served) -> (Standing, Option<String>) {
        let (state, reason) = match (target.draining, self.is_needed(target.id)) {
            (true, true) => (Standing::Draining, "its shards are moving to other drives"),
            (true, false) => (Standing::Drained, "it can be removed"),
            _ if served.activity.is_unverified => (Standing::Up, "it is an old copy, and is being scrubbed"),
            _ if served.activity.is_slow => {
                (Standing::Slow, "reads take over half a second, so new data avoids it")
            }
            _ if served.room_bytes() == 0 => (Standing::Full, "only the reserve for repair is left"),
            _ => return (Standing::Up, served.activity.stuck_repair.clone()),
        };
        (state, Some(reason.into()))
    }

    /// Every drive that a node names, and every other that the pool needs.
    pub fn drives(&self) -> Vec<DriveStatus> {
        let down: Vec<&Target> = self
            .map
            .targets
            .iter()
            .filter(|target| self.is_needed(target.id) && self.served(target.id).is_none())
            .collect();
        let mut drives = Vec::new();
        for (node, report) in
            self.nodes.iter().flat_map(|node| node.drives.iter().map(|drive| (&node.node, drive)))
        {
            let is_here = |target: &Target| (&target.node, &target.path) == (node, &report.path);
            let (state, reason) = match &report.state {
                DriveState::Up { target, .. } => match self.map.target(*target).zip(self.served(*target)) {
                    Some((target, served)) => self.standing(target, served),
                    None => continue,
                },
                DriveState::Failed { reason } | DriveState::Refused { reason, .. }
                    if down.iter().copied().any(is_here) =>
                {
                    (Standing::Lost, Some(reason.clone()))
                }
                DriveState::Hung { target } => (
                    if self.is_needed(*target) { Standing::Lost } else { Standing::Retired },
                    Some("it does not answer".into()),
                ),
                DriveState::Failed { reason } => {
                    (Standing::Retired, Some(format!("{reason}; the pool no longer needs it")))
                }
                DriveState::Refused { reason, .. } => (Standing::Refused, Some(reason.clone())),
            };
            let (capacity_bytes, free_bytes) = match report.state {
                DriveState::Up { capacity_bytes, free_bytes, .. } => (Some(capacity_bytes), Some(free_bytes)),
                _ => (None, None),
            };
            drives.push(DriveStatus {
                node: node.clone(),
                path: report.path.clone(),
                state,
                reason,
                capacity_bytes,
                free_bytes,
            });
        }
        for Target { id, node, path, .. } in down {
            if !drives
                .iter()
                .any(|drive| (drive.state, &drive.node, &drive.path) == (Standing::Lost, node, path))
            {
                let (state, reason) = if self.is_lost(*id) {
                    (Standing::Lost, "its node no longer finds it")
                } else {
                    (Standing::Away, "its node is down")
                };
                drives.push(DriveStatus {
                    node: node.clone(),
                    path: path.clone(),
                    state,
                    reason: Some(reason.into()),
                    capacity_bytes: None,
                    free_bytes: None,
                });
            }
        }
        drives
    }
}
