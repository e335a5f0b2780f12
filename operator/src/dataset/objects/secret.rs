//! One Dataset's part of the Secret that a namespace's imports share. It is applied with the Dataset's UID as the field
//! manager, so that it leaves the other Datasets' entries alone.

use std::collections::BTreeMap;

use k8s_openapi::{
    ByteString,
    api::core::v1::{KeyToPath, Secret, SecretVolumeSource},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{ResourceExt, api::ObjectMeta};
use millrace_crds::dataset::Dataset;
use millrace_transport::{credential::Credential, keys::CA_FILE};

use crate::{
    dataset::{
        names::{TOKEN_SECRET, uid},
        runs::import_spec,
    },
    kube::{build::owned_by, digest},
};

/// The file in which the importer finds its spec.
pub const SPEC_FILE: &str = "spec.json";

fn token_key(dataset: &Dataset) -> String {
    format!("{}.token", uid(dataset))
}

fn authority_key(dataset: &Dataset) -> String {
    format!("{}.crt", uid(dataset))
}

/// The key of the import's spec, whose URLs may be signed. The key changes with the spec, so a node that has an old
/// copy of the Secret cannot start the import with an old spec.
fn spec_key(dataset: &Dataset) -> String {
    format!("{}.{}.json", uid(dataset), digest(&import_spec(dataset)))
}

/// The Secret with the import's token, the pool's certificate authority and the import's spec.
pub fn token_secret(dataset: &Dataset, token: &Credential, authority: &str) -> Secret {
    let entries = [
        (token_key(dataset), token.to_string()),
        (authority_key(dataset), authority.into()),
        (spec_key(dataset), import_spec(dataset)),
    ];
    secret(dataset, entries.map(|(key, text)| (key, ByteString(text.into_bytes()))).into())
}

/// The Secret with none of the Dataset's entries. Applying it removes them.
pub fn emptied_token_secret(dataset: &Dataset) -> Secret {
    secret(dataset, BTreeMap::new())
}

fn secret(dataset: &Dataset, data: BTreeMap<String, ByteString>) -> Secret {
    let metadata = ObjectMeta {
        name: Some(TOKEN_SECRET.into()),
        namespace: dataset.namespace(),
        // An object can have many owners, but only one controller.
        owner_references: Some(vec![OwnerReference { controller: Some(false), ..owned_by(dataset) }]),
        ..ObjectMeta::default()
    };
    Secret { metadata, data: Some(data), ..Secret::default() }
}

/// A volume with this Dataset's entries, and no other's.
pub fn credentials_volume(dataset: &Dataset) -> SecretVolumeSource {
    let file = |key, path: &str| KeyToPath { key, path: path.into(), mode: None };
    let items = vec![
        file(token_key(dataset), "token"),
        file(authority_key(dataset), CA_FILE),
        file(spec_key(dataset), SPEC_FILE),
    ];
    SecretVolumeSource {
        secret_name: Some(TOKEN_SECRET.into()),
        items: Some(items),
        ..SecretVolumeSource::default()
    }
}
