//! The Snapshot and SnapshotSchedule resources.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};
use kube::{CustomResource, KubeSchema};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Interval;

/// Which claim to keep, and for how long at least.
#[derive(CustomResource, KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "storage.millrace.dev",
    version = "v1alpha1",
    kind = "Snapshot",
    namespaced,
    category = "millrace"
)]
#[kube(
    status = "SnapshotStatus",
    doc = "A claim's files as they were at one moment. Pods see them at .snapshots/NAME, and a new claim can start with them."
)]
#[kube(printcolumn = r#"{"name": "Claim", "type": "string", "jsonPath": ".spec.claimName"}"#)]
#[kube(
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Ready\")].status"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Reason", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Ready\")].reason"}"#
)]
#[kube(printcolumn = r#"{"name": "Time", "type": "string", "jsonPath": ".status.time"}"#)]
#[kube(printcolumn = r#"{"name": "Size", "type": "string", "jsonPath": ".status.size"}"#)]
#[kube(printcolumn = r#"{"name": "Locked-until", "type": "string", "jsonPath": ".status.lockedUntil"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[kube(validation = Rule::new("self.spec == oldSelf.spec || !has(oldSelf.status) || !has(oldSelf.status.lockedUntil) || (has(self.spec.lockedUntil) && self.spec.lockedUntil >= oldSelf.status.lockedUntil)")
    .message("lockedUntil can only move later than status.lockedUntil"))]
#[x_kube(validation = Rule::new("self.claimName == oldSelf.claimName").message("claimName is immutable"))]
#[serde(rename_all = "camelCase")]
pub struct SnapshotSpec {
    /// The PersistentVolumeClaim, in this namespace. Immutable.
    #[schemars(length(min = 1, max = 253))]
    pub claim_name: String,
    /// A time such as 2030-01-31T00:00:00Z, before which nothing can remove the snapshot. It can only move later.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub locked_until: Option<Time>,
    /// Take no new snapshot, and stand for the one that an earlier object of this name has left in the pool.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub adopt: bool,
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SnapshotStatus {
    /// The metadata.generation that this status is about, or -1 until the operator has seen the object.
    pub observed_generation: Option<i64>,
    /// When it was taken.
    pub time: Option<Time>,
    /// The size of its files, rounded. A claim that starts with them must ask for at least `bytes`.
    pub size: Option<String>,
    /// The size of its files.
    pub bytes: Option<i64>,
    /// The StorageCluster and the snapshot's name in its pool, as CLUSTER/NAME.
    pub handle: Option<String>,
    /// The volume that it is of, by its name in the pool. A claim that is made again has another.
    pub volume: Option<String>,
    /// Until when the pool has it locked.
    pub locked_until: Option<Time>,
    /// Ready: it has been taken, and is locked as the spec asks.
    #[serde(default)]
    pub conditions: Vec<Condition>,
}

/// How often to take snapshots of a claim, and how many to keep.
#[derive(CustomResource, KubeSchema, Clone, Debug, PartialEq, Serialize, Deserialize)]
#[kube(
    group = "storage.millrace.dev",
    version = "v1alpha1",
    kind = "SnapshotSchedule",
    namespaced,
    category = "millrace"
)]
#[kube(
    status = "ScheduleStatus",
    doc = "Makes a Snapshot of a claim at regular times, and deletes the oldest."
)]
#[kube(printcolumn = r#"{"name": "Claim", "type": "string", "jsonPath": ".spec.claimName"}"#)]
#[kube(printcolumn = r#"{"name": "Interval", "type": "string", "jsonPath": ".spec.interval"}"#)]
#[kube(printcolumn = r#"{"name": "Keep", "type": "integer", "jsonPath": ".spec.keep"}"#)]
#[kube(
    printcolumn = r#"{"name": "Ready", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Ready\")].status"}"#
)]
#[kube(
    printcolumn = r#"{"name": "Reason", "type": "string", "jsonPath": ".status.conditions[?(@.type==\"Ready\")].reason"}"#
)]
#[kube(printcolumn = r#"{"name": "Last", "type": "date", "jsonPath": ".status.lastSnapshotTime"}"#)]
#[kube(printcolumn = r#"{"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"}"#)]
#[kube(validation = Rule::new("size(self.metadata.name) <= 40").message("the name must have at most 40 characters, since it begins the names of Snapshots"))]
#[x_kube(validation = Rule::new("self.claimName == oldSelf.claimName").message("claimName is immutable"))]
#[serde(rename_all = "camelCase")]
pub struct SnapshotScheduleSpec {
    /// The PersistentVolumeClaim, in this namespace. Immutable.
    #[schemars(length(min = 1, max = 253))]
    pub claim_name: String,
    /// The time between snapshots, such as 1h. They fall on multiples of it, so 24h is at midnight UTC.
    pub interval: Interval,
    /// How many of the newest to keep, of each volume that the claim has had. Older ones are deleted once they are not locked.
    #[schemars(range(min = 1, max = 1000))]
    pub keep: i32,
    /// How long to lock each snapshot for, such as 168h.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lock_for: Option<Interval>,
}

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct ScheduleStatus {
    /// The metadata.generation that this status is about, or -1 until the operator has seen the object.
    pub observed_generation: Option<i64>,
    /// When a Snapshot was last asked for.
    pub last_schedule_time: Option<Time>,
    /// When the newest that is kept was taken.
    pub last_snapshot_time: Option<Time>,
    /// Ready: the latest snapshot has been taken.
    #[serde(default)]
    pub conditions: Vec<Condition>,
}
