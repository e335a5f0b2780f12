//! Short digests for names and annotations. They must be the same in every release, or an upgrade would restart every
//! pod and refresh every Dataset.

use serde::Serialize;

/// Sixteen hexadecimal digits that stand for the text.
pub fn digest(text: &str) -> String {
    format!("{:.16}", blake3::hash(text.as_bytes()).to_string())
}

/// The digest of an object's JSON. The keys are sorted first, so the order of a struct's fields does not matter.
pub fn digest_object(object: &impl Serialize) -> String {
    digest(&serde_json::json!(object).to_string())
}
