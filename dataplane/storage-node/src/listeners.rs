//! The ports on which a storage node serves shards.

use std::{net::SocketAddr, path::Path, sync::Arc, time::Duration};

use anyhow::{Context, Result};
use millrace_core::endpoint::Endpoint;
use millrace_metadata::membership::Membership;
use millrace_transport::{
    Listener, Service, Transport,
    peers::Mode,
    rdma::{Rdma, ports},
};

use crate::config::{Config, Hardware};

const RDMA_RETRY_INTERVAL: Duration = Duration::from_secs(5);

/// A node's listeners for shards, and the endpoints that it publishes for them.
pub(crate) struct ShardListeners {
    /// The endpoint on the node's own address.
    pub data: Endpoint,
    /// The endpoints on the storage network, which all have the port of `data`.
    pub rails: Vec<Endpoint>,
    pub listeners: Vec<Listener>,
    pub late: LateRdma,
}

/// The addresses that had no RDMA when the node started, as when a link was down or a driver had yet to load.
pub(crate) struct LateRdma {
    addresses: Vec<SocketAddr>,
    service: Service,
}

impl LateRdma {
    /// Serves each address over RDMA too once it can, and tells the pool. It never returns.
    pub async fn keep_trying(mut self, membership: Arc<Membership>) {
        let mut listeners = Vec::new();
        while !self.addresses.is_empty() {
            tokio::time::sleep(RDMA_RETRY_INTERVAL).await;
            if !ports::all(Path::new("/")).iter().any(ports::Port::is_usable) {
                continue;
            }
            for address in self.addresses.clone() {
                if let Ok(listener) = Rdma.listen(address, self.service.clone()).await {
                    tracing::info!(%address, "now serving RDMA too");
                    listeners.push(listener);
                    self.addresses.retain(|other| *other != address);
                    membership.offer_rdma(address);
                }
            }
        }
        std::future::pending().await
    }
}

impl ShardListeners {
    pub async fn open(hardware: &Hardware, config: &Config, service: Service) -> Result<Self> {
        let tcp = if config.data_tls { &*hardware.tls } else { &*hardware.tcp };
        let mut binder =
            Binder { tcp, is_tls: config.data_tls, service, listeners: Vec::new(), lacking_rdma: Vec::new() };

        // Beside a storage network, the node's own address need not have an RDMA device.
        let has_rails = !config.storage_addresses.is_empty();
        let own_mode =
            if config.transport == Mode::Rdma && has_rails { Mode::Auto } else { config.transport };
        let data = binder.listen(own_mode, config.data_address).await?;

        let mut rails = Vec::new();
        for ip in &config.storage_addresses {
            let address = SocketAddr::new(*ip, data.address.port());
            let rail =
                if address == data.address { data } else { binder.listen(config.transport, address).await? };
            rails.push(rail);
        }
        let late = LateRdma { addresses: binder.lacking_rdma, service: binder.service };
        Ok(Self { data, rails, listeners: binder.listeners, late })
    }
}

/// Opens listeners for one service, and collects them.
struct Binder<'a> {
    tcp: &'a dyn Transport,
    is_tls: bool,
    service: Service,
    listeners: Vec<Listener>,
    lacking_rdma: Vec<SocketAddr>,
}

impl Binder<'_> {
    /// Listens on one address. TCP is served in every mode, since import Jobs have no RDMA device.
    async fn listen(&mut self, mode: Mode, address: SocketAddr) -> Result<Endpoint> {
        let tcp = self.tcp.listen(address, self.service.clone()).await;
        let tcp = tcp.with_context(|| format!("cannot listen on {address}"))?;

        let rdma = Rdma.listen(tcp.address, self.service.clone());
        let rdma = match mode {
            Mode::Tcp => None,
            Mode::Rdma => Some(rdma.await.context("the transport is RDMA, which never falls back")?),
            Mode::Auto => {
                rdma.await.inspect_err(|reason| tracing::info!(%address, %reason, "serving TCP only")).ok()
            }
        };

        if mode == Mode::Auto && rdma.is_none() {
            self.lacking_rdma.push(tcp.address);
        }
        let endpoint = Endpoint { address: tcp.address, rdma: rdma.is_some(), tls: self.is_tls };
        self.listeners.push(tcp);
        self.listeners.extend(rdma);
        Ok(endpoint)
    }
}
