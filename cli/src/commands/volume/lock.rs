//! `millrace volume lock`: keeps a snapshot from being removed before a time.

use anyhow::{Result, ensure};
use clap::Args;
use millrace_admin::volumes;
use millrace_client::pool::DEFAULT_IO_TIMEOUT;
use millrace_core::clock::{date, unix_seconds};

use crate::{options::location::Location, output::print};

#[derive(Args)]
pub struct Lock {
    /// As `millrace volumes` names it
    snapshot: String,
    /// A time such as 2030-01-31T00:00:00Z
    #[arg(long, value_name = "TIME")]
    until: jiff::Timestamp,
    #[command(flatten)]
    location: Location,
}

impl Lock {
    pub async fn run(self) -> Result<()> {
        let Self { snapshot, until, location } = self;
        if let Some(cluster) = location.cluster_to_change().await? {
            return cluster.forward("volume", &["lock", &format!("--until={until}"), "--", &snapshot]).await;
        }
        let until_s = until.as_second().max(0) as u64;
        ensure!(until_s > unix_seconds(), "--until {until} has passed");
        let pool = location.connect(DEFAULT_IO_TIMEOUT).await?;
        pool.metadata.lock_snapshot(volumes::find(&pool.metadata, &snapshot).await?.id, until_s).await?;
        print(&format!("{snapshot} is locked until {}\n", date(until_s)))
    }
}
