//! Upgrading the CustomResourceDefinitions, which Helm installs and never changes.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{CustomResourceExt, ResourceExt};
use millrace_crds::VERSION_ANNOTATION;
use serde_json::json;

use super::{
    client::{Kubernetes, MANAGER},
    error::{WriteError, is_conflict},
    is_deleted,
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
            disown(kubernetes, &own.name_any()).await?;
        }
    }
    Ok(())
}

/// The UID of a kind's definition, unless that has gone or is going.
pub async fn standing<K: CustomResourceExt>(kubernetes: &Kubernetes) -> kube::Result<Option<String>> {
    let found = kubernetes.all::<CustomResourceDefinition>().get_metadata_opt(K::crd_name()).await?;
    Ok(found.filter(|found| !is_deleted(found)).and_then(|found| found.uid()))
}

/// Leaves a definition's fields to whoever applies it on the server's side, as Helm 4, Flux and `kubectl apply
/// --server-side` do. Their next version of it would conflict with fields that the operator or Helm 3 owned.
async fn disown(kubernetes: &Kubernetes, name: &str) -> kube::Result<()> {
    loop {
        let mut definition = kubernetes.all::<CustomResourceDefinition>().get(name).await?;
        definition.managed_fields_mut().retain(|entry| {
            let is_applied = entry.operation.as_deref() == Some("Apply");
            entry.subresource.is_some() || (is_applied && entry.manager.as_deref() != Some(MANAGER))
        });
        // The server takes an empty list to mean no change.
        if definition.managed_fields().is_empty() {
            definition.managed_fields_mut().push(Default::default());
        }
        let metadata = &definition.metadata;
        let patch = json!({"metadata": {
            "resourceVersion": metadata.resource_version,
            "managedFields": metadata.managed_fields,
        }});
        match kubernetes.merge(&definition, patch).await {
            Err(error) if is_conflict(&error) => {}
            outcome => return outcome,
        }
    }
}
