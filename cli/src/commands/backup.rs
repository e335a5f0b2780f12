//! `millrace backup`: backs up the metadata onto the drives now.

use anyhow::Result;
use clap::Args;
use millrace_admin::backup::back_up;

use crate::{
    options::location::{Location, MAINTENANCE_TIMEOUT},
    output::print,
};

#[derive(Args)]
pub struct Backup {
    #[command(flatten)]
    location: Location,
}

impl Backup {
    pub async fn run(self) -> Result<()> {
        if self.location.is_remote() {
            return self.location.cluster().await?.forward("backup", &[]).await;
        }
        let pool = self.location.connect(MAINTENANCE_TIMEOUT).await?;
        let view = back_up(&pool.metadata, async || pool.refresh().await).await?;
        print(&format!("metadata is backed up on {} drives\n", view.backup_drives().len()))
    }
}
