//! Carrying out a call: cutting it into *pieces*, and keeping a channel's window full of them.
//!
//! The window is divided into *slots*, each as large as the call's largest piece. A piece has a slot from its request
//! until its bytes have been copied out. The slot that was freed last is used first, since it is the likeliest to be in
//! a processor's cache.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    io,
    os::unix::fs::FileExt,
    path::PathBuf,
    time::{Duration, Instant},
};

use rayon::{ThreadPool, prelude::*};

use crate::{
    channel::{Channel, Closed, Window},
    file::File,
    process::Process,
    sizes::{self, CELL_BYTES, ROUND_BYTES, cut, window_bytes},
    wire::{MAX_IN_FLIGHT, NO_TICKET, Reply, Request, operation},
};

/// After this many channels or tickets have failed in a row, the rest of a call goes through the kernel.
const MAX_SETBACKS: usize = 8;

/// How often a read lets its caller end it.
const CHECK_INTERVAL: Duration = Duration::from_millis(200);
/// How many pieces are read through the kernel between two looks at the clock.
const PIECES_PER_CHECK: usize = 256;

/// One range of a batch.
pub struct Read<'a> {
    pub file: &'a File,
    pub offset: u64,
    pub buffer: &'a mut [u8],
}

enum Bytes<'a> {
    ToFill(&'a mut [u8]),
    ToWrite(&'a [u8]),
}

/// The part of a call that one request moves.
struct Piece<'a> {
    /// The index of its read.
    owner: usize,
    file: &'a File,
    offset: u64,
    bytes: Bytes<'a>,
    /// How many bytes were moved, once it is done.
    moved: usize,
}

impl Piece<'_> {
    fn len(&self) -> usize {
        match &self.bytes {
            Bytes::ToFill(bytes) => bytes.len(),
            Bytes::ToWrite(bytes) => bytes.len(),
        }
    }

    fn move_through_kernel(&mut self) -> io::Result<()> {
        let file = &self.file.file;
        match &mut self.bytes {
            Bytes::ToWrite(bytes) => {
                file.write_all_at(bytes, self.offset)?;
                self.moved = bytes.len();
            }
            Bytes::ToFill(bytes) => {
                self.moved = 0;
                while self.moved < bytes.len() {
                    match file.read_at(&mut bytes[self.moved..], self.offset + self.moved as u64) {
                        Ok(0) => break,
                        Ok(count) => self.moved += count,
                        Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                        Err(error) => return Err(error),
                    }
                }
            }
        }
        Ok(())
    }
}

/// The size of the pieces that a file has in a call of this size.
fn piece_bytes(file: &File, call_bytes: usize) -> usize {
    sizes::piece_bytes(window_bytes(call_bytes, file.first_ticket.window_bytes as usize))
}

/// Opens files to read. Each open may be a round trip, so several are under way at once.
pub fn open_all(paths: &[PathBuf]) -> Vec<io::Result<File>> {
    let open = |path: &PathBuf| File::open(path);
    match (paths.len() > 1).then(|| Process::current().readers()).flatten() {
        Some(threads) => threads.install(|| paths.par_iter().map(open).collect()),
        None => paths.iter().map(open).collect(),
    }
}

/// Fills each buffer, and returns how many bytes each got. That is fewer than it holds only where its file ends.
///
/// `check` is called a few times a second. An error from it ends the call.
pub fn read(reads: Vec<Read>, check: &mut dyn FnMut() -> io::Result<()>) -> io::Result<Vec<usize>> {
    let mut lens = Vec::from_iter(reads.iter().map(|read| read.buffer.len()));
    let offsets = Vec::from_iter(reads.iter().map(|read| read.offset));
    let call_bytes = lens.iter().sum();
    let mut pieces = Vec::new();
    for (owner, Read { file, offset, mut buffer }) in reads.into_iter().enumerate() {
        for (offset, len) in cut(offset, buffer.len(), piece_bytes(file, call_bytes))? {
            let bytes = Bytes::ToFill(buffer.split_off_mut(..len).expect("the pieces add up to the whole"));
            pieces.push(Piece { owner, file, offset, bytes, moved: 0 });
        }
    }

    let mut checked = Instant::now();
    let mut check_if_due = || {
        if checked.elapsed() < CHECK_INTERVAL {
            return Ok(());
        }
        checked = Instant::now();
        check()
    };
    let mut left = move_natively(pieces.iter_mut().collect(), &mut check_if_due)?;
    for some in left.chunks_mut(PIECES_PER_CHECK) {
        check_if_due()?;
        match (some.len() > 1).then(|| Process::current().readers()).flatten() {
            Some(threads) => {
                threads.install(|| some.par_iter_mut().try_for_each(|piece| piece.move_through_kernel()))?
            }
            None => some.iter_mut().try_for_each(|piece| piece.move_through_kernel())?,
        }
    }

    for piece in pieces.iter().filter(|piece| piece.moved < piece.len()) {
        let end = (piece.offset - offsets[piece.owner]) as usize + piece.moved;
        lens[piece.owner] = lens[piece.owner].min(end);
    }
    Ok(lens)
}

/// Writes all of the bytes, as `pwrite` would. Like that, it cannot be interrupted, since a request that was given up
/// could land on top of a later one.
pub fn write(file: &File, offset: u64, mut bytes: &[u8]) -> io::Result<()> {
    let mut pieces = Vec::new();
    for (offset, len) in cut(offset, bytes.len(), piece_bytes(file, bytes.len()))? {
        let bytes = Bytes::ToWrite(bytes.split_off(..len).expect("the pieces add up to the whole"));
        pieces.push(Piece { owner: 0, file, offset, bytes, moved: 0 });
    }
    let mut left = move_natively(pieces.iter_mut().collect(), &mut || Ok(()))?;
    left.sort_by_key(|piece| piece.offset);
    left.into_iter().try_for_each(Piece::move_through_kernel)
}

/// Moves what it can over channels, in turns that each have one mount's pieces, and returns the rest.
fn move_natively<'p, 'a>(
    pieces: Vec<&'p mut Piece<'a>>,
    check: &mut dyn FnMut() -> io::Result<()>,
) -> io::Result<Vec<&'p mut Piece<'a>>> {
    let (mut native, mut left): (Vec<_>, Vec<_>) =
        pieces.into_iter().partition(|piece| piece.file.is_native());
    while let Some(file) = native.first().map(|piece| piece.file) {
        let on_mount = native.iter().filter(|piece| piece.file.device == file.device);
        let least = sizes::least_in_turn(on_mount.map(|piece| piece.len()));
        let is_in_turn = |piece: &mut &mut Piece| piece.file.device == file.device && piece.len() >= least;
        let waiting = native.extract_if(.., is_in_turn).collect();
        let mut transfer = Transfer { file, waiting, left: Vec::new(), setbacks: 0, failure: None };
        transfer.run(check)?;
        left.extend(transfer.left.into_iter().chain(transfer.waiting));
    }
    Ok(left)
}

/// One turn of a call.
struct Transfer<'p, 'a> {
    /// Any of the call's files on the turn's mount.
    file: &'a File,
    waiting: VecDeque<&'p mut Piece<'a>>,
    /// Those whose files have no ticket any more.
    left: Vec<&'p mut Piece<'a>>,
    /// How many channels and tickets have failed since the last piece was moved.
    setbacks: usize,
    /// Once it is set, no more requests are sent.
    failure: Option<io::Error>,
}

/// A piece that has a slot.
struct Sent<'p, 'a> {
    piece: &'p mut Piece<'a>,
    slot: usize,
    /// The secret that it was sent with.
    secret: u64,
}

/// One channel's window, as one call divides it.
struct Slots<'p, 'a> {
    bytes: usize,
    free: Vec<usize>,
    /// By slot, the pieces that are unanswered.
    unanswered: Vec<Option<Sent<'p, 'a>>>,
    /// How many pieces are copied between two looks at the rings.
    round: usize,
    copiers: Option<&'static ThreadPool>,
}

impl<'p, 'a> Slots<'p, 'a> {
    /// Copies the bytes of writes into the window, or those that reads have got out of it.
    fn copy(&self, window: &Window, pieces: &mut [Sent<'p, 'a>]) {
        let mut copies = Vec::with_capacity(pieces.len());
        for Sent { piece, slot, .. } in pieces {
            // SAFETY: each piece has a slot to itself, and its request has either not been sent or been answered.
            let slot = unsafe { window.part(*slot * self.bytes, piece.len()) };
            let (from, to) = match &mut piece.bytes {
                Bytes::ToWrite(bytes) => (*bytes, slot),
                Bytes::ToFill(bytes) => (&slot[..piece.moved], &mut bytes[..piece.moved]),
            };
            copies.extend(from.chunks(CELL_BYTES).zip(to.chunks_mut(CELL_BYTES)));
        }

        let copy = |(from, to): (&[u8], &mut [u8])| to.copy_from_slice(from);
        match self.copiers.filter(|_| copies.len() * self.bytes > CELL_BYTES) {
            Some(threads) => threads.install(|| copies.into_par_iter().for_each(copy)),
            None => copies.into_iter().for_each(copy),
        }
    }
}

/// Why a call stopped using a channel before it was done.
enum Stop {
    /// The daemon has gone.
    Broken,
    Interrupted(io::Error),
}

impl<'p, 'a> Transfer<'p, 'a> {
    fn run(&mut self, check: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()> {
        let process = Process::current();
        let advice = self.file.first_ticket;
        let lens = || self.waiting.iter().map(|piece| piece.len());
        let slot_bytes = sizes::slot_bytes(lens().max().unwrap_or(1));
        let window_bytes = sizes::window_for(lens(), advice.window_bytes as usize);
        let copiers = (lens().sum::<usize>() > ROUND_BYTES)
            .then(|| process.copiers(advice.copy_threads as usize))
            .flatten();

        while self.may_send() {
            let idle = process.take_channel(self.file.device, window_bytes);
            let Some(mut channel) = idle.or_else(|| self.attach(window_bytes).ok()) else {
                break;
            };
            let count = (channel.window.len / slot_bytes).min(MAX_IN_FLIGHT).min(self.waiting.len());
            let mut slots = Slots {
                bytes: slot_bytes,
                free: (0..count).rev().collect(),
                unanswered: (0..count).map(|_| None).collect(),
                round: (copiers.map_or(1, ThreadPool::current_num_threads) * ROUND_BYTES / slot_bytes)
                    .clamp(1, count),
                copiers,
            };
            match self.run_on(&mut channel, &mut slots, check) {
                Ok(()) => process.keep_channel(channel),
                Err(Stop::Interrupted(error)) => return Err(error),
                Err(Stop::Broken) => {
                    self.setbacks += 1;
                    self.waiting.extend(slots.unanswered.into_iter().flatten().map(|sent| sent.piece));
                    self.waiting.make_contiguous().sort_by_key(|piece| (piece.owner, piece.offset));
                }
            }
        }
        self.failure.take().map_or(Ok(()), Err)
    }

    fn attach(&self, window_bytes: usize) -> io::Result<Channel> {
        let (window, memory) = Window::new(window_bytes)?;
        Channel::attach(self.file, window, &memory)
    }

    fn may_send(&self) -> bool {
        !self.waiting.is_empty() && self.failure.is_none() && self.setbacks < MAX_SETBACKS
    }

    /// Returns once nothing is unanswered, and nothing more may be sent.
    fn run_on(
        &mut self,
        channel: &mut Channel,
        slots: &mut Slots<'p, 'a>,
        check: &mut dyn FnMut() -> io::Result<()>,
    ) -> Result<(), Stop> {
        loop {
            while self.may_send() && !slots.free.is_empty() {
                self.send_round(channel, slots);
            }
            if slots.free.len() == slots.unanswered.len() {
                return Ok(());
            }

            let replies = channel.receive(slots.round).map_err(|Closed| Stop::Broken)?;
            check().map_err(Stop::Interrupted)?;
            if replies.is_empty()
                && self.file.renew_ticket().is_none_or(|ticket| ticket.server != channel.server)
            {
                return Err(Stop::Broken);
            }
            self.take_replies(&channel.window, slots, &replies);
        }
    }

    fn send_round(&mut self, channel: &mut Channel, slots: &mut Slots<'p, 'a>) {
        let mut round = Vec::new();
        while round.len() < slots.round
            && let Some(&slot) = slots.free.last()
            && let Some(piece) = self.waiting.pop_front()
        {
            match piece.file.secret() {
                0 => self.left.push(piece),
                secret => {
                    slots.free.pop();
                    round.push(Sent { piece, slot, secret });
                }
            }
        }

        let is_write = round.first().is_some_and(|sent| matches!(sent.piece.bytes, Bytes::ToWrite(_)));
        if is_write {
            slots.copy(&channel.window, &mut round);
        }
        let mut requests = Vec::with_capacity(round.len());
        for sent in round {
            let slot = sent.slot;
            requests.push(Request {
                operation: if is_write { operation::WRITE } else { operation::READ },
                tag: slot as u32,
                start: (slot * slots.bytes) as u32,
                len: sent.piece.len() as u32,
                offset: sent.piece.offset,
                handle: sent.piece.file.first_ticket.handle,
                secret: sent.secret,
            });
            slots.unanswered[slot] = Some(sent);
        }
        channel.send(requests);
    }

    fn take_replies(&mut self, window: &Window, slots: &mut Slots<'p, 'a>, replies: &[Reply]) {
        let mut filled = Vec::new();
        let mut renewed = false;
        for &Reply { tag, result } in replies {
            let sent = slots.unanswered[tag as usize].take().expect("the daemon answers each request once");
            slots.free.push(sent.slot);
            match result {
                NO_TICKET => {
                    if sent.piece.file.secret() == sent.secret {
                        sent.piece.file.renew_ticket();
                        renewed = true;
                    }
                    self.waiting.push_front(sent.piece);
                }
                _ if result < 0 => _ = self.failure.get_or_insert(io::Error::from_raw_os_error(-result)),
                _ => {
                    self.setbacks = 0;
                    sent.piece.moved = result as usize;
                    if let Bytes::ToFill(_) = sent.piece.bytes {
                        filled.push(sent);
                    }
                }
            }
        }
        self.setbacks += usize::from(renewed);
        slots.copy(window, &mut filled);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_ranges_of_an_ordinary_file_are_written_and_read_whole_and_are_short_only_at_its_end() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut contents = vec![0; 3 * CELL_BYTES + 5];
        random.fill(&mut contents);
        let file = File::new(tempfile::tempfile().unwrap()).unwrap();
        assert!(!file.is_native());
        write(&file, 7, &contents[7..]).and_then(|()| write(&file, 0, &contents[..7])).unwrap();

        for _ in 0..20 {
            let mut range = |_| {
                let most = 1 << random.u8(..23);
                (random.usize(..contents.len() + 99), vec![0; random.usize(..most)])
            };
            let mut ranges = Vec::from_iter((0..9).map(&mut range));
            let reads =
                ranges.iter_mut().map(|(at, buffer)| Read { file: &file, offset: *at as u64, buffer });
            let lens = read(reads.collect(), &mut || Ok(())).unwrap();
            for ((at, buffer), len) in ranges.iter().zip(lens) {
                let rest = contents.get(*at..).unwrap_or_default();
                assert!(buffer[..len] == rest[..buffer.len().min(rest.len())]);
            }
        }
        assert_eq!(write(&file, i64::MAX as u64, b"x").unwrap_err().raw_os_error(), Some(libc::EINVAL));
    }
}
