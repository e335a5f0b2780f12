//! One process's clients for several teams, and the division of its memory among those that are using it.

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

use millrace_core::{budget::Budget, ids::TeamId};
use millrace_protocol::inode::cookie;

use super::{Common, PoolClient};

const DIVISION_INTERVAL: Duration = Duration::from_millis(200);
/// A portion always has room for a few stripes of the usual size.
const LEAST_PORTION_BYTES: usize = 16 << 20;

/// The team of what a process does for nobody in particular: staging, draining, an import or a backup.
pub(super) const NO_TEAM: TeamId = TeamId(0);

impl PoolClient {
    /// The client through which this process works for a team. It shares this one's connections and memory.
    pub fn for_team(&self, name: &str) -> Arc<Self> {
        let team = TeamId(cookie(name.as_bytes()));
        let mut teams = self.common.teams.lock();
        if let Some(known) = teams.get(&team).and_then(Weak::upgrade) {
            return known;
        }
        let client = Self::of_team(self.common.clone(), team, self.is_background);
        teams.insert(team, Arc::downgrade(&client));
        self.common.dividing.call_once(|| drop(tokio::spawn(keep_dividing(Arc::downgrade(&self.common)))));
        client
    }

    /// Has the team yield to no other from now on. It is for a process that must store its writes before it exits.
    pub fn stop_yielding(&self) {
        let _not_dividing = self.common.teams.lock();
        for window in [&self.read_window, &self.write_window, &self.call_window] {
            window.open();
        }
        for budget in self.budgets() {
            budget.set_portion(usize::MAX);
        }
    }

    fn budgets(&self) -> [&Budget; 3] {
        [&self.write_budget, &self.read_ahead_budget, &self.native_budget]
    }

    /// How much the team's streams may read ahead together.
    pub(crate) fn read_ahead_bytes(&self) -> usize {
        self.common.pace.allowed_bytes().min(self.read_ahead_budget.portion_bytes())
    }
}

/// Gives each team an equal portion of each budget that several are using.
async fn keep_dividing(common: Weak<Common>) {
    loop {
        tokio::time::sleep(DIVISION_INTERVAL).await;
        let Some(common) = common.upgrade() else { return };
        let mut teams = common.teams.lock();
        teams.retain(|_, client| client.strong_count() > 0);
        let clients: Vec<_> = teams
            .values()
            .filter_map(Weak::upgrade)
            .filter(|client| !client.write_window.is_open())
            .collect();

        for kind in 0..common.budgets.len() {
            let budgets = || clients.iter().map(|client| client.budgets()[kind]);
            let portion = match budgets().filter(|budget| budget.take_was_used()).count() {
                0 | 1 => usize::MAX,
                users => (common.pace.allowed_bytes() / users).max(LEAST_PORTION_BYTES),
            };
            for budget in budgets() {
                budget.set_portion(portion);
            }
        }
    }
}
