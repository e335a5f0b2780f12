//! `millrace volume lock`: keeps a snapshot from being removed before a time.

use anyhow::{Result, ensure};
use clap::Args;
use jiff::Timestamp;
use millrace_admin::volumes;
use millrace_client::pool::DEFAULT_IO_TIMEOUT;
use millrace_core::clock::{date, unix_seconds};
use millrace_crds::team::DEFAULT_LONGEST_LOCK;

use crate::{options::location::Location, output::print};

fn time(text: &str) -> Result<Timestamp, &'static str> {
    let parsed = text.parse().or_else(|_| format!("{text}T00:00:00Z").parse());
    parsed
        .map_err(|_| "write a date such as 2030-01-31, or a time with its zone, such as 2030-01-31T12:00:00Z")
}

#[derive(Args)]
pub struct Lock {
    /// As `millrace volumes` names it
    snapshot: String,
    /// A time such as 2030-01-31T12:00:00Z, or a date, which means its start in UTC
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Timestamp,
    /// Allow a time that is more than 366 days ahead
    #[arg(long)]
    long: bool,
    #[command(flatten)]
    location: Location,
}

impl Lock {
    pub async fn run(self) -> Result<()> {
        let Self { snapshot, until, long, location } = self;
        let until_s = until.as_second().max(0) as u64;
        ensure!(until_s > unix_seconds(), "--until {until} has passed");
        ensure!(
            long || until_s <= unix_seconds() + DEFAULT_LONGEST_LOCK.as_secs(),
            "--until {until} is more than 366 days ahead, and nobody can lift a lock: add --long if you mean it"
        );
        if let Some(cluster) = location.cluster_to_change().await? {
            return cluster
                .forward("volume", &["lock", "--long", &format!("--until={until}"), "--", &snapshot])
                .await;
        }
        let pool = location.connect(DEFAULT_IO_TIMEOUT).await?;
        pool.metadata.lock_snapshot(volumes::find(&pool.metadata, &snapshot).await?.id, until_s).await?;
        print(&format!("{snapshot} is locked until {}\n", date(until_s)))
    }
}
