//! Telling each mount of the settings that can change while it is in use. They are read from the node's mirror.

use std::time::Duration;

use millrace_protocol::{
    error::Result,
    teams::{Access, Audience, TeamLimits, Terms},
    volume::{Rates, Volume},
};
use tokio::time::Instant;

use super::Namespace;
use crate::keys;

/// How long the settings are used before they are read again.
const FRESH_FOR: Duration = Duration::from_millis(250);

#[derive(Default)]
pub struct KnownTeams {
    limits: TeamLimits,
    read: Option<Instant>,
}

impl Namespace {
    /// Takes in the volume's limits, tiers and guests, and the teams' limits.
    fn follow_settings(&mut self) -> Result<()> {
        self.teams = KnownTeams { limits: self.catalog.known_team_limits()?, read: Some(Instant::now()) };
        if let Some(now) =
            self.catalog.known(|picture| picture.record::<Volume>(&keys::volume(self.volume.id)))?
        {
            self.volume.spec.limits = now.spec.limits;
            self.volume.spec.tiers = now.spec.tiers;
            self.volume.guests = now.guests;
        }
        Ok(())
    }

    pub(super) fn terms(&mut self, audience: &Audience) -> Result<Terms> {
        let is_stale = self.teams.read.is_none_or(|read| read.elapsed() > FRESH_FOR);
        let may_be_new_guest = audience.access(&self.volume.guests) == Access::Withdrawn;
        // A Dataset has no such settings, and its record can be large.
        if (is_stale || may_be_new_guest) && !self.volume.spec.is_dataset {
            self.follow_settings()?;
        }
        let team_limits = audience.team.as_ref().map(|team| self.teams.limits.of(team));
        Ok(Terms {
            limits: self.volume.spec.limits,
            tiers: self.volume.spec.tiers,
            is_team_limited: team_limits.is_some_and(|limits| limits != Rates::default()),
            access: audience.access(&self.volume.guests),
        })
    }
}
