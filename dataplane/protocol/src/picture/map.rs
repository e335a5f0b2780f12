//! The pool map as the engine has it: a head, and a record for each target and each group.

use std::collections::BTreeMap;

use millrace_core::{
    ids::PoolId,
    pool_map::{Group, PoolMap, Target},
    record,
    table::Table,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use super::keys;
use crate::error::{Error, Result};

/// The value of the key `pool`. Every change to the map is guarded on it and rewrites it, so two maps with the same head
/// are the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Head {
    pub pool: PoolId,
    pub sweeps_from: u32,
    pub epoch: u64,
    pub format: u32,
    /// The sum of [`digest`] over the records of all targets and groups, which shows if one is lost or out of date.
    pub digest: u64,
}

impl Head {
    pub fn of(map: &PoolMap, digest: u64) -> Self {
        Self { pool: map.pool, sweeps_from: map.sweeps_from, epoch: map.epoch, format: map.format, digest }
    }

    /// Also reads the value that format 1 had, which is the whole map.
    pub fn decode(value: &[u8]) -> Result<Self> {
        let whole =
            |error| record::decode(value).map(|map| Self::of(&map, 0)).map_err(|_| Error::from(error));
        record::decode(value).or_else(whole)
    }
}

/// What a target's or a group's record adds to the head's digest.
pub fn digest(value: &[u8]) -> u64 {
    // A record ends with its checksum. The square keeps changes to two records from cancelling out.
    let checksum = u64::from(value.last_chunk().map_or(0, |last| u32::from_le_bytes(*last)));
    checksum.wrapping_mul(checksum + 1) / 2 + 1
}

/// A target or a group, whose id is its place in the map.
pub(super) trait Row: Clone + Eq + Serialize + DeserializeOwned {
    const PREFIX: &[u8];

    fn place(&self) -> u32;
}

impl Row for Target {
    const PREFIX: &[u8] = keys::TARGETS;

    fn place(&self) -> u32 {
        self.id.0
    }
}

impl Row for Group {
    const PREFIX: &[u8] = keys::GROUPS;

    fn place(&self) -> u32 {
        self.id.0
    }
}

/// The records of the targets, or of the groups.
pub(super) struct Rows<T: Row> {
    pub table: Table<T>,
    /// The records that cannot be read, and those that come after one that cannot be read or is missing.
    strays: BTreeMap<u32, Vec<u8>>,
    pub digest: u64,
}

impl<T: Row> Default for Rows<T> {
    fn default() -> Self {
        Self { table: Table::default(), strays: BTreeMap::new(), digest: 0 }
    }
}

impl<T: Row> Rows<T> {
    pub fn get(&self, place: u32) -> Option<Vec<u8>> {
        self.table.get(place as usize).map(record::stored).or_else(|| self.strays.get(&place).cloned())
    }

    /// The records, in the order of their keys, from a key on.
    pub fn entries<'a>(&'a self, from: &'a [u8]) -> impl Iterator<Item = (Vec<u8>, Vec<u8>)> + 'a {
        let key = |place: u32| [T::PREFIX, &place.to_be_bytes()].concat();
        let places = (0..self.table.len() as u32).chain(self.strays.keys().copied());
        let wanted = places.skip_while(move |place| *key(*place) < *from);
        wanted.filter_map(move |place| Some((key(place), self.get(place)?)))
    }

    pub fn set(&mut self, place: u32, value: Option<Vec<u8>>) {
        let old = self.get(place).as_deref().map_or(0, digest);
        self.digest = self.digest.wrapping_sub(old).wrapping_add(value.as_deref().map_or(0, digest));

        let read =
            |place: u32, value: &[u8]| record::decode::<T>(value).ok().filter(|row| row.place() == place);
        if let Some(known) = self.table.get_mut(place as usize)
            && let Some(row) = value.as_deref().and_then(|value| read(place, value))
        {
            *known = row;
            return;
        }

        while self.table.len() > place as usize
            && let Some(row) = self.table.pop()
        {
            self.strays.insert(row.place(), record::stored(&row));
        }
        match value {
            Some(value) => self.strays.insert(place, value),
            None => self.strays.remove(&place),
        };
        while let Some(next) = self.strays.first_entry()
            && let Some(row) =
                read(self.table.len() as u32, next.get()).filter(|row| row.place() == *next.key())
        {
            next.remove();
            self.table.push(row);
        }
    }

    pub fn is_sound(&self) -> bool {
        self.strays.is_empty()
    }
}
