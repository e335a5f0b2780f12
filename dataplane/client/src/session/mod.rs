//! The client's side of a session: sending calls under one tenure, each mutation exactly once.

mod cache_grants;

use std::{
    any::Any,
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use millrace_admin::backoff::DrainWait;
use millrace_core::ids::{BlobId, VolumeId};
use millrace_protocol::{
    error::Error as MetadataError,
    inode::Time,
    metadata::{Advice, Call, Mutation, Opened, Query, Reply, Request, SLOTS, Tenure, Ticket},
    volume::Volume,
};
use millrace_telemetry::metrics::Counter;
use parking_lot::Mutex;
use tokio::{
    sync::{OwnedSemaphorePermit, Semaphore},
    time::Instant,
};

use self::cache_grants::{Answer, CacheGrants, Found, Question};
use crate::{
    blob::writer::BlobIds,
    error::{Error, Result},
    pool::PoolClient,
};

static REUSED: Counter<0> =
    Counter::new("client_leased_answers", "Queries answered under a lease, with no request", []);

/// One request from a kernel. Keep it until the kernel has the answer.
#[derive(Default)]
pub struct Context {
    /// The kernel's number for the request.
    origin: Option<u64>,
    /// Whether an earlier process may have acted on it.
    resent: bool,
    /// Names the pod that the request is from in the spools that it begins: letters and digits.
    pub writer: Option<Arc<str>>,
    /// Has a write taken even if the buffers are full.
    pub is_urgent: bool,
    /// Whether the write that the request carries has been taken.
    pub is_accepted: bool,
    /// When the change was made, if not now.
    pub(crate) time: Option<Time>,
    pub(crate) cache_until: Option<Instant>,
    pub(crate) advice: Advice,
    /// What must not be reused or forgotten while a crash could still lose the answer.
    pub(crate) held: Option<Box<dyn Any + Send + Sync>>,
}

impl Context {
    pub fn new(origin: u64, resent: bool) -> Self {
        Self { origin: Some(origin), resent, ..Self::default() }
    }

    /// How much longer the answer may be cached.
    pub fn cache_time(&self) -> Duration {
        self.cache_until.map_or(Duration::ZERO, |until| until.saturating_duration_since(Instant::now()))
    }
}

type FreeSlots = Arc<Mutex<Vec<(u16, u64)>>>;

struct Slot {
    number: u16,
    sequence: u64,
    free: FreeSlots,
    _permit: OwnedSemaphorePermit,
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.free.lock().push((self.number, self.sequence));
    }
}

/// The slot of a mutation that has no answer yet. It is in doubt if its caller gives up or is dropped.
struct Sending<'a> {
    slot: Option<Slot>,
    unanswered: &'a Mutex<Vec<Slot>>,
}

impl Drop for Sending<'_> {
    fn drop(&mut self) {
        if let Some(slot) = self.slot.take() {
            self.unanswered.lock().push(slot);
        }
    }
}

pub struct Session {
    pool: Arc<PoolClient>,
    pub volume: Volume,
    pub tenure: Tenure,
    pub blob_ids: Arc<BlobIds>,
    answered: HashMap<u64, std::result::Result<Reply, MetadataError>>,
    free: FreeSlots,
    permits: Arc<Semaphore>,
    /// Slots whose last mutation got no answer. It could still arrive and undo a later one.
    unanswered: Mutex<Vec<Slot>>,
    /// Those of them that are being settled.
    doubtful: tokio::sync::Mutex<Vec<Slot>>,
    leases: Mutex<CacheGrants>,
    ended: AtomicBool,
    is_outdated: AtomicBool,
}

impl Session {
    pub async fn open(pool: Arc<PoolClient>, volume: VolumeId, client: &str, resume: bool) -> Result<Self> {
        let opened: Box<Opened> = pool
            .metadata
            .call(Request::Namespace(volume, Call::Open { client: client.into(), resume }))
            .await?;
        let Opened { tenure, volume, wait_ms, answered } = *opened;
        tokio::time::sleep(Duration::from_millis(wait_ms)).await;
        // The volume's groups may be newer than this client's map.
        let incarnation = pool.refresh().await?.map.pool.incarnation;
        let first = BlobId { volume: volume.id, incarnation, writer: tenure.writer, serial: 0 };
        Ok(Self {
            pool,
            volume,
            tenure,
            blob_ids: Arc::new(BlobIds { first, used: 0.into() }),
            // Those were never the last word on a request.
            answered: answered
                .into_iter()
                .filter(|(_, reply)| {
                    !matches!(
                        reply,
                        Err(MetadataError::LocallyOwned { .. }
                            | MetadataError::Closing
                            | MetadataError::MustWriteBack)
                    )
                })
                .collect(),
            free: Arc::new(Mutex::new((0..SLOTS).rev().map(|number| (number, 0)).collect())),
            permits: Arc::new(Semaphore::new(SLOTS.into())),
            unanswered: Mutex::default(),
            doubtful: Default::default(),
            leases: Mutex::default(),
            ended: false.into(),
            is_outdated: false.into(),
        })
    }

    pub fn incarnation(&self) -> u32 {
        self.blob_ids.first.incarnation
    }

    /// Makes read-only the session of a mount that is older than a restore. Its programs cannot know which of their last
    /// changes were undone, and would delete the checkpoint before one that is no longer there.
    pub fn outdate(&self) {
        tracing::warn!(
            volume = self.volume.spec.name,
            "the metadata has been restored, so this mount is read-only: recreate its pod, or mount again"
        );
        self.is_outdated.store(true, Ordering::Relaxed);
    }

    pub fn is_outdated(&self) -> bool {
        self.is_outdated.load(Ordering::Relaxed)
    }

    pub fn is_read_only(&self) -> bool {
        self.is_outdated() || self.volume.is_snapshot()
    }

    pub fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Relaxed)
    }

    /// The outer error means that no answer came.
    async fn send(&self, context: &mut Context, call: Call) -> Result<Answer> {
        let sent = Instant::now();
        let response = self.pool.metadata.exchange(&Request::Namespace(self.volume.id, call)).await?;
        let [cache_until, leased_until] =
            [response.cache_ms, response.grant_ms].map(|ms| sent + Duration::from_millis(ms));
        context.cache_until = Some(cache_until);
        context.advice = response.advice;
        if matches!(response.reply, Err(MetadataError::SessionEnded)) {
            self.ended.store(true, Ordering::Relaxed);
        }
        Ok(Answer { reply: response.reply, leased_until, cache_until })
    }

    pub async fn call<T: TryFrom<Reply, Error = MetadataError>>(
        &self,
        context: &mut Context,
        call: Call,
    ) -> Result<T> {
        Ok(self.send(context, call).await?.reply?.try_into()?)
    }

    /// Waits for a file that a local tier holds.
    pub async fn query<T: TryFrom<Reply, Error = MetadataError>>(
        self: &Arc<Self>,
        context: &mut Context,
        query: Query,
    ) -> Result<T> {
        let mut drain = DrainWait::new(self.pool.metadata.io_timeout);
        loop {
            let held = match self.query_now(context, query.clone()).await {
                Err(Error::Metadata(held @ MetadataError::LocallyOwned { .. })) => held,
                outcome => return outcome,
            };
            if !drain.after(Some(&held)).await {
                return Err(held.into());
            }
        }
    }

    pub async fn query_now<T: TryFrom<Reply, Error = MetadataError>>(
        self: &Arc<Self>,
        context: &mut Context,
        query: Query,
    ) -> Result<T> {
        let question = Question::of(&query).filter(|_| !self.has_ended());
        let found = question.map(|question| (self.leases.lock().find(&question), question));
        let answer = match found {
            Some((Found::Answer(answer), _)) => {
                REUSED.with([]).inc();
                context.cache_until = Some(answer.cache_until);
                *answer
            }
            Some((Found::Repeated(epoch), question)) => {
                let answer =
                    self.send(context, Call::QueryWithGrant { tenure: self.tenure, epoch, query }).await?;
                if answer.leased_until > Instant::now()
                    && self.leases.lock().keep(epoch, question, answer.clone())
                {
                    tokio::spawn(self.clone().watch());
                }
                answer
            }
            Some((Found::New, _)) | None => self.send(context, Call::Query(self.tenure, query)).await?,
        };
        Ok(answer.reply?.try_into()?)
    }

    /// Only makes recalls quick: a lease runs out by itself.
    async fn watch(self: Arc<Self>) {
        loop {
            let watch = Call::Watch { tenure: self.tenure, epoch: self.leases.lock().epoch };
            let is_recalled = self.call(&mut Context::default(), watch).await.ok();
            if !self.leases.lock().watched(is_recalled) {
                return;
            }
        }
    }

    /// A context carries at most one mutation that matters to its caller: the last.
    pub async fn mutate<T: TryFrom<Reply, Error = MetadataError>>(
        &self,
        context: &mut Context,
        mutation: Mutation,
    ) -> Result<T> {
        if let Some(reply) =
            context.origin.filter(|_| context.resent).and_then(|origin| self.answered.get(&origin))
        {
            context.resent = false;
            return Ok(reply.clone()?.try_into()?);
        }
        // A session that was not resumed has lost the record of whether this was done.
        if context.resent && self.tenure.session.0 == self.tenure.writer.0 {
            return Err(MetadataError::SessionEnded.into());
        }
        let is_harmless =
            matches!(mutation, Mutation::SetLock { .. } | Mutation::DropLocks { .. } | Mutation::Barrier);
        if self.is_outdated() && !is_harmless {
            return Err(MetadataError::Errno(libc::EROFS).into());
        }
        context.held = None;
        self.settle_doubts().await?;
        let permit = self.pool.in_time(self.permits.clone().acquire_owned()).await?.expect("never closed");
        let (number, sequence) = self.free.lock().pop().expect("one for each permit");
        let mut sending = Sending { slot: None, unanswered: &self.unanswered };
        let slot = sending.slot.insert(Slot { number, sequence, free: self.free.clone(), _permit: permit });
        let reply = self.send_through(slot, context, mutation).await?;
        context.held = Some(Box::new(sending.slot.take()));
        Ok(reply?.try_into()?)
    }

    async fn send_through(
        &self,
        slot: &mut Slot,
        context: &mut Context,
        mutation: Mutation,
    ) -> Result<std::result::Result<Reply, MetadataError>> {
        let mut drain = DrainWait::new(self.pool.metadata.io_timeout);
        loop {
            slot.sequence += 1;
            let time = Some(context.time.unwrap_or_else(Time::now));
            let ticket = Ticket { slot: slot.number, sequence: slot.sequence, origin: context.origin, time };
            let reply = self.send(context, Call::Mutate(self.tenure, ticket, mutation.clone())).await?.reply;
            if !drain.after(reply.as_ref().err()).await {
                return Ok(reply);
            }
        }
    }

    pub async fn settle_doubts(&self) -> Result<()> {
        let mut doubtful = self.pool.in_time(self.doubtful.lock()).await?;
        doubtful.append(&mut self.unanswered.lock());
        while let Some(slot) = doubtful.last_mut() {
            // Any answer will do: a session that has ended applies nothing more either.
            let _ = self.send_through(slot, &mut Context::default(), Mutation::Barrier).await?;
            doubtful.pop();
        }
        Ok(())
    }
}
