//! The VolumeGrant and SharedVolume resources, by which one namespace offers a volume and another takes the offer up.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// What is offered, and to whom.
#[derive(CustomResource, KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "storage.millrace.dev",
    version = "v1alpha1",
    kind = "VolumeGrant",
    namespaced,
    category = "millrace"
)]
#[kube(
    status = "ShareStatus",
    doc = "Lets other namespaces mount a claim, or one folder of it. Deleting it takes that back from running pods too."
)]
#[kube(printcolumn = r#"{"name": "Claim", "type": "string", "jsonPath": ".spec.claimName"}"#)]
#[kube(printcolumn = r#"{"name": "Path", "type": "string", "jsonPath": ".spec.path"}"#)]
#[kube(printcolumn = r#"{"name": "Writable", "type": "boolean", "jsonPath": ".spec.writable"}"#)]
#[kube(
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Ready\")].status"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Reason", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Ready\")].reason"}"#
)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[x_kube(validation = Rule::new("self.claimName == oldSelf.claimName").message("claimName is immutable"))]
#[serde(rename_all = "camelCase")]
pub struct VolumeGrantSpec {
    /// The PersistentVolumeClaim, in this namespace. Immutable.
    #[schemars(length(min = 1, max = 253))]
    pub claim_name: String,
    /// The folder to offer, from the volume's root. All of the volume by default.
    #[serde(default, skip_serializing_if = "String::is_empty")]
    #[schemars(length(max = 4096))]
    pub path: String,
    /// The namespaces that may use it, through a SharedVolume of their own; "*" is all.
    #[schemars(length(min = 1, max = 128), inner(pattern(r"^(\*|[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?)$")))]
    pub namespaces: Vec<String>,
    /// Whether they may change the files. What they write counts against this claim's size.
    #[serde(default)]
    pub writable: bool,
}

/// Which offer to take up.
#[derive(CustomResource, KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "storage.millrace.dev",
    version = "v1alpha1",
    kind = "SharedVolume",
    namespaced,
    category = "millrace"
)]
#[kube(
    status = "ShareStatus",
    doc = "Another namespace's volume, or one folder of it, with a PersistentVolumeClaim of the same name."
)]
#[kube(printcolumn = r#"{"name": "From", "type": "string", "jsonPath": ".spec.grant.namespace"}"#)]
#[kube(printcolumn = r#"{"name": "Grant", "type": "string", "jsonPath": ".spec.grant.name"}"#)]
#[kube(
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Ready\")].status"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Reason", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Ready\")].reason"}"#
)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[x_kube(validation = Rule::new("self.grant == oldSelf.grant").message("grant is immutable"))]
#[serde(rename_all = "camelCase")]
pub struct SharedVolumeSpec {
    /// A VolumeGrant that lists this namespace. Immutable.
    pub grant: GrantReference,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GrantReference {
    /// The namespace of the volume's owner.
    #[schemars(length(min = 1, max = 63))]
    pub namespace: String,
    /// The VolumeGrant's name.
    #[schemars(length(min = 1, max = 253))]
    pub name: String,
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ShareStatus {
    /// The metadata.generation that this status is about, or -1 until the operator has seen the object.
    pub observed_generation: Option<i64>,
    /// Ready: pods can mount the folder.
    #[serde(default)]
    pub conditions: Vec<Condition>,
}
