//! Nodes, drives and clients that fail.

use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use millrace_client::{
    fs::{Context, FileSystem, Options},
    pool::PoolClient,
};
use millrace_core::{
    endpoint::Endpoint,
    ids::{BlobId, InodeId, ShardId, TargetId, WriterId},
    record,
};
use millrace_metadata::membership::Membership;
use millrace_protocol::{
    dataset::DatasetUpdate,
    error::Error as MetadataError,
    metadata::{Call, DirectoryName, NewInode, Request},
    picture::{Question, Scope},
    target::Error as TargetError,
    view::{DriveReport, DriveState, Health, NodeReport},
    volume::VolumeSpec,
};
use millrace_simulation::{
    bed::{Bed, CELL_BYTES, DOUBTED},
    client::Client,
    helpers::{eventually, random_bytes},
};
use millrace_transport::{credential::CredentialSource, keys::Identity, peers::Mode};

#[tokio::test(flavor = "multi_thread")]
async fn a_write_goes_around_a_node_that_dies_under_it() {
    let mut bed = Bed::new(4, "2+1", None).await;
    let client = bed.client("a").await;
    let bytes = random_bytes(1, 40 * CELL_BYTES + 5);
    client.create("f").await.unwrap();
    let handle = client.open("f").await.unwrap();
    client.write(handle, 0, &bytes[..100]).await.unwrap();
    // Not stopped but dropped, as a crash would leave it: the others must wait out its lease.
    bed.nodes[0] = None;
    bed.publish_seed();
    client.write(handle, 100, &bytes[100..]).await.unwrap();
    client.0.release(handle).await.unwrap();

    bed.start(0).await;
    bed.stop(1).await;
    assert!(client.load("f").await.unwrap() == bytes, "it must have full parity without the dead node");
    bed.start(1).await;
    client.remove("f").await.unwrap();
    bed.expect_no_shards().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_shard_left_out_is_counted_and_then_repaired() {
    let mut bed = Bed::new(4, "2+2", None).await;
    bed.stop(3).await;
    let client = bed.client_with("a", None, Duration::from_secs(3)).await;
    let bytes = random_bytes(2, 9 * CELL_BYTES + 1);
    client.save("f", &bytes).await.unwrap();
    assert_eq!(bed.catalog.view().await.unwrap().incomplete.len(), 1);

    bed.stop(2).await;
    assert_eq!(
        client.save("unsafe", &bytes).await.unwrap_err().errno(),
        libc::EIO,
        "a stripe with no parity must not be acknowledged"
    );
    bed.start(2).await;
    bed.start(3).await;
    eventually("the pool is healthy", async || bed.catalog.view().await.unwrap().health() == Health::Healthy)
        .await;
    bed.stop(0).await;
    bed.stop(1).await;
    assert!(bed.client("b").await.load("f").await.unwrap() == bytes);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_successor_keeps_open_files_and_reports_lost_writes_and_repeats_nothing() {
    let bed = Arc::new(Bed::new(3, "2+1", None).await);
    let journal = Some(bed.dir.path().join("journal"));
    let create = async |fs: &FileSystem, mut context| {
        fs.create(
            &mut context,
            DirectoryName { parent: InodeId::ROOT, name: b"once" },
            NewInode::with_mode(0o100_644),
            0,
            None,
        )
        .await
    };

    // Ending a runtime stops the client's tasks wherever they are, as a crash would.
    let first_bed = bed.clone();
    let first_journal = journal.clone();
    let first = async move {
        let client = first_bed.client_with("a", first_journal, Duration::from_secs(60)).await;
        for name in ["clean", "dirty", "nameless"] {
            client.save(name, name.as_bytes()).await.unwrap();
        }
        let handles = [
            client.open("clean").await.unwrap(),
            client.open("dirty").await.unwrap(),
            client.open("nameless").await.unwrap(),
        ];
        client.remove("nameless").await.unwrap();
        let made = create(&client.0, Context::new(42, false)).await.unwrap();
        client.write(handles[1], 0, b"lost").await.unwrap();
        (handles, made)
    };
    let crash =
        move || tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(first);
    let ([clean, dirty, nameless], made) = tokio::task::spawn_blocking(crash).await.unwrap();

    let client = bed.client_with("a", journal, Duration::from_secs(60)).await;
    assert_eq!(create(&client.0, Context::new(42, true)).await, Ok(made));
    assert_eq!(create(&client.0, Context::new(44, true)).await.unwrap_err().errno(), libc::EEXIST);
    assert_eq!(client.0.sync(dirty).await.unwrap_err().errno(), libc::EIO);
    assert!(client.write(dirty, 0, b"x").await.is_err() && client.0.close(dirty, 0).await.is_err());
    client.write(clean, 5, b"er").await.unwrap();
    client.0.sync(clean).await.unwrap();
    assert_eq!(client.load("clean").await.unwrap(), b"cleaner");
    assert_eq!(client.load("dirty").await.unwrap(), b"dirty");

    let before = bed.shard_files();
    client.remove("clean").await.unwrap();
    client.0.release(clean).await.unwrap();
    eventually("the collector has run", async || bed.shard_files() < before).await;
    assert_eq!(client.read(nameless).await.unwrap(), b"nameless");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_replaced_session_cannot_write() {
    let bed = Bed::new(3, "2+1", None).await;
    let old = bed.client("a").await;
    old.save("f", b"kept").await.unwrap();
    let handle = old.open("f").await.unwrap();
    let _new = bed.client("a").await;
    let late = async { old.write(handle, 0, b"late").await.and(old.0.sync(handle).await) };
    assert_eq!(late.await.unwrap_err().errno(), libc::EIO);
    assert_eq!(bed.client("b").await.load("f").await.unwrap(), b"kept");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_token_reaches_only_its_own_volume() {
    let bed = Bed::new(3, "2+1", None).await;
    let spec = VolumeSpec { is_dataset: true, ..VolumeSpec::new("tenant", "2+1".parse().unwrap()) };
    let own = bed.catalog.create_volume(spec, None).await.unwrap().volume.id;
    let claims =
        millrace_transport::credential::Permissions::Volume { volume: own, expires_unix_s: u64::MAX };
    let identity = Identity {
        credential: CredentialSource::Fixed(bed.keys.cluster_key.issue(claims)),
        ..bed.keys.identity()
    };
    let pool = PoolClient::connect(bed.seed(), &identity, Mode::Tcp, Duration::from_secs(60)).await.unwrap();
    let client = Client(
        FileSystem::mount(pool.clone(), own, Options { client: "import".into(), journal: None })
            .await
            .unwrap(),
    );
    client.save("pack", b"mine").await.unwrap();

    for request in [
        Request::Namespace(bed.volume, Call::Open { client: "x".into(), resume: false, nonce: 1 }),
        Request::GetVolume(bed.volume),
        Request::ListVolumes,
        Request::DeleteVolume(own),
        Request::ListTrash,
        Request::PurgeVolume(own),
        Request::UndeleteVolume { volume: own, name: "mine".into() },
        Request::AdoptDataset { volume: bed.volume, name: "tenant".into() },
        Request::UpdateDataset(own, DatasetUpdate::WantProof(false)),
        Request::Follow(Scope::Datasets, Question::From { key: Default::default(), has_map: true }),
        Request::SetDraining(Default::default()),
        Request::SetLeaving(Default::default()),
        Request::BackUp,
        Request::Reclaim,
        Request::UpdateDataset(own, DatasetUpdate::History(0)),
        Request::UpdateDataset(own, DatasetUpdate::Request { run: "mine".into() }),
    ] {
        assert_eq!(pool.metadata.call::<()>(request).await, Err(MetadataError::Denied));
    }

    use millrace_protocol::target::{Operation, Reply};
    let view = pool.view();
    let blob = BlobId { volume: bed.volume, incarnation: 1, writer: WriterId(1), serial: 0 };
    let shard = ShardId { blob, stripe: 0, index: 0 };
    let cell_bytes = CELL_BYTES as u32;
    let peers = millrace_transport::peers::Peers::new(
        Mode::Tcp,
        Arc::new(millrace_transport::tcp::Tcp::default()),
        identity.credential,
    )
    .with_tls(Arc::new(millrace_transport::tcp::Tcp::tls_client(&identity.authority).unwrap()));
    for operation in [
        Operation::Get { shard, cell_bytes, offset: 0, len: 1 },
        Operation::Put { shard, cell_bytes, checksums: Default::default() },
        Operation::Check { shard, cell_bytes, len: 1 },
        Operation::Echo { len: 0 },
    ] {
        let head = record::message(&millrace_protocol::target::Request {
            drive: view.map.targets[0].drive,
            operation,
            sender: None,
        });
        let request = millrace_transport::Request { head, ..Default::default() };
        let reply = peers
            .call(view.served(TargetId(0)).unwrap().endpoint, request, Duration::from_secs(60))
            .await
            .unwrap();
        assert_eq!(record::decode::<Reply>(&reply.head).unwrap(), Reply::Err(TargetError::Denied));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_resent_mutation_fails_if_its_session_is_gone() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    client.save("f", b"newer than the request").await.unwrap();
    let removed = client.0.remove(&mut Context::new(42, true), InodeId::ROOT, b"f", false).await;
    assert_eq!(removed.unwrap_err().errno(), libc::EIO);
    assert!(client.stat("f").await.is_ok());
}

#[tokio::test(flavor = "multi_thread")]
async fn an_emptied_folder_is_a_lost_drive_and_unused_layouts_do_not_count() {
    let mut bed = Bed::new(4, "2+2", None).await;
    let weak = bed
        .catalog
        .create_volume(VolumeSpec::new("weak", "3+1".parse().unwrap()), None)
        .await
        .unwrap()
        .volume
        .id;
    assert_eq!(bed.catalog.view().await.unwrap().can_lose(), Some(1));
    bed.catalog.delete_volume(weak).await.unwrap();
    eventually("it no longer counts", async || bed.catalog.view().await.unwrap().can_lose() == Some(2)).await;

    bed.stop(0).await;
    std::fs::remove_dir_all(bed.drive(0)).and_then(|()| std::fs::create_dir(bed.drive(0))).unwrap();
    bed.start(0).await;
    let view = bed.catalog.view().await.unwrap();
    assert_eq!((view.health(), view.map.targets.len()), (Health::Degraded, 4));
    assert_eq!(
        std::fs::read_dir(bed.drive(0)).unwrap().count(),
        0,
        "it may be a mount point whose disk is late"
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_save_outlives_two_of_eight_nodes_and_its_owner_and_past_that_waits_and_fails() {
    let mut bed = Bed::new(8, "4+2", None).await;
    let client = bed.client("a").await;
    let bytes = random_bytes(8, 80 * CELL_BYTES);
    client.create("f").await.unwrap();
    let handle = client.open("f").await.unwrap();
    let owner = bed.owner().await;
    for (number, part) in bytes.chunks(8 * CELL_BYTES).enumerate() {
        client.write(handle, number * 8 * CELL_BYTES, part).await.unwrap();
        if number == 4 {
            bed.nodes[owner] = None;
            bed.nodes[(owner + 1) % 8] = None;
            bed.publish_seed();
        }
    }
    let began = Instant::now();
    client.0.release(handle).await.unwrap();
    println!("measured: from the death of a volume's owner to the end of a save: {:.1?}", began.elapsed());
    assert!(client.load("f").await.unwrap() == bytes);

    let io_timeout = Duration::from_secs(2);
    let hasty = bed.client_with("b", None, Duration::from_secs(2)).await;
    let owner = bed.owner().await;
    for node in (0..8)
        .filter(|node| *node != owner)
        .filter(|node| bed.nodes[*node].is_some())
        .take(4)
        .collect::<Vec<_>>()
    {
        bed.stop(node).await;
    }
    for reads in [true, false] {
        let began = Instant::now();
        let error = if reads {
            hasty.load("f").await.unwrap_err()
        } else {
            hasty.save("g", &bytes[..8 * CELL_BYTES]).await.unwrap_err()
        };
        assert!(error.errno() == libc::EIO && began.elapsed() >= io_timeout / 2, "{error}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_asks_for_tls_serves_nothing_in_the_clear() {
    let bed = Bed::new(3, "2+1", None).await;
    let pool = bed.pool(Duration::from_secs(60)).await;
    for member in &pool.view().nodes {
        let echo =
            |tls| pool.echo(Endpoint { tls, ..member.data }, 1 << 20, 1 << 20, Duration::from_secs(60));
        assert_eq!(
            [echo(true).await.is_ok(), echo(false).await.is_ok()],
            [member.node == "1", member.node != "1"]
        );
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_report_that_seemed_to_fail_is_corrected_when_the_drive_recovers() {
    let bed = Bed::new(2, "1+1", None).await;
    let members =
        async || Vec::from_iter(bed.catalog.view().await.unwrap().nodes.iter().map(|node| (**node).clone()));
    let member = NodeReport { node: DOUBTED.into(), drives: Vec::new(), ..members().await.remove(0) };
    let membership = Membership::new(bed.engine.clone(), member.clone());
    membership.renew().await.unwrap();

    let state = DriveState::Failed { reason: "it is slow".into() };
    membership.set_drives(vec![DriveReport { path: "drive".into(), state }]);
    bed.engine.one_in.store(1, Ordering::Relaxed);
    membership.renew().await.unwrap_err();
    bed.engine.one_in.store(0, Ordering::Relaxed);
    assert!(!members().await.contains(&member));

    membership.set_drives(Vec::new());
    membership.renew().await.unwrap();
    assert!(members().await.contains(&member));
}
