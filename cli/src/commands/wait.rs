//! `millrace wait`: waits until a folder has left every node's local tier.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use clap::Args;
use millrace_crds::Interval;

#[derive(Args)]
pub struct Wait {
    /// A file or a folder on a Millrace volume
    path: PathBuf,
    /// Fail if it takes longer: seconds, or a duration such as 10m [default: no limit]
    #[arg(long, value_name = "DURATION", value_parser = timeout)]
    timeout: Option<Duration>,
}

fn timeout(text: &str) -> Result<Duration, String> {
    let seconds = text.parse().ok().map(Duration::from_secs);
    seconds
        .or_else(|| Interval::parse(text))
        .ok_or_else(|| "give seconds, or a duration such as 90s or 10m".into())
}

impl Wait {
    pub fn run(self) -> Result<()> {
        millrace_files::wait::until_drained(&self.path, self.timeout)
    }
}
