//! What the stager remembers of one tree between rounds, and how it chooses the tree's next task.
//!
//! All of this is lost in a restart, at no greater cost than a task that is tried again early.

use std::time::{Duration, Instant};

use millrace_dataset::cache::Tree;
use millrace_protocol::dataset::cache_report::StagedCopy;

use super::{
    plan::Goal,
    task::{RunningTask, Task},
};

/// How long a tree is left alone after a task has failed.
const RETRY_AFTER: Duration = Duration::from_secs(30);
/// A tree that did not fit is tried again after this long, or sooner once there may be room.
const REFIT_AFTER: Duration = Duration::from_secs(600);
/// This much more spare room is worth another try, even if the tree lacks more.
const REFIT_BYTES: u64 = 64 << 20;
/// How much of an error's text goes into a report.
const MAX_REASON_CHARS: usize = 300;

#[derive(Default)]
pub struct TreeProgress {
    /// The last task that was started, until its outcome is collected. A tree has one at a time.
    running: Option<RunningTask>,
    setback: Option<Setback>,
    /// Whether the tree has linked what it can from other revisions' trees. Until then, those are not removed.
    has_inherited: bool,
    /// After a settling, the next waits for as long as that one took.
    settle_after: Option<Instant>,
    /// Whether the goals or the cache's room have changed since the tree last began staging.
    may_refit: bool,
}

/// How a tree's last task ended, if it left something undone.
struct Setback {
    /// What to report: [`StagedCopy::Short`] or [`StagedCopy::Failed`].
    copy: StagedCopy,
    at: Instant,
    /// The cache's spare room at that time.
    spare_bytes: u64,
}

/// What else bears on the choice of a tree's next task.
pub struct Circumstances {
    pub is_whole: bool,
    /// The cache's spare room.
    pub spare_bytes: u64,
    /// Whether the node's other tasks leave a turn for this tree to stage.
    pub may_stage: bool,
    /// Whether they leave a turn for a routine scrub.
    pub may_scrub: bool,
    pub scrub_interval: Duration,
}

impl TreeProgress {
    pub fn is_running(&self, task: Task) -> bool {
        self.running.as_ref().is_some_and(|running| running.task == task && !running.is_finished())
    }

    pub fn has_inherited(&self) -> bool {
        self.has_inherited
    }

    /// What to report of a tree that is not whole, or `None` if it is on its way.
    pub fn setback(&self) -> Option<&StagedCopy> {
        self.setback.as_ref().map(|setback| &setback.copy)
    }

    /// Notes that the tree may fit now, even if it did not before.
    pub fn allow_refit(&mut self) {
        self.may_refit = true;
    }

    /// Notes that the node does not need the tree. It will inherit afresh if it is needed again.
    pub fn forget_inheritance(&mut self) {
        self.has_inherited = false;
    }

    /// Takes the outcome of the last task, if that has ended. Returns whether it may have moved room between trees.
    pub async fn collect(&mut self, tree: &Tree, spare_bytes: u64) -> bool {
        let Some(running) = self.running.take_if(|running| running.is_finished()) else { return false };
        let RunningTask { task, began, .. } = running;
        let undone = match running.outcome().await {
            Ok(0) => None,
            Ok(lacking_bytes) => Some(StagedCopy::Short(lacking_bytes)),
            Err(error) => {
                tracing::warn!(volume = %tree.key.volume, ?task, "cannot keep a Dataset staged: {error:#}");
                Some(StagedCopy::Failed(format!("{error:#}").chars().take(MAX_REASON_CHARS).collect()))
            }
        };

        let is_same_setback = undone.is_some() && undone.as_ref() == self.setback();
        let has_failed = matches!(undone, Some(StagedCopy::Failed(_)));
        if !task.is_scrub() && !has_failed {
            self.has_inherited = true;
        }
        self.setback = undone.map(|copy| Setback { copy, at: Instant::now(), spare_bytes });
        self.settle_after = (task == Task::Settle).then(|| Instant::now() + began.elapsed());

        task.is_staging() && !is_same_setback
    }

    /// Stops a task that no longer suits the goal. Staging goes on only at the rate that is now wanted, and a routine
    /// scrub gives way if a warm tree has vanished.
    pub fn stop_unwanted_task(&mut self, tree: &Tree, goal: &Goal) {
        let Some(running) = &self.running else { return };
        let is_unwanted = match running.task {
            Task::Stage { bytes_per_second } => !goal.rank.warm || bytes_per_second != goal.bytes_per_second,
            Task::ROUTINE_SCRUB => goal.rank.warm && !tree.exists(),
            Task::URGENT_SCRUB | Task::Settle => false,
        };
        if is_unwanted {
            self.running = None;
        }
    }

    /// The task to start now, if any. The caller must start it, since choosing to settle clears the tree's note that it
    /// has grown.
    pub fn next_task(&self, tree: &Tree, goal: &Goal, now: &Circumstances) -> Option<Task> {
        if self.running.is_some() || self.has_just_failed() {
            return None;
        }
        if !tree.is_trusted() {
            return Some(Task::URGENT_SCRUB);
        }

        if !now.is_whole {
            if goal.rank.warm && !self.still_lacks_room(now.spare_bytes) {
                return now.may_stage.then_some(Task::Stage { bytes_per_second: goal.bytes_per_second });
            }
            if !goal.rank.warm && self.may_settle(tree, goal) && tree.take_grown() {
                return Some(Task::Settle);
            }
        }

        (now.may_scrub && is_scrub_due(tree, now.scrub_interval)).then_some(Task::ROUTINE_SCRUB)
    }

    pub fn note_started(&mut self, running: RunningTask) {
        debug_assert!(self.running.is_none(), "a tree has one task at a time");
        if running.task.is_staging() {
            self.may_refit = false;
        }
        self.running = Some(running);
    }

    fn has_just_failed(&self) -> bool {
        let Some(Setback { copy: StagedCopy::Failed(_), at, .. }) = &self.setback else { return false };
        at.elapsed() < RETRY_AFTER
    }

    /// Whether the tree did not fit, and nothing suggests that it would now.
    fn still_lacks_room(&self, spare_bytes: u64) -> bool {
        let Some(setback) = &self.setback else { return false };
        let StagedCopy::Short(lacking_bytes) = setback.copy else { return false };
        let has_more_room = spare_bytes >= setback.spare_bytes + REFIT_BYTES.min(lacking_bytes);
        !self.may_refit && setback.at.elapsed() < REFIT_AFTER && !has_more_room
    }

    fn may_settle(&self, tree: &Tree, goal: &Goal) -> bool {
        let has_rested = self.settle_after.is_none_or(|at| at < Instant::now());
        has_rested && (goal.rank.in_use || tree.exists())
    }
}

fn is_scrub_due(tree: &Tree, interval: Duration) -> bool {
    tree.exists() && tree.scrubbed().elapsed().is_ok_and(|age| age > interval)
}
