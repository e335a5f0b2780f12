//! What only PostgreSQL does: schemas, erasing, and refusing a server that is strange or unsafe.

use std::time::Duration;

use millrace_engine::{
    Engine,
    postgres::{Postgres, Settings},
};
use millrace_transport::keys::Keys;

use crate::bed::{Bed, Server, eventually, postgres_in, writing};

#[tokio::test]
#[ignore = "needs initdb on PATH: make test-unit"]
async fn a_slow_first_connection_to_postgres_does_not_make_erased_tables_again() {
    let bed = Bed::postgres(tempfile::tempdir().unwrap()).await;
    bed.engine.get(b"key").await.unwrap();
    let other = postgres_in(bed.dir.path(), "other");
    let mut slow = other.get(b"key");
    assert!(futures::poll!(&mut slow).is_pending());
    let held_up = async {
        tokio::time::sleep(Duration::from_secs(1)).await;
        slow.await
    };
    tokio::join!(held_up, other.erase()).1.unwrap();
    for _ in 0..2 {
        assert!(other.get(b"key").await.is_err(), "erased tables must not read as empty");
    }
}

#[tokio::test]
#[ignore = "needs initdb on PATH: make test-unit"]
async fn postgres_keeps_pools_apart_and_refuses_a_strange_or_unsafe_server() {
    let mut bed = Bed::postgres(tempfile::tempdir().unwrap()).await;
    bed.engine.commit(writing(&[(b"key", Some(b"x"))])).await.unwrap();
    let other = postgres_in(bed.dir.path(), "other");
    assert_eq!(other.get(b"key").await, Ok(None));
    other.erase().await.unwrap();
    for _ in 0..2 {
        assert!(other.get(b"key").await.is_err(), "erased tables must not read as empty");
    }
    assert!(bed.engine.get(b"key").await.unwrap().is_some());

    let folder = tempfile::tempdir().unwrap();
    let uri = std::fs::read_to_string(bed.dir.path().join("uri")).unwrap();
    let known = std::fs::read_to_string(bed.dir.path().join("ca.crt")).unwrap();
    let strange = Keys::generate(&[]).unwrap().ca_pem;
    for (uri, authority, expected) in [
        (uri.clone(), &strange, "UnknownIssuer"),
        (uri.replace("millrace-test", "secret"), &known, "password authentication failed"),
        ("secret://".into(), &known, "write it as postgresql://"),
        (uri.clone(), &String::new(), "in PEM"),
    ] {
        std::fs::write(folder.path().join("uri"), uri)
            .and(std::fs::write(folder.path().join("ca.crt"), authority))
            .unwrap();
        let get = async {
            let settings = Settings {
                folder: folder.path().into(),
                schema: "x".into(),
                accepts_asynchronous_failover: false,
            };
            Postgres::new(settings)?.get(b"key").await
        };
        let refusal = get.await.unwrap_err().to_string();
        assert!(refusal.contains(expected) && !refusal.contains("secret"), "{refusal}");
    }

    let address = bed.server.take().unwrap().1;
    let _server = Server::postgres(bed.dir.path(), &address, &["-c", "fsync=off"]);
    eventually("the refusal", async || {
        bed.engine.get(b"key").await.is_err_and(|error| error.to_string().contains("fsync off"))
    })
    .await;
}
