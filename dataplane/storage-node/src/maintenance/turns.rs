//! Giving a drive's maintenance tasks their turns, and making them rest so that clients come first.

use std::time::Duration;

use anyhow::Result;
use millrace_protocol::view::PoolView;
use tokio::time::Instant;

use super::{
    Backlog, IDLE_INTERVAL, Maintenance, backfill::Backfills, orphans::Expiry, repair::Repair,
    scrub::Scrubber, sweep::Sweep,
};

/// A turn that took long because the node was paused or cut off has earned no long rest.
const MAX_REST: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
enum Task {
    Delete,
    Repair,
    Backfill,
    Sweep,
    Expire,
    Scrub,
}

impl Task {
    const ALL: [Self; 6] =
        [Self::Delete, Self::Repair, Self::Backfill, Self::Sweep, Self::Expire, Self::Scrub];

    /// How long the task rests after a turn, as a multiple of that turn. With a factor of 19, it works for a twentieth
    /// of the time.
    fn rest_factor(self, clients_are_busy: bool) -> u32 {
        match self {
            Self::Repair | Self::Backfill if clients_are_busy => 3,
            Self::Sweep | Self::Expire if clients_are_busy => 9,
            Self::Scrub if clients_are_busy => 19,
            Self::Scrub => 1,
            Self::Delete | Self::Repair | Self::Backfill | Self::Sweep | Self::Expire => 0,
        }
    }
}

struct NextTurn {
    task: Task,
    due: Instant,
}

/// What the tasks remember between their turns.
#[derive(Default)]
struct States {
    repair: Repair,
    backfills: Backfills,
    sweep: Sweep,
    expiry: Expiry,
    scrubber: Option<Scrubber>,
}

impl Maintenance {
    /// Gives a turn to whichever task is due first, for ever.
    pub async fn run(self) {
        let mut states = States::default();
        let mut turns = Task::ALL.map(|task| NextTurn { task, due: Instant::now() });
        while let Some(NextTurn { task, due }) = turns.iter_mut().min_by_key(|turn| turn.due) {
            tokio::time::sleep_until(*due).await;
            let began = Instant::now();
            let view = self.client.view();

            let rest = match self.take_turn(*task, &mut states, &view).await {
                Ok(Backlog::More) => self.rest_after(*task, began.elapsed(), &view),
                Ok(Backlog::Empty) => IDLE_INTERVAL,
                Err(error) => {
                    tracing::info!(target = %self.target, ?task, "will try again: {error:#}");
                    2 * IDLE_INTERVAL
                }
            };
            *due = Instant::now() + rest;
        }
    }

    async fn take_turn(&self, task: Task, states: &mut States, view: &PoolView) -> Result<Backlog> {
        if view.served(self.target).is_none() {
            return Ok(Backlog::Empty);
        }
        match task {
            Task::Delete => self.delete_garbage().await,
            Task::Repair => self.repair(&mut states.repair, view).await,
            Task::Backfill => self.backfill(&mut states.backfills, view).await,
            Task::Sweep => self.sweep(&mut states.sweep, view).await,
            Task::Expire => self.delete_expired_orphans(&mut states.expiry).await,
            Task::Scrub => self.scrub(&mut states.scrubber, view).await,
        }
    }

    /// How long a task that has more to do rests after a turn that took `worked`.
    fn rest_after(&self, task: Task, worked: Duration, view: &PoolView) -> Duration {
        // The scrub of a drive that is an old copy is a repair, and as urgent as one.
        let paced_as = if self.activity.lock().is_unverified { Task::Repair } else { task };
        let clients_are_busy = view.activities().any(|activity| activity.is_busy);
        MAX_REST.min(worked * paced_as.rest_factor(clients_are_busy))
    }
}
