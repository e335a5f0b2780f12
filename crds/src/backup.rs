//! The Backup and Restore resources.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Interval;

/// What to back up, where to, and how often.
#[derive(CustomResource, KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "storage.millrace.dev",
    version = "v1alpha1",
    kind = "Backup",
    namespaced,
    category = "millrace"
)]
#[kube(
    status = "BackupStatus",
    doc = "Sends a claim or a Dataset to an S3 bucket at regular times, encrypted, and only what has changed."
)]
#[kube(printcolumn = r#"{"name": "Bucket", "type": "string", "jsonPath": ".spec.bucket.url"}"#)]
#[kube(printcolumn = r#"{"name": "Interval", "type": "string", "jsonPath": ".spec.interval"}"#)]
#[kube(
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Ready\")].status"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Reason", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Ready\")].reason"}"#
)]
#[kube(printcolumn = r#"{"name": "Last-good", "type": "date", "jsonPath": ".status.lastBackupTime"}"#)]
#[kube(printcolumn = r#"{"name": "Sent", "type": "string", "jsonPath": ".status.sent"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[kube(validation = Rule::new("size(self.metadata.name) <= 40").message("the name must have at most 40 characters, since it begins the names of Snapshots"))]
#[x_kube(validation = Rule::new("has(self.claimName) != has(self.dataset)").message("set exactly one of claimName and dataset"))]
#[x_kube(validation = Rule::new("(has(self.claimName) ? has(oldSelf.claimName) && self.claimName == oldSelf.claimName : has(self.dataset) && has(oldSelf.dataset) && self.dataset == oldSelf.dataset) && self.bucket.url == oldSelf.bucket.url")
    .message("claimName, dataset and bucket.url are immutable: make another Backup"))]
#[serde(rename_all = "camelCase")]
pub struct BackupSpec {
    /// The PersistentVolumeClaim to back up, in this namespace. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub claim_name: Option<String>,
    /// The Dataset whose newest revision to back up, in this namespace. Immutable.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 253))]
    pub dataset: Option<String>,
    /// Where the backups go. Each Backup needs a prefix of its own.
    pub bucket: Bucket,
    /// The time between backups, such as 24h. They fall on multiples of it, so 24h is at midnight UTC.
    pub interval: Interval,
    /// How many of the newest backups to keep in the bucket. Older ones are pruned once they are not locked.
    #[schemars(range(min = 1, max = 1000))]
    pub keep: i32,
    /// How long S3 Object Lock keeps each backup, in compliance mode, such as 720h. The bucket must have Object Lock.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lock_for: Option<Interval>,
}

#[derive(JsonSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Bucket {
    /// s3://bucket/prefix/.
    #[schemars(length(max = 2048), pattern("^s3://[^/]"))]
    pub url: String,
    /// The server, such as https://s3.example.com. AWS by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 2048), pattern("^https?://[^/]"))]
    pub endpoint: Option<String>,
    /// The bucket's region; us-east-1 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(max = 64))]
    pub region: Option<String>,
    /// A Secret in this namespace, with MILLRACE_BACKUP_KEY, AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and, unless a public authority vouches for the server, ca.crt.
    #[schemars(length(min = 1, max = 253))]
    pub secret_name: String,
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BackupStatus {
    /// The metadata.generation that this status is about, or -1 until the operator has seen the object.
    pub observed_generation: Option<i64>,
    /// The moment that the last good backup is of.
    pub last_backup_time: Option<Time>,
    /// Its name in the bucket, as a Restore takes it.
    pub last_backup: Option<String>,
    /// How much it sent.
    pub sent: Option<String>,
    /// The Snapshot, or the Dataset's revision, that it is of.
    pub last_source: Option<String>,
    /// Ready: the latest backup is in the bucket, and has been read back.
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

/// Which backup to bring back.
#[derive(CustomResource, KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "storage.millrace.dev",
    version = "v1alpha1",
    kind = "Restore",
    namespaced,
    category = "millrace"
)]
#[kube(
    doc = "A backup in an S3 bucket. A new claim that names this in its dataSourceRef starts with the backup's files."
)]
#[kube(printcolumn = r#"{"name": "Bucket", "type": "string", "jsonPath": ".spec.bucket.url"}"#)]
#[kube(printcolumn = r#"{"name": "Backup", "type": "string", "jsonPath": ".spec.backup"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[serde(rename_all = "camelCase")]
pub struct RestoreSpec {
    /// Where the backups are.
    pub bucket: Bucket,
    /// A name that `millrace offsite list` shows. The newest by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(length(min = 1, max = 64))]
    pub backup: Option<String>,
}
