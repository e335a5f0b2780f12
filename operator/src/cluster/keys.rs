//! Making a cluster's keys, and replacing them in three steps, each of which reaches every pod before the next.

use anyhow::{Context as _, Result};
use millrace_crds::cluster::{MetadataMember, StorageCluster};
use millrace_transport::keys::Keys;
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{names::Names, objects};
use crate::{Context, api::digest};

const STATE_ANNOTATION: &str = "millrace.dev/rotation";

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub enum Step {
    /// New keys are accepted.
    Trusting,
    /// New keys are used, and old ones still accepted.
    Switched,
    Settled,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct State {
    /// The same through every rotation, and new when the Secret is made again.
    pub lineage: String,
    pub generation: i32,
    pub step: Step,
    /// Those of etcd's members, which the certificate names.
    addresses: Vec<String>,
}

pub struct Keyring {
    pub keys: Keys,
    pub state: State,
}

/// `have_arrived` tells whether every pod runs with the given keys.
pub async fn keep(
    cluster: &StorageCluster,
    context: &Context,
    names: &Names<'_>,
    members: &[MetadataMember],
    have_arrived: impl Fn(&Keys) -> bool,
) -> Result<Keyring> {
    let addresses: Vec<String> = members.iter().map(|member| member.address.clone()).collect();
    let generation = cluster.spec.key_generation;
    let mut metadata = objects::metadata(cluster, names, &names.keys(), "keys");
    let (keys, state) = match context.pools.keys(cluster).await? {
        None => {
            let keys = Keys::generate(&addresses)?;
            let lineage = digest(&keys.ca_pem);
            (keys, State { lineage, generation, step: Step::Settled, addresses })
        }
        Some((keys, stored)) => {
            let old: Option<State> =
                stored.annotations.and_then(|all| serde_json::from_str(all.get(STATE_ANNOTATION)?).ok());
            let old = old.with_context(|| {
                format!(
                    "the Secret {} has lost its annotations; delete it to have new keys made",
                    names.keys()
                )
            })?;
            metadata["resourceVersion"] = stored.resource_version.into();
            match old.step {
                _ if old.addresses != addresses => (keys.certified(&addresses)?, State { addresses, ..old }),
                _ if !have_arrived(&keys) => return Ok(Keyring { keys, state: old }),
                Step::Settled if old.generation == generation => return Ok(Keyring { keys, state: old }),
                Step::Settled => (keys.with_successor()?, State { generation, step: Step::Trusting, ..old }),
                Step::Trusting => (keys.switched(&addresses)?, State { step: Step::Switched, ..old }),
                Step::Switched => (keys.without_predecessor(), State { step: Step::Settled, ..old }),
            }
        }
    };
    metadata["annotations"] = json!({STATE_ANNOTATION: serde_json::to_string(&state)?});
    context.kubernetes.ensure(json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": keys.to_files()})).await?;
    Ok(Keyring { keys, state })
}
