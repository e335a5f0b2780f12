//! The client's side of a session: its calls to one volume's owner.
//!
//! # Each mutation applies once
//!
//! A mutation travels in a *request slot*, with the next of that slot's sequence numbers. The owner stores the result
//! with the changes, so the mutation can be sent again, to the same owner or the next, and only gets the stored result.
//!
//! The slot stays with the request's [`Context`] until the kernel has the answer. If the process crashes before then,
//! its successor resumes the session, is given the stored results, and finds the right one by the kernel's request
//! number. The cost is that a session has at most as many unanswered mutations as it has slots.
//!
//! A mutation whose caller gave up is *in doubt*: it may still be on its way, and could undo a later one. Before the
//! next mutation is sent, a no-op is therefore put through each such slot, which makes the doubtful one obsolete.
//!
//! # Queries
//!
//! Queries need no slot. One that is repeated may be answered from memory: see [`cache_grants`]. Times are counted
//! from when a request was sent, so an answer expires here no later than the owner expects.
//!
//! # How a session ends
//!
//! A session that the owner has ended stays ended, and it is for the file system to open another. A session is
//! *outdated*, and read-only, if its mount is older than a restore of the metadata.

mod cache_grants;
mod context;
mod round_trips;
mod slots;

use std::{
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
    error::{Error as MetadataError, Result as MetadataResult},
    inode::Time,
    metadata::{Call, Mutation, Opened, Query, Reply, Request, Tenure, Ticket},
    volume::Volume,
};
use millrace_telemetry::metrics::Counter;
use parking_lot::Mutex;
use tokio::time::Instant;

pub use self::context::Context;
use self::{
    cache_grants::{Answer, CacheGrants, Found, Question, Watched},
    slots::{RequestSlot, RequestSlots, Sending},
};
use crate::{
    blob::draft::BlobIds,
    error::{Error, Result},
    pool::PoolClient,
};

static REUSED: Counter<0> =
    Counter::new("client_leased_answers", "Queries answered under a cache grant, with no request", []);

/// What to do about a session that the same client already has.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Predecessor {
    /// Take it over, with the results of its last mutations.
    Resume,
    Replace,
}

pub struct Session {
    pool: Arc<PoolClient>,
    /// The volume as it was when the session was opened.
    pub volume: Volume,
    pub tenure: Tenure,
    pub blob_ids: Arc<BlobIds>,
    /// The results of the last process's mutations, by the kernel's request number.
    inherited_replies: HashMap<u64, MetadataResult<Reply>>,
    slots: RequestSlots,
    grants: Mutex<CacheGrants>,
    has_ended: AtomicBool,
    is_outdated: AtomicBool,
}

/// Whether a reply is the last word on a request, and not one after which the client tries again.
fn is_final(reply: &MetadataResult<Reply>) -> bool {
    !matches!(
        reply,
        Err(MetadataError::LocallyOwned { .. } | MetadataError::Closing | MetadataError::MustWriteBack)
    )
}

impl Session {
    /// Opens a session. It may have to wait for another client's kernel to stop caching.
    pub async fn open(
        pool: Arc<PoolClient>,
        volume: VolumeId,
        client: &str,
        predecessor: Predecessor,
    ) -> Result<Self> {
        let open = Call::Open { client: client.into(), resume: predecessor == Predecessor::Resume };
        round_trips::count(&open);
        let opened: Box<Opened> = pool.metadata.call(Request::Namespace(volume, open)).await?;
        let Opened { tenure, volume, wait_ms, answered } = *opened;
        tokio::time::sleep(Duration::from_millis(wait_ms)).await;

        // The volume's groups may be newer than this client's map.
        let incarnation = pool.refresh().await?.map.pool.incarnation;
        let first_blob = BlobId { volume: volume.id, incarnation, writer: tenure.writer, serial: 0 };
        Ok(Self {
            pool,
            volume,
            tenure,
            blob_ids: Arc::new(BlobIds::new(first_blob)),
            inherited_replies: answered.into_iter().filter(|(_, reply)| is_final(reply)).collect(),
            slots: RequestSlots::new(),
            grants: Mutex::default(),
            has_ended: false.into(),
            is_outdated: false.into(),
        })
    }

    /// The pool's incarnation when the session was opened.
    pub fn incarnation(&self) -> u32 {
        self.blob_ids.incarnation()
    }

    /// Whether an earlier process began the session. The first process's writer id is the session's own number.
    fn was_resumed(&self) -> bool {
        self.tenure.session.0 != self.tenure.writer.0
    }

    /// Makes read-only the session of a mount that is older than a restore. Its programs cannot know which of their
    /// last changes were undone, and would delete the checkpoint before one that is no longer there.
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

    /// Whether the owner has said that the session is over.
    pub fn has_ended(&self) -> bool {
        self.has_ended.load(Ordering::Relaxed)
    }

    /// Makes one call. An error means that no answer came: a refusal is within the answer.
    async fn send(&self, context: &mut Context, call: Call) -> Result<Answer> {
        round_trips::count(&call);
        context.round_trips = context.round_trips.saturating_add(1);
        let sent = Instant::now();
        let response = self.pool.metadata.exchange(&Request::Namespace(self.volume.id, call)).await?;
        let cache_until = sent + Duration::from_millis(response.cache_ms);
        let granted_until = sent + Duration::from_millis(response.grant_ms);

        context.cache_until = Some(cache_until);
        context.advice = response.advice;
        if matches!(response.reply, Err(MetadataError::SessionEnded)) {
            self.has_ended.store(true, Ordering::Relaxed);
        }
        Ok(Answer { reply: response.reply, granted_until, cache_until })
    }

    /// Makes a call that is neither a query nor a mutation.
    pub async fn call<T: TryFrom<Reply, Error = MetadataError>>(
        &self,
        context: &mut Context,
        call: Call,
    ) -> Result<T> {
        Ok(self.send(context, call).await?.reply?.try_into()?)
    }

    /// Answers a query. If its file is locally owned, it waits for the local-tier drain.
    pub async fn query<T: TryFrom<Reply, Error = MetadataError>>(
        self: &Arc<Self>,
        context: &mut Context,
        query: Query,
    ) -> Result<T> {
        let mut drain = DrainWait::new(self.pool.metadata.io_timeout);
        loop {
            let refusal = match self.query_now(context, query.clone()).await {
                Err(Error::Metadata(refusal @ MetadataError::LocallyOwned { .. })) => refusal,
                outcome => return outcome,
            };
            if !drain.after(Some(&refusal)).await {
                return Err(refusal.into());
            }
        }
    }

    /// Answers a query, from a cache grant if there is one. It fails at once for a file that is locally owned.
    pub async fn query_now<T: TryFrom<Reply, Error = MetadataError>>(
        self: &Arc<Self>,
        context: &mut Context,
        query: Query,
    ) -> Result<T> {
        let answer = match Question::of(&query) {
            Some(question) if !self.has_ended() => self.ask_with_grants(context, question, query).await?,
            _ => self.send(context, Call::Query(self.tenure, query)).await?,
        };
        Ok(answer.reply?.try_into()?)
    }

    async fn ask_with_grants(
        self: &Arc<Self>,
        context: &mut Context,
        question: Question,
        query: Query,
    ) -> Result<Answer> {
        let found = self.grants.lock().find(&question);
        match found {
            Found::Answer(answer) => {
                REUSED.with([]).inc();
                context.cache_until = Some(answer.cache_until);
                Ok(*answer)
            }
            Found::Repeated { grant_epoch } => {
                let call = Call::QueryWithGrant { tenure: self.tenure, epoch: grant_epoch, query };
                let answer = self.send(context, call).await?;
                let is_granted = answer.granted_until > Instant::now();
                if is_granted && self.grants.lock().keep(grant_epoch, question, answer.clone()) {
                    tokio::spawn(self.clone().watch_for_recalls());
                }
                Ok(answer)
            }
            Found::New => self.send(context, Call::Query(self.tenure, query)).await,
        }
    }

    /// Runs while the session has cache grants. It only makes recalls quick, since a grant expires by itself.
    async fn watch_for_recalls(self: Arc<Self>) {
        loop {
            let watch = Call::Watch { tenure: self.tenure, epoch: self.grants.lock().grant_epoch };
            let watched = match self.call(&mut Context::default(), watch).await {
                Ok(true) => Watched::Recalled,
                Ok(false) => Watched::NotRecalled,
                Err(_) => Watched::Failed,
            };
            if !self.grants.lock().note_watched(watched) {
                return;
            }
        }
    }

    /// Applies a mutation once. If a context carries several, only the last one's result outlives a crash.
    pub async fn mutate<T: TryFrom<Reply, Error = MetadataError>>(
        &self,
        context: &mut Context,
        mutation: Mutation,
    ) -> Result<T> {
        if context.is_resent {
            if let Some(reply) = context.origin.and_then(|origin| self.inherited_replies.get(&origin)) {
                context.is_resent = false;
                return Ok(reply.clone()?.try_into()?);
            }
            // A session that was not resumed has lost the record of whether this was done.
            if !self.was_resumed() {
                return Err(MetadataError::SessionEnded.into());
            }
        }
        let is_harmless =
            matches!(mutation, Mutation::SetLock { .. } | Mutation::DropLocks { .. } | Mutation::Barrier);
        if self.is_outdated() && !is_harmless {
            return Err(Error::from_errno(libc::EROFS));
        }

        context.release_retained();
        self.settle_doubts().await?;
        let slot = self.pool.in_time(self.slots.acquire()).await?;

        let mut sending = Sending::new(&self.slots);
        let reply = self.send_through(sending.guard(slot), context, mutation).await?;
        context.retain(sending.answered());
        Ok(reply?.try_into()?)
    }

    /// Sends a mutation, and sends it anew while its file is locally owned. The outer error means that no answer came.
    async fn send_through(
        &self,
        slot: &mut RequestSlot,
        context: &mut Context,
        mutation: Mutation,
    ) -> Result<MetadataResult<Reply>> {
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

    /// Returns once no mutation that was given up can still apply.
    pub async fn settle_doubts(&self) -> Result<()> {
        let mut doubtful = self.pool.in_time(self.slots.settling.lock()).await?;
        doubtful.append(&mut self.slots.unanswered.lock());
        while let Some(slot) = doubtful.last_mut() {
            // Any answer will do: a session that has ended applies nothing more either.
            let _ = self.send_through(slot, &mut Context::default(), Mutation::Barrier).await?;
            doubtful.pop();
        }
        Ok(())
    }
}
