//! Importing and staging Datasets: from a manifest on one machine, and as a Job in Kubernetes.

use std::{
    fs::File,
    io::Read,
    net::SocketAddr,
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Context, Result, bail, ensure};
use clap::{Args, Subcommand};
use indicatif::{ProgressBar, ProgressStyle};
use millrace_client::{
    metadata::Seed,
    pool::{DEFAULT_PATIENCE, Pool},
};
use millrace_core::ids::VolumeId;
use millrace_crds::{
    dataset::DatasetSpec,
    manifest::{self, MAX_MANIFEST_BYTES, NamedDataset},
};
use millrace_daemon::{local::StateDir, status::DATASET_PREFIX};
use millrace_dataset::{
    cache::Cache,
    import::{Import, report_failure},
    source::{Filter, Source, directory::Directory, s3},
};
use millrace_meta::{
    protocol::Request,
    volume::{Progress, Usage, Volume, VolumeSpec},
};
use millrace_transport::{
    credential::CredentialSource,
    keys::{CA_FILE, Identity},
    peers::Mode,
};
use tokio_util::sync::CancellationToken;

fn open_source(spec: &DatasetSpec) -> Result<(Arc<dyn Source>, Filter)> {
    let source: Arc<dyn Source> = match (spec.source.s3.clone(), &spec.source.directory) {
        (Some(s3), _) => Arc::new(s3::S3::new(s3::Settings {
            url: s3.url,
            endpoint: s3.endpoint,
            region: s3.region,
            ca_bundle: s3.ca_bundle,
        })?),
        (None, Some(directory)) => {
            Arc::new(Directory(std::path::absolute(&directory.path).context("spec.source.directory.path")?))
        }
        (None, None) => bail!("spec.source is empty"),
    };
    Ok((source, Filter::new(&spec.include, &spec.exclude)?))
}

#[derive(Subcommand)]
pub enum Command {
    /// Import and stage each Dataset in a manifest, and print its staged path
    ///
    /// Credentials come from AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN.
    Stage {
        /// The pool's folder
        #[arg(long, value_name = "DIR")]
        state: PathBuf,
        /// The manifest, or - for standard input
        #[arg(short, long, value_name = "FILE")]
        filename: PathBuf,
    },
}

fn read_manifest(path: &Path) -> Result<Vec<NamedDataset>> {
    let input: Box<dyn Read> =
        if path == Path::new("-") { Box::new(std::io::stdin()) } else { Box::new(File::open(path)?) };
    let mut bytes = Vec::new();
    input.take(MAX_MANIFEST_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_MANIFEST_BYTES, "it is over {} MiB", MAX_MANIFEST_BYTES >> 20);
    Ok(manifest::datasets(&bytes)?)
}

/// Drawn on standard error, and only if that is a terminal.
fn progress_bar(label: String, bytes: u64) -> Result<ProgressBar> {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
    Ok(ProgressBar::new(bytes).with_style(style).with_message(label))
}

impl Command {
    pub async fn run(self) -> Result<()> {
        let Self::Stage { state, filename } = self;
        let datasets = read_manifest(&filename).with_context(|| filename.display().to_string())?;
        // Every mistake that can be found without work is found before any is done.
        let sources = datasets
            .iter()
            .map(|dataset| open_source(&dataset.spec).with_context(|| format!("Dataset {}", dataset.name)));
        let sources: Vec<_> = sources.collect::<Result<_>>()?;
        let state = StateDir(state);
        let pool = state.connect(Mode::Auto, DEFAULT_PATIENCE).await?;
        let cache = Cache::open(&std::path::absolute(state.cache())?, pool.clone(), "local", 0)?;
        for (NamedDataset { namespace, name, .. }, (source, filter)) in datasets.into_iter().zip(sources) {
            let stage = async {
                let spec = VolumeSpec {
                    is_dataset: true,
                    ..VolumeSpec::new(format!("{DATASET_PREFIX}{namespace}/{name}"), state.protection()?)
                };
                let (Volume { id: volume, .. }, _): (Volume, Usage) =
                    pool.metadata.call(Request::CreateVolume { spec, quota_bytes: None }).await?;
                let _turn = cache.take_turn(volume).await?;
                let bar = progress_bar(format!("importing {name}"), 0)?;
                let on_progress = |progress: Progress| {
                    bar.set_length(progress.bytes);
                    bar.set_position(progress.done_bytes);
                };
                let imported =
                    Import { pool: &pool, volume, source, filter, on_progress: &on_progress }.run().await;
                bar.finish_and_clear();
                if let Err(error) = &imported {
                    report_failure(&pool, volume, error).await;
                }
                let revision = imported?;
                let bar = progress_bar(format!("staging {name}"), revision.bytes)?;
                cache.stage(volume, &revision, move |bytes| bar.inc(bytes)).await
            };
            crate::print(&format!(
                "{}\n",
                stage.await.with_context(|| format!("Dataset {name}"))?.display()
            ))?;
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct ImportJob {
    /// A metadata server, or a name for all of them
    #[arg(long, value_name = "HOST:PORT")]
    seed: String,
    /// The Dataset's volume
    #[arg(long, value_name = "ID")]
    volume: u64,
    /// A folder with the files token and ca.crt
    #[arg(long, value_name = "DIR")]
    credentials: PathBuf,
    /// The Dataset's spec
    #[arg(long, value_name = "JSON")]
    spec: String,
    /// Serve /metrics, /healthz and /readyz here
    #[arg(long, value_name = "IP:PORT")]
    metrics_address: SocketAddr,
}

impl ImportJob {
    pub async fn run(self, stop: CancellationToken) -> Result<()> {
        crate::daemons::serve_metrics(self.metrics_address).await?;
        let authority = self.credentials.join(CA_FILE);
        let ca_pem = std::fs::read_to_string(&authority)
            .with_context(|| format!("cannot read {}", authority.display()))?;
        let identity =
            Identity { credential: CredentialSource::File(self.credentials.join("token")), ca_pem };
        let job = async {
            let (pool, volume) = (
                Pool::connect(Seed::Name(self.seed), &identity, Mode::Tcp, DEFAULT_PATIENCE).await?,
                VolumeId(self.volume),
            );
            millrace_telemetry::set_ready(true);
            let import = async {
                // A pod that is run again after its import succeeded must not make a second revision.
                let (Volume { dataset, .. }, _): (Volume, Usage) =
                    pool.metadata.call(Request::GetVolume(volume)).await?;
                let (source, filter) = open_source(&serde_json::from_str(&self.spec).context("--spec")?)?;
                match dataset.revision {
                    Some(revision) => Ok(revision),
                    None => Import { pool: &pool, volume, source, filter, on_progress: &|_| () }.run().await,
                }
            };
            let imported = import.await;
            match &imported {
                Ok(revision) => tracing::info!(
                    revision = revision.digest,
                    files = revision.files,
                    bytes = revision.bytes,
                    "imported"
                ),
                Err(error) => report_failure(&pool, volume, error).await,
            }
            imported.map(drop)
        };
        stop.run_until_cancelled(job).await.context("stopped before the import was done")?
    }
}
