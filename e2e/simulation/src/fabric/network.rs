//! Hosts, with their threads and links, and a transport that behaves as RDMA does between them.

use std::{collections::BTreeMap, net::SocketAddr, sync::Arc, time::Duration};

use async_trait::async_trait;
use millrace_core::{buffer::Buffer, endpoint::TransportKind, record, sizes::Sizes};
use millrace_protocol::target::{self, Operation};
use millrace_transport::{
    Connection, Error, Listener, Message, Request, Service, Transport,
    admission::{Gate, RouteId},
    credential::{Credential, Permissions},
};
use parking_lot::Mutex;
use tokio::{sync::Semaphore, time::Instant};

use super::{
    clock::{Clock, Servers, at_rate},
    costs::{Costs, scaled},
};

/// One way, with the wake-up of a thread.
pub const LATENCY: Duration = Duration::from_micros(15);
/// The part of a link's rate that is payload, in RoCE packets of 4 KiB.
const EFFICIENCY: f64 = 0.98;
const DATA_CELLS: u8 = 4;

pub struct Fabric {
    pub clock: Arc<Clock>,
    pub costs: Costs,
    listeners: Mutex<BTreeMap<SocketAddr, (Arc<Host>, Service)>>,
}

impl Fabric {
    pub fn new(clock: Arc<Clock>, costs: Costs) -> Arc<Self> {
        Arc::new(Self { clock, costs, listeners: Mutex::default() })
    }
}

/// What a host has done by some time.
#[derive(Clone, Copy)]
pub struct Progress {
    pub at: Instant,
    pub link_bytes: usize,
    pub cpu: Duration,
}

pub struct Host {
    pub fabric: Arc<Fabric>,
    pub sizes: Sizes,
    threads: Servers,
    /// For each link, what goes out and what comes in.
    links: Vec<[Servers; 2]>,
    /// The time that all of its threads have been charged.
    cpu: Mutex<Duration>,
    /// There is an entry for each payload that has crossed its links.
    pub history: Mutex<Vec<Progress>>,
}

#[derive(Clone, Copy)]
enum Way {
    Out,
    In,
}

impl Host {
    pub fn new(fabric: &Arc<Fabric>, sizes: Sizes) -> Arc<Self> {
        let servers = |count| Servers::new(&fabric.clock, count);
        Arc::new(Self {
            fabric: fabric.clone(),
            sizes,
            threads: servers(sizes.threads),
            links: (0..sizes.resources.links).map(|_| [servers(1), servers(1)]).collect(),
            cpu: Mutex::default(),
            history: Mutex::default(),
        })
    }

    /// Has one of the daemon's threads do some work.
    pub async fn work(&self, time: Duration) {
        self.threads.serve(time).await;
        self.charge(time);
    }

    pub fn charge(&self, time: Duration) {
        *self.cpu.lock() += time;
    }

    async fn carry(&self, rail: usize, way: Way, bytes: usize) {
        let rate = self.sizes.resources.link_bytes_per_second() as f64 / self.links.len() as f64;
        self.links[rail % self.links.len()][way as usize].serve(at_rate(bytes, rate * EFFICIENCY)).await;
        let mut history = self.history.lock();
        let link_bytes = history.last().map_or(0, |last| last.link_bytes) + bytes;
        history.push(Progress { at: Instant::now(), link_bytes, cpu: *self.cpu.lock() });
    }
}

pub struct Network(pub Arc<Host>);

struct Link {
    client: Arc<Host>,
    server: Arc<Host>,
    rail: usize,
    service: Service,
    gate: Gate,
    calls: Semaphore,
}

#[async_trait]
impl Transport for Network {
    async fn connect(
        &self,
        address: SocketAddr,
        _: &Credential,
        route: RouteId,
    ) -> Result<Arc<dyn Connection>, Error> {
        let found = self.0.fabric.listeners.lock().get(&address).cloned();
        let (server, service) = found.ok_or_else(|| Error::Connection("refused".into()))?;
        let SocketAddr::V4(address) = address else { unreachable!("the model has only IPv4") };
        Ok(Arc::new(Link {
            client: self.0.clone(),
            server,
            rail: address.ip().octets()[2].into(),
            gate: service.gate(Some(route)),
            service,
            calls: Semaphore::new(self.0.sizes.rail_calls),
        }))
    }

    async fn listen(&self, address: SocketAddr, service: Service) -> Result<Listener, Error> {
        self.0.fabric.listeners.lock().insert(address, (self.0.clone(), service));
        Ok(Listener::new(address, std::future::pending()))
    }
}

impl Link {
    async fn carry(&self, from: &Host, to: &Host, bytes: usize) {
        if bytes > 0 {
            from.carry(self.rail, Way::Out, bytes).await;
            to.carry(self.rail, Way::In, bytes).await;
        }
        from.fabric.clock.wait(LATENCY).await;
    }

    /// A call for a shard. The server pulls its payload once it has admitted it, and pushes the reply's.
    async fn call_target(&self, request: Request, operation: Operation) -> Message {
        let Self { client, server, .. } = self;
        let costs = client.fabric.costs;
        let sent = request.payload.as_ref().map_or(0, |payload| payload.len());
        let is_parity = matches!(operation, Operation::Put { shard, .. } if shard.index >= DATA_CELLS);
        let parity = if is_parity { costs.parity } else { Duration::ZERO };
        let own = scaled(costs.checksum + parity, sent);
        client.work(costs.call + own).await;
        // One task makes all of a stripe's parity and checksums, so a shard also waits for the others'.
        client.fabric.clock.wait(scaled(6 * costs.checksum + 2 * costs.parity, sent) - own).await;

        let in_flight = self.calls.acquire().await;
        self.carry(client, server, 0).await;
        let pass = self.gate.admit(sent + request.reply_capacity).await;
        if sent > 0 {
            self.carry(server, client, 0).await;
            self.carry(client, server, sent).await;
        }
        server.work(costs.call + scaled(costs.checksum, sent)).await;
        let payload = request.payload.as_deref().map(|payload| Buffer::copy_of(payload));
        let reply =
            self.service.handler.handle(Permissions::Cluster, Message { head: request.head, payload }).await;
        let received = reply.payload.as_ref().map_or(0, |payload| payload.len());
        self.carry(server, client, received).await;
        drop((pass, in_flight));

        // It is verified, and copied to the caller's window.
        client.work(scaled(costs.checksum + costs.copy, received)).await;
        reply
    }
}

#[async_trait]
impl Connection for Link {
    async fn call(&self, request: Request) -> Result<Message, Error> {
        if let Ok(target::Request { operation, .. }) = record::decode(&request.head) {
            return Ok(self.call_target(request, operation).await);
        }
        self.client.fabric.clock.wait(2 * LATENCY).await;
        Ok(self
            .service
            .handler
            .handle(Permissions::Cluster, Message { head: request.head, payload: None })
            .await)
    }

    fn close(&self) {
        panic!("a call timed out, and nothing in the model fails");
    }

    fn is_closed(&self) -> bool {
        false
    }

    fn kind(&self) -> TransportKind {
        TransportKind::Tcp
    }
}
