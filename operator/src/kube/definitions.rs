//! Upgrading the CustomResourceDefinitions, which Helm installs and never changes.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::ResourceExt;
use millrace_crds::VERSION_ANNOTATION;

use super::{
    client::{Kubernetes, MANAGER},
    error::WriteError,
};

/// The major, minor and patch numbers of the release that a definition came from, as far as it gives them.
fn version(definition: &CustomResourceDefinition) -> Vec<u64> {
    let Some(text) = definition.annotations().get(VERSION_ANNOTATION) else { return Vec::new() };
    text.split(['.', '-', '+']).take(3).map_while(|part| part.parse().ok()).collect()
}

/// Applies this release's definitions. A later release's definitions stay after a rollback, or objects would lose the
/// fields that only that release knows.
pub async fn upgrade(kubernetes: &Kubernetes) -> Result<(), WriteError> {
    let api = kubernetes.all::<CustomResourceDefinition>();
    for own in millrace_crds::definitions() {
        let installed = api.get_opt(&own.name_any()).await?;
        if installed.is_none_or(|installed| version(&installed) <= version(&own)) {
            kubernetes.apply_as(MANAGER, &own).await?;
        }
    }
    Ok(())
}
