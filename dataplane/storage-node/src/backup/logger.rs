//! Keeping a drive's backup current while it is a backup drive, and advancing every drive's witness.
//!
//! Twice a second the logger reads the barrier, asks the engine what has changed, checks that the engine is not an old
//! copy, and appends the changes. A full copy is made beside the current one when the manager or a user asks, or when
//! the engine no longer has the changes since the log's end. Logging never waits for a copy.
//!
//! # Before it lets others delete
//!
//! Whoever frees a blob first waits until every backup drive has reported the barrier. A drive reports a barrier only
//! once it has durably logged every change that came before it. The one exception is a drive that is full, since only
//! deleting can make room on it. [`Coverage`] is that decision.

use std::{
    io,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use millrace_client::pool::PoolClient;
use millrace_core::{
    clock::unix_seconds,
    ids::{PoolId, TargetId},
};
use millrace_engine::{Changes, Key, Position, Value};
use millrace_metadata::catalog::{Catalog, barrier};
use millrace_protocol::view::{Activity, PoolView, Stamp};
use millrace_target::drive::Drive;
use millrace_telemetry::metrics::Counter;
use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    task::JoinError,
    time::{Instant, sleep_until, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use super::{files::Files, format, format::Writer, framing::draft_of, witness::Vouching};

const ROUND_INTERVAL: Duration = Duration::from_millis(500);
/// How long after a failed draft the next may begin.
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// How often a drive that takes shards advances its witness.
const WITNESS_INTERVAL: Duration = Duration::from_secs(5);

static BACKUPS: Counter<1> =
    Counter::new("storage_backups", "Backups of metadata written to this node's drives", ["result"]);

/// A full copy under way.
struct Draft {
    writer: Writer,
    pages: mpsc::Receiver<Vec<(Key, Value)>>,
    /// The task that reads the engine into `pages`, or `None` once every page has been written.
    export: Option<AbortOnDropHandle<millrace_protocol::error::Result<()>>>,
}

impl Draft {
    fn is_copied(&self) -> bool {
        self.export.is_none()
    }
}

/// The backup and the witness of one drive.
pub(crate) struct Logger {
    pub catalog: Catalog,
    pub client: Arc<PoolClient>,
    pub pool: PoolId,
    pub target: TargetId,
    pub drive: Arc<Drive>,
    pub files: Arc<dyn Files>,
    pub vouching: Vouching,
    pub activity: Arc<Mutex<Activity>>,
}

/// What the logger remembers between rounds.
struct State {
    /// How far the logs of both the current backup and the draft reach. It is `None` until one of them is begun.
    position: Option<Position>,
    /// The drive's backup, if it can be added to.
    current: Option<Writer>,
    draft: Option<Draft>,
    /// The earliest that another draft may begin.
    next_draft: Instant,
    /// The barrier of the last entry logged.
    logged_barrier: Option<u64>,
    /// Whether the last write to the drive failed for want of space.
    is_drive_full: bool,
    /// How many more times the witness must advance, and when it next may.
    advances_owed: u8,
    next_advance: Instant,
}

/// How a drive's backup stands to the barrier that a round read.
#[derive(Clone, Copy, PartialEq)]
enum Coverage {
    /// The backup has every change before the barrier.
    Logged,
    /// The backup lacks some because the drive is full, and deleting must not wait for it.
    Waived,
    /// The backup lacks some, and deleting must wait.
    Behind,
}

impl Coverage {
    fn allows_deleting(self) -> bool {
        match self {
            Self::Logged | Self::Waived => true,
            Self::Behind => false,
        }
    }
}

#[derive(Debug, thiserror::Error)]
enum BackupError {
    #[error(transparent)]
    Drive(#[from] io::Error),
    #[error(transparent)]
    Engine(#[from] millrace_protocol::error::Error),
    #[error(transparent)]
    Witness(anyhow::Error),
    #[error(transparent)]
    Export(#[from] JoinError),
}

type Result<T> = std::result::Result<T, BackupError>;

impl BackupError {
    fn is_drive_full(&self) -> bool {
        matches!(self, Self::Drive(error) if error.kind() == io::ErrorKind::StorageFull)
    }
}

impl Logger {
    pub async fn run(mut self) {
        let mut state = self.resume().await;
        loop {
            let next_round = Instant::now() + ROUND_INTERVAL;
            let view = self.client.view();

            let mut is_logging = false;
            if view.backup_drives().contains(&self.target) {
                match self.round(&mut state, &view).await {
                    Ok(coverage) => is_logging = coverage == Coverage::Logged,
                    Err(error) => tracing::debug!(target = %self.target, "cannot log metadata: {error:#}"),
                }
            } else if state.draft.take().is_some() {
                self.remove_draft_file().await;
            }
            self.activity.lock().is_logging = is_logging;
            self.activity.lock().has_long_log =
                is_logging && state.current.as_ref().is_some_and(Writer::has_long_log);

            if let Err(error) = self.advance_witness(&mut state).await {
                tracing::debug!(target = %self.target, "cannot advance the drive's witness: {error:#}");
            }
            if let Err(error) = self.copy_until(&mut state, next_round).await {
                self.abandon_draft(&mut state, error).await;
            }
            sleep_until(next_round).await;
        }
    }

    /// Takes up the backup that is on the drive, if it is sound, is of this incarnation, and has a log.
    async fn resume(&self) -> State {
        let found = format::verify(&*self.files).await.ok();
        let found = found.filter(|found| found.stamp.incarnation == self.pool.incarnation);
        self.activity.lock().backup = found.as_ref().map(|found| found.stamp);

        let resumable = found.filter(|found| found.position.is_some());
        State {
            current: resumable.as_ref().map(Writer::resume),
            position: resumable.and_then(|found| found.position),
            draft: None,
            next_draft: Instant::now(),
            logged_barrier: None,
            is_drive_full: false,
            advances_owed: 0,
            next_advance: Instant::now(),
        }
    }

    /// Logs what has changed, reports the barrier if it may, and begins a full copy if one is wanted.
    async fn round(&mut self, state: &mut State, view: &PoolView) -> Result<Coverage> {
        // The barrier is read first, so that the changes include all that came before it.
        let barrier = self.catalog.barrier().await?;
        let coverage = self.cover(state, view, barrier).await?;
        if coverage.allows_deleting() {
            self.report_barrier(barrier).await?;
        }

        let is_copy_wanted =
            state.current.as_ref().is_none_or(|current| current.stamp.serial < view.notices.backup_wanted);
        let may_begin = state.draft.is_none() && state.next_draft <= Instant::now();
        if is_copy_wanted
            && may_begin
            && let Err(error) = self.begin_draft(state, view).await
        {
            self.abandon_draft(state, error).await;
        }
        Ok(coverage)
    }

    /// Tries to log up to `barrier`, and says how the backup then stands.
    async fn cover(&self, state: &mut State, view: &PoolView, barrier: u64) -> Result<Coverage> {
        match self.log(state, view, barrier).await {
            Ok(()) if state.current.is_some() => {
                state.is_drive_full = false;
                return Ok(Coverage::Logged);
            }
            Ok(()) => {}
            Err(error) if error.is_drive_full() => self.abandon_draft(state, error).await,
            Err(error) => return Err(error),
        }
        Ok(if state.is_drive_full { Coverage::Waived } else { Coverage::Behind })
    }

    /// Puts the barrier in the drive's witness, which is what those who wait to delete read.
    async fn report_barrier(&mut self, barrier: u64) -> Result<()> {
        let reported = self.vouching.barrier;
        if reported == barrier {
            return Ok(());
        }
        self.vouching.barrier = barrier;
        if let Err(error) = self.vouching.advance().await {
            self.vouching.barrier = reported;
            return Err(BackupError::Witness(error));
        }
        Ok(())
    }

    /// Appends the engine's latest changes to the current backup and to the draft.
    async fn log(&self, state: &mut State, view: &PoolView, barrier: u64) -> Result<()> {
        debug_assert!(state.position.is_some() || state.current.is_none(), "a backup's log ends somewhere");
        let Some(position) = &state.position else { return Ok(()) };
        let Some(mut changes) = self.catalog.engine.changes(position).await? else {
            // The engine no longer has the changes since the log's end, so only a new copy can catch up.
            self.vouching.check().await.map_err(BackupError::Witness)?;
            state.position = None;
            state.current = None;
            state.draft = None;
            return Ok(());
        };
        changes.writes.retain(|key, _| !barrier::is_unlogged(key));

        let is_draft_copied = state.draft.as_ref().is_some_and(Draft::is_copied);
        if !changes.writes.is_empty() || is_draft_copied || state.logged_barrier != Some(barrier) {
            // An engine that has been emptied or put back must not spoil the one thing that can restore it.
            self.vouching.check().await.map_err(BackupError::Witness)?;
            self.log_in_current(state, &changes, barrier).await?;
            if let Err(error) = self.log_in_draft(state, &changes, barrier).await {
                self.abandon_draft(state, error).await;
            }
            state.logged_barrier = Some(barrier);
        }
        state.position = Some(changes.until);

        // A log with these changes must come to have a higher barrier than one without them.
        if view.is_current() && changes.writes.keys().any(|key| !barrier::is_barrier(key)) {
            self.catalog.raise_barrier().await?;
        }
        Ok(())
    }

    async fn log_in_current(&self, state: &mut State, changes: &Changes, barrier: u64) -> Result<()> {
        let Some(current) = &mut state.current else { return Ok(()) };
        let logged = current.log(&*self.files, changes, barrier).await.map_err(BackupError::Drive);
        // After any error but a full drive, the file cannot be relied on, and a new copy is made.
        if logged.as_ref().is_err_and(|error| !error.is_drive_full()) {
            state.current = None;
        }
        logged
    }

    async fn begin_draft(&self, state: &mut State, view: &PoolView) -> Result<()> {
        debug_assert!(state.draft.is_none(), "drafts share one file");
        // The folder that an unmounted drive leaves is no place for a backup.
        self.drive.probe().await?;
        if state.current.is_none() {
            state.position = Some(self.catalog.engine.position().await?);
        }

        let stamp = Stamp {
            incarnation: self.pool.incarnation,
            serial: view.notices.backup_wanted,
            unix_s: unix_seconds(),
        };
        let writer = Writer::begin(&*self.files, stamp).await?;

        let (sender, pages) = mpsc::channel(2);
        let engine = self.catalog.engine.clone();
        let export = AbortOnDropHandle::new(tokio::spawn(async move { engine.export(sender).await }));
        state.draft = Some(Draft { writer, pages, export: Some(export) });
        Ok(())
    }

    /// Writes the draft's pages as they come, until the copy ends or the deadline passes.
    async fn copy_until(&self, state: &mut State, deadline: Instant) -> Result<()> {
        let Some(Draft { writer, pages, export: Some(export) }) = &mut state.draft else { return Ok(()) };
        loop {
            match timeout_at(deadline, pages.recv()).await {
                Ok(Some(page)) => writer.copy(&*self.files, page).await?,
                Ok(None) => {
                    export.await??;
                    break;
                }
                Err(_) => return Ok(()),
            }
            if Instant::now() >= deadline {
                return Ok(());
            }
        }
        if let Some(draft) = &mut state.draft {
            draft.export = None;
        }
        Ok(())
    }

    /// Appends changes to the draft. If its copy has ended, the draft then replaces the current backup.
    async fn log_in_draft(&self, state: &mut State, changes: &Changes, barrier: u64) -> Result<()> {
        let Some(draft) = &mut state.draft else { return Ok(()) };
        draft.writer.log(&*self.files, changes, barrier).await?;
        if let Some(mut draft) = state.draft.take_if(|draft| draft.is_copied()) {
            // After an error, the file may be either of the two.
            state.current = None;
            draft.writer.finish(&*self.files).await?;
            BACKUPS.with(["ok"]).inc();
            self.activity.lock().backup = Some(draft.writer.stamp);
            state.current = Some(draft.writer);
        }
        Ok(())
    }

    async fn abandon_draft(&self, state: &mut State, error: BackupError) {
        state.draft = None;
        state.is_drive_full = error.is_drive_full();
        if state.next_draft <= Instant::now() {
            tracing::warn!(target = %self.target, "cannot back up metadata: {error:#}");
            BACKUPS.with(["error"]).inc();
            state.next_draft = Instant::now() + RETRY_INTERVAL;
        }
        self.remove_draft_file().await;
    }

    async fn remove_draft_file(&self) {
        let _ = self.files.remove(&draft_of(format::FILE)).await;
    }

    /// Advances the witness twice after shards have been stored, so that a copy of the drive that lacks them is
    /// recognised.
    async fn advance_witness(&mut self, state: &mut State) -> anyhow::Result<()> {
        let is_unverified = self.activity.lock().is_unverified;
        let is_written = self.drive.is_written.swap(false, Ordering::Relaxed);
        if is_written || self.vouching.is_unverified != is_unverified {
            state.advances_owed = 2;
            self.vouching.is_unverified = is_unverified;
        }

        if state.advances_owed > 0 && state.next_advance <= Instant::now() {
            state.next_advance = Instant::now() + WITNESS_INTERVAL;
            self.vouching.advance().await?;
            state.advances_owed -= 1;
        }
        Ok(())
    }
}
