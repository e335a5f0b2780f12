//! Which targets to avoid, and which groups new stripes go to.

use std::time::Duration;

use millrace_core::{
    ids::{GroupId, TargetId},
    layout::{Layout, Protection},
    pool_map::Group,
};
use millrace_protocol::view::PoolView;
use tokio::time::Instant;

use super::PoolClient;

/// A target that failed a request is avoided for this long.
const SUSPICION: Duration = Duration::from_secs(5);
/// A drive with less room than this gets new stripes only if there is no other.
const NEARLY_FULL_BYTES: u64 = 64 << 20;
/// How many groups of a large map are tried as the first of a blob's, and how far the others may be from it.
const SAMPLES: usize = 32;
const SAMPLED_RUN: usize = 256;

/// The best groups that a pool has for new stripes.
pub(crate) struct GroupChoice {
    /// In random order. It is empty if no group of the protection is open.
    pub groups: Vec<GroupId>,
    /// How many targets of each are down or suspected.
    pub unusable_targets: usize,
}

impl GroupChoice {
    pub fn is_healthy(&self) -> bool {
        self.unusable_targets == 0
    }
}

/// How poor a home a group is for new stripes. The first field counts most.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Rating {
    unusable_targets: usize,
    unfit_targets: usize,
}

/// Whether a target is up, has room, keeps pace, and is not being drained.
fn is_fit(view: &PoolView, target: TargetId) -> bool {
    view.served(target).is_some_and(|drive| drive.room_bytes() > NEARLY_FULL_BYTES && !drive.activity.is_slow)
        && view.map.target(target).is_some_and(|drive| !drive.draining)
}

impl PoolClient {
    /// Has reads and new stripes avoid a target for a while.
    pub(crate) fn suspect(&self, target: TargetId) {
        self.common.suspects.lock().insert(target, Instant::now());
    }

    /// Whether a target is up, and not suspected.
    pub(crate) fn is_usable(&self, view: &PoolView, target: TargetId) -> bool {
        view.served(target).is_some()
            && self.common.suspects.lock().get(&target).is_none_or(|since| since.elapsed() > SUSPICION)
    }

    fn rate(&self, view: &PoolView, group: &Group) -> Rating {
        let targets = || group.targets.iter().copied();
        Rating {
            unusable_targets: targets().filter(|&target| !self.is_usable(view, target)).count(),
            unfit_targets: targets().filter(|&target| !is_fit(view, target)).count(),
        }
    }

    /// Chooses up to `count` open groups, from among those with the fewest troubled drives. They follow one another in
    /// the map from a random one on, since such groups have few drives in common and cost the catalog one key.
    pub(crate) fn choose_groups(&self, view: &PoolView, protection: Protection, count: usize) -> GroupChoice {
        let mut choice = self
            .sample_groups(view, protection, count)
            .unwrap_or_else(|| self.best_groups(view, protection, count));
        fastrand::shuffle(&mut choice.groups);
        choice
    }

    /// Looks for faultless groups in a few places of a large map, so that a blob's cost does not grow with the pool.
    fn sample_groups(&self, view: &PoolView, protection: Protection, count: usize) -> Option<GroupChoice> {
        let all = &view.map.groups;
        let is_faultless = |group: &&Group| {
            group.protection == protection && group.is_open() && self.rate(view, group) == Rating::default()
        };
        let mut starts =
            (0..SAMPLES).take_while(|_| all.len() > SAMPLED_RUN).map(|_| fastrand::usize(..all.len()));
        let start = starts.find(|start| is_faultless(&&all[*start]))?;
        let run = (start..start + SAMPLED_RUN).map(|place| &all[place % all.len()]);
        let groups: Vec<GroupId> = run.filter(is_faultless).take(count).map(|group| group.id).collect();
        (groups.len() == count).then_some(GroupChoice { groups, unusable_targets: 0 })
    }

    fn best_groups(&self, view: &PoolView, protection: Protection, count: usize) -> GroupChoice {
        let open = view.map.groups_of(protection).filter(|group| group.is_open());
        let rated: Vec<(Rating, GroupId)> = open.map(|group| (self.rate(view, group), group.id)).collect();
        let best = rated.iter().map(|(rating, _)| *rating).min().unwrap_or_default();

        let mut groups: Vec<GroupId> =
            rated.into_iter().filter(|(rating, _)| *rating == best).map(|(_, id)| id).collect();
        let start = fastrand::choice(0..groups.len()).unwrap_or(0);
        groups.rotate_left(start);
        groups.truncate(count);
        GroupChoice { groups, unusable_targets: best.unusable_targets }
    }

    /// The narrower layout that new stripes must have for now, if too many drives are down for this one.
    pub(crate) fn narrowed(&self, layout: Layout) -> Option<Layout> {
        let view = self.view();
        let protection = view.narrowing(layout.protection).filter(|narrow| view.has_whole_group(*narrow))?;
        Some(Layout { protection, ..layout })
    }
}
