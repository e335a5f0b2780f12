//! One Dataset's part of the Secret that a namespace's Jobs share.

use k8s_openapi::api::core::v1::{Secret, SecretVolumeSource};
use millrace_crds::dataset::Dataset;
use millrace_transport::credential::Credential;

use crate::{
    dataset::{names::uid, runs::import_spec},
    kube::digest,
    pool::tokens,
};

/// The file in which the importer finds its spec.
pub const SPEC_FILE: &str = "spec.json";

/// The key of the import's spec, whose URLs may be signed. The key changes with the spec, so a node that has an old
/// copy of the Secret cannot start the import with an old spec.
fn spec_key(dataset: &Dataset) -> String {
    format!("{}.{}.json", uid(dataset), digest(&import_spec(dataset)))
}

/// The Secret with the import's token, the pool's certificate authority and the import's spec.
pub fn token_secret(dataset: &Dataset, token: &Credential, authority: &str) -> Secret {
    let mut entries = tokens::entries(dataset, token, authority);
    entries.insert(spec_key(dataset), import_spec(dataset));
    tokens::secret(dataset, entries)
}

/// The Secret with none of the Dataset's entries. Applying it removes them.
pub fn emptied_token_secret(dataset: &Dataset) -> Secret {
    tokens::secret(dataset, Default::default())
}

/// A volume with this Dataset's entries, and no other's.
pub fn credentials_volume(dataset: &Dataset) -> SecretVolumeSource {
    tokens::volume(dataset, Some((spec_key(dataset), SPEC_FILE)))
}
