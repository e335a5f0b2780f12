//! Reading a blob. A healthy read touches only the drives that hold the bytes; a shard that is missing,
//! corrupt or slow is rebuilt from the rest of its stripe.

use std::time::Duration;

use bytes::Bytes;
use futures::{StreamExt, future::try_join_all, stream::FuturesUnordered};
use millrace_admin::backoff::Backoff;
use millrace_core::{
    blob::Blob, checksum::BLOCK_BYTES, codec, frames, ids::TargetId, layout::DEFAULT_CELL_BYTES,
    pool_map::PoolMap,
};
use millrace_protocol::{inode::Name, metadata::Request, target::Error as TargetError, view::PoolView};
use millrace_telemetry::metrics::Counter;

use crate::{
    error::{Error, Result},
    pool::PoolClient,
};

/// How long to wait for a shard before asking for another in its stead.
const HEDGE_AFTER: Duration = Duration::from_secs(1);

static REBUILT: Counter<0> =
    Counter::new("client_rebuilt_bytes", "Bytes computed from parity while reading", []);

/// `pinned` is for a blob that is not committed, and so has stayed where it was written.
pub async fn read(
    pool: &PoolClient,
    blob: &Blob,
    pinned: Option<&PoolMap>,
    offset: u64,
    len: u64,
) -> Result<Vec<Bytes>> {
    if !blob.fits(&pool.view().map) && !blob.fits(&pool.refresh().await?.map) {
        return Err(Error::Unreadable(format!("blob {}: its record does not fit the pool", blob.id)));
    }
    if blob.is_archived() {
        let starts = (offset..offset + len).step_by(DEFAULT_CELL_BYTES as usize);
        let ranges = starts.map(|start| start..(start + u64::from(DEFAULT_CELL_BYTES)).min(offset + len));
        return try_join_all(ranges.map(|range| read_archived(pool, blob, range))).await;
    }
    let cell_bytes = u64::from(blob.layout.cell_bytes);
    let data = u64::from(blob.layout.protection.data());
    let parts = (offset / cell_bytes..(offset + len).div_ceil(cell_bytes)).map(async |cell| {
        let stripe = (cell / data) as u32;
        let index = (cell % data) as u8;
        let start = offset.saturating_sub(cell * cell_bytes) as u32;
        let end = (offset + len - cell * cell_bytes).min(cell_bytes) as u32;
        let first = start - start % BLOCK_BYTES;
        let range =
            Range { pool, blob, pinned, stripe, start: first, end: end.next_multiple_of(BLOCK_BYTES) };
        Ok(range.read(index).await?.slice((start - first) as usize..(end - first) as usize))
    });
    try_join_all(parts).await
}

async fn read_archived(pool: &PoolClient, blob: &Blob, range: std::ops::Range<u64>) -> Result<Bytes> {
    let span = frames::span(blob.len, &range);
    let request =
        Request::ReadArchive { blob: blob.id, offset: span.start, len: (span.end - span.start) as u32 };
    let unreadable = |reason: String| Error::Unreadable(format!("the archived blob {}: {reason}", blob.id));
    let stored: Name = pool.metadata.call(request).await.map_err(|error| unreadable(error.to_string()))?;
    Ok(frames::decode(blob.id, &range, &stored)
        .ok_or_else(|| unreadable("it fails its checksum".into()))?
        .into())
}

/// The same whole blocks in each shard of a stripe.
pub struct Range<'a> {
    pub pool: &'a PoolClient,
    pub blob: &'a Blob,
    pub pinned: Option<&'a PoolMap>,
    pub stripe: u32,
    pub start: u32,
    pub end: u32,
}

impl Range<'_> {
    fn len(&self, index: u8) -> u32 {
        self.blob.shard_len(self.stripe, index).min(self.end).saturating_sub(self.start)
    }

    fn target(&self, index: u8) -> Option<TargetId> {
        self.blob.target(self.pinned.unwrap_or(&self.pool.view().map), self.stripe, index)
    }

    fn is_usable(&self, index: u8) -> bool {
        self.target(index).is_some_and(|target| self.pool.is_usable(&self.pool.view(), target))
    }

    /// A stream asks for each cell of a stripe, and so does the rebuilding of each that is lost.
    fn is_shared(&self) -> bool {
        let layout = self.blob.layout;
        (self.start, self.end) == (0, layout.cell_bytes)
            && layout.cell_bytes <= DEFAULT_CELL_BYTES
            && !self.pool.background
            && !(0..layout.protection.data()).all(|index| self.is_usable(index))
    }

    async fn fetch(&self, index: u8) -> (u8, std::result::Result<Bytes, TargetError>) {
        let Some(target) = self.target(index) else { return (index, Err(TargetError::NotFound)) };
        let shard = self.blob.shard(self.stripe, index);
        let cell_bytes = self.blob.layout.cell_bytes;
        let get = || async {
            self.pool.get(target, shard, cell_bytes, self.start, self.len(index)).await.map(Bytes::from)
        };
        let outcome = match self.is_shared().then(|| self.pool.shared_shard(shard)) {
            Some(shared) => shared.get_or_try_init(get).await.cloned(),
            None => get().await,
        };
        if matches!(outcome, Err(TargetError::Corrupt | TargetError::NotFound))
            && self.pool.should_report(target, self.blob.id)
        {
            let _ = self.pool.check(target, shard, cell_bytes, self.blob.shard_len(self.stripe, index)).await;
        }
        (index, outcome)
    }

    /// Whether more shards than parity covers are missing, corrupt or on drives that have failed.
    pub fn is_gone(&self, view: &PoolView, failures: &[(u8, TargetError)]) -> bool {
        let is_hopeless = |(index, error): &&(u8, TargetError)| {
            !matches!(error, TargetError::Unavailable(_))
                || self.target(*index).is_none_or(|target| view.is_hopeless(target))
        };
        failures.iter().filter(is_hopeless).count() > self.blob.layout.protection.parity().into()
    }

    async fn read(&self, wanted: u8) -> Result<Bytes> {
        let mut backoff = Backoff::new(self.pool.metadata.io_timeout);
        let generation = |map: &PoolMap| self.blob.group(map, self.stripe).map(|group| group.generation);
        loop {
            let before = generation(&self.pool.view().map);
            let failures = match self.attempt(wanted).await {
                Ok(bytes) => return Ok(bytes),
                Err(failures) => failures,
            };
            let view = self.pool.refresh().await?;
            let has_moved = generation(&view.map) != before;
            if (self.is_gone(&view, &failures) && !has_moved) || !backoff.wait().await {
                let reasons: Vec<String> =
                    failures.iter().map(|(index, error)| format!("shard {index}: {error}")).collect();
                return Err(Error::Unreadable(format!(
                    "stripe {} of blob {}: {}",
                    self.stripe,
                    self.blob.id,
                    reasons.join("; ")
                )));
            }
        }
    }

    /// Asks for the wanted shard, then for as many others as a rebuild needs, then for the rest.
    pub async fn attempt(&self, wanted: u8) -> std::result::Result<Bytes, Vec<(u8, TargetError)>> {
        let protection = self.blob.layout.protection;
        let mut in_flight = FuturesUnordered::new();
        let mut failures = Vec::new();
        let asked = self.is_usable(wanted);
        if asked {
            in_flight.push(self.fetch(wanted));
            match tokio::time::timeout(HEDGE_AFTER, in_flight.next()).await {
                Ok(Some((_, Ok(bytes)))) => return Ok(bytes),
                Ok(Some((index, Err(error)))) => failures.push((index, error)),
                _ => {}
            }
        }

        let _turn = self.pool.rebuilds.acquire().await;
        // A shard that ends before the range counts as zeros, and costs nothing.
        let others = (0..protection.width()).filter(|&index| index != wanted || !asked);
        let (empty, mut spare): (Vec<u8>, Vec<u8>) = others.partition(|&index| self.len(index) == 0);
        spare.sort_by_cached_key(|&index| std::cmp::Reverse((!self.is_usable(index), index)));
        let needed = usize::from(protection.data()) - empty.len();
        let mut found: Vec<(u8, Bytes)> = Vec::new();
        let mut slow = in_flight.len();
        while found.len() < needed {
            while found.len() + in_flight.len() < needed + slow
                && let Some(index) = spare.pop()
            {
                in_flight.push(self.fetch(index));
            }
            match tokio::time::timeout(HEDGE_AFTER, in_flight.next()).await {
                Ok(Some((index, Ok(bytes)))) if index == wanted => return Ok(bytes),
                Ok(Some((index, Ok(bytes)))) => found.push((index, bytes)),
                Ok(Some((index, Err(error)))) => failures.push((index, error)),
                Ok(None) => return Err(failures),
                Err(_) => slow += 1,
            }
        }
        // The next reads go straight to parity, rather than each waiting for the slow drive.
        if asked && failures.iter().all(|(index, _)| *index != wanted) {
            self.target(wanted).inspect(|target| self.pool.suspect(*target));
        }
        let sources = found.iter().map(|(index, bytes)| (*index, &bytes[..]));
        let sources: Vec<(u8, &[u8])> = sources.chain(empty.iter().map(|&index| (index, &[][..]))).collect();
        REBUILT.with([]).inc_by(self.len(wanted).into());
        Ok(codec::derive(protection, &sources, wanted, self.len(wanted) as usize).into())
    }
}
