//! Finding what the drive has and should not. Copies that a move left behind are deleted. Blobs with no record are
//! only set aside, as [`millrace_metadata::catalog::orphans`] describes.

use std::{collections::BTreeSet, time::Duration};

use anyhow::{Result, ensure};
use millrace_core::{
    ids::{BlobId, GroupId},
    pool_map::{Group, PoolMap},
};
use millrace_metadata::catalog::orphans::{Location, Standing};
use millrace_protocol::view::PoolView;
use millrace_target::backend::FOLDERS;
use millrace_telemetry::metrics::Counter;
use tokio::time::Instant;

use super::{Maintenance, repair::BLOBS_PER_TURN};
use crate::backup;

const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);

/// Garbage that a pass found with no record may be sorted this much later.
const SORTED_WITHIN: Duration = Duration::from_secs(30);

static SWEPT: Counter<1> =
    Counter::new("storage_swept_blobs", "Blobs with shards that a drive should not have had", ["kind"]);

#[derive(Default)]
pub struct Sweep {
    /// The places in groups that the drive had when last seen, and the last crash.
    places: BTreeSet<(GroupId, usize)>,
    last_crash: u64,
    is_wanted: bool,
    /// Whether the last pass left blobs alone because they await repair.
    has_waiting_copies: bool,
    /// When the last pass ended.
    ended: Option<Instant>,
    /// During a pass, the next folder to list.
    pass: Option<u64>,
    /// How long the latest pass has taken, without its rests, and how much of that it waited for the backups.
    worked: Duration,
    waited: Duration,
    files: Vec<BlobId>,
    saved_edition: (u32, u64),
    /// The last map that the backups are known to have.
    secured_edition: (u32, u64),
}

/// Where a pass over the drive's orphans has come to, or when the next begins.
#[derive(Default)]
pub struct Expiry {
    after: Option<BlobId>,
    resting_until: Option<Instant>,
}

impl Maintenance {
    /// A restore finds shards by the newest map on any drive, so it is saved before an old copy goes.
    async fn save_map(&self, state: &mut Sweep, map: &PoolMap) -> Result<()> {
        if map.pool == self.pool_id && map.edition() > state.saved_edition {
            backup::save_map(&*self.files, map).await?;
            state.saved_edition = map.edition();
        }
        Ok(())
    }

    /// Tells the manager which groups' garbage the drive may have, besides that of the groups that it is in. A blob
    /// that is deleted before its old copy has been swept would otherwise wait here as an orphan.
    fn report_left_groups(&self, state: &Sweep, view: &PoolView, places: &BTreeSet<(GroupId, usize)>) {
        let is_source = |group: &&Group| {
            group.moves.iter().any(|step| group.targets[usize::from(step.position)] == self.target)
        };
        let is_swept = !state.is_wanted
            && state.pass.is_none()
            && state.ended.is_some_and(|ended| ended.elapsed() > SORTED_WITHIN);
        let left_groups = &mut self.activity.lock().left_groups;
        if is_swept {
            left_groups.clear();
        }
        left_groups.extend(view.map.groups.iter().filter(is_source).map(|group| group.id));
        left_groups.extend(state.places.difference(places).map(|(group, _)| *group));
    }

    pub(super) async fn sweep(&self, state: &mut Sweep, view: &PoolView) -> Result<bool> {
        let saved = self.save_map(state, &view.map).await;
        let places = view
            .map
            .groups
            .iter()
            .filter_map(|group| Some((group.id, group.position_of(self.target)?)))
            .collect();
        self.report_left_groups(state, view, &places);
        let crash = view.notices.last_crash ^ u64::from(view.map.sweeps_from).rotate_right(8);
        state.is_wanted |= !state.places.is_subset(&places) || state.last_crash != crash;
        state.places = places;
        state.last_crash = crash;

        if view.incomplete.is_empty() && state.pass.is_none() {
            state.is_wanted |= std::mem::take(&mut state.has_waiting_copies);
        }

        let Some(folder) = &mut state.pass else {
            // However often it is wanted, it takes at most a tenth of the time.
            let rest = match state.is_wanted {
                true => self.timing.sweep_interval.min(9 * state.worked.saturating_sub(state.waited)),
                false => self.timing.sweep_interval,
            };
            if state.ended.is_none_or(|ended| ended.elapsed() > rest) {
                state.pass = Some(0);
                state.is_wanted = false;
                state.worked = Duration::ZERO;
                state.waited = Duration::ZERO;
            }
            return saved.map(|()| state.pass.is_some());
        };
        let began = Instant::now();
        while state.files.is_empty() {
            if *folder == FOLDERS {
                state.ended = Some(Instant::now());
                state.pass = None;
                return Ok(false);
            }
            state.files = self.drive.backend().list(*folder).await?;
            *folder += 1;
        }
        let rest = state.files.len().saturating_sub(BLOBS_PER_TURN);
        let files = state.files[rest..].to_vec();
        self.sweep_files(state, &files).await?;
        state.files.truncate(rest);
        state.worked += began.elapsed();
        Ok(true)
    }

    async fn sweep_files(&self, state: &mut Sweep, files: &[BlobId]) -> Result<()> {
        let (standings, map) = self.catalog.standings(self.pool_id, files).await?;
        ensure!(map.edition() >= state.saved_edition, "the metadata has gone back to an old copy");
        let mut unwanted = Vec::new();
        // After the map, since a rebuild lists what it leaves out before it ends.
        let incomplete = self.catalog.awaiting_repair(files).await?;
        let mut orphans = Vec::new();
        for (id, standing) in files.iter().zip(standings) {
            let Standing::Recorded(blob) = standing else {
                orphans.extend(matches!(standing, Standing::Orphan).then_some(*id));
                continue;
            };
            if incomplete.contains(id) {
                state.is_wanted |= !self.hand_back(&blob, &map).await;
                state.has_waiting_copies = true;
                continue;
            }
            let held: BTreeSet<u32> =
                blob.shards_on(&map, self.target).iter().map(|shard| shard.stripe).collect();
            if held.len() < blob.stripe_count() as usize && map.edition() > state.secured_edition {
                self.save_map(state, &map).await?;
                let began = Instant::now();
                self.catalog.await_backups(self.pool_id).await?;
                state.waited += began.elapsed();
                state.secured_edition = map.edition();
            }
            let mut is_stale = held.is_empty();
            if is_stale {
                unwanted.push(*id);
            }
            for stripe in (0..blob.stripe_count()).filter(|stripe| !held.is_empty() && !held.contains(stripe))
            {
                // One bad file must not stop the rest; it is met again on the next pass.
                is_stale |= self.drive.clear(*id, stripe, blob.layout.cell_bytes).await.unwrap_or(false);
            }
            SWEPT.with(["moved"]).inc_by(is_stale.into());
        }
        let count = self.catalog.set_aside(Location::Drive(self.target), &orphans).await?;
        SWEPT.with(["orphan"]).inc_by(count as u64);
        Ok(self.drive.backend().remove(&unwanted).await?)
    }

    /// Deletes the orphans whose grace period is over.
    pub(super) async fn expire(&self, state: &mut Expiry) -> Result<bool> {
        if state.resting_until.is_some_and(|until| until > Instant::now()) {
            return Ok(false);
        }
        let holder = Location::Drive(self.target);
        let grace = self.timing.trash_retention;
        let expired = self.catalog.expired_orphans(self.pool_id, holder, grace, state.after).await?;
        self.drive.backend().remove(&expired.blobs).await?;
        self.catalog.forget_orphans(holder, &expired.blobs).await?;
        state.after = expired.last;
        state.resting_until = state.after.is_none().then(|| Instant::now() + EXPIRY_INTERVAL.min(grace));
        Ok(state.after.is_some())
    }
}
