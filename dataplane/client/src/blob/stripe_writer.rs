//! Storing one stripe, despite drives that fail or are slow.
//!
//! When some shards are not stored, these are tried in order:
//!
//! 1. A *detour*: the stripe is stored as a blob of its own, on a healthier group.
//! 2. The stripe goes without those shards, if its protection has the slack. The commit queues them for repair.
//! 3. A detour with narrower stripes and the same parity, which the manager widens later.
//! 4. The shards are sent again, until the I/O timeout, or until the pool has no prospect of taking them.
//!
//! A full drive allows only the first and the last.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use millrace_admin::backoff::Backoff;
use millrace_core::{
    blob::{Blob, Location},
    buffer::Buffer,
    codec,
    ids::{GroupId, ShardId, TargetId},
    layout::{Layout, Protection},
};
use millrace_protocol::{metadata::MAX_BLOBS, target::Error as TargetError, view::PoolView};
use tokio::{task::JoinError, time::Instant};

use super::draft::{BlobIds, Draft};
use crate::{
    error::{Error, Result, Unwritable},
    pool::PoolClient,
};

/// A stripe gives up on a drive that is this late, and several times slower than the rest, if it can detour.
const HEDGE_AFTER: Duration = Duration::from_secs(2);
const MAX_STRIPE_DETOURS: usize = 8;
/// One commit must take the main blob and all of its detours.
const MAX_BLOB_DETOURS: usize = MAX_BLOBS - 1;
/// The manager takes up to this long to notice that the pool is full, and to say that it is freeing space.
const ROOM_NOTICE_DELAY: Duration = Duration::from_secs(5);

/// What the stripes of one blob share.
pub struct StripeContext {
    pub pool: Arc<PoolClient>,
    ids: Arc<BlobIds>,
    /// How many detours they have asked for, including any that were refused.
    detours: AtomicUsize,
}

impl StripeContext {
    pub fn new(pool: Arc<PoolClient>, ids: Arc<BlobIds>) -> Self {
        Self { pool, ids, detours: AtomicUsize::new(0) }
    }

    pub fn has_many_detours(&self) -> bool {
        self.detours.load(Ordering::Relaxed) >= MAX_BLOB_DETOURS / 8
    }

    /// Counts one more detour. Returns false if the blob has had too many.
    fn reserve_detour(&self) -> bool {
        self.detours.fetch_add(1, Ordering::Relaxed) < MAX_BLOB_DETOURS
    }
}

/// Where a stripe's shards went.
pub struct StoredStripe {
    /// Every detour tried. If there are any, the last one has the stripe.
    pub detours: Vec<Draft>,
    /// Narrow detours that failed. They may have left shards, but nothing uses them.
    pub failed_detours: Vec<Draft>,
    /// The shards that the stripe goes without, or why it could not be stored.
    pub missing: Result<Vec<ShardId>>,
}

impl StoredStripe {
    pub fn crashed(error: JoinError) -> Self {
        Self { detours: Vec::new(), failed_detours: Vec::new(), missing: Err(Error::writer_crashed(error)) }
    }
}

#[derive(Clone)]
struct Shard {
    /// Its index in its stripe.
    index: u8,
    bytes: Arc<Buffer>,
}

/// What to do about a drive that is much slower than the rest.
#[derive(Clone, Copy, PartialEq, Eq)]
enum IfSlow {
    /// Give up on the drive, if there is a healthy group to go to.
    Detour,
    Wait,
}

/// A stripe on its way to the drives.
pub struct StripeWriter<'a> {
    context: &'a StripeContext,
    /// The blob that the stripe is being stored in, and its number there. A detour changes both.
    draft: Draft,
    stripe: u32,
    cells: Vec<Arc<Buffer>>,
    shards: Vec<Shard>,
    /// The shards that are not yet stored in `draft`.
    pending: Vec<Shard>,
    detours: Vec<Draft>,
    failed_detours: Vec<Draft>,
}

impl<'a> StripeWriter<'a> {
    /// Computes the parity of the last stripe of `draft`, which has these cells.
    pub fn new(context: &'a StripeContext, draft: Draft, cells: Vec<Buffer>) -> Self {
        let cells: Vec<Arc<Buffer>> = cells.into_iter().map(Arc::new).collect();
        let shards = encode(draft.blob.layout.protection, &cells);
        Self {
            context,
            stripe: draft.blob.stripe_count() - 1,
            draft,
            cells,
            pending: shards.clone(),
            shards,
            detours: Vec::new(),
            failed_detours: Vec::new(),
        }
    }

    pub async fn store(mut self) -> StoredStripe {
        let missing = self.send_until_stored().await;
        StoredStripe { detours: self.detours, failed_detours: self.failed_detours, missing }
    }

    /// Returns the shards that the stripe goes without.
    async fn send_until_stored(&mut self) -> Result<Vec<ShardId>> {
        let pool = &*self.context.pool;
        let mut backoff = Backoff::new(pool.metadata.io_timeout);
        let mut full_since = None;
        let mut has_retried = false;
        loop {
            let may_detour = self.may_detour();
            let if_slow = if may_detour { IfSlow::Detour } else { IfSlow::Wait };
            let errors = send(pool, &self.draft, self.stripe, &mut self.pending, if_slow).await;
            let Some(first_error) = errors.first() else { return Ok(Vec::new()) };

            let view = pool.view();
            if let Some(groups) = self.healthier_group(&view)
                && may_detour
                && self.context.reserve_detour()
            {
                self.begin_detour(groups, view);
                continue;
            }

            // Going on without a full drive would fill the rest and leave repair nowhere to write.
            if errors.contains(&TargetError::Full) {
                let may_clear = full_since.get_or_insert_with(Instant::now).elapsed() < ROOM_NOTICE_DELAY;
                if (may_clear || view.notices.is_freeing) && backoff.wait().await {
                    continue;
                }
                return Err(Error::from_errno(libc::ENOSPC));
            }

            if self.pending.len() <= self.slack() && (has_retried || self.are_pending_known_down(&view)) {
                return Ok(self
                    .pending
                    .iter()
                    .map(|shard| self.draft.blob.shard(self.stripe, shard.index))
                    .collect());
            }

            let fresh = pool.refresh().await?;
            if let Some(layout) = pool.narrowed(self.draft.blob.layout)
                && let choice = pool.choose_groups(&fresh, layout.protection, 1)
                && choice.is_healthy()
                && !choice.groups.is_empty()
                && may_detour
                && self.context.reserve_detour()
            {
                let narrow = self.new_detour(layout, choice.groups, fresh.clone());
                if store_narrow(pool, &narrow, &self.cells).await {
                    self.detours.push(narrow);
                    return Ok(Vec::new());
                }
                self.failed_detours.push(narrow);
            }

            if self.is_hopeless(&fresh) || !backoff.wait().await {
                return Err(self.unwritable(first_error.clone()));
            }
            has_retried = true;
        }
    }

    fn protection(&self) -> Protection {
        self.draft.blob.layout.protection
    }

    /// How many shards the stripe may go without.
    fn slack(&self) -> usize {
        self.protection().write_slack().into()
    }

    fn pending_targets(&self) -> impl Iterator<Item = Option<TargetId>> {
        self.pending
            .iter()
            .map(|shard| self.draft.blob.target(&self.draft.view.map, self.stripe, shard.index))
    }

    fn are_pending_known_down(&self, view: &PoolView) -> bool {
        self.pending_targets().all(|target| target.is_some_and(|target| view.served(target).is_none()))
    }

    /// Whether too many of the stripe's drives have failed for good, and no other group is to be expected.
    fn is_hopeless(&self, view: &PoolView) -> bool {
        let lost =
            self.pending_targets().filter(|target| target.is_none_or(|target| view.is_hopeless(target)));
        lost.count() > self.slack() && !view.may_become_writable(self.protection())
    }

    fn may_detour(&self) -> bool {
        self.detours.len() + self.failed_detours.len() < MAX_STRIPE_DETOURS
            && self.context.detours.load(Ordering::Relaxed) < MAX_BLOB_DETOURS
    }

    /// A group that is healthy, or that at least lacks no more drives than the stripe can go without, when this one
    /// does.
    fn healthier_group(&self, view: &PoolView) -> Option<Vec<GroupId>> {
        let choice = self.context.pool.choose_groups(view, self.protection(), 1);
        let is_good_enough = choice.unusable_targets <= self.slack() && self.slack() < self.pending.len();
        let is_better = choice.is_healthy() || is_good_enough;
        (is_better && !choice.groups.is_empty()).then_some(choice.groups)
    }

    /// A blob whose only bytes are this stripe's.
    fn new_detour(&self, layout: Layout, groups: Vec<GroupId>, view: Arc<PoolView>) -> Draft {
        let blob = Blob {
            id: self.context.ids.next(),
            len: self.cells.iter().map(|cell| cell.len() as u64).sum(),
            encoding: self.draft.blob.encoding,
            layout,
            location: Location::Groups(groups),
            abandoned: Vec::new(),
            is_banded: false,
        };
        Draft::new(blob, view)
    }

    /// Starts afresh on another group, with the same shards.
    fn begin_detour(&mut self, groups: Vec<GroupId>, view: Arc<PoolView>) {
        self.draft = self.new_detour(self.draft.blob.layout, groups, view);
        self.detours.push(self.draft.clone());
        self.stripe = 0;
        self.pending = self.shards.clone();
    }

    fn unwritable(&self, cause: TargetError) -> Error {
        Error::Unwritable(Unwritable::Stripe {
            blob: self.draft.blob.id,
            stripe: self.stripe,
            protection: self.protection(),
            targets: self.pending_targets().collect(),
            cause,
        })
    }
}

/// A stripe's cells, and their parity. Cells that a short stripe lacks count as zeros, and are not stored.
fn encode(protection: Protection, cells: &[Arc<Buffer>]) -> Vec<Shard> {
    let cell = |index: u8| (index, cells.get(usize::from(index)).map_or(&[][..], |cell| cell));
    let sources: Vec<(u8, &[u8])> = (0..protection.data()).map(cell).collect();

    let data = (0..).zip(cells).map(|(index, cell)| Shard { index, bytes: cell.clone() });
    let parity = (protection.data()..protection.width()).map(|index| Shard {
        index,
        bytes: Arc::new(codec::derive(protection, &sources, index, cells[0].len())),
    });
    data.chain(parity).collect()
}

/// Stores cells as the whole of a narrower blob. Returns whether every shard was stored.
async fn store_narrow(pool: &PoolClient, draft: &Draft, cells: &[Arc<Buffer>]) -> bool {
    let protection = draft.blob.layout.protection;
    for (stripe, cells) in (0..).zip(cells.chunks(protection.data().into())) {
        let errors = send(pool, draft, stripe, &mut encode(protection, cells), IfSlow::Wait).await;
        if !errors.is_empty() {
            return false;
        }
    }
    true
}

/// Sends each pending shard once. It leaves in `pending` those that were not stored, and returns why.
async fn send(
    pool: &PoolClient,
    Draft { blob, view, .. }: &Draft,
    stripe: u32,
    pending: &mut Vec<Shard>,
    if_slow: IfSlow,
) -> Vec<TargetError> {
    let protection = blob.layout.protection;
    let target_of = |index| blob.target(&view.map, stripe, index);
    let put = async |Shard { index, bytes }: Shard| {
        let Some(target) = target_of(index) else {
            return Err(TargetError::Invalid("the pool has no group for this layout".into()));
        };
        pool.put(target, blob.shard(stripe, index), blob.layout.cell_bytes, bytes).await?;
        Ok(index)
    };
    let turn = pool.write_window.admit().await;
    let bytes = pending.iter().map(|shard| shard.bytes.len()).sum();
    let mut in_flight: FuturesUnordered<_> = pending.iter().cloned().map(put).collect();

    let began = Instant::now();
    let mut limit = HEDGE_AFTER;
    let mut errors = Vec::new();
    loop {
        match tokio::time::timeout(limit, in_flight.next()).await {
            Ok(None) => {
                if errors.is_empty() {
                    turn.finish_moving(bytes);
                }
                return errors;
            }
            Ok(Some(Err(error))) => errors.push(error),
            Ok(Some(Ok(stored))) => {
                pending.retain(|shard| shard.index != stored);
                limit = HEDGE_AFTER.max(began.elapsed() * 4);
            }
            Err(_) if if_slow == IfSlow::Detour && pending.len() <= protection.parity().into() => {
                for late in pending.iter().filter_map(|shard| target_of(shard.index)) {
                    pool.suspect(late);
                }
                if pool.choose_groups(&pool.view(), protection, 1).is_healthy() {
                    return vec![TargetError::Unavailable("it is slow".into())];
                }
            }
            Err(_) => {}
        }
    }
}
