//! The pieces of slabs that no buffer is using.
//!
//! Each size has a list and a lock of its own. Memory goes back to the kernel a whole slab at a time: when the idle
//! pieces together exceed a limit, and when some have not been needed for a while. A slab that a network card has
//! registered goes only for the limit, so that a pause between checkpoints does not put registration back on the data
//! path.

use std::{
    collections::{HashMap, HashSet},
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use parking_lot::Mutex;

use crate::slab::{Piece, Slab};

pub(crate) struct Idle {
    /// By the logarithm of the pieces' size.
    lists: [Mutex<List>; usize::BITS as usize],
    bytes: AtomicUsize,
    limit_bytes: AtomicUsize,
    /// How far beyond the limit the last trim had to leave it, because those pieces' slabs were partly in use.
    stuck_bytes: AtomicUsize,
}

/// The idle pieces of one size. The last was freed last, and is the likeliest to be in a processor's cache.
struct List {
    pieces: Vec<Piece>,
    /// The fewest that it has had since the last [`Idle::release_unused`].
    fewest: usize,
}

impl List {
    /// Removes the slabs that are wholly among the first `count` pieces and that `may_go`, until `bytes` have gone.
    fn remove_slabs(&mut self, count: usize, mut bytes: usize, may_go: impl Fn(&Slab) -> bool) -> Vec<Piece> {
        let mut idle_bytes = HashMap::new();
        let mut going = HashSet::new();
        for Piece { slab, len, .. } in &self.pieces[..count] {
            let idle = idle_bytes.entry(Arc::as_ptr(slab)).or_insert(0);
            *idle += len;
            if *idle == slab.bytes() && bytes > 0 && may_go(slab) {
                bytes = bytes.saturating_sub(slab.bytes());
                going.insert(Arc::as_ptr(slab));
            }
        }
        let gone = self.pieces.extract_if(.., |piece| going.contains(&Arc::as_ptr(&piece.slab))).collect();
        self.fewest = self.fewest.min(self.pieces.len());
        gone
    }
}

impl Idle {
    pub const fn new(limit_bytes: usize) -> Self {
        Self {
            lists: [const { Mutex::new(List { pieces: Vec::new(), fewest: 0 }) }; _],
            bytes: AtomicUsize::new(0),
            limit_bytes: AtomicUsize::new(limit_bytes),
            stuck_bytes: AtomicUsize::new(0),
        }
    }

    pub fn set_limit(&self, bytes: usize) {
        self.limit_bytes.store(bytes, Relaxed);
    }

    fn list(&self, len: usize) -> &Mutex<List> {
        &self.lists[len.ilog2() as usize]
    }

    /// A piece of `len` bytes, which is a power of two. If none is idle, it comes from a new slab.
    pub fn take(&self, len: usize) -> io::Result<Piece> {
        {
            let mut list = self.list(len).lock();
            if let Some(piece) = list.pieces.pop() {
                list.fewest = list.fewest.min(list.pieces.len());
                self.bytes.fetch_sub(len, Relaxed);
                return Ok(piece);
            }
        }
        let mut pieces = Piece::cut_new_slab(len)?;
        let piece = pieces.pop().expect("a slab has at least one");
        self.bytes.fetch_add(len * pieces.len(), Relaxed);
        self.list(len).lock().pieces.extend(pieces);
        Ok(piece)
    }

    pub fn keep(&self, piece: Piece) {
        let bytes = self.bytes.fetch_add(piece.len, Relaxed) + piece.len;
        self.list(piece.len).lock().pieces.push(piece);
        if bytes > self.limit_bytes.load(Relaxed) + self.stuck_bytes.load(Relaxed) {
            self.trim();
        }
    }

    /// Frees slabs until an eighth of the limit is spare. The size with the most idle bytes goes first, so that a size
    /// which is no longer used cannot crowd out one that is.
    fn trim(&self) {
        let limit = self.limit_bytes.load(Relaxed);
        let excess = || self.bytes.load(Relaxed).saturating_sub(limit - limit / 8);
        let mut fullest_last = Vec::from_iter(self.lists.iter().enumerate());
        fullest_last.sort_by_cached_key(|(log, list)| list.lock().pieces.len() << log);
        while let Some((_, list)) = fullest_last.pop().filter(|_| excess() > 0) {
            let gone = {
                let mut list = list.lock();
                let count = list.pieces.len();
                list.remove_slabs(count, excess(), |_| true)
            };
            self.free(gone);
        }
        self.stuck_bytes.store(excess(), Relaxed);
    }

    /// Frees the unregistered slabs that have not been needed since the last call.
    pub fn release_unused(&self) {
        for list in &self.lists {
            let gone = {
                let mut list = list.lock();
                let unused = list.fewest;
                let gone = list.remove_slabs(unused, usize::MAX, |slab| !slab.is_registered());
                list.fewest = list.pieces.len();
                gone
            };
            self.free(gone);
        }
        self.stuck_bytes.store(0, Relaxed);
    }

    /// Unmaps whole slabs. No lock is held, since that takes a while.
    fn free(&self, pieces: Vec<Piece>) {
        self.bytes.fetch_sub(pieces.iter().map(|piece| piece.len).sum(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::slab::Registration;

    const MIB: usize = 1 << 20;

    fn use_at_once(idle: &Idle, count: usize, len: usize) {
        for piece in Vec::from_iter((0..count).map(|_| idle.take(len).unwrap())) {
            idle.keep(piece);
        }
    }

    #[test]
    fn a_size_that_is_no_longer_used_makes_room_for_one_that_is() {
        let idle = Idle::new(64 * MIB);
        use_at_once(&idle, 16, 4 * MIB);
        assert_eq!(idle.bytes.load(Relaxed), 64 * MIB);
        use_at_once(&idle, 16, MIB / 4);
        assert!(idle.bytes.load(Relaxed) <= 64 * MIB);
        assert_eq!(idle.list(MIB / 4).lock().pieces.len(), 16);
    }

    #[test]
    fn what_is_not_needed_for_a_while_is_freed_unless_it_is_registered() {
        let idle = Idle::new(64 * MIB);
        let registered = idle.take(4 * MIB).unwrap();
        registered.slab.registration(1, || Ok::<_, ()>(Arc::new(()) as Registration)).unwrap();
        idle.keep(registered);
        use_at_once(&idle, 20, MIB);
        idle.release_unused();
        assert_eq!(idle.bytes.load(Relaxed), 24 * MIB);

        use_at_once(&idle, 6, MIB);
        idle.release_unused();
        assert_eq!(idle.bytes.load(Relaxed), 10 * MIB);
        idle.release_unused();
        assert_eq!(idle.bytes.load(Relaxed), 4 * MIB);
    }
}
