//! `millrace drain`: moves a local pool's shards off a drive.

use std::{path::PathBuf, time::Duration};

use anyhow::Result;
use clap::Args;
use millrace_admin::drain::Drive;
use millrace_client::pool::PoolClient;
use millrace_core::ids::TargetId;
use millrace_local::StateDir;
use millrace_transport::peers::Mode;

use crate::{options::location::MAINTENANCE_TIMEOUT, output::print};

const POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Args)]
pub struct Drain {
    /// The pool's folder
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// The drive's path, as status shows it
    drive: PathBuf,
    /// Let the drive take shards again
    #[arg(long)]
    undo: bool,
}

/// Prints each change in the pool's progress, until the pool no longer needs the target.
async fn show_progress(pool: &PoolClient, target: TargetId) -> Result<()> {
    let mut shown = None;
    loop {
        let view = pool.refresh().await?;
        if !view.is_needed(target) {
            return Ok(());
        }
        if let Some(progress) = view.progress()
            && shown.as_ref() != Some(&progress)
        {
            eprintln!("{progress}");
            shown = Some(progress);
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}

impl Drain {
    pub async fn run(self) -> Result<()> {
        let pool = StateDir(self.state).connect(Mode::Tcp, MAINTENANCE_TIMEOUT).await?;
        let view = pool.view();
        let drive = Drive::find(&view, &self.drive)?;
        let name = self.drive.display();
        if self.undo {
            pool.metadata.set_draining(drive.undo_drain()?).await?;
            return print(&format!("{name} takes shards again\n"));
        }

        pool.metadata.set_draining(drive.start_drain()?).await?;
        show_progress(&pool, drive.target).await?;
        print(&format!("{name} is drained, and can be removed\n"))
    }
}
