//! Noticing that an owner is busy, and asking for its volume to be split further or for a folder to be made wide.

use std::{collections::BTreeMap, time::Duration};

use millrace_core::ids::InodeId;
use millrace_protocol::{
    division::{MAX_PARTS, Redivision},
    metadata::{Call, Mutation, Query, Request},
};
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::Owner;
use crate::namespace::Namespace;

/// An owner must be busy for this long. Dividing pauses changes for a second, so a short burst is better left alone.
const WINDOW: Duration = Duration::from_secs(3);
/// With fewer mounts, they are the limit and not the owner.
const FEWEST_SESSIONS: usize = 8;
/// The parts of a volume that is split for the first time, if the pool has as many nodes.
const FIRST_PARTS: u8 = 8;
/// A folder is made wide if one in this many of an owner's calls is about its names.
const HOT_ONE_IN: u32 = 4;
/// One call in this many is looked at for its folder.
const SAMPLED_ONE_IN: u32 = 16;

pub(super) struct Load {
    since: Instant,
    calls: u32,
    /// About how many of the calls were about each folder's names.
    folders: BTreeMap<InodeId, u32>,
    /// The request that is on its way.
    asking: Option<AbortOnDropHandle<()>>,
}

fn folder_of(call: &Call) -> Option<InodeId> {
    match *call {
        Call::Query(_, Query::Lookup { parent, .. })
        | Call::QueryWithGrant { query: Query::Lookup { parent, .. }, .. }
        | Call::Mutate(
            _,
            _,
            Mutation::Create { parent, .. }
            | Mutation::Remove { parent, .. }
            | Mutation::Rename { parent, .. },
        ) => Some(parent),
        _ => None,
    }
}

impl Load {
    pub fn new() -> Self {
        Self { since: Instant::now(), calls: 0, folders: BTreeMap::new(), asking: None }
    }

    pub fn note(&mut self, call: &Call) {
        if !matches!(call, Call::Query(..) | Call::QueryWithGrant { .. } | Call::Mutate(..)) {
            return;
        }
        self.calls += 1;
        if let Some(folder) = folder_of(call)
            && fastrand::u32(..SAMPLED_ONE_IN) == 0
        {
            *self.folders.entry(folder).or_default() += SAMPLED_ONE_IN;
        }
    }

    /// Ends the window if it is over, and asks for a new division if that would help.
    pub fn review(&mut self, owner: &Owner, namespace: &Namespace) {
        if self.since.elapsed() < WINDOW {
            return;
        }
        let asking = self.asking.take().filter(|task| !task.is_finished());
        let ended = std::mem::replace(self, Self { asking, ..Self::new() });
        if self.asking.is_none()
            && let Some(wish) = ended.wish(owner, namespace)
        {
            let peers = owner.peers.clone();
            let request = Request::Namespace(owner.volume, Call::Divide(wish));
            self.asking = Some(AbortOnDropHandle::new(tokio::spawn(async move {
                if let Err(error) = peers.call::<()>(request).await {
                    tracing::info!(%error, "cannot split a busy volume yet");
                }
            })));
        }
    }

    fn wish(&self, owner: &Owner, namespace: &Namespace) -> Option<Redivision> {
        let rate = f64::from(self.calls) / self.since.elapsed().as_secs_f64();
        let is_busy =
            rate >= owner.busy_calls_per_second.into() && namespace.session_count() >= FEWEST_SESSIONS;
        if !is_busy || namespace.why_indivisible().is_some() {
            return None;
        }

        let division = &namespace.store.territory.division;
        let is_hot = |(folder, calls): &(&InodeId, &u32)| {
            **calls >= self.calls / HOT_ONE_IN && !division.is_wide(**folder)
        };
        let widen = Vec::from_iter(self.folders.iter().filter(is_hot).map(|(folder, _)| *folder));
        let nodes = owner.catalog.known(|picture| Ok(picture.node_count())).ok()?;
        let most = nodes.min(MAX_PARTS.into()) as u8;
        let parts = match division.is_chosen || (division.is_split() && !widen.is_empty()) {
            true => division.parts,
            false => FIRST_PARTS.max(2 * division.parts).min(most).max(division.parts),
        };
        let helps = parts > division.parts || (parts > 1 && !widen.is_empty());
        helps.then_some(Redivision { parts, widen, replaces: Some(division.generation) })
    }
}
