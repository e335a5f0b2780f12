//! Adding groups to the map: how many a pool should have, and which targets share each.
//!
//! A lost drive is rebuilt from the other targets of its groups, onto one new target for each group. The more groups a
//! target is in, and the more those differ, the more of the pool shares that work. The price is a larger map, and more
//! sets of drives whose loss at one instant would lose some stripes.

use std::collections::BTreeSet;

use crate::{
    ids::{GroupId, TargetId},
    layout::Protection,
    pool_map::{Group, Load, PoolMap, Target, TooFewDomains},
};

/// Each target is in at least this many groups of a protection.
pub(crate) const FEWEST_GROUPS_PER_TARGET: u64 = 8;
const MOST_GROUPS_PER_TARGET: u64 = 256;
/// Beyond this many groups of a protection, each target is in fewer, since every process has the whole map in memory.
const MOST_GROUPS: u64 = 1 << 17;
/// How many targets of equal load are weighed for each position.
const CHOICES: usize = 24;

/// In how many groups of a protection each target should be, on average, in a pool of so many.
pub fn groups_per_target(targets: usize, protection: Protection) -> u64 {
    let targets = targets.max(1) as u64;
    let affordable = MOST_GROUPS * u64::from(protection.width()) / targets;
    (targets / 4).min(affordable).clamp(FEWEST_GROUPS_PER_TARGET, MOST_GROUPS_PER_TARGET)
}

/// Adds groups of the least loaded targets. Groups that follow one another therefore have few targets in common.
pub(crate) struct Grouping<'a> {
    map: &'a mut PoolMap,
    protection: Protection,
    memberships: &'a mut [u64],
    /// The targets that may be used, the least loaded first.
    queue: BTreeSet<(Load, TargetId)>,
    /// For each target, a bit for each other that it shares a group with.
    partners: Vec<Vec<u64>>,
}

impl<'a> Grouping<'a> {
    pub fn new(
        map: &'a mut PoolMap,
        protection: Protection,
        memberships: &'a mut [u64],
        usable: &[TargetId],
    ) -> Self {
        let next = GroupId(map.groups.len() as u32);
        let queue = usable.iter().map(|&id| (map.load(id, memberships[id.0 as usize], next), id)).collect();
        let mut partners = vec![vec![0; map.targets.len().div_ceil(64)]; map.targets.len()];
        for group in map.groups_of(protection) {
            note_partners(&mut partners, group);
        }
        Self { map, protection, memberships, queue, partners }
    }

    /// Adds groups until the targets are in as many, on average, as suits their number.
    pub fn fill(&mut self) -> Result<(), TooFewDomains> {
        let wanted = groups_per_target(self.queue.len(), self.protection) * self.queue.len() as u64;
        let lacking = wanted.saturating_sub(self.memberships.iter().sum());
        for _ in 0..lacking.div_ceil(self.protection.width().into()) {
            self.add(None)?;
        }
        Ok(())
    }

    /// Adds groups until even the smallest target is in the fewest that any should be.
    pub fn include_all(&mut self) -> Result<(), TooFewDomains> {
        while let Some(needy) =
            self.queue.iter().find(|(_, id)| self.memberships[id.0 as usize] < FEWEST_GROUPS_PER_TARGET)
        {
            self.add(Some(*needy))?;
        }
        Ok(())
    }

    fn add(&mut self, first: Option<(Load, TargetId)>) -> Result<(), TooFewDomains> {
        let mut chosen = Vec::from_iter(first);
        while chosen.len() < self.protection.width().into() {
            let next = self.best_beside(&chosen);
            chosen.push(next.ok_or(TooFewDomains { protection: self.protection, domains: chosen.len() })?);
        }

        let id = GroupId(self.map.groups.len() as u32);
        for entry @ (_, target) in &chosen {
            self.queue.remove(entry);
            self.memberships[target.0 as usize] += 1;
            self.queue.insert((self.map.load(*target, self.memberships[target.0 as usize], id), *target));
        }
        let targets = chosen.into_iter().map(|(_, target)| target).collect();
        let group = Group { id, protection: self.protection, targets, generation: 0, moves: Vec::new() };
        note_partners(&mut self.partners, &group);
        self.map.groups.push(group);
        Ok(())
    }

    /// Among the least loaded targets of other domains, the one that shares groups with the fewest of those chosen.
    fn best_beside(&self, chosen: &[(Load, TargetId)]) -> Option<(Load, TargetId)> {
        let domain = |id: &TargetId| &self.map.targets[id.0 as usize].domain;
        let mut fitting = self
            .queue
            .iter()
            .filter(|(_, id)| chosen.iter().all(|(_, other)| domain(other) != domain(id)))
            .peekable();
        let least = fitting.peek()?.0;
        let shared = |id: TargetId| {
            let bits = &self.partners[id.0 as usize];
            chosen.iter().filter(|(_, other)| bits[other.0 as usize / 64] >> (other.0 % 64) & 1 == 1).count()
        };
        let equals = fitting.take(CHOICES).take_while(|(load, _)| load.is_level_with(least));
        equals.min_by_key(|(_, id)| shared(*id)).copied()
    }
}

fn note_partners(partners: &mut [Vec<u64>], group: &Group) {
    for one in &group.targets {
        for other in &group.targets {
            partners[one.0 as usize][other.0 as usize / 64] |= 1 << (other.0 % 64);
        }
    }
}

impl PoolMap {
    /// Adds groups of this protection until every usable target has its share of them.
    pub fn cover(
        &mut self,
        protection: Protection,
        is_usable: impl Fn(TargetId) -> bool,
    ) -> Result<(), TooFewDomains> {
        let mut memberships = self.memberships(protection);
        let takes = |target: &Target| is_usable(target.id) && !target.draining;
        self.draft(protection, &memberships, |target| takes(target).then_some(()))?;

        let usable: Vec<TargetId> =
            self.targets.iter().filter(|target| takes(target)).map(|target| target.id).collect();
        let mut grouping = Grouping::new(self, protection, &mut memberships, &usable);
        grouping.fill()?;
        grouping.include_all()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_map_of_a_huge_pool_stays_bounded_and_its_rebuilds_stay_wide() {
        let protection = Protection::new(8, 2).unwrap();
        for targets in [1_000, 8_000, 32_000] {
            let memberships = groups_per_target(targets, protection);
            assert!(memberships >= 40 && memberships * targets as u64 / 10 <= MOST_GROUPS, "{targets}");
        }
    }
}
