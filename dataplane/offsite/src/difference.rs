//! Working out how one node differs from what an earlier backup has of it. Nothing here does I/O.

use std::collections::BTreeMap;

use crate::{
    rows::{Origin, Part, Row, Span},
    source::{Described, Extent},
    table::Rows,
};

/// The most that is read from the source at once.
const READ_BYTES: u64 = 4 << 20;

/// Part of an extent that the bucket lacks.
pub struct Missing<Place> {
    pub offset: u64,
    pub len: u32,
    pub origin: Origin,
    pub place: Place,
    /// How far into the extent it begins.
    pub skipped: u64,
}

/// The rows that a node is to have, but for those of the ranges that must first be sent.
pub struct Wanted<Place> {
    pub rows: Rows,
    pub missing: Vec<Missing<Place>>,
}

/// Drops the ranges that lie within another, as they can in a file that has been copied within itself. The last range
/// that begins at or before a byte then has that byte, if any has.
fn without_nested(mut ranges: Vec<(Origin, Span)>) -> BTreeMap<Origin, Span> {
    let end = |(origin, span): &(Origin, Span)| origin.offset + u64::from(span.len);
    ranges.sort_by(|a, b| a.0.cmp(&b.0).then(b.1.len.cmp(&a.1.len)));
    ranges.dedup_by(|later, kept| later.0.id == kept.0.id && end(later) <= end(kept));
    ranges.into_iter().collect()
}

impl<Place: Clone> Wanted<Place> {
    pub fn of(now: Option<Described<Place>>, earlier: &Rows) -> Self {
        let mut wanted = Self { rows: Rows::new(), missing: Vec::new() };
        let Some(Described { inode, names, extents }) = now else { return wanted };
        wanted.rows.insert(Part::Inode, Row::Inode(inode.into()));
        wanted.rows.extend(names.into_iter().map(|(name, node)| (Part::Name(name), Row::Name(node))));

        let stored = earlier.values().filter_map(|row| match row {
            Row::Range(origin, span) => Some((origin.clone(), *span)),
            _ => None,
        });
        let stored = without_nested(stored.collect());
        for extent in extents {
            wanted.add(extent, &stored);
        }
        wanted
    }

    fn add(&mut self, extent: Extent<Place>, stored: &BTreeMap<Origin, Span>) {
        let mut done = 0;
        while done < extent.len {
            let origin = Origin { id: extent.origin.id.clone(), offset: extent.origin.offset + done };
            let offset = extent.offset + done;
            let left = extent.len - done;
            let covers = |(start, span): &(&Origin, &Span)| {
                start.id == origin.id && origin.offset < start.offset + u64::from(span.len)
            };

            if let Some((start, span)) = stored.range(..=&origin).next_back().filter(covers) {
                let skipped = (origin.offset - start.offset) as u32;
                let len = left.min((span.len - skipped).into()) as u32;
                self.rows.insert(
                    Part::Range(offset),
                    Row::Range(origin, Span { start: span.start + skipped, len, ..*span }),
                );
                done += u64::from(len);
            } else {
                let next = stored.range(&origin..).next().filter(|(next, _)| next.id == origin.id);
                let len =
                    next.map_or(left, |(next, _)| left.min(next.offset - origin.offset)).min(READ_BYTES);
                self.missing.push(Missing {
                    offset,
                    len: len as u32,
                    origin,
                    place: extent.place.clone(),
                    skipped: done,
                });
                done += len;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use millrace_protocol::inode::Time;

    use super::*;
    use crate::rows::{Inode, PackId};

    /// A file is, for each of its bytes, the blob and the offset that the byte is from.
    type Byte = Option<(u8, u64)>;

    fn described(file: &[Byte]) -> Described<Byte> {
        let follows = |a: &Byte, b: &Byte| a.map(|(blob, at)| (blob, at + 1)) == *b;
        let mut extents = Vec::new();
        let mut offset = 0;
        for run in file.chunk_by(follows) {
            if let Some((blob, at)) = run[0] {
                let origin = Origin { id: vec![blob].into(), offset: at };
                extents.push(Extent { offset, len: run.len() as u64, origin, place: run[0] });
            }
            offset += run.len() as u64;
        }
        let time = Time(0, 0);
        let inode = Inode {
            mode: 0,
            uid: 0,
            gid: 0,
            device: 0,
            size: 0,
            accessed: time,
            modified: time,
            target: None,
            xattrs: vec![],
        };
        Described { inode, names: Vec::new(), extents }
    }

    #[test]
    fn each_backup_has_the_file_and_sends_only_what_was_written_since() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let mut file: Vec<Byte> = vec![None; 200];
            let mut pack: Vec<Byte> = Vec::new();
            let mut earlier = Rows::new();
            for blob in 0..20 {
                let start = random.usize(..200);
                let range = start..random.usize(start..=200);
                let kind = random.u8(..4);
                match kind {
                    0 => file[range.clone()].fill(None),
                    1 => file.copy_within(range.clone(), random.usize(..=200 - range.len())),
                    _ => range.clone().for_each(|at| file[at] = Some((blob, at as u64))),
                }

                let Wanted { mut rows, missing } = Wanted::of(Some(described(&file)), &earlier);
                let before = pack.len();
                for Missing { offset, len, origin, place, skipped } in missing {
                    let span = Span { pack: PackId { run: 0, index: 0 }, start: pack.len() as u32, len };
                    pack.extend(
                        (0..len.into()).map(|more: u64| place.map(|(blob, at)| (blob, at + skipped + more))),
                    );
                    rows.insert(Part::Range(offset), Row::Range(origin, span));
                }
                let mut restored: Vec<Byte> = vec![None; 200];
                for (part, row) in &rows {
                    if let (Part::Range(offset), Some(Span { start, len, .. })) = (part, row.span()) {
                        restored[*offset as usize..][..len as usize]
                            .copy_from_slice(&pack[start as usize..][..len as usize]);
                    }
                }
                assert_eq!(restored, file, "seed {seed}");
                assert!(pack.len() - before <= if kind > 1 { range.len() } else { 0 }, "seed {seed}");
                earlier = rows;
            }
        }
    }
}
