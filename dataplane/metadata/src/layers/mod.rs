//! A volume's keys as they read, when the volume is a copy of another or has copies of its own.
//!
//! Making a copy ends the source's *era*, and *pins* it. Nothing is copied. Each value that the source writes is stamped
//! with the era in which it was written, and a value that a pinned era has goes to the source's *history* when it is
//! replaced (`commit`). The source as it was in an era is therefore its keys with no later stamp, and its history.
//!
//! A copy has only the keys that it has written itself. Beneath those it reads its *base*, which is its source in the
//! pinned era, and so on down (`read`). It hides a key of its base with a *whiteout*.
//!
//! ```text
//! clone         its own keys and whiteouts
//! source, era 4     keys stamped 0 to 4 ─ else history that lasted past era 4
//! ```
//!
//! # Invariants
//!
//! - A volume that is no copy reads only its own keys, however many copies it has.
//! - A pinned era never reads differently. A reader looks at the keys first, then the history, and last at its pins.
//! - A blob in the history is listed as borrowed, so the rest of the catalog needs no knowledge of eras.
//! - What a copy replaces of its base goes to its own history as if it had been its own. Its copies therefore need that
//!   base only where the copy itself does, and `catalog::lineage` can *flatten* it by filling in those keys.
//!
//! # Trade-offs
//!
//! A pin keeps all that the source had, even what the copy has since removed. A copy is flattened once that is an eighth
//! of it, and then costs the engine as much as its source does.

mod commit;
pub mod history;
mod read;

use std::sync::Arc;

use millrace_core::{ids::VolumeId, record};
use millrace_engine::{Engine, Key, Value, decode};
use millrace_protocol::error::{Error, Result};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::keys::{self, NamespaceKeys, kind, part};

/// The most bases that a copy can have beneath it. Flattening keeps them far fewer.
pub const MAX_DEPTH: usize = 16;

/// The kinds of key that a copy has from its source.
pub const INHERITED_KINDS: [u8; 8] = [
    kind::BLOB,
    kind::FOLDER_SIZE,
    kind::LET_GO,
    kind::INODE,
    kind::SIZE_CHANGES,
    kind::ORPHAN,
    kind::REFERENCE,
    kind::UNFINISHED,
];

/// A volume as it was in one of its eras.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Base {
    pub volume: VolumeId,
    pub era: u32,
}

/// A volume that is no copy and has never had one has no such record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lineage {
    pub era: u32,
    /// No later era is pinned.
    pub last_pinned: Option<u32>,
    pub base: Option<Base>,
}

/// A lineage, and the stored value that a batch is guarded on.
#[derive(Clone, Default)]
pub struct StoredLineage {
    pub lineage: Lineage,
    pub value: Option<Value>,
}

impl StoredLineage {
    pub async fn read(engine: &dyn Engine, volume: VolumeId) -> Result<Self> {
        let value = engine.get(&keys::lineage(volume)).await?;
        Ok(Self { lineage: decode(value.as_deref())?.unwrap_or_default(), value })
    }
}

/// A volume's lineage, and the bases beneath it from the top down.
#[derive(Clone, Default)]
pub struct Chain {
    pub own: StoredLineage,
    pub bases: Vec<Base>,
}

/// Reads and writes one volume's keys.
pub struct Layers {
    engine: Arc<dyn Engine>,
    keys: NamespaceKeys,
    /// It may be out of date. A read notices that by a missing pin, and a batch by its guard.
    chain: Mutex<Arc<Chain>>,
}

/// Whether a copy has a key from its source. Sessions, their request slots, locks and counters are each volume's own.
pub fn is_inherited(key: &[u8]) -> bool {
    match keys::namespace_kind(key) {
        Some(kind::INODE) => key.get(keys::SUFFIX_START + 9) != Some(&part::LOCKS),
        kind => kind.is_some_and(|kind| INHERITED_KINDS.contains(&kind)),
    }
}

/// The value that hides a key of the base. No other is encoded as nothing.
fn whiteout() -> Value {
    record::stored(&())
}

pub fn is_whiteout(value: &[u8]) -> bool {
    value.len() <= 10 && record::decode::<()>(value).is_ok()
}

/// The same key in another volume's namespace.
fn moved(key: &[u8], to: NamespaceKeys) -> Key {
    [&to.all(), &key[keys::SUFFIX_START..]].concat()
}

impl Layers {
    pub async fn open(engine: Arc<dyn Engine>, volume: VolumeId) -> Result<Self> {
        let layers = Self { engine, keys: keys::namespace(volume), chain: Mutex::default() };
        layers.reload().await?;
        Ok(layers)
    }

    pub fn chain(&self) -> Arc<Chain> {
        self.chain.lock().clone()
    }

    pub async fn reload(&self) -> Result<Arc<Chain>> {
        let own = StoredLineage::read(&*self.engine, self.keys.volume).await?;
        let mut bases = Vec::new();
        let mut next = own.lineage.base;
        while let Some(base) = next {
            if bases.len() > MAX_DEPTH {
                return Err(Error::Damaged(format!("volume {} is a copy of itself", self.keys.volume)));
            }
            bases.push(base);
            next = StoredLineage::read(&*self.engine, base.volume).await?.lineage.base;
        }
        let chain = Arc::new(Chain { own, bases });
        *self.chain.lock() = chain.clone();
        Ok(chain)
    }

    /// Whether the volume's own key with this value is also a copy's.
    pub fn is_pinned(&self, value: &[u8]) -> bool {
        self.chain().own.lineage.last_pinned >= Some(record::stamp_of(value).unwrap_or(0))
    }
}

#[cfg(test)]
mod tests;
