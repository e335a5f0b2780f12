//! A process's copy of the keys that describe the pool: its map, its nodes, its notices and its volumes.
//!
//! A picture is given the engine's own keys and values, whether they come from the engine or from another process's
//! picture, and gives the same back. It keeps the map and the nodes decoded, so that a [`PoolView`] is cheap to make
//! after each change. A record that cannot be read is kept, and is an error to whoever needs it.

pub mod keys;
mod map;
mod news;

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Bound::{Included, Unbounded},
    sync::{Arc, OnceLock},
};

use millrace_core::{
    ids::TargetId,
    layout::Protection,
    pool_map::{Group, PoolMap, Target},
    record,
};
use serde::de::DeserializeOwned;

use self::map::Rows;
pub use self::{
    map::{Head, digest},
    news::{Cursor, Extent, News, Question, Scope, Wait},
};
use crate::{
    error::{Error, Result},
    view::{NodeReport, Notices, PoolView},
};

type Key = Vec<u8>;
type Value = Vec<u8>;

/// What takes a picture to a later state.
#[derive(Debug, Default)]
pub struct Update {
    /// Whether the keys that it does not name are gone.
    pub is_whole: bool,
    /// Whether the targets and groups that it does not name stay all the same.
    pub keeps_map: bool,
    pub writes: BTreeMap<Key, Option<Value>>,
    pub is_metadata_full: bool,
}

#[derive(Default)]
pub struct Picture {
    targets: Rows<Target>,
    groups: Rows<Group>,
    /// Every other key.
    others: BTreeMap<Key, Value>,
    /// The reports among those, decoded. They are in the order of their keys, and so oldest first.
    nodes: BTreeMap<Key, Result<Arc<NodeReport>>>,
    is_metadata_full: bool,
    view: OnceLock<Result<Arc<PoolView>>>,
}

pub fn no_pool() -> Error {
    Error::Unavailable("the engine holds no pool".into())
}

impl Picture {
    pub fn of(entries: impl IntoIterator<Item = (Key, Value)>, is_metadata_full: bool) -> Self {
        let mut picture = Self { is_metadata_full, ..Self::default() };
        for (key, value) in entries {
            picture.set(&key, Some(value));
        }
        picture
    }

    /// Applies an update, and returns the keys whose values that has changed.
    pub fn apply(
        &mut self,
        Update { is_whole, keeps_map, mut writes, is_metadata_full }: Update,
    ) -> Vec<Key> {
        if is_whole {
            for (key, _) in self.entries(&[], !keeps_map) {
                writes.entry(key).or_insert(None);
            }
        }
        let mut changed = Vec::new();
        for (key, value) in writes {
            if self.get(&key) != value {
                self.set(&key, value);
                changed.push(key);
            }
        }
        if is_metadata_full != self.is_metadata_full || changed.iter().any(|key| Scope::Pool.has(key)) {
            self.view.take();
        }
        self.is_metadata_full = is_metadata_full;
        changed
    }

    fn set(&mut self, key: &[u8], value: Option<Value>) {
        if let Some(place) = keys::id_in(key, keys::GROUPS) {
            return self.groups.set(place, value);
        }
        if let Some(place) = keys::id_in(key, keys::TARGETS) {
            return self.targets.set(place, value);
        }
        let Some(value) = value else {
            self.nodes.remove(key);
            self.others.remove(key);
            return;
        };
        if key.starts_with(keys::STORAGE_NODES) {
            self.nodes.insert(key.to_vec(), record::decode(&value).map(Arc::new).map_err(Error::from));
        }
        self.others.insert(key.to_vec(), value);
    }

    pub fn get(&self, key: &[u8]) -> Option<Value> {
        match (keys::id_in(key, keys::GROUPS), keys::id_in(key, keys::TARGETS)) {
            (Some(place), _) => self.groups.get(place),
            (_, Some(place)) => self.targets.get(place),
            _ => self.others.get(key).cloned(),
        }
    }

    pub fn record<T: DeserializeOwned>(&self, key: &[u8]) -> Result<Option<T>> {
        Ok(self.get(key).map(|value| record::decode(&value)).transpose()?)
    }

    /// Every key of a scope from this one on, in order, with its value. Targets and groups are among them if `has_map`.
    pub fn entries_in<'a>(
        &'a self,
        scope: Scope,
        from: &'a [u8],
        has_map: bool,
    ) -> impl Iterator<Item = (Key, Value)> + 'a {
        self.entries(from, has_map && scope.has(keys::GROUPS)).filter(move |(key, _)| scope.has(key))
    }

    fn entries<'a>(&'a self, from: &'a [u8], has_map: bool) -> impl Iterator<Item = (Key, Value)> + 'a {
        let others = move |start: &'a [u8], end: &'a [u8]| {
            let range = self.others.range::<[u8], _>((Included(start.max(from)), Unbounded));
            range.take_while(move |(key, _)| ***key < *end).map(|(key, value)| (key.clone(), value.clone()))
        };
        others(&[], keys::GROUPS)
            .chain(has_map.then(|| self.groups.entries(from)).into_iter().flatten())
            .chain(others(keys::GROUPS, keys::TARGETS))
            .chain(has_map.then(|| self.targets.entries(from)).into_iter().flatten())
            .chain(others(keys::TARGETS, &[0xff]))
    }

    /// The keys with a prefix, which must not be that of the targets or the groups, and their values.
    pub fn under<'a>(&'a self, prefix: &'a [u8]) -> impl Iterator<Item = (&'a Key, &'a Value)> {
        let range = self.others.range::<[u8], _>((Included(prefix), Unbounded));
        range.take_while(move |(key, _)| key.starts_with(prefix))
    }

    pub fn records<T: DeserializeOwned>(&self, prefix: &[u8]) -> Result<Vec<T>> {
        self.under(prefix).map(|(_, value)| Ok(record::decode(value)?)).collect()
    }

    pub fn node_count(&self) -> usize {
        self.nodes.len()
    }

    pub fn is_metadata_full(&self) -> bool {
        self.is_metadata_full
    }

    pub fn head(&self) -> Result<Option<Head>> {
        self.others.get(keys::POOL).map(|value| Head::decode(value)).transpose()
    }

    /// The head, if the picture has the whole map that goes with it.
    pub fn sound_head(&self) -> Option<Head> {
        self.map().ok()?.and(self.head().ok()?)
    }

    /// The pool map, unless the engine holds no pool.
    pub fn map(&self) -> Result<Option<PoolMap>> {
        let Some(value) = self.others.get(keys::POOL) else { return Ok(None) };
        let Ok(Head { pool, sweeps_from, epoch, format, digest }) = record::decode(value) else {
            // In format 1, the value is the whole map.
            return Ok(Some(record::decode(value)?));
        };
        let Self { targets, groups, .. } = self;
        if !targets.is_sound() || !groups.is_sound() || targets.digest.wrapping_add(groups.digest) != digest {
            return Err(Error::Damaged("a record of the pool map is missing or damaged".into()));
        }
        let targets = targets.table.clone();
        Ok(Some(PoolMap { pool, targets, groups: groups.table.clone(), sweeps_from, epoch, format }))
    }

    /// The view of the pool. It is the same value until something in it has changed.
    pub fn view(&self) -> Result<Arc<PoolView>> {
        self.view.get_or_init(|| self.make_view().map(Arc::new)).clone()
    }

    fn make_view(&self) -> Result<PoolView> {
        let map = self.map()?.ok_or_else(no_pool)?;
        let nodes = self.nodes.values().cloned().collect::<Result<_>>()?;
        let notice = |key| self.record::<u64>(key).map(Option::unwrap_or_default);
        let notices = Notices {
            backup_wanted: notice(keys::BACKUP_WANTED)?,
            trash_bytes: notice(keys::TRASH_BYTES)?,
            is_freeing: notice(keys::IS_FREEING)? != 0,
            is_metadata_full: self.is_metadata_full,
        };
        let flags = self.under(keys::INCOMPLETE).filter_map(|(key, _)| keys::id_in(key, keys::INCOMPLETE));
        let incomplete: BTreeSet<TargetId> = flags.map(TargetId).collect();

        // The pool's first protection counts even while no volume has it.
        let mut in_use = Vec::from_iter(map.groups.first().map(|group| group.protection));
        for (key, _) in self.under(keys::IN_USE) {
            if let [.., data, parity] = key[..]
                && let Ok(protection) = Protection::new(data, parity)
                && !in_use.contains(&protection)
            {
                in_use.push(protection);
            }
        }

        let mut view = PoolView::new(map, nodes, incomplete, in_use, notices);
        view.leaving = self.record(keys::LEAVING)?.unwrap_or_default();
        Ok(view)
    }
}

#[cfg(test)]
mod tests {
    use millrace_core::ids::{GroupId, PoolId};

    use super::*;

    #[test]
    fn a_picture_gives_back_what_it_was_given_and_has_a_map_only_if_no_record_is_amiss() {
        let protection = Protection::new(1, 0).unwrap();
        let group = |id, generation| Group {
            id: GroupId(id),
            protection,
            targets: vec![],
            generation,
            moves: vec![],
        };
        let mut map = PoolMap::new(PoolId::generate());
        map.groups = (0..4).map(|id| group(id, 0)).collect();
        let sum = map.groups.iter().map(|group| digest(&record::stored(group))).fold(0, u64::wrapping_add);
        let mut right: BTreeMap<Key, Value> =
            map.groups.iter().map(|group| (keys::group(group.id), record::stored(group))).collect();
        right.insert(keys::POOL.to_vec(), record::stored(&Head::of(&map, sum)));

        let mut random = fastrand::Rng::with_seed(1);
        let mut picture = Picture::default();
        let mut plain = BTreeMap::new();
        let mut whole_maps = 0;
        for _ in 0..3000 {
            let id = random.u32(..5);
            let mut update = Update::default();
            match random.u8(..12) {
                0 => update.writes.insert(keys::group(GroupId(id)), Some(vec![1])),
                1 => update.writes.insert(keys::group(GroupId(id)), Some(record::stored(&group(id, 1)))),
                2 => update.writes.insert(keys::group(GroupId(id)), Some(record::stored(&group(1, 0)))),
                3 => update.writes.insert(keys::group(GroupId(id)), None),
                4 => update.writes.insert([&b"C"[..], b"ph", b"pz"][id as usize % 3].to_vec(), Some(vec![2])),
                5 => {
                    update.is_whole = true;
                    update.writes =
                        right.iter().map(|(key, value)| (key.clone(), Some(value.clone()))).collect();
                    plain.clear();
                    None
                }
                _ => update
                    .writes
                    .insert(keys::group(GroupId(id)), right.get(&keys::group(GroupId(id))).cloned()),
            };
            plain.extend(update.writes.clone());
            picture.apply(update);

            let present: BTreeMap<Key, Value> =
                plain.iter().filter_map(|(key, value)| Some((key.clone(), value.clone()?))).collect();
            let from = [vec![], keys::group(GroupId(2)), keys::POOL.to_vec()][id as usize % 3].clone();
            assert!(
                picture.entries(&from, true).eq(present.clone().into_iter().filter(|(key, _)| *key >= from))
            );
            let is_right = present.iter().filter(|(key, _)| Scope::Pool.has(key)).eq(&right);
            assert_eq!(picture.map().ok().flatten(), is_right.then(|| map.clone()));
            whole_maps += usize::from(is_right);
        }
        assert!(whole_maps > 100);
    }
}
