//! Making and ending connections with `rdma_cm`. It takes the device, and the GID, from the route to the peer.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    io,
    mem::zeroed,
    net::SocketAddr,
    os::fd::{AsRawFd, RawFd},
    ptr::null_mut,
    sync::{
        Arc, Weak,
        atomic::{AtomicU8, Ordering},
    },
};

use rdma_mummy_sys::{rdma_cm_event_type::*, *};
use rustix::net::SocketAddrAny;
use tokio::{io::unix::AsyncFd, task::JoinSet};

use super::{
    device::Device,
    link::Link,
    queue_pair::{QueuePair, Role},
    verbs::{Owned, check, set_nonblocking},
};
use crate::Error;

const RESOLVE_TIMEOUT_MS: i32 = 2000;
/// Options of an identifier, from `rdma_cma.h`.
const TYPE_OF_SERVICE: i32 = 0;
const ACK_TIMEOUT: i32 = 3;
/// 4.096 µs times two to this power. With seven retries, a dead link fails its calls in about four seconds.
const ACK_TIMEOUT_EXPONENT: u8 = 17;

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

/// Fields drop in order.
pub struct Identifier {
    id: Owned<rdma_cm_id>,
    _channel: Arc<Channel>,
}

impl Identifier {
    pub fn raw(&self) -> *mut rdma_cm_id {
        self.id.raw()
    }

    pub fn device(&self) -> Result<&'static Device, Error> {
        // SAFETY: the identifier is alive.
        unsafe { Device::of((*self.raw()).verbs) }
    }

    fn set(&self, option: i32, mut value: u8) -> Result<(), Error> {
        // SAFETY: the identifier is alive, and both options take one byte.
        check("set an option", unsafe { rdma_set_option(self.raw(), 0, option, (&raw mut value).cast(), 1) })
    }
}

struct Event {
    kind: rdma_cm_event_type::Type,
    /// Only a request's is safe to follow.
    id: usize,
    /// The most READs that the peer lets this side have outstanding, or has itself.
    read_depth: u8,
}

struct Events(AsyncFd<Arc<Channel>>);

impl Events {
    fn new() -> Result<Self, Error> {
        // SAFETY: the channel is new, owns its descriptor and never replaces it.
        unsafe {
            let channel = Owned::new("", rdma_create_event_channel(), |channel| rdma_destroy_event_channel(channel)).map_err(|_| {
                Error::Connection("no RDMA device can be used: check /dev/infiniband, the rdma_ucm module and the verbs libraries".into())
            })?;
            let channel = Arc::new(Channel(channel));
            set_nonblocking(channel.as_raw_fd())?;
            Ok(Self(AsyncFd::register(channel).map_err(io::Error::from)?))
        }
    }

    /// # Safety
    /// `id` must be a new identifier of this channel.
    unsafe fn adopt(&self, id: *mut rdma_cm_id) -> Result<Arc<Identifier>, Error> {
        // SAFETY: the identifier keeps its channel.
        let id = unsafe { Owned::new("make an identifier", id, |id| _ = rdma_destroy_id(id)) }?;
        let id = Identifier { id, _channel: self.0.get_ref().clone() };
        // A device that has no such timer, such as iWARP's, refuses.
        let _ = id.set(ACK_TIMEOUT, ACK_TIMEOUT_EXPONENT);
        Ok(id.into())
    }

    fn create_id(&self) -> Result<Arc<Identifier>, Error> {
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

    /// The event is acknowledged at once, since an identifier cannot be destroyed before that.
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

    async fn next(&self) -> Result<Event, Error> {
        Ok(self.0.async_io(tokio::io::Interest::READABLE, |_| self.take()).await?)
    }

    async fn expect(&self, wanted: rdma_cm_event_type::Type) -> Result<Event, Error> {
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

fn parameters(queue_pair: &QueuePair, read_depth: u8) -> rdma_conn_param {
    rdma_conn_param {
        responder_resources: read_depth,
        initiator_depth: read_depth,
        retry_count: 7,
        // Without end: a server whose shared receives are all taken posts them again at once.
        rnr_retry_count: 7,
        srq: queue_pair.is_sharing().into(),
        qp_num: queue_pair.number,
        // SAFETY: the rest is a null pointer and numbers.
        ..unsafe { zeroed() }
    }
}

pub async fn connect(address: SocketAddr) -> Result<Link, Error> {
    let events = Events::new()?;
    let address = SocketAddrAny::from(address);
    let id = events.create_id()?;
    // SAFETY: here and below, the identifier is alive and the arguments are only read.
    check("resolve the address", unsafe {
        rdma_resolve_addr(id.raw(), null_mut(), address.as_ptr() as *mut _, RESOLVE_TIMEOUT_MS)
    })?;
    events.expect(RDMA_CM_EVENT_ADDR_RESOLVED).await?;
    // SAFETY: as above.
    check("resolve the route", unsafe { rdma_resolve_route(id.raw(), RESOLVE_TIMEOUT_MS) })?;
    events.expect(RDMA_CM_EVENT_ROUTE_RESOLVED).await?;
    let link = Link::new(id.clone(), Role::Client)?;
    let read_depth = id.device()?.read_depth;
    // SAFETY: as above.
    check("connect", unsafe { rdma_connect(id.raw(), &mut parameters(&link.queue_pair, read_depth)) })?;
    let agreed = events.expect(RDMA_CM_EVENT_CONNECT_RESPONSE).await?.read_depth;
    link.queue_pair.make_ready(read_depth.min(agreed))?;
    // SAFETY: as above.
    check("establish the connection", unsafe { rdma_establish(id.raw()) })?;

    // From here on, any event means that the connection is over.
    let ending = link.ending.clone();
    tokio::spawn(async move {
        ending.run_until_cancelled(events.next()).await;
        ending.cancel();
    });
    Ok(link)
}

pub struct Acceptor {
    pub address: SocketAddr,
    events: Events,
    _listener: Arc<Identifier>,
}

impl Acceptor {
    pub fn bind(mut address: SocketAddr) -> Result<Self, Error> {
        let events = Events::new()?;
        let listener = events.create_id()?;
        // SAFETY: the identifier is alive. Its route begins with its own address, whose second field is the port.
        unsafe {
            check("bind", rdma_bind_addr(listener.raw(), SocketAddrAny::from(address).as_ptr() as *mut _))?;
            if !address.ip().is_unspecified() && (*listener.raw()).verbs.is_null() {
                return Err(Error::Connection(format!("no RDMA device has the address {}", address.ip())));
            }
            check("listen", rdma_listen(listener.raw(), 1024))?;
            address.set_port(u16::from_be((&raw const (*listener.raw()).route).cast::<u16>().add(1).read()));
        }
        Ok(Self { address, events, _listener: listener })
    }

    pub async fn run<F: Future<Output = ()> + Send + 'static>(self, serve: impl Fn(Link) -> F) {
        let mut connections = JoinSet::new();
        let mut queue_pairs: HashMap<usize, Weak<QueuePair>> = HashMap::new();
        loop {
            let event = match self.events.next().await {
                Ok(event) => event,
                Err(error) => return tracing::error!(%error, "the RDMA listener failed"),
            };
            match event.kind {
                RDMA_CM_EVENT_CONNECT_REQUEST => match self.accept(&event) {
                    Ok(link) => {
                        queue_pairs.retain(|_, queue_pair| queue_pair.strong_count() > 0);
                        queue_pairs.insert(event.id, Arc::downgrade(&link.queue_pair));
                        connections.spawn(serve(link));
                    }
                    Err(error) => tracing::warn!(%error, "cannot accept an RDMA connection"),
                },
                RDMA_CM_EVENT_ESTABLISHED => {}
                _ => queue_pairs
                    .remove(&event.id)
                    .and_then(|weak| weak.upgrade())
                    .iter()
                    .for_each(|qp| qp.destroy()),
            }
            while connections.try_join_next().is_some() {}
        }
    }

    fn accept(&self, request: &Event) -> Result<Link, Error> {
        // SAFETY: a request comes with a new identifier.
        let id = unsafe { self.events.adopt(request.id as *mut _) }?;
        let link = Link::new(id.clone(), Role::Server)?;
        let read_depth = id.device()?.read_depth.min(request.read_depth);
        link.queue_pair.make_ready(read_depth)?;
        // SAFETY: the identifier is alive.
        check("accept", unsafe { rdma_accept(id.raw(), &mut parameters(&link.queue_pair, read_depth)) })?;
        Ok(link)
    }
}
