//! Reaching the metadata servers: finding one that answers, and following a volume to its owner.

use std::{collections::HashMap, io, net::SocketAddr, path::PathBuf, sync::Arc, time::Duration};

use millrace_core::{endpoint::Endpoint, ids::VolumeId, record};
use millrace_protocol::{
    error::{Error, Result},
    metadata::{Reply, Request, Response},
    view::PoolView,
};
use millrace_transport::{
    Transport,
    keys::Identity,
    peers::{Mode, Peers},
    tcp::Tcp,
};
use parking_lot::Mutex;

use crate::backoff::Backoff;

const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const ARCHIVE_TIMEOUT: Duration = Duration::from_secs(30);
const SEED_TIMEOUT: Duration = Duration::from_secs(2);

/// Where to ask first. The other servers are then learned from the pool.
#[derive(Clone, Debug)]
pub enum Seed {
    /// `host:port`; the host may have several addresses.
    Name(String),
    /// A file that holds `host:port`, and changes when a local pool restarts.
    File(PathBuf),
    Addresses(Vec<SocketAddr>),
}

impl Seed {
    async fn resolve(&self) -> io::Result<Vec<SocketAddr>> {
        let name = match self {
            Self::Addresses(addresses) => return Ok(addresses.clone()),
            Self::Name(name) => name.clone(),
            Self::File(path) => std::fs::read_to_string(path)?,
        };
        let found = tokio::time::timeout(SEED_TIMEOUT, tokio::net::lookup_host(name.trim())).await?;
        Ok(found.map_err(|error| io::Error::other(format!("{name}: {error}")))?.collect())
    }
}

#[derive(Default)]
struct Routes {
    servers: Vec<SocketAddr>,
    /// Who last answered for each volume, and for the catalog.
    preferred: HashMap<Option<VolumeId>, SocketAddr>,
}

pub struct MetadataClient {
    peers: Peers,
    seed: Seed,
    routes: Mutex<Routes>,
    /// How long a call keeps trying.
    pub io_timeout: Duration,
}

impl MetadataClient {
    pub fn new(seed: Seed, identity: &Identity, io_timeout: Duration) -> io::Result<Self> {
        Ok(Self::over(Arc::new(Tcp::tls_client(&identity.authority)?), seed, identity, io_timeout))
    }

    pub fn over(
        transport: Arc<dyn Transport>,
        seed: Seed,
        identity: &Identity,
        io_timeout: Duration,
    ) -> Self {
        let peers = Peers::new(Mode::Tcp, transport, identity.credential.clone());
        Self { peers, seed, routes: Mutex::default(), io_timeout }
    }

    pub async fn call<T: TryFrom<Reply, Error = Error>>(&self, request: Request) -> Result<T> {
        self.exchange(&request).await?.reply?.try_into()
    }

    pub async fn view(&self) -> Result<PoolView> {
        let view: PoolView = self.call(Request::View).await?;
        self.routes.lock().servers = view.nodes.iter().map(|member| member.metadata).collect();
        Ok(view)
    }

    /// Every request is safe to repeat. After an error, a mutation may or may not have been applied.
    pub async fn exchange(&self, request: &Request) -> Result<Response> {
        let route = if let Request::Namespace(volume, _) = request { Some(*volume) } else { None };
        let head = record::message(request);
        let mut backoff = Backoff::new(self.io_timeout);
        // Reads of the archive are spread over all servers.
        let is_bulk = matches!(request, Request::ReadArchive { .. });
        let mut server = self.routes.lock().preferred.get(&route).copied().filter(|_| !is_bulk);
        loop {
            let attempt = async {
                let address = match server.take() {
                    Some(address) => address,
                    None => self.pick().await.map_err(|error| error.to_string())?,
                };
                let request = millrace_transport::Request { head: head.clone(), ..Default::default() };
                let reply = self
                    .peers
                    .call(
                        Endpoint { address, rdma: false, tls: false },
                        request,
                        if is_bulk { ARCHIVE_TIMEOUT } else { CALL_TIMEOUT },
                    )
                    .await;
                let reply = reply.map_err(|error| {
                    self.routes.lock().servers.retain(|known| *known != address);
                    format!("{address}: {error}")
                })?;
                Ok((address, record::decode::<Response>(&reply.head).map_err(|error| error.to_string())?))
            };
            let trouble = match attempt.await {
                Ok((_, Response { reply: Err(Error::NotOwner(owner)), .. })) => {
                    server = Some(owner);
                    Error::Unavailable(format!("the volume's owner at {owner} does not answer"))
                }
                Ok((_, Response { reply: Err(Error::Unavailable(reason)), .. })) | Err(reason) => {
                    Error::Unavailable(reason)
                }
                // Another server may be serving, or the right metadata may be put back.
                Ok((_, Response { reply: Err(halted @ Error::Halted(_)), .. })) => halted,
                Ok((address, response)) => {
                    self.routes.lock().preferred.insert(route, address);
                    return Ok(response);
                }
            };
            tracing::debug!(%trouble, "retrying a metadata request");
            self.routes.lock().preferred.remove(&route);
            if !backoff.wait().await {
                return Err(trouble);
            }
        }
    }

    /// A random server, which spreads the ownership of volumes too. The seed is asked now and then, in
    /// case every known server answers but none can serve.
    async fn pick(&self) -> io::Result<SocketAddr> {
        let known = fastrand::choice(&self.routes.lock().servers).copied();
        if let Some(address) = known.filter(|_| fastrand::u8(..8) > 0) {
            return Ok(address);
        }
        let seeded = self.seed.resolve().await;
        let found = seeded
            .and_then(|found| fastrand::choice(found).ok_or_else(|| io::Error::other("no server is known")));
        found.or_else(|error| known.ok_or(error))
    }
}
