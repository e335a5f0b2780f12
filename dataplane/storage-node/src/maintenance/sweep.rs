//! Finding what the drive has and should not have, by listing its files.
//!
//! A pass runs in each sweep interval, and sooner after the drive has left a group. It deletes
//! the copies that a move left behind. It never deletes a blob that has no record: it only sets that aside, for
//! [`super::orphans`].
//!
//! # Before it deletes
//!
//! 1. The blob has a record, and a map that was read after the record gives this drive no shard of the stripe. A move
//!    to the drive that is under way counts as giving it the shard.
//! 2. That map is no older than the last one that the sweep saved on the drive.
//! 3. No target has the blob on its list of repairs, as read after the map. Otherwise this may be the last copy.
//! 4. The drive has saved the map and the backups have logged it, so that a restore looks for the shard where it is
//!    now.

use std::{collections::BTreeSet, mem, time::Duration};

use anyhow::{Result, ensure};
use millrace_core::{
    blob::Blob,
    ids::BlobId,
    pool_map::{Edition, Group, PoolMap},
};
use millrace_metadata::catalog::orphans::{Location, Standing};
use millrace_protocol::view::PoolView;
use millrace_target::backend::FOLDERS;
use millrace_telemetry::metrics::Counter;
use tokio::time::Instant;

use super::{
    BLOBS_PER_TURN, Backlog, Maintenance,
    holdings::{Holdings, Position},
};
use crate::backup;

/// Garbage that a pass found with no record may be sorted this much later.
const SORTED_WITHIN: Duration = Duration::from_secs(30);
/// However often a sweep is wanted, it rests this many times as long as it worked, and so takes a tenth of the time.
const REST_FACTOR: u32 = 9;
/// A large map is saved less often, unless a deletion needs that. The backups log every change to it.
const SAVING_REST_PER_GROUP: Duration = Duration::from_millis(2);

static SWEPT: Counter<1> =
    Counter::new("storage_swept_blobs", "Blobs with shards that a drive should not have had", ["kind"]);

/// What the sweep remembers between its turns.
#[derive(Default)]
pub(super) struct Sweep {
    /// The drive's positions, and the first incarnation that is swept, at the last turn.
    positions: BTreeSet<Position>,
    sweeps_from: u32,
    /// Whether orphans may have been listed since this was last reset.
    pub has_set_aside: bool,
    /// Whether something calls for a pass before the sweep interval is over.
    pub is_wanted: bool,
    /// Whether the last pass left blobs alone because they await repair.
    has_waiting_copies: bool,
    /// When the last pass ended.
    ended: Option<Instant>,
    /// The next folder to list, or `None` between passes.
    next_folder: Option<u64>,
    /// The blobs of the folder listed last that have not been swept yet.
    unswept: Vec<BlobId>,
    /// How long the latest pass has taken, without its rests, and how much of that it waited for the backups.
    worked: Duration,
    waited: Duration,
    /// The last map that the sweep saved on the drive.
    saved_edition: Edition,
    saved_at: Option<Instant>,
    /// The last map that the backups are known to have.
    backed_up_edition: Edition,
}

impl Sweep {
    fn is_in_pass(&self) -> bool {
        self.next_folder.is_some()
    }

    /// Asks for a pass if the pool has changed in a way that may have left something on the drive.
    fn notice_changes(&mut self, view: &PoolView, positions: &BTreeSet<Position>) {
        let has_left_a_position = !self.positions.is_subset(positions);
        self.is_wanted |= has_left_a_position || self.sweeps_from != view.map.sweeps_from;
        self.positions.clone_from(positions);
        self.sweeps_from = view.map.sweeps_from;

        if view.incomplete.is_empty() && !self.is_in_pass() {
            self.is_wanted |= mem::take(&mut self.has_waiting_copies);
        }
    }

    fn begin_pass_if_due(&mut self, interval: Duration) {
        let rest = if self.is_wanted {
            interval.min(REST_FACTOR * self.worked.saturating_sub(self.waited))
        } else {
            interval
        };
        if self.ended.is_none_or(|ended| ended.elapsed() > rest) {
            debug_assert!(self.unswept.is_empty(), "a pass ends only when it has swept all that it listed");
            self.next_folder = Some(0);
            self.is_wanted = false;
            self.worked = Duration::ZERO;
            self.waited = Duration::ZERO;
        }
    }
}

/// What becomes of the drive's file of a blob that has a record and awaits no repair.
enum Verdict {
    /// The drive should have no shard of the blob.
    DeleteFile,
    /// The drive should have shards of the blob, but of none of these stripes. The list is usually empty.
    ClearStripes(Vec<u32>),
}

impl Verdict {
    fn of(blob: &Blob, wanted_stripes: &BTreeSet<u32>) -> Self {
        if wanted_stripes.is_empty() {
            return Self::DeleteFile;
        }
        Self::ClearStripes(
            (0..blob.stripe_count()).filter(|stripe| !wanted_stripes.contains(stripe)).collect(),
        )
    }
}

impl Maintenance {
    pub(super) async fn sweep(
        &self,
        state: &mut Sweep,
        view: &PoolView,
        holdings: &Holdings,
    ) -> Result<Backlog> {
        let rest = SAVING_REST_PER_GROUP * view.map.groups.len() as u32;
        let is_due =
            holdings.edition > state.saved_edition && state.saved_at.is_none_or(|at| at.elapsed() >= rest);
        // A full drive cannot save the map, and must still be swept.
        let saved = if is_due { self.save_map(state, &view.map).await } else { Ok(()) };

        self.report_left_groups(state, holdings);
        state.notice_changes(view, &holdings.positions);

        if state.is_in_pass() {
            return self.continue_pass(state).await;
        }
        state.begin_pass_if_due(self.timing.sweep_interval);
        if state.is_in_pass() {
            // The pass puts back those that may still be committed.
            self.drive.unsettled.clear();
        }
        saved?;
        Ok(Backlog::more_if(state.is_in_pass()))
    }

    /// Saves the map on the drive if it is a later one. A restore finds shards by the newest map on any drive.
    async fn save_map(&self, state: &mut Sweep, map: &PoolMap) -> Result<()> {
        if map.pool == self.pool && map.edition() > state.saved_edition {
            backup::save_map(&*self.files, map).await?;
            state.saved_edition = map.edition();
            state.saved_at = Some(Instant::now());
        }
        Ok(())
    }

    /// Tells the manager which groups' garbage the drive may have, besides that of the groups that it is in. A blob
    /// that is deleted before its old copy has been swept would otherwise wait here as an orphan.
    fn report_left_groups(&self, state: &Sweep, holdings: &Holdings) {
        let is_leaving = |group: &&Group| {
            group.moves.iter().any(|step| group.targets[usize::from(step.position)] == self.target)
        };
        let is_swept = !state.is_wanted
            && !state.is_in_pass()
            && state.ended.is_some_and(|ended| ended.elapsed() > SORTED_WITHIN);

        let left_groups = &mut self.activity.lock().left_groups;
        if is_swept {
            left_groups.clear();
        }
        left_groups.extend(holdings.groups().filter(is_leaving).map(|group| group.id));
        left_groups.extend(state.positions.difference(&holdings.positions).map(|position| position.group));
    }

    /// Sweeps the next few files, or ends the pass if there are none.
    async fn continue_pass(&self, state: &mut Sweep) -> Result<Backlog> {
        let began = Instant::now();
        while state.unswept.is_empty() {
            let Some(folder) = state.next_folder.filter(|folder| *folder < FOLDERS) else {
                state.ended = Some(Instant::now());
                state.next_folder = None;
                return Ok(Backlog::Empty);
            };
            state.unswept = self.drive.list(folder).await?;
            state.next_folder = Some(folder + 1);
        }

        // The blobs stay on the list until they have been swept, so that a failed turn is repeated.
        let remaining = state.unswept.len().saturating_sub(BLOBS_PER_TURN);
        let blobs = state.unswept[remaining..].to_vec();
        self.sweep_blobs(state, &blobs).await?;
        state.unswept.truncate(remaining);
        state.worked += began.elapsed();
        Ok(Backlog::More)
    }

    async fn sweep_blobs(&self, state: &mut Sweep, blobs: &[BlobId]) -> Result<()> {
        let (standings, map) = self.catalog.standings(self.pool, blobs).await?;
        let edition = map.edition();
        ensure!(edition >= state.saved_edition, "the metadata has gone back to an old copy");
        // This is read after the map, since a rebuild lists what it leaves out before it ends.
        let awaiting_repair = self.catalog.awaiting_repair(blobs).await?;

        let mut orphans = Vec::new();
        let mut moved = Vec::new();
        for (&id, standing) in blobs.iter().zip(standings) {
            match standing {
                Standing::Unknown => self.drive.unsettled.note(id),
                Standing::Orphan => orphans.push(id),
                Standing::Recorded(blob) if awaiting_repair.contains(&id) => {
                    let is_handed_back = self.hand_back(&blob, &map).await;
                    state.is_wanted |= !is_handed_back;
                    state.has_waiting_copies = true;
                }
                Standing::Recorded(blob) => {
                    let had_moved_shards = match self.judge(state, &blob, &map, edition).await? {
                        Verdict::DeleteFile => {
                            moved.push(id);
                            true
                        }
                        Verdict::ClearStripes(stripes) => self.clear_stripes(&blob, &stripes).await,
                    };
                    SWEPT.with(["moved"]).inc_by(had_moved_shards.into());
                }
            }
        }

        self.set_aside(state, &orphans).await?;
        Ok(self.drive.remove(&moved).await?)
    }

    pub(super) async fn set_aside(&self, state: &mut Sweep, orphans: &[BlobId]) -> Result<()> {
        state.has_set_aside |= !orphans.is_empty();
        let count = self.catalog.set_aside(Location::Drive(self.target), orphans).await?;
        SWEPT.with(["orphan"]).inc_by(count as u64);
        Ok(())
    }

    /// Decides which of a blob's shards go. If any stripe's does, the map is saved and backed up before this returns.
    async fn judge(
        &self,
        state: &mut Sweep,
        blob: &Blob,
        map: &PoolMap,
        edition: Edition,
    ) -> Result<Verdict> {
        let wanted_stripes: BTreeSet<u32> =
            blob.shards_on(map, self.target).iter().map(|shard| shard.stripe).collect();

        let has_unwanted_stripes = wanted_stripes.len() < blob.stripe_count() as usize;
        if has_unwanted_stripes && edition > state.backed_up_edition {
            self.save_map(state, map).await?;
            let began = Instant::now();
            self.catalog.await_backups(self.pool).await?;
            state.waited += began.elapsed();
            state.backed_up_edition = edition;
        }
        Ok(Verdict::of(blob, &wanted_stripes))
    }

    /// Empties the slots of these stripes, and returns whether any had a shard.
    async fn clear_stripes(&self, blob: &Blob, stripes: &[u32]) -> bool {
        let mut had_shards = false;
        for &stripe in stripes {
            // One bad file must not stop the rest. It is met again on the next pass.
            had_shards |= self.drive.clear(blob.id, stripe, blob.layout.cell_bytes).await.unwrap_or(false);
        }
        had_shards
    }
}
