//! Mutual challenge and response, the same on every transport. Nothing else is sent until it is over.

use async_trait::async_trait;
use millrace_core::record;
use serde::{Deserialize, Serialize};

use crate::{
    Error,
    credential::{ClusterKey, Credential, Permissions, random_bytes},
};

pub const PROTOCOL_VERSION: u32 = 1;
pub const MAX_HANDSHAKE_BYTES: usize = 1024;

#[async_trait]
pub trait Channel: Send {
    async fn send(&mut self, bytes: Vec<u8>) -> Result<(), Error>;
    async fn receive(&mut self) -> Result<Vec<u8>, Error>;
}

#[derive(Serialize, Deserialize)]
struct Hello {
    /// The versions that the client speaks.
    versions: Vec<u32>,
    claims: Permissions,
    nonce: [u8; 32],
}

#[derive(Serialize, Deserialize)]
struct Challenge {
    version: u32,
    nonce: [u8; 32],
}

type Verdict<T> = Result<T, String>;

/// `blake3::Hash` compares in constant time.
fn proof(credential: &Credential, role: &[u8], hello: &[u8], challenge: &[u8]) -> blake3::Hash {
    blake3::Hasher::new_keyed(&credential.secret).update(role).update(hello).update(challenge).finalize()
}

pub async fn as_client(channel: &mut dyn Channel, credential: &Credential) -> Result<(), Error> {
    let hello = Hello { versions: vec![PROTOCOL_VERSION], claims: credential.claims, nonce: random_bytes() };
    let hello = record::message(&hello);
    channel.send(hello.clone()).await?;
    let challenge = channel.receive().await?;
    record::decode::<Verdict<Challenge>>(&challenge)?.map_err(Error::Refused)?;
    channel.send(record::message(proof(credential, b"client", &hello, &challenge).as_bytes())).await?;
    let answer = record::decode::<Verdict<[u8; 32]>>(&channel.receive().await?)?.map_err(Error::Refused)?;
    if proof(credential, b"server", &hello, &challenge) != answer {
        return Err(Error::Refused("the server does not hold this cluster's key".into()));
    }
    Ok(())
}

pub async fn as_server(channel: &mut dyn Channel, key: &ClusterKey) -> Result<Permissions, Error> {
    let hello = channel.receive().await?;
    let Hello { versions, claims, .. } = record::decode(&hello)?;
    if !versions.contains(&PROTOCOL_VERSION) {
        return refuse(channel, format!("the server speaks only protocol version {PROTOCOL_VERSION}")).await;
    }
    let challenge = Challenge { version: PROTOCOL_VERSION, nonce: random_bytes() };
    let challenge = record::message(&Verdict::Ok(challenge));
    channel.send(challenge.clone()).await?;

    let answer: [u8; 32] = record::decode(&channel.receive().await?)?;
    let Some(credential) =
        key.accepted(claims).find(|known| proof(known, b"client", &hello, &challenge) == answer)
    else {
        return refuse(channel, "the credential was not issued by this cluster".into()).await;
    };
    if claims.expired() {
        return refuse(channel, "the token has expired".into()).await;
    }
    let own = proof(&credential, b"server", &hello, &challenge);
    channel.send(record::message(&Verdict::Ok(*own.as_bytes()))).await?;
    Ok(claims)
}

async fn refuse(channel: &mut dyn Channel, reason: String) -> Result<Permissions, Error> {
    channel.send(record::message(&Verdict::<()>::Err(reason.clone()))).await?;
    Err(Error::Refused(reason))
}
