//! Counting the signs that tell one way of using files from another, such as streaming from random reads.

use std::{num::NonZeroUsize, ops::Range};

use lru::LruCache;
use millrace_telemetry::activity::{Signs, Tally};
use rustix::io::Errno;

use super::places::Place;
use crate::kernel::{handler::Answered, request::Operation};

/// A file that is opened again before this many others is being polled, and is not one of many samples.
const RECENT_FILES: NonZeroUsize = NonZeroUsize::new(64).expect("not zero");
const STREAMS: NonZeroUsize = NonZeroUsize::new(256).expect("not zero");
/// How many of its own lengths a read may be from the last, and still be in order. Read-ahead is answered out of order.
const NEARBY_LENGTHS: u64 = 2;

pub struct Habits {
    /// By inode.
    recent_files: LruCache<u64, ()>,
    /// Where each stream's last read ended.
    streams: LruCache<Stream, u64>,
}

/// An open file. It takes both numbers, since a Dataset's files all have the same handle.
#[derive(PartialEq, Eq, Hash)]
pub struct Stream {
    pub inode: u64,
    pub handle: u64,
}

impl Habits {
    pub fn new() -> Self {
        Self { recent_files: LruCache::new(RECENT_FILES), streams: LruCache::new(STREAMS) }
    }

    pub fn note_read(&mut self, stream: Stream, Range { start, end }: Range<u64>, signs: &mut Signs) {
        let last_end = self.streams.put(stream, end);
        let is_near =
            last_end.is_some_and(|last_end| last_end.abs_diff(start) <= NEARBY_LENGTHS * (end - start));
        signs.scattered_reads += u64::from(start != 0 && !is_near);
        signs.first_reads += u64::from(start == 0);
    }

    /// Counts a request's bytes and signs. `place` is that of the inode that the request opened or made.
    pub fn note_answer(&mut self, answered: Answered, place: Option<Place>, tally: &mut Tally) {
        let inode = answered.request.header.inode;
        let is_code = place.is_some_and(|place| place.is_code);
        let signs = &mut tally.signs;
        match (answered.request.operation, answered.outcome) {
            (Operation::Lookup(_), Err(Errno::NOENT)) => signs.missing_names += 1,
            (Operation::Lookup(_), Ok(reply)) if reply.as_entry().is_none() => signs.missing_names += 1,
            (Operation::Create(..), Ok(_)) => {
                signs.files_created += 1;
                signs.code_files += u64::from(is_code);
            }
            (Operation::Open { flags }, Ok(_)) if flags & libc::O_ACCMODE == libc::O_RDONLY => {
                let is_new = self.recent_files.put(inode, ()).is_none();
                signs.files_read += u64::from(is_new);
                signs.code_files += u64::from(is_new && is_code);
            }
            (Operation::Open { flags }, Ok(_)) if flags & libc::O_APPEND != 0 => signs.appending_opens += 1,
            (Operation::Read(io), Ok(reply)) => {
                let range = io.offset..io.offset.saturating_add(io.len.into());
                self.note_read(Stream { inode, handle: io.handle }, range, signs);
                tally.read.record(reply.data_bytes() as u64);
            }
            (Operation::Write(_, bytes), Ok(_)) => tally.write.record(bytes.len() as u64),
            _ => {}
        }
    }
}
