//! A list that is cheap to copy, and to compare with a copy that has since been changed a little.
//!
//! The pool map has tens of thousands of groups, and every change to one of them makes a new map while readers keep the
//! old. Copies therefore share their *chunks* until one is written to.

use std::{
    fmt,
    ops::{Index, IndexMut},
    sync::Arc,
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, ser::SerializeSeq};

const CHUNK: usize = 128;

/// It is encoded as a plain list. Every chunk but the last is full, and none is empty.
#[derive(Clone, PartialEq, Eq)]
pub struct Table<T: Eq>(Arc<Vec<Arc<Vec<T>>>>);

impl<T: Eq> Default for Table<T> {
    fn default() -> Self {
        Self(Arc::default())
    }
}

impl<T: Clone + Eq> Table<T> {
    pub fn len(&self) -> usize {
        self.0.last().map_or(0, |last| (self.0.len() - 1) * CHUNK + last.len())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, index: usize) -> Option<&T> {
        self.0.get(index / CHUNK)?.get(index % CHUNK)
    }

    pub fn get_mut(&mut self, index: usize) -> Option<&mut T> {
        self.get(index)?;
        Arc::make_mut(&mut Arc::make_mut(&mut self.0)[index / CHUNK]).get_mut(index % CHUNK)
    }

    pub fn first(&self) -> Option<&T> {
        self.get(0)
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &T> + Clone {
        self.0.iter().flat_map(|chunk| chunk.iter())
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut T> {
        Arc::make_mut(&mut self.0).iter_mut().flat_map(|chunk| Arc::make_mut(chunk).iter_mut())
    }

    pub fn push(&mut self, item: T) {
        let chunks = Arc::make_mut(&mut self.0);
        match chunks.last_mut().filter(|last| last.len() < CHUNK) {
            Some(last) => Arc::make_mut(last).push(item),
            None => chunks.push(Arc::new(vec![item])),
        }
    }

    pub fn pop(&mut self) -> Option<T> {
        let chunks = Arc::make_mut(&mut self.0);
        let item = Arc::make_mut(chunks.last_mut()?).pop();
        chunks.pop_if(|last| last.is_empty());
        item
    }

    /// The items that `earlier` lacks, or has with another value.
    pub fn changed_since<'a>(&'a self, earlier: &'a Self) -> impl Iterator<Item = &'a T> {
        let chunks = self.0.iter().enumerate().map(|(number, chunk)| (chunk, earlier.0.get(number)));
        chunks.filter(|(chunk, old)| *old != Some(chunk)).flat_map(|(chunk, old)| {
            let is_new = move |(index, item): &(usize, &T)| old.and_then(|old| old.get(*index)) != Some(item);
            chunk.iter().enumerate().filter(is_new).map(|(_, item)| item)
        })
    }
}

impl<T: Clone + Eq> Index<usize> for Table<T> {
    type Output = T;

    fn index(&self, index: usize) -> &T {
        &self.0[index / CHUNK][index % CHUNK]
    }
}

impl<T: Clone + Eq> IndexMut<usize> for Table<T> {
    fn index_mut(&mut self, index: usize) -> &mut T {
        &mut Arc::make_mut(&mut Arc::make_mut(&mut self.0)[index / CHUNK])[index % CHUNK]
    }
}

impl<T: Clone + Eq> FromIterator<T> for Table<T> {
    fn from_iter<I: IntoIterator<Item = T>>(items: I) -> Self {
        let mut table = Self::default();
        for item in items {
            table.push(item);
        }
        table
    }
}

impl<T: Clone + Eq + fmt::Debug> fmt::Debug for Table<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

impl<T: Clone + Eq + Serialize> Serialize for Table<T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut list = serializer.serialize_seq(Some(self.len()))?;
        for item in self.iter() {
            list.serialize_element(item)?;
        }
        list.end()
    }
}

impl<'de, T: Clone + Eq + Deserialize<'de>> Deserialize<'de> for Table<T> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Ok(Vec::deserialize(deserializer)?.into_iter().collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::record;

    #[test]
    fn a_table_is_a_list_whose_copies_stay_as_they_were() {
        let mut random = fastrand::Rng::with_seed(1);
        let mut list: Vec<(usize, u8)> = (0..CHUNK - 3).map(|index| (index, 0)).collect();
        let mut table: Table<_> = list.iter().copied().collect();
        for _ in 0..500 {
            let earlier_list = list.clone();
            let earlier = table.clone();
            for _ in 0..random.usize(..6) {
                let index = random.usize(..list.len());
                match random.u8(..4) {
                    0 => assert_eq!(table.pop(), list.pop()),
                    1 => {
                        list[index].1 = random.u8(..2);
                        table[index] = list[index];
                    }
                    _ => {
                        table.push((list.len(), 0));
                        list.push((list.len(), 0));
                    }
                }
            }
            assert_eq!(record::stored(&table), record::stored(&list));
            assert!(earlier.iter().eq(&earlier_list));
            let changed = list.iter().filter(|item| earlier_list.get(item.0) != Some(item));
            assert!(table.changed_since(&earlier).eq(changed));
            assert_eq!(table == earlier, list == earlier_list);
        }
    }
}
