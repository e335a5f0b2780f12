//! The Secret through which a namespace's Jobs get their tokens for a pool.
//!
//! It has a fixed name, so the operator needs no right over any other Secret there. Each Job's entries are applied with
//! the UID of the Job's owner as the field manager, so that they leave the others alone.

use std::collections::BTreeMap;

use k8s_openapi::{
    ByteString,
    api::core::v1::{KeyToPath, Secret, SecretVolumeSource},
    apimachinery::pkg::apis::meta::v1::OwnerReference,
};
use kube::{Resource, ResourceExt, api::ObjectMeta};
use millrace_core::clock::unix_seconds;
use millrace_transport::{credential::Credential, keys::CA_FILE};

use crate::kube::build::owned_by;

pub const SECRET: &str = "millrace-import-tokens";
/// A token is replaced this often, and lasts from one to two such periods.
const PERIOD_S: u64 = 1800;

/// When a token that is issued now ends.
pub fn expiry_s() -> u64 {
    (unix_seconds() / PERIOD_S + 2) * PERIOD_S
}

fn key(owner: &impl Resource, ending: &str) -> String {
    format!("{}.{ending}", owner.meta().uid.as_deref().unwrap_or_default())
}

/// The entries with a token and the pool's certificate authority.
pub fn entries(owner: &impl Resource, token: &Credential, authority: &str) -> BTreeMap<String, String> {
    BTreeMap::from([(key(owner, "token"), token.to_string()), (key(owner, "crt"), authority.into())])
}

/// The Secret with exactly these entries of one owner. Applying it with none removes them.
pub fn secret<K: Resource<DynamicType = ()>>(owner: &K, entries: BTreeMap<String, String>) -> Secret {
    let metadata = ObjectMeta {
        name: Some(SECRET.into()),
        namespace: owner.namespace(),
        // An object can have many owners, but only one controller.
        owner_references: Some(vec![OwnerReference { controller: Some(false), ..owned_by(owner) }]),
        ..ObjectMeta::default()
    };
    let data = entries.into_iter().map(|(key, text)| (key, ByteString(text.into_bytes()))).collect();
    Secret { metadata, data: Some(data), ..Secret::default() }
}

/// A volume with one owner's token and authority, and with further entries, each as a key and a file's name.
pub fn volume(owner: &impl Resource, further: Option<(String, &str)>) -> SecretVolumeSource {
    let files = [(key(owner, "token"), "token"), (key(owner, "crt"), CA_FILE)].into_iter().chain(further);
    let items = files.map(|(key, path)| KeyToPath { key, path: path.into(), mode: None }).collect();
    SecretVolumeSource {
        secret_name: Some(SECRET.into()),
        items: Some(items),
        ..SecretVolumeSource::default()
    }
}
