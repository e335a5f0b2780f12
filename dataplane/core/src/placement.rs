//! Deciding which shards should move: off drives that are gone or draining, and onto new ones.
//!
//! This only edits the map. A move copies one position of a group and nothing else, and ends only when every
//! shard has arrived, so no decision here can lose data; a poor one wastes work.
//!
//! A group takes no new blobs during a move. So the last open group of a protection is never closed, and drains and
//! balancing close at most about half of the groups at once.

use std::collections::BTreeSet;

use crate::{
    grouping::{FEWEST_GROUPS_PER_TARGET, Grouping, groups_per_target},
    ids::{GroupId, TargetId},
    layout::Protection,
    pool_map::{Group, Load, Move, PoolMap, Purpose, Target},
};

/// How a target is doing, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Presence {
    Up,
    /// Slow or nearly full: it takes shards only to restore protection.
    Strained,
    Full,
    /// Down, and expected back.
    Away,
    Gone,
}

/// One round of planning. `presence` has an entry for each target.
pub fn plan(map: &mut PoolMap, presence: &[Presence]) {
    for protection in map.protections() {
        let mut planner = Planner { memberships: Vec::new(), map, presence, protection };
        planner.cancel_moves();
        planner.memberships = planner.map.memberships(protection);
        planner.keep_writable();
        planner.replace();
        planner.balance();
        planner.keep_writable();
    }
}

/// One position of one group.
#[derive(Clone, Copy)]
struct Position {
    group: GroupId,
    index: usize,
}

/// One round of planning for the groups of one protection.
struct Planner<'a> {
    map: &'a mut PoolMap,
    presence: &'a [Presence],
    protection: Protection,
    /// For each target, how many of those groups it will be in once all moves are done.
    memberships: Vec<u64>,
}

impl Planner<'_> {
    /// A target's presence. One that joined after the presences were taken is waited for.
    fn presence(&self, target: TargetId) -> Presence {
        self.presence.get(target.0 as usize).copied().unwrap_or(Presence::Away)
    }

    fn target(&self, id: TargetId) -> &Target {
        &self.map.targets[id.0 as usize]
    }

    fn groups(&self) -> Vec<Group> {
        self.map.groups_of(self.protection).cloned().collect()
    }

    /// How many of a group's targets are down.
    fn down(&self, group: &Group) -> usize {
        group.targets.iter().filter(|&&target| self.presence(target) >= Presence::Away).count()
    }

    /// Why a position must go to another target, if it must.
    fn need(&self, group: &Group, position: usize) -> Option<Purpose> {
        let current = self.target(group.targets[position]);
        if self.presence(current.id) == Presence::Gone {
            Some(Purpose::Rebuild)
        } else if group.targets[..position].iter().any(|&other| self.target(other).domain == current.domain) {
            Some(Purpose::Spread)
        } else {
            current.draining.then_some(Purpose::Drain)
        }
    }

    /// Whether a target may be given a position for this purpose. Protection comes before a drain.
    fn accepts(&self, target: TargetId, purpose: Purpose) -> bool {
        let worst = if purpose <= Purpose::Spread { Presence::Strained } else { Presence::Up };
        self.presence(target) <= worst && (purpose == Purpose::Rebuild || !self.target(target).draining)
    }

    /// Whether the group would keep its targets in distinct domains.
    fn suits(&self, group: &Group, position: usize, to: TargetId) -> bool {
        let current = group.targets.iter().copied().enumerate();
        let arriving = group.moves.iter().map(|step| (usize::from(step.position), step.to));
        group.targets[position] != to
            && current
                .chain(arriving)
                .all(|(at, other)| at == position || self.target(other).domain != self.target(to).domain)
    }

    /// Calls off the moves that are no longer needed, or whose new target no longer suits.
    fn cancel_moves(&mut self) {
        for group in self.groups() {
            let still_good = |step: &Move| {
                let position = step.position.into();
                let need = self.need(&group, position);
                // A new manager takes a drive that is gone for one that is away, and must not start over.
                let wanted = need.is_some()
                    || step.purpose == Purpose::Balance
                    || self.presence(group.targets[position]) == Presence::Away;
                wanted
                    && self.accepts(step.to, need.unwrap_or(step.purpose))
                    && self.suits(&group, position, step.to)
            };
            let moves: Vec<Move> = group.moves.iter().copied().filter(still_good).collect();
            if moves != group.moves {
                self.map.groups[group.id.0 as usize] =
                    Group { moves, generation: group.generation + 1, ..group };
            }
        }
    }

    /// Gives writers one open group that is as whole as the pool allows. A drive that has been drained may be pulled
    /// at any moment, so it is not used.
    fn keep_writable(&mut self) {
        let rank = |target: &Target| {
            let is_drained = target.draining && self.memberships[target.id.0 as usize] == 0;
            (!is_drained).then(|| {
                (self.presence(target.id) >= Presence::Away, target.draining, self.presence(target.id))
            })
        };
        let Ok(draft) = self.map.draft(self.protection, &self.memberships, rank) else { return };
        let flaws = |group: &Group| {
            (self.down(group), group.targets.iter().filter(|&&id| self.target(id).draining).count())
        };
        if self.map.groups_of(self.protection).all(|group| !group.is_open() || flaws(group) > flaws(&draft)) {
            self.add(draft);
        }
    }

    /// Begins a move, unless that would close the last open group.
    fn begin(&mut self, Position { group: id, index: position }: Position, to: TargetId, purpose: Purpose) {
        if self.map.groups_of(self.protection).all(|group| group.id == id || !group.is_open()) {
            return;
        }
        let group = &mut self.map.groups[id.0 as usize];
        self.memberships[group.targets[position].0 as usize] -= 1;
        self.memberships[to.0 as usize] += 1;
        group.generation += 1;
        group.moves.push(Move { position: position as u8, to, purpose, began: group.generation });
    }

    fn may_close_another(&self) -> bool {
        let closed = self.map.groups_of(self.protection).filter(|group| !group.is_open()).count();
        2 * closed < self.map.groups_of(self.protection).count()
    }

    fn load(&self, target: TargetId, change: i64, group: GroupId) -> Load {
        self.map.load(target, self.memberships[target.0 as usize].saturating_add_signed(change), group)
    }

    /// Begins the moves that are needed. The least protected groups choose first.
    fn replace(&mut self) {
        let mut groups = self.groups();
        groups.sort_by_cached_key(|group| std::cmp::Reverse(self.down(group)));
        let mut duties = self.rebuild_duties();
        for group in groups {
            for index in 0..group.targets.len() {
                self.replace_at(Position { group: group.id, index }, &mut duties);
            }
        }
    }

    /// For each target, how much it has to do for the rebuilds that are needed or under way, in shards for each stripe.
    fn rebuild_duties(&self) -> Vec<u64> {
        let mut duties = vec![0; self.map.targets.len()];
        let has_lost = |group: &&Group| group.targets.iter().any(|id| self.presence(*id) == Presence::Gone);
        for group in self.map.groups_of(self.protection).filter(has_lost) {
            for source in &group.targets {
                duties[source.0 as usize] += 1;
            }
            for step in &group.moves {
                duties[step.to.0 as usize] += u64::from(self.protection.data());
            }
        }
        duties
    }

    fn replace_at(&mut self, position: Position, duties: &mut [u64]) {
        let group = &self.map.groups[position.group.0 as usize];
        let Some(purpose) = self.need(group, position.index) else { return };
        let is_under_way = group.moves_of(position.index).next().is_some();
        if is_under_way || (purpose == Purpose::Drain && group.is_open() && !self.may_close_another()) {
            return;
        }

        // A large pool rebuilds on the drives that have least to do, and leaves evenness to balancing. In a small one,
        // that would gain little time and move most shards twice.
        let is_large = groups_per_target(self.map.targets.len(), self.protection) > FEWEST_GROUPS_PER_TARGET;
        let duty =
            |to: TargetId| if is_large && purpose == Purpose::Rebuild { duties[to.0 as usize] } else { 0 };
        let targets = self.map.targets.iter().map(|target| target.id);
        let best = targets
            .filter(|&to| self.accepts(to, purpose) && self.suits(group, position.index, to))
            .min_by_key(|&to| {
                (self.target(to).draining, self.presence(to), duty(to), self.load(to, 1, group.id))
            });
        if let Some(to) = best {
            duties[to.0 as usize] += u64::from(self.protection.data());
            self.begin(position, to, purpose);
        }
    }

    /// Evens out the load of a pool that needs nothing more urgent, with at most one move to each target at a time.
    fn balance(&mut self) {
        let groups = self.groups();
        let moves = || groups.iter().flat_map(|group| &group.moves);
        if groups.iter().any(|group| self.down(group) > 0)
            || moves().any(|step| step.purpose != Purpose::Balance)
        {
            return;
        }

        let targets = self.map.targets.iter().map(|target| target.id);
        let mut takers: Vec<TargetId> = targets.filter(|&to| self.accepts(to, Purpose::Balance)).collect();
        takers.sort_by_key(|&to| self.load(to, 1, GroupId(0)));
        let busy: BTreeSet<TargetId> = moves().map(|step| step.to).collect();
        for &to in takers.iter().filter(|to| !busy.contains(to)) {
            let is_light = self.map.targets.iter().any(|from| self.evens_out(from.id, to));
            if is_light
                && let Some(position) = self.position_to_take(to)
                && self.may_close_another()
            {
                self.begin(position, to, Purpose::Balance);
            }
        }

        // Any sooner, new drives would be given empty groups in place of their share of the data.
        if self.map.groups_of(self.protection).all(Group::is_open) {
            // With too few domains, the pool keeps the groups that it has.
            let _ = Grouping::new(self.map, self.protection, &mut self.memberships, &takers).fill();
        }
    }

    /// The position of the most loaded target that `to` could relieve.
    fn position_to_take(&self, to: TargetId) -> Option<Position> {
        let open = self.map.groups_of(self.protection).filter(|group| group.is_open());
        let (group, index) = open
            .flat_map(|group| (0..group.targets.len()).map(move |index| (group, index)))
            // The first test is cheap, and rules out nearly every position of a balanced pool.
            .filter(|&(group, index)| {
                self.evens_out(group.targets[index], to) && self.suits(group, index, to)
            })
            .max_by_key(|&(group, index)| self.load(group.targets[index], 0, group.id))?;
        Some(Position { group: group.id, index })
    }

    /// Whether a move would leave its new target no fuller than its old one. Balancing makes only such moves, and so
    /// comes to an end.
    fn evens_out(&self, from: TargetId, to: TargetId) -> bool {
        let capacity = |target| u128::from(self.target(target).capacity_bytes.max(1));
        let count = |target: TargetId| u128::from(self.memberships[target.0 as usize]);
        (count(to) + 1) * capacity(from) <= count(from).saturating_sub(1) * capacity(to)
    }

    fn add(&mut self, group: Group) {
        for target in &group.targets {
            self.memberships[target.0 as usize] += 1;
        }
        self.map.groups.push(group);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{ids::DriveId, pool_map::tests::map_of};

    /// Plans and finishes moves until there are none, and returns them all.
    fn settle(map: &mut PoolMap, presence: &[Presence]) -> Vec<Move> {
        let mut done = Vec::new();
        for _ in 0..1000 {
            let before = map.clone();
            plan(map, presence);
            assert!(map.groups.iter().any(Group::is_open));
            for group in map.groups.iter_mut() {
                for step in group.moves.clone() {
                    group.finish(step);
                    done.push(step);
                }
            }
            if *map == before {
                return done;
            }
        }
        panic!("the plan never settles");
    }

    fn pool(rng: &mut fastrand::Rng) -> (PoolMap, Protection) {
        let protection = Protection::new(rng.u8(1..6), rng.u8(1..3)).unwrap();
        let mut map = map_of(u32::from(protection.width()) + rng.u32(3..6), rng.u32(1..4));
        map.cover(protection, |_| true).unwrap();
        settle(&mut map, &[Presence::Up; 99]);
        (map, protection)
    }

    #[test]
    fn gone_draining_and_moved_drives_are_replaced_and_absent_ones_are_waited_for() {
        for seed in 0..60 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let mut presence = [Presence::Up; 99];
            let (mut map, protection) = pool(&mut rng);
            presence[0] = Presence::Away;
            assert_eq!(settle(&mut map, &presence), [], "seed {seed}");
            presence[0] = Presence::Gone;
            map.targets[1].draining = true;
            map.targets[2].domain = map.targets[3].domain.clone();
            settle(&mut map, &presence);
            assert_eq!(map.memberships(protection)[..2], [0, 0], "seed {seed}");
            assert_eq!(
                map.can_lose(&[protection], |id| id.0 > 1),
                Some(protection.parity().into()),
                "seed {seed}"
            );
        }
    }

    #[test]
    fn nearly_every_drive_of_a_large_pool_takes_part_in_a_rebuild() {
        let protection = Protection::new(4, 2).unwrap();
        for (nodes, drives) in [(100, 1), (50, 8), (1000, 1)] {
            let mut map = map_of(nodes, drives);
            map.cover(protection, |_| true).unwrap();
            let mut presence = vec![Presence::Up; map.targets.len()];
            assert_eq!(settle(&mut map, &presence), []);
            presence[7] = Presence::Gone;
            plan(&mut map, &presence);

            let closed = || map.groups.iter().filter(|group| !group.is_open());
            let writers: BTreeSet<_> = closed().map(|group| group.moves[0].to).collect();
            assert_eq!(writers.len(), closed().count());
            assert!(writers.len() >= map.targets.len() / 4);
            let all: BTreeSet<_> = closed().flat_map(|group| &group.targets).chain(&writers).collect();
            assert_eq!(all.len(), map.targets.len(), "{nodes} nodes");
        }
    }

    #[test]
    fn a_drained_drive_stays_empty_through_a_reboot_and_not_through_a_loss() {
        let protection = Protection::new(2, 1).unwrap();
        let mut map = map_of(4, 1);
        let mut presence = [Presence::Up; 4];
        map.cover(protection, |_| true).unwrap();
        map.targets[3].draining = true;
        for (state, is_used) in [(Presence::Up, false), (Presence::Away, false), (Presence::Gone, true)] {
            presence[0] = state;
            settle(&mut map, &presence);
            assert_eq!(map.memberships(protection)[3] > 0, is_used, "{state:?}");
        }
    }

    #[test]
    fn a_rebuild_is_called_off_when_the_drive_returns() {
        let (mut map, _) = pool(&mut fastrand::Rng::with_seed(1));
        let mut presence = [Presence::Up; 99];
        presence[0] = Presence::Gone;
        plan(&mut map, &presence);
        let mut group = map.groups.iter().find(|group| !group.is_open()).unwrap().clone();
        let step = group.moves[0];
        plan(&mut map, &[Presence::Up; 99]);
        assert!(
            map.groups.iter().flat_map(|group| &group.moves).all(|step| step.purpose == Purpose::Balance)
        );
        group = map.groups[group.id.0 as usize].clone();
        group.finish(step);
        assert_eq!(group, map.groups[group.id.0 as usize]);
    }

    #[test]
    fn a_new_drive_takes_a_share_by_its_size_and_little_else_moves() {
        for seed in 0..60 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (mut map, protection) = pool(&mut rng);
            let size = rng.u64(1..=3) << 39;
            let groups = map.groups.len();
            let new = map.admit(DriveId(uuid::Uuid::max()), ("new", ""), "new", size);
            let moves = settle(&mut map, &[Presence::Up; 99]);
            let all: u64 = map.targets.iter().map(|target| target.capacity_bytes).sum();
            let share = groups as f64 * f64::from(protection.width()) * size as f64 / all as f64;
            let taken = moves.iter().filter(|step| step.to == new).count() as f64;
            assert!((taken - share).abs() <= 1.0 + share / 6.0, "seed {seed}: {taken} of {share}");
            assert!(moves.len() as f64 <= 2.0 + share * 1.2, "seed {seed}: {} for {share}", moves.len());
        }
    }
}
