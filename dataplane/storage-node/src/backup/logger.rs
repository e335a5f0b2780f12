//! Keeping a drive's backup current, while the drive is one of the holders.
//!
//! Twice a second it reads the barrier, asks the engine what has changed, checks that the engine is not an old copy,
//! and appends the changes. A full copy is made beside the current one when the manager or a user asks, or when the
//! engine no longer has the changes since the log's end. Logging never waits for a copy.

use std::{
    io,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use anyhow::Result;
use millrace_client::pool::PoolClient;
use millrace_core::{
    clock::unix_seconds,
    ids::{PoolId, TargetId},
};
use millrace_engine::{Changes, Key, Position, Value};
use millrace_metadata::catalog::{Catalog, barrier};
use millrace_protocol::view::{Activity, PoolView, Stamp};
use millrace_target::drive::Drive;
use millrace_telemetry::metrics::{Counter, outcome};
use parking_lot::Mutex;
use tokio::{
    sync::mpsc,
    time::{Instant, sleep_until, timeout_at},
};
use tokio_util::task::AbortOnDropHandle;

use super::{
    files::{Files, draft_of},
    format,
    format::Writer,
    witness::Vouching,
};

const ROUND_INTERVAL: Duration = Duration::from_millis(500);
const RETRY_INTERVAL: Duration = Duration::from_secs(10);
/// How often a drive that takes shards advances its witness.
const WITNESS_INTERVAL: Duration = Duration::from_secs(5);

static BACKUPS: Counter<1> =
    Counter::new("storage_backups", "Backups of metadata written to this node's drives", ["result"]);

/// A full copy under way.
struct Draft {
    writer: Writer,
    pages: mpsc::Receiver<Vec<(Key, Value)>>,
    /// `None` once every page has been written.
    export: Option<AbortOnDropHandle<millrace_protocol::error::Result<()>>>,
}

pub struct Logger {
    pub catalog: Catalog,
    pub pool: Arc<PoolClient>,
    pub pool_id: PoolId,
    pub target: TargetId,
    pub drive: Arc<Drive>,
    pub files: Arc<dyn Files>,
    pub vouching: Vouching,
    pub activity: Arc<Mutex<Activity>>,
}

struct State {
    /// How far both logs reach. `None` while there is neither.
    position: Option<Position>,
    current: Option<Writer>,
    draft: Option<Draft>,
    next_draft: Instant,
    /// The barrier of the last entry logged.
    logged_barrier: Option<u64>,
    /// Whether the last write to the drive failed for want of space.
    is_out_of_room: bool,
    /// How many more times the witness must advance, and when it next may.
    advances_owed: u8,
    next_advance: Instant,
}

fn is_out_of_room(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::StorageFull)
}

impl Logger {
    pub async fn run(mut self) {
        let found = format::verify(&*self.files).await.ok();
        let found = found.filter(|found| found.stamp.incarnation == self.pool_id.incarnation);
        self.activity.lock().backup = found.as_ref().map(|found| found.stamp);
        let position = found.as_ref().and_then(|found| found.position.clone());
        let mut state = State {
            current: found.filter(|_| position.is_some()).map(|found| Writer::resume(&found)),
            position,
            draft: None,
            next_draft: Instant::now(),
            logged_barrier: None,
            is_out_of_room: false,
            advances_owed: 0,
            next_advance: Instant::now(),
        };
        loop {
            let next_round = Instant::now() + ROUND_INTERVAL;
            let view = self.pool.view();
            let mut is_logging = false;
            if view.backup_drives().contains(&self.target) {
                match self.round(&mut state, &view).await {
                    Ok(is_current) => is_logging = is_current,
                    Err(error) => tracing::debug!(target = %self.target, "cannot log metadata: {error:#}"),
                }
            } else if state.draft.take().is_some() {
                let _ = self.files.remove(&draft_of(format::FILE)).await;
            }
            self.activity.lock().is_logging = is_logging;
            if let Err(error) = self.keep_witness(&mut state).await {
                tracing::debug!(target = %self.target, "cannot advance the drive's witness: {error:#}");
            }
            if let Err(error) = self.copy_until(&mut state, next_round).await {
                self.abandon_draft(&mut state, error).await;
            }
            sleep_until(next_round).await;
        }
    }

    /// Returns whether the drive's backup now has every change.
    async fn round(&mut self, state: &mut State, view: &PoolView) -> Result<bool> {
        let barrier = self.catalog.barrier().await?;
        let is_current = match self.log(state, view, barrier).await {
            Ok(()) => state.current.is_some(),
            Err(error) if is_out_of_room(&error) => {
                self.abandon_draft(state, error).await;
                false
            }
            Err(error) => return Err(error),
        };
        state.is_out_of_room &= !is_current;
        // Only deleting can make room on a full drive, so deleting cannot wait for its log.
        if (is_current || state.is_out_of_room) && self.vouching.barrier != barrier {
            let earlier = std::mem::replace(&mut self.vouching.barrier, barrier);
            self.vouching.advance().await.inspect_err(|_| self.vouching.barrier = earlier)?;
        }
        let is_wanted =
            state.current.as_ref().is_none_or(|held| held.stamp.serial < view.notices.backup_wanted);
        if is_wanted
            && state.draft.is_none()
            && state.next_draft <= Instant::now()
            && let Err(error) = self.begin_draft(state, view).await
        {
            self.abandon_draft(state, error).await;
        }
        Ok(is_current)
    }

    async fn log(&mut self, state: &mut State, view: &PoolView, barrier: u64) -> Result<()> {
        let Some(position) = &state.position else { return Ok(()) };
        let Some(mut changes) = self.catalog.engine.changes(position).await? else {
            self.vouching.check().await?;
            state.position = None;
            state.current = None;
            state.draft = None;
            return Ok(());
        };
        changes.writes.retain(|key, _| !barrier::is_unlogged(key));
        let is_copied = state.draft.as_ref().is_some_and(|draft| draft.export.is_none());
        if !changes.writes.is_empty() || is_copied || state.logged_barrier != Some(barrier) {
            // An engine that has been emptied or put back must not spoil the one thing that can restore it.
            self.vouching.check().await?;
            if let Some(current) = &mut state.current {
                let logged = current.log(&*self.files, &changes, barrier).await;
                // After any error but a full drive, the file cannot be relied on, and a new copy is made.
                if logged.as_ref().is_err_and(|error| error.kind() != io::ErrorKind::StorageFull) {
                    state.current = None;
                }
                logged?;
            }
            if let Err(error) = self.log_in_draft(state, &changes, barrier).await {
                self.abandon_draft(state, error).await;
            }
            state.logged_barrier = Some(barrier);
        }
        state.position = Some(changes.until);
        // So that a log with these changes comes to have a higher barrier than one without.
        if view.is_current() && changes.writes.keys().any(|key| !barrier::is_barrier(key)) {
            self.catalog.raise_barrier().await?;
        }
        Ok(())
    }

    async fn begin_draft(&self, state: &mut State, view: &PoolView) -> Result<()> {
        // The folder that an unmounted drive leaves is no place for a backup.
        self.drive.probe().await?;
        if state.current.is_none() {
            state.position = Some(self.catalog.engine.position().await?);
        }
        let stamp = Stamp {
            incarnation: self.pool_id.incarnation,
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

    async fn copy_until(&self, state: &mut State, deadline: Instant) -> Result<()> {
        let Some(Draft { writer, pages, export: Some(export) }) = &mut state.draft else { return Ok(()) };
        loop {
            match timeout_at(deadline, pages.recv()).await {
                Ok(Some(page)) => writer.copy(&*self.files, page).await?,
                Ok(None) => break export.await??,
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

    /// Once the copy has ended, the draft takes the current backup's place.
    async fn log_in_draft(&self, state: &mut State, changes: &Changes, barrier: u64) -> Result<()> {
        let Some(draft) = &mut state.draft else { return Ok(()) };
        draft.writer.log(&*self.files, changes, barrier).await?;
        if let Some(mut draft) = state.draft.take_if(|draft| draft.export.is_none()) {
            // After an error, the file may be either of the two.
            state.current = None;
            draft.writer.finish(&*self.files).await?;
            BACKUPS.with([outcome(&Ok::<(), ()>(()))]).inc();
            self.activity.lock().backup = Some(draft.writer.stamp);
            state.current = Some(draft.writer);
        }
        Ok(())
    }

    async fn abandon_draft(&self, state: &mut State, error: anyhow::Error) {
        state.draft = None;
        state.is_out_of_room = is_out_of_room(&error);
        if state.next_draft <= Instant::now() {
            tracing::warn!(target = %self.target, "cannot back up metadata: {error:#}");
            BACKUPS.with([outcome(&Err::<(), ()>(()))]).inc();
            state.next_draft = Instant::now() + RETRY_INTERVAL;
        }
        let _ = self.files.remove(&draft_of(format::FILE)).await;
    }

    /// Advances it twice after shards have been stored, so that a copy of the drive that lacks them is recognised.
    async fn keep_witness(&mut self, state: &mut State) -> Result<()> {
        let is_unverified = self.activity.lock().is_unverified;
        if self.drive.is_written.swap(false, Ordering::Relaxed)
            || self.vouching.is_unverified != is_unverified
        {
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
