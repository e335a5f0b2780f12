//! Reading a backup's table, and adding a segment to it.
//!
//! A segment is merged into the one beneath it once it is half as large. A table therefore has few segments, and a row
//! is rewritten only a few times however many backups follow.

use std::{
    collections::{BTreeMap, VecDeque},
    num::NonZeroUsize,
    sync::Arc,
};

use anyhow::Result;
use futures::{StreamExt, TryStreamExt, stream};
use lru::LruCache;
use millrace_core::record;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::{
    head::{Page, Segment},
    packs::PackWriter,
    repository::Opened,
    rows::{Key, NodeId, Part, Row, Span},
};

const PAGE_BYTES: usize = 64 << 10;
const CACHED_PAGES: NonZeroUsize = NonZeroUsize::new(1024).expect("not zero");
const PAGES_IN_FLIGHT: usize = 16;

/// A row, or that an earlier segment's row has gone.
type Change = (Key, Option<Row>);
pub type Changes = BTreeMap<Key, Option<Row>>;
/// One node's rows.
pub type Rows = BTreeMap<Part, Row>;
type CachedPage = Arc<OnceCell<Vec<Change>>>;

/// The table of a backup that is in the bucket.
pub struct Table {
    backup: Opened,
    pages: Mutex<LruCache<Span, CachedPage>>,
}

fn apply(rows: &mut Rows, part: Part, row: Option<Row>) {
    match row {
        Some(row) => rows.insert(part, row),
        None => rows.remove(&part),
    };
}

impl Table {
    pub fn new(backup: Opened) -> Self {
        Self { backup, pages: LruCache::new(CACHED_PAGES).into() }
    }

    async fn fetch(&self, span: Span) -> Result<Vec<Change>> {
        Ok(record::decode(&self.backup.read(span).await?)?)
    }

    pub async fn rows_of(&self, node: NodeId) -> Result<Rows> {
        let mut rows = Rows::new();
        for Segment { pages } in &self.backup.head.segments {
            let from = pages.partition_point(|page| page.last_node < node);
            for page in pages[from..].iter().take_while(|page| page.first_node <= node) {
                let cached = self.pages.lock().get_or_insert(page.span, Arc::default).clone();
                let changes = cached.get_or_try_init(|| self.fetch(page.span)).await?;
                let from = changes.partition_point(|(key, _)| key.node < node);
                for (key, row) in changes[from..].iter().take_while(|(key, _)| key.node == node) {
                    apply(&mut rows, key.part.clone(), row.clone());
                }
            }
        }
        Ok(rows)
    }

    /// Shows `take` every change, the oldest segment's first.
    pub async fn scan(&self, mut take: impl FnMut(Key, Option<Row>)) -> Result<()> {
        let spans = Vec::from_iter(
            self.backup.head.segments.iter().flat_map(|segment| &segment.pages).map(|page| page.span),
        );
        let mut pages = stream::iter(spans).map(|span| self.fetch(span)).buffered(PAGES_IN_FLIGHT);
        while let Some(changes) = pages.try_next().await? {
            for (key, row) in changes {
                take(key, row);
            }
        }
        Ok(())
    }
}

/// Writes changes, which must come in order, as a segment.
#[derive(Default)]
struct SegmentWriter {
    segment: Segment,
    page: Vec<Change>,
    page_bytes: usize,
}

impl SegmentWriter {
    async fn push(&mut self, packs: &mut PackWriter, change: Change) -> Result<()> {
        self.page_bytes += record::stored(&change).len();
        self.page.push(change);
        if self.page_bytes >= PAGE_BYTES { self.end_page(packs).await } else { Ok(()) }
    }

    async fn end_page(&mut self, packs: &mut PackWriter) -> Result<()> {
        let page = std::mem::take(&mut self.page);
        self.page_bytes = 0;
        if let Some((first, last)) = page.first().zip(page.last()) {
            let span = packs.append(&[record::stored(&page)]).await?;
            packs.retain(span);
            self.segment.pages.push(Page { first_node: first.0.node, last_node: last.0.node, span });
        }
        Ok(())
    }

    async fn finish(mut self, packs: &mut PackWriter) -> Result<Segment> {
        self.end_page(packs).await?;
        packs.flush().await?;
        Ok(self.segment)
    }
}

/// Reads a segment that is being merged, and gives up each page.
struct SegmentReader {
    pages: VecDeque<Page>,
    changes: VecDeque<Change>,
}

impl SegmentReader {
    fn new(segment: Segment) -> Self {
        Self { pages: segment.pages.into(), changes: VecDeque::new() }
    }

    async fn next_key(&mut self, packs: &mut PackWriter) -> Result<Option<Key>> {
        if self.changes.is_empty() {
            let spans = Vec::from_iter(
                self.pages.drain(..self.pages.len().min(PAGES_IN_FLIGHT)).map(|page| page.span),
            );
            let read = |span: &Span| packs.repository.read(&packs.master, packs.packs[&span.pack].len, *span);
            let pages = futures::future::try_join_all(spans.iter().map(read)).await?;
            for (span, page) in spans.into_iter().zip(pages) {
                self.changes.extend(record::decode::<Vec<Change>>(&page)?);
                packs.release(span);
            }
        }
        Ok(self.changes.front().map(|(key, _)| key.clone()))
    }
}

/// With nothing beneath it, the result need not say what has gone.
async fn merge(packs: &mut PackWriter, older: Segment, newer: Segment, is_lowest: bool) -> Result<Segment> {
    let mut older = SegmentReader::new(older);
    let mut newer = SegmentReader::new(newer);
    let mut merged = SegmentWriter::default();
    loop {
        let change = match (older.next_key(packs).await?, newer.next_key(packs).await?) {
            (None, None) => return merged.finish(packs).await,
            (Some(old), Some(new)) if old == new => older.changes.pop_front().and(newer.changes.pop_front()),
            (Some(old), new) if new.as_ref().is_none_or(|new| old < *new) => older.changes.pop_front(),
            _ => newer.changes.pop_front(),
        };
        if let Some(change) = change.filter(|(_, row)| row.is_some() || !is_lowest) {
            merged.push(packs, change).await?;
        }
    }
}

/// Adds a segment to a table, and returns once all that the table needs is in the bucket.
pub async fn extend(segments: &mut Vec<Segment>, packs: &mut PackWriter, changes: Changes) -> Result<()> {
    // Pages and files' bytes go out of use at different times, and so share no pack.
    packs.flush().await?;
    let mut writer = SegmentWriter::default();
    for change in changes {
        writer.push(packs, change).await?;
    }
    let mut top = writer.finish(packs).await?;
    while let Some(older) = segments.pop_if(|older| 2 * top.bytes() >= older.bytes()) {
        top = merge(packs, older, top, segments.is_empty()).await?;
    }
    segments.extend((!top.pages.is_empty()).then_some(top));
    Ok(())
}
