//! What a node should do about each revision that the pool keeps.
//!
//! A node that a claim lists as warm stages both what the claim's pods get now and what they will get next. Any node
//! also keeps whole what a pod has bind-mounted, since nothing else could bring that pod a missing file.
//!
//! A team whose part of the cache is limited spends it on its revisions in the order of their ranks.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, HashMap},
};

use millrace_dataset::cache::{Key, Rank, estimate};
use millrace_protocol::{
    dataset::{DatasetState, Revision, Standing, node_key},
    volume::Volume,
};

/// What this node should do about one revision.
#[derive(Clone, Debug, PartialEq)]
pub struct Goal {
    pub revision: Revision,
    pub rank: Rank,
    /// The limit on the rate of staging, if there is one.
    pub bytes_per_second: Option<u64>,
    /// The most of the cache that the team may have.
    team_bytes: Option<u64>,
}

impl Goal {
    /// Whether the node should have a tree of the revision: it is to be warm, or a pod has it mounted.
    pub fn needs_tree(&self) -> bool {
        self.rank.warm || self.rank.in_use
    }
}

/// How the node's pods use a revision.
#[derive(Clone, Copy, PartialEq)]
enum Use {
    Unmounted,
    /// Only through FUSE, which fetches whatever is missing.
    ThroughFuse,
    /// Some pod got the tree whole, and counts on its staying so.
    BindMounted,
}

/// The goal for every revision of `datasets`, on the node of this key. `mounted` has the trees that have mount
/// references, each with whether any pod got it whole.
pub fn plan(datasets: &[Volume], node: u64, mounted: &HashMap<Key, bool>) -> BTreeMap<Key, Goal> {
    let mut goals = BTreeMap::new();
    for Volume { id, dataset, .. } in datasets {
        for revision in &dataset.revisions {
            let key = Key { volume: *id, digest: revision.digest.clone() };
            let usage = match mounted.get(&key) {
                None => Use::Unmounted,
                Some(false) => Use::ThroughFuse,
                Some(true) => Use::BindMounted,
            };
            goals.insert(key, goal(dataset, revision, node, usage));
        }
    }
    set_allowances(&mut goals);
    goals
}

/// Gives an allowance to each revision that does not fit its team's part of the cache after those of higher rank.
fn set_allowances(goals: &mut BTreeMap<Key, Goal>) {
    let mut limited = Vec::from_iter(goals.values_mut().filter(|goal| goal.team_bytes.is_some()));
    // What a pod has mounted cannot give way.
    limited.sort_by_key(|goal| Reverse((goal.rank.in_use, goal.needs_tree(), goal.rank.order())));
    let mut spent: HashMap<u64, u64> = HashMap::new();
    for goal in limited {
        let spent = spent.entry(goal.rank.team).or_default();
        let left = goal.team_bytes.unwrap_or(u64::MAX).saturating_sub(*spent);
        let needed = estimate(&goal.revision);
        goal.rank.allowance_bytes = (needed > left).then_some(left);
        *spent += needed.min(left);
    }
}

fn goal(dataset: &DatasetState, revision: &Revision, node: u64, usage: Use) -> Goal {
    let claims = dataset.claims.iter().filter(|claim| {
        let current = dataset.served(claim);
        let next = dataset.revision(claim.policy.revision.as_deref());
        current == Some(revision) || next == Some(revision)
    });
    let policies: Vec<_> = claims.map(|claim| &claim.policy).collect();
    let warm_here: Vec<_> = policies.iter().filter(|policy| policy.warm_nodes.contains(&node)).collect();

    // A revision that several teams read is charged to one: the least limited of those that want it here.
    let wanting = if warm_here.is_empty() {
        policies.clone()
    } else {
        warm_here.iter().map(|policy| **policy).collect()
    };
    let any = dataset.claims.first().map(|claim| &claim.policy);
    let payer =
        wanting.into_iter().max_by_key(|policy| policy.standing.cache_bytes.unwrap_or(u64::MAX)).or(any);
    let Standing { team, cache_bytes, .. } = payer.map(|policy| policy.standing.clone()).unwrap_or_default();

    let rank = Rank {
        pinned: warm_here.iter().any(|policy| policy.pinned),
        priority: policies.iter().map(|policy| policy.priority).max(),
        in_use: usage != Use::Unmounted,
        warm: usage == Use::BindMounted || !warm_here.is_empty(),
        team: node_key(&team),
        precedence: policies.iter().map(|policy| policy.standing.precedence).max().unwrap_or(i32::MIN),
        allowance_bytes: None,
    };

    let bytes_per_second = if usage == Use::BindMounted {
        None
    } else {
        // The loosest limit applies, and no limit is the loosest of all.
        let limits = warm_here.iter().map(|policy| policy.bytes_per_second);
        limits.max_by_key(|limit| limit.unwrap_or(u64::MAX)).flatten()
    };
    Goal { revision: revision.clone(), rank, bytes_per_second, team_bytes: cache_bytes }
}
