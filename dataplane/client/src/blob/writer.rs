//! Writing a blob. Each stripe leaves as soon as it is full, while the next is being filled.
//!
//! A stripe that meets a failing or slow drive makes a *detour*: it is stored as a blob of its own on a healthy
//! group. With no such group, it may go without one shard, which is queued for repair. Failing that, the detour has
//! narrower stripes with the same parity, which the manager widens later; otherwise the stripe waits.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
    time::Duration,
};

use futures::{StreamExt, stream::FuturesUnordered};
use millrace_admin::backoff::Backoff;
use millrace_core::{
    blob::{Blob, Encoding, Location, MAX_BLOB_BYTES, MAX_STRIPES},
    buffer::{Buffer, Share},
    codec,
    ids::{BlobId, ShardId},
    layout::{Layout, Protection},
};
use millrace_protocol::{
    inode::Extent,
    metadata::{MAX_BLOBS, Piece, Written},
    target::Error as TargetError,
    view::PoolView,
};
use tokio::{task::JoinHandle, time::Instant};

use crate::{
    error::{Error, Result},
    pool::PoolClient,
};

/// A stripe gives up on a drive that is this late, and several times slower than the rest, if it can detour.
const HEDGE_AFTER: Duration = Duration::from_secs(2);
const MAX_DETOURS: usize = 8;
/// The manager takes up to this long to notice that the pool is full, and to say that it is freeing space.
const ROOM_NOTICE_DELAY: Duration = Duration::from_secs(5);

/// The blob ids of one lease.
pub struct BlobIds {
    pub first: BlobId,
    pub used: AtomicU64,
}

impl BlobIds {
    pub fn next(&self) -> BlobId {
        BlobId { serial: self.used.fetch_add(1, Ordering::Relaxed), ..self.first }
    }
}

struct Shared {
    pool: Arc<PoolClient>,
    ids: Arc<BlobIds>,
    detours: AtomicUsize,
}

/// A blob, and the map by which it is written, whatever changes meanwhile.
#[derive(Clone)]
pub struct Draft {
    pub blob: Blob,
    pub view: Arc<PoolView>,
    pub missing: Vec<ShardId>,
}

impl Draft {
    pub fn written(&self) -> Written {
        let blob = self.blob.clone();
        let map = &self.view.map;
        Written {
            generations: blob.generations(map),
            holders: blob.targets(map),
            missing: self.missing.clone(),
            blob,
        }
    }
}

/// By index within their stripe.
type Shards = Vec<(u8, Arc<Buffer>)>;

struct Stored {
    /// Every detour tried. If there are any, the last one holds the stripe.
    detours: Vec<Draft>,
    /// Narrow detours that failed, and hold nothing.
    failed: Vec<Draft>,
    missing: Result<Vec<ShardId>>,
}

pub struct BlobWriter {
    shared: Arc<Shared>,
    blob: Blob,
    view: Arc<PoolView>,
    cells: Vec<Buffer>,
    share: Option<Share>,
    stripes: Vec<JoinHandle<Stored>>,
}

/// `blobs` must be committed even after a failure, with no pieces, so that their shards are deleted.
pub struct Sealed {
    pub blobs: Vec<Draft>,
    pub pieces: Result<Vec<Piece>>,
}

impl BlobWriter {
    pub fn new(pool: Arc<PoolClient>, ids: Arc<BlobIds>, (layout, stripe_count): (Layout, u8)) -> Self {
        let view = pool.view();
        let location = Location::Groups(pool.choose_groups(&view, layout.protection, stripe_count.into()).0);
        let blob = Blob {
            id: ids.next(),
            len: 0,
            encoding: Encoding::ReedSolomonV1,
            layout,
            location,
            abandoned: Vec::new(),
        };
        let shared = Arc::new(Shared { pool, ids, detours: AtomicUsize::new(0) });
        Self { shared, blob, view, cells: Vec::new(), share: None, stripes: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.blob.len == 0
    }

    pub fn room(&self) -> u64 {
        let stripe_bytes = self.blob.layout.stripe_bytes();
        (MAX_BLOB_BYTES / stripe_bytes).min(MAX_STRIPES.into()) * stripe_bytes - self.blob.len
    }

    pub fn room_in_stripe(&self) -> u64 {
        self.blob.layout.stripe_bytes() - self.blob.len % self.blob.layout.stripe_bytes()
    }

    pub fn at_stripe_end(&self) -> bool {
        self.cells.is_empty()
    }

    /// Adds bytes, which must fit, and says where they are for a file that has them at `offset`. Their
    /// part of `share` is kept until they are stored.
    pub fn append(&mut self, offset: u64, mut bytes: &[u8], share: &mut Share) -> Extent {
        let extent =
            Extent { offset, len: bytes.len() as u64, blob: self.blob.id, blob_offset: self.blob.len };
        let cell_bytes = self.blob.layout.cell_bytes as usize;
        while !bytes.is_empty() {
            let filled = self.blob.len as usize % cell_bytes;
            if filled == 0 {
                // Only a blob's first cell starts small and grows.
                let mut cell = Buffer::new(if self.blob.len == 0 { 0 } else { cell_bytes });
                cell.set_len(0);
                self.cells.push(cell);
            }
            let part = bytes.split_off(..bytes.len().min(cell_bytes - filled)).unwrap_or_default();
            self.cells.last_mut().expect("just ensured").append(part);
            self.blob.len += part.len() as u64;
            match (&mut self.share, share.split(part.len())) {
                (Some(held), Some(more)) => held.merge(more),
                (held @ None, more) => *held = more,
                (Some(_), None) => {}
            }
            if self.blob.len.is_multiple_of(self.blob.layout.stripe_bytes()) {
                self.dispatch();
            }
        }
        extent
    }

    fn dispatch(&mut self) {
        let shared = self.shared.clone();
        let draft = Draft { blob: self.blob.clone(), view: self.view.clone(), missing: Vec::new() };
        let cells = std::mem::take(&mut self.cells);
        let share = self.share.take();
        shared.pool.stripes_in_flight.fetch_add(1, Ordering::Relaxed);
        self.stripes.push(tokio::spawn(async move {
            let stored = store(&shared, draft, cells).await;
            shared.pool.stripes_in_flight.fetch_sub(1, Ordering::Relaxed);
            drop(share);
            stored
        }));
    }

    /// Sends the last stripe now. The future waits for all, and redirects the pieces of any that detoured.
    pub fn seal(mut self, pieces: Vec<Piece>) -> impl Future<Output = Sealed> {
        if !self.cells.is_empty() {
            self.dispatch();
        }
        async move {
            let used = self.blob.groups().iter().take(self.blob.stripe_count() as usize);
            self.blob.location = Location::Groups(used.copied().collect());
            let mut main = Draft { blob: self.blob, view: self.view, missing: Vec::new() };
            let mut blobs = Vec::new();
            let mut pieces = Ok(pieces);
            for (stripe, task) in (0..).zip(self.stripes) {
                let crashed = |error: tokio::task::JoinError| Stored {
                    detours: Vec::new(),
                    failed: Vec::new(),
                    missing: Err(Error::Unwritable(error.to_string())),
                };
                let Stored { mut detours, failed, missing } = task.await.unwrap_or_else(crashed);
                match (missing, detours.last_mut()) {
                    (Err(error), _) => pieces = pieces.and(Err(error)),
                    (Ok(missing), None) => main.missing.extend(missing),
                    (Ok(missing), Some(detour)) => {
                        detour.missing = missing;
                        main.blob.abandoned.push(stripe);
                        pieces = pieces.map(|pieces| redirect(pieces, &main.blob, stripe, detour.blob.id));
                    }
                }
                blobs.extend(detours.into_iter().chain(failed));
            }
            blobs.push(main);
            Sealed { blobs, pieces }
        }
    }
}

fn redirect(pieces: Vec<Piece>, main: &Blob, stripe: u32, detour: BlobId) -> Vec<Piece> {
    let start = u64::from(stripe) * main.layout.stripe_bytes();
    let split = |piece: Piece| {
        let extent = piece.extent;
        if extent.blob != main.id {
            return vec![piece];
        }
        let [from, to] = [start, start + main.layout.stripe_bytes()]
            .map(|at| extent.offset + at.saturating_sub(extent.blob_offset));
        let moved = extent.clip(from, to).map(|part| Extent {
            blob: detour,
            blob_offset: part.blob_offset - start,
            ..part
        });
        [extent.clip(0, from), moved, extent.clip(to, u64::MAX)]
            .into_iter()
            .flatten()
            .map(|extent| Piece { extent, ..piece })
            .collect()
    };
    pieces.into_iter().flat_map(split).collect()
}

/// A stripe's cells, and their parity.
fn encode(protection: Protection, cells: &[Arc<Buffer>]) -> Shards {
    let cell = |index: u8| (index, cells.get(usize::from(index)).map_or(&[][..], |cell| cell));
    let sources: Vec<(u8, &[u8])> = (0..protection.data()).map(cell).collect();
    let parity = (protection.data()..protection.width())
        .map(|index| (index, Arc::new(codec::derive(protection, &sources, index, cells[0].len()))));
    (0..).zip(cells.iter().cloned()).chain(parity).collect()
}

/// Stores cells as the whole of a narrower blob. Returns whether every shard was stored.
async fn store_narrow(pool: &PoolClient, draft: &Draft, cells: &[Arc<Buffer>]) -> bool {
    let protection = draft.blob.layout.protection;
    for (stripe, cells) in (0..).zip(cells.chunks(protection.data().into())) {
        if !send(pool, draft, stripe, &mut encode(protection, cells), false).await.is_empty() {
            return false;
        }
    }
    true
}

/// Stores the last stripe of `blob`.
async fn store(
    Shared { pool, ids, detours: detour_count }: &Shared,
    mut draft: Draft,
    cells: Vec<Buffer>,
) -> Stored {
    let protection = draft.blob.layout.protection;
    let stripe_len = cells.iter().map(|cell| cell.len() as u64).sum();
    let cells: Vec<Arc<Buffer>> = cells.into_iter().map(Arc::new).collect();
    let shards = encode(protection, &cells);

    let mut failed = Vec::new();
    let mut full_since = None;
    let mut stripe = draft.blob.stripe_count() - 1;
    let mut pending = shards.clone();
    let mut detours = Vec::new();
    let mut backoff = Backoff::new(pool.metadata.io_timeout);
    let mut retried = false;
    let slack = protection.write_slack().into();
    let missing = loop {
        let may_detour = detours.len() + failed.len() < MAX_DETOURS
            && detour_count.load(Ordering::Relaxed) < MAX_BLOBS - 1;
        let errors = send(pool, &draft, stripe, &mut pending, may_detour).await;
        let Some(error) = errors.first() else { break Ok(Vec::new()) };

        let view = pool.view();
        let (groups, troubled) = pool.choose_groups(&view, protection, 1);
        if (troubled == 0 || (troubled <= slack && slack < pending.len()))
            && !groups.is_empty()
            && may_detour
            && detour_count.fetch_add(1, Ordering::Relaxed) < MAX_BLOBS - 1
        {
            let blob =
                Blob { id: ids.next(), len: stripe_len, location: Location::Groups(groups), ..draft.blob };
            draft = Draft { blob, view, missing: Vec::new() };
            detours.push(draft.clone());
            stripe = 0;
            pending = shards.clone();
            continue;
        }
        // Going on without a full drive would fill the rest and leave repair nowhere to write.
        if errors.contains(&TargetError::Full) {
            let may_clear = full_since.get_or_insert_with(Instant::now).elapsed() < ROOM_NOTICE_DELAY;
            if (may_clear || view.notices.is_freeing) && backoff.wait().await {
                continue;
            }
            break Err(Error::from_errno(libc::ENOSPC));
        }
        let targets = || pending.iter().map(|(index, _)| draft.blob.target(&draft.view.map, stripe, *index));
        let known_down = targets().all(|target| target.is_some_and(|target| view.served(target).is_none()));
        if pending.len() <= slack && (retried || known_down) {
            break Ok(pending.iter().map(|(index, _)| draft.blob.shard(stripe, *index)).collect());
        }
        let fresh = match pool.refresh().await {
            Ok(fresh) => fresh,
            Err(error) => break Err(error),
        };
        if let Some(layout) = pool.narrowed(draft.blob.layout)
            && let (groups, 0) = pool.choose_groups(&fresh, layout.protection, 1)
            && !groups.is_empty()
            && may_detour
            && detour_count.fetch_add(1, Ordering::Relaxed) < MAX_BLOBS - 1
        {
            let location = Location::Groups(groups);
            let blob = Blob { id: ids.next(), len: stripe_len, layout, location, ..draft.blob.clone() };
            let narrow = Draft { blob, view: fresh.clone(), missing: Vec::new() };
            if store_narrow(pool, &narrow, &cells).await {
                detours.push(narrow);
                break Ok(Vec::new());
            }
            failed.push(narrow);
        }
        let lost = targets().filter(|target| target.is_none_or(|target| fresh.is_hopeless(target))).count();
        if (lost > slack && !fresh.may_become_writable(protection)) || !backoff.wait().await {
            let count = pending.len();
            break Err(Error::Unwritable(format!(
                "a {protection} stripe safely: {count} of its drives failed ({error})"
            )));
        }
        retried = true;
    };
    Stored { detours, failed, missing }
}

/// Leaves in `pending` the shards that were not stored, and returns why.
async fn send(
    pool: &PoolClient,
    Draft { blob, view, .. }: &Draft,
    stripe: u32,
    pending: &mut Shards,
    may_detour: bool,
) -> Vec<TargetError> {
    let target = |index| blob.target(&view.map, stripe, index);
    let put = async |(index, bytes): (u8, Arc<Buffer>)| match target(index) {
        Some(target) => {
            (index, pool.put(target, blob.shard(stripe, index), blob.layout.cell_bytes, bytes).await)
        }
        None => (index, Err(TargetError::Invalid("the pool has no group for this layout".into()))),
    };
    let mut in_flight: FuturesUnordered<_> = pending.iter().cloned().map(put).collect();
    let began = Instant::now();
    let mut limit = HEDGE_AFTER;
    let mut errors = Vec::new();
    loop {
        match tokio::time::timeout(limit, in_flight.next()).await {
            Ok(None) => return errors,
            Ok(Some((_, Err(error)))) => errors.push(error),
            Ok(Some((stored, Ok(())))) => {
                pending.retain(|(index, _)| *index != stored);
                limit = HEDGE_AFTER.max(began.elapsed() * 4);
            }
            Err(_) if may_detour && pending.len() <= blob.layout.protection.parity().into() => {
                pending.iter().filter_map(|(index, _)| target(*index)).for_each(|late| pool.suspect(late));
                if pool.choose_groups(&pool.view(), blob.layout.protection, 1).1 == 0 {
                    return vec![TargetError::Unavailable("it is slow".into())];
                }
            }
            Err(_) => {}
        }
    }
}
