//! What every engine must do. The etcd and PostgreSQL cases start a real server, with TLS, on loopback.
#![cfg(test)]

mod failover;

use std::{
    collections::BTreeMap,
    net::{SocketAddr, TcpListener},
    ops::Range,
    path::Path,
    process::{Child, Command, Stdio},
    sync::Arc,
    time::{Duration, Instant},
};

use millrace_engine::{
    embedded::Embedded,
    etcd::Etcd,
    postgres::{Postgres, Settings},
    *,
};
use millrace_protocol::error::{Error, Result};
use millrace_transport::keys::Keys;
use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;
use tokio::sync::mpsc;

/// A PostgreSQL that answers before it has flushed, unless a session asks for better.
const LAZY: &[&str] = &["-c", "synchronous_commit=off", "-c", "wal_writer_delay=10s"];

/// The largest batches are slow on a machine that is running other tests.
const ETCD_TIMEOUT: Duration = Duration::from_secs(30);

async fn connect_etcd(urls: &[String], keys: &Keys) -> Result<Etcd> {
    Etcd::connect_with_timeout(urls, keys, ETCD_TIMEOUT).await
}

/// With the signal that crashes it.
struct Server(Child, Signal);

impl Server {
    fn postgres(dir: &Path, address: &str, options: &[&str]) -> Self {
        let mut command = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../../e2e/bed/postgres.sh"));
        Self(
            command.args(address.split(':')).arg(dir).args(options).stderr(Stdio::null()).spawn().unwrap(),
            Signal::QUIT,
        )
    }
}

/// On an address of its own, so that nothing else takes the port before the server does.
fn free_addresses() -> [SocketAddr; 2] {
    let ip = format!("127.{}.{}.1", fastrand::u8(1..), fastrand::u8(..));
    [(); 2].map(|()| TcpListener::bind((&*ip, 0)).unwrap()).map(|port| port.local_addr().unwrap())
}

fn postgres_in(folder: &Path, schema: &str) -> Postgres {
    Postgres::new(Settings {
        folder: folder.into(),
        schema: schema.into(),
        accepts_asynchronous_failover: false,
    })
    .unwrap()
}

impl Drop for Server {
    fn drop(&mut self) {
        kill_process(Pid::from_child(&self.0), self.1).unwrap();
        self.0.wait().unwrap();
    }
}

struct Bed {
    engine: Arc<dyn Engine>,
    server: Option<(Server, String)>,
    dir: TempDir,
}

async fn eventually(what: &str, check: impl AsyncFn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !check().await {
        assert!(Instant::now() < deadline, "timed out waiting for {what}");
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

impl Bed {
    async fn embedded(dir: TempDir) -> Self {
        Self { engine: Arc::new(Embedded::open(&dir.path().join("db")).unwrap()), server: None, dir }
    }

    async fn etcd(dir: TempDir) -> Self {
        Self::etcd_with(dir, &[]).await
    }

    async fn etcd_with(dir: TempDir, flags: &[&str]) -> Self {
        etcd::check_program().expect("make test installs etcd, unless one is on PATH");
        let keys = Keys::generate(&[]).unwrap();
        keys.save(dir.path()).unwrap();
        let [client, peer] = free_addresses();
        let url = format!("https://{client}");
        let child = Command::new("etcd")
            .current_dir(dir.path())
            .args(etcd::server_flags())
            .args(flags)
            .args([
                "--data-dir=data",
                "--cert-file=tls.crt",
                "--key-file=tls.key",
                "--trusted-ca-file=ca.crt",
            ])
            .args(["--client-cert-auth", "--enable-grpc-gateway=false", "--listen-client-urls", &url])
            .args(["--advertise-client-urls", &url, &format!("--listen-peer-urls=http://{peer}")])
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let server = Server(child, Signal::KILL);
        let engine = connect_etcd(std::slice::from_ref(&url), &keys).await.unwrap();
        eventually("etcd", async || engine.get(b"x").await.is_ok()).await;
        Self { engine: Arc::new(engine), server: Some((server, url)), dir }
    }

    async fn postgres(dir: TempDir) -> Self {
        let address = free_addresses()[0].to_string();
        let server = Server::postgres(dir.path(), &address, LAZY);
        eventually("initdb, which make test installs", async || dir.path().join("uri").exists()).await;
        let engine = postgres_in(dir.path(), "millrace_a-b");
        eventually("PostgreSQL", async || engine.get(b"x").await.is_ok()).await;
        Self { engine: Arc::new(engine), server: Some((server, address)), dir }
    }

    async fn reopen(mut self) -> Self {
        // The same engine must find its server again.
        if let Some((server, address)) = self.server.take_if(|_| self.dir.path().join("uri").exists()) {
            drop(server);
            assert!(matches!(self.engine.get(b"x").await, Err(Error::Unavailable(_))));
            self.server = Some((Server::postgres(self.dir.path(), &address, LAZY), address));
            eventually("PostgreSQL to be back", async || self.engine.get(b"x").await.is_ok()).await;
            return self;
        }
        let Self { engine, server, dir } = self;
        let was_etcd = server.is_some();
        drop((engine, server));
        if was_etcd { Self::etcd(dir).await } else { Self::embedded(dir).await }
    }
}

fn writing(entries: &[(&[u8], Option<&[u8]>)]) -> Batch {
    let writes = entries.iter().map(|(key, value)| (key.to_vec(), value.map(<[u8]>::to_vec))).collect();
    Batch { writes, ..Batch::default() }
}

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
        // The guard is on a key that is there, or on one that is not.
        let fence = [b'f', round];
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

async fn exports_one_instant_without_leased_keys(bed: Bed) {
    let write = async |value: u8| {
        let writes =
            (0..3 * EXPORT_PAGE as u64).map(|n| (n.to_be_bytes().to_vec(), Some(vec![value]))).collect();
        assert!(bed.engine.commit(Batch { writes, ..Batch::default() }).await.unwrap());
    };
    write(1).await;
    let lease = Some(bed.engine.grant(Duration::from_secs(600)).await.unwrap());
    bed.engine.commit(Batch { lease, ..writing(&[(b"leased", Some(b"x"))]) }).await.unwrap();
    let (sender, mut pages) = mpsc::channel::<Vec<(Key, Value)>>(1);
    let receive = async {
        let mut values = Vec::new();
        while let Some(page) = pages.recv().await {
            values.extend(page.into_iter().flat_map(|(_, value)| value));
            write(2).await;
            bed.engine.maintain().await.unwrap();
        }
        values
    };
    assert_eq!(tokio::join!(bed.engine.export(sender), receive), (Ok(()), vec![1; 3 * EXPORT_PAGE]));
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
    exports_one_instant_without_leased_keys,
    gives_changes_as_consistent_cuts_and_says_when_it_has_forgotten_them
);

#[tokio::test]
#[ignore = "needs etcd on PATH: make test-unit"]
async fn etcd_exports_and_scans_many_keys_exactly_with_no_landmarks_fresh_ones_or_stale_ones() {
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
    let Bed { engine, server, dir } = Bed::etcd(tempfile::tempdir().unwrap()).await;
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
async fn a_full_etcd_is_reopened_with_no_manager_and_an_outdated_roster_changes_no_member() {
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
    let roster = millrace_protocol::etcd::EtcdMembers {
        members,
        chosen_unix_s: 8,
        client_port: address.port(),
        peer_port: 1,
        founding: None,
    };
    let refusal = etcd::bootstrap::Bootstrap(roster)
        .prepare("replaced", bed.dir.path(), &keys, Duration::ZERO)
        .await
        .unwrap_err();
    assert!(refusal.to_string().contains("chosen again"), "{refusal}");
}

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
