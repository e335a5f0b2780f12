//! What every transport must do.

use std::time::Duration;

use futures::{FutureExt, future::join_all};
use millrace_core::{clock::unix_seconds, ids::VolumeId, record};
use millrace_transport::{
    Error, MAX_PAYLOAD_BYTES, MAX_PORTABLE_HEAD_BYTES, Request,
    admission::RouteId,
    credential::{ClusterKey, Credential, Permissions},
};

use super::bed::{Bed, request, round_trip};

pub async fn carries_every_size(bed: Bed) {
    let connection = bed.connect(Permissions::Cluster).await.unwrap();
    for len in [0, 1, 4095, 4096, 100_001, MAX_PAYLOAD_BYTES] {
        round_trip(&*connection, len as u64, len).await;
    }

    let head = vec![1; MAX_PORTABLE_HEAD_BYTES];
    let reply = connection.call(Request { head: head.clone(), ..Request::default() }).await.unwrap();
    assert_eq!(reply.head, head);

    let too_large = connection.call(request(0, &vec![0; MAX_PAYLOAD_BYTES + 1])).await;
    assert!(matches!(too_large, Err(Error::Protocol(_))));
    round_trip(&*connection, 0, 10).await;
}

pub async fn keeps_concurrent_calls_apart(bed: Bed) {
    let connection = bed.connect(Permissions::Cluster).await.unwrap();
    join_all((0..400).map(|seed| round_trip(&*connection, seed, 50 * seed as usize))).await;
}

pub async fn survives_abandoned_calls(bed: Bed) {
    let connection = bed.connect(Permissions::Cluster).await.unwrap();
    for seed in 0..80 {
        let abandoned = connection.call(request(30, &[0xee; 20_000]));
        assert!(abandoned.now_or_never().is_none());
        round_trip(&*connection, seed, 20_000).await;
    }
}

/// The credential with its permissions edited, and its secret left as it was.
fn with_permissions(credential: &Credential, permissions: Permissions) -> Credential {
    let (_, secret): (Permissions, [u8; 32]) = record::decode(&record::stored(credential)).unwrap();
    record::decode(&record::stored(&(permissions, secret))).unwrap()
}

pub async fn authenticates(bed: Bed) {
    let stranger = ClusterKey::generate().issue(Permissions::Cluster);
    assert!(matches!(
        bed.transport.connect(bed.listener.address, &stranger, RouteId::generate()).await,
        Err(Error::Refused(_))
    ));

    let token = |expires_unix_s| Permissions::Volume { volume: VolumeId(7), expires_unix_s };
    assert!(matches!(bed.connect(token(1)).await, Err(Error::Refused(_))));

    let promoted = with_permissions(&bed.key.issue(token(u64::MAX)), Permissions::Cluster);
    assert!(matches!(
        bed.transport.connect(bed.listener.address, &promoted, RouteId::generate()).await,
        Err(Error::Refused(_))
    ));

    let expiry = unix_seconds() + 4;
    let connection = bed.connect(token(expiry)).await.unwrap();
    assert_eq!(connection.call(request(0, b"")).await.unwrap().head, [0]);
    while unix_seconds() < expiry {
        tokio::time::sleep(Duration::from_millis(100)).await;
    }
    assert!(connection.call(request(0, b"")).await.is_err());
}

pub async fn fails_calls_when_the_server_goes(bed: Bed) {
    let connection = bed.connect(Permissions::Cluster).await.unwrap();
    let (reply, ()) = tokio::join!(connection.call(request(255, b"x")), async { drop(bed.listener) });
    assert!(matches!(reply, Err(Error::Connection(_))));
    assert!(connection.call(request(0, b"x")).await.is_err());
    assert!(connection.is_closed());
}
