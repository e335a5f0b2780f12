//! The Dataset resource.

use std::collections::BTreeMap;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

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
    doc = "Read-only files, imported once and staged on local disks, with a PersistentVolumeClaim of the same name."
)]
#[kube(validation = Rule::new(
    "!has(oldSelf.status) || !has(oldSelf.status.revision) || (self.spec.source == oldSelf.spec.source && self.spec.include == oldSelf.spec.include && self.spec.exclude == oldSelf.spec.exclude)"
).message("source, include and exclude cannot change once the Dataset is imported; make a new Dataset"))]
#[kube(printcolumn = r#"{"name": "Phase", "type": "string", "jsonPath": ".status.phase"}"#)]
#[kube(printcolumn = r#"{"name": "Size", "type": "string", "jsonPath": ".status.size"}"#)]
#[kube(printcolumn = r#"{"name": "Files", "type": "integer", "jsonPath": ".status.files"}"#)]
#[kube(printcolumn = r#"{"name": "Progress", "type": "string", "jsonPath": ".status.progress"}"#)]
#[kube(printcolumn = r#"{"name": "ETA", "type": "string", "jsonPath": ".status.eta"}"#)]
#[kube(printcolumn = r#"{"name": "Warm", "type": "string", "jsonPath": ".status.warm"}"#)]
#[kube(printcolumn = r#"{"name": "Revision", "type": "string", "jsonPath": ".status.revision"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[x_kube(validation = Rule::new("has(self.cluster) == has(oldSelf.cluster) && (!has(self.cluster) || self.cluster == oldSelf.cluster)").message("cluster is immutable"))]
#[serde(rename_all = "camelCase")]
pub struct DatasetSpec {
    /// The StorageCluster that holds the Dataset. Optional where there is only one. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 30))]
    pub cluster: Option<String>,
    /// Where the files come from.
    pub source: Source,
    /// Globs for the paths to import; all by default. * stays within a directory, and ** crosses them.
    #[serde(default)]
    #[schemars(length(max = 256), inner(length(max = 1024)))]
    pub include: Vec<String>,
    /// Globs for paths to leave out, even if included.
    #[serde(default)]
    #[schemars(length(max = 256), inner(length(max = 1024)))]
    pub exclude: Vec<String>,
    /// The nodes to stage on ahead of time. Any other client node stages when a pod there needs it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warm: Option<Warm>,
}

#[derive(KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[x_kube(validation = Rule::new("has(self.s3)").message("source must have s3"))]
pub struct Source {
    /// Every object under a prefix, in S3 or a server that speaks its protocol.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub s3: Option<S3Source>,
    /// Only for `millrace dataset stage`, and so not in the CRD.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(skip)]
    pub directory: Option<DirectorySource>,
}

#[derive(KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct S3Source {
    /// s3://bucket/prefix/. The prefix is a folder: "corpus" does not match "corpus-old/".
    #[schemars(length(max = 2048))]
    #[x_kube(validation = Rule::new("self.matches('^s3://[^/]')").message("url must look like s3://bucket/prefix/"))]
    pub url: String,
    /// The server, such as https://minio.storage.svc:9000, which is addressed in path style. AWS by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 2048))]
    #[x_kube(validation = Rule::new("self.matches('^https?://[^/]')").message("endpoint must begin with http:// or https://"))]
    pub endpoint: Option<String>,
    /// The bucket's region; us-east-1 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub region: Option<String>,
    /// A Secret in this namespace with AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, if needed,
    /// AWS_SESSION_TOKEN. Without one, requests are anonymous.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub secret_name: Option<String>,
    /// PEM certificates to trust for the endpoint, in place of the public authorities.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 65536))]
    pub ca_bundle: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DirectorySource {
    pub path: String,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Warm {
    /// The labels that the nodes have. Empty means every client node.
    #[serde(default)]
    pub node_selector: BTreeMap<String, String>,
}

/// What exists of the Dataset, in the pool and on nodes.
#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct DatasetStatus {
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
    /// How much has been imported.
    pub progress: Option<String>,
    /// How much longer the import should take.
    pub eta: Option<String>,
    /// Selected nodes that hold a verified copy, of all selected.
    pub warm: Option<String>,
    /// The start of a digest of the files' paths, modes and contents.
    pub revision: Option<String>,
    /// The name of its volume in the pool, and of its PersistentVolume, once it is imported.
    pub volume: Option<String>,
    /// Ready: a verified, protected copy is in the pool. Warm: every selected node has its own.
    #[serde(default)]
    pub conditions: Vec<Condition>,
}
