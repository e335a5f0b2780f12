//! A drive's own part of the pool map, which is worked out again only when a group has changed.

use std::collections::BTreeSet;

use millrace_core::{
    ids::{GroupId, TargetId},
    pool_map::{Edition, Group, PoolMap},
};

/// A position that the drive has in a group, or is being given.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Position {
    pub group: GroupId,
    pub index: usize,
}

pub(super) struct Holdings {
    pub map: PoolMap,
    pub edition: Edition,
    pub positions: BTreeSet<Position>,
}

impl Holdings {
    pub fn of(map: &PoolMap, target: TargetId) -> Self {
        let positions = map.groups.iter().filter_map(|group| position(group, target)).collect();
        Self { map: map.clone(), edition: map.edition(), positions }
    }

    pub fn follow(&mut self, map: &PoolMap, target: TargetId) {
        if self.map != *map {
            *self = Self::of(map, target);
        }
    }

    /// The groups in which the drive has a position, in order.
    pub fn groups(&self) -> impl Iterator<Item = &Group> {
        self.positions.iter().filter_map(|position| self.map.group(position.group))
    }
}

fn position(group: &Group, target: TargetId) -> Option<Position> {
    Some(Position { group: group.id, index: group.position_of(target)? })
}
