//! `millrace snapshot`: what a claim's owner does with a Snapshot, with only the namespace's rights.

use anyhow::{Result, ensure};
use clap::Subcommand;

use crate::{options::location::Location, output::print};

#[derive(Subcommand)]
pub enum Command {
    /// Make a new claim that starts with a Snapshot's files
    Claim {
        /// The Snapshot
        snapshot: String,
        /// The new claim's name
        claim: String,
        /// [default: the kubeconfig's]
        #[arg(short, long, value_name = "NAME")]
        namespace: Option<String>,
        #[command(flatten)]
        location: Location,
    },
}

impl Command {
    pub async fn run(self) -> Result<()> {
        let Self::Claim { snapshot, claim, namespace, location } = self;
        ensure!(location.is_remote(), "this needs Kubernetes: in a local pool, use `millrace volume clone`");
        millrace_plugin::snapshots::claim(
            &location.cluster().await?,
            namespace.as_deref(),
            &snapshot,
            &claim,
        )
        .await?;
        print(&format!("persistentvolumeclaim/{claim} created\n"))
    }
}
