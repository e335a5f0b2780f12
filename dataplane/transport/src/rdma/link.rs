//! A queue pair with the task that collects its completions: by polling while they come, and by events when idle.
#![allow(unsafe_code)]
#![cfg_attr(not(test), expect(clippy::disallowed_methods, reason = "the simulation uses no RDMA device"))]

use std::{
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use async_trait::async_trait;
use millrace_core::sizes::MAX_RAIL_CALLS;
use tokio::{io::unix::AsyncFd, sync::mpsc};
use tokio_util::sync::CancellationToken;

use super::{device::Role, events::Identifier, queue_pair::QueuePair};
use crate::{Error, error::log_end, handshake::Channel};

/// How long to poll after the last completion. It is about what an interrupt and a wake-up cost.
const POLL_FOR: Duration = Duration::from_micros(50);
/// How often an idle connection is probed. A queue pair notices a dead link only by sending.
const PROBE_INTERVAL: Duration = Duration::from_secs(1);
/// How long a stopped queue pair is given to return the shared receives that it has taken. It needs far less.
const DRAIN_FOR: Duration = Duration::from_secs(1);

/// One end of a connection, as a channel of messages. Dropping it ends the connection.
pub struct Link {
    pub queue_pair: Arc<QueuePair>,
    /// Cancelling it ends the connection once the messages that have arrived, such as a refusal, are delivered.
    pub ending: CancellationToken,
    incoming: mpsc::Receiver<Vec<u8>>,
}

/// Puts the messages that arrive in `inbox`, and completes posted work, until the connection fails or is ending.
async fn collect(
    watched: &AsyncFd<Arc<QueuePair>>,
    inbox: mpsc::Sender<Vec<u8>>,
    ending: CancellationToken,
) -> Result<(), Error> {
    let queue_pair = watched.get_ref();
    let deliver = |message| {
        inbox.try_send(message).map_err(|error| match error {
            mpsc::error::TrySendError::Full(_) => {
                Error::Protocol("the peer has too many calls in flight".into())
            }
            mpsc::error::TrySendError::Closed(_) => Error::closed(),
        })
    };
    while !ending.is_cancelled() {
        let mut busy = Instant::now();
        while busy.elapsed() < POLL_FOR {
            if queue_pair.poll(deliver)? {
                busy = Instant::now();
            }
            tokio::task::yield_now().await;
        }
        // Polled again once armed, so that no completion is slept through.
        queue_pair.arm()?;
        if !queue_pair.poll(deliver)?
            && let Some(ready) = ending.run_until_cancelled(watched.readable()).await
        {
            ready?.clear_ready();
        }
    }
    queue_pair.poll(deliver).map(drop)
}

impl Link {
    pub fn new(id: Arc<Identifier>, role: Role) -> Result<Self, Error> {
        let queue_pair = Arc::new(QueuePair::new(id, role)?);
        // SAFETY: the queue pair owns its descriptor and never replaces it.
        let watched = unsafe { AsyncFd::register(queue_pair.clone()) }.map_err(io::Error::from)?;
        let (inbox, incoming) = mpsc::channel(2 * MAX_RAIL_CALLS);
        let ending = queue_pair.destroyed.child_token();
        let link = Self { queue_pair, ending: ending.clone(), incoming };
        tokio::spawn(async move {
            let queue_pair = watched.get_ref();
            let outcome = queue_pair.destroyed.run_until_cancelled(collect(&watched, inbox, ending)).await;
            log_end("RDMA peer", outcome.unwrap_or(Ok(())));
            queue_pair.destroy();
            if queue_pair.is_sharing() {
                for wait in [Duration::ZERO, DRAIN_FOR] {
                    tokio::time::sleep(wait).await;
                    let _ = queue_pair.poll(|_| Ok(()));
                }
                queue_pair.free();
            }
        });
        Ok(link)
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        self.queue_pair.destroy();
    }
}

#[async_trait]
impl Channel for Link {
    async fn send(&mut self, bytes: Vec<u8>) -> Result<(), Error> {
        self.queue_pair.send(self.queue_pair.reserve().await?, &bytes)?.wait().await.map(drop)
    }

    async fn receive(&mut self) -> Result<Vec<u8>, Error> {
        loop {
            match tokio::time::timeout(PROBE_INTERVAL, self.incoming.recv()).await {
                Ok(message) => return message.ok_or_else(Error::closed),
                // If it cannot be posted, the connection has ended or has work enough to notice by.
                Err(_) => drop(self.queue_pair.probe()),
            }
        }
    }
}
