//! Running the CSI services on Unix sockets: the Controller service in the operator, and the plugin on each node.

mod authority;
mod identity;
mod registration;
mod socket;

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use csi_proto::{
    registration::registration_server::RegistrationServer,
    v1::{controller_server::ControllerServer, identity_server::IdentityServer, node_server::NodeServer},
};
use tokio::sync::Notify;
use tonic::service::Routes;

use self::{identity::Identity, registration::Registration, socket::keep_serving};
use crate::{
    DRIVER_NAME,
    controller::Controller,
    node::{Connections, Node, RunDir, Syncer},
};

/// Serves the Controller service to the upstream sidecars. It returns only on failure.
pub async fn serve_controller(socket: &Path, controller: Controller) -> io::Result<()> {
    let routes = Routes::new(IdentityServer::new(Identity)).add_service(ControllerServer::new(controller));
    let never_renew = Notify::new();
    keep_serving(socket, routes, &never_renew).await
}

pub struct NodeConfig {
    /// The node's name in Kubernetes.
    pub node: String,
    /// The kubelet's folder, which must have the same path for this process as for the kubelet.
    pub kubelet_dir: PathBuf,
    /// The node's run directory, which has a folder for each cluster's client daemon.
    pub run_dir: PathBuf,
}

/// Runs the CSI plugin until `stop` completes and the client daemons have every connection.
pub async fn serve_node(config: NodeConfig, stop: impl Future<Output = ()>) -> io::Result<()> {
    let NodeConfig { node, kubelet_dir, run_dir } = config;
    let csi_socket = kubelet_dir.join("plugins").join(DRIVER_NAME).join("csi.sock");
    let registry_socket = kubelet_dir.join("plugins_registry").join(format!("{DRIVER_NAME}-reg.sock"));

    // An earlier plugin's connections come first: until they are fetched, the daemons have the only copies.
    let run_dir = RunDir::new(run_dir);
    let connections = Arc::new(Connections::new(run_dir.clone()));
    let syncer = Syncer::new(run_dir.clone(), connections.clone());
    syncer.sync_once().await?;

    let node = Node::new(node, run_dir, connections);
    let csi_routes = Routes::new(IdentityServer::new(Identity)).add_service(NodeServer::new(node));
    let refused = Arc::new(Notify::new());
    let registration = Registration { endpoint: csi_socket.display().to_string(), refused: refused.clone() };
    let registry_routes = Routes::new(RegistrationServer::new(registration));
    let never_renew = Notify::new();
    tokio::select! {
        // The CSI socket must be there before the kubelet finds the other.
        biased;
        failed = keep_serving(&csi_socket, csi_routes, &never_renew) => failed?,
        failed = keep_serving(&registry_socket, registry_routes, &refused) => failed?,
        () = syncer.keep_in_sync() => {}
        () = stop => {}
    }

    let _ = std::fs::remove_file(registry_socket);
    tracing::info!("stopping once the client daemons have every mount");
    Ok(syncer.hand_over().await?)
}
