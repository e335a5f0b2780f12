//! The batches that are durable and not yet in the `redb` file. Appending one takes a single write, where a
//! `redb` commit takes a dozen.
//!
//! The file is written whole when it is made, so that a flush has no allocation to record. It holds records,
//! each after its length and padded to whole pages, so that a torn write cannot harm an earlier one. The first
//! lists the *marks* that the `redb` file may have. The others are batches, and count if they have its mark.

use std::{
    fs,
    fs::File,
    io,
    io::Write,
    os::unix::fs::{FileExt, OpenOptionsExt},
    path::Path,
};

use millrace_core::{buffer::PAGE_BYTES, record};
use serde::{Serialize, de::DeserializeOwned};
use serde_bytes::{ByteBuf, Bytes};

use crate::{MAX_BATCH_BYTES, Writes};

const LOG_BYTES: usize = 2 * MAX_BATCH_BYTES;

pub type Mark = u64;
type Logged = (Mark, Vec<(ByteBuf, Option<ByteBuf>)>);

pub struct Log {
    file: File,
    end: usize,
}

fn framed(value: &impl Serialize) -> Vec<u8> {
    let body = record::stored(value);
    let mut bytes = [&(body.len() as u32).to_le_bytes()[..], &body].concat();
    bytes.resize(bytes.len().next_multiple_of(PAGE_BYTES), 0);
    bytes
}

/// The record that `bytes` begin with, and how many of them it takes.
fn unframed<T: DeserializeOwned>(bytes: &[u8]) -> Option<(T, usize)> {
    let (len, rest) = bytes.split_first_chunk()?;
    let len = u32::from_le_bytes(*len) as usize;
    Some((record::decode(rest.get(..len)?).ok()?, (4 + len).next_multiple_of(PAGE_BYTES)))
}

/// What the batches that follow `mark` add up to.
pub fn replay(path: &Path, mark: Mark) -> io::Result<Writes> {
    let bytes = fs::read(path)?;
    let marks = unframed::<Vec<Mark>>(&bytes).map(|(marks, _)| marks).unwrap_or_default();
    let next = marks.last().filter(|last| **last != mark);
    let has_moved_on =
        || unframed::<Logged>(&bytes[PAGE_BYTES..]).is_some_and(|((its, _), _)| Some(&its) == next);
    if bytes.len() != LOG_BYTES || !marks.contains(&mark) || has_moved_on() {
        return Err(io::Error::other("it is damaged, or is from another time"));
    }
    let mut writes = Writes::new();
    let mut end = PAGE_BYTES;
    for start in (PAGE_BYTES..LOG_BYTES).step_by(PAGE_BYTES) {
        let found = (start >= end).then(|| unframed::<Logged>(&bytes[start..]));
        if let Some(((_, batch), len)) = found.flatten().filter(|((its, _), _)| *its == mark) {
            // Only the last can be torn.
            if start > end {
                return Err(io::Error::other(format!("it is damaged at byte {end}")));
            }
            writes
                .extend(batch.into_iter().map(|(key, value)| (key.into_vec(), value.map(ByteBuf::into_vec))));
            end += len;
        }
    }
    Ok(writes)
}

impl Log {
    /// Starts the log again. It keeps its batches until the first `append`. A new file has none, and so takes only
    /// the last mark.
    pub fn begin(path: &Path, mut marks: &[Mark]) -> io::Result<Self> {
        let mut file = File::options().write(true).create(true).truncate(false).mode(0o600).open(path)?;
        if file.metadata()?.len() != LOG_BYTES as u64 {
            // A page at a time, or the kernel would cache it, and then write it, in larger pieces.
            file.set_len(0)?;
            let filled = (0..LOG_BYTES / PAGE_BYTES).try_for_each(|_| file.write_all(&[0; PAGE_BYTES]));
            filled.inspect_err(|_| drop(file.set_len(0)))?;
            marks = &marks[marks.len() - 1..];
        }
        file.write_all_at(&framed(&marks), 0)?;
        file.sync_all()?;
        File::open(std::path::absolute(path)?.with_file_name("."))?.sync_all()?;
        Ok(Self { file, end: PAGE_BYTES })
    }

    /// Appends a batch durably. It returns false if there is no room, which an empty log always has.
    pub fn append(&mut self, mark: Mark, writes: &Writes) -> io::Result<bool> {
        let batch: Vec<_> =
            writes.iter().map(|(key, value)| (Bytes::new(key), value.as_deref().map(Bytes::new))).collect();
        let bytes = framed(&(mark, batch));
        if self.end + bytes.len() > LOG_BYTES {
            return Ok(false);
        }
        self.file.write_all_at(&bytes, self.end as u64)?;
        self.file.sync_data()?;
        self.end += bytes.len();
        Ok(true)
    }
}
