//! Carrying out the moves that lead to this drive, the least protected group first.
//!
//! # Before a move ends
//!
//! Ending a move lets the old drive's sweep delete its copies. A move ends when this drive has a verified and flushed
//! shard for every blob of the group. The group is closed during the move, so its list of blobs is final.
//!
//! There is one exception. A few stripes that have lost more than their parity covers must not leave the rest of the
//! group unprotected, so a move lists those blobs for repair, and ends without them, if all of these are true:
//!
//! 1. The move is a rebuild, and enough of the group's drives are up to read a stripe.
//! 2. Two earlier attempts have had failures, and no failure of the last attempt is one that may pass.
//! 3. The failed blobs are fewer than [`MAX_FAILED`].
//!
//! The old drive keeps its copies of a blob that is listed for repair, and hands them back if it returns.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    mem,
    time::Duration,
};

use anyhow::Result;
use millrace_core::{
    ids::{BlobId, GroupId},
    pool_map::{Group, Move, PoolMap, Purpose},
};
use millrace_metadata::catalog::queues::List;
use millrace_protocol::view::PoolView;
use tokio::time::Instant;

use super::{BLOBS_PER_TURN, Backlog, IDLE_INTERVAL, Maintenance, holdings::Holdings, rebuild::IfSound};

/// With this many failed blobs, a backfill stops to try them again before it goes on.
const MAX_FAILED: usize = 65_536;
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// How long a finished backfill waits for the old drive to report that it is leaving the group.
const SOURCE_TIMEOUT: Duration = Duration::from_secs(5);

/// Tells a move from a cancelled one like it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct MoveId {
    group: GroupId,
    began: u32,
}

/// A move that leads to this drive.
#[derive(Clone, Copy)]
struct Incoming<'a> {
    group: &'a Group,
    step: Move,
}

impl Incoming<'_> {
    fn id(self) -> MoveId {
        MoveId { group: self.group.id, began: self.step.began }
    }

    /// How many more of the group's drives are up than a read needs. It is negative if too few are.
    fn spare_drives(self, view: &PoolView) -> i32 {
        let up = self.group.targets.iter().filter(|target| view.served(**target).is_some()).count();
        up as i32 - i32::from(self.group.protection.data())
    }

    fn lost_blobs(self, view: &PoolView) -> LostBlobs {
        // With too few drives up, every stripe fails, and the group needs its old drives back.
        if self.step.purpose == Purpose::Rebuild && self.spare_drives(view) >= 0 {
            LostBlobs::ListForRepair
        } else {
            LostBlobs::WaitFor
        }
    }

    /// Whether the old drive is up, and has yet to report that it is leaving the group. Until it does, the group's
    /// garbage would not be sent to it after the move.
    fn is_source_unaware(self, view: &PoolView) -> bool {
        let source = view.served(self.group.targets[usize::from(self.step.position)]);
        source.is_some_and(|drive| !drive.activity.left_groups.contains(&self.group.id))
    }
}

/// What a move does about blobs that cannot be rebuilt.
#[derive(Clone, Copy, PartialEq)]
enum LostBlobs {
    WaitFor,
    ListForRepair,
}

/// Whether a move may end.
#[derive(PartialEq)]
enum Completion {
    Unfinished,
    /// Every blob has been copied, or listed for repair.
    Finished,
}

/// The progress of each move to this drive. It is only in memory: after a restart, a move verifies its blobs again.
#[derive(Default)]
pub(super) struct Backfills(BTreeMap<MoveId, Backfill>);

/// The progress of one move. It goes through the group's list once, and then retries the blobs that failed.
#[derive(Default)]
struct Backfill {
    /// How many blobs the group had at the start.
    blobs: u64,
    /// How many of those have been tried, and the last of them.
    visited: u64,
    after: Option<BlobId>,
    /// The blobs that have failed in this attempt.
    failed: Vec<BlobId>,
    /// The blobs that failed in the previous attempt, and have not been tried in this one.
    retrying: Vec<BlobId>,
    stuck_reason: Option<String>,
    failed_attempts: u32,
    /// Whether any failure of this attempt may pass.
    may_recover: bool,
    resting_until: Option<Instant>,
    /// When the move first waited for its source, with nothing left to copy.
    finished_at: Option<Instant>,
}

impl Backfill {
    fn copied(&self) -> u64 {
        self.visited.saturating_sub((self.failed.len() + self.retrying.len()) as u64)
    }

    fn has_failed_again(&self) -> bool {
        self.failed_attempts > 1
    }

    fn is_due(&self) -> bool {
        self.resting_until.is_none_or(|until| until < Instant::now())
    }
}

impl Maintenance {
    pub(super) async fn backfill(
        &self,
        backfills: &mut Backfills,
        view: &PoolView,
        holdings: &Holdings,
    ) -> Result<Backlog> {
        let mut moves = self.incoming_moves(holdings);
        self.track(backfills, &moves).await?;
        self.report_progress(backfills);

        moves.retain(|incoming| backfills.0[&incoming.id()].is_due());
        let most_urgent =
            moves.into_iter().min_by_key(|incoming| (incoming.spare_drives(view), incoming.step.purpose));
        let Some(incoming) = most_urgent else { return Ok(Backlog::Empty) };

        let backfill = backfills.0.entry(incoming.id()).or_default();
        if self.advance(incoming.group.id, backfill, incoming.lost_blobs(view)).await?
            == Completion::Unfinished
        {
            return Ok(Backlog::More);
        }

        if incoming.is_source_unaware(view)
            && backfill.finished_at.get_or_insert_with(Instant::now).elapsed() < SOURCE_TIMEOUT
        {
            backfill.resting_until = Some(Instant::now() + IDLE_INTERVAL);
        } else {
            self.end_move(incoming).await?;
        }
        Ok(Backlog::More)
    }

    fn incoming_moves<'a>(&self, holdings: &'a Holdings) -> Vec<Incoming<'a>> {
        let all =
            holdings.groups().flat_map(|group| group.moves.iter().map(move |&step| Incoming { group, step }));
        all.filter(|incoming| incoming.step.to == self.target).collect()
    }

    /// Makes `backfills` have an entry for each of `moves`, and no others.
    async fn track(&self, backfills: &mut Backfills, moves: &[Incoming<'_>]) -> Result<()> {
        backfills.0.retain(|id, _| moves.iter().any(|incoming| incoming.id() == *id));
        for incoming in moves {
            if let Entry::Vacant(entry) = backfills.0.entry(incoming.id()) {
                let blobs = self.catalog.count(List::Group(incoming.group.id)).await?;
                entry.insert(Backfill { blobs, ..Backfill::default() });
            }
        }
        Ok(())
    }

    fn report_progress(&self, Backfills(backfills): &Backfills) {
        let copied = backfills.values().map(Backfill::copied).sum();
        let all = backfills.values().map(|backfill| backfill.blobs).sum();
        let mut stuck = backfills.values().filter(|backfill| backfill.has_failed_again());

        let mut activity = self.activity.lock();
        activity.copied = (copied, all);
        activity.stuck_move = stuck.find_map(|backfill| backfill.stuck_reason.clone());
    }

    /// Copies the next few blobs of a move.
    async fn advance(&self, group: GroupId, backfill: &mut Backfill, lost: LostBlobs) -> Result<Completion> {
        let is_retry = !backfill.retrying.is_empty();
        let blobs = if is_retry {
            backfill.retrying.iter().take(BLOBS_PER_TURN).copied().collect()
        } else if backfill.failed.len() < MAX_FAILED {
            self.catalog.page(List::Group(group), backfill.after, BLOBS_PER_TURN).await?
        } else {
            Vec::new()
        };
        if blobs.is_empty() {
            return self.end_attempt(backfill, lost).await;
        }

        let rebuilt = self.rebuild(&blobs, Some(group), IfSound::Flush).await?;
        if is_retry {
            backfill.retrying.drain(..rebuilt.count);
        } else {
            backfill.after = Some(blobs[rebuilt.count - 1]);
            backfill.visited += rebuilt.count as u64;
        }
        if let Some(reason) = rebuilt.stuck_reason() {
            backfill.stuck_reason = Some(reason);
            backfill.may_recover |= rebuilt.may_recover;
            backfill.failed.extend(rebuilt.failed);
        }
        Ok(Completion::Unfinished)
    }

    /// Decides what becomes of the blobs that failed in an attempt: they are left for repair, or are tried again.
    async fn end_attempt(&self, backfill: &mut Backfill, lost: LostBlobs) -> Result<Completion> {
        debug_assert!(backfill.retrying.is_empty(), "an attempt ends only when it has tried every blob");
        let may_recover = mem::take(&mut backfill.may_recover);
        let are_lost = !may_recover && backfill.has_failed_again();
        if lost == LostBlobs::ListForRepair && are_lost && backfill.failed.len() < MAX_FAILED {
            for blobs in backfill.failed.chunks(BLOBS_PER_TURN) {
                self.catalog.list_repairs(self.target, blobs).await?;
            }
            return Ok(Completion::Finished);
        }

        backfill.retrying = mem::take(&mut backfill.failed);
        let completion = if backfill.retrying.is_empty() {
            Completion::Finished
        } else {
            backfill.failed_attempts += 1;
            Completion::Unfinished
        };
        let rest = MAX_RETRY_INTERVAL.min(Duration::from_secs(backfill.failed_attempts.into()));
        backfill.resting_until = Some(Instant::now() + rest);
        Ok(completion)
    }

    /// Gives this drive the position in the group, unless the move has been cancelled meanwhile.
    async fn end_move(&self, Incoming { group, step }: Incoming<'_>) -> Result<()> {
        let finish = |map: &mut PoolMap| {
            if map.pool == self.pool
                && let Some(group) = map.groups.get_mut(group.id.0 as usize)
            {
                group.finish(step);
            }
            Ok(())
        };
        self.catalog.update_map(finish).await?;
        tracing::info!(target = %self.target, group = %group.id, purpose = ?step.purpose, "finished a move");
        self.client.refresh().await?;
        Ok(())
    }
}
