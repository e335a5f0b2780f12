//! `millrace offsite-job`: the pod that makes one backup of a Backup, or restores one into a new claim's volume.

use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::Args;
use millrace_objectstore::{Secrets, s3::Settings};
use millrace_offsite::{KEY_NAME, Repository, prune, restore, target::NewVolume};
use tokio_util::sync::CancellationToken;

use crate::{commands::offsite::SendOptions, options::token::TokenAccess};

/// Where the kubelet takes a container's last words from. The operator reads the backup's summary there.
const REPORT_FILE: &str = "/dev/termination-log";

#[derive(Args)]
pub struct OffsiteJob {
    #[command(flatten)]
    access: TokenAccess,
    #[arg(long)]
    url: String,
    #[arg(long)]
    endpoint: Option<String>,
    #[arg(long)]
    region: Option<String>,
    /// Where the bucket's Secret is mounted
    #[arg(long, value_name = "DIR")]
    secret_dir: PathBuf,
    /// Make a backup, and then prune all but this many; without it, restore one
    #[arg(long, value_name = "COUNT")]
    keep: Option<usize>,
    /// The backup to restore [default: the newest]
    #[arg(long, value_name = "NAME")]
    backup: Option<String>,
    #[command(flatten)]
    sending: SendOptions,
}

impl OffsiteJob {
    pub async fn run(self, stop: CancellationToken) -> Result<()> {
        stop.run_until_cancelled(self.work()).await.context("stopped before it was done")?
    }

    async fn work(self) -> Result<()> {
        let secrets = Secrets::Folder(self.secret_dir);
        secrets
            .get(KEY_NAME)
            .with_context(|| format!("spec.bucket.secretName: {}", secrets.shortfall(&[KEY_NAME])))?;
        let repository = Repository::new(Settings {
            url: self.url,
            endpoint: self.endpoint,
            region: self.region,
            path_style: None,
            ca_bundle: secrets.get("ca.crt"),
            secrets,
            identity: None,
        })?;
        let reached = self.access.connect().await;
        let (pool, volume) = reached
            .context("cannot reach the pool, which a NetworkPolicy must allow as it does for imports")?;

        let Some(keep) = self.keep else {
            let target = NewVolume::open(&pool, volume).await?;
            let restored = restore(&repository, self.backup.as_deref(), &target).await;
            return restored.and(target.close().await);
        };
        let mut report = serde_json::to_value(self.sending.send(&pool, volume, &repository).await?)?;
        // The backup is good, and must not be made again because old ones stay.
        if let Err(error) = prune(&repository, keep).await {
            report["pruneFailure"] = format!("{error:#}").chars().take(1000).collect::<String>().into();
        }
        std::fs::write(REPORT_FILE, report.to_string()).context("cannot report the backup")
    }
}
