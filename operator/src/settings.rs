//! What the chart tells the operator.

use std::{collections::BTreeMap, path::PathBuf};

use k8s_openapi::api::core::v1::{LocalObjectReference, ResourceRequirements};
use serde::Deserialize;

use crate::kube::build::requesting;

/// The operator's flags.
#[derive(Clone)]
#[cfg_attr(test, derive(Default))]
pub struct Settings {
    /// Where the operator runs, and puts each cluster's pods.
    pub namespace: String,
    /// This replica's name in the election.
    pub identity: String,
    pub image: String,
    pub image_pull_policy: String,
    /// `RUST_LOG` for the pods that it makes.
    pub log_level: String,
    /// The host folder that client daemons share with the CSI plugin.
    pub run_dir: String,
    /// Where the CSI Controller service listens.
    pub csi_socket: PathBuf,
    /// Whether provisioning and resizing are left to the upstream sidecars.
    pub sidecars: bool,
    pub pods: PodOptions,
}

/// Options for the pods that the operator makes.
#[derive(Clone, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct PodOptions {
    pub image_pull_secrets: Vec<LocalObjectReference>,
    /// The priority class of every pod but those of imports.
    pub priority_class_name: String,
    /// Requests and limits, by the name of the component.
    resources: BTreeMap<String, ResourceRequirements>,
}

impl Default for PodOptions {
    fn default() -> Self {
        Self {
            image_pull_secrets: Vec::new(),
            priority_class_name: "system-node-critical".into(),
            resources: BTreeMap::new(),
        }
    }
}

impl PodOptions {
    /// The resources of a component's pods. Unless the chart gives some, a pod requests `memory` and has no limit.
    pub(crate) fn resources(&self, component: &str, memory: &str) -> ResourceRequirements {
        let given = self.resources.get(component).filter(|given| **given != ResourceRequirements::default());
        given.cloned().unwrap_or_else(|| requesting("100m", memory))
    }
}
