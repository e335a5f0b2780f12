//! Owning a volume: taking it over, and running its operations one at a time, many to a batch.
//!
//! An answer is held back until the batch that it may rest on has committed, and is given only while the
//! node's membership is valid. After any doubt about a commit, the owner stops. The next request starts
//! another with a new epoch, which fences the doubtful batch and reads the truth from the engine.

use std::{sync::Arc, time::Duration};

use millrace_core::{ids::VolumeId, record};
use millrace_telemetry::metrics::Counter;
use serde::{Deserialize, Serialize};
use tokio::sync::{mpsc, oneshot};

use crate::{
    catalog::Catalog,
    engine::{Batch, decode},
    error::{Error, Result},
    keys,
    membership::{MemberId, Membership},
    namespace::Namespace,
    protocol::{Call, Response},
    transaction::Transaction,
    view::Member,
    volume::Volume,
};

pub const QUEUE_DEPTH: usize = 1024;
const HOUSEKEEPING_INTERVAL: Duration = Duration::from_millis(250);

static BATCHES: Counter<0> = Counter::new("metadata_batches", "Batches committed by volume owners", []);

pub type Job = (Call, oneshot::Sender<Response>);

#[derive(Serialize, Deserialize)]
struct Ownership {
    member: MemberId,
    epoch: u64,
}

pub struct Owner {
    pub catalog: Catalog,
    pub membership: Arc<Membership>,
    pub volume: VolumeId,
    pub session_timeout: Duration,
}

impl Owner {
    /// Serves until the volume is idle, is lost, or turns out to be another's.
    pub async fn run(self, mut queue: mpsc::Receiver<Job>) {
        let mut waiting = Vec::new();
        let error = match self.serve(&mut queue, &mut waiting).await {
            Ok(()) => Error::Unavailable("the volume's owner went idle".into()),
            Err(error) => error,
        };
        if matches!(error, Error::Damaged(_)) {
            tracing::warn!(volume = %self.volume, %error, "gave up a volume");
        } else if !waiting.is_empty() {
            tracing::info!(volume = %self.volume, %error, "gave up a volume");
        }
        queue.close();
        let queued = std::iter::from_fn(|| queue.try_recv().ok()).map(|(_, caller)| caller);
        // Whether the waiting calls took effect is unknown, so they must be told to try again.
        waiting
            .into_iter()
            .for_each(|(caller, _)| drop(caller.send(refusal(Error::Unavailable(error.to_string())))));
        queued.for_each(|caller| drop(caller.send(refusal(error.clone()))));
    }

    async fn take_over(&self, member: MemberId) -> Result<Namespace> {
        let (engine, key) = (&self.catalog.engine, keys::owner(self.volume));
        let (volume_value, old) = (engine.get(&keys::volume(self.volume)).await?, engine.get(&key).await?);
        let volume = decode::<Volume>(volume_value.as_deref())?
            .filter(|volume| !volume.deleting)
            .ok_or(Error::NoSuchVolume)?;
        let previous = decode::<Ownership>(old.as_deref())?;
        if let Some(previous) = previous.as_ref().filter(|previous| previous.member != member)
            && let Some(alive) = engine.record::<Member>(&previous.member.key()).await?
        {
            return Err(Error::NotOwner(alive.metadata));
        }
        let ownership = Ownership { member, epoch: previous.map_or(1, |previous| previous.epoch + 1) };
        let mut batch = Batch::default();
        batch
            .guard(key.clone(), old)
            .guard(keys::volume(self.volume), volume_value)
            .put(key.clone(), &ownership);
        if !engine.commit(batch).await? {
            return Err(Error::Unavailable("the volume changed hands".into()));
        }
        tracing::debug!(volume = %self.volume, epoch = ownership.epoch, "took a volume");
        let transaction = Transaction::new(engine.clone(), (key, record::stored(&ownership)));
        Namespace::load(transaction, volume, self.catalog.map().await?, self.session_timeout).await
    }

    async fn serve(
        &self,
        queue: &mut mpsc::Receiver<Job>,
        waiting: &mut Vec<(oneshot::Sender<Response>, Response)>,
    ) -> Result<()> {
        let member = self.membership.current()?;
        let still_owner = || match self.membership.current()? {
            current if current == member => Ok(()),
            _ => Err(Error::Unavailable("this server's lease has ended".into())),
        };
        let mut namespace = self.take_over(member).await?;
        let mut housekeeping = tokio::time::interval(HOUSEKEEPING_INTERVAL);
        housekeeping.set_missed_tick_behavior(tokio::time::MissedTickBehavior::Delay);
        let (mut jobs, mut backlog) = (Vec::new(), false);
        loop {
            tokio::select! {
                biased;
                _ = housekeeping.tick() => backlog = true,
                count = queue.recv_many(&mut jobs, QUEUE_DEPTH) => if count == 0 { return Ok(()) },
                () = tokio::task::yield_now(), if backlog => {}
            }
            // Housekeeping that takes a whole interval must not shut requests out.
            jobs.extend(std::iter::from_fn(|| queue.try_recv().ok()).take(QUEUE_DEPTH - jobs.len()));
            still_owner()?;
            for (call, caller) in jobs.drain(..) {
                let response = namespace.call(call).await?;
                if namespace.store.is_dirty() {
                    waiting.push((caller, response));
                } else {
                    still_owner()?;
                    let _ = caller.send(response);
                }
            }
            if backlog {
                backlog = namespace.keep_house().await?;
            }
            if namespace.store.is_dirty() {
                namespace.store.commit().await?;
                BATCHES.with([]).inc();
            }
            still_owner()?;
            waiting.drain(..).for_each(|(caller, response)| drop(caller.send(response)));
            if !backlog && namespace.is_idle() {
                return Ok(());
            }
        }
    }
}

pub fn refusal(error: Error) -> Response {
    Response { reply: Err(error), cache_ms: 0 }
}
