//! The background tasks that work on a tree.

use std::{sync::Arc, time::Instant};

use anyhow::Result;
use millrace_dataset::cache::{Cache, Pace, Tree};
use millrace_protocol::dataset::Revision;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

/// The rate of a scrub that is not urgent.
const SCRUB_BYTES_PER_SECOND: u64 = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Task {
    /// Verifies the tree's files. It is urgent if the tree cannot be used until it is done.
    Scrub { urgent: bool },
    /// Copies whatever the tree lacks from the pool.
    Stage { bytes_per_second: Option<u64> },
    /// Marks the tree as whole, if pods' reads have made it so.
    Settle,
}

impl Task {
    pub const URGENT_SCRUB: Self = Self::Scrub { urgent: true };
    pub const ROUTINE_SCRUB: Self = Self::Scrub { urgent: false };
    pub const UNLIMITED_STAGING: Self = Self::Stage { bytes_per_second: None };

    pub fn is_scrub(self) -> bool {
        matches!(self, Self::Scrub { .. })
    }

    pub fn is_staging(self) -> bool {
        matches!(self, Self::Stage { .. })
    }
}

/// A task, and the tree to run it on.
pub struct Assignment {
    pub task: Task,
    pub tree: Arc<Tree>,
    pub revision: Revision,
    /// Whether to begin by linking the files that the trees of the Dataset's other revisions already have.
    pub inherits: bool,
}

impl Assignment {
    /// Starts the task. One that stages notifies `wake` when it ends, so that the result is reported at once.
    pub fn spawn(self, cache: Arc<Cache>, wake: Arc<Notify>) -> RunningTask {
        let task = self.task;
        let handle = tokio::spawn(async move {
            let outcome = self.perform(cache).await;
            if task.is_staging() {
                wake.notify_one();
            }
            outcome
        });
        RunningTask { task, began: Instant::now(), handle: AbortOnDropHandle::new(handle) }
    }

    /// Returns how many bytes there was no room for.
    async fn perform(self, cache: Arc<Cache>) -> Result<u64> {
        let contents = cache.contents(&self.tree, &self.revision).await?;
        if self.inherits {
            contents.inherit().await?;
        }

        match self.task {
            Task::Scrub { urgent } => {
                let bytes_per_second = if urgent { None } else { Some(SCRUB_BYTES_PER_SECOND) };
                contents.scrub(&Pace::new(bytes_per_second, |_| ())).await?;
                Ok(0)
            }
            Task::Stage { bytes_per_second } => contents.fill(&Pace::new(bytes_per_second, |_| ())).await,
            Task::Settle => {
                contents.settle().await?;
                Ok(0)
            }
        }
    }
}

/// A task that has been started. Dropping this stops it.
pub struct RunningTask {
    pub task: Task,
    pub began: Instant,
    handle: AbortOnDropHandle<Result<u64>>,
}

impl RunningTask {
    pub fn is_finished(&self) -> bool {
        self.handle.is_finished()
    }

    /// Waits for the task, and returns how many bytes there was no room for.
    pub async fn outcome(self) -> Result<u64> {
        self.handle.await?
    }
}
