//! Serving the CSI services on Unix sockets.

use std::{
    io,
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use csi_proto::{
    registration::registration_server::RegistrationServer,
    v1::{controller_server::ControllerServer, identity_server::IdentityServer, node_server::NodeServer},
};
use tokio::{net::UnixListener, sync::Notify};
use tokio_stream::{StreamExt, wrappers::UnixListenerStream};
use tonic::{service::Routes, transport::Server};

use crate::{
    DRIVER_NAME,
    controller::Controller,
    identity::Identity,
    node::{Node, connections::Connections, mounting::Mounter, registration::Registration},
};

const SYNC_INTERVAL: Duration = Duration::from_millis(200);
const SOCKET_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// Serves on `path`, making the socket anew if it is deleted or `renew` is notified.
async fn keep_serving(path: &Path, routes: Routes, renew: &Notify) -> io::Result<()> {
    let named = |error: io::Error| io::Error::other(format!("cannot listen on {}: {error}", path.display()));
    loop {
        path.parent().map_or(Ok(()), std::fs::create_dir_all).map_err(named)?;
        let _ = std::fs::remove_file(path);
        let listener = UnixListenerStream::new(UnixListener::bind(path).map_err(named)?)
            .map(|client| crate::authority::relay(client?));
        let identity = || std::fs::metadata(path).map(|socket| socket.ino()).ok();
        let made = identity();
        let deleted = async {
            while made.is_some() && identity() == made {
                tokio::time::sleep(SOCKET_CHECK_INTERVAL).await;
            }
        };
        tokio::select! {
            served = Server::builder().add_routes(routes.clone()).serve_with_incoming(listener) => served.map_err(io::Error::other)?,
            () = deleted => tracing::warn!(socket = %path.display(), "the socket was deleted; making it again"),
            () = renew.notified() => tokio::time::sleep(2 * SOCKET_CHECK_INTERVAL).await,
        }
    }
}

/// For the upstream sidecars. It returns only on failure.
pub async fn serve_controller(socket: &Path, controller: Controller) -> io::Result<()> {
    keep_serving(
        socket,
        Routes::new(IdentityServer::new(Identity)).add_service(ControllerServer::new(controller)),
        &Notify::new(),
    )
    .await
}

pub struct NodeConfig {
    pub node: String,
    /// The same path for this process as for the kubelet.
    pub kubelet_dir: PathBuf,
    /// Holds a folder for each cluster's client daemon.
    pub run_dir: PathBuf,
}

/// Serves until `stop` completes and the client daemons hold every mount.
pub async fn serve_node(
    NodeConfig { node, kubelet_dir, run_dir }: NodeConfig,
    stop: impl Future<Output = ()>,
) -> io::Result<()> {
    let socket = kubelet_dir.join("plugins").join(DRIVER_NAME).join("csi.sock");
    let registry_socket = kubelet_dir.join("plugins_registry").join(format!("{DRIVER_NAME}-reg.sock"));
    let connections = Arc::new(Connections::new(run_dir));
    let sync = async |leaving| {
        let connections = connections.clone();
        tokio::task::spawn_blocking(move || connections.sync(leaving)).await
    };
    // An earlier plugin's connections come first: until then, the daemon holds the only copies.
    sync(false).await?;

    let mounter = Arc::new(Mounter::new(connections.clone()));
    let node = Node { id: node, connections: connections.clone(), mounter, busy: Arc::default() };
    let refused = Arc::new(Notify::new());
    let never = Notify::new();
    let registration = Registration { endpoint: socket.display().to_string(), refused: refused.clone() };
    let syncing = async {
        while sync(false).await.is_ok() {
            tokio::time::sleep(SYNC_INTERVAL).await;
        }
    };
    tokio::select! {
        biased;
        failed = keep_serving(&socket, Routes::new(IdentityServer::new(Identity)).add_service(NodeServer::new(node)), &never) => failed?,
        failed = keep_serving(&registry_socket, Routes::new(RegistrationServer::new(registration)), &refused) => failed?,
        () = syncing => {}
        () = stop => {}
    }
    let _ = std::fs::remove_file(registry_socket);
    tracing::info!("stopping once the client daemons hold every mount");
    while !sync(true).await? {
        tokio::time::sleep(SYNC_INTERVAL).await;
    }
    Ok(())
}
