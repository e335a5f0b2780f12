//! Making and ending connections with `rdma_cm`.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    io,
    net::SocketAddr,
    sync::{Arc, Weak},
    time::Duration,
};

use sideway::rdmacm::communication_manager::{
    EventChannel, EventType, GetEventError, GetEventErrorKind, Identifier, PortSpace,
};
use tokio::{io::unix::AsyncFd, task::JoinSet};

use super::queue_pair::{Link, QueuePair, failed};
use crate::Error;

const RESOLVE_TIMEOUT: Duration = Duration::from_secs(2);

struct Events(AsyncFd<Arc<EventChannel>>);

impl Events {
    fn new() -> Result<Self, Error> {
        let channel = EventChannel::new().map_err(|_| {
            Error::Connection(
                "no RDMA device can be used: check /dev/infiniband, the rdma_ucm module and the verbs libraries".into(),
            )
        })?;
        channel.set_nonblocking(true)?;
        // SAFETY: the channel owns its descriptor and never replaces it.
        Ok(Self(unsafe { AsyncFd::register(channel) }.map_err(io::Error::from)?))
    }

    fn create_id(&self) -> Result<Arc<Identifier>, Error> {
        self.0.get_ref().create_id(PortSpace::Tcp).map_err(failed)
    }

    /// The event itself is acknowledged here, since an identifier cannot be destroyed before that.
    async fn next(&self) -> Result<(EventType, Option<Arc<Identifier>>), Error> {
        loop {
            let mut ready = self.0.readable().await?;
            match self.0.get_ref().get_cm_event() {
                Ok(event) => return Ok((event.event_type(), event.cm_id())),
                Err(GetEventError { 0: GetEventErrorKind::NoEvent, .. }) => ready.clear_ready(),
                Err(error) => return Err(failed(error)),
            }
        }
    }

    async fn expect(&self, wanted: EventType) -> Result<(), Error> {
        match self.next().await?.0 {
            event if event == wanted => Ok(()),
            event => Err(Error::Connection(format!("RDMA connection failed: {event:?}"))),
        }
    }
}

pub async fn connect(address: SocketAddr) -> Result<Link, Error> {
    let events = Events::new()?;
    let id = events.create_id()?;
    id.resolve_addr(None, address, RESOLVE_TIMEOUT).map_err(failed)?;
    events.expect(EventType::AddressResolved).await?;
    id.resolve_route(RESOLVE_TIMEOUT).map_err(failed)?;
    events.expect(EventType::RouteResolved).await?;
    let link = Link::new(id.clone())?;
    id.connect(link.queue_pair.parameters()?).map_err(failed)?;
    events.expect(EventType::ConnectResponse).await?;
    link.queue_pair.make_ready()?;
    id.establish().map_err(failed)?;

    // From here on, any event means that the connection is over.
    let queue_pair = link.queue_pair.clone();
    tokio::spawn(async move {
        queue_pair.destroyed.run_until_cancelled(events.next()).await;
        queue_pair.destroy();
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
        // The library cannot report a port that the kernel chose.
        if address.port() == 0 {
            address.set_port(fastrand::u16(20_000..60_000));
        }
        let listener = events.create_id()?;
        listener.bind_addr(address).map_err(failed)?;
        if !address.ip().is_unspecified() && listener.get_device_context().is_none() {
            return Err(Error::Connection(format!("no RDMA device has the address {}", address.ip())));
        }
        listener.listen(1024).map_err(failed)?;
        Ok(Self { address, events, _listener: listener })
    }

    pub async fn run<F: Future<Output = ()> + Send + 'static>(self, serve: impl Fn(Link) -> F) {
        let mut connections = JoinSet::new();
        let mut queue_pairs: HashMap<usize, Weak<QueuePair>> = HashMap::new();
        loop {
            let (event, id) = match self.events.next().await {
                Ok((event, Some(id))) => (event, id),
                Ok(_) => continue,
                Err(error) => return tracing::error!(%error, "the RDMA listener failed"),
            };
            let key = Arc::as_ptr(&id) as usize;
            match event {
                EventType::ConnectRequest => match accept(id) {
                    Ok(link) => {
                        queue_pairs.retain(|_, queue_pair| queue_pair.strong_count() > 0);
                        queue_pairs.insert(key, Arc::downgrade(&link.queue_pair));
                        connections.spawn(serve(link));
                    }
                    Err(error) => tracing::warn!(%error, "cannot accept an RDMA connection"),
                },
                EventType::Established => {}
                _ => queue_pairs
                    .remove(&key)
                    .and_then(|weak| weak.upgrade())
                    .iter()
                    .for_each(|qp| qp.destroy()),
            }
            while connections.try_join_next().is_some() {}
        }
    }
}

fn accept(id: Arc<Identifier>) -> Result<Link, Error> {
    let link = Link::new(id.clone())?;
    link.queue_pair.make_ready()?;
    id.accept(link.queue_pair.parameters()?).map_err(failed)?;
    Ok(link)
}
