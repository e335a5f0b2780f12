//! What every engine must do. The etcd cases start a real server, with TLS, on loopback.

use std::{
    net::TcpListener,
    process::{Child, Command, Stdio},
    sync::Arc,
    time::Instant,
};

use millrace_transport::keys::Keys;
use tempfile::TempDir;

use super::{embedded::Embedded, etcd::Etcd, *};

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        self.0.kill().unwrap();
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
        let keys = Keys::generate(&[]).unwrap();
        keys.save(dir.path()).unwrap();
        // An address of its own, so that nothing else takes the port before etcd does.
        let ip = format!("127.{}.{}.1", fastrand::u8(1..), fastrand::u8(..));
        let ports = [(); 2].map(|()| TcpListener::bind((&*ip, 0)).unwrap());
        let [client, peer] = ports.map(|port| port.local_addr().unwrap());
        let url = format!("https://{client}");
        let child = Command::new("etcd")
            .current_dir(dir.path())
            .args(etcd::server_flags())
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
            .expect("etcd must be on PATH: make test installs it");
        let server = Server(child);
        // Nothing listens on the first member's port, which the engine must get past.
        let engine = Etcd::connect(&[format!("https://{ip}:1"), url.clone()], &keys).await.unwrap();
        eventually("etcd", async || engine.get(b"x").await.is_ok()).await;
        Self { engine: Arc::new(engine), server: Some((server, url)), dir }
    }

    async fn reopen(self) -> Self {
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
        let (range, limit) = (key(&mut rng)..key(&mut rng), rng.usize(..8));
        assert_eq!(bed.engine.get(&range.start).await.unwrap(), model.get(&range.start).cloned());
        let expected: Vec<_> =
            model.clone().into_iter().filter(|(key, _)| range.contains(key)).take(limit).collect();
        assert_eq!(bed.engine.scan(range, limit).await.unwrap(), expected);
    }
    bed.engine.maintain().await.unwrap();
    bed.engine.maintain().await.unwrap();
    let bed = bed.reopen().await;
    assert_eq!(bed.engine.scan(vec![0]..vec![0xff; 4], 1000).await.unwrap(), Vec::from_iter(model));
    assert!(!bed.engine.nearly_full());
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
    let (ttl, long) = (Duration::from_secs(4), engine.grant(Duration::from_secs(600)).await.unwrap());
    let short = engine.grant(ttl).await.unwrap();
    for (key, lease) in [(b"long ", long), (b"short", short)] {
        assert!(engine.commit(Batch { lease: Some(lease), ..writing(&[(key, Some(b"x"))]) }).await.unwrap());
    }
    tokio::time::sleep(Duration::from_secs(1)).await;
    let renewed = Instant::now();
    assert!(engine.renew(short).await.unwrap());
    eventually("the lease to end", async || engine.get(b"short").await.unwrap().is_none()).await;
    assert!(renewed.elapsed() >= ttl);
    assert!(!engine.renew(short).await.unwrap());
    assert_eq!(engine.scan(b"a".to_vec()..b"z".to_vec(), 9).await.unwrap().len(), 1);
    engine.revoke(long).await.unwrap();
    assert_eq!(engine.get(b"long ").await.unwrap(), None);
    assert!(engine.commit(Batch { lease: Some(short), ..writing(&[(b"late", Some(b"x"))]) }).await.is_err());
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
    assert_eq!(bed.engine.scan(crate::keys::under(crate::keys::EXPORTS), 1).await.unwrap(), []);
}

macro_rules! suite {
    ($($case:ident),*) => {
        mod on_embedded {
            $(#[tokio::test]
            async fn $case() {
                super::$case(super::Bed::embedded(tempfile::tempdir().unwrap()).await).await;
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
    lets_one_of_many_racers_win,
    takes_the_largest_batch_and_no_larger,
    ends_leased_keys_with_their_lease,
    exports_one_instant_without_leased_keys
);

#[tokio::test]
#[ignore = "needs etcd on PATH: make test-unit"]
async fn etcd_errors_are_never_absence_and_strangers_are_refused() {
    let mut bed = Bed::etcd(tempfile::tempdir().unwrap()).await;
    let (server, url) = bed.server.take().unwrap();
    let ca_pem = Keys::load(bed.dir.path()).unwrap().ca_pem;
    let stranger = Etcd::connect(&[url], &Keys { ca_pem, ..Keys::generate(&[]).unwrap() }).await.unwrap();
    assert!(stranger.get(b"x").await.is_err());
    drop(server);
    assert!(matches!(bed.engine.get(b"x").await, Err(Error::Unavailable(_))));
}

#[tokio::test]
#[ignore = "needs etcd on PATH: make test-unit"]
async fn a_full_etcd_is_reopened_with_no_manager_and_an_outdated_roster_changes_no_member() {
    let bed = Bed::etcd(tempfile::tempdir().unwrap()).await;
    let (url, keys) = (bed.server.as_ref().unwrap().1.clone(), Keys::load(bed.dir.path()).unwrap());
    let mut client = etcd::client(&url, &keys).await.unwrap();
    let mut options = etcd_client::AlarmOptions::new();
    options.with_member(client.status().await.unwrap().header().unwrap().member_id());
    client
        .alarm(etcd_client::AlarmAction::Activate, etcd_client::AlarmType::Nospace, Some(options))
        .await
        .unwrap();
    let engine = Etcd::connect(std::slice::from_ref(&url), &keys).await.unwrap();
    eventually("the alarm to end", async || engine.commit(writing(&[(b"roster", Some(b"9"))])).await.is_ok())
        .await;

    let address: std::net::SocketAddr = url["https://".len()..].parse().unwrap();
    let members = [("serving".into(), address.ip()), ("replaced".into(), [127, 0, 0, 1].into())].into();
    let roster = roster::Roster {
        members,
        chosen_unix_s: 8,
        client_port: address.port(),
        peer_port: 1,
        founding: None,
    };
    let refusal = roster.prepare("replaced", bed.dir.path(), &keys, Duration::ZERO).await.unwrap_err();
    assert!(refusal.to_string().contains("chosen again"), "{refusal}");
}
