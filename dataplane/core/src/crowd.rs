//! A server's part in sharing a busy pool: it tells each team how it stands among the others.
//!
//! A server holds no request back. Requests also wait in clients, on links and in drives, and only their sender sees
//! the whole delay. So each request says how its team is [`Faring`], and each answer gives the team's [`Standing`]. A
//! team's use is counted over all of its clients, so more nodes get it no larger share.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::ids::TeamId;

/// How often the standings are worked out.
const TICK: Duration = Duration::from_millis(25);
/// How much of a team's use is still counted after a tick.
const DECAY: f64 = 0.9;
/// A team is heavier than another if it uses this many times as much.
const MARGIN: f64 = 1.2;
const FORGOTTEN_AFTER: Duration = Duration::from_secs(1);
/// Further teams are not counted, and so are neither held back nor protected.
const MAX_TEAMS: usize = 4096;

/// How a team's requests of one kind are doing, as one client sees them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Faring {
    /// It seldom waits for one.
    Idle,
    Busy,
    /// It is busy, and they take much longer than they do in a quiet pool.
    Slowed,
}

/// Whose a request is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sender {
    pub team: TeamId,
    pub faring: Faring,
}

/// How a team's use of one server compares with that of the others.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Standing {
    /// No busy team uses less.
    #[default]
    Clear,
    /// A busy team uses less.
    Ahead,
    /// A team that uses less is slowed.
    InTheWay,
}

struct Team {
    recent_cost: f64,
    /// Since the last tick, by [`Faring`].
    requests: [u32; 3],
    faring: Faring,
    standing: Standing,
    seen: Instant,
}

impl Team {
    /// How the team's middle request since the last tick was faring.
    fn take_faring(&mut self) -> Faring {
        self.faring = match std::mem::take(&mut self.requests) {
            [0, 0, 0] => self.faring,
            [idle, busy, slowed] if slowed > idle + busy => Faring::Slowed,
            [idle, busy, slowed] if busy + slowed > idle => Faring::Busy,
            _ => Faring::Idle,
        };
        self.faring
    }
}

/// The teams that are using one server.
#[derive(Default)]
pub struct Crowd(Mutex<State>);

#[derive(Default)]
struct State {
    teams: BTreeMap<TeamId, Team>,
    ticked: Option<Instant>,
}

impl Crowd {
    /// Counts a request, whose `cost` may be in any one unit, and returns its team's standing.
    pub fn count(&self, sender: Sender, cost: usize) -> Standing {
        let now = Instant::now();
        let mut state = self.0.lock();
        let elapsed = now - *state.ticked.get_or_insert(now);
        if elapsed >= TICK {
            state.ticked = Some(now);
            state.tick(now, DECAY.powf(elapsed.div_duration_f64(TICK)));
        }
        if state.teams.len() >= MAX_TEAMS && !state.teams.contains_key(&sender.team) {
            return Standing::Clear;
        }

        let team = state.teams.entry(sender.team).or_insert(Team {
            recent_cost: 0.0,
            requests: [0; 3],
            faring: Faring::Idle,
            standing: Standing::Clear,
            seen: now,
        });
        team.recent_cost += cost as f64;
        team.requests[sender.faring as usize] += 1;
        team.seen = now;
        team.standing
    }
}

impl State {
    fn tick(&mut self, now: Instant, decay: f64) {
        self.teams.retain(|_, team| now - team.seen < FORGOTTEN_AFTER);
        let mut least_busy = f64::INFINITY;
        let mut least_slowed = f64::INFINITY;
        for team in self.teams.values_mut() {
            team.recent_cost *= decay;
            let faring = team.take_faring();
            if faring >= Faring::Busy {
                least_busy = least_busy.min(team.recent_cost);
            }
            if faring == Faring::Slowed {
                least_slowed = least_slowed.min(team.recent_cost);
            }
        }
        for team in self.teams.values_mut() {
            team.standing = match team.recent_cost / MARGIN {
                cost if cost > least_slowed => Standing::InTheWay,
                cost if cost > least_busy => Standing::Ahead,
                _ => Standing::Clear,
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Has each team send for a second, and returns their standings.
    async fn standings(crowd: &Crowd, teams: &[(usize, Faring)]) -> Vec<Standing> {
        let mut standings = Vec::new();
        for _ in 0..110 {
            tokio::time::sleep(Duration::from_millis(10)).await;
            let send = |(team, &(cost, faring))| crowd.count(Sender { team: TeamId(team), faring }, cost);
            standings = (0..).zip(teams).map(send).collect();
        }
        standings
    }

    #[tokio::test(start_paused = true)]
    async fn a_team_is_in_the_way_only_of_one_that_is_slowed_and_uses_less() {
        use Faring::*;
        use Standing::*;
        let crowd = Crowd::default();
        assert_eq!(standings(&crowd, &[(100, Slowed)]).await, [Clear]);
        assert_eq!(standings(&crowd, &[(100, Slowed), (1, Idle)]).await, [Clear, Clear]);
        assert_eq!(standings(&crowd, &[(100, Slowed), (100, Slowed)]).await, [Clear, Clear]);
        let three = standings(&crowd, &[(100, Busy), (10, Slowed), (1, Busy)]).await;
        assert_eq!(three, [InTheWay, Ahead, Clear]);
        assert_eq!(standings(&crowd, &[(100, Busy)]).await, [Clear]);
    }
}
