//! Millrace's Kubernetes API. The doc comments here are what `kubectl explain` shows, and
//! `charts/millrace/crds` is generated from these types by `make crds`.
//!
//! # Invariants
//!
//! - The chart's definitions are exactly [`definitions_yaml`], so a change to a doc comment here is a change to the API.
//! - A Dataset's source is stored as a digest of its JSON. A new optional field must be left out while it is unset, or
//!   an upgrade would refresh every Dataset.
//!
//! # Trade-offs
//!
//! The API server checks objects by the rules in their schemas, so there is no webhook to run. A file that is read
//! without Kubernetes gets no such check, so [`manifest`] repeats the rules that matter there.

pub mod backup;
pub mod cluster;
pub mod dataset;
pub mod grant;
pub mod manifest;
pub mod refusal;
pub mod requirement;
pub mod snapshot;
pub mod source;
pub mod team;

mod interval;
mod quantity;

pub use interval::Interval;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::{CustomResourceDefinition, JSON};
use kube::{CustomResourceExt, ResourceExt};
pub use quantity::Quantity;

pub const GROUP: &str = "storage.millrace.dev";
pub const API_VERSION: &str = "storage.millrace.dev/v1alpha1";

/// On each definition: the version of Millrace that it came from.
pub const VERSION_ANNOTATION: &str = "millrace.dev/version";

pub fn definitions() -> [CustomResourceDefinition; 8] {
    let all = [
        cluster::StorageCluster::crd(),
        dataset::Dataset::crd(),
        snapshot::Snapshot::crd(),
        snapshot::SnapshotSchedule::crd(),
        grant::VolumeGrant::crd(),
        grant::SharedVolume::crd(),
        backup::Backup::crd(),
        backup::Restore::crd(),
    ];
    all.map(|mut definition| {
        definition.annotations_mut().insert(VERSION_ANNOTATION.into(), env!("CARGO_PKG_VERSION").into());
        default_status(&mut definition);
        definition
    })
}

/// Gives an object a status before the operator has seen it. Flux takes an object that has none for ready.
fn default_status(definition: &mut CustomResourceDefinition) {
    let schemas = definition.spec.versions.iter_mut().filter_map(|version| version.schema.as_mut());
    let fields = schemas.filter_map(|schema| schema.open_api_v3_schema.as_mut()?.properties.as_mut());
    for status in fields.filter_map(|fields| fields.get_mut("status")) {
        status.default = Some(JSON(serde_json::json!({"observedGeneration": -1})));
    }
}

pub fn definitions_yaml() -> String {
    let yaml = serde_saphyr::to_string_multiple(&definitions()).expect("plain data always encodes");
    format!("# Generated from crds/src by `make crds`.\n{yaml}")
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_chart_has_the_current_definitions() {
        let committed = include_str!("../../charts/millrace/crds/millrace.yaml");
        assert!(committed == super::definitions_yaml(), "the chart's CRDs are stale: run `make crds`");
    }
}
