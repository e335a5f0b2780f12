//! A session with a Dataset's volume.

use std::sync::Arc;

use millrace_client::{
    error::Error,
    fs::{FileSystem, Options},
    pool::PoolClient,
};
use millrace_core::ids::VolumeId;
use millrace_protocol::inode::cookie;

/// A session, which its directories and files share. It ends, in the background, when the last of those is dropped.
pub struct Session {
    pub fs: Arc<FileSystem>,
    /// How the names of this client's drafts begin. Its later sessions have the same prefix, and so can remove them.
    pub draft_prefix: String,
}

impl Session {
    /// Begins a session, which ends any other of the same `client`.
    pub async fn begin(pool: &Arc<PoolClient>, volume: VolumeId, client: String) -> Result<Self, Error> {
        let draft_prefix = format!("draft-{:016x}-", cookie(client.as_bytes()));
        let fs = FileSystem::mount(pool.clone(), volume, Options { client, journal: None }).await?;
        Ok(Self { fs, draft_prefix })
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let fs = self.fs.clone();
        in_background(async move {
            let _ = fs.unmount().await;
        });
    }
}

/// Spawns clean-up from a `drop`. With no runtime the work is skipped, and the session is left to expire.
pub fn in_background(work: impl Future<Output = ()> + Send + 'static) {
    if let Ok(runtime) = tokio::runtime::Handle::try_current() {
        runtime.spawn(work);
    }
}

/// Turns the one failure that a caller expects into `None`.
pub fn none_if<T>(errno: i32, outcome: Result<T, Error>) -> Result<Option<T>, Error> {
    match outcome {
        Ok(value) => Ok(Some(value)),
        Err(error) if error.errno() == errno => Ok(None),
        Err(error) => Err(error),
    }
}
