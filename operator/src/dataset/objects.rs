//! The Kubernetes objects that a Dataset becomes.

use kube::ResourceExt;
use millrace_crds::dataset::Dataset;
use millrace_csi::handle::Handle;
use millrace_transport::credential::Credential;
use serde_json::{Value, json};

use super::{UID_LABEL, job::import_spec};
use crate::api::{digest, owned_by};

/// One Secret holds the tokens and specs of all a namespace's imports, each under its own field manager. With a
/// fixed name, the operator needs no right over any other Secret there.
pub const TOKEN_SECRET: &str = "millrace-import-tokens";
/// A claim must ask for something, and is made before the size is known.
const REQUEST_BYTES: u64 = 1 << 20;
pub const VOLUME_PREFIX: &str = "dataset-";
pub const NODE_LABEL_PREFIX: &str = "warm.millrace.dev/";
const MAX_LABEL_NAME_BYTES: usize = 63;

pub fn uid(dataset: &Dataset) -> String {
    dataset.uid().unwrap_or_default()
}

/// The name of its PersistentVolume, of its claim in the pool's catalog, and of its volume unless it reads
/// another Dataset's.
pub fn volume_name(dataset: &Dataset) -> String {
    format!("{VOLUME_PREFIX}{}", uid(dataset))
}

/// It can be known before the Dataset exists, so that a Job's manifest can name it.
pub fn node_label(dataset: &Dataset) -> String {
    let name = format!("{}.{}", dataset.namespace().unwrap_or_default(), dataset.name_any());
    match name.len() {
        ..=MAX_LABEL_NAME_BYTES => format!("{NODE_LABEL_PREFIX}{name}"),
        _ => format!("{NODE_LABEL_PREFIX}{name:.46}-{}", digest(&name)),
    }
}

pub fn metadata(dataset: &Dataset, name: &str) -> Value {
    json!({"name": name, "namespace": dataset.namespace(), "labels": {UID_LABEL: uid(dataset)}, "ownerReferences": owned_by(dataset)})
}

/// The selector keeps it from binding to anything but the Dataset's own volume, which appears at Ready.
pub fn claim(dataset: &Dataset) -> Value {
    json!({
        "apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": metadata(dataset, &dataset.name_any()),
        "spec": {
            "accessModes": ["ReadOnlyMany"], "storageClassName": "", "selector": {"matchLabels": {UID_LABEL: uid(dataset)}},
            "resources": {"requests": {"storage": REQUEST_BYTES.to_string()}},
        },
    })
}

/// It is retained: the data goes with the Dataset, not with its claim.
pub fn volume(dataset: &Dataset, cluster: &str, claim_uid: &str, bytes: u64) -> Value {
    let handle = Handle { cluster: cluster.into(), name: volume_name(dataset) };
    json!({
        "apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": handle.name, "labels": {UID_LABEL: uid(dataset)}},
        "spec": {
            "accessModes": ["ReadOnlyMany"], "persistentVolumeReclaimPolicy": "Retain",
            "capacity": {"storage": format!("{}Mi", bytes.div_ceil(REQUEST_BYTES).max(1))},
            "claimRef": {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "namespace": dataset.namespace(), "name": dataset.name_any(), "uid": claim_uid},
            "csi": {"driver": millrace_csi::DRIVER_NAME, "volumeHandle": handle.to_string(), "readOnly": true},
        },
    })
}

/// Where the Secret has the import's spec, whose URLs may be signed. The key changes with the spec, so a node that
/// has an old copy of the Secret cannot start the import with an old spec.
pub fn spec_key(dataset: &Dataset) -> String {
    format!("{}.{}.json", uid(dataset), digest(&import_spec(dataset)))
}

/// With no credential, the Dataset's entries are removed.
pub fn token(dataset: &Dataset, credential: Option<(&Credential, &str)>) -> Value {
    let mut owners = owned_by(dataset);
    owners[0]["controller"] = false.into();
    let encoded = |text: String| k8s_openapi::ByteString(text.into_bytes());
    let data = credential.map_or(json!({}), |(token, authority)| {
        json!({
            format!("{}.token", uid(dataset)): encoded(token.to_string()),
            format!("{}.crt", uid(dataset)): encoded(authority.into()),
            spec_key(dataset): encoded(import_spec(dataset)),
        })
    });
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": TOKEN_SECRET, "namespace": dataset.namespace(), "ownerReferences": owners}, "data": data})
}
