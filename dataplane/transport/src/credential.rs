//! Who may do what.
//!
//! A credential is a set of claims and a secret derived from them with the cluster key. A server holds
//! the key, so it can derive the secret of any claims that a peer presents; the secret is never sent.

use std::{fmt, io, path::PathBuf, str::FromStr};

use millrace_core::{clock::unix_seconds, ids::VolumeId, record};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Permissions {
    /// Millrace's own daemons.
    Cluster,
    /// An import Job: one volume, until a time.
    Volume { volume: VolumeId, expires_unix_s: u64 },
}

impl Permissions {
    pub fn expired(self) -> bool {
        matches!(self, Self::Volume { expires_unix_s, .. } if expires_unix_s <= unix_seconds())
    }

    pub fn allows(self, wanted: VolumeId) -> bool {
        match self {
            Self::Cluster => true,
            Self::Volume { volume, .. } => volume == wanted,
        }
    }
}

pub(crate) fn random_bytes() -> [u8; 32] {
    let mut bytes = [0; 32];
    crate::keys::provider().secure_random.fill(&mut bytes).expect("the kernel has getrandom");
    bytes
}

/// Never empty. The first issues credentials; during a rotation, a second is accepted too.
#[derive(Clone)]
pub struct ClusterKey(pub(crate) Vec<[u8; 32]>);

impl ClusterKey {
    pub fn generate() -> Self {
        Self(vec![random_bytes()])
    }

    pub fn issue(&self, claims: Permissions) -> Credential {
        self.accepted(claims).next().expect("never empty")
    }

    /// One for each key. They tell clusters apart, and reveal nothing of the keys.
    pub fn fingerprints(&self) -> std::collections::BTreeSet<String> {
        self.0
            .iter()
            .map(|key| hex::encode(blake3::derive_key("millrace cluster key fingerprint", key)))
            .collect()
    }

    pub(crate) fn accepted(&self, claims: Permissions) -> impl Iterator<Item = Credential> {
        self.0.iter().map(move |key| Credential {
            claims,
            secret: *blake3::keyed_hash(key, &record::stored(&claims)).as_bytes(),
        })
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Credential {
    pub(crate) claims: Permissions,
    pub(crate) secret: [u8; 32],
}

/// The token that goes in a Secret.
impl fmt::Display for Credential {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(record::stored(self)))
    }
}

impl FromStr for Credential {
    type Err = io::Error;

    fn from_str(token: &str) -> io::Result<Self> {
        let parsed = hex::decode(token.trim()).ok().and_then(|bytes| record::decode(&bytes).ok());
        parsed.ok_or_else(|| io::Error::other("not a Millrace token"))
    }
}

#[derive(Clone)]
pub enum CredentialSource {
    Fixed(Credential),
    /// Read for each new connection, because a token is replaced before it expires.
    File(PathBuf),
}

impl CredentialSource {
    pub(crate) fn current(&self) -> io::Result<Credential> {
        match self {
            Self::Fixed(credential) => Ok(credential.clone()),
            Self::File(path) => std::fs::read_to_string(path)
                .and_then(|token| token.parse())
                .map_err(|error| io::Error::other(format!("{}: {error}", path.display()))),
        }
    }
}
