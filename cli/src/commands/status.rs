//! `millrace status`: shows a pool's health, drives, capacity, volumes and Datasets.

use anyhow::{Result, ensure};
use clap::Args;
use millrace_protocol::view::Health;

use crate::options::listing::Listing;

#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    listing: Listing,
}

impl Status {
    pub async fn run(self) -> Result<()> {
        let status = self.listing.status(None).await?;
        self.listing.output.show(&status, || status.to_string())?;
        ensure!(status.health != Health::Unavailable, status.reason.unwrap_or_default());
        Ok(())
    }
}
