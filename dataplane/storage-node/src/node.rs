//! The storage daemon: a target for each drive, a metadata server, and a candidate for manager.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use anyhow::{Context, Result, anyhow};
use millrace_admin::connection::{MetadataClient, Seed};
use millrace_client::{persist::persist, pool::PoolClient};
use millrace_core::{endpoint::Endpoint, ids::PoolId};
use millrace_engine::Engine;
use millrace_metadata::{archive::Archive, catalog::Catalog, membership::Membership, server::Server};
use millrace_protocol::view::NodeReport;
use millrace_transport::{
    Listener, Service, Transport,
    peers::{Mode, Peers},
    rdma::Rdma,
    tcp::Tcp,
};
use tokio::task::JoinSet;

use crate::{
    config::{Config, Hardware},
    drives::{Drives, Watched},
    manager::Manager,
    standby,
};

/// Background work skips what it cannot reach, and comes back to it.
const BACKGROUND_PATIENCE: Duration = Duration::from_secs(10);
const IDENTITY_CHECK_INTERVAL: Duration = Duration::from_secs(2);
/// How long a node that is stopping waits for the backups to have the last changes.
const LAST_LOGGING: Duration = Duration::from_secs(3);

/// Dropping it stops the node as a crash would.
pub struct StorageNode {
    pub metadata_address: SocketAddr,
    pub membership: Arc<Membership>,
    catalog: Catalog,
    pool: PoolId,
    tasks: JoinSet<()>,
    _listeners: Vec<Listener>,
}

impl StorageNode {
    /// Returns once the node is serving. It waits for as long as the engine is unavailable, or the pool is halted.
    pub async fn start(config: Config, engine: Arc<dyn Engine>) -> Result<Self> {
        let tcp = Arc::new(Tcp::default());
        let tls = Arc::new(Tcp::tls_server(&config.keys)?);
        Self::start_on(Hardware { tcp, tls, drives: Vec::new() }, config, engine).await
    }

    pub async fn start_on(hardware: Hardware, config: Config, engine: Arc<dyn Engine>) -> Result<Self> {
        let catalog = Catalog { engine };
        loop {
            let pool = standby::await_pool(&catalog, &hardware, &config).await?;
            tokio::select! {
                biased;
                node = Self::serve(hardware.clone(), config.clone(), catalog.clone(), pool) => return node,
                reason = orphaned(&catalog, pool) => tracing::warn!("starting afresh: {reason}"),
            }
            tokio::time::sleep(IDENTITY_CHECK_INTERVAL).await;
        }
    }

    async fn serve(hardware: Hardware, config: Config, catalog: Catalog, pool: PoolId) -> Result<Self> {
        let Config {
            node,
            domain,
            sources,
            data_address,
            storage_addresses,
            metadata_address,
            transport,
            data_tls,
            timing,
            keys,
            archive,
            known_pool: _,
        } = config;
        let targets = Arc::new(millrace_target::server::Server::default());
        let service = Service::new(keys.cluster_key.clone(), targets.clone());
        let mut listeners = Vec::new();
        // Beside a storage network, the node's own address need not have an RDMA device.
        let own_mode =
            if transport == Mode::Rdma && !storage_addresses.is_empty() { Mode::Auto } else { transport };
        let tcp = (if data_tls { &*hardware.tls } else { &*hardware.tcp }, data_tls);
        let data = listen(tcp, own_mode, data_address, &service, &mut listeners).await?;
        let mut rails = Vec::new();
        for ip in storage_addresses {
            let address = SocketAddr::new(ip, data.address.port());
            rails.push(match address == data.address {
                true => data,
                false => listen(tcp, transport, address, &service, &mut listeners).await?,
            });
        }

        let member = NodeReport {
            node: node.clone(),
            metadata: metadata_address,
            data,
            drives: Vec::new(),
            rails,
            archive: None,
        };
        let membership = Arc::new(Membership::new(catalog.engine.clone(), member));
        let server =
            Server::new(catalog.clone(), membership.clone(), timing.session_timeout, timing.trash_retention);
        if let Some(store) = archive {
            server.archive.get_or_init(|| Archive { store, pool });
        }
        let metadata = server
            .listen(&*hardware.tls, metadata_address, Service::new(keys.cluster_key.clone(), server.clone()))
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
            timing,
            client: Default::default(),
            states: Default::default(),
        };
        let drives = Arc::new(drives);
        let mut watched = Watched::default();
        for (path, opened) in hardware.drives {
            if let Ok(usage) = opened.drive.probe().await {
                persist("admit a drive", async || {
                    drives.serve(&mut watched, path.clone(), opened.clone(), usage).await
                })
                .await?;
            }
        }
        persist("admit drives", async || drives.scan(&mut watched).await).await?;
        persist("join the pool", async || Ok(membership.renew().await?)).await?;
        let mut tasks = JoinSet::new();
        tasks.spawn(membership.clone().keep());
        tasks.spawn(drives.clone().keep_scanning(watched));
        if let Some(archive) = server.archive.get() {
            tasks.spawn(crate::archive::archiver::keep_checking(
                archive.clone(),
                catalog.clone(),
                membership.clone(),
            ));
        }

        let seed = Seed::Addresses(vec![metadata_address]);
        let identity = keys.identity();
        let client = persist("read the pool map", async || {
            let metadata =
                MetadataClient::over(hardware.tls.clone(), seed.clone(), &identity, BACKGROUND_PATIENCE);
            Ok(PoolClient::over(
                metadata,
                Peers::new(transport, hardware.tcp.clone(), identity.credential.clone())
                    .with_tls(hardware.tls.clone()),
                true,
            )
            .await?)
        })
        .await?;
        let _ = drives.client.set(client.clone());
        tasks.spawn(
            Manager {
                catalog: catalog.clone(),
                membership: membership.clone(),
                server,
                pool: client,
                timing,
                pool_id: pool,
            }
            .run(),
        );
        tracing::info!(pool = %pool.uuid, data = %data.address, rdma = data.rdma, metadata = %metadata_address, "serving");
        Ok(Self {
            metadata_address,
            membership,
            catalog,
            pool,
            tasks,
            _listeners: listeners.into_iter().chain([metadata]).collect(),
        })
    }

    /// Returns if the pool is halted, or its engine is emptied, restored or put back to an old copy. The node must then
    /// stop, and start afresh.
    pub async fn orphaned(&self) -> anyhow::Error {
        orphaned(&self.catalog, self.pool).await
    }

    /// Hands this node's volumes on at once, rather than when its lease runs out.
    pub async fn stop(mut self) {
        let _ = tokio::time::timeout(LAST_LOGGING, self.catalog.await_backups(self.pool)).await;
        self.tasks.shutdown().await;
        if let Err(error) = self.membership.leave().await {
            tracing::warn!(%error, "the node's lease is left to run out");
        }
    }
}

async fn orphaned(catalog: &Catalog, pool: PoolId) -> anyhow::Error {
    let mut epoch = 0;
    loop {
        tokio::time::sleep(IDENTITY_CHECK_INTERVAL).await;
        match catalog.find_map().await {
            Ok(Some(map)) if map.pool == pool && map.epoch >= epoch => epoch = map.epoch,
            Ok(_) => {
                let halt = catalog.halted().await.ok().flatten();
                let cause =
                    halt.map_or("the metadata no longer holds it as it was".into(), |halt| halt.cause);
                return anyhow!("the pool {} has stopped, and its drives are untouched: {cause}", pool.uuid);
            }
            Err(_) => {}
        }
    }
}

/// TCP is always served: import Jobs have no RDMA device.
async fn listen(
    (tcp, tls): (&dyn Transport, bool),
    mode: Mode,
    address: SocketAddr,
    service: &Service,
    listeners: &mut Vec<Listener>,
) -> Result<Endpoint> {
    let tcp =
        tcp.listen(address, service.clone()).await.with_context(|| format!("cannot listen on {address}"))?;
    let rdma = Rdma.listen(tcp.address, service.clone());
    let rdma = match mode {
        Mode::Tcp => None,
        Mode::Rdma => Some(rdma.await.context("the transport is RDMA, which never falls back")?),
        Mode::Auto => {
            rdma.await.inspect_err(|reason| tracing::info!(%address, %reason, "serving TCP only")).ok()
        }
    };
    let endpoint = Endpoint { address: tcp.address, rdma: rdma.is_some(), tls };
    listeners.extend([tcp].into_iter().chain(rdma));
    Ok(endpoint)
}
