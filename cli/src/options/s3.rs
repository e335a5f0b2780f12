//! The archive's flags, and S3's settings from the environment.

use std::{path::PathBuf, sync::Arc};

use anyhow::{Result, anyhow};
use clap::Args;
use millrace_core::archive::ArchiveStore;
use millrace_objectstore::{Secrets, s3, s3::Settings};

/// What the usual variables say.
pub fn from_environment(url: String) -> Result<Settings> {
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

pub fn s3_url(text: &str) -> Result<String, &'static str> {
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
