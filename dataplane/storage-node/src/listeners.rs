//! The ports on which a storage node serves shards.

use std::net::SocketAddr;

use anyhow::{Context, Result};
use millrace_core::endpoint::Endpoint;
use millrace_transport::{Listener, Service, Transport, peers::Mode, rdma::Rdma};

use crate::config::{Config, Hardware};

/// A node's listeners for shards, and the endpoints that it publishes for them.
pub(crate) struct ShardListeners {
    /// The endpoint on the node's own address.
    pub data: Endpoint,
    /// The endpoints on the storage network, which all have the port of `data`.
    pub rails: Vec<Endpoint>,
    pub listeners: Vec<Listener>,
}

impl ShardListeners {
    pub async fn open(hardware: &Hardware, config: &Config, service: Service) -> Result<Self> {
        let tcp = if config.data_tls { &*hardware.tls } else { &*hardware.tcp };
        let mut binder = Binder { tcp, is_tls: config.data_tls, service, listeners: Vec::new() };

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
        Ok(Self { data, rails, listeners: binder.listeners })
    }
}

/// Opens listeners for one service, and collects them.
struct Binder<'a> {
    tcp: &'a dyn Transport,
    is_tls: bool,
    service: Service,
    listeners: Vec<Listener>,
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

        let endpoint = Endpoint { address: tcp.address, rdma: rdma.is_some(), tls: self.is_tls };
        self.listeners.push(tcp);
        self.listeners.extend(rdma);
        Ok(endpoint)
    }
}
