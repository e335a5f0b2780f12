//! Writing a blob. Each stripe leaves as soon as it is full, while the next is being filled.
//!
//! A stripe that meets a failing drive makes a *detour*: it is stored as a blob of its own on a healthy
//! group. With no such group, it may go without one shard, which is queued for repair; otherwise it waits.

use std::sync::{
    Arc,
    atomic::{AtomicU64, AtomicUsize, Ordering},
};

use futures::future::join_all;
use millrace_core::{
    blob::{Blob, Encoding, Location, MAX_BLOB_BYTES, MAX_STRIPES},
    buffer::{Buffer, Share},
    codec,
    ids::{BlobId, ShardId},
    layout::Layout,
};
use millrace_meta::{
    inode::Extent,
    protocol::{MAX_BLOBS, Piece, Written},
};
use millrace_target::protocol::Error as TargetError;
use tokio::task::JoinHandle;

use crate::{
    backoff::Backoff,
    error::{Error, Result},
    pool::Pool,
};

/// The blob ids of one lease.
pub struct BlobIds {
    pub first: BlobId,
    pub used: AtomicU64,
}

impl BlobIds {
    fn next(&self) -> BlobId {
        BlobId { serial: self.used.fetch_add(1, Ordering::Relaxed), ..self.first }
    }
}

struct Shared {
    pool: Arc<Pool>,
    ids: Arc<BlobIds>,
    detours: AtomicUsize,
}

struct Stored {
    /// Every detour tried. If there are any, the last one holds the stripe.
    detours: Vec<Blob>,
    missing: Result<Vec<ShardId>>,
}

pub struct BlobWriter {
    shared: Arc<Shared>,
    blob: Blob,
    cells: Vec<Buffer>,
    share: Option<Share>,
    stripes: Vec<JoinHandle<Stored>>,
}

/// `blobs` must be committed even after a failure, with no pieces, so that their shards are deleted.
pub struct Sealed {
    pub blobs: Vec<Written>,
    pub pieces: Result<Vec<Piece>>,
}

impl BlobWriter {
    pub fn new(pool: Arc<Pool>, ids: Arc<BlobIds>, (layout, stripe_count): (Layout, u8)) -> Self {
        let location = Location::Groups(pool.choose_groups(layout.protection, stripe_count.into()).0);
        let blob = Blob {
            id: ids.next(),
            len: 0,
            encoding: Encoding::ReedSolomonV1,
            layout,
            location,
            abandoned: Vec::new(),
        };
        let shared = Arc::new(Shared { pool, ids, detours: AtomicUsize::new(0) });
        Self { shared, blob, cells: Vec::new(), share: None, stripes: Vec::new() }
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
        let (shared, blob) = (self.shared.clone(), self.blob.clone());
        let (cells, share) = (std::mem::take(&mut self.cells), self.share.take());
        shared.pool.stripes_in_flight.fetch_add(1, Ordering::Relaxed);
        self.stripes.push(tokio::spawn(async move {
            let stored = store(&shared, blob, cells).await;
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
            let mut main = Written { blob: self.blob, missing: Vec::new() };
            let (mut blobs, mut pieces) = (Vec::new(), Ok(pieces));
            for (stripe, task) in (0..).zip(self.stripes) {
                let crashed = |error: tokio::task::JoinError| Stored {
                    detours: Vec::new(),
                    missing: Err(Error::Unwritable(error.to_string())),
                };
                let Stored { detours, missing } = task.await.unwrap_or_else(crashed);
                let mut detours: Vec<Written> =
                    detours.into_iter().map(|blob| Written { blob, missing: Vec::new() }).collect();
                match (missing, detours.last_mut()) {
                    (Err(error), _) => pieces = pieces.and(Err(error)),
                    (Ok(missing), None) => main.missing.extend(missing),
                    (Ok(missing), Some(detour)) => {
                        detour.missing = missing;
                        main.blob.abandoned.push(stripe);
                        pieces = pieces.map(|pieces| redirect(pieces, &main.blob, stripe, detour.blob.id));
                    }
                }
                blobs.extend(detours);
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

/// Stores the last stripe of `blob`.
async fn store(
    Shared { pool, ids, detours: detour_count }: &Shared,
    mut blob: Blob,
    cells: Vec<Buffer>,
) -> Stored {
    let protection = blob.layout.protection;
    let stripe_len = cells.iter().map(|cell| cell.len() as u64).sum();
    let cell = |index: u8| (index, cells.get(usize::from(index)).map_or(&[][..], |cell| cell));
    let sources: Vec<(u8, &[u8])> = (0..protection.data()).map(cell).collect();
    let parity = (protection.data()..protection.width())
        .map(|index| (index, codec::derive(protection, &sources, index, cells[0].len())));
    let parity: Vec<(u8, Buffer)> = parity.collect();
    let shards: Vec<(u8, Arc<Buffer>)> =
        (0..).zip(cells).chain(parity).map(|(index, bytes)| (index, Arc::new(bytes))).collect();

    let (mut stripe, mut pending, mut detours) = (blob.stripe_count() - 1, shards.clone(), Vec::new());
    let (mut backoff, mut retried) = (Backoff::new(pool.metadata.patience), false);
    let missing = loop {
        let view = pool.view();
        let target = |index| blob.target(&view.map, stripe, index);
        let put = async |(index, bytes): &(u8, Arc<Buffer>)| match target(*index) {
            Some(target) => {
                pool.put(target, blob.shard(stripe, *index), blob.layout.cell_bytes, bytes.clone()).await
            }
            None => Err(TargetError::Invalid("the pool has no group for this layout".into())),
        };
        let outcomes = join_all(pending.iter().map(put)).await;
        let errors: Vec<TargetError>;
        (pending, errors) = pending
            .into_iter()
            .zip(outcomes)
            .filter_map(|(shard, outcome)| Some((shard, outcome.err()?)))
            .unzip();
        let Some(error) = errors.first() else { break Ok(Vec::new()) };

        if let (groups, 0) = pool.choose_groups(protection, 1)
            && !groups.is_empty()
            && detours.len() < 4
            && detour_count.fetch_add(1, Ordering::Relaxed) < MAX_BLOBS - 1
        {
            blob = Blob { id: ids.next(), len: stripe_len, location: Location::Groups(groups), ..blob };
            detours.push(blob.clone());
            (stripe, pending) = (0, shards.clone());
            continue;
        }
        // Going on without a full drive would fill the rest and leave repair nowhere to write.
        if errors.contains(&TargetError::Full) {
            break Err(Error::from_errno(libc::ENOSPC));
        }
        let known_down = pending
            .iter()
            .all(|(index, _)| target(*index).is_some_and(|target| view.served(target).is_none()));
        if pending.len() <= protection.write_slack().into() && (retried || known_down) {
            break Ok(pending.iter().map(|(index, _)| blob.shard(stripe, *index)).collect());
        }
        let fresh = match pool.refresh().await {
            Ok(fresh) => fresh,
            Err(error) => break Err(error),
        };
        let lost = pending
            .iter()
            .filter(|(index, _)| target(*index).is_none_or(|target| fresh.is_lost(target)))
            .count();
        if lost > protection.write_slack().into() || !backoff.wait().await {
            let count = pending.len();
            break Err(Error::Unwritable(format!(
                "a {protection} stripe safely: {count} of its drives failed ({error})"
            )));
        }
        retried = true;
    };
    Stored { detours, missing }
}
