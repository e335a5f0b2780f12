//! The one node that plans moves, sorts garbage, empties the trash, compacts and archives files, and asks for backups.
//! It touches no drive.

mod compactor;
mod gauges;

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::Duration,
};

use anyhow::Result;
use millrace_client::pool::PoolClient;
use millrace_core::{
    ids::{PoolId, TargetId},
    placement,
    placement::Presence,
    pool_map::{PoolMap, reserve_bytes},
};
use millrace_dataset::store;
use millrace_metadata::{
    catalog::{Catalog, orphans::Location, queues::List},
    membership::Membership,
    server::Server,
};
use millrace_protocol::{dataset::DatasetUpdate, view::PoolView, volume::Volume};
use tokio::time::{Instant, sleep};

use self::compactor::Compactor;
use crate::{archive::archiver::Archiver, config::Timing};

const IDLE_INTERVAL: Duration = Duration::from_secs(1);
const MAINTENANCE_INTERVAL: Duration = Duration::from_secs(60);
const MEASURING_INTERVAL: Duration = Duration::from_secs(10);
const ARCHIVING_INTERVAL: Duration = Duration::from_secs(5);
const ARCHIVE_SWEEP_INTERVAL: Duration = Duration::from_hours(1);
const COMPACTION_INTERVAL: Duration = Duration::from_secs(10);
/// How late drives report the space that has been freed, and how late the engine does.
const DRIVES_REPORT_WITHIN: Duration = Duration::from_secs(3);
const ENGINE_REPORTS_WITHIN: Duration = Duration::from_secs(150);
const OVERFILL_PAUSE: Duration = Duration::from_hours(1);

pub struct Manager {
    pub catalog: Catalog,
    pub membership: Arc<Membership>,
    pub server: Arc<Server>,
    pub pool: Arc<PoolClient>,
    pub timing: Timing,
    pub pool_id: PoolId,
}

#[derive(Default)]
struct Planning {
    down_since: BTreeMap<TargetId, Instant>,
    rooms: BTreeMap<TargetId, Room>,
    /// What was last found to need no change.
    settled: Option<(PoolMap, Vec<Presence>)>,
}

/// How a drive stands for space. Nothing knows how large a move is until it is done, so one that overfills a
/// drive is called off, and must not begin again as soon as its copies are swept.
#[derive(Default)]
struct Room {
    free_before_moves: u64,
    overfilled: Option<(Presence, Instant)>,
}

impl Room {
    fn presence(&mut self, free_bytes: u64, reserve: u64, is_filling: bool) -> Presence {
        let now = match free_bytes {
            free if free < reserve / 2 => Presence::Full,
            free if free < reserve * 2 => Presence::Strained,
            _ => Presence::Up,
        };
        self.overfilled.take_if(|(_, since)| {
            free_bytes > self.free_before_moves + reserve || since.elapsed() > OVERFILL_PAUSE
        });
        let worst = self.overfilled.map_or(now, |(earlier, _)| earlier.max(now));
        if is_filling && worst > Presence::Up {
            self.overfilled = Some((worst, Instant::now()));
        } else if !is_filling && self.overfilled.is_none() {
            self.free_before_moves = free_bytes;
        }
        worst
    }
}

/// Repeats `step`, at once if it says that there is more to do.
macro_rules! repeat {
    ($what:literal, $interval:expr, $step:expr) => {
        async {
            loop {
                match $step.await {
                    Ok(true) => tokio::task::yield_now().await,
                    Ok(false) => sleep($interval).await,
                    Err(error) => {
                        tracing::warn!("the manager will try again to {}: {error:#}", $what);
                        sleep($interval).await;
                    }
                }
            }
        }
    };
}

impl Manager {
    pub async fn run(self) {
        loop {
            while !self.membership.is_manager().await.unwrap_or(false) {
                sleep(IDLE_INTERVAL).await;
            }
            let deposed = async {
                while self.membership.is_manager().await.unwrap_or(true) {
                    sleep(IDLE_INTERVAL).await;
                }
            };
            // Side by side, so that trouble with one holds up no other.
            let mut planning = Planning::default();
            let mut due = BTreeMap::new();
            let archiver = Archiver {
                catalog: &self.catalog,
                pool: &self.pool,
                archive: self.server.archive.get(),
                timing: self.timing,
                claiming: Default::default(),
                has_moved: false.into(),
            };
            let compactor = Compactor { catalog: &self.catalog, pool: &self.pool };
            let mut short_since = None;
            let mut indexed = None;
            let mut claim_due = Instant::now();
            let expiry_interval = self.timing.trash_retention.clamp(IDLE_INTERVAL, MAINTENANCE_INTERVAL);
            let sweep_interval = self.timing.sweep_interval.min(ARCHIVE_SWEEP_INTERVAL);
            let duties = async {
                tokio::join!(
                    repeat!("plan moves", IDLE_INTERVAL, self.plan(&mut planning)),
                    repeat!("sort garbage", IDLE_INTERVAL, self.tidy()),
                    repeat!("empty the trash", IDLE_INTERVAL, self.empty_trash(&mut short_since)),
                    repeat!("compact files", COMPACTION_INTERVAL, compactor.pass()),
                    repeat!("remove old revisions", IDLE_INTERVAL, self.remove_retired()),
                    repeat!("maintain metadata", MAINTENANCE_INTERVAL, self.maintain()),
                    repeat!("back up metadata", IDLE_INTERVAL, self.back_up()),
                    repeat!("archive files", ARCHIVING_INTERVAL, archiver.move_due(&mut due)),
                    repeat!("sweep the archive", sweep_interval, archiver.sweep()),
                    repeat!("claim the archive", MEASURING_INTERVAL, archiver.keep_claim(&mut claim_due)),
                    repeat!(
                        "scrub the archive",
                        MAINTENANCE_INTERVAL.min(self.timing.scrub_interval),
                        archiver.scrub()
                    ),
                    repeat!("delete archived orphans", expiry_interval, archiver.delete_expired()),
                    repeat!("index the archive", MEASURING_INTERVAL, archiver.keep_index(&mut indexed)),
                    repeat!("measure volumes", MEASURING_INTERVAL, self.measure()),
                )
            };
            tokio::select! {
                biased;
                () = deposed => {}
                _ = duties => unreachable!("they never end"),
            };
            gauges::pool(None);
            gauges::volumes(&[]);
        }
    }

    fn presence(
        &self,
        view: &PoolView,
        target: TargetId,
        Planning { down_since, rooms, .. }: &mut Planning,
        is_filling: bool,
    ) -> Presence {
        let Some(drive) = view.served(target) else {
            let is_overdue =
                down_since.entry(target).or_insert_with(Instant::now).elapsed() >= self.timing.rebuild_delay;
            return if is_overdue || view.is_lost(target) { Presence::Gone } else { Presence::Away };
        };
        down_since.remove(&target);
        let room = rooms.entry(target).or_default().presence(
            drive.free_bytes,
            reserve_bytes(drive.capacity_bytes),
            is_filling,
        );
        room.max(if drive.activity.is_slow { Presence::Strained } else { Presence::Up })
    }

    async fn plan(&self, state: &mut Planning) -> Result<bool> {
        let view = self.catalog.view().await;
        gauges::pool(view.as_ref().ok());
        let view = view?;
        for narrow in view.missing_narrowings() {
            self.catalog.cover(narrow).await?;
        }
        let filling: BTreeSet<TargetId> =
            view.map.groups.iter().flat_map(|group| &group.moves).map(|step| step.to).collect();
        let presence: Vec<Presence> = view
            .map
            .targets
            .iter()
            .map(|target| self.presence(&view, target.id, state, filling.contains(&target.id)))
            .collect();
        if state.settled.as_ref().is_none_or(|(map, earlier)| (map, earlier) != (&view.map, &presence)) {
            let plan = |map: &mut PoolMap| {
                placement::plan(map, &presence);
                Ok(*map == view.map)
            };
            state.settled =
                self.catalog.update_map(plan).await?.then(|| (view.map.clone(), presence.clone()));
        }
        Ok(false)
    }

    async fn measure(&self) -> Result<bool> {
        let volumes = self.catalog.volumes().await;
        gauges::volumes(volumes.as_deref().unwrap_or_default());
        Ok(volumes.map(|_| false)?)
    }

    async fn tidy(&self) -> Result<bool> {
        Ok(self.catalog.purge_volumes().await? | self.catalog.sort_garbage(self.pool_id).await?)
    }

    /// `short_since` is since when the pool has been short of room with nothing being freed.
    async fn empty_trash(&self, short_since: &mut Option<Instant>) -> Result<bool> {
        let view = self.pool.view();
        let Some(oldest) = self.catalog.tend_trash(&view).await? else {
            *short_since = None;
            return Ok(false);
        };
        // What was purged last may already have been enough.
        let delay = if view.is_short_of_room() { DRIVES_REPORT_WITHIN } else { ENGINE_REPORTS_WITHIN };
        if short_since.get_or_insert_with(Instant::now).elapsed() >= delay
            && self.catalog.view().await?.is_short()
        {
            *short_since = None;
            self.catalog.give_way(&oldest, "the pool needs the room").await?;
        }
        Ok(false)
    }

    async fn maintain(&self) -> Result<bool> {
        self.server.adopt_abandoned().await?;
        self.catalog.release_pins().await?;
        // Should such a drive return, its first sweep finds whatever it has.
        let view = self.catalog.view().await?;
        let is_retired = |id: &TargetId| view.served(*id).is_none() && !view.is_needed(*id);
        for target in view.map.targets.iter().map(|target| target.id).filter(is_retired) {
            self.catalog.forget_all_orphans(Location::Drive(target)).await?;
            // A drive that only an unused protection needs may still return, and must then be told what it lacks.
            let is_in_no_group = view.map.groups.iter().all(|group| group.position_of(target).is_none());
            for list in
                [List::Deletions(target)].into_iter().chain(is_in_no_group.then_some(List::Repairs(target)))
            {
                while let blobs @ [_, ..] = &self.catalog.page(list, None, 1024).await?[..] {
                    self.catalog.strike(list, blobs).await?;
                }
            }
        }
        self.catalog.engine.maintain().await?;
        Ok(false)
    }

    /// Large metadata is backed up less often, so that it takes at most a twentieth of the time.
    async fn back_up(&self) -> Result<bool> {
        if self.pool.view().backup_drives().is_empty() {
            return Ok(false);
        }
        if self.pool.view().can_lose().is_some() {
            self.catalog
                .update_map(|map| {
                    map.epoch += 1;
                    Ok(())
                })
                .await?;
        }
        let interval = self.timing.backup_interval;
        let began = Instant::now();
        let serial = self.catalog.ask_for_backup().await?;
        while self.pool.view().backup().is_none_or(|stamp| stamp.serial < serial) {
            sleep(IDLE_INTERVAL).await;
            // A holder that keeps failing must not leave the others' copies to grow old.
            let has_one = self
                .pool
                .view()
                .activities()
                .any(|drive| drive.backup.is_some_and(|stamp| stamp.serial >= serial));
            if began.elapsed() > if has_one { interval } else { 6 * interval } {
                return Ok(false);
            }
        }
        sleep((20 * began.elapsed()).clamp(interval, 12 * interval)).await;
        Ok(false)
    }

    async fn remove_retired(&self) -> Result<bool> {
        for Volume { id, spec, dataset, .. } in self.catalog.datasets().await? {
            let now_s = millrace_core::clock::unix_seconds();
            // With no claim of its own, it is on its way to the trash or back, and keeps all that it has.
            let is_owned = dataset.claim(&spec.name).is_some();
            if is_owned && dataset.spared.values().any(|until_s| *until_s <= now_s) {
                self.catalog.update_dataset(id, DatasetUpdate::Lapse { now_s }).await?;
            }
            for name in dataset.retired {
                if let Err(error) = store::remove_retired(&self.pool, id, &name).await {
                    tracing::warn!(volume = %id, "cannot remove an old revision yet: {error:#}");
                }
            }
        }
        Ok(false)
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
            steps.map(|(free, is_filling)| room.presence(free, 100, is_filling)),
            [Up, Up, Strained, Full, Full, Full, Up]
        );
    }
}
