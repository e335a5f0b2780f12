//! What an administrator allows each namespace in a pool.

use std::time::Duration;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::{Interval, Quantity};

pub const DEFAULT_LONGEST_LOCK: Duration = Duration::from_hours(24 * 366);

#[derive(JsonSchema, Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct NamespacePolicy {
    /// A namespace, or "*" for all. A field that a namespace's own entry leaves out is taken from "*".
    #[schemars(length(max = 63), pattern(r"^(\*|[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?)$"))]
    pub name: String,
    /// The bytes a second that all of its pods may read from and write to volumes, such as 10Gi; at least 1Mi.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "bandwidth")]
    pub max_bandwidth: Option<Quantity>,
    /// The operations a second that all of its pods may make on volumes.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schemars(range(min = 10))]
    pub max_iops: Option<i64>,
    /// The most of each node's cache that its Datasets may have.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    #[schemars(schema_with = "Quantity::schema_in_list")]
    pub cache_size: Option<Quantity>,
    /// Whether its Datasets may set warm.pinned; true by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub may_pin: Option<bool>,
    /// The highest priority that its Datasets have against those of other namespaces; 0 by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub max_priority: Option<i32>,
    /// How far ahead it may lock a snapshot or a revision; 8784h, which is 366 days, by default.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub longest_lock: Option<Interval>,
}

impl NamespacePolicy {
    /// What holds for a namespace, given all entries.
    pub fn of(entries: &[Self], namespace: &str) -> Self {
        let entry = |name: &str| entries.iter().find(|entry| entry.name == name).cloned().unwrap_or_default();
        let own = entry(namespace);
        let any = entry("*");
        Self {
            name: namespace.into(),
            max_bandwidth: own.max_bandwidth.or(any.max_bandwidth),
            max_iops: own.max_iops.or(any.max_iops),
            cache_size: own.cache_size.or(any.cache_size),
            may_pin: own.may_pin.or(any.may_pin),
            max_priority: own.max_priority.or(any.max_priority),
            longest_lock: own.longest_lock.or(any.longest_lock),
        }
    }

    pub fn longest_lock(&self) -> Duration {
        self.longest_lock
            .as_ref()
            .and_then(|interval| interval.duration().ok())
            .unwrap_or(DEFAULT_LONGEST_LOCK)
    }
}

/// A size that is too small to be meant, such as bits for bytes or a missing unit, would stall the namespace's pods.
fn bandwidth(generator: &mut schemars::SchemaGenerator) -> schemars::Schema {
    let mut schema = Quantity::schema_in_list(generator);
    let pattern = r"^([1-9][0-9]{0,9}(\.[0-9]{1,9})?[MGTP]|0\.[0-9]{1,2}[GTP])i?B?$";
    schema.insert("minimum".into(), (1 << 20).into());
    schema.insert("pattern".into(), pattern.into());
    schema
}
