//! Rewriting the parts of a file that were written in many small pieces, so that they stay fast to read
//! and the blobs that they pinned can go. The commit applies only if the range has not changed meanwhile.
//!
//! What a mount rewrites by itself is in proportion to what it wrote. It merges only runs of small extents, and leaves
//! the larger extents between them in place. It leaves a window alone while whole blocks of it are being overwritten,
//! since the rewrite would soon be dead too. Appends are never overwritten, so they are merged as they come, which
//! keeps short the map that each `open` of a log fetches.

use std::{
    collections::BTreeSet,
    ops::Range,
    sync::{Arc, Weak},
    time::Duration,
};

use millrace_core::{
    blob::MAX_STRIPES,
    bundle,
    checksum::BLOCK_BYTES,
    ids::{BlobId, InodeId},
    layout::Layout,
};
use millrace_protocol::{
    inode::{Attr, Extent},
    metadata::{Commit, Mutation, PAGE_EXTENTS, Page, Piece, Query},
};
use millrace_telemetry::metrics::Counter;
use tokio::time::Instant;

use super::{
    Context, FileSystem,
    commit::{BlobFate, MOVED, discard},
    extents::{extents_within, fetch, runs},
    state::{FileWindow, Fragments},
};
use crate::{
    blob::{
        draft::Draft,
        writer::{BlobWriter, Sealed},
    },
    error::Result,
    session::Session,
};

/// Files are looked at in aligned windows of this size.
const WINDOW_BYTES: u64 = 4 << 20;
/// A window is rewritten when that would save this many extents.
const WORTHWHILE_EXTENTS: usize = 16;
/// The most that is kept in memory to be rewritten as one blob.
const RELOCATED_BYTES: u64 = 32 << 20;
const MAX_NOTED_WINDOWS: usize = 65_536;
/// A longer extent is not merged, so this is about the most that is written to save one.
const FRAGMENT_BYTES: u64 = 32 << 10;
/// A shorter run of fragments is not merged.
const MIN_RUN_EXTENTS: usize = 4;
/// A window is looked at when it has not been written for this long, or has reached this urgency.
const QUIET: Duration = Duration::from_secs(2);
const URGENT: u32 = 1024;
/// What a piece at the end of its file adds to the urgency. Any other adds one, if it is less than a block.
const APPEND_URGENCY: u32 = 32;
/// A rewrite's cells are no smaller than this, and each of its shards is taken to cost half as much besides its bytes.
const LEAST_CELL_BYTES: u32 = 128 << 10;
const INTERVAL: Duration = Duration::from_millis(250);

static COMPACTED: Counter<0> = Counter::new("client_compacted_bytes", "Bytes rewritten by compaction", []);

/// The extents that are worth merging with their neighbours.
fn fragments(extents: &[Extent]) -> Vec<Extent> {
    let merge = |a: &Extent, b: &Extent| a.end() == b.offset && a.len.max(b.len) <= FRAGMENT_BYTES;
    extents.chunk_by(merge).filter(|run| run.len() >= MIN_RUN_EXTENTS).flatten().copied().collect()
}

/// The layout that stores `len` bytes most cheaply. Much less than a stripe takes smaller cells, or its parity could be
/// larger than it is, and it would have to be written once more.
fn fitted(layout: Layout, len: u64) -> Layout {
    let halved = |layout: &Layout| {
        let may_halve = layout.cell_bytes > LEAST_CELL_BYTES && len < 2 * layout.stripe_bytes();
        may_halve.then_some(Layout { cell_bytes: layout.cell_bytes / 2, ..*layout })
    };
    let cost = |layout: &Layout| bundle::cost(*layout, len, u64::from(LEAST_CELL_BYTES / 2));
    std::iter::successors(Some(layout), halved).min_by_key(cost).unwrap_or(layout)
}

impl FileSystem {
    /// Notes the windows into which a commit has put small pieces.
    pub(super) fn note_fragments(&self, attr: &Attr, pieces: &[Piece]) {
        if attr.extents <= WORTHWHILE_EXTENTS as u64 || attr.ownership.exists() {
            return;
        }
        let written = Instant::now();
        let mut table = self.table.lock();
        for Piece { extent, append } in pieces.iter().filter(|piece| piece.extent.len <= FRAGMENT_BYTES) {
            let start = if *append { attr.size.saturating_sub(extent.len) } else { extent.offset };
            let window = FileWindow { inode: attr.id, index: start / WINDOW_BYTES };
            if table.fragmented.len() >= MAX_NOTED_WINDOWS && !table.fragmented.contains_key(&window) {
                continue;
            }
            let is_last = start + extent.len == attr.size;
            let urgency = if is_last { APPEND_URGENCY } else { u32::from(extent.len < BLOCK_BYTES.into()) };
            let noted = table.fragmented.entry(window).or_insert(Fragments { written, urgency: 0 });
            *noted = Fragments { written, urgency: noted.urgency.saturating_add(urgency) };
        }
    }

    /// Compacts every window noted so far.
    pub async fn compact(self: &Arc<Self>) {
        let windows = std::mem::take(&mut self.table.lock().fragmented);
        self.compact_windows(windows.into_keys().collect()).await;
    }

    /// Compacts the windows that have gone quiet, or that cannot wait for that.
    async fn compact_due(&self) {
        let is_due = |_: &FileWindow, noted: &mut Fragments| {
            noted.written.elapsed() >= QUIET || noted.urgency >= URGENT
        };
        let due = self.table.lock().fragmented.extract_if(.., is_due).map(|(window, _)| window).collect();
        self.compact_windows(due).await;
    }

    async fn compact_windows(&self, windows: Vec<FileWindow>) {
        for FileWindow { inode, index } in windows {
            let mut start = index * WINDOW_BYTES;
            let end = (index + 1) * WINDOW_BYTES;
            while start < end {
                start = self.compact_page(inode, start, end).await.unwrap_or_else(|error| {
                    tracing::debug!(%inode, %error, "left a range as it is");
                    end
                });
            }
        }
    }

    /// Looks at one page of extents, and returns where to go on from.
    async fn compact_page(&self, inode: InodeId, start: u64, end: u64) -> Result<u64> {
        let session = self.session().await?;
        let page: Page =
            session.query_now(&mut Context::default(), Query::Map { inode, offset: start }).await?;
        let old = fragments(&Vec::from_iter(extents_within(&page, start, end)));
        let runs = runs(&old);
        if old.len() - runs.len() < WORTHWHILE_EXTENTS || page.attr.links == 0 {
            return Ok(page.end);
        }
        if !self.restripe(&session, &page, old).await? {
            return Ok(end);
        }
        COMPACTED.with([]).inc_by(runs.iter().map(|run| run.end - run.start).sum());
        // What was just written may merge with the next page's extents.
        let may_merge = runs.last().is_some_and(|run| run.end - run.start <= FRAGMENT_BYTES);
        Ok(if page.end < end && may_merge { start } else { page.end })
    }

    /// Rewrites all that the file has of these blobs, into as few as it can. Returns whether all of it moved.
    pub async fn relocate(&self, inode: InodeId, blobs: &BTreeSet<BlobId>) -> Result<bool> {
        let session = self.session().await?;
        let mut offset = 0;
        let mut is_done = true;
        while let Some(page) = self.gather(&session, inode, offset, blobs).await? {
            offset = page.end;
            let bytes = page.extents.iter().map(|extent| extent.len).sum();
            match self.restripe(&session, &page, page.extents.clone()).await {
                Ok(true) => _ = COMPACTED.with([]).inc_by(bytes),
                Ok(false) => return Ok(false),
                Err(error) if error == MOVED || error.errno() == libc::EAGAIN => is_done = false,
                Err(error) => return Err(error),
            }
        }
        Ok(is_done)
    }

    /// As many of these blobs' extents, from `offset` on, as one rewrite takes: a page that leaves all others out.
    async fn gather(
        &self,
        session: &Arc<Session>,
        inode: InodeId,
        mut offset: u64,
        blobs: &BTreeSet<BlobId>,
    ) -> Result<Option<Page>> {
        let mut gathered: Option<Page> = None;
        let mut bytes = 0;
        while offset < u64::MAX {
            let page: Page = session.query_now(&mut Context::default(), Query::Map { inode, offset }).await?;
            let stripe_bytes = session.volume.spec.striped(page.attr.striping).0.stripe_bytes();
            let most = stripe_bytes * (RELOCATED_BYTES / stripe_bytes).clamp(1, MAX_STRIPES.into());
            for extent in
                extents_within(&page, offset, u64::MAX).filter(|extent| blobs.contains(&extent.blob))
            {
                let extent = Extent { len: extent.len.min(most.saturating_sub(bytes)), ..extent };
                let into = gathered.get_or_insert_with(|| Page {
                    attr: page.attr,
                    extents: Vec::new(),
                    blobs: Vec::new(),
                    end: 0,
                });
                if extent.len == 0 || into.extents.len() == PAGE_EXTENTS {
                    return Ok(gathered);
                }
                if into.blobs.iter().all(|known| known.id != extent.blob) {
                    into.blobs.extend(page.blobs.iter().find(|blob| blob.id == extent.blob).cloned());
                }
                into.extents.push(extent);
                into.end = extent.end();
                bytes += extent.len;
            }
            offset = page.end;
        }
        Ok(gathered)
    }

    /// Writes some extents of a page again, as one blob of the pool. Returns false if it could not be stored whole.
    pub(super) async fn restripe(
        &self,
        session: &Arc<Session>,
        page: &Page,
        old: Vec<Extent>,
    ) -> Result<bool> {
        let (layout, group_count) = session.volume.spec.striped(page.attr.striping);
        if self.pool.narrowed(layout).is_some() {
            return Ok(false);
        }
        let len: u64 = old.iter().map(|extent| extent.len).sum();
        // A small file stays on one drive, and is bundled later.
        let layout = if bundle::is_small(layout, page.attr.size) { layout } else { fitted(layout, len) };
        let mut share = self.pool.write_budget.take(len as usize).await;
        let mut contents = Vec::new();
        for Range { start, end } in runs(&old) {
            contents.push((start, fetch(&self.pool, page, start, end).await?.concat()));
        }

        let mut writer = BlobWriter::new(self.pool.clone(), session.blob_ids.clone(), layout, group_count);
        let pieces = contents
            .into_iter()
            .map(|(start, bytes)| Piece { extent: writer.append(start, &bytes, &mut share), append: false });
        let pieces: Vec<Piece> = pieces.collect();
        let Sealed { blobs, pieces } = writer.seal(pieces).await;
        // Never trade a whole copy for one with a shard missing, or for a narrower one.
        let is_whole = blobs.iter().all(|draft| draft.missing.is_empty() && draft.blob.layout == layout);
        let pieces = match pieces {
            Ok(pieces) if is_whole => pieces,
            Ok(_) | Err(_) => Vec::new(),
        };

        let inode = page.attr.id;
        let rewritten = !pieces.is_empty();
        let commit = Commit {
            inode,
            blobs: blobs.iter().map(Draft::written).collect(),
            pieces,
            ownership: None,
            replaces: Some(old),
            unchanged_since: None,
        };
        let committed = session.mutate::<Attr>(&mut Context::default(), Mutation::Commit(commit)).await;
        if BlobFate::after(&committed) == BlobFate::Discard {
            discard(session, inode, &blobs).await;
        }
        committed.and(Ok(rewritten))
    }
}

/// Compacts in the background, for as long as the mount lasts.
pub async fn run(fs: Weak<FileSystem>) {
    loop {
        tokio::time::sleep(INTERVAL).await;
        let Some(fs) = fs.upgrade() else { return };
        fs.compact_due().await;
    }
}
