//! The rules that every engine keeps. Each case runs once on each engine.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use millrace_engine::{
    Batch, EXPORT_PAGE, Key, MAX_BATCH_BYTES, MAX_BATCH_WRITES, Position, Value, Writes, keys,
};
use millrace_protocol::error::Error;
use tokio::sync::mpsc;

use crate::bed::{Bed, eventually, writing};

async fn agrees_with_a_sorted_map_and_survives_a_restart(bed: Bed) {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut model = BTreeMap::new();
    let key = |rng: &mut fastrand::Rng| {
        (0..rng.usize(1..4)).map(|_| [0, 1, 0x7f, 0xff][rng.usize(..4)]).collect::<Key>()
    };
    for _ in 0..200 {
        let mut batch = Batch::default();
        let guarded = key(&mut rng);
        let expected =
            if rng.u8(..4) > 0 { model.get(&guarded).cloned() } else { rng.bool().then(|| vec![0]) };
        let holds = model.get(&guarded) == expected.as_ref();
        batch.guard(guarded, expected);
        for _ in 0..rng.usize(..5) {
            batch.writes.insert(key(&mut rng), (rng.u8(..3) > 0).then(|| vec![rng.u8(..3); rng.usize(..3)]));
        }
        assert_eq!(bed.engine.commit(batch.clone()).await.unwrap(), holds);
        for (key, value) in batch.writes.into_iter().filter(|_| holds) {
            match value {
                Some(value) => model.insert(key, value),
                None => model.remove(&key),
            };
        }
        let range = key(&mut rng)..key(&mut rng);
        let limit = rng.usize(..8);
        assert_eq!(bed.engine.get(&range.start).await.unwrap(), model.get(&range.start).cloned());
        let several = [range.end.clone(), range.start.clone(), range.end.clone()];
        assert_eq!(
            bed.engine.get_many(&several).await.unwrap(),
            several.each_ref().map(|key| model.get(key).cloned())
        );
        let expected: Vec<_> =
            model.clone().into_iter().filter(|(key, _)| range.contains(key)).take(limit).collect();
        let first = Vec::from_iter(model.clone().pop_first());
        let scans = [(range.clone(), limit), (vec![0]..vec![0xff; 4], 1), (range.clone(), 0)];
        assert_eq!(bed.engine.scan_many(&scans).await.unwrap(), [expected.clone(), first, Vec::new()]);
        assert_eq!(bed.engine.scan(range, limit).await.unwrap(), expected);
    }
    bed.engine.maintain().await.unwrap();
    bed.engine.maintain().await.unwrap();
    let bed = bed.reopen().await;
    assert_eq!(bed.engine.scan(vec![0]..vec![0xff; 4], 1000).await.unwrap(), Vec::from_iter(model));
    assert!(!bed.engine.nearly_full());
}

/// A server that stores a value after answering is still at that when it is killed: etcd if the value is
/// large, and PostgreSQL if it is small. The embedded engine is only reopened here; the mount tests cut it off.
async fn keeps_what_it_acknowledged_just_before_a_crash(mut bed: Bed) {
    for round in 0..4 {
        let value = vec![round; if round % 2 == 0 { 2 << 20 } else { 1 }];
        assert!(bed.engine.commit(writing(&[(b"key", Some(&value))])).await.unwrap());
        bed = bed.reopen().await;
        assert!(bed.engine.get(b"key").await.unwrap() == Some(value), "round {round} lost its commit");
    }
}

async fn lets_one_of_many_racers_win(bed: Bed) {
    let race = (0..20u8).map(|racer| {
        let mut batch = writing(&[(b"owner", Some(&[racer]))]);
        batch.guard(b"owner".to_vec(), None);
        bed.engine.commit(batch)
    });
    let won: Vec<bool> = futures::future::try_join_all(race).await.unwrap();
    let winner = bed.engine.get(b"owner").await.unwrap().unwrap()[0];
    assert_eq!(won, Vec::from_iter((0..20).map(|racer| racer == winner)));
}

async fn lets_no_fenced_batch_land_after_its_fence(bed: Bed) {
    for round in 0..40u8 {
        // The guard is on a key that is there or on one that is not, and on a pool's key or a volume's.
        let fence = [if round % 4 < 2 { b'f' } else { b'v' }, round];
        let before = (round % 2 == 0).then_some(&b"old"[..]);
        bed.engine.commit(writing(&[(&fence, before)])).await.unwrap();
        let writes =
            (0..500u16).map(|n| ([[b'd', round], n.to_be_bytes()].concat(), Some(vec![1]))).collect();
        let slow = Batch { writes, guards: vec![(fence.to_vec(), before.map(Into::into))], lease: None };
        let successor = async {
            tokio::time::sleep(Duration::from_millis((round / 8).into())).await;
            bed.engine.commit(writing(&[(&fence, Some(b"new"))])).await.unwrap();
            bed.engine.get(&[b'd', round, 0, 0]).await.unwrap().is_some()
        };
        let (applied, seen) = tokio::join!(bed.engine.commit(slow), successor);
        assert_eq!(applied.unwrap(), seen, "round {round}");
    }
}

async fn lets_a_fence_change_under_a_stream_of_guarded_batches(bed: Bed) {
    bed.engine.commit(writing(&[(b"fence", Some(b"old"))])).await.unwrap();
    let volume = async |number: u8| {
        let writes = (0..200u8).map(|n| (vec![number, n], Some(vec![n]))).collect();
        let batch = Batch { writes, guards: vec![(b"fence".to_vec(), Some(b"old".to_vec()))], lease: None };
        while bed.engine.commit(batch.clone()).await.unwrap() {}
    };
    let change = async {
        tokio::time::sleep(Duration::from_millis(100)).await;
        bed.engine.commit(writing(&[(b"fence", Some(b"new"))])).await
    };
    assert_eq!(tokio::join!(change, futures::future::join_all((0..3).map(volume))).0, Ok(true));
}

async fn takes_the_largest_batch_and_no_larger(bed: Bed) {
    let value = vec![7; MAX_BATCH_BYTES / MAX_BATCH_WRITES - 8];
    let writes =
        (0..MAX_BATCH_WRITES as u64).map(|n| (n.to_be_bytes().to_vec(), Some(value.clone()))).collect();
    let mut batch = Batch { writes, ..Batch::default() };
    assert!(bed.engine.commit(batch.clone()).await.unwrap());
    assert_eq!(bed.engine.scan(vec![0]..vec![1], 5000).await.unwrap().len(), MAX_BATCH_WRITES);
    batch.delete(b"one more".to_vec());
    assert!(matches!(bed.engine.commit(batch).await, Err(Error::Invalid(_))));
}

async fn ends_leased_keys_with_their_lease(bed: Bed) {
    let engine = &bed.engine;
    let ttl = Duration::from_secs(8);
    let long = engine.grant(Duration::from_secs(600)).await.unwrap();
    let put =
        |key: &[u8], lease| engine.commit(Batch { lease: Some(lease), ..writing(&[(key, Some(b"x"))]) });
    assert!(put(b"long ", long).await.unwrap());
    let short = engine.grant(ttl).await.unwrap();
    assert!(put(b"short", short).await.unwrap());
    tokio::time::sleep(Duration::from_secs(1)).await;
    let renewed = Instant::now();
    assert!(engine.renew(short).await.unwrap());
    eventually("the lease to end", async || engine.get(b"short").await.unwrap().is_none()).await;
    assert!(renewed.elapsed() >= ttl);
    assert!(!engine.renew(short).await.unwrap());
    assert_eq!(engine.scan(b"a".to_vec()..b"z".to_vec(), 9).await.unwrap().len(), 1);
    engine.revoke(long).await.unwrap();
    assert_eq!(engine.get(b"long ").await.unwrap(), None);
    assert!(put(b"late", short).await.is_err());
}

async fn an_export_and_its_changes_give_one_instant_without_leased_keys(bed: Bed) {
    let write = async |value: u8, step: usize| {
        let numbers = (0..6 * EXPORT_PAGE as u64).step_by(step);
        let writes = numbers.map(|n| (n.to_be_bytes().to_vec(), Some(vec![value]))).collect();
        assert!(bed.engine.commit(Batch { writes, ..Batch::default() }).await.unwrap());
    };
    write(1, 1).await;
    let lease = Some(bed.engine.grant(Duration::from_secs(600)).await.unwrap());
    bed.engine.commit(Batch { lease, ..writing(&[(b"leased", Some(b"x"))]) }).await.unwrap();
    let mut position = bed.engine.position().await.unwrap();
    let (sender, mut pages) = mpsc::channel::<Vec<(Key, Value)>>(1);
    let receive = async {
        let mut copy = Vec::new();
        let mut log = Writes::new();
        while let Some(page) = pages.recv().await {
            assert!(page.len() <= EXPORT_PAGE);
            copy.extend(page);
            write(2, 2).await;
            bed.engine.maintain().await.unwrap();
            let changes = bed.engine.changes(&position).await.unwrap().unwrap();
            position = changes.until;
            log.extend(changes.writes);
        }
        (copy, log)
    };
    let (exported, (copy, log)) = tokio::join!(bed.engine.export(sender), receive);
    assert_eq!(exported, Ok(()));
    assert!(copy.is_sorted_by(|(first, _), (second, _)| first < second));
    let all: Writes = copy.into_iter().map(|(key, value)| (key, Some(value))).chain(log).collect();
    assert_eq!(Vec::from_iter(all.into_values().flatten().flatten()), [2, 1].repeat(3 * EXPORT_PAGE));
    let (unheard, _) = mpsc::channel(1);
    assert!(bed.engine.export(unheard).await.is_err());
    assert_eq!(bed.engine.scan(keys::under(keys::EXPORTS), 1).await.unwrap(), []);
}

/// Writers move amounts between keys, so any cut that splits or skips a batch has the wrong total.
async fn gives_changes_as_consistent_cuts_and_says_when_it_has_forgotten_them(bed: Bed) {
    let engine = &bed.engine;
    let first = engine.position().await.unwrap();
    let lease = Some(engine.grant(Duration::from_secs(600)).await.unwrap());
    engine.commit(Batch { lease, ..writing(&[(b"leased", Some(b"x"))]) }).await.unwrap();
    let write = async |seed: u64| {
        let mut rng = fastrand::Rng::with_seed(seed);
        for _ in 0..60 {
            let from = rng.u8(..6);
            let mut batch = Batch::default();
            for (key, change) in [(vec![from], 255), (vec![(from + rng.u8(1..6)) % 6], 1)] {
                let old = engine.get(&key).await.unwrap();
                let amount = old.as_ref().map_or(0, |old| old[0]).wrapping_add(change);
                batch.guard(key.clone(), old).writes.insert(key, (amount != 0).then(|| vec![amount]));
            }
            engine.commit(batch).await.unwrap();
        }
    };
    let mut copy = Writes::new();
    let mut position = first.clone();
    let mut follow = async || {
        let changes = engine.changes(&position).await.unwrap().unwrap();
        copy.extend(changes.writes);
        position = changes.until;
        assert_eq!(copy.values().flatten().fold(0u8, |sum, value| sum.wrapping_add(value[0])), 0);
        engine.maintain().await.unwrap();
    };
    let following = async {
        for _ in 0..20 {
            follow().await;
        }
    };
    tokio::join!(write(1), write(2), following);
    follow().await;
    let copied: Vec<_> = copy.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
    assert_eq!(copied, engine.scan(vec![0]..vec![6], 9).await.unwrap());

    engine.maintain().await.unwrap();
    assert_eq!(engine.changes(&first).await, Ok(None));
    assert_eq!(engine.changes(&Position::numbered(7, 1)).await, Ok(None));
}

/// Writers move amounts between keys of every watched range, so any picture that is not of one instant has the wrong
/// total.
async fn watches_whole_batches_and_leases_and_nothing_else(bed: Bed) {
    let engine = &bed.engine;
    let watched: Vec<Key> = keys::watched().into_iter().map(|range| range.start).collect();
    let edges = (0..=255).map(|first| (vec![first, 1], Some(vec![0]))).collect();
    engine.commit(Batch { writes: edges, ..Batch::default() }).await.unwrap();
    let mut watch = engine.watch();
    let mut copy = watch.catch_up().await.unwrap();
    let expected: Vec<Key> =
        (0..=255).map(|first| vec![first, 1]).filter(|key| keys::is_watched(key)).collect();
    assert_eq!(Vec::from_iter(copy.keys().cloned()), expected);
    let edges = (0..=255).map(|first| (vec![first, 1], None)).collect();
    engine.commit(Batch { writes: edges, ..Batch::default() }).await.unwrap();
    assert_eq!(watch.catch_up().await.unwrap(), expected.into_iter().map(|key| (key, None)).collect());

    let write = async {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..100 {
            let from = rng.usize(..5);
            let mut batch = Batch::default();
            for (key, change) in [(&watched[from], 255), (&watched[(from + rng.usize(1..5)) % 5], 1)] {
                let amount = engine.get(key).await.unwrap().map_or(0, |old| old[0]).wrapping_add(change);
                batch.writes.insert(key.clone(), (amount != 0).then(|| vec![amount]));
            }
            engine.commit(batch).await.unwrap();
        }
    };
    let mut follow = async || {
        copy.extend(watch.catch_up().await.unwrap());
        assert_eq!(copy.values().flatten().fold(0u8, |sum, value| sum.wrapping_add(value[0])), 0);
    };
    tokio::join!(write, async {
        for _ in 0..50 {
            follow().await;
        }
    });
    follow().await;
    for key in &watched {
        assert_eq!(copy[key], engine.get(key).await.unwrap());
    }

    let lease = engine.grant(Duration::from_secs(2)).await.unwrap();
    engine.commit(Batch { lease: Some(lease), ..writing(&[(b"Mleased", Some(b"x"))]) }).await.unwrap();
    for expected in [Some(b"x".to_vec()), None] {
        while copy.get(&b"Mleased"[..]) != Some(&expected) {
            tokio::time::timeout(Duration::from_secs(60), watch.changed()).await.unwrap();
            copy.extend(watch.catch_up().await.unwrap());
        }
    }
}

macro_rules! suite {
    ($($case:ident),*) => {
        mod on_embedded {
            $(#[tokio::test]
            async fn $case() {
                super::$case(super::Bed::embedded(tempfile::tempdir().unwrap()).await).await;
            })*
        }
        mod on_postgres {
            $(#[tokio::test]
            #[ignore = "needs initdb on PATH: make test-unit"]
            async fn $case() {
                super::$case(super::Bed::postgres(tempfile::tempdir().unwrap()).await).await;
            })*
        }
        mod through_pgbouncer {
            $(#[tokio::test]
            #[ignore = "needs initdb and pgbouncer on PATH: make test-unit"]
            async fn $case() {
                super::$case(super::Bed::postgres(tempfile::tempdir().unwrap()).await.pooled().await).await;
            })*
        }
        mod on_etcd {
            $(#[tokio::test]
            #[ignore = "needs etcd on PATH: make test-unit"]
            async fn $case() {
                super::$case(super::Bed::etcd(tempfile::tempdir().unwrap()).await).await;
            })*
        }
    };
}

suite!(
    agrees_with_a_sorted_map_and_survives_a_restart,
    keeps_what_it_acknowledged_just_before_a_crash,
    lets_one_of_many_racers_win,
    lets_a_fence_change_under_a_stream_of_guarded_batches,
    lets_no_fenced_batch_land_after_its_fence,
    takes_the_largest_batch_and_no_larger,
    ends_leased_keys_with_their_lease,
    an_export_and_its_changes_give_one_instant_without_leased_keys,
    gives_changes_as_consistent_cuts_and_says_when_it_has_forgotten_them,
    watches_whole_batches_and_leases_and_nothing_else
);
