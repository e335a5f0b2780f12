//! `millrace profile`: shows how one pod uses its storage, and what it could do better.

use std::collections::{BTreeSet, HashMap};

use anyhow::{Context, Result, ensure};
use clap::Args;
use millrace_diagnostics::{profile::Report, usage};
use millrace_local::mount::pool_name;

use crate::{
    options::location::{Location, REPORT_TIMEOUT},
    output::Output,
};

#[derive(Args)]
pub struct Profile {
    /// A running pod; or with --state, a mount's folder
    pod: String,
    /// The pod's namespace [default: the context's]
    #[arg(short, long, value_name = "NAME", conflicts_with = "state")]
    namespace: Option<String>,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    location: Location,
}

impl Profile {
    async fn of_mount(&self) -> Result<Report> {
        let pool_name = pool_name(&*self.location.connect(REPORT_TIMEOUT).await?);
        let folder = std::fs::canonicalize(&self.pod)
            .with_context(|| format!("with --state, give a mount's folder: {}", self.pod))?;
        let readings = usage::gather(&pool_name)?;
        let report = Report::new(&folder.to_string_lossy(), readings, &HashMap::new(), BTreeSet::new());
        ensure!(!report.is_empty(), "{} is not a mount of this pool: `millrace top` lists them", self.pod);
        Ok(report)
    }

    async fn of_pod(&self) -> Result<Report> {
        ensure!(self.location.is_remote(), "run this where kubectl works, not in a pod");
        let cluster = self.location.cluster().await?;
        let namespace = self.namespace.as_deref().unwrap_or_default();
        millrace_plugin::usage::profile(&cluster, namespace, self.pod.trim_start_matches("pod/")).await
    }

    pub async fn run(self) -> Result<()> {
        let report = if self.location.is_local() { self.of_mount().await? } else { self.of_pod().await? };
        self.output.show(&report, || report.to_string())
    }
}
