//! `millrace salvage`: rebuilds archived files from the archive alone.

use std::path::PathBuf;

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use millrace_core::size;

use crate::{options::s3::Archive, output::print};

#[derive(Args)]
pub struct Salvage {
    /// A new folder, which gets one for each volume
    #[arg(value_name = "DIR")]
    destination: PathBuf,
    #[command(flatten)]
    archive: Archive,
    /// The pool's UUID, if several have archived there
    #[arg(long, value_name = "UUID", value_parser = millrace_storage_node::restore::parse_pool)]
    pool: Option<uuid::Uuid>,
}

impl Salvage {
    pub async fn run(self) -> Result<()> {
        let store = self
            .archive
            .open()?
            .ok_or_else(|| anyhow!("give --archive s3://BUCKET/PREFIX, as the pool had it"))?;
        let left_out = |path: &std::path::Path, reason: &str| eprintln!("left out {path:?}: {reason}");
        let outcome =
            millrace_storage_node::archive::salvage::run(store, self.pool, &self.destination, &left_out)
                .await?;
        print(&format!(
            "rebuilt {} files with {}, as they were at {}; {} were not in the archive\n",
            outcome.files,
            size::in_full(outcome.bytes),
            millrace_core::clock::date(outcome.unix_s),
            outcome.absent
        ))?;
        ensure!(outcome.failed == 0, "{} files could not be rebuilt", outcome.failed);
        Ok(())
    }
}
