//! What lets several teams use one pool: their limits, and their access to one another's volumes.
//!
//! A *team* is a Kubernetes namespace. The pool knows it only as a name.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::volume::{Guest, Rates, Tiers};

/// The name that stands for every team that has no entry of its own.
pub const ANY_TEAM: &str = "*";
/// How many guests one volume can have.
pub const MAX_GUESTS: usize = 256;

/// What each team's mounts may do together.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct TeamLimits(pub BTreeMap<String, Rates>);

impl TeamLimits {
    pub fn of(&self, team: &str) -> Rates {
        self.0.get(team).or(self.0.get(ANY_TEAM)).copied().unwrap_or_default()
    }
}

/// Whom a mount serves.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Audience {
    pub team: Option<String>,
    /// The guest as it was when the mount was made. It is `None` for the volume's own team.
    pub guest: Option<Guest>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Access {
    Writable,
    ReadOnly,
    Withdrawn,
}

impl Audience {
    /// What the mount may do, in a volume that now has these guests.
    pub fn access(&self, guests: &[Guest]) -> Access {
        let Some(own) = &self.guest else { return Access::Writable };
        match guests.iter().find(|guest| guest.name == own.name && guest.folder == own.folder) {
            Some(guest) if guest.is_writable => Access::Writable,
            Some(_) => Access::ReadOnly,
            None => Access::Withdrawn,
        }
    }
}

/// What can change for a mount while it is in use. The answer to each of its heartbeats has these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Terms {
    pub limits: Rates,
    pub tiers: Tiers,
    pub is_team_limited: bool,
    pub access: Access,
}
