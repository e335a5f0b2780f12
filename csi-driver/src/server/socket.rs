//! Serving gRPC on a Unix socket that others may delete.

use std::{fs, io, os::unix::fs::MetadataExt, path::Path, time::Duration};

use tokio::{net::UnixListener, sync::Notify};
use tokio_stream::{StreamExt, wrappers::UnixListenerStream};
use tonic::{service::Routes, transport::Server};

use super::authority;

const DELETION_CHECK_INTERVAL: Duration = Duration::from_secs(1);
const RENEW_AFTER: Duration = Duration::from_secs(2);

/// Serves on `path`, making the socket anew if it is deleted or `renew` is notified. It returns only on failure.
pub async fn keep_serving(path: &Path, routes: Routes, renew: &Notify) -> io::Result<()> {
    loop {
        let listener = listen(path)
            .map_err(|error| io::Error::other(format!("cannot listen on {}: {error}", path.display())))?;
        let made = inode_at(path);

        let clients = UnixListenerStream::new(listener).map(|client| authority::relay(client?));
        let serving = Server::builder().add_routes(routes.clone()).serve_with_incoming(clients);
        tokio::select! {
            served = serving => served.map_err(io::Error::other)?,
            () = deletion(path, made) => {
                tracing::warn!(socket = %path.display(), "the socket was deleted; making it again");
            }
            () = renew.notified() => tokio::time::sleep(RENEW_AFTER).await,
        }
    }
}

fn listen(path: &Path) -> io::Result<UnixListener> {
    if let Some(folder) = path.parent() {
        fs::create_dir_all(folder)?;
    }
    let _ = fs::remove_file(path);
    UnixListener::bind(path)
}

fn inode_at(path: &Path) -> Option<u64> {
    fs::metadata(path).map(|socket| socket.ino()).ok()
}

/// Returns once `path` is no longer the inode that was made there.
async fn deletion(path: &Path, made: Option<u64>) {
    while made.is_some() && inode_at(path) == made {
        tokio::time::sleep(DELETION_CHECK_INTERVAL).await;
    }
}
