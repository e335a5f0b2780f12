//! What only etcd does: split keys, its quota, and members that die or are replaced.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use millrace_engine::{Batch, Engine, Key, Value, etcd, keys};
use millrace_protocol::error::Error;
use millrace_transport::keys::Keys;
use tokio::sync::mpsc;

use crate::bed::{Bed, ETCD_TIMEOUT, connect_etcd, eventually, writing};

#[tokio::test]
#[ignore = "needs etcd on PATH: make test-unit"]
async fn etcd_exports_and_scans_many_keys_exactly_with_no_split_keys_fresh_ones_or_stale_ones() {
    let bed = Bed::etcd(tempfile::tempdir().unwrap()).await;
    let mut model = BTreeMap::new();
    let key = |number: u64| keys::with(b"v", number);
    for (numbers, value) in [(0..36_000, Some(vec![1])), (0..0, None), (100..26_000, None)] {
        for chunk in Vec::from_iter(numbers.map(|number| (key(number), value.clone()))).chunks(500) {
            assert!(
                bed.engine
                    .commit(Batch { writes: chunk.iter().cloned().collect(), ..Batch::default() })
                    .await
                    .unwrap()
            );
            model.extend(chunk.iter().cloned());
        }
        let live = |range: Range<Key>| {
            model
                .range(range)
                .filter_map(|(key, value): (&Key, &Option<Value>)| Some((key.clone(), value.clone()?)))
        };
        for (from, to, limit) in
            [(0, 99_999, 512), (8000, 99_999, 200), (8191, 30_000, 20_000), (35_990, 99_999, 512), (9, 9, 5)]
        {
            let found = bed.engine.scan(key(from)..key(to), limit).await.unwrap();
            assert!(found.into_iter().eq(live(key(from)..key(to)).take(limit)), "{from}..{to}");
        }
        let (sender, mut pages) = mpsc::channel(1000);
        bed.engine.export(sender).await.unwrap();
        assert!(std::iter::from_fn(|| pages.try_recv().ok()).flatten().eq(live(vec![0]..vec![0xff])));
        assert!(bed.engine.get(keys::SPLIT_KEYS).await.unwrap().is_some());
    }
}

#[tokio::test]
#[ignore = "needs etcd on PATH: make test-unit"]
async fn etcd_errors_are_never_absence_and_strangers_are_refused() {
    let mut bed = Bed::etcd(tempfile::tempdir().unwrap()).await;
    let (server, url) = bed.server.take().unwrap();
    let ca_pem = Keys::load(bed.dir.path()).unwrap().ca_pem;
    let stranger = connect_etcd(&[url], &Keys { ca_pem, ..Keys::generate(&[]).unwrap() }).await.unwrap();
    assert!(stranger.get(b"x").await.is_err());
    drop(server);
    assert!(matches!(bed.engine.get(b"x").await, Err(Error::Unavailable(_))));
}

#[tokio::test]
#[ignore = "needs etcd on PATH: make test-unit"]
async fn an_etcd_past_its_quota_answers_every_kind_of_read() {
    let Bed { engine, server, dir, .. } = Bed::etcd(tempfile::tempdir().unwrap()).await;
    engine.commit(writing(&[(b"a", Some(b"1")), (b"large", Some(&[7; 2 << 20]))])).await.unwrap();
    drop((engine, server));
    let bed = Bed::etcd_with(dir, &["--quota-backend-bytes=1000000"]).await;
    let write = async || bed.engine.commit(writing(&[(b"b", Some(&[7; 1000]))])).await;
    eventually("a refusal", async || {
        write().await.is_err_and(|error| error.to_string().contains("space exceeded"))
    })
    .await;

    let key = b"a".to_vec();
    let value = b"1".to_vec();
    assert_eq!(
        bed.engine.get_many(&[key.clone(), b"absent".to_vec()]).await,
        Ok(vec![Some(value.clone()), None])
    );
    assert_eq!(bed.engine.scan_many(&[(key.clone()..b"z".to_vec(), 1)]).await, Ok(vec![vec![(key, value)]]));
}

#[tokio::test]
#[ignore = "needs etcd on PATH: make test-unit"]
async fn etcd_is_used_past_a_dead_member_but_defragmented_only_when_all_are_in_step() {
    let bed = Bed::etcd(tempfile::tempdir().unwrap()).await;
    let url = bed.server.as_ref().unwrap().1.clone();
    let keys = Keys::load(bed.dir.path()).unwrap();
    for round in 0..40 {
        bed.engine.commit(writing(&[(b"key", Some(&vec![round; 2 << 20]))])).await.unwrap();
    }
    let client = etcd::client(&url, &keys, ETCD_TIMEOUT).await.unwrap();
    let status = async || client.clone().status().await.unwrap();

    // Nothing listens on port 1. Each engine begins with a member that it picks at random.
    let members = [format!("{}:1", url.rsplit_once(':').unwrap().0), url.clone()];
    let maintain_with_one_dead = async || {
        let engine = connect_etcd(&members, &keys).await.unwrap();
        for _ in 0..2 {
            eventually("the live member", async || engine.maintain().await.is_ok()).await;
        }
    };
    maintain_with_one_dead().await;
    eventually("compaction", async || {
        // etcd counts its free pages as it commits.
        bed.engine.commit(writing(&[(b"tick", Some(b"x"))])).await.unwrap();
        status().await.raft_used_db_size() < 8 << 20
    })
    .await;
    for _ in 0..8 {
        maintain_with_one_dead().await;
    }
    assert!(status().await.db_size() > 70 << 20);

    bed.engine.maintain().await.unwrap();
    bed.engine.maintain().await.unwrap();
    assert!(status().await.db_size() < 8 << 20);
    assert!(bed.reopen().await.engine.get(b"key").await.unwrap() == Some(vec![39; 2 << 20]));
}

#[tokio::test]
#[ignore = "needs etcd on PATH: make test-unit"]
async fn a_full_etcd_is_reopened_with_no_manager_and_an_outdated_choice_changes_no_member() {
    let bed = Bed::etcd(tempfile::tempdir().unwrap()).await;
    let url = bed.server.as_ref().unwrap().1.clone();
    let keys = Keys::load(bed.dir.path()).unwrap();
    let mut client = etcd::client(&url, &keys, ETCD_TIMEOUT).await.unwrap();
    let mut options = etcd_client::AlarmOptions::new();
    options.with_member(client.status().await.unwrap().header().unwrap().member_id());
    client
        .alarm(etcd_client::AlarmAction::Activate, etcd_client::AlarmType::Nospace, Some(options))
        .await
        .unwrap();
    let engine = connect_etcd(std::slice::from_ref(&url), &keys).await.unwrap();
    eventually("the alarm to end", async || engine.commit(writing(&[(b"roster", Some(b"9"))])).await.is_ok())
        .await;

    let address: std::net::SocketAddr = url["https://".len()..].parse().unwrap();
    let members = [("serving".into(), address.ip()), ("replaced".into(), [127, 0, 0, 1].into())].into();
    let chosen = millrace_protocol::etcd::EtcdMembers {
        members,
        chosen_unix_s: 8,
        client_port: address.port(),
        peer_port: 1,
        founding: None,
    };
    let refusal = etcd::bootstrap::Bootstrap(chosen)
        .prepare("replaced", bed.dir.path(), &keys, Duration::ZERO)
        .await
        .unwrap_err();
    assert!(refusal.to_string().contains("chosen again"), "{refusal}");
}
