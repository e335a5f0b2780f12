//! Dividing each team's limits among its mounts, whatever volumes those are of.
//!
//! One storage node does that for each team. Every node works out which from its mirror, so nothing is stored, and a
//! successor has heard from all of the mounts within a second.

use std::{collections::BTreeMap, time::Duration};

use millrace_protocol::{
    error::{Error, Result},
    inode::cookie,
    teams::TeamLimits,
    view::NodeReport,
    volume::Rates,
};
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{catalog::Catalog, keys, membership::MembershipId, rate_shares::RateShares};

/// How long the limits are used before they are read from the mirror again.
const FRESH_FOR: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct TeamShares(Mutex<State>);

#[derive(Default)]
struct State {
    limits: TeamLimits,
    read: Option<Instant>,
    teams: BTreeMap<String, RateShares>,
}

/// Fails with the address of the node that divides the team's limits, unless that is this one.
fn check_arbiter(catalog: &Catalog, own: MembershipId, team: &str) -> Result<()> {
    let team = cookie(team.as_bytes());
    catalog.known(|picture| {
        let nodes = picture.under(keys::STORAGE_NODES).map(|(key, _)| key);
        let arbiter = nodes.max_by_key(|key| cookie(&keys::with(key, team)));
        let Some(other) = arbiter.filter(|key| **key != own.key()) else { return Ok(()) };
        picture.record::<NodeReport>(other)?.map_or(Ok(()), |report| Err(Error::NotOwner(report.metadata)))
    })
}

impl TeamShares {
    pub fn allot(
        &self,
        catalog: &Catalog,
        own: MembershipId,
        team: String,
        mount: u64,
        demand: Rates,
    ) -> Result<Rates> {
        check_arbiter(catalog, own, &team)?;
        let mut state = self.0.lock();
        if state.read.is_none_or(|read| read.elapsed() > FRESH_FOR) {
            state.limits = catalog.known_team_limits()?;
            state.read = Some(Instant::now());
            state.teams.retain(|_, shares| !shares.is_unused());
        }
        let limits = state.limits.of(&team);
        Ok(state.teams.entry(team).or_default().allot(limits, mount, demand, 1))
    }
}
