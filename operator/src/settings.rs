//! What the chart tells the operator.

use std::{collections::BTreeMap, path::PathBuf};

use k8s_openapi::api::core::v1::{LocalObjectReference, ResourceRequirements};
use serde::Deserialize;
use serde_json::{Value, json};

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
    pub csi_socket: PathBuf,
    /// Leaves provisioning and resizing to the upstream sidecars.
    pub sidecars: bool,
    pub pods: PodOptions,
}

/// For the pods that the operator makes.
#[derive(Clone, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct PodOptions {
    pub image_pull_secrets: Vec<LocalObjectReference>,
    /// Not for imports.
    pub priority_class_name: String,
    /// By component.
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
    /// Unless told otherwise, a pod requests `memory` and has no limit.
    pub(crate) fn resources(&self, component: &str, memory: &str) -> Value {
        let given = self.resources.get(component).filter(|given| **given != ResourceRequirements::default());
        given.map_or(json!({"requests": {"cpu": "100m", "memory": memory}}), |given| json!(given))
    }
}
