//! The Dataset resource.

use std::{collections::BTreeMap, time::Duration};

use k8s_openapi::{
    api::core::v1::{EnvVar, ResourceRequirements, Toleration},
    apimachinery::pkg::apis::meta::v1::{Condition, Time},
};
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Interval, Quantity, source::Source};

const DEFAULT_HISTORY: i32 = 2;
const MAX_HISTORY: i32 = 16;
const MIN_BYTES_PER_SECOND: u64 = 1024;

/// Where a Dataset's files come from, and which nodes keep a copy.
#[derive(CustomResource, KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "storage.millrace.dev",
    version = "v1alpha1",
    kind = "Dataset",
    namespaced,
    shortname = "mds",
    category = "millrace"
)]
#[kube(
    status = "DatasetStatus",
    doc = "Read-only files, imported once and staged on local disks, with a PersistentVolumeClaim of the \
           same name."
)]
#[kube(printcolumn = r#"{"name": "Phase", "type": "string", "jsonPath": ".status.phase"}"#)]
#[kube(printcolumn = r#"{"name": "Size", "type": "string", "jsonPath": ".status.size"}"#)]
#[kube(printcolumn = r#"{"name": "Files", "type": "integer", "jsonPath": ".status.files"}"#)]
#[kube(printcolumn = r#"{"name": "Progress", "type": "string", "jsonPath": ".status.progress"}"#)]
#[kube(printcolumn = r#"{"name": "ETA", "type": "string", "jsonPath": ".status.eta"}"#)]
#[kube(printcolumn = r#"{"name": "Warm", "type": "string", "jsonPath": ".status.warm"}"#)]
#[kube(printcolumn = r#"{"name": "Revision", "type": "string", "jsonPath": ".status.revision"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[x_kube(validation = Rule::new("has(self.cluster) == has(oldSelf.cluster) && (!has(self.cluster) || self.cluster == oldSelf.cluster)").message("cluster is immutable"))]
#[x_kube(validation = Rule::new("!has(self.source.dataset) || !(has(self.include) || has(self.exclude) || has(self.__import__) || has(self.refresh) || has(self.revisionHistoryLimit) || has(self.locks) || has(self.shareWith))")
    .message("with source.dataset, include, exclude, import, refresh, revisionHistoryLimit, locks and shareWith are the owner's to set"))]
#[serde(rename_all = "camelCase")]
pub struct DatasetSpec {
    /// The StorageCluster that holds the Dataset. Optional where there is only one. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 30))]
    pub cluster: Option<String>,
    /// Where the files come from. Changing it, include or exclude makes a new revision.
    pub source: Source,
    /// Globs for the paths to import; all by default. Each must match a file. * stays within a directory, and ** crosses them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(length(max = 1024)))]
    pub include: Vec<String>,
    /// Globs for paths to leave out, even if included.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256), inner(length(max = 1024)))]
    pub exclude: Vec<String>,
    /// How the source is read, and by what pods. Changing the pods restarts a running import, which keeps what it has copied.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub import: Option<Import>,
    /// When to look at the source again. Only what has changed is read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refresh: Option<Refresh>,
    /// One of status.revisions, for pods to get in place of the newest.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(pattern("^[0-9a-f]{6,64}$"))]
    pub revision: Option<String>,
    /// How many revisions to keep besides the newest, and besides any that is pinned or in use; 2 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 0, max = MAX_HISTORY))]
    pub revision_history_limit: Option<i32>,
    /// Revisions that nothing may remove before a time. A lock can only move later, and outlasts its entry here.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 256))]
    pub locks: Vec<RevisionLock>,
    /// The nodes to stage on ahead of time. Any other client node stages files as pods there read them.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warm: Option<Warm>,
    /// When a node's cache is full, a Dataset takes room from those of lower priority; 0 by default. Against other namespaces it counts only as far as the StorageCluster allows.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority: Option<i32>,
    /// The namespaces that may read this Dataset, through source.dataset of one of their own; "*" is all.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    #[schemars(length(max = 128), inner(pattern(r"^(\*|[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?)$")))]
    pub share_with: Vec<String>,
}

/// Each error begins with the field at fault. The API server refuses all of these, and a file may not.
impl DatasetSpec {
    /// How many old revisions to keep.
    pub fn history(&self) -> Result<u8, String> {
        let limit = self.revision_history_limit.unwrap_or(DEFAULT_HISTORY);
        if !(0..=MAX_HISTORY).contains(&limit) {
            return Err(format!("spec.revisionHistoryLimit must be from 0 to {MAX_HISTORY}"));
        }
        Ok(limit as u8)
    }

    /// How often to import again, if at all.
    pub fn refresh_interval(&self) -> Result<Option<Duration>, String> {
        let interval = self.refresh.as_ref().and_then(|refresh| refresh.interval.as_ref());
        interval.map(Interval::duration).transpose().map_err(|error| format!("spec.refresh.interval {error}"))
    }

    /// The limit on the rate of staging, if there is one.
    pub fn bytes_per_second(&self) -> Result<Option<u64>, String> {
        let Some(bandwidth) = self.warm.as_ref().and_then(|warm| warm.bandwidth.as_ref()) else {
            return Ok(None);
        };
        let bytes = bandwidth.bytes().map_err(|error| format!("spec.warm.bandwidth {error}"))?;
        if bytes < MIN_BYTES_PER_SECOND {
            let rule = "is in bytes a second, and must be at least 1Ki: write, for example, 500Mi";
            return Err(format!("spec.warm.bandwidth {rule}"));
        }
        Ok(Some(bytes))
    }

    /// Whether the staged copies are pinned in the nodes' caches.
    pub fn is_pinned(&self) -> bool {
        self.warm.as_ref().is_some_and(|warm| warm.pinned)
    }

    pub fn skips_invalid_names(&self) -> bool {
        self.import.as_ref().is_some_and(|import| import.skip_invalid_names)
    }
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Import {
    /// How many pods share the work.
    #[schemars(range(min = 1, max = 64))]
    pub parallelism: i32,
    /// Leave out, and count, what cannot be a file, instead of failing.
    pub skip_invalid_names: bool,
    /// The labels that the pods' nodes must have.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub node_selector: BTreeMap<String, String>,
    /// Taints that the pods tolerate.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub tolerations: Vec<Toleration>,
    /// Labels for the Job and its pods, such as kueue.x-k8s.io/queue-name.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
    /// Annotations for the pods.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub annotations: BTreeMap<String, String>,
    /// Each pod's requests and limits, in place of the chart's. Write half a CPU as 500m. Under a quota on limits, those that are left out are 1 CPU and 2Gi.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub resources: Option<ResourceRequirements>,
    /// Variables for the pods, such as HTTPS_PROXY.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub env: Vec<EnvVar>,
    /// The pods' PriorityClass.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub priority_class_name: Option<String>,
}

impl Default for Import {
    fn default() -> Self {
        Self {
            parallelism: 1,
            skip_invalid_names: false,
            node_selector: BTreeMap::new(),
            tolerations: Vec::new(),
            labels: BTreeMap::new(),
            annotations: BTreeMap::new(),
            resources: None,
            env: Vec::new(),
            priority_class_name: None,
        }
    }
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct RevisionLock {
    /// One of status.revisions.
    #[schemars(pattern("^[0-9a-f]{6,64}$"))]
    pub revision: String,
    /// A time such as 2030-01-31T00:00:00Z.
    pub until: Time,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Refresh {
    /// How long after each import to start the next, such as 24h.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub interval: Option<Interval>,
    /// Any text, such as the date. Changing it starts a refresh now.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 256))]
    pub request: Option<String>,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Warm {
    /// The labels that the nodes have. Empty means every client node.
    #[serde(default)]
    pub node_selector: BTreeMap<String, String>,
    /// The bytes a second at which each node may warm, such as 500Mi. What pods read is not limited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub bandwidth: Option<Quantity>,
    /// Never evict it from those nodes, and evict any Dataset of this namespace that is neither pinned nor in use to fit it.
    #[serde(default)]
    pub pinned: bool,
}

/// What exists of the Dataset, in the pool and on nodes.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DatasetStatus {
    /// The metadata.generation that this status is about, or -1 until the operator has seen the object.
    pub observed_generation: Option<i64>,
    /// Pending, Importing, Failed (and being tried again), Ready or Warm.
    pub phase: Option<String>,
    /// The StorageCluster that holds it.
    pub cluster: Option<String>,
    /// The files' total size, rounded.
    pub size: Option<String>,
    /// The files' total size.
    pub bytes: Option<i64>,
    /// How many files there are.
    pub files: Option<i64>,
    /// How many names were left out by import.skipInvalidNames.
    pub skipped: Option<i64>,
    /// How much of the latest import is done.
    pub progress: Option<String>,
    /// How fast, while an import runs.
    pub rate: Option<String>,
    /// How much longer the import should take.
    pub eta: Option<String>,
    /// Selected nodes that hold a verified copy, of all selected.
    pub warm: Option<String>,
    /// The label that a node has, with the value "true", while it holds all of the revision.
    pub node_label: Option<String>,
    /// What pods get: the start of a digest of the files' paths, modes and contents.
    pub revision: Option<String>,
    /// The revisions that are kept, newest first, up to 32.
    #[serde(default)]
    pub revisions: Vec<RevisionStatus>,
    /// When an import last succeeded, whether or not it found a change.
    pub last_refresh_time: Option<Time>,
    /// Ready: a verified, protected copy is in the pool. Warm: every selected node has its own. UpToDate: no
    /// refresh is under way, and pods get the revision that the spec asks for. Reconciling: present while a change
    /// of the spec is taking effect. Stalled: present while only another change can help.
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct RevisionStatus {
    /// As spec.revision takes it.
    pub revision: String,
    /// How many files it has.
    pub files: i64,
    /// Their total size.
    pub bytes: i64,
    /// The Hugging Face commit that it was read from.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub commit: Option<String>,
    /// Until when it is locked.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub locked_until: Option<Time>,
}
