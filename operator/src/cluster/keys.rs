//! Making a cluster's keys, and replacing them in three steps, each of which reaches every pod before the next.

use kube::ResourceExt;
use millrace_crds::cluster::{MetadataMember, StorageCluster};
use millrace_transport::keys::Keys;
use serde::{Deserialize, Serialize};

use super::{
    error::Error,
    fleet::Fleet,
    labels::{Component, KEYS_ANNOTATION},
};
use crate::{
    kube::{digest, pods},
    pool::StoredKeys,
};

/// The annotation of the keys' Secret that has their [`Rotation`], as JSON.
pub const ROTATION_ANNOTATION: &str = "millrace.dev/rotation";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Step {
    /// New keys are accepted.
    Trusting,
    /// New keys are used, and old ones are still accepted.
    Switched,
    /// There is one set of keys.
    Settled,
}

/// How far the keys' latest rotation has come.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Rotation {
    /// A name that stays the same through every rotation, and is new when the Secret is made again.
    pub lineage: String,
    /// The `spec.keyGeneration` that the rotation was begun for.
    generation: i32,
    step: Step,
    /// The addresses of etcd's members, which the certificate names.
    addresses: Vec<String>,
}

pub struct Keyring {
    pub keys: Keys,
    pub state: Rotation,
}

impl Keyring {
    pub fn generate(generation: i32, addresses: Vec<String>) -> Result<Self, Error> {
        let keys = Keys::generate(&addresses)?;
        let lineage = digest(&keys.ca_pem);
        Ok(Self { keys, state: Rotation { lineage, generation, step: Step::Settled, addresses } })
    }

    /// A digest that changes with each step of a rotation.
    pub fn digest(&self) -> String {
        digest(&self.keys.ca_pem)
    }

    /// Whether a rotation is under way, or has been asked for.
    pub fn is_rotating(&self, cluster: &StorageCluster) -> bool {
        self.state.step != Step::Settled || self.state.generation != cluster.spec.key_generation
    }

    fn read(StoredKeys { keys, secret }: StoredKeys) -> Result<Self, Error> {
        let annotation = secret.annotations.as_ref().and_then(|all| all.get(ROTATION_ANNOTATION));
        match annotation.and_then(|text| serde_json::from_str(text).ok()) {
            Some(state) => Ok(Self { keys, state }),
            None => Err(Error::RotationLost { secret: secret.name.unwrap_or_default() }),
        }
    }

    /// Whether every daemon on a ready node is ready, and has these keys.
    fn has_reached(&self, fleet: &Fleet) -> bool {
        let current = self.digest();
        let mut daemons = fleet.pods_in_reach().filter(|pod| !Component::Guard.includes(pod));
        daemons.all(|pod| pod.annotations().get(KEYS_ANNOTATION) == Some(&current) && pods::is_ready(pod))
    }

    /// Takes the next step of the rotation, or begins one for `generation`.
    fn advance(self, generation: i32) -> Result<Self, Error> {
        let Self { keys, mut state } = self;
        let keys = match state.step {
            Step::Settled => {
                state.generation = generation;
                state.step = Step::Trusting;
                keys.with_successor()?
            }
            Step::Trusting => {
                state.step = Step::Switched;
                keys.switched(&state.addresses)?
            }
            Step::Switched => {
                state.step = Step::Settled;
                keys.without_predecessor()
            }
        };
        Ok(Self { keys, state })
    }
}

/// The keys that pods should have, and whether the Secret has them yet.
pub enum KeysPlan {
    Keep(Keyring),
    Store(Keyring),
}

pub fn plan(
    cluster: &StorageCluster,
    stored: Option<StoredKeys>,
    members: &[MetadataMember],
    fleet: &Fleet,
) -> Result<KeysPlan, Error> {
    let addresses: Vec<String> = members.iter().map(|member| member.address.clone()).collect();
    let generation = cluster.spec.key_generation;
    let Some(stored) = stored else { return Ok(KeysPlan::Store(Keyring::generate(generation, addresses)?)) };

    let keyring = Keyring::read(stored)?;
    if keyring.state.addresses != addresses {
        let keys = keyring.keys.certified(&addresses)?;
        Ok(KeysPlan::Store(Keyring { keys, state: Rotation { addresses, ..keyring.state } }))
    } else if keyring.is_rotating(cluster) && keyring.has_reached(fleet) {
        Ok(KeysPlan::Store(keyring.advance(generation)?))
    } else {
        Ok(KeysPlan::Keep(keyring))
    }
}
