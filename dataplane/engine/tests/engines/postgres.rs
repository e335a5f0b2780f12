//! What only PostgreSQL does: schemas, erasing, and refusing a server that is strange or unsafe.

use std::{process::Command, time::Duration};

use futures::future::join_all;
use millrace_engine::{
    Batch, EXPORT_PAGE, Engine,
    postgres::{Postgres, Settings},
};
use millrace_transport::keys::Keys;

use crate::bed::{Bed, Server, eventually, postgres_in, sh, writing};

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
        (format!("{}?sslrootcert=/secret.pem", uri.trim()), &known, "remove sslrootcert"),
        (format!("{}?sslmode=require&colour=secret", uri.trim()), &known, "the option colour"),
        ("postgresql:///secret".into(), &known, "write it as postgresql://"),
        (uri.replace("millrace-test", "a@secret"), &known, "as %40"),
        (format!("{uri}\n{uri}").replace("millrace-test", "secret"), &known, "more than one line"),
        (format!("'{}'", uri.trim()), &known, "remove any quotes"),
        ("\n".into(), &known, "it is empty"),
        (format!("\u{feff}{}\r\n", uri.trim()), &strange, "UnknownIssuer"),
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

fn query(bed: &Bed, query: &str) -> i64 {
    let script = format!("$(dirname $(realpath $(command -v initdb)))/psql $(<uri) -Atc \"{query}\"");
    let output = Command::new("bash").args(["-ec", &script]).current_dir(bed.dir.path()).output().unwrap();
    String::from_utf8(output.stdout).unwrap().trim().parse().unwrap()
}

#[tokio::test]
#[ignore = "needs initdb on PATH: make test-unit"]
async fn batches_that_share_a_guard_use_no_multixacts() {
    let bed = Bed::postgres(tempfile::tempdir().unwrap()).await;
    bed.engine.commit(writing(&[(b"pg", Some(b"x"))])).await.unwrap();
    let volume = async |number: u8| {
        for round in 0..50 {
            let mut batch = writing(&[(&[b'v', number], Some(&[round]))]);
            batch.guard(b"pg".to_vec(), Some(b"x".to_vec())).guard(b"halt".to_vec(), None);
            assert!(bed.engine.commit(batch).await.unwrap());
        }
    };
    join_all((0..4).map(volume)).await;
    assert_eq!(query(&bed, "SELECT mxid_age(datminmxid) FROM pg_database WHERE datname = 'postgres'"), 0);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs initdb and pgbouncer on PATH: make test-unit"]
async fn more_nodes_than_postgres_has_connections_keep_their_leases_through_pgbouncer() {
    let bed = Bed::postgres(tempfile::tempdir().unwrap()).await.pooled().await;
    let folder = bed.dir.path().join("pooler");
    let mut nodes = Vec::new();
    for number in 0..150 {
        let engine = postgres_in(&folder, "pooled");
        let lease = engine.grant(Duration::from_secs(600)).await.unwrap();
        engine
            .commit(Batch { lease: Some(lease), ..writing(&[(&[b'M', number], Some(b"x"))]) })
            .await
            .unwrap();
        nodes.push((engine, lease));
    }
    let mut renewed = join_all(nodes.iter().map(|(engine, lease)| engine.renew(*lease))).await;
    // On a busy machine, the last in the queue can time out. A node then tries again.
    for (outcome, (engine, lease)) in renewed.iter_mut().zip(&nodes).filter(|(outcome, _)| outcome.is_err()) {
        *outcome = engine.renew(*lease).await;
    }
    assert_eq!(renewed, vec![Ok(true); 150]);
    assert_eq!(bed.engine.watch().catch_up().await.unwrap().len(), 150);
    assert!(query(&bed, "SELECT count(*) FROM pg_stat_activity WHERE backend_type = 'client backend'") <= 25);
}

#[tokio::test]
#[ignore = "needs initdb on PATH: make test-unit"]
async fn a_direct_watch_sleeps_until_it_is_notified() {
    let bed = Bed::postgres(tempfile::tempdir().unwrap()).await;
    let mut watch = bed.engine.watch();
    watch.catch_up().await.unwrap();
    bed.engine.commit(writing(&[(b"v", Some(b"x"))])).await.unwrap();
    assert!(tokio::time::timeout(Duration::from_secs(1), watch.changed()).await.is_err());
    bed.engine.commit(writing(&[(b"V", Some(b"x"))])).await.unwrap();
    tokio::time::timeout(Duration::from_secs(60), watch.changed()).await.unwrap();
}

/// A held snapshot keeps old versions of rows, which makes each commit slower than the one before.
#[tokio::test]
#[ignore = "needs initdb on PATH: make test-unit"]
async fn an_export_from_postgres_holds_no_snapshot() {
    let bed = Bed::postgres(tempfile::tempdir().unwrap()).await;
    let writes = (0..4 * EXPORT_PAGE).map(|n| (n.to_be_bytes().to_vec(), Some(vec![1]))).collect();
    bed.engine.commit(Batch { writes, ..Batch::default() }).await.unwrap();
    let (sender, mut pages) = tokio::sync::mpsc::channel(1);
    let stall = async {
        pages.recv().await.unwrap();
        tokio::time::sleep(Duration::from_millis(500)).await;
        let query = "SELECT count(*) FROM pg_stat_activity WHERE state = 'idle in transaction'";
        sh(bed.dir.path(), &format!("[[ $(psql $(<uri) -Atc \"{query}\") == 0 ]]"));
        while pages.recv().await.is_some() {}
    };
    tokio::join!(bed.engine.export(sender), stall).0.unwrap();
}
