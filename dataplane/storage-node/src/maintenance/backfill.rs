//! Carrying out the moves that lead to this drive, the least protected group first.
//!
//! A move ends when every shard has arrived. A few stripes that have lost more than their parity covers must not leave
//! the rest of the group unprotected, so a rebuild lists those for repair and ends without them. The drive that it
//! replaced hands its copies back if it returns.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Result;
use millrace_core::{
    ids::{BlobId, GroupId},
    pool_map::{Group, Move, Purpose},
};
use millrace_metadata::catalog::queues::List;
use millrace_protocol::view::PoolView;
use tokio::time::Instant;

use super::{
    IDLE_INTERVAL, Maintenance,
    repair::{BLOBS_PER_TURN, stuck},
};

/// With more failures than this, it stops to try them again before it goes on.
const MAX_FAILED: usize = 65_536;
const MAX_RETRY_INTERVAL: Duration = Duration::from_secs(30);
const SOURCE_PATIENCE: Duration = Duration::from_secs(5);

/// By group, and the generation at which the move began.
pub type Fills = BTreeMap<(GroupId, u32), Fill>;

#[derive(Default)]
pub struct Fill {
    blobs: u64,
    visited: u64,
    after: Option<BlobId>,
    failed: Vec<BlobId>,
    retrying: Vec<BlobId>,
    reason: Option<String>,
    attempts: u32,
    /// Whether any failure of this attempt may pass.
    may_recover: bool,
    resting_until: Option<Instant>,
    /// When there was first nothing left to copy.
    ended: Option<Instant>,
}

impl Maintenance {
    pub(super) async fn fill(&self, fills: &mut Fills, view: &PoolView) -> Result<bool> {
        let mut moves: Vec<(&Group, Move)> = Vec::new();
        for group in &view.map.groups {
            moves.extend(group.moves.iter().filter(|step| step.to == self.target).map(|step| (group, *step)));
        }
        fills.retain(|key, _| moves.iter().any(|(group, step)| (group.id, step.began) == *key));
        for (group, step) in &moves {
            if let std::collections::btree_map::Entry::Vacant(new) = fills.entry((group.id, step.began)) {
                new.insert(Fill {
                    blobs: self.catalog.count(List::Group(group.id)).await?,
                    ..Fill::default()
                });
            }
        }
        {
            let mut activity = self.activity.lock();
            activity.copied = fills.values().fold((0, 0), |(done, all), fill| {
                (
                    done + fill.visited.saturating_sub((fill.failed.len() + fill.retrying.len()) as u64),
                    all + fill.blobs,
                )
            });
            activity.stuck_move =
                fills.values().filter(|fill| fill.attempts > 1).find_map(|fill| fill.reason.clone());
        }
        let spare = |group: &Group| {
            group.targets.iter().filter(|target| view.served(**target).is_some()).count() as i32
                - i32::from(group.protection.data())
        };
        moves.retain(|(group, step)| {
            fills[&(group.id, step.began)].resting_until.is_none_or(|until| until < Instant::now())
        });
        let Some((group, step)) = moves.into_iter().min_by_key(|(group, step)| (spare(group), step.purpose))
        else {
            return Ok(false);
        };
        // With too few drives up, every stripe fails, and the group needs its old drives back.
        let may_leave_some = step.purpose == Purpose::Rebuild && spare(group) >= 0;
        let fill = fills.entry((group.id, step.began)).or_default();
        if self.advance(group.id, fill, may_leave_some).await? {
            // Until the old drive says that it is leaving, the group's garbage would not be sent to it afterwards.
            let source = view.served(group.targets[usize::from(step.position)]);
            if source.is_some_and(|drive| !drive.activity.left_groups.contains(&group.id))
                && fill.ended.get_or_insert_with(Instant::now).elapsed() < SOURCE_PATIENCE
            {
                fill.resting_until = Some(Instant::now() + IDLE_INTERVAL);
                return Ok(true);
            }
            self.catalog
                .update_map(|map| {
                    map.groups
                        .get_mut(group.id.0 as usize)
                        .filter(|_| map.pool == self.pool_id)
                        .into_iter()
                        .for_each(|group| group.finish(step));
                    Ok(())
                })
                .await?;
            tracing::info!(target = %self.target, group = %group.id, purpose = ?step.purpose, "finished a move");
            self.pool.refresh().await?;
        }
        Ok(true)
    }

    /// Returns true once every blob has been copied, or listed for repair.
    async fn advance(&self, group: GroupId, fill: &mut Fill, may_leave_some: bool) -> Result<bool> {
        let is_retry = !fill.retrying.is_empty();
        let blobs = match is_retry {
            true => fill.retrying.iter().take(BLOBS_PER_TURN).copied().collect(),
            false if fill.failed.len() < MAX_FAILED => {
                self.catalog.page(List::Group(group), fill.after, BLOBS_PER_TURN).await?
            }
            false => Vec::new(),
        };
        if blobs.is_empty() {
            let may_recover = std::mem::take(&mut fill.may_recover);
            if may_leave_some && !may_recover && fill.attempts > 1 && fill.failed.len() < MAX_FAILED {
                for lost in fill.failed.chunks(BLOBS_PER_TURN) {
                    self.catalog.enlist(List::Repairs(self.target), lost).await?;
                }
                return Ok(true);
            }
            fill.retrying = std::mem::take(&mut fill.failed);
            fill.attempts += u32::from(!fill.retrying.is_empty());
            fill.resting_until =
                Some(Instant::now() + MAX_RETRY_INTERVAL.min(Duration::from_secs(fill.attempts.into())));
            return Ok(fill.retrying.is_empty());
        }
        let mended = self.mend(&blobs, Some(group), true).await?;
        if is_retry {
            fill.retrying.drain(..mended.count);
        } else {
            fill.after = Some(blobs[mended.count - 1]);
            fill.visited += mended.count as u64;
        }
        if !mended.failed.is_empty() {
            fill.reason = Some(stuck(&mended.reason));
            fill.may_recover |= mended.may_recover;
            fill.failed.extend(mended.failed);
        }
        Ok(false)
    }
}
