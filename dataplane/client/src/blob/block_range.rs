//! Getting some blocks of one shard, from its own target or from the rest of its stripe.

use std::{cmp::Reverse, time::Duration};

use bytes::Bytes;
use futures::{StreamExt, stream::FuturesUnordered};
use millrace_admin::backoff::Backoff;
use millrace_core::{
    blob::Blob, checksum::BLOCK_BYTES, codec, ids::TargetId, layout::DEFAULT_CELL_BYTES, pool_map::PoolMap,
    shared::Span,
};
use millrace_protocol::{target::Error as TargetError, view::PoolView};
use millrace_telemetry::metrics::Counter;
use tokio::time::timeout;

use crate::{
    error::{Error, ShardFailure, Unreadable},
    pool::PoolClient,
};

/// How long to wait for a shard before asking for another in its stead.
const HEDGE_AFTER: Duration = Duration::from_secs(1);

static REBUILT: Counter<0> =
    Counter::new("client_rebuilt_bytes", "Bytes computed from parity while reading", []);

/// The same whole blocks in each shard of a stripe.
#[derive(Clone, Copy)]
pub struct BlockRange<'a> {
    pub pool: &'a PoolClient,
    pub blob: &'a Blob,
    /// The map by which to find the shards, if not the pool's latest.
    pub pinned: Option<&'a PoolMap>,
    pub stripe: u32,
    /// Where the blocks start and end within a shard, in bytes.
    pub start: u32,
    pub end: u32,
}

/// What is to be expected of a stripe that could not be read.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StripeFate {
    /// More shards than parity covers are missing, corrupt or on drives that have failed.
    Lost,
    /// Enough shards are on drives that may yet answer.
    MayReturn,
}

/// The range's bytes in one shard.
struct Fetched {
    index: u8,
    bytes: Bytes,
}

impl BlockRange<'_> {
    /// Reads the range of the shard `wanted`, and waits up to the I/O timeout for drives that are down.
    pub async fn read(&self, wanted: u8) -> Result<Bytes, Error> {
        let mut backoff = Backoff::new(self.pool.metadata.io_timeout);
        let generation = |map: &PoolMap| self.blob.group(map, self.stripe).map(|group| group.generation);
        loop {
            let before = generation(&self.pool.view().map);
            // The wait for a turn must not make a drive seem late.
            let turn = self.pool.read_window.admit().await;
            let failures = match self.attempt(wanted).await {
                Ok(bytes) => {
                    turn.finish_moving(bytes.len());
                    return Ok(bytes);
                }
                Err(failures) => failures,
            };
            drop(turn);

            let view = self.pool.refresh().await?;
            let has_moved = generation(&view.map) != before;
            let is_lost = self.fate(&view, &failures) == StripeFate::Lost && !has_moved;
            if is_lost || !backoff.wait().await {
                let stripe = Unreadable::Stripe { blob: self.blob.id, stripe: self.stripe, failures };
                return Err(Error::Unreadable(stripe));
            }
        }
    }

    /// Has the range of the shard `wanted` put straight into `place`, and returns whether that worked. It is one attempt,
    /// for a healthy stripe. After any trouble, [`read`](Self::read) knows what to do.
    pub async fn land(&self, wanted: u8, place: &Span) -> bool {
        let is_fit = place.len() == self.len(wanted) as usize && self.is_usable(wanted) && !self.is_shared();
        let Some(target) = self.target(wanted).filter(|_| is_fit) else { return false };
        let shard = self.blob.shard(self.stripe, wanted);
        let turn = self.pool.read_window.admit().await;
        let landing = self.pool.get_into(target, shard, self.blob.layout.cell_bytes, self.start, place);
        let has_landed = timeout(HEDGE_AFTER, landing).await.unwrap_or(false);
        if has_landed {
            turn.finish_moving(place.len());
        }
        has_landed
    }

    /// Asks for the wanted shard, then for as many others as a rebuild needs, then for the rest. No shard is asked for
    /// twice, and a request that is late stays in the race.
    pub async fn attempt(&self, wanted: u8) -> Result<Bytes, Vec<ShardFailure>> {
        debug_assert!(self.start.is_multiple_of(BLOCK_BYTES) && self.end.is_multiple_of(BLOCK_BYTES));
        let protection = self.blob.layout.protection;
        let mut in_flight = FuturesUnordered::new();
        let mut failures = Vec::new();

        let is_asked = self.is_usable(wanted);
        if is_asked {
            in_flight.push(self.fetch(wanted));
            match timeout(HEDGE_AFTER, in_flight.next()).await {
                Ok(Some(Ok(fetched))) => return Ok(fetched.bytes),
                Ok(Some(Err(failure))) => failures.push(failure),
                Ok(None) | Err(_) => {}
            }
        }

        let _turn = self.pool.rebuilds().acquire().await;
        // A shard that ends before the range counts as zeros, and costs nothing.
        let unasked = (0..protection.width()).filter(|&index| index != wanted || !is_asked);
        let (empty, mut spare): (Vec<u8>, Vec<u8>) = unasked.partition(|&index| self.len(index) == 0);
        // They are taken from the end: usable targets first, and among those, data before parity.
        spare.sort_by_cached_key(|&index| Reverse((!self.is_usable(index), index)));

        let needed = usize::from(protection.data()) - empty.len();
        let mut found = Vec::new();
        let mut late = in_flight.len();
        while found.len() < needed {
            while found.len() + in_flight.len() < needed + late
                && let Some(index) = spare.pop()
            {
                in_flight.push(self.fetch(index));
            }
            match timeout(HEDGE_AFTER, in_flight.next()).await {
                Ok(Some(Ok(fetched))) if fetched.index == wanted => return Ok(fetched.bytes),
                Ok(Some(Ok(fetched))) => found.push(fetched),
                Ok(Some(Err(failure))) => failures.push(failure),
                Ok(None) => return Err(failures),
                Err(_) => late += 1,
            }
        }

        // The next reads go straight to parity, rather than each waiting for the slow drive.
        let is_slow = is_asked && failures.iter().all(|failure| failure.index != wanted);
        if is_slow && let Some(target) = self.target(wanted) {
            self.pool.suspect(target);
        }
        Ok(self.rebuild(wanted, &found, &empty))
    }

    /// Judges the failures of an [`attempt`](Self::attempt).
    pub fn fate(&self, view: &PoolView, failures: &[ShardFailure]) -> StripeFate {
        let is_final = |failure: &&ShardFailure| match failure.cause {
            TargetError::Unavailable(_) => {
                self.target(failure.index).is_none_or(|target| view.is_hopeless(target))
            }
            _ => true,
        };
        let lost_shards = failures.iter().filter(is_final).count();
        if lost_shards > self.blob.layout.protection.parity().into() {
            StripeFate::Lost
        } else {
            StripeFate::MayReturn
        }
    }

    fn rebuild(&self, wanted: u8, found: &[Fetched], empty: &[u8]) -> Bytes {
        let found = found.iter().map(|fetched| (fetched.index, &fetched.bytes[..]));
        let empty = empty.iter().map(|&index| (index, &[][..]));
        let sources: Vec<(u8, &[u8])> = found.chain(empty).collect();
        let len = self.len(wanted);
        REBUILT.with([]).inc_by(len.into());
        codec::derive(self.blob.layout.protection, &sources, wanted, len as usize).into()
    }

    /// Asks one shard's target. If the shard is corrupt or missing, the target is told, so that it repairs it.
    async fn fetch(&self, index: u8) -> Result<Fetched, ShardFailure> {
        let Some(target) = self.target(index) else {
            return Err(ShardFailure { index, target: None, cause: TargetError::NotFound });
        };
        let shard = self.blob.shard(self.stripe, index);
        let cell_bytes = self.blob.layout.cell_bytes;
        let get = || async {
            self.pool.get(target, shard, cell_bytes, self.start, self.len(index)).await.map(Bytes::from)
        };
        let outcome = if self.is_shared() {
            self.pool.shared_shard(shard).get_or_try_init(get).await.cloned()
        } else {
            get().await
        };

        let is_damaged = matches!(outcome, Err(TargetError::Corrupt | TargetError::NotFound));
        if is_damaged && self.pool.should_report(target, self.blob.id) {
            let _ = self.pool.check(target, shard, cell_bytes, self.blob.shard_len(self.stripe, index)).await;
        }
        match outcome {
            Ok(bytes) => Ok(Fetched { index, bytes }),
            Err(cause) => Err(ShardFailure { index, target: Some(target), cause }),
        }
    }

    /// Whether fetched cells are kept for other reads. A sequential read asks for each cell of a stripe, and so does
    /// the rebuilding of each that is lost.
    fn is_shared(&self) -> bool {
        let layout = self.blob.layout;
        let is_whole_cell = self.start == 0 && self.end == layout.cell_bytes;
        is_whole_cell
            && layout.cell_bytes <= DEFAULT_CELL_BYTES
            && !self.pool.is_background
            && !(0..layout.protection.data()).all(|index| self.is_usable(index))
    }

    /// How many bytes a shard has in the range.
    fn len(&self, index: u8) -> u32 {
        self.blob.shard_len(self.stripe, index).min(self.end).saturating_sub(self.start)
    }

    fn target(&self, index: u8) -> Option<TargetId> {
        self.blob.target(self.pinned.unwrap_or(&self.pool.view().map), self.stripe, index)
    }

    fn is_usable(&self, index: u8) -> bool {
        self.target(index).is_some_and(|target| self.pool.is_usable(&self.pool.view(), target))
    }
}
