//! Owning a volume, or one part of a volume that has been split: the one task that runs its operations.
//!
//! An owner takes the volume over (`takeover`), and then serves its calls one at a time, many to a batch
//! (`rounds`, `gathering`). An answer waits until the batch that it may rest on has committed, and is given only while the
//! node's membership is valid. Queries that the batch does not bear on are answered meanwhile.
//!
//! The owner of a part borrows other parts for the calls that span them (`loans`). An owner that is busy asks for its
//! volume to be split further (`load`).
//!
//! After any doubt about a commit, the owner stops. The next request starts another with a new owner epoch, which
//! fences the doubtful batch, and reads the truth from the engine.

mod borrowing;
mod gathering;
mod lending;
mod load;
mod loans;
mod rounds;
mod takeover;

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use millrace_admin::connection::MetadataClient;
use millrace_core::ids::VolumeId;
use millrace_protocol::{
    error::{Error, Result},
    metadata::{Call, Response},
};
use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use self::rounds::Rounds;
use crate::{
    catalog::Catalog,
    membership::Membership,
    namespace::{Namespace, cache_grants::CacheGrants},
};

pub const QUEUE_DEPTH: usize = 1024;

/// A call, and where its response goes.
pub struct Job {
    pub call: Call,
    /// The generation of the volume's division by which the call was routed, if it was sent to a part.
    pub generation: Option<u32>,
    pub caller: oneshot::Sender<Response>,
}

/// A response that cannot be sent until the batch has committed.
struct Uncommitted {
    caller: oneshot::Sender<Response>,
    response: Response,
}

pub struct Owner {
    pub catalog: Catalog,
    pub membership: Arc<Membership>,
    pub volume: VolumeId,
    pub part: u8,
    /// For reaching the volume's other owners.
    pub peers: Arc<MetadataClient>,
    pub busy_calls_per_second: u32,
    pub grants: Arc<Mutex<CacheGrants>>,
    /// The volumes whose owner on this server stopped with work perhaps undone.
    pub interrupted: Arc<Mutex<BTreeSet<(VolumeId, u8)>>>,
    pub session_timeout: Duration,
}

impl Owner {
    /// Serves until the volume is idle, is lost, or turns out to be another's.
    pub async fn run(self, mut queue: mpsc::Receiver<Job>) {
        let mut waiting = Vec::new();
        let mut namespace = None;
        let error = match self.serve(&mut namespace, &mut queue, &mut waiting).await {
            Ok(()) => Error::Unavailable("the volume's owner went idle".into()),
            Err(error @ (Error::NoSuchVolume | Error::NotOwner(_) | Error::Divided(_))) => error,
            Err(error) => {
                self.interrupted.lock().insert((self.volume, self.part));
                error
            }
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

        self.grants.lock().dismiss_watchers();
        queue.close();
        // Whether the waiting calls took effect is unknown, so they must be told to try again.
        for Uncommitted { caller, .. } in waiting {
            let _ = caller.send(Err(Error::Unavailable(error.to_string())).into());
        }
        while let Ok(job) = queue.try_recv() {
            let _ = job.caller.send(Err(error.clone()).into());
        }
    }

    /// Takes the volume over and serves it. `loaded` and `waiting` are left for `run`, however this ends.
    async fn serve(
        &self,
        loaded: &mut Option<Namespace>,
        queue: &mut mpsc::Receiver<Job>,
        waiting: &mut Vec<Uncommitted>,
    ) -> Result<()> {
        let id = self.membership.current()?;
        let namespace = loaded.insert(self.take_over(id).await?);
        Rounds::new(self, id, namespace, queue, waiting).run().await
    }
}
