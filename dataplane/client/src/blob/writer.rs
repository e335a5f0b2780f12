//! Writing a blob.
//!
//! Bytes are appended to the cells of the current stripe. Each stripe leaves in a task of its own as soon as it is
//! full, while the next is being filled, so the caller never waits for a drive. What bounds memory is the pool's write
//! budget: the caller brings a share of it with its bytes, and a stripe gives its part back once it is stored.
//!
//! The blob's groups are chosen when it is begun. A stripe that meets a failing or slow drive does not hold up the
//! rest: it may make a *detour*, and be stored as a blob of its own. [`stripe_writer`](super::stripe_writer) has the
//! rules. The caller learns of that only from [`BlobWriter::seal`], which points the affected pieces at the detours.
//!
//! Nothing is overwritten, and nothing here is visible to a reader until the caller commits it. Sealing lists every
//! blob that shards were sent for, even those that failed, so that the commit can have the unused ones deleted.
//!
//! The cost of never waiting to fill a stripe is space: a blob's last stripe is as short as its bytes, but has all of
//! its parity.

use std::sync::{Arc, atomic::Ordering};

use millrace_core::{
    blob::{Blob, Encoding, Location, MAX_BLOB_BYTES, MAX_STRIPES},
    budget::Share,
    buffer::Buffer,
    ids::BlobId,
    layout::Layout,
};
use millrace_protocol::{inode::Extent, metadata::Piece, view::PoolView};
use tokio::task::JoinHandle;

use super::{
    draft::{BlobIds, Draft},
    stripe_writer::{StoredStripe, StripeContext, StripeWriter},
};
use crate::{error::Result, pool::PoolClient};

/// A blob that is being filled.
pub struct BlobWriter {
    context: Arc<StripeContext>,
    blob: Blob,
    view: Arc<PoolView>,
    /// The cells of the stripe that is being filled.
    cells: Vec<Buffer>,
    /// That stripe's part of the write budget.
    share: Option<Share>,
    /// More of the budget, for the empty part of the stripe's first cell.
    slack: Option<Share>,
    /// The tasks that store the earlier stripes, in order.
    stripes: Vec<JoinHandle<StoredStripe>>,
}

/// What a writer has stored, ready to be committed.
pub struct Sealed {
    /// The detours, and then the main blob. They must be committed even after a failure, with no pieces, so that their
    /// shards are deleted.
    pub blobs: Vec<Draft>,
    /// Where the bytes are, or why some of them were not stored.
    pub pieces: Result<Vec<Piece>>,
}

impl BlobWriter {
    /// Begins a blob whose stripes rotate over at most `group_count` groups.
    pub fn new(pool: Arc<PoolClient>, ids: Arc<BlobIds>, layout: Layout, group_count: u8) -> Self {
        let view = pool.view();
        let groups = pool.choose_groups(&view, layout.protection, group_count.into()).groups;
        let blob = Blob {
            id: ids.next(),
            len: 0,
            encoding: Encoding::ReedSolomonV1,
            layout,
            location: Location::Groups(groups),
            abandoned: Vec::new(),
            is_banded: false,
        };
        let context = Arc::new(StripeContext::new(pool, ids));
        Self { context, blob, view, cells: Vec::new(), share: None, slack: None, stripes: Vec::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.blob.len == 0
    }

    pub fn len(&self) -> u64 {
        self.blob.len
    }

    /// How many stripes the blob would have after taking this many more bytes, or as many as fit.
    pub fn stripes_with(&self, bytes: usize) -> usize {
        (self.blob.len + self.room().min(bytes as u64)).div_ceil(self.blob.layout.stripe_bytes()) as usize
    }

    /// Whether the blob had better end, and the next choose its groups afresh.
    pub fn has_many_detours(&self) -> bool {
        self.context.has_many_detours()
    }

    /// How many more bytes the blob can take.
    pub fn room(&self) -> u64 {
        let stripe_bytes = self.blob.layout.stripe_bytes();
        (MAX_BLOB_BYTES / stripe_bytes).min(MAX_STRIPES.into()) * stripe_bytes - self.blob.len
    }

    /// How many more bytes will fill the current stripe.
    pub fn room_in_stripe(&self) -> u64 {
        self.blob.layout.stripe_bytes() - self.blob.len % self.blob.layout.stripe_bytes()
    }

    /// Whether every byte so far is on its way to the drives.
    pub fn at_stripe_end(&self) -> bool {
        self.cells.is_empty()
    }

    /// All of the blob's bytes, if they are within its first cell and have not been sent.
    pub fn unsent(&self) -> Option<&[u8]> {
        match &self.cells[..] {
            [only] if self.stripes.is_empty() => Some(only),
            _ => None,
        }
    }

    /// Adds bytes, which must fit, and says where they are for a file that has them at `offset`. Their
    /// part of `share` is kept until they are stored.
    pub fn append(&mut self, offset: u64, mut bytes: &[u8], share: &mut Share) -> Extent {
        let extent = self.next_extent(offset, bytes.len());
        let cell_bytes = self.blob.layout.cell_bytes as usize;
        while !bytes.is_empty() {
            let filled = self.blob.len as usize % cell_bytes;
            if filled == 0 {
                self.begin_cell();
            }
            let part = bytes.split_off(..bytes.len().min(cell_bytes - filled)).unwrap_or_default();
            self.cells.last_mut().expect("just ensured").append(part);
            self.note_added(part.len(), share);
        }
        extent
    }

    /// Whether a buffer of this length would be exactly the next cell.
    pub fn takes_as_cell(&self, len: usize) -> bool {
        let cell_bytes = u64::from(self.blob.layout.cell_bytes);
        len as u64 == cell_bytes && self.blob.len.is_multiple_of(cell_bytes)
    }

    /// Does what [`append`](Self::append) does, with no copy, for a buffer that it [takes](Self::takes_as_cell).
    pub fn append_cell(&mut self, offset: u64, cell: Buffer, share: &mut Share) -> Extent {
        assert!(self.takes_as_cell(cell.len()));
        let extent = self.next_extent(offset, cell.len());
        self.cells.push(cell);
        self.note_added(extent.len as usize, share);
        extent
    }

    fn next_extent(&self, offset: u64, len: usize) -> Extent {
        Extent { offset, len: len as u64, blob: self.blob.id, blob_offset: self.blob.len }
    }

    /// A cell that starts small and grows costs copies. It gets its full size at once only if the budget covers that, by
    /// the stripe's earlier cells or by itself. However many files are open, memory is then at most twice the budget.
    fn begin_cell(&mut self) {
        let cell_bytes = self.blob.layout.cell_bytes as usize;
        if self.cells.is_empty() && self.blob.len > 0 {
            self.slack = self.context.pool.write_budget.try_take(cell_bytes);
        }
        let is_covered = !self.cells.is_empty() || self.slack.is_some();
        let mut cell = Buffer::new(if is_covered { cell_bytes } else { 0 });
        cell.set_len(0);
        self.cells.push(cell);
    }

    /// Accounts for bytes that have been put into the last cell, and sends the stripe if they fill it.
    fn note_added(&mut self, len: usize, share: &mut Share) {
        self.blob.len += len as u64;
        match (&mut self.share, share.split(len)) {
            (Some(kept), Some(more)) => kept.merge(more),
            (none @ None, more) => *none = more,
            (Some(_), None) => {}
        }
        if self.blob.len.is_multiple_of(self.blob.layout.cell_bytes.into()) {
            self.slack = None;
        }
        if self.blob.len.is_multiple_of(self.blob.layout.stripe_bytes()) {
            self.dispatch();
        }
    }

    /// Starts to store the current stripe.
    fn dispatch(&mut self) {
        debug_assert!((1..=self.blob.layout.protection.data().into()).contains(&self.cells.len()));
        let context = self.context.clone();
        let draft = Draft::new(self.blob.clone(), self.view.clone());
        let cells = std::mem::take(&mut self.cells);
        let share = self.share.take();
        self.slack = None;

        context.pool.stripes_in_flight.fetch_add(1, Ordering::Relaxed);
        self.stripes.push(tokio::spawn(async move {
            let stored = StripeWriter::new(&context, draft, cells).store().await;
            context.pool.stripes_in_flight.fetch_sub(1, Ordering::Relaxed);
            drop(share);
            stored
        }));
    }

    /// Ends the blob. The last stripe is sent now, whether or not the future is polled.
    pub fn seal(mut self, pieces: Vec<Piece>) -> impl Future<Output = Sealed> {
        if !self.cells.is_empty() {
            self.dispatch();
        }
        self.await_stripes(pieces)
    }

    /// Waits for every stripe, and redirects the pieces of any that made a detour.
    async fn await_stripes(mut self, pieces: Vec<Piece>) -> Sealed {
        let used = self.blob.groups().iter().take(self.blob.stripe_count() as usize);
        self.blob.location = Location::Groups(used.copied().collect());
        let mut main = Draft::new(self.blob, self.view);

        let mut blobs = Vec::new();
        let mut pieces = Ok(pieces);
        for (stripe, task) in (0..).zip(self.stripes) {
            let StoredStripe { mut detours, failed_detours, missing } =
                task.await.unwrap_or_else(StoredStripe::crashed);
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
            blobs.extend(failed_detours);
        }
        blobs.push(main);
        Sealed { blobs, pieces }
    }
}

/// Points at `detour` the parts of the pieces that lie in one stripe of `main`. A piece may become up to three.
fn redirect(pieces: Vec<Piece>, main: &Blob, stripe: u32, detour: BlobId) -> Vec<Piece> {
    let start = u64::from(stripe) * main.layout.stripe_bytes();
    let split = |piece: Piece| {
        let extent = piece.extent;
        if extent.blob != main.id {
            return vec![piece];
        }

        let offset_in_file = |in_blob: u64| extent.offset + in_blob.saturating_sub(extent.blob_offset);
        let from = offset_in_file(start);
        let to = offset_in_file(start + main.layout.stripe_bytes());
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
