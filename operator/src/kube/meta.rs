//! Questions about the metadata of any object.

use kube::{Resource, ResourceExt};

/// Whether the object has been deleted, and is waiting for its finalizers or its grace period.
pub fn is_deleted(object: &impl Resource) -> bool {
    object.meta().deletion_timestamp.is_some()
}

pub fn has_finalizer(object: &impl Resource, finalizer: &str) -> bool {
    object.finalizers().iter().any(|name| name == finalizer)
}
