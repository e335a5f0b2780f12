//! `millrace dataset remove`: moves a local pool's Dataset to the trash.

use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use millrace_local::{StateDir, datasets::Datasets};

use crate::output::note_trashed;

#[derive(Args)]
pub struct Remove {
    /// The pool's folder
    #[arg(long, value_name = "DIR")]
    state: PathBuf,
    /// As `millrace status` shows it; the namespace "default" can be left out
    #[arg(value_name = "[NAMESPACE/]NAME")]
    name: String,
}

impl Remove {
    pub async fn run(self) -> Result<()> {
        let datasets = Datasets::connect(StateDir(self.state)).await?;
        datasets.remove(&self.name).await?;
        note_trashed(&self.name);
        Ok(())
    }
}
