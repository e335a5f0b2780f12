//! The phases of a mount's delegation, and the lock under which they and the log change.
//!
//! ```text
//! Durable ──▶ Taking ──▶ Held ──▶ Held, ending ──▶ GivingBack ──▶ Durable
//!    ▲           │                      │
//!    └─ refused ─┘                      └──▶ Ended, with the session
//! ```

use std::{collections::HashSet, time::Duration};

use millrace_core::ids::{InodeId, SessionId};
use millrace_protocol::metadata::Delegated;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::{log::ChangeLog, overlay::Overlay};

/// For how long a kernel may cache the overlay's answers. A recall takes up to this long.
pub const KERNEL_TERM: Duration = Duration::from_millis(200);

pub enum Phase {
    /// Changes are durable when they return. The first one after `retry_at` asks for the delegation.
    Durable {
        retry_at: Instant,
    },
    /// Changes wait for the owner's answer.
    Taking,
    Held(Box<Held>),
    /// The log is applied and the overlay has gone. Changes are durable when they return.
    GivingBack,
    Ended,
}

pub struct Held {
    /// Tells this delegation from the session's others.
    pub number: u64,
    pub overlay: Overlay,
    /// The inodes that the owner is changing.
    pub busy: HashSet<InodeId>,
    /// Whether calls wait for the log to be applied, and for the overlay to go.
    pub is_ending: bool,
    pub term: Duration,
    pub term_ends: Instant,
    /// Until when the kernel may be caching the overlay's answers.
    pub kernel_until: Instant,
    pub last_change: Instant,
}

/// How many bytes can be logged with no risk that the quota refuses them. The counts only rise.
#[derive(Default)]
pub struct Allowance {
    /// The most that this mount's changes so far can add to the volume.
    pub claimed: u64,
    /// The part of that for changes that have finished, and so are in any usage that the owner reports from now on.
    pub settled: u64,
    /// How far `claimed` may go.
    pub limit: u64,
}

pub struct State {
    pub phase: Phase,
    pub log: ChangeLog,
    pub allowance: Allowance,
    /// How many changes are being made durably. A delegation is not taken until there are none.
    pub durable_changes: usize,
    /// The last change that a caller is waiting to have applied.
    pub wanted: u64,
    delegations: u64,
}

impl State {
    /// Enters the phase `Held`. `sent` is when the call that brought `delegated` was sent.
    pub fn hold(&mut self, delegated: &Delegated, sent: Instant) -> &mut Held {
        self.delegations += 1;
        let term = Duration::from_millis(delegated.term_ms);
        self.phase = Phase::Held(Box::new(Held {
            number: self.delegations,
            overlay: Overlay::new(delegated.last_inode),
            busy: HashSet::new(),
            is_ending: false,
            term,
            term_ends: sent + term,
            kernel_until: Instant::now() + KERNEL_TERM,
            last_change: Instant::now(),
        }));
        let Phase::Held(held) = &mut self.phase else { unreachable!("just set") };
        held
    }

    /// The delegation of this number, if it is still held.
    pub fn held(&mut self, number: u64) -> Option<&mut Held> {
        match &mut self.phase {
            Phase::Held(held) if held.number == number => Some(held),
            _ => None,
        }
    }
}

/// What a session with a relaxed volume has besides.
pub struct Relaxed {
    pub(super) state: Mutex<State>,
    /// Wakes the callers that wait for a phase, for the log or for a busy inode.
    pub(super) progress: Notify,
    /// Wakes the task that sends the log.
    pub(super) work: Notify,
}

impl Relaxed {
    pub fn new(session: SessionId) -> Self {
        let state = State {
            phase: Phase::Durable { retry_at: Instant::now() },
            log: ChangeLog::new(session, None),
            allowance: Allowance::default(),
            durable_changes: 0,
            wanted: 0,
            delegations: 0,
        };
        Self { state: state.into(), progress: Notify::new(), work: Notify::new() }
    }

    /// Waits until `look` finds something in the state.
    pub(super) async fn wait_for<T>(&self, mut look: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let progress = self.progress.notified();
            if let Some(found) = look(&mut self.state.lock()) {
                return found;
            }
            progress.await;
        }
    }

    /// Has the log sent without delay, and the delegation then given back.
    pub(super) fn end(&self, held: &mut Held) {
        held.is_ending = true;
        self.work.notify_one();
    }

    pub(super) fn enter(&self, phase: Phase) {
        self.state.lock().phase = phase;
        self.progress.notify_waiters();
    }
}
