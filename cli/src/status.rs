//! `millrace status`.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use millrace_daemon::{local::StateDir, status};
use millrace_meta::{protocol::Request, view::Health};

use crate::care::Place;

const PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone, Copy, ValueEnum)]
pub enum Format {
    Text,
    Json,
}

/// Exits with 1 if the pool is Unavailable.
#[derive(Args)]
pub struct Status {
    #[command(flatten)]
    place: Place,
    /// The format
    #[arg(short, long, value_enum, default_value_t = Format::Text)]
    output: Format,
}

impl Status {
    pub async fn run(self) -> Result<()> {
        let local = self.place.state.clone().map(|state| StateDir(state).protection()).transpose()?;
        let observe = async {
            let pool = self.place.connect(PATIENCE).await?;
            let (view, volumes) = (pool.view(), pool.metadata.call(Request::ListVolumes).await?);
            let protection = local.or(view.map.groups.first().map(|group| group.protection));
            let mut status = status::Status::new(
                protection.context("the pool has too few drives to hold a stripe")?,
                &view,
                volumes,
            );
            if local.is_some() {
                status.drives.iter_mut().for_each(|drive| drive.node.clear());
            }
            anyhow::Ok(status)
        };
        let status = match (observe.await, local) {
            (Err(error), Some(protection)) => status::Status::unavailable(protection, format!("{error:#}")),
            (observed, _) => observed?,
        };
        crate::print(&match self.output {
            Format::Text => status.to_string(),
            Format::Json => serde_json::to_string_pretty(&status)? + "\n",
        })?;
        ensure!(status.health != Health::Unavailable, status.reason.unwrap_or_default());
        Ok(())
    }
}
