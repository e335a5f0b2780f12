//! One reliable queue pair: posting work, and collecting its completions.
//!
//! Every posted request's buffer is owned by `Live::posted` until its completion is polled or the queue
//! pair is destroyed, so no future's cancellation can free memory that the device is using.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    mem::zeroed,
    os::fd::{AsRawFd, RawFd},
    ptr::null_mut,
    sync::Arc,
};

use millrace_core::{
    buffer::Buffer,
    sizes::{MAX_RAIL_CALLS, Sizes},
};
use parking_lot::Mutex;
use rdma_mummy_sys::{ibv_qp_state::*, ibv_wr_opcode::*, *};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};
use tokio_util::sync::CancellationToken;

use super::{
    device::{Access, CALLS, Device, RECEIVE, Receives, Role, SharedReceives, WORK},
    events::Identifier,
    verbs::{Owned, check, set_nonblocking},
    wire::Remote,
};
use crate::Error;

/// A server posts a WRITE and a SEND for each call.
const SEND_DEPTH: u32 = 2 * MAX_RAIL_CALLS as u32;
/// The code for 0.64 ms: how long a peer waits if it finds no receive posted. `rdma_cm` would give 655 ms.
const RECEIVER_NOT_READY_WAIT: u8 = 12;

/// How the device has set up a connection.
#[cfg(feature = "testing")]
#[derive(Debug, PartialEq, Eq)]
pub struct Settings {
    /// How many READs the connection may have outstanding.
    pub read_depth: u8,
    /// The IP traffic class, whose upper six bits are the DSCP.
    pub traffic_class: u8,
}

/// A kind of work request.
#[derive(Clone, Copy)]
struct Operation {
    /// Its name in the metrics.
    name: &'static str,
    opcode: ibv_wr_opcode::Type,
}

const SEND: Operation = Operation { name: "send", opcode: IBV_WR_SEND };
const READ: Operation = Operation { name: "read", opcode: IBV_WR_RDMA_READ };
const WRITE: Operation = Operation { name: "write", opcode: IBV_WR_RDMA_WRITE };
const PROBE: Operation = Operation { name: "probe", opcode: IBV_WR_RDMA_WRITE };

/// A work request that the device has not completed.
struct Posted {
    buffer: Buffer,
    waiter: oneshot::Sender<Buffer>,
    _permit: OwnedSemaphorePermit,
}

/// The device's queue pair, and the memory that it is using. The fields drop in order, so the queue pair goes first.
struct Live {
    queue_pair: Owned<ibv_qp>,
    posted: HashMap<u64, Posted>,
    own_receives: Option<Receives>,
    next_id: u64,
}

/// A queue pair with its completion queue. Its descriptor is readable once an armed completion has come.
///
/// The fields drop in order, each before those that it was made from.
pub struct QueuePair {
    live: Mutex<Option<Live>>,
    completions: Owned<ibv_cq>,
    channel: Owned<ibv_comp_channel>,
    id: Arc<Identifier>,
    device: &'static Device,
    shared: Option<&'static SharedReceives>,
    /// One permit for each free entry of the send queue.
    send_permits: Arc<Semaphore>,
    /// How many receives it posts for itself. That is none if it shares them.
    pub own_receives: u32,
    pub number: u32,
    pub destroyed: CancellationToken,
}

impl AsRawFd for QueuePair {
    fn as_raw_fd(&self) -> RawFd {
        // SAFETY: the channel is alive.
        unsafe { (*self.channel.raw()).fd }
    }
}

/// The end of a work request. The work goes ahead whether or not this is waited for.
pub struct Completion(oneshot::Receiver<Buffer>);

impl Completion {
    pub async fn wait(self) -> Result<Buffer, Error> {
        self.0.await.map_err(|_| Error::closed())
    }
}

impl QueuePair {
    pub fn new(id: Arc<Identifier>, role: Role) -> Result<Self, Error> {
        let device = id.device(role)?;
        let shared = match role {
            Role::Client => None,
            Role::Server => device.shared(),
        };
        let own_count = match (role, shared) {
            (Role::Client, _) => Sizes::current().rail_calls as u32,
            (Role::Server, None) => MAX_RAIL_CALLS as u32,
            (Role::Server, Some(_)) => 0,
        };
        let own_receives = if shared.is_none() { Some(Receives::new(device, own_count)?) } else { None };
        // SAFETY: the device stays open, and each object is dropped before those that it was made from.
        unsafe {
            let context = (*id.raw()).verbs;
            let channel =
                Owned::new("make a completion channel", ibv_create_comp_channel(context), |channel| {
                    _ = ibv_destroy_comp_channel(channel)
                })?;
            set_nonblocking((*channel.raw()).fd)?;
            // Room for every shared receive, so that no peer can overflow it.
            let entries = SEND_DEPTH + shared.map_or(own_count, |shared| shared.count);
            let made =
                ibv_create_cq(context, entries as i32, null_mut(), channel.raw(), device.next_vector());
            let completions = Owned::new("make a completion queue", made, |queue| _ = ibv_destroy_cq(queue))?;
            let mut wanted = ibv_qp_init_attr {
                send_cq: completions.raw(),
                recv_cq: completions.raw(),
                srq: shared.map_or(null_mut(), |shared| shared.queue.raw()),
                cap: ibv_qp_cap {
                    max_send_wr: SEND_DEPTH,
                    max_recv_wr: own_count,
                    max_send_sge: 1,
                    max_recv_sge: own_count.min(1),
                    max_inline_data: 0,
                },
                qp_type: ibv_qp_type::IBV_QPT_RC,
                sq_sig_all: 1,
                qp_context: null_mut(),
            };
            let queue_pair =
                Owned::new("make a queue pair", ibv_create_qp(device.domain.raw(), &mut wanted), |pair| {
                    _ = ibv_destroy_qp(pair)
                })?;
            Ok(Self {
                number: (*queue_pair.raw()).qp_num,
                live: Mutex::new(Some(Live { queue_pair, posted: HashMap::new(), own_receives, next_id: 0 })),
                completions,
                channel,
                id,
                device,
                shared,
                own_receives: own_count,
                send_permits: Arc::new(Semaphore::new(SEND_DEPTH as usize)),
                destroyed: CancellationToken::new(),
            })
        }
    }

    /// How many READs the device lets it have outstanding.
    pub fn read_depth(&self) -> u8 {
        self.device.read_depth
    }

    /// Whether its receives come from the device's shared queue.
    pub fn is_sharing(&self) -> bool {
        self.shared.is_some()
    }

    fn with_live<T>(&self, act: impl FnOnce(&mut Live) -> Result<T, Error>) -> Result<T, Error> {
        act(self.live.lock().as_mut().filter(|_| !self.destroyed.is_cancelled()).ok_or_else(Error::closed)?)
    }

    /// Ends the connection. Once this returns, the device no longer touches a client's memory for it. A queue pair that
    /// shares receives is only stopped, until `free`, so that those which it has taken come back as completions.
    pub fn destroy(&self) {
        let mut live = self.live.lock();
        if let Some(Live { queue_pair, .. }) = live.as_ref().filter(|_| !self.destroyed.is_cancelled()) {
            // SAFETY: the queue pair and the identifier are alive.
            unsafe {
                let mut stopped = ibv_qp_attr { qp_state: IBV_QPS_ERR, ..zeroed() };
                ibv_modify_qp(queue_pair.raw(), &mut stopped, ibv_qp_attr_mask::IBV_QP_STATE.0 as i32);
                rdma_disconnect(self.id.raw());
            }
        }
        if !self.is_sharing() {
            *live = None;
        }
        self.send_permits.close();
        self.destroyed.cancel();
    }

    /// Frees a queue pair that `destroy` has only stopped.
    pub fn free(&self) {
        self.live.lock().take();
    }

    /// Steps the queue pair through its states until it can send. `rdma_cm` does not own it, and so does not do this.
    pub fn make_ready(&self, read_depth: u8) -> Result<(), Error> {
        self.with_live(|live| {
            for qp_state in [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS] {
                // SAFETY: the queue pair and the identifier are alive, and the attributes are plain numbers.
                unsafe {
                    let mut attr = ibv_qp_attr { qp_state, ..zeroed() };
                    let mut mask = 0;
                    check(
                        "read the connection's attributes",
                        rdma_init_qp_attr(self.id.raw(), &mut attr, &mut mask),
                    )?;
                    attr.max_rd_atomic = read_depth;
                    attr.max_dest_rd_atomic = read_depth;
                    attr.min_rnr_timer = RECEIVER_NOT_READY_WAIT;
                    check("ready the queue pair", ibv_modify_qp(live.queue_pair.raw(), &mut attr, mask))?;
                }
                if qp_state == IBV_QPS_INIT {
                    for slot in 0..self.own_receives {
                        self.post_receive(live, slot)?;
                    }
                }
            }
            Ok(())
        })
    }

    #[cfg(feature = "testing")]
    pub fn settings(&self) -> Result<Settings, Error> {
        let mask = ibv_qp_attr_mask::IBV_QP_MAX_QP_RD_ATOMIC | ibv_qp_attr_mask::IBV_QP_AV;
        // SAFETY: the queue pair is alive, and the attributes are plain numbers and pointers.
        unsafe {
            let mut attr: ibv_qp_attr = zeroed();
            self.with_live(|live| {
                check("query", ibv_query_qp(live.queue_pair.raw(), &mut attr, mask.0 as i32, &mut zeroed()))
            })?;
            Ok(Settings { read_depth: attr.max_rd_atomic, traffic_class: attr.ah_attr.grh.traffic_class })
        }
    }

    /// Lets the peer use a buffer. The caller must keep it until the peer has answered or the queue pair is destroyed.
    pub fn expose(&self, buffer: &Buffer) -> Result<Remote, Error> {
        Ok(Remote {
            address: buffer.as_raw() as u64,
            key: self.device.keys(buffer, Access::Remote)?.remote,
            len: buffer.len() as u32,
        })
    }

    /// Waits for room in the send queue.
    pub async fn reserve(&self) -> Result<OwnedSemaphorePermit, Error> {
        self.send_permits.clone().acquire_owned().await.map_err(|_| Error::closed())
    }

    pub fn send(&self, permit: OwnedSemaphorePermit, bytes: &[u8]) -> Result<Completion, Error> {
        self.post(permit, SEND, Buffer::copy_of(bytes), Remote::default())
    }

    pub fn write(
        &self,
        permit: OwnedSemaphorePermit,
        buffer: Buffer,
        sink: Remote,
    ) -> Result<Completion, Error> {
        self.post(permit, WRITE, buffer, sink)
    }

    /// A WRITE of no bytes, which needs no key, and which the peer's device answers by itself.
    pub fn probe(&self) -> Result<Completion, Error> {
        let permit = self.send_permits.clone().try_acquire_owned().map_err(|_| Error::closed())?;
        self.post(permit, PROBE, Buffer::new(0), Remote::default())
    }

    pub async fn read(&self, source: Remote) -> Result<Buffer, Error> {
        let permit = self.reserve().await?;
        self.post(permit, READ, Buffer::new(source.len as usize), source)?.wait().await
    }

    fn post(
        &self,
        permit: OwnedSemaphorePermit,
        Operation { name, opcode }: Operation,
        buffer: Buffer,
        remote: Remote,
    ) -> Result<Completion, Error> {
        let mut range = ibv_sge {
            addr: buffer.as_raw() as u64,
            length: buffer.len() as u32,
            lkey: self.device.keys(&buffer, Access::Local)?.local,
        };
        WORK.with([name]).inc();
        self.with_live(|live| {
            live.next_id += 1;
            let wr = wr_t { rdma: rdma_t { remote_addr: remote.address, rkey: remote.key } };
            // SAFETY: the range is a registered buffer, which `posted` owns until the work is over.
            check("post work", unsafe {
                let mut work = ibv_send_wr {
                    wr_id: live.next_id,
                    sg_list: &mut range,
                    num_sge: (!buffer.is_empty()).into(),
                    opcode,
                    wr,
                    ..zeroed()
                };
                ibv_post_send(live.queue_pair.raw(), &mut work, &mut null_mut())
            })?;
            let (waiter, receiver) = oneshot::channel();
            live.posted.insert(live.next_id, Posted { buffer, waiter, _permit: permit });
            debug_assert!(live.posted.len() <= SEND_DEPTH as usize, "each posted request has a permit");
            Ok(Completion(receiver))
        })
    }

    fn receives<'a>(&self, live: &'a Live) -> &'a Receives {
        self.shared
            .map(|shared| &shared.receives)
            .or(live.own_receives.as_ref())
            .expect("it has one or the other")
    }

    fn post_receive(&self, live: &Live, slot: u32) -> Result<(), Error> {
        // SAFETY: the slots outlive the queue that they are posted to.
        self.receives(live).post(slot, |work, bad| unsafe {
            match self.shared {
                Some(shared) => ibv_post_srq_recv(shared.queue.raw(), work, bad),
                None => ibv_post_recv(live.queue_pair.raw(), work, bad),
            }
        })
    }

    /// Hands out every completion that is waiting, even after one has failed. Returns whether there were any.
    pub fn poll(&self, mut deliver: impl FnMut(Vec<u8>) -> Result<(), Error>) -> Result<bool, Error> {
        let mut guard = self.live.lock();
        let mut outcome = Ok(false);
        let live = guard.as_mut().ok_or_else(Error::closed)?;
        loop {
            // SAFETY: a completion is plain numbers.
            let mut batch: [ibv_wc; 16] = unsafe { zeroed() };
            // SAFETY: the queue is alive, and the batch has room.
            let count =
                unsafe { ibv_poll_cq(self.completions.raw(), batch.len() as i32, batch.as_mut_ptr()) };
            check("poll for completions", count.min(0))?;
            for done in &batch[..count as usize] {
                if done.status != ibv_wc_status::IBV_WC_SUCCESS {
                    outcome = outcome
                        .and(Err(Error::Connection(format!("RDMA work failed with status {}", done.status))));
                }
                if done.wr_id & RECEIVE != 0 {
                    // SAFETY: it has just completed.
                    let message = unsafe { self.receives(live).message(done.wr_id as u32, done.byte_len) };
                    let posted = if self.is_sharing() || outcome.is_ok() {
                        self.post_receive(live, done.wr_id as u32)
                    } else {
                        Ok(())
                    };
                    outcome = outcome.and(posted).and_then(|()| deliver(message)).map(|()| true);
                } else if let Some(Posted { buffer, waiter, _permit }) = live.posted.remove(&done.wr_id) {
                    // After a failure the waiter is dropped, which fails it too.
                    if outcome.is_ok() {
                        let _ = waiter.send(buffer);
                        outcome = Ok(true);
                    }
                }
            }
            // A peer that never pauses must not keep this thread.
            if (count as usize) < batch.len() || !self.destroyed.is_cancelled() {
                return outcome;
            }
        }
    }

    /// Takes the events that have come, and asks for one at the next completion.
    pub fn arm(&self) -> Result<(), Error> {
        let mut queue = null_mut();
        let mut context = null_mut();
        // SAFETY: the channel and the queue are alive, and each event is acknowledged once.
        unsafe {
            CALLS.with(["event"]).inc();
            while ibv_get_cq_event(self.channel.raw(), &mut queue, &mut context) == 0 {
                CALLS.with(["event"]).inc();
                ibv_ack_cq_events(queue, 1);
            }
            check("arm the completion queue", ibv_req_notify_cq(self.completions.raw(), 0))
        }
    }
}
