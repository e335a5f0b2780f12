//! Upgrading the CustomResourceDefinitions, which Helm installs and never changes.

use anyhow::Result;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{Api, ResourceExt};
use millrace_crds::VERSION_ANNOTATION;

use crate::api::{Kubernetes, MANAGER};

fn version(definition: &CustomResourceDefinition) -> Vec<u64> {
    let parts = definition
        .annotations()
        .get(VERSION_ANNOTATION)
        .into_iter()
        .flat_map(|text| text.split(['.', '-', '+']));
    parts.take(3).map_while(|part| part.parse().ok()).collect()
}

/// A later version's stay after a rollback, or objects would lose the fields that only it knows.
pub async fn upgrade(kubernetes: &Kubernetes) -> Result<()> {
    let api = Api::<CustomResourceDefinition>::all(kubernetes.client.clone());
    for own in millrace_crds::definitions() {
        if api.get_opt(&own.name_any()).await?.is_none_or(|found| version(&found) <= version(&own)) {
            kubernetes.apply_as(MANAGER, &serde_json::to_value(own)?).await?;
        }
    }
    Ok(())
}
