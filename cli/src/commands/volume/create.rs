//! `millrace volume create`: makes an empty volume in a local pool.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use clap::Args;
use millrace_client::pool::DEFAULT_IO_TIMEOUT;
use millrace_local::StateDir;
use millrace_protocol::volume::{Durability, VolumeSpec, parse_durability};
use millrace_transport::peers::Mode;

use crate::options::values;

#[derive(Args)]
pub struct Create {
    #[arg(value_parser = values::volume_name)]
    name: String,
    /// The pool's folder
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// Move files that go unused for this long to the pool's archive
    #[arg(long, value_name = "DURATION", value_parser = values::interval)]
    archive_after: Option<Duration>,
    /// `strict`, or `relaxed` to let `close` and changes of names return before they are durable
    #[arg(long, value_name = "CLASS", default_value = "strict", value_parser = parse_durability)]
    durability: Durability,
}

impl Create {
    pub async fn run(self) -> Result<()> {
        let state = StateDir(self.state);
        let pool = state.connect(Mode::Tcp, DEFAULT_IO_TIMEOUT).await?;
        let mut spec = VolumeSpec::new(self.name, state.protection()?);
        spec.tiers.archive_after_s = self.archive_after.map(|after| after.as_secs());
        spec.tiers.durability = self.durability;
        pool.metadata.create_volume(spec, None).await?;
        Ok(())
    }
}
