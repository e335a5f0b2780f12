//! Giving a drive's maintenance tasks their turns, and making them rest so that clients come first.

use std::{mem, time::Duration};

use anyhow::Result;
use millrace_protocol::view::PoolView;
use tokio::time::Instant;

use super::{
    Backlog, IDLE_INTERVAL, Maintenance, backfill::Backfills, crashes::Aftermath, holdings::Holdings,
    orphans::Expiry, repair::Repair, scrub::Scrubber, sweep::Sweep,
};

/// A turn that took long because the node was paused or cut off has earned no long rest.
const MAX_REST: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug)]
enum Task {
    Delete,
    Repair,
    Backfill,
    Sweep,
    Crashes,
    Expire,
    Scrub,
}

impl Task {
    const ALL: [Self; 7] =
        [Self::Delete, Self::Repair, Self::Backfill, Self::Sweep, Self::Crashes, Self::Expire, Self::Scrub];

    /// How long the task rests after a turn, as a multiple of that turn. With a factor of 19, it works for a twentieth
    /// of the time.
    fn rest_factor(self, clients_are_busy: bool) -> u32 {
        match self {
            Self::Repair | Self::Backfill if clients_are_busy => 3,
            Self::Sweep | Self::Crashes | Self::Expire if clients_are_busy => 9,
            Self::Scrub if clients_are_busy => 19,
            Self::Scrub => 1,
            Self::Delete | Self::Repair | Self::Backfill | Self::Sweep | Self::Crashes | Self::Expire => 0,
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
    /// The serial of the last notice of deletions after which the list was found empty.
    deletions_seen: Option<u64>,
    aftermath: Aftermath,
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
        let mut holdings = Holdings::of(&self.client.view().map, self.target);
        let mut turns = Task::ALL.map(|task| NextTurn { task, due: Instant::now() });
        while let Some(NextTurn { task, due }) = turns.iter_mut().min_by_key(|turn| turn.due) {
            tokio::time::sleep_until(*due).await;
            let began = Instant::now();
            let view = self.client.view();
            holdings.follow(&view.map, self.target);

            let rest = match self.take_turn(*task, &mut states, &view, &holdings).await {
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

    async fn take_turn(
        &self,
        task: Task,
        states: &mut States,
        view: &PoolView,
        holdings: &Holdings,
    ) -> Result<Backlog> {
        if view.served(self.target).is_none() {
            return Ok(Backlog::Empty);
        }
        match task {
            Task::Delete => self.delete_garbage(&mut states.deletions_seen).await,
            Task::Repair => self.repair(&mut states.repair, view).await,
            Task::Backfill => self.backfill(&mut states.backfills, view, holdings).await,
            Task::Sweep => self.sweep(&mut states.sweep, view, holdings).await,
            Task::Crashes => self.look_into_crashes(&mut states.aftermath, &mut states.sweep).await,
            Task::Expire => {
                states.expiry.is_list_empty &= !mem::take(&mut states.sweep.has_set_aside);
                self.delete_expired_orphans(&mut states.expiry).await
            }
            Task::Scrub => self.scrub(&mut states.scrubber, holdings).await,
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
