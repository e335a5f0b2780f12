//! Judging how each drive is doing, and having [`placement`] plan moves accordingly.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use millrace_core::{
    ids::TargetId,
    placement,
    placement::Presence,
    pool_map::{PoolMap, reserve_bytes},
};
use millrace_metadata::catalog::Catalog;
use millrace_protocol::view::PoolView;
use tokio::time::Instant;

use super::gauges;

/// How long a drive that a move overfilled is spared further moves, unless it gains room sooner.
const OVERFILL_PAUSE: Duration = Duration::from_hours(1);

/// What the manager remembers between rounds of planning.
pub(super) struct Planner {
    rebuild_delay: Duration,
    /// When this manager first saw each drive down. A new manager begins the delay again.
    down_since: BTreeMap<TargetId, Instant>,
    rooms: BTreeMap<TargetId, Room>,
    settled: Option<Settled>,
    /// The view that the gauges show.
    gauged: Option<Arc<PoolView>>,
}

/// The inputs of the last round, if that round changed nothing. They need not be planned again.
struct Settled {
    map: PoolMap,
    presences: Vec<Presence>,
}

impl Planner {
    pub fn new(rebuild_delay: Duration) -> Self {
        Self {
            rebuild_delay,
            down_since: BTreeMap::new(),
            rooms: BTreeMap::new(),
            settled: None,
            gauged: None,
        }
    }

    /// Plans one round. It also sets the pool's gauges, from the view that it reads.
    pub async fn plan(&mut self, catalog: &Catalog) -> Result<()> {
        let view = catalog.known_view();
        if !view
            .as_ref()
            .is_ok_and(|view| self.gauged.as_ref().is_some_and(|gauged| Arc::ptr_eq(gauged, view)))
        {
            self.gauged = view.clone().ok();
            gauges::set_pool(self.gauged.as_deref());
        }
        let view = view?;

        for narrow in view.missing_narrowings() {
            catalog.cover(narrow).await?;
        }

        let presences = self.presences(&view);
        if self
            .settled
            .as_ref()
            .is_some_and(|settled| settled.map == view.map && settled.presences == presences)
        {
            return Ok(());
        }
        let plan = |map: &mut PoolMap| {
            placement::plan(map, &presences);
            Ok(*map == view.map)
        };
        let is_unchanged = catalog.update_map(plan).await?;
        self.settled = is_unchanged.then(|| Settled { map: view.map.clone(), presences });
        Ok(())
    }

    /// The presence of each target of the map, in order.
    fn presences(&mut self, view: &PoolView) -> Vec<Presence> {
        let backfilling: BTreeSet<TargetId> =
            view.map.groups.iter().flat_map(|group| &group.moves).map(|step| step.to).collect();
        let targets = view.map.targets.iter().map(|target| target.id);
        targets.map(|target| self.presence(view, target, backfilling.contains(&target))).collect()
    }

    fn presence(&mut self, view: &PoolView, target: TargetId, is_backfilling: bool) -> Presence {
        let Some(drive) = view.served(target) else {
            let down_since = self.down_since.entry(target).or_insert_with(Instant::now);
            let is_overdue = down_since.elapsed() >= self.rebuild_delay;
            return if is_overdue || view.is_lost(target) { Presence::Gone } else { Presence::Away };
        };
        self.down_since.remove(&target);

        let room = self.rooms.entry(target).or_default();
        let by_room = room.presence(drive.free_bytes, reserve_bytes(drive.capacity_bytes), is_backfilling);
        let by_speed = if drive.activity.is_slow { Presence::Strained } else { Presence::Up };
        by_room.max(by_speed)
    }
}

/// How a drive stands for space. Nothing knows how large a move is until it is done, so one that overfills a
/// drive is called off, and must not begin again as soon as its copies are swept.
#[derive(Default)]
struct Room {
    free_before_moves: u64,
    overfill: Option<Overfill>,
}

/// The worst state that moves have brought a drive to, and when they last did.
#[derive(Clone, Copy)]
struct Overfill {
    presence: Presence,
    at: Instant,
}

impl Room {
    fn presence(&mut self, free_bytes: u64, reserve: u64, is_backfilling: bool) -> Presence {
        let current = if free_bytes < reserve / 2 {
            Presence::Full
        } else if free_bytes < reserve * 2 {
            Presence::Strained
        } else {
            Presence::Up
        };

        if let Some(overfill) = self.overfill {
            let has_gained_room = free_bytes > self.free_before_moves + reserve;
            if has_gained_room || overfill.at.elapsed() > OVERFILL_PAUSE {
                self.overfill = None;
            }
        }

        let worst = self.overfill.map_or(current, |overfill| overfill.presence.max(current));
        if is_backfilling && worst > Presence::Up {
            self.overfill = Some(Overfill { presence: worst, at: Instant::now() });
        } else if !is_backfilling && self.overfill.is_none() {
            self.free_before_moves = free_bytes;
        }
        worst
    }
}

#[cfg(test)]
mod tests {
    use super::{Presence::*, *};

    #[test]
    fn a_drive_that_a_move_overfilled_takes_no_other_until_it_has_more_room() {
        let mut room = Room::default();
        let steps =
            [(500, false), (300, true), (150, true), (40, true), (40, false), (500, false), (700, false)];
        assert_eq!(
            steps.map(|(free, is_backfilling)| room.presence(free, 100, is_backfilling)),
            [Up, Up, Strained, Full, Full, Full, Up]
        );
    }
}
