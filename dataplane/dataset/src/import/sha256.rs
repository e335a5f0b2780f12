//! Checking a file against the SHA-256 that its source gives for it.
//!
//! An empty file is checked when it is planned, and a file of one piece when it is packed. A larger file may be packed
//! by several workers, and so is read back from the pool before the revision is published.

use ring::digest::{Context, Digest, SHA256};

use crate::manifest::Object;

#[derive(Debug, thiserror::Error)]
#[error(
    "{name:?} has the SHA-256 {}, which is not what was expected: check the file, and its sha256 in spec.source",
    hex::encode(.found)
)]
pub struct Mismatch {
    name: String,
    found: Digest,
}

/// The SHA-256 of a file's bytes so far.
pub struct Sha256(Context);

impl Sha256 {
    pub fn new() -> Self {
        Self(Context::new(&SHA256))
    }

    pub fn update(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    /// Compares the bytes with the object's SHA-256, if it has one.
    pub fn check(self, object: &Object) -> Result<(), Mismatch> {
        let found = self.0.finish();
        match &object.sha256 {
            Some(expected) if expected[..] != *found.as_ref() => {
                Err(Mismatch { name: object.name().into(), found })
            }
            _ => Ok(()),
        }
    }
}
