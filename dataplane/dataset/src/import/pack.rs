//! Doing one part of a plan: many ranges are fetched at once, and packed in order.

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use ring::digest::{self, SHA256};
use tokio::sync::Semaphore;
use tokio_util::task::AbortOnDropHandle;

use super::{Site, done_name};
use crate::{
    manifest::{Object, PIECE_BYTES, Piece, Place},
    source::{Range, Source},
    store::{Packs, pack_name},
};

pub const RANGE_BYTES: u64 = 8 << 20;
/// What one part may have fetched and not yet packed.
const WINDOW_BYTES: u32 = 24 << 20;
const CONCURRENT_FETCHES: usize = 16;

/// Smaller files are packed, which costs the engine less than sharing them would.
const SHARED_FROM_BYTES: u64 = 1 << 20;

/// A range of the piece with this index.
type Span = (usize, u64, u64);

pub fn check_sha256(object: &Object, found: digest::Context) -> Result<()> {
    let found = found.finish();
    ensure!(
        object.sha256.as_ref().is_none_or(|expected| expected[..] == *found.as_ref()),
        "{:?} has the SHA-256 {}, which is not what was expected: check the file, and its sha256 in spec.source",
        object.name(),
        hex::encode(found)
    );
    Ok(())
}

/// Groups the ranges to be fetched, so that a source that is cheap to read is not paid for by the file.
fn fetches(pieces: &[Piece], most: usize) -> Vec<Vec<Span>> {
    let mut fetches: Vec<Vec<Span>> = Vec::new();
    let mut bytes = 0;
    for (index, piece) in pieces.iter().enumerate().filter(|(_, piece)| piece.is_to_do()) {
        for offset in (0..piece.len()).step_by(RANGE_BYTES as usize) {
            let len = (piece.len() - offset).min(RANGE_BYTES);
            bytes += len;
            match fetches.last_mut() {
                Some(last)
                    if last.len() < most && bytes <= 1 << 20 && pieces[last[0].0].repack == piece.repack =>
                {
                    last.push((index, offset, len))
                }
                _ => {
                    fetches.push(vec![(index, offset, len)]);
                    bytes = len;
                }
            }
        }
    }
    fetches
}

/// Also returns the version of the file in the pool that has these very bytes, if there is one.
async fn fetch(
    source: &dyn Source,
    packs: &Packs,
    snapshot: Option<&str>,
    pieces: &[Piece],
    spans: &[Span],
) -> Result<(Vec<Bytes>, Option<String>)> {
    let mut ranges = Vec::new();
    let mut moved = Vec::new();
    for &(index, offset, len) in spans {
        match &pieces[index] {
            // An import may not read the blobs that it has borrowed.
            Piece { place: Some(old), .. } if source.as_directory().is_none() => moved
                .push(packs.read(old.pack, old.offset + offset, len as u32, false).await?.concat().into()),
            Piece { object, number, .. } => {
                ranges.push(Range { object, snapshot, offset: number * PIECE_BYTES + offset, len })
            }
        }
    }
    if ranges.is_empty() {
        return Ok((moved, None));
    }
    let version = async || match (source.as_directory(), &ranges[..]) {
        (Some(directory), [range]) if range.object.size >= SHARED_FROM_BYTES => {
            directory.version_in_pool(range.object).await
        }
        _ => None,
    };
    let before = version().await;
    let read = source.read_all(&ranges).await?;
    let is_unchanged = before.is_some() && before == version().await;
    Ok((read, before.filter(|_| is_unchanged)))
}

pub async fn pack(source: &Arc<dyn Source>, site: &Site, part: usize) -> Result<()> {
    let mut page = site.plan.page(part).await?;
    let planned: Arc<[Piece]> = page.pieces.clone().into();
    let window = Arc::new(Semaphore::new(WINDOW_BYTES as usize));
    let admit = async |spans: Vec<Span>| {
        let alone = planned[spans[0].0].object.sequential;
        let bytes = if alone { WINDOW_BYTES } else { spans.iter().map(|span| span.2 as u32).sum() };
        (spans, window.clone().acquire_many_owned(bytes).await)
    };
    let start = |(spans, share): (Vec<Span>, _)| {
        let source = source.clone();
        let packs = site.packs.clone();
        let snapshot = site.plan.revision.snapshot.clone();
        let pieces = planned.clone();
        AbortOnDropHandle::new(tokio::spawn(async move {
            fetch(&*source, &packs, snapshot.as_deref(), &pieces, &spans)
                .await
                .map(|read| (spans, read, share))
        }))
    };
    let mut fetched = std::pin::pin!(
        stream::iter(fetches(&planned, source.batch())).then(admit).map(start).buffered(CONCURRENT_FETCHES)
    );

    let pack = fastrand::u64(1..);
    let mut draft = site.directory().draft().await?;
    let file = &mut draft.file;
    let mut digest = blake3::Hasher::new();
    let mut sha256 = digest::Context::new(&SHA256);
    while let Some(next) = fetched.try_next().await? {
        let (spans, (read, version), _share) = next?;
        let mut read = read.into_iter();
        for (index, offset, len) in spans {
            let piece = &mut page.pieces[index];
            let bytes = read.next().filter(|bytes| bytes.len() as u64 == len);
            let bytes = bytes
                .with_context(|| format!("the source gave the wrong amount of {:?}", piece.object.name()))?;
            // A file of several pieces is checked when all of them are in the pool.
            let checked = piece.object.sha256.is_some() && piece.object.size <= PIECE_BYTES;
            digest.update(&bytes);
            checked.then(|| sha256.update(&bytes));
            let is_shared = match &version {
                Some(version) => file.borrow(version, piece.number * PIECE_BYTES + offset, len).await?,
                None => false,
            };
            if !is_shared {
                file.append(&bytes).await?;
            }
            if offset + len == piece.len() {
                let place = Place { pack, offset: file.len - piece.len(), digest: digest.finalize().into() };
                digest.reset();
                ensure!(
                    piece.place.is_none_or(|old| old.digest == place.digest),
                    "{:?} is damaged in the pool",
                    piece.object.name()
                );
                piece.place = Some(place);
                piece.repack = false;
                if checked {
                    check_sha256(
                        &piece.object,
                        std::mem::replace(&mut sha256, digest::Context::new(&SHA256)),
                    )?;
                    piece.object.sha256 = None;
                }
            }
        }
    }
    let mut done = site.directory().draft().await?;
    done.file.append(&page.encode()?).await?;
    let name = pack_name(pack);
    tokio::try_join!(draft.finish(&name), done.file.sync())?;
    done.finish(&done_name(part)).await
}
