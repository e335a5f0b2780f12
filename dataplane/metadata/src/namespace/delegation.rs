//! Delegating a relaxed volume to the one mount that is working in it.
//!
//! The holder of the *delegation* answers its programs from its own memory, and sends their changes later, as a log
//! (see `change_log`). The owner's picture of the volume is therefore behind, and nobody else may see it. Another
//! session's call, or a request for a volume copy, *recalls* the delegation. That call is parked until the holder has
//! sent all of its log and has given the delegation back.
//!
//! # Invariants
//!
//! - The delegation is stored, so a new owner keeps it. It belongs to a session, so the successor of a crashed client
//!   daemon can finish the log.
//! - It ends only when it is given back, or with its session. A holder that dies keeps others waiting until its session
//!   expires, and that is the price of never dropping the log of one that is only slow.
//! - No other client can use a cache grant while it lasts. It is given only when all of their terms have run out, which
//!   also shows that they are idle.
//! - It is recalled, and is not given, while an edit is pending. The holder keeps the attributes that it is told, and
//!   finishing an edit changes them.
//! - Inode numbers that the holder may have used are never given out again.
//!
//! # Trade-offs
//!
//! A delegation covers the whole volume, so two mounts that work in different folders still contend. Each recall is
//! followed by a rest with no delegation, in which every change is durable when it returns. The rests grow while the
//! recalls keep coming. The manager's background work waits a while before it recalls, so as not to slow a burst of
//! changes by tidying up behind it.

use std::time::Duration;

use millrace_core::ids::{InodeId, SessionId};
use millrace_engine::Engine;
use millrace_protocol::{
    error::Result,
    metadata::{
        Call, Delegated, DelegationStep, MAX_BATCH_CHANGES, MAX_LOG_BATCHES, Mutation, Query, Reply,
        Response, Tenure, is_background,
    },
    volume::{Durability, Volume},
};
use millrace_telemetry::metrics::Counter;
use serde::{Deserialize, Serialize};
use tokio::{sync::oneshot, time::Instant};

use super::Namespace;
use crate::keys;

const SHORTEST_REST: Duration = Duration::from_millis(100);
const LONGEST_REST: Duration = Duration::from_secs(10);
/// A recall that comes this long after the last rest is followed by the shortest rest again.
const FORGIVEN_AFTER: Duration = Duration::from_secs(5);
/// How long the manager's background work waits for a delegation to end by itself, and the rest that it then gets.
const BACKGROUND_PATIENCE: Duration = Duration::from_secs(20);
const BACKGROUND_REST: Duration = Duration::from_secs(2);
/// How long `AwaitRecall` is kept waiting. It must be well within the holder's term.
const LONGEST_WAIT: Duration = Duration::from_millis(500);
const LONGEST_TERM: Duration = Duration::from_secs(4);
/// A holder that has not given the delegation back this long after a recall is named in the log.
const OVERDUE: Duration = Duration::from_secs(5);

static RECALLS: Counter<0> =
    Counter::new("metadata_delegation_recalls", "Delegations of relaxed volumes that were recalled", []);

/// A delegation as it is stored.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Held {
    pub session: SessionId,
    /// The sequence number of the last change of the holder's log that has been applied.
    pub applied: u64,
}

/// An `AwaitRecall` call that has not been answered yet.
struct Watcher {
    caller: oneshot::Sender<Response>,
    since: Instant,
}

pub struct Delegation {
    held: Option<Held>,
    is_recalled: bool,
    /// When to warn that a recall is still not answered.
    overdue_at: Option<Instant>,
    /// Whether it has ended since the parked calls were last tried.
    has_just_ended: bool,
    /// Whether the operation in hand is a batch of the log, whose changes can no longer be refused for lack of room.
    pub(super) is_applying: bool,
    watcher: Option<Watcher>,
    /// Since when background work has been waiting for it to end.
    hinders_since: Option<Instant>,
    rest: Duration,
    rests_until: Instant,
    term: Duration,
}

impl Delegation {
    pub(super) async fn load(
        engine: &dyn Engine,
        volume: &Volume,
        session_timeout: Duration,
    ) -> Result<Self> {
        let held = match volume.spec.tiers.durability {
            Durability::Strict => None,
            Durability::Relaxed => engine.record(&keys::namespace(volume.id).delegation()).await?,
        };
        Ok(Self {
            held,
            is_recalled: false,
            overdue_at: None,
            has_just_ended: false,
            is_applying: false,
            watcher: None,
            hinders_since: None,
            rest: Duration::ZERO,
            rests_until: Instant::now(),
            term: LONGEST_TERM.min(session_timeout / 2),
        })
    }

    /// Whether the delegation has ended since this was last asked, so that parked calls can go ahead.
    pub fn take_ended(&mut self) -> bool {
        std::mem::take(&mut self.has_just_ended)
    }

    /// Answers the holder's `AwaitRecall` if it is due. It must be called only while the owner's lease is valid.
    pub fn answer(&mut self) {
        let is_over = self.is_recalled || self.held.is_none();
        let due = self.watcher.take_if(|watcher| is_over || watcher.since.elapsed() > LONGEST_WAIT);
        if let Some(Watcher { caller, .. }) = due {
            let _ = caller.send(Ok(Reply::Whether(is_over)).into());
        }
    }

    pub(super) fn held_by(&self, session: SessionId) -> Option<Held> {
        self.held.filter(|held| held.session == session)
    }

    /// Whether a session other than this one has the delegation.
    pub(super) fn excludes(&self, session: SessionId) -> bool {
        self.held.is_some_and(|held| held.session != session)
    }

    pub(super) fn recall(&mut self) {
        if self.held.is_some() && !self.is_recalled {
            self.is_recalled = true;
            self.overdue_at = Some(Instant::now() + OVERDUE);
            RECALLS.with([]).inc();
        }
    }

    fn end(&mut self) {
        let is_hindering =
            self.hinders_since.take().is_some_and(|since| since.elapsed() > BACKGROUND_PATIENCE);
        if std::mem::take(&mut self.is_recalled) {
            let is_forgiven = self.rests_until.elapsed() > FORGIVEN_AFTER;
            let rest = if is_forgiven { Duration::ZERO } else { 2 * self.rest };
            self.rest = rest.clamp(SHORTEST_REST, LONGEST_REST);
            let least = if is_hindering { BACKGROUND_REST } else { Duration::ZERO };
            self.rests_until = Instant::now() + self.rest.max(least);
        }
        self.held = None;
        self.overdue_at = None;
        self.has_just_ended = true;
    }
}

impl Namespace {
    /// Whether a call can run now. One that could see or disturb what a holder has yet to send recalls the delegation,
    /// and must be parked.
    pub async fn admits(&mut self, call: &Call) -> Result<bool> {
        if self.delegation.held.is_none() {
            return Ok(true);
        }
        self.tend_delegation().await?;
        let is_patient = match call {
            // The kubelet asks every mount for its usage, however idle its pods are.
            Call::Query(_, Query::Usage | Query::QuotasOver(_)) | Call::Mutate(_, _, Mutation::Barrier) => {
                return Ok(true);
            }
            Call::Query(tenure, _) | Call::QueryWithGrant { tenure, .. } | Call::Mutate(tenure, ..) => {
                // A session that has ended goes ahead, to be refused.
                if !self.delegation.excludes(tenure.session) || self.sessions.check(*tenure).is_err() {
                    return Ok(true);
                }
                is_background(&self.sessions.client(tenure.session))
                    && self.delegation.hinders_since.get_or_insert_with(Instant::now).elapsed()
                        < BACKGROUND_PATIENCE
            }
            Call::CopyVolume(_) if self.delegation.held.is_some() => false,
            _ => return Ok(true),
        };
        if !is_patient {
            self.delegation.recall();
        }
        Ok(false)
    }

    /// Ends a delegation whose session has ended, and recalls one while the engine is nearly full or an edit is pending.
    pub(super) async fn tend_delegation(&mut self) -> Result<()> {
        let Some(held) = self.delegation.held else { return Ok(()) };
        if self.sessions.is_live(held.session) {
            if self.store.engine.nearly_full() || self.has_unfinished {
                self.delegation.recall();
            }
            if self.delegation.overdue_at.take_if(|at| *at <= Instant::now()).is_some() {
                tracing::warn!(
                    volume = self.volume.spec.name,
                    mount = self.sessions.client(held.session),
                    "a mount of a relaxed volume has not sent its changes, so the other mounts wait until it does or \
                     its session expires"
                );
            }
            return Ok(());
        }
        // The holder's kernel may still know files by the numbers that a lost log gave them.
        let unapplied = (MAX_LOG_BATCHES * MAX_BATCH_CHANGES) as u64;
        self.update_totals(|totals| totals.last_inode += unapplied).await?;
        self.store.delete(self.keys.delegation());
        self.store.keep().await?;
        self.delegation.end();
        Ok(())
    }

    /// Keeps a call open until the session's delegation is recalled, or for a while.
    pub fn await_recall(&mut self, tenure: Tenure, caller: oneshot::Sender<Response>) {
        match self.sessions.check(tenure) {
            Ok(()) if self.delegation.held_by(tenure.session).is_some() => {
                self.delegation.watcher = Some(Watcher { caller, since: Instant::now() });
            }
            checked => {
                let _ = caller.send(checked.map(|()| Reply::Whether(true)).into());
            }
        }
    }

    /// Whether the volume can be delegated to this process. If so, other clients' cache grants have been voided.
    fn make_exclusive(&mut self, tenure: Tenure) -> bool {
        self.volume.spec.tiers.durability == Durability::Relaxed
            && self.delegation.held.is_none()
            && self.delegation.rests_until <= Instant::now()
            && !self.volume.is_snapshot()
            && !self.has_unfinished
            && !self.store.engine.nearly_full()
            && self.grants.lock().void_others(tenure.writer)
    }

    /// Takes one step, and returns the delegation if the session then has it.
    pub(super) async fn delegate(
        &mut self,
        tenure: Tenure,
        step: &DelegationStep,
    ) -> Result<Option<Delegated>> {
        let session = tenure.session;
        // A holder could not tell whether a change fits a folder's quota.
        let has_quotas = self.totals().await?.sizes.quotas > 0;
        let held = match (step, self.delegation.held_by(session)) {
            (&DelegationStep::Take { applied }, None) if !has_quotas && self.make_exclusive(tenure) => {
                Held { session, applied }
            }
            (_, None) => return Ok(None),
            (DelegationStep::Take { .. }, Some(held)) => held,
            (DelegationStep::Apply(batch), Some(held)) => {
                Held { session, applied: self.apply_log(tenure, held.applied, batch).await? }
            }
            (DelegationStep::GiveBack, Some(_)) => {
                self.store.delete(self.keys.delegation());
                self.delegation.end();
                return Ok(None);
            }
        };

        let totals = self.totals().await?;
        self.store.put(self.keys.delegation(), &held);
        self.delegation.held = Some(held);
        Ok(Some(Delegated {
            applied: held.applied,
            last_inode: InodeId(totals.last_inode),
            usage: totals.usage,
            term_ms: self.delegation.term.as_millis() as u64,
        }))
    }
}
