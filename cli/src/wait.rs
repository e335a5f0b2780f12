//! Waiting until a folder has left every node's local tier.

use std::{
    path::PathBuf,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use clap::Args;
use millrace_client::fs::BACKLOG_XATTR;
use millrace_crds::Interval;

const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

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
        let began = Instant::now();
        let path = self.path.display();
        std::fs::metadata(&self.path).with_context(|| format!("cannot find {path}"))?;
        loop {
            let asked = Instant::now();
            let mut value = [0; 32];
            let len = rustix::fs::getxattr(&self.path, BACKLOG_XATTR, &mut value)
                .with_context(|| format!("{path} must be on a Millrace volume, and readable"))?;
            let files = String::from_utf8_lossy(&value[..len]);
            if files == "0" {
                return Ok(());
            }
            ensure!(
                self.timeout.is_none_or(|timeout| began.elapsed() < timeout),
                "{files} files of {path} are still in a local tier"
            );
            std::thread::sleep(SHORTEST_INTERVAL.max(4 * asked.elapsed()));
        }
    }
}
