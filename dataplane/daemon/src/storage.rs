//! The storage daemon: a target for each drive, a metadata server, and a candidate for manager.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use millrace_client::{metadata::Seed, pool::Pool};
use millrace_meta::{catalog::Catalog, engine::Engine, membership::Membership, server::Server, view::Member};
use millrace_transport::{
    Listener, Service, Transport,
    keys::Keys,
    peers::{Endpoint, Mode},
    rdma::Rdma,
    tcp::Tcp,
};
use tokio::task::JoinSet;

use crate::{
    drives::{Domain, Drives, Sources, Watched},
    manager::Manager,
};

/// The manager skips what it cannot reach, and comes back to it.
const MANAGER_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub struct Config {
    pub node: String,
    pub domain: Domain,
    pub sources: Sources,
    /// A port of zero takes any free one.
    pub data_address: SocketAddr,
    pub metadata_address: SocketAddr,
    pub transport: Mode,
    pub session_timeout: Duration,
    pub keys: Keys,
}

/// Dropping it stops the node as a crash would.
pub struct StorageNode {
    pub metadata_address: SocketAddr,
    pub membership: Arc<Membership>,
    tasks: JoinSet<()>,
    _listeners: Vec<Listener>,
}

impl StorageNode {
    /// Returns once the node is serving. It waits for as long as the engine is unavailable.
    pub async fn start(config: Config, engine: Arc<dyn Engine>) -> Result<Self> {
        let Config {
            node,
            domain,
            sources,
            data_address,
            metadata_address,
            transport,
            session_timeout,
            keys,
        } = config;
        let catalog = Catalog { engine: engine.clone() };
        let pool = persist("open the pool", async || Ok(catalog.open_pool().await?)).await?;

        let targets = Arc::new(millrace_target::server::Server::default());
        let service = Service::new(keys.cluster_key.clone(), targets.clone());
        // TCP is always served: import Jobs have no RDMA device.
        let tcp = Tcp::default()
            .listen(data_address, service.clone())
            .await
            .with_context(|| format!("cannot listen on {data_address}"))?;
        let rdma = match transport {
            Mode::Tcp => None,
            Mode::Rdma => Some(
                Rdma.listen(tcp.address, service)
                    .await
                    .context("the transport is RDMA, which never falls back")?,
            ),
            Mode::Auto => Rdma
                .listen(tcp.address, service)
                .await
                .inspect_err(|reason| tracing::info!(%reason, "serving TCP only"))
                .ok(),
        };
        let data = Endpoint { address: tcp.address, rdma: rdma.is_some() };

        let member = Member { node: node.clone(), metadata: metadata_address, data, drives: Vec::new() };
        let membership = Arc::new(Membership::new(engine, member));
        let server = Server::new(catalog.clone(), membership.clone(), session_timeout);
        let metadata = server
            .listen(metadata_address, &keys, server.clone())
            .await
            .with_context(|| format!("cannot listen on {metadata_address}"))?;
        let metadata_address = metadata.address;

        // Drives first: clients take a drive that a live node does not list for lost.
        let drives = Drives {
            sources,
            node,
            domain,
            pool,
            catalog: catalog.clone(),
            server: targets,
            membership: membership.clone(),
            states: Default::default(),
        };
        let (drives, mut watched) = (Arc::new(drives), Watched::default());
        persist("admit drives", async || drives.scan(&mut watched).await).await?;
        persist("join the pool", async || Ok(membership.renew().await?)).await?;
        let mut tasks = JoinSet::new();
        tasks.spawn(membership.clone().keep());
        tasks.spawn(drives.keep_scanning(watched));

        let (seed, identity) = (Seed::Name(metadata_address.to_string()), keys.identity());
        let client = persist("read the pool map", async || {
            Ok(Pool::connect(seed.clone(), &identity, transport, MANAGER_PATIENCE).await?)
        })
        .await?;
        tasks.spawn(
            Manager {
                catalog,
                membership: membership.clone(),
                server,
                pool: client,
                removing: Default::default(),
            }
            .run(),
        );
        tracing::info!(pool = %pool.uuid, data = %data.address, rdma = data.rdma, metadata = %metadata_address, "serving");
        Ok(Self {
            metadata_address,
            membership,
            tasks,
            _listeners: [tcp, metadata].into_iter().chain(rdma).collect(),
        })
    }

    /// Hands this node's volumes on at once, rather than when its lease runs out.
    pub async fn stop(mut self) {
        self.tasks.shutdown().await;
        if let Err(error) = self.membership.leave().await {
            tracing::warn!(%error, "the node's lease is left to run out");
        }
    }
}

/// Repeats a step for as long as it fails for want of metadata.
pub(crate) async fn persist<T>(what: &str, mut step: impl AsyncFnMut() -> Result<T>) -> Result<T> {
    use millrace_client::error::Error as ClientError;
    use millrace_meta::error::Error::Unavailable;
    loop {
        let error = match step().await {
            Ok(done) => return Ok(done),
            Err(error) => error,
        };
        if !matches!(error.downcast_ref(), Some(Unavailable(_)))
            && !matches!(error.downcast_ref(), Some(ClientError::Metadata(Unavailable(_))))
        {
            return Err(error.context(format!("cannot {what}")));
        }
        tracing::warn!(%error, "waiting to {what}");
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}
