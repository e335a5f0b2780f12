//! `millrace mount`: mounts a volume of a running local pool, as another client.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use millrace_local::DEFAULT_VOLUME;
use tokio_util::sync::CancellationToken;

use crate::options::{mount::MountOptions, values};

#[derive(Args)]
pub struct Mount {
    #[command(flatten)]
    pub client: MountOptions,
    /// Where to mount
    #[arg(value_name = "MNT")]
    mount: PathBuf,
    /// The volume, which is made if it does not exist
    #[arg(long, value_name = "NAME", default_value = DEFAULT_VOLUME, value_parser = values::volume_name)]
    volume: String,
}

impl Mount {
    pub async fn run(self, stop: CancellationToken) -> Result<()> {
        // A folder with no pool is refused before the mount point is touched.
        self.client.state_dir().protection()?;
        let mount_point = self.client.prepare(&self.mount).await?;
        mount_point.serve(&self.volume, self.client.transport, stop).await
    }
}
