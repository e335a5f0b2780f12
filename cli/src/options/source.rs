//! From a Dataset's spec to something that can be read.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
};

use anyhow::{Result, bail};
use millrace_crds::{
    dataset::DatasetSpec,
    source::{RepoType, Source as Spec},
};
use millrace_dataset::source::{Filter, Source, directory::Directory, http, hub, s3::S3};
use millrace_objectstore::{Secrets, s3};

/// What the process has been given to reach a source with.
pub enum Means<'a> {
    /// The usual variables hold credentials, and fill in absent fields.
    Environment,
    /// Only what the spec names counts, whatever else a webhook has put in the pod.
    Pod { secret: Option<&'a Path>, claim: Option<&'a Path> },
}

pub fn open(spec: &DatasetSpec, means: &Means) -> Result<(Arc<dyn Source>, Filter)> {
    let (is_local, secrets) = match means {
        Means::Environment => (true, Secrets::Environment),
        Means::Pod { secret, .. } => {
            (false, secret.map_or(Secrets::None, |folder| Secrets::Folder(folder.into())))
        }
    };
    let variable = |names: &[&str]| names.iter().find_map(|name| Secrets::Environment.get(name));
    let or_local =
        |field: Option<String>, names: &[&str]| field.or_else(|| variable(names).filter(|_| is_local));
    let source: Arc<dyn Source> = match (spec.source.clone(), means) {
        (Spec { s3: Some(s3), .. }, _) => {
            const ENDPOINT_VARIABLES: &[&str] = &["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"];
            let endpoint = or_local(s3.endpoint, ENDPOINT_VARIABLES);
            let ambient_role = variable(&["AWS_ROLE_ARN"]);
            // A token that comes with a role was not issued for whatever server a manifest names.
            let paired_server = match ambient_role {
                Some(_) => or_local(None, ENDPOINT_VARIABLES),
                None => endpoint.clone(),
            };
            let role = s3.role_arn.or(ambient_role).filter(|_| is_local || s3.service_account_name.is_some());
            let identity = role.zip(variable(&["AWS_WEB_IDENTITY_TOKEN_FILE"])).map(|(role_arn, file)| {
                s3::WebIdentity {
                    role_arn,
                    token_file: PathBuf::from(file),
                    sts_endpoint: or_local(s3.sts_endpoint, &["AWS_ENDPOINT_URL_STS"]),
                    paired_server,
                }
            });
            let region = or_local(s3.region, &["AWS_REGION", "AWS_DEFAULT_REGION"]);
            Arc::new(S3::new(s3::Settings {
                url: s3.url,
                endpoint,
                region,
                path_style: s3.path_style,
                ca_bundle: s3.ca_bundle,
                secrets,
                identity,
            })?)
        }
        (Spec { hugging_face: Some(hub), .. }, _) => {
            let is_dataset = hub.kind == RepoType::Dataset;
            let endpoint = or_local(hub.endpoint, &["HF_ENDPOINT"]);
            Arc::new(hub::Hub::new(hub::Settings {
                repo: hub.repo,
                is_dataset,
                revision: hub.revision,
                endpoint,
                ca_bundle: hub.ca_bundle,
                secrets,
            })?)
        }
        (Spec { http: Some(http), .. }, _) => {
            let files = http.files.into_iter().map(|file| http::File {
                url: file.url,
                path: file.path,
                sha256: file.sha256,
            });
            Arc::new(http::Http::new(files.collect(), http.ca_bundle.as_deref())?)
        }
        (Spec { pvc: Some(pvc), .. }, Means::Pod { claim: Some(mount), .. }) => {
            Arc::new(Directory::of_claim(&pvc.claim_name, mount, &pvc.path.unwrap_or_default()))
        }
        (Spec { directory: Some(directory), .. }, Means::Environment) => {
            Arc::new(Directory::local(&directory.path)?)
        }
        _ => bail!("spec.source.{} cannot be read here", spec.source.access().field),
    };
    Ok((source, Filter::new(&spec.include, &spec.exclude, spec.skips_invalid_names())?))
}
