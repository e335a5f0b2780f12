//! The life of a delegation: taking it, sending its log, and giving it back.
//!
//! One task does all three, so that no caller who gives up can leave a delegation with nobody to give it back. One
//! batch is on its way at a time. The bytes of all of its writes are stored as one blob, and so share their stripes and
//! flushes.

use std::{
    path::Path,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use millrace_admin::backoff::Backoff;
use millrace_protocol::{
    error::Error as MetadataError,
    inode::Extent,
    metadata::{Call, Delegated, DelegationStep, LogBatch, LoggedChange, Mutation, Piece},
};
use millrace_telemetry::metrics::Counter;
use tokio::time::{Instant, sleep, sleep_until, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use super::{
    log::{Action, ChangeLog, Outgoing, Record, Recovered},
    state::{Phase, Relaxed, State},
};
use crate::{
    blob::{
        draft::Draft,
        writer::{BlobWriter, Sealed},
    },
    error::{Error, Result, Unwritable},
    session::{Context, Session, recalls::KERNEL_DELAY},
};

/// A delegation under which nothing has changed for this long is given back. A mount that dies idle then keeps nobody
/// waiting.
const IDLE_AFTER: Duration = Duration::from_secs(2);
/// How long after a refusal, or after giving it back, the delegation is not asked for.
const RETRY_AFTER: Duration = Duration::from_millis(300);
/// How long a predecessor's segments are kept, for the requests that the kernel sends again after a second crash.
const INHERITED_FOR: Duration = Duration::from_secs(10);

static BATCHES: Counter<0> = Counter::new(
    "client_log_batches",
    "Batches of relaxed volumes' changes that were sent to their owners",
    [],
);

/// What the task that sends the log does next.
enum Next {
    Send(Outgoing),
    SleepUntil(Instant),
    /// The overlay has gone, and the kernel's copies of its answers go at this time.
    GiveBack(Instant),
}

fn next(state: &mut State) -> Next {
    let now = Instant::now();
    let Phase::Held(held) = &state.phase else { return Next::GiveBack(now) };
    match state.log.due() {
        Some(due) if due > now && !held.is_ending && state.wanted <= state.log.applied => {
            Next::SleepUntil(due)
        }
        None if !held.is_ending && held.last_change + IDLE_AFTER > now => {
            Next::SleepUntil(held.last_change + IDLE_AFTER)
        }
        _ => match state.log.outgoing() {
            Some(outgoing) => Next::Send(outgoing),
            None => {
                let kernel_until = held.kernel_until;
                state.phase = Phase::GivingBack;
                Next::GiveBack(kernel_until)
            }
        },
    }
}

/// The changes as the owner takes them. `pieces` say where the records' bytes are, as if they were one file.
fn locate(records: &[Arc<Record>], pieces: &[Piece]) -> Vec<LoggedChange> {
    let mut changes = Vec::new();
    let mut start = 0;
    for record in records {
        let time = record.time;
        let end = start + record.written_bytes();
        changes.push(match record.action {
            Action::Mutate { ref mutation, created, .. } => {
                LoggedChange::Mutate { time, mutation: Box::new(mutation.clone()), created }
            }
            Action::Extend { inode, offset, is_append, .. } => {
                let parts = pieces.iter().filter_map(|piece| piece.extent.clip(start, end));
                let extents = parts.map(|part| Extent { offset: offset + (part.offset - start), ..part });
                let pieces = extents.map(|extent| Piece { extent, append: is_append }).collect();
                LoggedChange::Extend { time, inode, pieces }
            }
        });
        start = end;
    }
    changes
}

/// Whether an error says only that the owner did not answer.
fn is_unanswered(error: &Error) -> bool {
    matches!(error, Error::Metadata(MetadataError::Unavailable(_) | MetadataError::Halted(_)))
}

impl Session {
    /// Keeps the session's change log in a journal. It first takes over the log and the delegation that an earlier
    /// process had, and must be called before any other use of the session.
    pub async fn use_journal(self: &Arc<Self>, folder: &Path) -> Result<()> {
        let Some(relaxed) = &self.relaxed else { return Ok(()) };
        let Recovered { log, has_lost_changes } = ChangeLog::recover(self.tenure.session, folder)
            .map_err(|error| Error::Unwritable(Unwritable::Journal { cause: error.to_string() }))?;
        if has_lost_changes {
            self.note_lost_changes();
        }
        relaxed.state.lock().log = log;
        if self.was_resumed() { self.resume_log(relaxed).await } else { Ok(()) }
    }

    async fn resume_log(self: &Arc<Self>, relaxed: &Relaxed) -> Result<()> {
        let sent = Instant::now();
        let delegated = self.step(DelegationStep::Apply(LogBatch::default())).await?;

        let mut state = relaxed.state.lock();
        for record in state.log.records() {
            if let Action::Mutate { origin: Some(origin), reply, .. } = &record.action {
                self.inherited_replies.lock().insert(*origin, Ok((**reply).clone()));
            }
        }
        let files = state.log.files();
        tokio::spawn(async move {
            sleep(INHERITED_FOR).await;
            drop(files);
        });

        // A delegation is given back only with all of its log applied.
        let applied = delegated.map_or(state.log.last, |delegated| delegated.applied);
        state.log.note_applied(applied);
        // The rest counts as settled when it is applied, and so must count as claimed.
        state.allowance.claimed += state.log.records().map(|record| record.written_bytes()).sum::<u64>();
        if let Some(delegated) = delegated {
            state.hold(&delegated, sent).is_ending = true;
            tokio::spawn(self.clone().hold());
        }
        Ok(())
    }

    /// Whether the session, which has ended, had changes that may never have been applied.
    pub fn has_lost_changes(&self) -> bool {
        self.relaxed.as_ref().is_some_and(|relaxed| relaxed.state.lock().log.last_unapplied().is_some())
    }

    /// Makes read-only the session of a mount whose earlier session has lost changes.
    pub fn note_lost_changes(&self) {
        tracing::error!(
            volume = self.volume.spec.name,
            "changes that had not been synced were lost, so this mount is read-only: recreate its pod, or mount again"
        );
        self.is_outdated.store(true, Ordering::Relaxed);
    }

    async fn step(self: &Arc<Self>, step: DelegationStep) -> Result<Option<Delegated>> {
        Ok(self.mutate_durably(&mut Context::default(), Mutation::Delegation(step)).await?.try_into()?)
    }

    /// Takes a step, for however long the owner is out of reach. The session ends first, if it ever does.
    async fn insist(self: &Arc<Self>, step: DelegationStep) -> Result<Option<Delegated>> {
        loop {
            match self.step(step.clone()).await {
                Err(error) if is_unanswered(&error) && !self.has_ended() => sleep(RETRY_AFTER).await,
                outcome => return outcome,
            }
        }
    }

    /// Asks for the delegation once the changes under way have finished, and holds it if it is given.
    pub(super) async fn take_and_hold(self: Arc<Self>) {
        let Some(relaxed) = &self.relaxed else { return };
        let applied = relaxed.wait_for(|state| (state.durable_changes == 0).then_some(state.log.last)).await;
        let sent = Instant::now();
        match self.step(DelegationStep::Take { applied }).await {
            Ok(Some(delegated)) => {
                {
                    let mut state = relaxed.state.lock();
                    state.allowance.limit = state.allowance.settled + self.spare_bytes(&delegated);
                    state.log.note_applied(delegated.applied);
                    state.hold(&delegated, sent);
                }
                relaxed.progress.notify_waiters();
                self.hold().await;
            }
            Ok(None) => relaxed.enter(Phase::Durable { retry_at: Instant::now() + RETRY_AFTER }),
            // The owner may have given it all the same.
            Err(_) => {
                relaxed.enter(Phase::GivingBack);
                self.give_back(relaxed).await;
            }
        }
    }

    /// How much the log may add to the volume. It leaves half of the pool's room to other volumes' writers, since a log
    /// that finds the drives full is lost.
    fn spare_bytes(&self, delegated: &Delegated) -> u64 {
        // Compaction widens only the narrow blobs that one file has to itself.
        if self.pool.narrowed(self.volume.spec.layout).is_some() {
            return 0;
        }
        let view = self.pool.view();
        let protection = self.volume.spec.layout.protection;
        let in_pool = view.room(protection, Default::default()).free_bytes;
        view.room(protection, delegated.usage).free_bytes.min(in_pool / 2)
    }

    /// Sends the log until the delegation is ending or idle, and then gives the delegation back.
    async fn hold(self: Arc<Self>) {
        let Some(relaxed) = &self.relaxed else { return };
        let _watch = AbortOnDropHandle::new(tokio::spawn(self.clone().await_recall()));
        loop {
            let next = next(&mut relaxed.state.lock());
            match next {
                Next::SleepUntil(due) => _ = timeout_at(due, relaxed.work.notified()).await,
                Next::Send(outgoing) => {
                    if let Err(error) = self.send_batch(relaxed, outgoing).await {
                        tracing::error!(volume = self.volume.spec.name, %error, "cannot make a mount's changes durable");
                        self.has_ended.store(true, Ordering::Relaxed);
                        return relaxed.enter(Phase::Ended);
                    }
                }
                Next::GiveBack(kernel_until) => {
                    relaxed.progress.notify_waiters();
                    sleep_until(kernel_until + KERNEL_DELAY).await;
                    return self.give_back(relaxed).await;
                }
            }
        }
    }

    async fn give_back(self: &Arc<Self>, relaxed: &Relaxed) {
        if self.insist(DelegationStep::GiveBack).await.is_ok() {
            relaxed.enter(Phase::Durable { retry_at: Instant::now() + RETRY_AFTER });
        } else {
            // Ending the session is the other way to end its delegation.
            self.has_ended.store(true, Ordering::Relaxed);
            relaxed.enter(Phase::Ended);
        }
    }

    /// Renews the term until the owner recalls the delegation, or cannot be reached.
    async fn await_recall(self: Arc<Self>) {
        let Some(relaxed) = &self.relaxed else { return };
        loop {
            let sent = Instant::now();
            let is_recalled = self.call(&mut Context::default(), Call::AwaitRecall(self.tenure)).await;
            let mut state = relaxed.state.lock();
            let Phase::Held(held) = &mut state.phase else { return };
            if is_recalled != Ok(false) {
                return relaxed.end(held);
            }
            held.term_ends = sent + held.term;
        }
    }

    /// Has the owner apply at least the first of these changes. An error means that the log is lost.
    async fn send_batch(self: &Arc<Self>, relaxed: &Relaxed, outgoing: Outgoing) -> Result<()> {
        let Outgoing { follows, mut records } = outgoing;
        let mut backoff = Backoff::new(self.pool.metadata.io_timeout);
        loop {
            // Compaction widens only the narrow blobs that one file has to itself.
            if self.pool.narrowed(self.volume.spec.layout).is_some()
                && let Some(first_write) = records.iter().position(|record| record.written_bytes() > 0)
            {
                records.truncate(first_write + 1);
            }
            let Sealed { blobs, pieces } = self.store(&records).await;
            // A batch with no changes has the owner delete the blobs that could not be stored.
            let changes = pieces.as_ref().map_or(Vec::new(), |pieces| locate(&records, pieces));
            let batch = LogBatch { follows, changes, blobs: blobs.iter().map(Draft::written).collect() };
            let settled = relaxed.state.lock().allowance.settled;
            BATCHES.with([]).inc();
            let delegated =
                self.insist(DelegationStep::Apply(batch)).await?.ok_or(MetadataError::SessionEnded)?;

            if delegated.applied > follows {
                let mut state = relaxed.state.lock();
                let written_bytes = state.log.note_applied(delegated.applied);
                state.allowance.settled += written_bytes;
                state.allowance.limit = settled + written_bytes + self.spare_bytes(&delegated);
                relaxed.progress.notify_waiters();
                return Ok(());
            }
            if !backoff.wait().await {
                return Err(pieces.err().unwrap_or(MetadataError::Moved.into()));
            }
            // A move has closed one of the groups, or drives have failed. Without a new view, the old one is tried.
            let _ = self.pool.refresh().await;
        }
    }

    /// Stores the records' bytes back to back.
    async fn store(&self, records: &[Arc<Record>]) -> Sealed {
        if records.iter().all(|record| record.written_bytes() == 0) {
            return Sealed { blobs: Vec::new(), pieces: Ok(Vec::new()) };
        }
        let spec = &self.volume.spec;
        let layout = self.pool.narrowed(spec.layout).unwrap_or(spec.layout);
        let mut writer = BlobWriter::new(self.pool.clone(), self.blob_ids.clone(), layout, spec.stripe_count);
        // The log bounds this memory. The write budget could be spent on writes that are waiting for the log.
        let mut share = self.pool.write_budget.take(0).await;

        let mut whole: Option<Extent> = None;
        for record in records {
            if let Action::Extend { bytes, .. } = &record.action {
                let extent = writer.append(0, bytes, &mut share);
                whole.get_or_insert(Extent { len: 0, ..extent }).len += extent.len;
            }
        }
        writer.seal(whole.map(|extent| Piece { extent, append: false }).into_iter().collect()).await
    }
}
