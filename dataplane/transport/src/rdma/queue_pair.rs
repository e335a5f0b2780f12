//! One reliable queue pair: posting work, and collecting its completions.
//!
//! Every posted request's buffer is owned by `Live::posted` until its completion is polled or the queue
//! pair is destroyed, so no future's cancellation can free memory that the device is using.
#![allow(unsafe_code)]

use std::{collections::HashMap, error::Error as StdError, io, ptr::null_mut, sync::Arc};

use async_trait::async_trait;
use millrace_core::buffer::{Buffer, Registration};
use parking_lot::Mutex;
use rdma_mummy_sys::{ibv_ack_cq_events, ibv_get_cq_event, ibv_req_notify_cq};
use serde::{Deserialize, Serialize};
use sideway::{
    ibverbs::{
        AccessFlags,
        completion::{
            BasicCompletionQueue, CompletionChannel, CompletionQueue, PollCompletionQueueError,
            WorkCompletionStatus,
        },
        device_context::DeviceContext,
        memory_region::MemoryRegion,
        protection_domain::ProtectionDomain,
        queue_pair::{
            BasicQueuePair, PostSendGuard, QueuePair as _, QueuePairState, SetScatterGatherEntry,
            WorkRequestFlags,
        },
    },
    rdmacm::communication_manager::{ConnectionParameter, Identifier},
};
use tokio::{
    io::unix::AsyncFd,
    sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot},
};
use tokio_util::sync::CancellationToken;

use crate::{Error, handshake::Channel};

const SEND_DEPTH: u32 = 128;
const RECEIVE_DEPTH: u32 = 40;
const RECEIVE_BYTES: usize = 16 << 10;

/// The library keeps the operating system's reason in the error's sources.
pub fn failed(error: impl StdError) -> Error {
    let causes = std::iter::successors(error.source(), |&cause| cause.source());
    Error::Connection(causes.fold(format!("RDMA: {error}"), |text, cause| format!("{text}: {cause}")))
}

/// One protection domain for each device, so that a pooled buffer is registered once for all peers.
fn domain_of(device: &Arc<DeviceContext>) -> Result<Arc<ProtectionDomain>, Error> {
    static DOMAINS: Mutex<Vec<(usize, Arc<ProtectionDomain>)>> = Mutex::new(Vec::new());
    let key = Arc::as_ptr(device) as usize;
    let mut domains = DOMAINS.lock();
    if let Some((_, domain)) = domains.iter().find(|(known, _)| *known == key) {
        return Ok(domain.clone());
    }
    let domain = device.alloc_pd().map_err(failed)?;
    domains.push((key, domain.clone()));
    Ok(domain)
}

/// A range of the peer's registered memory.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Remote {
    address: u64,
    key: u32,
    pub len: u32,
}

enum Work {
    Send,
    Read(Remote),
    Write(Remote),
}

enum Posted {
    Receive(Buffer),
    Outgoing(Buffer, oneshot::Sender<Buffer>, OwnedSemaphorePermit),
}

/// Fields drop in order: the queue pair first, then the memory that it was using.
struct Live {
    queue_pair: BasicQueuePair,
    posted: HashMap<u64, Posted>,
    next_id: u64,
}

pub struct QueuePair {
    live: Mutex<Option<Live>>,
    id: Arc<Identifier>,
    domain: Arc<ProtectionDomain>,
    send_places: Arc<Semaphore>,
    pub destroyed: CancellationToken,
}

/// The work goes ahead whether or not this is waited for.
pub struct Completion(oneshot::Receiver<Buffer>);

impl Completion {
    pub async fn wait(self) -> Result<Buffer, Error> {
        self.0.await.map_err(|_| Error::closed())
    }
}

impl QueuePair {
    fn with_live<T>(&self, act: impl FnOnce(&mut Live) -> Result<T, Error>) -> Result<T, Error> {
        act(self.live.lock().as_mut().ok_or_else(Error::closed)?)
    }

    /// Once this returns, the device no longer touches any memory for this connection.
    pub fn destroy(&self) {
        let mut live = self.live.lock();
        if live.take().is_some() {
            let _ = self.id.disconnect();
        }
        self.send_places.close();
        self.destroyed.cancel();
    }

    pub fn parameters(&self) -> Result<ConnectionParameter, Error> {
        // Not `new()`, which allows no READs and no retries.
        let mut parameters = ConnectionParameter::default();
        parameters.setup_qp_number(self.with_live(|live| Ok(live.queue_pair.qp_number()))?);
        Ok(parameters)
    }

    /// `rdma_cm` does not own the queue pair, so its states are stepped here.
    pub fn make_ready(&self) -> Result<(), Error> {
        self.step(QueuePairState::Init)?;
        (0..RECEIVE_DEPTH).try_for_each(|_| self.post_receive(Buffer::new(RECEIVE_BYTES)))?;
        self.step(QueuePairState::ReadyToReceive)?;
        self.step(QueuePairState::ReadyToSend)
    }

    fn step(&self, state: QueuePairState) -> Result<(), Error> {
        let attributes = self.id.get_qp_attr(state).map_err(failed)?;
        self.with_live(|live| live.queue_pair.modify(&attributes).map_err(failed))
    }

    fn region(&self, buffer: &Buffer, remote: bool) -> Result<Arc<MemoryRegion>, Error> {
        let key = Arc::as_ptr(&self.domain) as usize | usize::from(remote);
        let registration = buffer.registration(key, || {
            let access = match remote {
                true => AccessFlags::LocalWrite | AccessFlags::RemoteRead | AccessFlags::RemoteWrite,
                false => AccessFlags::LocalWrite,
            };
            // SAFETY: a buffer drops its registrations before it frees its memory.
            let region = unsafe { self.domain.reg_mr(buffer.as_raw() as usize, buffer.capacity(), access) };
            region.map(|region| region as Registration).map_err(|error| {
                Error::Connection(format!("{}; is the locked memory limit too low?", failed(error)))
            })
        })?;
        Ok(registration.downcast().expect("only regions are stored under a domain's key"))
    }

    /// The caller must keep `buffer` until the peer has answered or the queue pair is destroyed.
    pub fn expose(&self, buffer: &Buffer) -> Result<Remote, Error> {
        Ok(Remote {
            address: buffer.as_raw() as u64,
            key: self.region(buffer, true)?.rkey(),
            len: buffer.len() as u32,
        })
    }

    /// Waits for room in the send queue.
    pub async fn reserve(&self) -> Result<OwnedSemaphorePermit, Error> {
        self.send_places.clone().acquire_owned().await.map_err(|_| Error::closed())
    }

    pub fn send(&self, place: OwnedSemaphorePermit, bytes: &[u8]) -> Result<Completion, Error> {
        self.post(place, Work::Send, Buffer::copy_of(bytes))
    }

    pub fn write(
        &self,
        place: OwnedSemaphorePermit,
        buffer: Buffer,
        sink: Remote,
    ) -> Result<Completion, Error> {
        self.post(place, Work::Write(sink), buffer)
    }

    pub async fn read(&self, source: Remote) -> Result<Buffer, Error> {
        self.post(self.reserve().await?, Work::Read(source), Buffer::new(source.len as usize))?.wait().await
    }

    fn post(&self, place: OwnedSemaphorePermit, work: Work, buffer: Buffer) -> Result<Completion, Error> {
        let key = self.region(&buffer, false)?.lkey();
        self.with_live(|live| {
            live.next_id += 1;
            let mut batch = live.queue_pair.start_post_send();
            let request = batch.construct_wr(live.next_id, WorkRequestFlags::Signaled);
            let request = match work {
                Work::Send => request.setup_send(),
                Work::Read(remote) => request.setup_read(remote.key, remote.address),
                Work::Write(remote) => request.setup_write(remote.key, remote.address),
            };
            // SAFETY: the range is a registered buffer, which `posted` owns until the work is over.
            unsafe { request.setup_sge(key, buffer.as_raw() as u64, buffer.len() as u32) };
            batch.post().map_err(failed)?;
            let (sender, receiver) = oneshot::channel();
            live.posted.insert(live.next_id, Posted::Outgoing(buffer, sender, place));
            Ok(Completion(receiver))
        })
    }

    fn post_receive(&self, buffer: Buffer) -> Result<(), Error> {
        let key = self.region(&buffer, false)?.lkey();
        self.with_live(|live| {
            live.next_id += 1;
            let mut batch = live.queue_pair.start_post_recv();
            // SAFETY: as in `post`.
            unsafe {
                batch.construct_wr(live.next_id).setup_sge(key, buffer.as_raw() as u64, buffer.len() as u32)
            };
            batch.post().map_err(failed)?;
            live.posted.insert(live.next_id, Posted::Receive(buffer));
            Ok(())
        })
    }

    /// Hands out every completion that is waiting.
    fn poll(&self, queue: &BasicCompletionQueue, inbox: &Inbox) -> Result<(), Error> {
        let completions: Vec<(u64, u32, u32)> = match queue.start_poll() {
            Ok(batch) => batch.map(|done| (done.wr_id(), done.status(), done.byte_len())).collect(),
            Err(PollCompletionQueueError::CompletionQueueEmpty) => return Ok(()),
            Err(error) => return Err(failed(error)),
        };
        for (id, status, len) in completions {
            let status = WorkCompletionStatus::from(status);
            if status != WorkCompletionStatus::Success {
                return Err(Error::Connection(format!("RDMA work failed: {status:?}")));
            }
            match self.with_live(|live| Ok(live.posted.remove(&id)))? {
                Some(Posted::Receive(buffer)) => drop(inbox.send((buffer, len as usize))),
                Some(Posted::Outgoing(buffer, waiter, _place)) => drop(waiter.send(buffer)),
                None => return Err(Error::Protocol("a completion for no work".into())),
            }
        }
        Ok(())
    }

    async fn complete(
        &self,
        queue: &BasicCompletionQueue,
        channel: &AsyncFd<Arc<CompletionChannel>>,
        inbox: &Inbox,
    ) -> Result<(), Error> {
        loop {
            // Armed before polling, so that no completion is slept through.
            // SAFETY: `queue` is alive.
            if unsafe { ibv_req_notify_cq(queue.cq().as_ptr(), 0) } != 0 {
                return Err(Error::Connection("cannot arm the RDMA completion queue".into()));
            }
            self.poll(queue, inbox)?;
            let mut ready = channel.readable().await?;
            let (mut raw_queue, mut context) = (null_mut(), null_mut());
            // SAFETY: `channel` is alive, and each event is acknowledged once.
            unsafe {
                while ibv_get_cq_event(
                    channel.get_ref().comp_channel().as_ptr(),
                    &mut raw_queue,
                    &mut context,
                ) == 0
                {
                    ibv_ack_cq_events(raw_queue, 1);
                }
            }
            ready.clear_ready();
        }
    }
}

/// Bounded by the receive depth: a buffer is posted again only when its message has been taken.
type Inbox = mpsc::UnboundedSender<(Buffer, usize)>;

/// A queue pair and its incoming messages. Dropping it ends the connection.
pub struct Link {
    pub queue_pair: Arc<QueuePair>,
    incoming: mpsc::UnboundedReceiver<(Buffer, usize)>,
}

impl Link {
    pub fn new(id: Arc<Identifier>) -> Result<Self, Error> {
        let device =
            id.get_device_context().ok_or_else(|| Error::Connection("no RDMA device leads there".into()))?;
        let domain = domain_of(&device)?;
        let channel = CompletionChannel::new(&device).map_err(failed)?;
        channel.set_nonblocking(true)?;
        let depth = SEND_DEPTH + RECEIVE_DEPTH;
        let queue = device
            .create_cq_builder()
            .setup_cqe(depth)
            .setup_comp_channel(&channel, 0)
            .build()
            .map_err(failed)?;
        let raw = domain
            .create_qp_builder()
            .setup_max_send_wr(SEND_DEPTH)
            .setup_max_recv_wr(RECEIVE_DEPTH)
            .setup_send_cq(queue.clone())
            .setup_recv_cq(queue.clone())
            .build()
            .map_err(failed)?;
        // SAFETY: the channel owns its descriptor and never replaces it.
        let channel = unsafe { AsyncFd::register(channel) }.map_err(io::Error::from)?;
        let queue_pair = Arc::new(QueuePair {
            live: Mutex::new(Some(Live { queue_pair: raw, posted: HashMap::new(), next_id: 0 })),
            id,
            domain,
            send_places: Arc::new(Semaphore::new(SEND_DEPTH as usize)),
            destroyed: CancellationToken::new(),
        });
        let (inbox, incoming) = mpsc::unbounded_channel();
        let polled = queue_pair.clone();
        tokio::spawn(async move {
            let outcome =
                polled.destroyed.run_until_cancelled(polled.complete(&queue, &channel, &inbox)).await;
            tracing::debug!(?outcome, "queue pair ended");
            polled.destroy();
        });
        Ok(Self { queue_pair, incoming })
    }

    pub async fn next(&mut self) -> Result<Vec<u8>, Error> {
        let (buffer, len) = self.incoming.recv().await.ok_or_else(Error::closed)?;
        let message = buffer[..len].to_vec();
        // If this fails the connection is over, which the next call reports; the message is still good.
        if self.queue_pair.post_receive(buffer).is_err() {
            self.queue_pair.destroy();
        }
        Ok(message)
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
        self.next().await
    }
}
