//! A connection that this process is serving, from its start to its hand-over.

use std::{io, path::Path, sync::Arc, time::Duration};

use millrace_client::fs::{BaselineFolder, FileSystem};
use millrace_core::ids::InodeId;
use millrace_dataset::cache::Contents;
use millrace_handover::{connection::Connection, pod_mounts::Subject};
use tokio::sync::RwLock;
use tokio_util::sync::CancellationToken;

use crate::{
    dataset::DatasetHandler,
    kernel::server::{Server, Succession},
    native::Native,
    page_cache::{PageCache, PluginAddress},
    pods::Pods,
    top::Top,
    volume::{Snapshots, VolumeHandler},
};

/// How long a hand-over waits for the requests in progress, before its flush and again after it.
const FINISH_WITHIN: Duration = Duration::from_millis(2500);

/// What a volume's server needs, besides its connection and its file system.
pub struct VolumeSettings {
    /// The group that every file appears to belong to: the pods' `fsGroup`.
    pub group: Option<u32>,
    /// The folder that is the mount's root.
    pub top: InodeId,
    pub pods: Arc<Pods>,
    pub baselines: BaselineFolder,
    /// The CSI plugin that drops cached pages for this server, if there is one.
    pub plugin: Option<PluginAddress>,
}

pub struct ServedConnection {
    server: Arc<Server>,
    /// `None` for a Dataset, which has nothing to flush.
    volume: Option<ServedVolume>,
}

/// What the hand-over of a volume's connection must stop and flush.
struct ServedVolume {
    fs: Arc<FileSystem>,
    native: Arc<Native>,
    /// See [`PageCache::invalidating`].
    invalidating: Arc<RwLock<()>>,
    /// See [`VolumeHandler::leaving`].
    leaving: CancellationToken,
}

impl ServedConnection {
    /// Starts serving a volume, or takes over from an earlier server. `journal` is a folder that lasts as long as the
    /// connection does. Without one there can be no successor.
    pub fn volume(
        connection: &Connection,
        journal: Option<&Path>,
        fs: Arc<FileSystem>,
        settings: VolumeSettings,
    ) -> io::Result<Self> {
        let VolumeSettings { group, top, pods, baselines, plugin } = settings;
        let top = Top(top);
        let snapshots = Snapshots::new(fs.clone(), journal)?;
        let server = Server::new(connection, journal)?;
        let succession = server.take_over::<VolumeHandler>()?;
        if matches!(succession, Succession::RequestsFailed) {
            fs.note_failed_write(None);
        }

        let invalidating = Arc::new(RwLock::new(()));
        let page_cache = Arc::new(PageCache {
            server: server.clone(),
            plugin,
            pods: pods.clone(),
            top,
            invalidating: invalidating.clone(),
        });
        fs.use_page_cache(page_cache.clone(), baselines);

        let leaving = CancellationToken::new();
        let native = Native::new(fs.clone());
        let handler = VolumeHandler {
            fs: fs.clone(),
            server: server.clone(),
            page_cache,
            group,
            top,
            snapshots,
            pods,
            native: native.clone(),
            leaving: leaving.clone(),
        };
        server.start(Arc::new(handler), succession)?;
        Ok(Self { server, volume: Some(ServedVolume { fs, native, invalidating, leaving }) })
    }

    /// Starts serving a Dataset's revision, or takes over from an earlier server.
    pub fn dataset(
        connection: &Connection,
        journal: &Path,
        contents: Arc<Contents>,
        subject: &Subject,
    ) -> io::Result<Self> {
        let server = Server::new(connection, Some(journal))?;
        let handler = DatasetHandler::new(contents, subject);
        let succession = server.take_over::<DatasetHandler>()?;
        server.start(Arc::new(handler), succession)?;
        Ok(Self { server, volume: None })
    }

    /// Returns once the kernel has ended the connection.
    pub async fn ended(&self) {
        self.server.ended().await;
        if let Some(volume) = &self.volume {
            volume.native.stop().await;
        }
    }

    /// Stops taking requests, flushes, and leaves whatever is still unanswered to a successor.
    pub async fn hand_over(&self) -> io::Result<()> {
        match &self.volume {
            Some(volume) => self.hand_over_volume(volume).await,
            None => {
                self.server.stop_reading().await;
                self.finish_requests().await;
                self.server.freeze()
            }
        }
    }

    /// Takes every step even if an earlier one has failed.
    async fn hand_over_volume(&self, volume: &ServedVolume) -> io::Result<()> {
        // A request that is frozen while it waits for its team's turn would keep the last flush waiting too.
        volume.fs.pool().stop_yielding();
        // An invalidation needs requests to be read, and this process cannot exit during one. So wait for those in
        // progress, and let no more begin.
        std::mem::forget(volume.invalidating.write().await);
        self.server.stop_reading().await;
        self.finish_requests().await;

        // Writes that are still waiting could have what the flush needs.
        volume.leaving.cancel();
        volume.native.stop().await;
        let first_flush = volume.fs.flush_all().await;
        self.finish_requests().await;

        let frozen = self.server.freeze();
        let last_flush = volume.fs.flush_all().await;
        let recorded = volume.fs.record_cached_files();

        frozen?;
        first_flush.and(last_flush).and(recorded).map_err(io::Error::other)
    }

    /// Gives the requests in progress a while to finish, except waits for locks, which have no end in sight.
    async fn finish_requests(&self) {
        let answered = self.server.await_answers(|request| !request.is_lock_wait());
        let _ = tokio::time::timeout(FINISH_WITHIN, answered).await;
    }
}
