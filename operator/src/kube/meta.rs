//! Questions about the metadata of any object.

use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::{Resource, ResourceExt};
use millrace_core::clock::unix_seconds;

/// Whether the object has been deleted, and is waiting for its finalizers or its grace period.
pub fn is_deleted(object: &impl Resource) -> bool {
    object.meta().deletion_timestamp.is_some()
}

pub fn has_finalizer(object: &impl Resource, finalizer: &str) -> bool {
    object.finalizers().iter().any(|name| name == finalizer)
}

/// Whether the time is known, and is more than `seconds` ago.
pub fn is_older_than(time: Option<&Time>, seconds: i64) -> bool {
    time.is_some_and(|time| time.0.as_second() + seconds < unix_seconds() as i64)
}

/// A time in seconds since the Unix epoch, as objects have it.
pub fn time_at(unix_s: u64) -> Time {
    Time(
        i64::try_from(unix_s)
            .ok()
            .and_then(|seconds| Timestamp::from_second(seconds).ok())
            .unwrap_or(Timestamp::MAX),
    )
}

pub fn unix_s_of(time: &Time) -> u64 {
    time.0.as_second().max(0) as u64
}
