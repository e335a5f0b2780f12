//! The commands and options that use S3 directly.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use millrace_core::{archive::ArchiveStore, size};
use millrace_dataset::{
    export::export,
    source::{
        Secrets,
        directory::Directory,
        s3,
        s3::{S3, Settings},
    },
};
use tokio_util::sync::CancellationToken;

use crate::output::print;

#[derive(Args)]
pub struct Salvage {
    /// A new folder, which gets one for each volume
    #[arg(value_name = "DIR")]
    destination: PathBuf,
    #[command(flatten)]
    archive: Archive,
    /// The pool's UUID, if several have archived there
    #[arg(long, value_name = "UUID", value_parser = millrace_storage_node::restore::parse_pool)]
    pool: Option<uuid::Uuid>,
}

impl Salvage {
    pub async fn run(self) -> Result<()> {
        let store = self
            .archive
            .open()?
            .ok_or_else(|| anyhow!("give --archive s3://BUCKET/PREFIX, as the pool had it"))?;
        let left_out = |path: &std::path::Path, reason: &str| eprintln!("left out {path:?}: {reason}");
        let outcome =
            millrace_storage_node::archive::salvage::run(store, self.pool, &self.destination, &left_out)
                .await?;
        print(&format!(
            "rebuilt {} files with {}B, as they were at {}; {} were not in the archive\n",
            outcome.files,
            size::display(outcome.bytes),
            crate::output::time(outcome.unix_s),
            outcome.absent
        ))?;
        ensure!(outcome.failed == 0, "{} files could not be rebuilt", outcome.failed);
        Ok(())
    }
}

/// What the usual variables say.
fn from_environment(url: String) -> Result<Settings> {
    let variable = |names: &[&str]| names.iter().find_map(|name| Secrets::Environment.get(name));
    let identity = variable(&["AWS_ROLE_ARN"]).zip(variable(&["AWS_WEB_IDENTITY_TOKEN_FILE"]));
    let read = |path: String| {
        std::fs::read_to_string(&path).map_err(|error| anyhow!("AWS_CA_BUNDLE: {path}: {error}"))
    };
    Ok(Settings {
        url,
        endpoint: variable(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]),
        region: variable(&["AWS_REGION", "AWS_DEFAULT_REGION"]),
        path_style: None,
        ca_bundle: variable(&["AWS_CA_BUNDLE"]).map(read).transpose()?,
        secrets: Secrets::Environment,
        identity: identity.map(|(role_arn, file)| s3::WebIdentity {
            role_arn,
            token_file: file.into(),
            sts_endpoint: variable(&["AWS_ENDPOINT_URL_STS"]),
            paired_server: variable(&["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"]),
        }),
    })
}

fn s3_url(text: &str) -> Result<String, &'static str> {
    let is_valid = text.strip_prefix("s3://").is_some_and(|rest| !rest.is_empty() && !rest.starts_with('/'));
    if is_valid { Ok(text.into()) } else { Err("write it as s3://bucket/prefix/") }
}

#[derive(Args)]
pub struct Archive {
    /// Where volumes that are archived send their unused files; needed from then on to read them
    #[arg(long, value_name = "s3://BUCKET/PREFIX", value_parser = s3_url)]
    archive: Option<String>,
    /// Its server [default: AWS_ENDPOINT_URL, or AWS]
    #[arg(long, value_name = "URL", requires = "archive")]
    archive_endpoint: Option<String>,
    /// Its region [default: AWS_REGION, or us-east-1]
    #[arg(long, value_name = "NAME", requires = "archive")]
    archive_region: Option<String>,
    /// A folder with the files AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, if needed, ca.crt [default: the usual variables]
    #[arg(long, value_name = "DIR", requires = "archive")]
    archive_secret: Option<PathBuf>,
}

impl Archive {
    pub fn open(self) -> Result<Option<Arc<dyn ArchiveStore>>> {
        let Some(mut settings) = self.archive.map(from_environment).transpose()? else { return Ok(None) };
        settings.endpoint = self.archive_endpoint.or(settings.endpoint);
        settings.region = self.archive_region.or(settings.region);
        if let Some(folder) = self.archive_secret {
            settings.secrets = Secrets::Folder(folder);
            settings.ca_bundle = settings.secrets.get("ca.crt");
        }
        Ok(Some(Arc::new(s3::S3Archive::new(settings)?)))
    }
}

#[derive(Args)]
pub struct Export {
    /// A folder of any mounted file system
    folder: String,
    #[arg(value_name = "s3://BUCKET/PREFIX", value_parser = s3_url)]
    url: String,
}

/// The advice in these errors is written for a Dataset.
fn reworded(error: &anyhow::Error) -> String {
    let words = [
        (" (spec.source.s3.secretName)", ""),
        (", or set spec.source.s3.serviceAccountName", ""),
        (
            " during the import; keep spec.source still, or leave out what changes with spec.exclude",
            " meanwhile",
        ),
        ("; leave it out with spec.exclude", ""),
        (": check spec.source.directory.path", ""),
        ("spec.source.s3.url", "the URL"),
        ("spec.source.s3.endpoint", "AWS_ENDPOINT_URL"),
        ("spec.source.s3.region", "AWS_REGION"),
        ("spec.source.s3.stsEndpoint", "AWS_ENDPOINT_URL_STS"),
        ("spec.source.s3.caBundle", "AWS_CA_BUNDLE"),
    ];
    words.iter().fold(format!("{error:#}"), |text, (old, new)| text.replace(old, new))
}

impl Export {
    pub async fn run(self, stop: CancellationToken) -> Result<()> {
        let work = async {
            export(&Directory::local(&self.folder)?, &S3::new(from_environment(self.url)?)?, &stop).await
        };
        let done = work.await.map_err(|error| anyhow!(reworded(&error)))?;
        done.failures.iter().for_each(|error| eprintln!("{}", reworded(error)));
        print(&format!(
            "exported {} files with {}B; {} were unchanged\n",
            done.files,
            size::display(done.bytes),
            done.unchanged
        ))?;
        ensure!(!stop.is_cancelled(), "stopped before the export was done: run it again");
        ensure!(
            done.failures.is_empty(),
            "{} files were not exported: see why above, and then run it again",
            done.failures.len()
        );
        Ok(())
    }
}
