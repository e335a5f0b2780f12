//! An owner's main loop.
//!
//! Each round takes the calls that have arrived, runs them in order, may wait a moment for more, does some
//! housekeeping, commits the batch that all of this made, and only then sends the responses that rest on that batch.

use std::{collections::VecDeque, ops::ControlFlow, time::Duration};

use millrace_protocol::{
    error::{Error, Result},
    metadata::{Call, LoanStep, Mutation, Response, Tenure},
};
use millrace_telemetry::metrics::Histogram;
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, Interval, MissedTickBehavior},
};
use tokio_util::task::AbortOnDropHandle;

use super::{Job, Owner, QUEUE_DEPTH, Uncommitted, gathering::Gathering, load::Load, loans::Loans};
use crate::{
    membership::MembershipId,
    namespace::{Namespace, Scan, territory::Territory},
};

const HOUSEKEEPING_INTERVAL: Duration = Duration::from_millis(250);
/// A query that has been deferred this often then reads by itself, in case what it needs is not kept.
const MAX_WAVES: u32 = 6;

static COMMITS: Histogram<0> =
    Histogram::seconds("engine_commit_seconds", "How long the engine took to commit a volume's batch", []);

/// Whether a call may be answered before the batch has committed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    AfterBatch,
    /// It may, unless it turns out to read something that the batch changes.
    MayOvertake,
}

/// The queries that wait for reads of the engine, and those reads.
#[derive(Default)]
struct Deferred {
    is_allowed: bool,
    jobs: Vec<Job>,
    scans: Vec<Scan>,
}

/// Waits until an instant, and not for the timer's next tick if that has passed.
async fn until(due: Instant) {
    if due > Instant::now() {
        tokio::time::sleep_until(due).await;
    }
}

pub(super) struct Rounds<'a> {
    pub owner: &'a Owner,
    /// The id under which the volume was taken over.
    id: MembershipId,
    pub namespace: &'a mut Namespace,
    pub queue: &'a mut mpsc::Receiver<Job>,
    waiting: &'a mut Vec<Uncommitted>,
    /// The calls that wait for cache grants or a delegation to be given up.
    parked: Vec<Job>,
    /// The calls that have left the queue, and will run in the next round.
    pub arrived: Vec<Job>,
    /// How many of the waiting responses are to mutations.
    mutations: usize,
    gathering: Gathering,
    pub loans: Loans,
    load: Load,
    is_housekeeping_due: bool,
    housekeeping: Interval,
}

impl<'a> Rounds<'a> {
    pub fn new(
        owner: &'a Owner,
        id: MembershipId,
        namespace: &'a mut Namespace,
        queue: &'a mut mpsc::Receiver<Job>,
        waiting: &'a mut Vec<Uncommitted>,
    ) -> Self {
        let mut housekeeping = tokio::time::interval(HOUSEKEEPING_INTERVAL);
        housekeeping.set_missed_tick_behavior(MissedTickBehavior::Delay);
        Self {
            owner,
            id,
            namespace,
            queue,
            waiting,
            parked: Vec::new(),
            arrived: Vec::new(),
            mutations: 0,
            gathering: Gathering::new(),
            loans: Loans::new(),
            load: Load::new(),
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
                self.load.review(self.owner, self.namespace);
                self.loans.is_expiry_due =
                    self.namespace.store.territory.is_split() && self.namespace.has_silent_sessions();
            }
            self.end_round().await?;
            self.lend().await?;
            self.borrow().await?;

            let is_quiet =
                !self.is_housekeeping_due && self.arrived.is_empty() && self.loans.next_due().is_none();
            if is_quiet && self.namespace.is_idle() && self.may_retire().await? {
                break;
            }
        }
        Ok(())
    }

    /// Commits the batch, and sends the responses that rest on it.
    pub async fn end_round(&mut self) -> Result<()> {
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
        Ok(())
    }

    /// Waits for calls or for housekeeping to be due. It breaks if the queue has closed.
    async fn await_work(&mut self) -> ControlFlow<()> {
        let loan_due = self.loans.next_due();
        tokio::select! {
            biased;
            _ = self.housekeeping.tick() => self.is_housekeeping_due = true,
            () = std::future::ready(()), if !self.arrived.is_empty() => {}
            count = self.queue.recv_many(&mut self.arrived, QUEUE_DEPTH) => if count == 0 {
                return ControlFlow::Break(());
            },
            () = until(loan_due.unwrap_or_else(Instant::now)), if loan_due.is_some() => {}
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

    pub fn check_membership(&self) -> Result<()> {
        if self.owner.membership.current()? != self.id {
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
        let mut routed = VecDeque::new();
        for job in due {
            match self.check_route(&job) {
                Ok(()) => routed.push_back(job),
                Err(error) => _ = job.caller.send(Err(error).into()),
            }
        }
        self.namespace.composed.clear();
        self.namespace.anticipate(&Vec::from_iter(routed.iter().map(|job| &job.call))).await?;

        // Queries that need the engine wait for the rest, so that all their reads are in flight together.
        for wave in 1.. {
            let mut deferred = Deferred { is_allowed: wave < MAX_WAVES, ..Deferred::default() };
            while let Some(job) = routed.pop_front() {
                if matches!(job.call, Call::Watch { .. }) {
                    routed.extend(self.parked.drain(..));
                }
                self.run_call(job, &mut deferred).await?;
            }
            if deferred.jobs.is_empty() {
                break;
            }
            self.namespace.store.load_all(deferred.scans).await?;
            routed = deferred.jobs.into();
        }
        Ok(())
    }

    /// Refuses a call that was routed by another division of the volume, or to the wrong part.
    pub fn check_route(&self, job: &Job) -> Result<()> {
        let Territory { division, part } = &self.namespace.store.territory;
        let is_current = match job.generation {
            Some(generation) => generation == division.generation,
            None => !division.is_split() || job.call.is_for_whole_volume(),
        };
        if !is_current {
            // A restore can bring back an earlier division, which no session adopts.
            if let Call::Heartbeat { tenure, .. } = job.call
                && *part == 0
                && !self.namespace.has_session(tenure.session)
            {
                return Err(Error::SessionEnded);
            }
            return Err(Error::Divided(Box::new(division.clone())));
        }
        if division.is_split() && division.part_of(&job.call).is_some_and(|wanted| wanted != *part) {
            return Err(Error::Invalid("the call is for another part of the volume".into()));
        }
        Ok(())
    }

    async fn run_call(&mut self, job: Job, deferred: &mut Deferred) -> Result<()> {
        match &job.call {
            call if !self.namespace.admits(call).await? => self.parked.push(job),
            &Call::AwaitRecall(tenure) => self.namespace.await_recall(tenure, job.caller),
            &Call::Watch { tenure, grantee, done } => self.namespace.watch(tenure, grantee, done, job.caller),
            Call::Follow { tenure, heard, files } => {
                self.namespace.follow(*tenure, *heard, files, job.caller).await?
            }
            &Call::AwaitReaders(tenure, file) => self.namespace.await_readers(tenure, file, job.caller),
            Call::Loan(_, LoanStep::Lend { .. }) => self.loans.requests.push(job),
            Call::Loan(..) => self.loans.answer_stray(job),
            call if !self.namespace.needs(call).await?.is_nothing() => self.loans.add_crossing(job),
            Call::Mutate(tenure, _, mutation) if !self.make_way(*tenure, mutation).await? => {
                self.parked.push(job)
            }
            call => {
                let may_overtake = self.namespace.store.is_dirty() && self.namespace.can_overtake(call).await;
                let turn = if may_overtake { Turn::MayOvertake } else { Turn::AfterBatch };
                self.answer_or_defer(job, turn, deferred).await?;
            }
        }
        Ok(())
    }

    /// Recalls the grants in the way of a mutation that touches only this part, and returns whether it can go ahead.
    async fn make_way(&mut self, tenure: Tenure, mutation: &Mutation) -> Result<bool> {
        let changes = self.namespace.changes_by_part(tenure, mutation).await?;
        Ok(changes.values().all(|changes| self.namespace.make_way(tenure.writer, changes)))
    }

    /// Runs one call, unless it is a query that needs the engine and can be deferred.
    async fn answer_or_defer(&mut self, job: Job, turn: Turn, deferred: &mut Deferred) -> Result<()> {
        if !deferred.is_allowed || !matches!(job.call, Call::Query(..) | Call::QueryWithGrant { .. }) {
            return self.answer(job, turn).await;
        }
        self.namespace.store.has_read_batch = false;
        self.namespace.store.deferred = Some(Vec::new());
        let response = self.namespace.call(job.call.clone()).await;
        match self.namespace.store.deferred.take().filter(|scans| !scans.is_empty()) {
            Some(scans) => {
                deferred.scans.extend(scans);
                deferred.jobs.push(job);
                Ok(())
            }
            None => {
                self.load.note(&job.call);
                self.respond(job.caller, response?, turn)
            }
        }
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
    pub async fn answer(&mut self, Job { call, caller, .. }: Job, turn: Turn) -> Result<()> {
        self.namespace.store.has_read_batch = false;
        self.mutations += usize::from(matches!(call, Call::Mutate(..)));
        self.load.note(&call);
        let response = self.namespace.call(call).await?;
        self.respond(caller, response, turn)
    }

    fn respond(&mut self, caller: oneshot::Sender<Response>, response: Response, turn: Turn) -> Result<()> {
        let store = &self.namespace.store;
        if store.is_dirty() && (turn == Turn::AfterBatch || store.has_read_batch) {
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
            if self.check_route(&job).is_ok()
                && !self.namespace.is_redivided
                && self.namespace.can_overtake(&job.call).await
            {
                let mut deferred = Deferred { is_allowed: true, ..Deferred::default() };
                self.answer_or_defer(job, Turn::MayOvertake, &mut deferred).await?;
                self.arrived.append(&mut deferred.jobs);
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
