//! How keys are made, and the few keys that an engine itself reads or writes.
//!
//! The metadata crate's `keys.rs` says what every key's value is, these included.

use std::{ops::Range, time::Duration};

pub use millrace_protocol::picture::keys::{OWNERS, POOL};

use crate::Key;

pub const HALT: &[u8] = b"halt";

pub const HALTED_POOL: &[u8] = b"halted-pool";

pub const EXPORTS: &[u8] = b"X";

pub const SPLIT_KEYS: &[u8] = b"W";

/// These sort after every other key, so a restore leaves them alone.
pub const MOVE_GATE: &[u8] = b"\xffgate";
pub const MOVE_MARKER: &[u8] = b"\xffmarker";

pub fn is_of_move(key: &[u8]) -> bool {
    key.starts_with(&[0xff])
}

pub fn all_but_move() -> Range<Key> {
    vec![0]..vec![0xff]
}

/// The leased keys that a move carries over, and a time that is no shorter than their leases.
pub const LEASED: [(&[u8], Duration); 5] = [
    (b"C", Duration::from_secs(20)),
    (b"L", Duration::from_secs(60)),
    (b"M", Duration::from_secs(10)),
    (b"manager", Duration::from_secs(10)),
    (b"mirror", Duration::from_secs(10)),
];

/// The keys that a [`crate::Watch`] follows: those that describe the pool, its nodes and its volumes. PostgreSQL's
/// `functions.sql` repeats them.
pub fn watched() -> [Range<Key>; 5] {
    [under(b"C"), under(b"M"), under(OWNERS), under(b"V"), b"l".to_vec()..b"q".to_vec()]
}

pub fn is_watched(key: &[u8]) -> bool {
    matches!(key.first(), Some(b'C' | b'M' | b'O' | b'V' | b'l'..b'q'))
}

/// A prefix and then a number, big-endian so that keys sort as their numbers do.
pub fn with(prefix: &[u8], number: u64) -> Key {
    [prefix, &number.to_be_bytes()].concat()
}

/// Every key that begins with `prefix`.
pub fn under(prefix: &[u8]) -> Range<Key> {
    let last = prefix.iter().rposition(|&byte| byte < 0xff).expect("every key begins with a letter");
    prefix.to_vec()..[&prefix[..last], &[prefix[last] + 1]].concat()
}

/// Every key that begins with `prefix` and goes on with `number` or more.
pub fn from(prefix: &[u8], number: u64) -> Range<Key> {
    with(prefix, number)..under(prefix).end
}
