//! The client's side of a session: its calls to one volume's owner, or to those of its [`parts`].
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
//! Queries need no slot, and many are answered from memory: see [`cache`]. Times are counted from when a request was
//! sent, so an answer expires here no later than the owner expects.
//!
//! # How a session ends
//!
//! A session that the owner has ended stays ended, and it is for the file system to open another. A session is
//! *outdated*, and read-only, if its mount is older than a restore of the metadata, or has lost changes that a
//! [`relaxed`] volume had let return.

mod cache;
mod context;
mod parts;
mod queries;
mod recalls;
mod relaxed;
mod renaming;
mod round_trips;
mod slots;
mod walking;

use std::{
    collections::HashMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use millrace_admin::backoff::DrainWait;
use millrace_core::ids::{BlobId, InodeId, VolumeId};
use millrace_protocol::{
    division::Division,
    error::{Error as MetadataError, Result as MetadataResult},
    inode::Time,
    metadata::{
        Call, MAX_TOUCHED, Mutation, Opened, Reply, Request, Response, Tenure, Ticket, is_background,
    },
    volume::{Durability, Volume},
};
use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

pub use self::{
    cache::StaleName,
    context::Context,
    parts::{Part, Parts},
    recalls::{InKernel, KernelNames},
    relaxed::Extension,
};
use self::{
    relaxed::Relaxed,
    renaming::Renames,
    slots::{RequestSlot, RequestSlots, Sending},
};
use crate::{
    blob::draft::BlobIds,
    error::{Error, Result},
    pool::PoolClient,
};

const DIVISION_DELAY: Duration = Duration::from_millis(5);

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
    inherited_replies: Mutex<HashMap<u64, MetadataResult<Reply>>>,
    slots: RequestSlots,
    /// Work in the background reads each file once, so grants would only make others wait for their recall.
    wants_grants: bool,
    parts: RwLock<Arc<Parts>>,
    /// How many renames have no answer yet, and whether the volume has been divided anew since there were none.
    renames: Mutex<Renames>,
    /// The kernel that is promised names and attributes, if there is one.
    kernel: OnceLock<Arc<dyn KernelNames>>,
    /// `None` if every change is durable when it returns.
    relaxed: Option<Relaxed>,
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
    /// Opens a session.
    pub async fn open(
        pool: Arc<PoolClient>,
        volume: VolumeId,
        client: &str,
        predecessor: Predecessor,
    ) -> Result<Self> {
        let resume = predecessor == Predecessor::Resume;
        let open = Call::Open { client: client.into(), resume, nonce: fastrand::u64(1..) };
        round_trips::count(&open);
        let opened: Box<Opened> = pool.metadata.call(Request::Namespace(volume, open)).await?;
        let Opened { tenure, volume, answered } = *opened;

        // The volume's groups may be newer than this client's map.
        let incarnation = pool.refresh().await?.map.pool.incarnation;
        let first_blob = BlobId { volume: volume.id, incarnation, writer: tenure.writer, serial: 0 };
        let is_relaxed = volume.spec.tiers.durability == Durability::Relaxed && !volume.is_snapshot();
        Ok(Self {
            parts: Parts::new(volume.id, volume.division.clone()).into(),
            renames: Mutex::default(),
            pool,
            volume,
            tenure,
            blob_ids: Arc::new(BlobIds::new(first_blob)),
            inherited_replies: Mutex::new(
                answered.into_iter().filter(|(_, reply)| is_final(reply)).collect(),
            ),
            relaxed: is_relaxed.then(|| Relaxed::new(tenure.session)),
            slots: RequestSlots::new(),
            wants_grants: !is_background(client),
            kernel: OnceLock::new(),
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

    /// Lets a kernel be promised names and attributes.
    pub fn use_kernel(self: &Arc<Self>, kernel: Arc<dyn KernelNames>) {
        let _ = self.kernel.set(kernel);
        self.watch(self.parts().home(InodeId::ROOT));
    }

    /// Ends the session, and with it its cache grants.
    pub async fn close(&self) -> Result<()> {
        self.has_ended.store(true, Ordering::Relaxed);
        self.call(&mut Context::default(), Call::Close(self.tenure)).await
    }

    pub fn parts(&self) -> Arc<Parts> {
        self.parts.read().clone()
    }

    /// Sends a query or a mutation in its team's turn, and any other call at once: those keep the session alive.
    async fn exchange(&self, part: &Part, call: Call) -> MetadataResult<Response> {
        let window = &self.pool.call_window;
        let class = match call {
            Call::Query(..) | Call::QueryWithGrant { .. } => Some(0),
            Call::Mutate(..) => Some(1),
            _ => None,
        };
        let mut turn = None;
        if let Some(class) = class {
            turn = Some((window.admit().await, class));
        }
        let request = part.request(call, class.and_then(|_| self.pool.sender(window)));
        let response = self.pool.metadata.exchange(&request).await?;
        window.note_standing(response.standing);
        if let Some((turn, class)) = turn {
            turn.finish(class);
        }
        Ok(response)
    }

    /// Makes one call. An error means that no answer came: a refusal is within the response.
    async fn send(&self, context: &mut Context, part: &Part, call: Call) -> Result<Response> {
        round_trips::count(&call);
        context.round_trips = context.round_trips.saturating_add(1);
        let sent = Instant::now();
        let mut response = self.exchange(part, call).await?;
        context.cache_until = Some(sent + Duration::from_millis(response.cache_ms));
        context.advice = response.advice;
        match &response.reply {
            Err(MetadataError::SessionEnded) => self.has_ended.store(true, Ordering::Relaxed),
            Err(MetadataError::Divided(division))
                if self.has_ended.load(Ordering::Relaxed)
                    && division.generation < self.parts().division.generation =>
            {
                response.reply = Err(MetadataError::SessionEnded);
            }
            Err(MetadataError::Divided(division)) if !self.adopt(division) => {
                // Either this part was out of date already, or its owner has yet to notice that it is.
                tokio::time::sleep(DIVISION_DELAY).await;
            }
            _ => {}
        }
        Ok(response)
    }

    /// Routes by a division from now on, if it is a later one. Returns whether it is.
    fn adopt(&self, division: &Division) -> bool {
        let mut parts = self.parts.write();
        let is_later = division.generation > parts.division.generation;
        if is_later {
            self.renames.lock().note_redivision();
            *parts = Parts::new(self.volume.id, division.clone());
        }
        is_later
    }

    /// Makes a call that is neither a query nor a mutation, to the part that it concerns.
    pub async fn call<T: TryFrom<Reply, Error = MetadataError>>(
        &self,
        context: &mut Context,
        call: Call,
    ) -> Result<T> {
        loop {
            let parts = self.parts();
            match self.call_part(context, parts.get(parts.division.part_of(&call)), call.clone()).await {
                Err(error) if error.is_redivision() => {}
                outcome => return outcome,
            }
        }
    }

    /// Makes such a call to one part. It fails if the volume has been divided anew.
    pub async fn call_part<T: TryFrom<Reply, Error = MetadataError>>(
        &self,
        context: &mut Context,
        part: &Part,
        call: Call,
    ) -> Result<T> {
        Ok(self.send(context, part, call).await?.reply?.try_into()?)
    }

    /// Says that files are in use, so that they are not archived.
    pub async fn touch(&self, context: &mut Context, inodes: &[InodeId]) -> Result<()> {
        let parts = self.parts();
        for part in &parts.all {
            let own = Vec::from_iter(
                inodes.iter().copied().filter(|inode| parts.division.home(*inode) == part.index),
            );
            for some in own.chunks(MAX_TOUCHED) {
                match self.call_part::<()>(context, part, Call::Touch(self.tenure, some.into())).await {
                    Err(error) if error.is_redivision() => {
                        return Box::pin(self.touch(context, inodes)).await;
                    }
                    outcome => outcome?,
                }
            }
        }
        Ok(())
    }

    /// Applies a mutation once. If a context carries several, only the last one's result outlives a crash.
    pub async fn mutate<T: TryFrom<Reply, Error = MetadataError>>(
        self: &Arc<Self>,
        context: &mut Context,
        mutation: Mutation,
    ) -> Result<T> {
        if context.is_resent {
            if let Some(reply) =
                context.origin.and_then(|origin| self.inherited_replies.lock().get(&origin).cloned())
            {
                context.is_resent = false;
                return Ok(reply?.try_into()?);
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

        let reply = match &self.relaxed {
            Some(relaxed) => Box::pin(self.mutate_relaxed(relaxed, context, mutation)).await?,
            None => self.mutate_durably(context, mutation).await?,
        };
        Ok(reply.try_into()?)
    }

    /// Has the owner apply a mutation, and waits until it has.
    async fn mutate_durably(self: &Arc<Self>, context: &mut Context, mutation: Mutation) -> Result<Reply> {
        context.release_retained();
        self.settle_doubts().await?;
        let slot = self.pool.in_time(self.slots.acquire()).await?;

        let mut sending = Sending::new(&self.slots);
        let slot = sending.guard(slot);
        let reply = self.send_through(slot, context, mutation).await?;
        self.watch(self.parts().get(Some(slot.part)));
        context.retain(sending.answered());
        Ok(reply?)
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
            let response = loop {
                // A barrier must reach the part that the doubtful mutation was sent to.
                let parts = self.parts();
                let part = parts.get(parts.division.part_of_mutation(&mutation).or(Some(slot.part)));
                slot.part = part.index;
                let sent = part.cache.lock().sending();
                let response =
                    self.send(context, part, Call::Mutate(self.tenure, ticket, mutation.clone())).await?;
                if !matches!(response.reply, Err(MetadataError::Divided(_))) {
                    let outdated = part.cache.lock().apply(sent, &response);
                    self.revoke_own(outdated);
                    self.forget_elsewhere(&parts, part, &response);
                    break response;
                }
            };
            if !drain.after(response.reply.as_ref().err()).await {
                return Ok(response.reply);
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
            self.forget_after_doubt().await;
            doubtful.pop();
            self.slots.note_settled();
        }
        Ok(())
    }
}
