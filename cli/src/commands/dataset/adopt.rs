//! `millrace dataset adopt`: gives a Dataset the revisions of one whose object has gone.

use anyhow::{Result, ensure};
use clap::Args;
use millrace_admin::volumes;
use millrace_client::pool::DEFAULT_IO_TIMEOUT;
use millrace_plugin::volumes::DATASET_VOLUME_PREFIX;

use crate::{options::location::Location, output::print};

#[derive(Args)]
pub struct Adopt {
    /// The Dataset with no object, as `millrace datasets` lists it
    volume: String,
    /// The Dataset that is to have it, which must not have imported anything
    #[arg(value_name = "NAMESPACE/NAME")]
    dataset: String,
    #[command(flatten)]
    location: Location,
}

impl Adopt {
    pub async fn run(self) -> Result<()> {
        let Self { volume, dataset, location } = self;
        ensure!(!location.is_local(), "a local pool's Datasets go by their names, and need no adopting");
        if let Some(cluster) = location.cluster_to_change().await? {
            return millrace_plugin::volumes::adopt(&cluster, &volume, &dataset).await;
        }

        // The plugin gives a storage pod the name of the Dataset's volume.
        ensure!(
            dataset.starts_with(DATASET_VOLUME_PREFIX),
            "a pod cannot look Datasets up: use `kubectl millrace dataset adopt`"
        );
        let pool = location.connect(DEFAULT_IO_TIMEOUT).await?;
        let orphan = volumes::find(&pool.metadata, &volume).await?;
        pool.metadata.adopt_dataset(orphan.id, dataset).await?;
        print(&format!("{volume} is adopted, with {} revisions\n", orphan.dataset.revisions.len()))
    }
}
