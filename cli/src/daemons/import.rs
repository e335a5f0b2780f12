//! `millrace import`: one pod of a Dataset's import Job.

use std::{net::SocketAddr, path::PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use millrace_crds::{dataset::DatasetSpec, source::ClaimSource};
use millrace_dataset::import::{Import, report_failure};
use millrace_telemetry::access::Access;
use tokio_util::sync::CancellationToken;

use crate::{
    options::{
        source::{self, Means},
        token::TokenAccess,
    },
    process::serve_probes,
};

#[derive(Args)]
pub struct ImportJob {
    #[command(flatten)]
    access: TokenAccess,
    /// The name under which the import was requested
    #[arg(long)]
    run: String,
    /// This pod's name among the import's, which it keeps when it is replaced
    #[arg(long, env = "JOB_COMPLETION_INDEX")]
    worker: String,
    /// A file with the Dataset's spec, as JSON
    #[arg(long, value_name = "FILE")]
    spec: PathBuf,
    /// Where the source's Secret is mounted
    #[arg(long, value_name = "DIR")]
    secret_dir: Option<PathBuf>,
    /// Where the source's claim is mounted
    #[arg(long, value_name = "DIR")]
    claim_dir: Option<PathBuf>,
    /// Serve /healthz and /readyz here
    #[arg(long, value_name = "IP:PORT")]
    probe_address: SocketAddr,
}

impl ImportJob {
    pub async fn run(self, stop: CancellationToken) -> Result<()> {
        // A tenant's pod must neither have the metrics' token nor be sent it, so the operator counts for it.
        serve_probes(self.probe_address, Access::Nobody).await?;
        stop.run_until_cancelled(self.import()).await.context("stopped before the import was done")?
    }

    async fn import(self) -> Result<()> {
        let read = |path: PathBuf| {
            std::fs::read_to_string(&path).with_context(|| format!("cannot read {}", path.display()))
        };
        let (pool, volume) = self.access.connect().await?;
        millrace_telemetry::set_ready(true);
        let import = async {
            let means = Means::Pod { secret: self.secret_dir.as_deref(), claim: self.claim_dir.as_deref() };
            let spec: DatasetSpec = serde_json::from_str(&read(self.spec)?).context("--spec")?;
            let (source, filter) = source::open(&spec, &means)?;
            Import {
                pool: &pool,
                volume,
                run: &self.run,
                worker: &self.worker,
                source,
                filter,
                needs_clearance: spec.source.pvc.as_ref().is_some_and(ClaimSource::waits_for_writers),
                on_progress: &|_| (),
            }
            .run()
            .await
        };
        let imported = import.await;
        match &imported {
            Ok(revision) => tracing::info!(
                revision = revision.digest,
                files = revision.files,
                bytes = revision.bytes,
                "imported"
            ),
            Err(error) => report_failure(&pool, volume, &self.run, error).await,
        }
        imported.map(drop)
    }
}
