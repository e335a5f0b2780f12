//! `millrace restore`: brings a pool back from the backups on its drives.

use anyhow::{Context, Result};
use clap::Args;
use millrace_core::clock::unix_seconds;
use millrace_metadata::catalog::Catalog;
use millrace_storage_node::restore;

use crate::{
    options::{engine::EngineChoice, location::Location, pod},
    output::print,
};

#[derive(Args)]
pub struct Restore {
    #[command(flatten)]
    location: Location,
    /// In Kubernetes: the pool's UUID, as the StorageCluster's Ready condition or status.poolId gives it
    #[arg(long, value_name = "UUID", conflicts_with = "state", value_parser = restore::parse_pool)]
    pool: Option<uuid::Uuid>,
    /// Go on even if more drives are absent than parity covers. Changes that only they have are then lost
    #[arg(long, help_heading = None)]
    incomplete: bool,
    #[command(flatten, next_help_heading = "Set for you in a storage pod")]
    engine: EngineChoice,
}

impl Restore {
    fn pool(&self) -> Result<uuid::Uuid> {
        self.pool.context(
            "give --state DIR for a local pool, or --pool UUID, which is status.poolId of the StorageCluster",
        )
    }

    async fn in_cluster(&self) -> Result<()> {
        let pool = self.pool()?.to_string();
        let mut arguments = vec!["--pool", &pool];
        if self.incomplete {
            arguments.push("--incomplete");
        }
        self.location.cluster().await?.forward("restore", &arguments).await
    }

    pub async fn run(self) -> Result<()> {
        if self.location.is_remote() {
            return self.in_cluster().await;
        }
        let cut = match self.location.state_dir() {
            Some(state) => state.restore(self.incomplete).await?,
            None => {
                let catalog = Catalog::new(self.engine.connect(&pod::keys()?).await?);
                restore::direct(&catalog, self.pool()?, self.incomplete, |step| eprintln!("{step}")).await?
            }
        };
        let age_s = unix_seconds().saturating_sub(cut.unix_s);
        print(&format!(
            "restored metadata up to its last logged change, {age_s} s ago; once the pool runs, check it \
             with `millrace fsck`\n"
        ))
    }
}
