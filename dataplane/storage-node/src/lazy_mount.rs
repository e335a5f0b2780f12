//! A mount for background work, which is made only when the work needs it.
//!
//! A second session costs a volume's only client its kernel cache, so there is none until there is a file to change.

use std::sync::Arc;

use anyhow::Result;
use millrace_client::{
    fs::{FileSystem, Options},
    pool::PoolClient,
};
use millrace_core::ids::VolumeId;

/// A mount of at most one volume at a time. Its user must call [`Self::unmount`] when it is done.
pub(crate) struct LazyMount {
    client: Arc<PoolClient>,
    /// The client's name, as the volume's owner sees it.
    name: &'static str,
    mounted: Option<Mounted>,
}

struct Mounted {
    volume: VolumeId,
    fs: Arc<FileSystem>,
}

impl LazyMount {
    pub fn new(client: &Arc<PoolClient>, name: &'static str) -> Self {
        Self { client: client.clone(), name, mounted: None }
    }

    pub fn is_mounted(&self) -> bool {
        self.mounted.is_some()
    }

    /// The volume's file system. If another volume is mounted, it is unmounted first.
    pub async fn mount(&mut self, volume: VolumeId) -> Result<Arc<FileSystem>> {
        if let Some(mounted) = &self.mounted
            && mounted.volume == volume
        {
            return Ok(mounted.fs.clone());
        }
        self.unmount().await;

        let options = Options { client: self.name.into(), journal: None };
        let fs = FileSystem::mount(self.client.clone(), volume, options).await?;
        self.mounted = Some(Mounted { volume, fs: fs.clone() });
        Ok(fs)
    }

    /// Ends the session, if there is one, which lets the sweeps find whatever it wrote and did not commit.
    pub async fn unmount(&mut self) {
        if let Some(Mounted { fs, .. }) = self.mounted.take() {
            let _ = fs.unmount().await;
        }
    }
}
