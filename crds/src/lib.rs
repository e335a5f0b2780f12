//! Millrace's Kubernetes API. The doc comments here are what `kubectl explain` shows, and
//! `charts/millrace/crds` is generated from these types by `make crds`.

pub mod cluster;
pub mod dataset;
pub mod manifest;
pub mod source;

mod interval;
mod quantity;

pub use interval::Interval;
use kube::CustomResourceExt;
pub use quantity::Quantity;

pub const API_VERSION: &str = "storage.millrace.dev/v1alpha1";

/// Both CustomResourceDefinitions, as YAML.
pub fn definitions() -> String {
    let definitions = [cluster::StorageCluster::crd(), dataset::Dataset::crd()];
    let yaml = serde_saphyr::to_string_multiple(&definitions).expect("plain data always encodes");
    format!("# Generated from crds/src by `make crds`.\n{yaml}")
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_chart_has_the_current_definitions() {
        let committed = include_str!("../../charts/millrace/crds/millrace.yaml");
        assert!(committed == super::definitions(), "the chart's CRDs are stale: run `make crds`");
    }
}
