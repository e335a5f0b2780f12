//! Who may do what.
//!
//! A credential is a set of permissions, and a secret that is derived from them with the cluster key. A server has the
//! key, so it can derive the secret for any permissions that a peer presents. The secret is never sent, and servers
//! keep no list of credentials. In return, one cannot be revoked before it expires, except by rotating the key.

use std::{collections::BTreeSet, fmt, io, path::PathBuf, str::FromStr};

use millrace_core::{clock::unix_seconds, ids::VolumeId, record};
use serde::{Deserialize, Serialize};

use crate::crypto::random_bytes;

/// How many volumes a reader's blobs can have been written to.
pub const MAX_SOURCES: usize = 16;

/// What a credential allows. Its stored form is what the secret is derived from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Permissions {
    /// Millrace's own daemons.
    Cluster,
    /// The Job of an import or a restore: one volume, until a time.
    Volume { volume: VolumeId, expires_unix_s: u64 },
    /// A backup's Job: to read one volume, and the blobs that were written to its `sources`, until a time.
    Reader { volume: VolumeId, sources: [VolumeId; MAX_SOURCES], expires_unix_s: u64 },
}

impl Permissions {
    pub fn expired(self) -> bool {
        matches!(self, Self::Volume { expires_unix_s, .. } | Self::Reader { expires_unix_s, .. } if expires_unix_s <= unix_seconds())
    }

    /// Whether the blobs that were written to a volume may be read.
    pub fn may_read_blobs_of(self, wanted: VolumeId) -> bool {
        self.allows(wanted) || matches!(self, Self::Reader { sources, .. } if sources.contains(&wanted))
    }

    /// Whether a volume's names, attributes and maps may be read.
    pub fn may_read(self, wanted: VolumeId) -> bool {
        self.allows(wanted) || matches!(self, Self::Reader { volume, .. } if volume == wanted)
    }

    /// Whether a volume may be read and changed.
    pub fn allows(self, wanted: VolumeId) -> bool {
        match self {
            Self::Cluster => true,
            Self::Volume { volume, .. } => volume == wanted,
            Self::Reader { .. } => false,
        }
    }
}

/// The keys that credentials are derived from. The first always exists, and issues them. During a rotation, a second is
/// accepted too.
#[derive(Clone)]
pub struct ClusterKey(pub(crate) Vec<[u8; 32]>);

impl ClusterKey {
    pub fn generate() -> Self {
        Self(vec![random_bytes()])
    }

    pub fn issue(&self, permissions: Permissions) -> Credential {
        self.accepted(permissions).next().expect("never empty")
    }

    /// A fingerprint of each key. They tell clusters apart, and reveal nothing of the keys.
    pub fn fingerprints(&self) -> BTreeSet<String> {
        self.0
            .iter()
            .map(|key| hex::encode(blake3::derive_key("millrace cluster key fingerprint", key)))
            .collect()
    }

    /// The credential that each key gives for these permissions.
    pub(crate) fn accepted(&self, permissions: Permissions) -> impl Iterator<Item = Credential> {
        self.0.iter().map(move |key| Credential {
            permissions,
            secret: *blake3::keyed_hash(key, &record::stored(&permissions)).as_bytes(),
        })
    }
}

/// Permissions, with the secret that proves them.
#[derive(Clone, Serialize, Deserialize)]
pub struct Credential {
    pub(crate) permissions: Permissions,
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

/// Where a client gets its credential.
#[derive(Clone)]
pub enum CredentialSource {
    Fixed(Credential),
    /// A file that is read for each new connection, because a token is replaced before it expires.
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
