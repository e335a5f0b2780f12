//! `rdma_cm`'s identifiers, which stand for connections and listeners, and the channels on which their events come.
#![allow(unsafe_code)]

use std::{
    io,
    os::fd::{AsRawFd, RawFd},
    ptr::null_mut,
    sync::{
        Arc,
        atomic::{AtomicU8, Ordering},
    },
};

use rdma_mummy_sys::{rdma_cm_event_type::*, *};
use tokio::io::unix::AsyncFd;

use super::{
    device::{Device, Role},
    verbs::{Owned, check, set_nonblocking},
};
use crate::Error;

// Options of an identifier, from `rdma_cma.h`.
const TYPE_OF_SERVICE: i32 = 0;
const ACK_TIMEOUT: i32 = 3;
/// 4.096 µs times two to this power. With seven retries, a dead link fails its calls in four to nine seconds, since a
/// device may take twice the time. It is what Linux chooses for RoCE, and less than UCX's 18 and NCCL's 20. A shorter
/// time would end connections that a lossless fabric has only paused.
const ACK_TIMEOUT_EXPONENT: u8 = 17;

const NO_DEVICE: &str =
    "no RDMA device can be used: check /dev/infiniband, the rdma_ucm module and the verbs libraries";

static DSCP: AtomicU8 = AtomicU8::new(0);

/// Marks this process's later connections, so that a RoCE fabric puts them in its lossless class. Zero leaves
/// that to the device's default.
pub fn set_dscp(dscp: u8) {
    DSCP.store(dscp, Ordering::Relaxed);
}

struct Channel(Owned<rdma_event_channel>);

impl AsRawFd for Channel {
    fn as_raw_fd(&self) -> RawFd {
        // SAFETY: the channel is alive.
        unsafe { (*self.0.raw()).fd }
    }
}

/// An `rdma_cm` identifier. Its fields drop in order, so it is destroyed before its channel.
pub struct Identifier {
    id: Owned<rdma_cm_id>,
    _channel: Arc<Channel>,
}

impl Identifier {
    pub fn raw(&self) -> *mut rdma_cm_id {
        self.id.raw()
    }

    pub fn device(&self, role: Role) -> Result<&'static Device, Error> {
        // SAFETY: the identifier is alive.
        unsafe { Device::of(self.raw(), role) }
    }

    fn set(&self, option: i32, mut value: u8) -> Result<(), Error> {
        // SAFETY: the identifier is alive, and both options take one byte.
        check("set an option", unsafe { rdma_set_option(self.raw(), 0, option, (&raw mut value).cast(), 1) })
    }
}

pub struct Event {
    pub kind: rdma_cm_event_type::Type,
    /// The address of the event's identifier. Only that of a request to connect is safe to follow.
    pub id: usize,
    /// The most READs that the peer lets this side have outstanding, or has itself.
    pub read_depth: u8,
}

/// A channel of events, which can be awaited.
pub struct Events(AsyncFd<Arc<Channel>>);

impl Events {
    pub fn new() -> Result<Self, Error> {
        // SAFETY: the channel is new, owns its descriptor and never replaces it.
        unsafe {
            let made = rdma_create_event_channel();
            let channel = Owned::new("", made, |channel| rdma_destroy_event_channel(channel))
                .map_err(|_| Error::Connection(NO_DEVICE.into()))?;
            let channel = Arc::new(Channel(channel));
            set_nonblocking(channel.as_raw_fd())?;
            Ok(Self(AsyncFd::register(channel).map_err(io::Error::from)?))
        }
    }

    /// # Safety
    /// `id` must be a new identifier of this channel.
    pub unsafe fn adopt(&self, id: *mut rdma_cm_id) -> Result<Arc<Identifier>, Error> {
        // SAFETY: the identifier keeps its channel.
        let id = unsafe { Owned::new("make an identifier", id, |id| _ = rdma_destroy_id(id)) }?;
        let id = Identifier { id, _channel: self.0.get_ref().clone() };
        // A kernel that lacks the option refuses, and keeps its own timeout.
        let _ = id.set(ACK_TIMEOUT, ACK_TIMEOUT_EXPONENT);
        Ok(id.into())
    }

    pub fn create_id(&self) -> Result<Arc<Identifier>, Error> {
        let mut made = null_mut();
        // SAFETY: the channel is alive, and `made` is new.
        let id = unsafe {
            check(
                "make an identifier",
                rdma_create_id(self.0.get_ref().0.raw(), &mut made, null_mut(), rdma_port_space::RDMA_PS_TCP),
            )?;
            self.adopt(made)?
        };
        match DSCP.load(Ordering::Relaxed) {
            0 => Ok(id),
            dscp => id.set(TYPE_OF_SERVICE, dscp << 2).map(|()| id),
        }
    }

    /// Takes an event that has come. It is acknowledged at once, since an identifier cannot be destroyed
    /// before that.
    fn take(&self) -> io::Result<Event> {
        let mut raw = null_mut();
        // SAFETY: the channel is alive, and the event is read only until it is acknowledged.
        unsafe {
            if rdma_get_cm_event(self.0.get_ref().0.raw(), &mut raw) != 0 {
                return Err(io::Error::last_os_error());
            }
            let peer = (*raw).param.conn;
            let event = Event {
                kind: (*raw).event,
                id: (*raw).id as usize,
                read_depth: peer.initiator_depth.min(peer.responder_resources),
            };
            rdma_ack_cm_event(raw);
            Ok(event)
        }
    }

    pub async fn next(&self) -> Result<Event, Error> {
        Ok(self.0.async_io(tokio::io::Interest::READABLE, |_| self.take()).await?)
    }

    pub async fn expect(&self, wanted: rdma_cm_event_type::Type) -> Result<Event, Error> {
        let event = self.next().await?;
        let reason = match event.kind {
            kind if kind == wanted => return Ok(event),
            RDMA_CM_EVENT_ADDR_ERROR | RDMA_CM_EVENT_ROUTE_ERROR => "no RDMA device leads there",
            RDMA_CM_EVENT_REJECTED => "nothing listens there",
            _ => "the peer does not answer",
        };
        Err(Error::Connection(format!("RDMA connection failed: {reason} (event {})", event.kind)))
    }
}
