//! A connection that this process is serving, from its start to its hand-over.

use std::{io, path::Path, sync::Arc, time::Duration};

use millrace_client::fs::{BaselineFolder, FileSystem};
use millrace_dataset::cache::Contents;
use millrace_handover::{connection::Connection, pod_mounts::Subject};
use tokio::sync::RwLock;
use tokio_util::sync::CancellationToken;

use crate::{
    dataset::Dataset,
    kernel::{
        request::{Operation, Request},
        server::{Server, Succession},
        unanswered::Unanswered,
    },
    pods::Pods,
    volume::{
        Volume,
        page_cache::{PageCache, Plugin},
    },
};

/// How long a hand-over waits for the requests in progress, before its flush and again after it.
const FINISH_WITHIN: Duration = Duration::from_millis(2500);

/// What a volume's server needs, besides its connection and its file system.
pub struct Settings {
    pub group: Option<u32>,
    pub pods: Arc<Pods>,
    pub baselines: BaselineFolder,
    pub plugin: Option<Plugin>,
}

pub struct Served {
    server: Arc<Server>,
    /// `None` for a Dataset, which has nothing to flush.
    fs: Option<Arc<FileSystem>>,
    invalidations: Arc<RwLock<()>>,
    leaving: CancellationToken,
}

fn server(connection: &Connection, state: Option<&Path>) -> io::Result<Arc<Server>> {
    state.map_or(Ok(()), std::fs::create_dir_all)?;
    Server::new(connection.device.try_clone()?, &connection.init, state.map(Unanswered::new))
}

impl Served {
    /// Starts serving, or takes over from an earlier server. `state` is a folder that lasts as long as the
    /// connection does; without one there can be no successor.
    pub fn volume(
        connection: &Connection,
        state: Option<&Path>,
        fs: Arc<FileSystem>,
        settings: Settings,
    ) -> io::Result<Self> {
        let Settings { group, pods, baselines, plugin } = settings;
        let server = server(connection, state)?;
        let succession = server.greet::<Volume>()?;
        if matches!(succession, Succession::Failed) {
            fs.note_failed_write(None);
        }
        let invalidations = Arc::new(RwLock::new(()));
        let page_cache = PageCache {
            server: server.clone(),
            plugin,
            pods: pods.clone(),
            in_progress: invalidations.clone(),
        };
        fs.use_page_cache(Arc::new(page_cache), baselines);
        let leaving = CancellationToken::new();
        let volume = Volume { fs: fs.clone(), server: server.clone(), group, pods, leaving: leaving.clone() };
        server.start(Arc::new(volume), succession)?;
        Ok(Self { server, fs: Some(fs), invalidations, leaving })
    }

    pub fn dataset(
        connection: &Connection,
        state: &Path,
        contents: Arc<Contents>,
        subject: &Subject,
    ) -> io::Result<Self> {
        let server = server(connection, Some(state))?;
        server.start(Arc::new(Dataset::new(contents, subject)), server.greet::<Dataset>()?)?;
        Ok(Self { server, fs: None, invalidations: Arc::default(), leaving: CancellationToken::new() })
    }

    /// Returns once the kernel has ended the connection.
    pub async fn ended(&self) {
        self.server.ended.cancelled().await;
    }

    /// A wait for a lock has no end in sight.
    async fn finish_requests(&self) {
        let is_finite =
            |request: Request| !matches!(request.operation, Operation::SetLock { may_wait: true, .. });
        let _ = tokio::time::timeout(FINISH_WITHIN, self.server.await_answers(is_finite)).await;
    }

    /// Stops taking requests, flushes, and leaves whatever is still unanswered to a successor.
    pub async fn hand_over(&self) -> io::Result<()> {
        // They need requests to be read, and this process cannot exit during one.
        std::mem::forget(self.invalidations.write().await);
        self.server.stop_reading().await;
        self.finish_requests().await;
        let Some(fs) = &self.fs else { return self.server.freeze() };
        // They could hold what the flush needs.
        self.leaving.cancel();
        let early = fs.flush_all().await;
        self.finish_requests().await;
        let frozen = self.server.freeze();
        let flushed = early.and(fs.flush_all().await).and(fs.record_cached_files());
        frozen.and(flushed.map_err(io::Error::other))
    }
}
