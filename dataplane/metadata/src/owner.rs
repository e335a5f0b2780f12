//! Owning a volume: taking it over, and running its operations one at a time, many to a batch.
//!
//! An answer is held back until the batch that it may rest on has committed, and is given only while the
//! node's membership is valid. Queries that the batch does not bear on are answered meanwhile.
//!
//! After any doubt about a commit, the owner stops. The next request starts another with a new epoch, which
//! fences the doubtful batch and reads the truth from the engine.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use millrace_core::{
    ids::{PoolId, VolumeId},
    record,
};
use millrace_engine::{Batch, decode};
use millrace_protocol::{
    error::{Error, Result},
    metadata::{Call, Response},
    view::NodeReport,
    volume::{Volume, VolumeInfo},
};
use millrace_telemetry::metrics::Histogram;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::{
    sync::{mpsc, oneshot},
    time::Instant,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    catalog::Catalog,
    keys,
    membership::{MemberId, Membership},
    namespace::{
        Namespace,
        cache_grants::CacheGrants,
        transaction::{Sequence, Transaction},
    },
};

pub const QUEUE_DEPTH: usize = 1024;
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_millis(250);

static COMMITS: Histogram<0> =
    Histogram::seconds("engine_commit_seconds", "How long the engine took to commit a volume's batch", []);

pub type Job = (Call, oneshot::Sender<Response>);

/// Answers that rest on the batch.
type Waiting = Vec<(oneshot::Sender<Response>, Response)>;

#[derive(Serialize, Deserialize)]
struct Ownership {
    member: MemberId,
    epoch: u64,
}

pub struct Owner {
    pub catalog: Catalog,
    pub membership: Arc<Membership>,
    pub volume: VolumeId,
    pub leases: Arc<Mutex<CacheGrants>>,
    pub session_timeout: Duration,
}

impl Owner {
    /// Serves until the volume is idle, is lost, or turns out to be another's.
    pub async fn run(self, mut queue: mpsc::Receiver<Job>) {
        let mut waiting = Vec::new();
        let mut namespace = None;
        let error = match self.serve(&mut namespace, &mut queue, &mut waiting).await {
            Ok(()) => Error::Unavailable("the volume's owner went idle".into()),
            Err(error) => error,
        };
        if let Some(namespace) = namespace
            && let Err(error) =
                self.halt_if_commits_are_lost(namespace.pool(), &namespace.store.sequence).await
        {
            tracing::debug!(volume = %self.volume, %error, "cannot check that the engine has every commit");
        }
        if matches!(error, Error::Damaged(_)) {
            tracing::warn!(volume = %self.volume, %error, "gave up a volume");
        } else if !waiting.is_empty() {
            tracing::info!(volume = %self.volume, %error, "gave up a volume");
        }
        self.leases.lock().dismiss_watchers();
        queue.close();
        let queued = std::iter::from_fn(|| queue.try_recv().ok()).map(|(_, caller)| caller);
        // Whether the waiting calls took effect is unknown, so they must be told to try again.
        waiting
            .into_iter()
            .for_each(|(caller, _)| drop(caller.send(Err(Error::Unavailable(error.to_string())).into())));
        queued.for_each(|caller| drop(caller.send(Err(error.clone()).into())));
    }

    async fn halt_if_commits_are_lost(&self, pool: PoolId, sequence: &Sequence) -> Result<()> {
        if self.catalog.engine.record::<u64>(&sequence.key).await? >= sequence.committed {
            return Ok(());
        }
        match self.catalog.volume(self.volume).await {
            Ok(VolumeInfo { volume, .. }) => {
                let cause = format!("the metadata has lost changes to the volume {}", volume.spec.name);
                self.catalog.halt(pool, &cause).await
            }
            Err(Error::NoSuchVolume) => Ok(()),
            Err(error) => Err(error),
        }
    }

    async fn take_over(&self, member: MemberId) -> Result<Namespace> {
        let engine = &self.catalog.engine;
        let key = keys::owner(self.volume);
        let volume_value = engine.get(&keys::volume(self.volume)).await?;
        let old = engine.get(&key).await?;
        let volume =
            decode::<Volume>(volume_value.as_deref())?.filter(Volume::exists).ok_or(Error::NoSuchVolume)?;
        let previous = decode::<Ownership>(old.as_deref())?;
        if let Some(previous) = previous.as_ref().filter(|previous| previous.member != member)
            && let Some(alive) = engine.record::<NodeReport>(&previous.member.key()).await?
        {
            return Err(Error::NotOwner(alive.metadata));
        }
        if previous.as_ref().is_some_and(|previous| previous.member != member) {
            self.leases.lock().inherit();
        }
        let ownership = Ownership { member, epoch: previous.map_or(1, |previous| previous.epoch + 1) };
        let mut batch = Batch::default();
        batch
            .guard(key.clone(), old)
            .guard(keys::volume(self.volume), volume_value)
            .guard(keys::HALT.to_vec(), None)
            .put(key.clone(), &ownership);
        if !engine.commit(batch).await? {
            return Err(Error::Unavailable("the volume changed hands".into()));
        }
        tracing::debug!(volume = %self.volume, epoch = ownership.epoch, "took a volume");
        let sequence_key = keys::Namespace(self.volume).sequence();
        let sequence = Sequence { committed: engine.record(&sequence_key).await?, key: sequence_key };
        let transaction = Transaction::new(engine.clone(), (key, record::stored(&ownership)), sequence);
        Namespace::load(
            transaction,
            volume,
            self.catalog.map().await?,
            self.leases.clone(),
            self.session_timeout,
        )
        .await
    }

    fn check(&self, member: MemberId) -> Result<()> {
        match self.membership.current()? {
            current if current == member => Ok(()),
            _ => Err(Error::Unavailable("this server's lease has ended".into())),
        }
    }

    async fn answer(
        &self,
        member: MemberId,
        namespace: &mut Namespace,
        (call, caller): Job,
        can_overtake: bool,
        waiting: &mut Waiting,
    ) -> Result<()> {
        namespace.store.has_read_batch = false;
        let response = namespace.call(call).await?;
        if namespace.store.is_dirty() && (!can_overtake || namespace.store.has_read_batch) {
            waiting.push((caller, response));
        } else {
            self.check(member)?;
            let _ = caller.send(response);
        }
        Ok(())
    }

    async fn serve(
        &self,
        loaded: &mut Option<Namespace>,
        queue: &mut mpsc::Receiver<Job>,
        waiting: &mut Waiting,
    ) -> Result<()> {
        let member = self.membership.current()?;
        let namespace = loaded.insert(self.take_over(member).await?);
        let mut housekeeping = tokio::time::interval(HOUSEKEEPING_INTERVAL);
        housekeeping.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let mut jobs = Vec::new();
        let mut backlog = false;
        // The mutations that wait for leases to be given up, or for a copy of the volume to be made.
        let mut parked: Vec<Job> = Vec::new();
        loop {
            tokio::select! {
                biased;
                _ = housekeeping.tick() => backlog = true,
                () = std::future::ready(()), if !jobs.is_empty() => {}
                count = queue.recv_many(&mut jobs, QUEUE_DEPTH) => if count == 0 { return Ok(()) },
                () = tokio::task::yield_now(), if backlog => {}
            }
            // Housekeeping that takes a whole interval must not shut requests out.
            jobs.extend(std::iter::from_fn(|| queue.try_recv().ok()).take(QUEUE_DEPTH - jobs.len()));
            self.check(member)?;
            let mut due: VecDeque<Job> = parked.extract_if(.., |_| backlog).chain(jobs.drain(..)).collect();
            namespace.anticipate(due.iter().map(|(call, _)| call)).await?;
            while let Some((call, caller)) = due.pop_front() {
                match &call {
                    &Call::Watch { tenure, epoch } => {
                        namespace.watch(tenure, epoch, caller);
                        due.extend(parked.drain(..));
                        continue;
                    }
                    Call::Follow { tenure, heard, files } => {
                        namespace.follow(*tenure, *heard, files, caller).await?;
                        continue;
                    }
                    &Call::AwaitReaders(tenure, file) => {
                        namespace.await_readers(tenure, file, caller);
                        continue;
                    }
                    Call::Mutate(tenure, _, mutation) if !namespace.make_way(*tenure, mutation).await? => {
                        parked.push((call, caller));
                        continue;
                    }
                    _ => {}
                }
                let can_overtake = namespace.store.is_dirty() && namespace.can_overtake(&call).await;
                self.answer(member, namespace, (call, caller), can_overtake, waiting).await?;
            }
            if backlog || namespace.is_forking() {
                backlog = namespace.keep_house(!parked.is_empty()).await?;
            }
            if namespace.store.is_dirty() {
                let began = Instant::now();
                let mut commit = AbortOnDropHandle::new(tokio::spawn(namespace.store.send()));
                let outcome = loop {
                    let job = tokio::select! {
                        biased;
                        outcome = &mut commit => break outcome,
                        Some(job) = queue.recv(), if jobs.len() + waiting.len() < QUEUE_DEPTH => job,
                    };
                    match namespace.can_overtake(&job.0).await {
                        true => self.answer(member, namespace, job, true, waiting).await?,
                        false => jobs.push(job),
                    }
                };
                namespace
                    .store
                    .finish(outcome.unwrap_or_else(|error| Err(Error::Unavailable(error.to_string()))))?;
                COMMITS.with([]).observe(began.elapsed().as_secs_f64());
            }
            self.check(member)?;
            waiting.drain(..).for_each(|(caller, response)| drop(caller.send(response)));
            namespace.readers.answer();
            if !backlog && jobs.is_empty() && namespace.is_idle() {
                return Ok(());
            }
        }
    }
}
