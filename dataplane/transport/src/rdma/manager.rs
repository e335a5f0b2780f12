//! Making and ending connections with `rdma_cm`. It takes the device, and the GID, from the route to the peer.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    mem::zeroed,
    net::SocketAddr,
    ptr::null_mut,
    sync::{Arc, Weak},
    time::Duration,
};

use rdma_mummy_sys::{rdma_cm_event_type::*, *};
use rustix::net::SocketAddrAny;
use tokio::task::JoinSet;

use super::{
    device::Role,
    events::{Event, Events, Identifier},
    link::Link,
    queue_pair::QueuePair,
    verbs::check,
};
use crate::Error;

const RESOLVE_TIMEOUT_MS: i32 = 2000;
const REBIND_INTERVAL: Duration = Duration::from_secs(1);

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
    let read_depth = link.queue_pair.read_depth();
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

/// An address that is being listened on.
pub struct Acceptor {
    pub address: SocketAddr,
    events: Events,
    listener: Arc<Identifier>,
}

impl Acceptor {
    pub fn bind(mut address: SocketAddr) -> Result<Self, Error> {
        let events = Events::new()?;
        let listener = events.create_id()?;
        // SAFETY: the identifier is alive. Its route begins with its own address, whose second field is the port.
        unsafe {
            check("bind", rdma_bind_addr(listener.raw(), SocketAddrAny::from(address).as_ptr() as *mut _))?;
            if !(*listener.raw()).verbs.is_null() {
                // A device that could accept nobody must not be offered to clients.
                listener.device(Role::Server)?;
            } else if !address.ip().is_unspecified() {
                return Err(Error::Connection(format!("no RDMA device has the address {}", address.ip())));
            }
            check("listen", rdma_listen(listener.raw(), 1024))?;
            address.set_port(u16::from_be((&raw const (*listener.raw()).route).cast::<u16>().add(1).read()));
        }
        Ok(Self { address, events, listener })
    }

    /// Accepts connections, and runs `serve` for each as a task. Dropping the future closes them all.
    ///
    /// If the device goes, as when its driver is loaded again, this waits for the address to come back.
    pub async fn run<F: Future<Output = ()> + Send + 'static>(mut self, serve: impl Fn(Link) -> F + Sync) {
        loop {
            let address = self.address;
            let reason = self.accept_all(&serve).await;
            tracing::warn!(%address, %reason, "not listening for RDMA until the device is back");
            self = loop {
                tokio::time::sleep(REBIND_INTERVAL).await;
                if let Ok(acceptor) = Self::bind(address) {
                    break acceptor;
                }
            };
        }
    }

    /// Returns only when it can accept no more, with the reason.
    async fn accept_all<F: Future<Output = ()> + Send + 'static>(self, serve: &impl Fn(Link) -> F) -> Error {
        let mut connections = JoinSet::new();
        let mut queue_pairs: HashMap<usize, Weak<QueuePair>> = HashMap::new();
        loop {
            let event = match self.events.next().await {
                Ok(event) => event,
                Err(error) => return error,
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
                _ if event.id == self.listener.raw() as usize => {
                    return Error::Connection(format!("its device has gone (event {})", event.kind));
                }
                // Any other event means that the connection is over.
                _ => {
                    if let Some(queue_pair) = queue_pairs.remove(&event.id).and_then(|weak| weak.upgrade()) {
                        queue_pair.destroy();
                    }
                }
            }
            while connections.try_join_next().is_some() {}
        }
    }

    fn accept(&self, request: &Event) -> Result<Link, Error> {
        // SAFETY: a request comes with a new identifier.
        let id = unsafe { self.events.adopt(request.id as *mut _) }?;
        let link = Link::new(id.clone(), Role::Server)?;
        let read_depth = link.queue_pair.read_depth().min(request.read_depth);
        link.queue_pair.make_ready(read_depth)?;
        // SAFETY: the identifier is alive.
        check("accept", unsafe { rdma_accept(id.raw(), &mut parameters(&link.queue_pair, read_depth)) })?;
        Ok(link)
    }
}
