//! `millrace volume purge`: deletes an entry of the trash for good.

use anyhow::Result;
use clap::Args;
use millrace_client::pool::DEFAULT_IO_TIMEOUT;

use super::entry::Entry;
use crate::output::print;

#[derive(Args)]
pub struct Purge {
    #[command(flatten)]
    entry: Entry,
}

impl Purge {
    pub async fn run(self) -> Result<()> {
        let selector = self.entry.selector();
        if let Some(cluster) = self.entry.location.cluster_to_change().await? {
            return millrace_plugin::volumes::purge(&cluster, selector).await;
        }

        let pool = self.entry.location.connect(DEFAULT_IO_TIMEOUT).await?;
        let found = selector.find(&pool.metadata).await?;
        pool.metadata.purge_volume(found.id).await?;
        print(&format!("{} is deleted for good\n", found.status.name))
    }
}
