//! An owner's main loop.
//!
//! Each round takes the calls that have arrived, runs them in order, may wait a moment for more, does some
//! housekeeping, commits the batch that all of this made, and only then sends the responses that rest on that batch.

use std::{collections::VecDeque, ops::ControlFlow, time::Duration};

use millrace_protocol::{
    error::{Error, Result},
    metadata::Call,
};
use millrace_telemetry::metrics::Histogram;
use tokio::{
    sync::mpsc,
    time::{Instant, Interval, MissedTickBehavior},
};
use tokio_util::task::AbortOnDropHandle;

use super::{Job, QUEUE_DEPTH, Uncommitted, gathering::Gathering};
use crate::{
    membership::{Membership, MembershipId},
    namespace::Namespace,
};

const HOUSEKEEPING_INTERVAL: Duration = Duration::from_millis(250);

static COMMITS: Histogram<0> =
    Histogram::seconds("engine_commit_seconds", "How long the engine took to commit a volume's batch", []);

/// Whether a call may be answered before the batch has committed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Turn {
    AfterBatch,
    /// It may, unless it turns out to read something that the batch changes.
    MayOvertake,
}

pub(super) struct Rounds<'a> {
    membership: &'a Membership,
    /// The id under which the volume was taken over.
    id: MembershipId,
    namespace: &'a mut Namespace,
    queue: &'a mut mpsc::Receiver<Job>,
    waiting: &'a mut Vec<Uncommitted>,
    /// The calls that wait for cache grants or a delegation to be given up.
    parked: Vec<Job>,
    /// The calls that have left the queue, and will run in the next round.
    arrived: Vec<Job>,
    /// How many of the waiting responses are to mutations.
    mutations: usize,
    gathering: Gathering,
    is_housekeeping_due: bool,
    housekeeping: Interval,
}

impl<'a> Rounds<'a> {
    pub fn new(
        membership: &'a Membership,
        id: MembershipId,
        namespace: &'a mut Namespace,
        queue: &'a mut mpsc::Receiver<Job>,
        waiting: &'a mut Vec<Uncommitted>,
    ) -> Self {
        let mut housekeeping = tokio::time::interval(HOUSEKEEPING_INTERVAL);
        housekeeping.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            membership,
            id,
            namespace,
            queue,
            waiting,
            parked: Vec::new(),
            arrived: Vec::new(),
            mutations: 0,
            gathering: Gathering::new(),
            is_housekeeping_due: false,
            housekeeping,
        }
    }

    /// Serves until the volume is idle or the queue has closed. After an error the namespace must not be used again.
    pub async fn run(mut self) -> Result<()> {
        while self.await_work().await.is_continue() {
            self.check_membership()?;
            self.run_calls().await?;
            self.gather().await?;
            if self.is_housekeeping_due {
                self.is_housekeeping_due = self.namespace.keep_house().await?;
            }
            if self.namespace.store.is_dirty() {
                self.commit().await?;
            }

            self.check_membership()?;
            debug_assert!(!self.namespace.store.is_dirty(), "an answer would rest on an uncommitted change");
            for Uncommitted { caller, response } in self.waiting.drain(..) {
                let _ = caller.send(response);
            }
            self.mutations = 0;
            self.namespace.readers.answer();
            self.namespace.delegation.answer();
            if self.namespace.delegation.take_ended() {
                self.arrived.splice(..0, self.parked.drain(..));
            }

            if !self.is_housekeeping_due && self.arrived.is_empty() && self.namespace.is_idle() {
                break;
            }
        }
        Ok(())
    }

    /// Waits for calls or for housekeeping to be due. It breaks if the queue has closed.
    async fn await_work(&mut self) -> ControlFlow<()> {
        tokio::select! {
            biased;
            _ = self.housekeeping.tick() => self.is_housekeeping_due = true,
            () = std::future::ready(()), if !self.arrived.is_empty() => {}
            count = self.queue.recv_many(&mut self.arrived, QUEUE_DEPTH) => if count == 0 {
                return ControlFlow::Break(());
            },
            () = tokio::task::yield_now(), if self.is_housekeeping_due => {}
        }
        // Housekeeping that takes a whole interval must not shut requests out.
        while self.arrived.len() < QUEUE_DEPTH
            && let Ok(job) = self.queue.try_recv()
        {
            self.arrived.push(job);
        }
        ControlFlow::Continue(())
    }

    fn check_membership(&self) -> Result<()> {
        if self.membership.current()? != self.id {
            return Err(Error::Unavailable("this server's lease has ended".into()));
        }
        Ok(())
    }

    /// Runs the calls that have arrived. Parked mutations are tried again with each round of housekeeping, and after
    /// each `Watch`, by which a client says that it has carried out its recalls.
    async fn run_calls(&mut self) -> Result<()> {
        let mut due = VecDeque::new();
        if self.is_housekeeping_due {
            due.extend(self.parked.drain(..));
        }
        due.extend(self.arrived.drain(..));
        self.namespace.anticipate(due.iter().map(|job| &job.call)).await?;

        while let Some(job) = due.pop_front() {
            match &job.call {
                call if !self.namespace.admits(call).await? => self.parked.push(job),
                &Call::AwaitRecall(tenure) => self.namespace.await_recall(tenure, job.caller),
                &Call::Watch { tenure, grantee, done } => {
                    self.namespace.watch(tenure, grantee, done, job.caller);
                    due.extend(self.parked.drain(..));
                }
                Call::Follow { tenure, heard, files } => {
                    self.namespace.follow(*tenure, *heard, files, job.caller).await?
                }
                &Call::AwaitReaders(tenure, file) => self.namespace.await_readers(tenure, file, job.caller),
                Call::Mutate(tenure, _, mutation) if !self.namespace.make_way(*tenure, mutation).await? => {
                    self.parked.push(job)
                }
                call => {
                    let may_overtake =
                        self.namespace.store.is_dirty() && self.namespace.can_overtake(call).await;
                    let turn = if may_overtake { Turn::MayOvertake } else { Turn::AfterBatch };
                    self.answer(job, turn).await?;
                }
            }
        }
        Ok(())
    }

    /// Runs the calls that arrive while the batch waits for the mutations that are expected, if it does.
    async fn gather(&mut self) -> Result<()> {
        let Some(patience) = self.gathering.patience(self.waiting.len()) else { return Ok(()) };
        let began = Instant::now();
        while self.gathering.is_short(self.waiting.len()) && began.elapsed() < patience {
            let arrival = self.queue.recv_many(&mut self.arrived, QUEUE_DEPTH);
            let Ok(1..) = tokio::time::timeout_at(began + patience, arrival).await else { break };
            self.check_membership()?;
            self.run_calls().await?;
        }
        self.gathering.note_wait(began.elapsed(), self.waiting.len());
        Ok(())
    }

    /// Runs one call, and sends its response unless that must wait for the batch.
    async fn answer(&mut self, Job { call, caller }: Job, turn: Turn) -> Result<()> {
        self.namespace.store.has_read_batch = false;
        let is_mutation = matches!(call, Call::Mutate(..));
        let response = self.namespace.call(call).await?;
        let store = &self.namespace.store;
        if store.is_dirty() && (turn == Turn::AfterBatch || store.has_read_batch) {
            self.mutations += usize::from(is_mutation);
            self.waiting.push(Uncommitted { caller, response });
        } else {
            self.check_membership()?;
            let _ = caller.send(response);
        }
        Ok(())
    }

    /// Commits the batch, and meanwhile answers the queries that can overtake it.
    async fn commit(&mut self) -> Result<()> {
        let began = Instant::now();
        let mut commit = AbortOnDropHandle::new(tokio::spawn(self.namespace.store.send()));
        let outcome = loop {
            let has_room = self.arrived.len() + self.waiting.len() < QUEUE_DEPTH;
            let job = tokio::select! {
                biased;
                outcome = &mut commit => break outcome,
                Some(job) = self.queue.recv(), if has_room => job,
            };
            if self.namespace.can_overtake(&job.call).await {
                self.answer(job, Turn::MayOvertake).await?;
            } else {
                self.arrived.push(job);
            }
        };

        let outcome = outcome.unwrap_or_else(|error| Err(Error::Unavailable(error.to_string())));
        self.namespace.store.finish(outcome)?;
        COMMITS.with([]).observe(began.elapsed().as_secs_f64());
        let arrivals = self.arrived.iter().filter(|job| matches!(job.call, Call::Mutate(..))).count();
        self.gathering.note_commit(began.elapsed(), self.mutations + arrivals);
        Ok(())
    }
}
