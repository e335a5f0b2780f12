//! The names and labels of what is made for a Dataset.

use kube::{ResourceExt, api::ObjectMeta};
use millrace_crds::dataset::Dataset;

use crate::kube::{
    build::{TextMap, owned_by, text_map},
    digest,
};

/// The label, with the Dataset's UID, of everything that is made for a Dataset.
pub const UID_LABEL: &str = "millrace.dev/dataset-uid";
pub const VOLUME_PREFIX: &str = "dataset-";
pub const NODE_LABEL_PREFIX: &str = "warm.millrace.dev/";
const MAX_LABEL_NAME_BYTES: usize = 63;

pub fn uid(dataset: &Dataset) -> String {
    dataset.uid().unwrap_or_default()
}

/// The name of the Dataset's PersistentVolume, of its claim in the pool's catalog, and of its volume unless it reads
/// another Dataset's.
pub fn volume_name(dataset: &Dataset) -> String {
    format!("{VOLUME_PREFIX}{}", uid(dataset))
}

/// The label of the nodes that are warm for the Dataset. It can be known before the Dataset exists, so that a Job's
/// manifest can name it.
pub fn node_label(dataset: &Dataset) -> String {
    let name = format!("{}.{}", dataset.namespace().unwrap_or_default(), dataset.name_any());
    match name.len() {
        ..=MAX_LABEL_NAME_BYTES => format!("{NODE_LABEL_PREFIX}{name}"),
        _ => format!("{NODE_LABEL_PREFIX}{name:.46}-{}", digest(&name)),
    }
}

/// The labels that select what was made for the Dataset.
pub fn labels(dataset: &Dataset) -> TextMap {
    text_map([(UID_LABEL, &uid(dataset))])
}

/// The metadata of an object in the Dataset's namespace, which is deleted with the Dataset.
pub fn metadata(dataset: &Dataset, name: String) -> ObjectMeta {
    ObjectMeta {
        name: Some(name),
        namespace: dataset.namespace(),
        labels: Some(labels(dataset)),
        owner_references: Some(vec![owned_by(dataset)]),
        ..ObjectMeta::default()
    }
}
