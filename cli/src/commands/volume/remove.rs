//! `millrace volume remove`: moves a volume or a snapshot to the trash.

use anyhow::{Result, ensure};
use clap::Args;
use millrace_admin::volumes;
use millrace_client::pool::DEFAULT_IO_TIMEOUT;
use millrace_local::DEFAULT_VOLUME;

use crate::{options::location::Location, output::note_trashed};

#[derive(Args)]
pub struct Remove {
    /// As `millrace volumes` names it
    name: String,
    /// How the plugin tells a storage pod, which cannot ask Kubernetes, that nothing there refers to the volume
    #[arg(long, hide = true, conflicts_with = "state")]
    unclaimed: bool,
    #[command(flatten)]
    location: Location,
}

impl Remove {
    pub async fn run(self) -> Result<()> {
        let Self { name, unclaimed, location } = self;
        if let Some(cluster) = location.cluster_to_change().await? {
            return millrace_plugin::volumes::remove(&cluster, &name).await;
        }

        let pool = location.connect(DEFAULT_IO_TIMEOUT).await?;
        let volume = volumes::find(&pool.metadata, &name).await?;
        if location.is_local() {
            ensure!(!volume.spec.is_dataset, "{name} is a Dataset's: remove the Dataset");
            ensure!(name != DEFAULT_VOLUME, "the pool itself has {name} mounted: delete its files instead");
        } else {
            ensure!(
                !volume.is_snapshot() || !volumes::is_from_kubernetes(&name),
                "Kubernetes made {name}: delete its Snapshot or its VolumeSnapshot"
            );
            ensure!(
                unclaimed,
                "a pod cannot tell whether {name} is claimed: use `kubectl millrace volume remove`"
            );
        }
        pool.metadata.delete_volume(volume.id).await?;
        note_trashed(&name);
        Ok(())
    }
}
