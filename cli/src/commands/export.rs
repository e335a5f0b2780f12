//! `millrace export`: copies a folder to S3 as plain objects.

use anyhow::{Result, anyhow, ensure};
use clap::Args;
use millrace_core::size;
use millrace_dataset::{
    export::export,
    source::{directory::Directory, s3::S3},
};
use tokio_util::sync::CancellationToken;

use crate::{
    options::s3::{from_environment, s3_url},
    output::print,
};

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
