//! The keys of a volume's history. They sort by the key that had the value, and then by the era in which it lost it.
//!
//! Keys differ in length, so each zero in one is followed by 0xff, and two zeros end it.

use std::ops::Range;

use millrace_engine::Key;
use millrace_protocol::error::{Error, Result};

use crate::keys::{self, NamespaceKeys, kind};

/// Sorts after the history of every lesser key of the namespace, and before that of this key.
fn bound(namespace: NamespaceKeys, key: &[u8]) -> Key {
    let mut bound = namespace.kind(kind::HISTORY);
    for &byte in &key[keys::SUFFIX_START..] {
        bound.push(byte);
        if byte == 0 {
            bound.push(0xff);
        }
    }
    bound
}

/// The key of the value that `key` had until an era began. `key` may be of any volume's namespace.
pub fn key(namespace: NamespaceKeys, key: &[u8], until: u32) -> Key {
    [&bound(namespace, key)[..], &[0, 0], &until.to_be_bytes()].concat()
}

/// The values of a key that lasted past an era.
pub fn after(namespace: NamespaceKeys, of: &[u8], era: u32) -> Range<Key> {
    key(namespace, of, era + 1)..[&bound(namespace, of)[..], &[0, 1]].concat()
}

pub fn of_range(namespace: NamespaceKeys, range: &Range<Key>) -> Range<Key> {
    bound(namespace, &range.start)..bound(namespace, &range.end)
}

/// The key that had the value, as a key of `namespace`, and the era in which it lost it.
pub fn parse(namespace: NamespaceKeys, stored: &[u8]) -> Result<(Key, u32)> {
    let malformed = || Error::Damaged("a key of a volume's history is malformed".into());
    let (escaped, until) = stored.split_last_chunk().ok_or_else(malformed)?;
    let escaped = escaped.get(keys::SUFFIX_START + 1..).and_then(|rest| rest.strip_suffix(&[0, 0]));
    let mut bytes = escaped.ok_or_else(malformed)?.iter();
    let mut key = namespace.all();
    while let Some(&byte) = bytes.next() {
        key.push(byte);
        if byte == 0 && bytes.next() != Some(&0xff) {
            return Err(malformed());
        }
    }
    Ok((key, u32::from_be_bytes(*until)))
}
