//! Mutual challenge and response, the same on every transport. Nothing else is sent until it is over.
//!
//! 1. The client sends a [`Hello`], with its permissions and a nonce.
//! 2. The server sends a [`Challenge`], with a nonce of its own.
//! 3. The client, and then the server, sends a hash of its role and both messages, keyed with the credential's secret.
//!
//! The nonces keep a proof from being replayed, and the roles keep it from being reflected. The server can send a
//! refusal in place of either of its messages.

use async_trait::async_trait;
use millrace_core::{record, sizes::MAX_RAIL_CALLS};
use serde::{Deserialize, Serialize};

use crate::{
    Error,
    admission::RouteId,
    credential::{ClusterKey, Credential, Permissions},
    crypto::random_bytes,
};

pub const PROTOCOL_VERSION: u32 = 1;
pub const MAX_HANDSHAKE_BYTES: usize = 1024;

/// A connection that carries whole messages, in order.
#[async_trait]
pub trait Channel: Send {
    async fn send(&mut self, bytes: Vec<u8>) -> Result<(), Error>;
    async fn receive(&mut self) -> Result<Vec<u8>, Error>;
}

#[derive(Serialize, Deserialize)]
struct Hello {
    /// The versions that the client speaks.
    versions: Vec<u32>,
    #[serde(rename = "claims")]
    permissions: Permissions,
    nonce: [u8; 32],
    #[serde(default)]
    route: Option<RouteId>,
}

#[derive(Serialize, Deserialize)]
struct Challenge {
    version: u32,
    nonce: [u8; 32],
    /// How many calls the server takes at once on an RDMA connection.
    #[serde(default = "least_calls")]
    calls: usize,
}

/// What any server takes.
fn least_calls() -> usize {
    32
}

/// Who has connected.
pub struct Peer {
    pub permissions: Permissions,
    pub route: Option<RouteId>,
}

/// A message from the server, or its reason for refusing.
type Verdict<T> = Result<T, String>;

/// One end's proof that it has the secret. It is a `blake3::Hash`, which compares in constant time.
fn proof(credential: &Credential, role: &[u8], hello: &[u8], challenge: &[u8]) -> blake3::Hash {
    blake3::Hasher::new_keyed(&credential.secret).update(role).update(hello).update(challenge).finalize()
}

/// Returns how many calls the server takes at once on an RDMA connection.
pub async fn as_client(
    channel: &mut dyn Channel,
    credential: &Credential,
    route: RouteId,
) -> Result<usize, Error> {
    let hello = Hello {
        versions: vec![PROTOCOL_VERSION],
        permissions: credential.permissions,
        nonce: random_bytes(),
        route: Some(route),
    };
    let hello = record::message(&hello);
    channel.send(hello.clone()).await?;
    let challenge = channel.receive().await?;
    let Challenge { calls, .. } =
        record::decode::<Verdict<Challenge>>(&challenge)?.map_err(Error::Refused)?;
    channel.send(record::message(proof(credential, b"client", &hello, &challenge).as_bytes())).await?;
    let answer = record::decode::<Verdict<[u8; 32]>>(&channel.receive().await?)?.map_err(Error::Refused)?;
    if proof(credential, b"server", &hello, &challenge) != answer {
        return Err(Error::Refused("the server does not hold this cluster's key".into()));
    }
    Ok(calls)
}

pub async fn as_server(channel: &mut dyn Channel, key: &ClusterKey) -> Result<Peer, Error> {
    let hello = channel.receive().await?;
    let Hello { versions, permissions, route, .. } = record::decode(&hello)?;
    if !versions.contains(&PROTOCOL_VERSION) {
        return refuse(channel, format!("the server speaks only protocol version {PROTOCOL_VERSION}")).await;
    }
    let challenge = Challenge { version: PROTOCOL_VERSION, nonce: random_bytes(), calls: MAX_RAIL_CALLS };
    let challenge = record::message(&Verdict::Ok(challenge));
    channel.send(challenge.clone()).await?;

    let answer: [u8; 32] = record::decode(&channel.receive().await?)?;
    let Some(credential) =
        key.accepted(permissions).find(|known| proof(known, b"client", &hello, &challenge) == answer)
    else {
        return refuse(channel, "the credential was not issued by this cluster".into()).await;
    };
    if permissions.expired() {
        return refuse(channel, "the token has expired".into()).await;
    }
    let own = proof(&credential, b"server", &hello, &challenge);
    channel.send(record::message(&Verdict::Ok(*own.as_bytes()))).await?;
    Ok(Peer { permissions, route })
}

async fn refuse(channel: &mut dyn Channel, reason: String) -> Result<Peer, Error> {
    channel.send(record::message(&Verdict::<()>::Err(reason.clone()))).await?;
    Err(Error::Refused(reason))
}
