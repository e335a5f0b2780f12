//! The local tier on a real folder, and sharing blobs with a Dataset.

use std::{sync::Arc, time::Duration};

use millrace_client::{
    fs::{FileSystem, HandleOffset, LocalTier, Options},
    local_tier::{Folder, Tier},
    pool::PoolClient,
};
use millrace_core::ids::InodeId;
use millrace_protocol::{
    dataset::DatasetUpdate,
    metadata::{Changes, FileVersion},
    volume::VolumeSpec,
};
use millrace_simulation::{
    bed::Bed,
    client::{Client, cx},
    helpers::{eventually, random_bytes},
};
use millrace_transport::{
    credential::{CredentialSource, Permissions},
    peers::Mode,
};

async fn tiered(bed: &Bed, limit_bytes: u64) -> Client {
    let client = bed.client("tiered").await;
    let pool = bed.pool(Duration::from_secs(60)).await;
    let tier =
        millrace_client_node::local_tier::open_tier(&pool, &bed.dir.path().join("tier"), None, "node".into())
            .await
            .unwrap();
    client.0.use_tier(LocalTier { tier, limit_bytes });
    client
}

fn spools(bed: &Bed) -> Vec<walkdir::DirEntry> {
    let files = walkdir::WalkDir::new(bed.dir.path().join("tier")).min_depth(2).into_iter().flatten();
    files.filter(|file| !file.file_name().to_string_lossy().contains('+')).collect()
}

async fn stored_bytes(bed: &Bed) -> u64 {
    bed.catalog.volume(bed.volume).await.unwrap().usage.stored_bytes
}

/// Leaves it open, so that it stays in the tier.
async fn begin(client: &Client, name: &str, bytes: &[u8]) -> u64 {
    client.create(name).await.unwrap();
    let handle = client.open(name).await.unwrap();
    client.write(handle, 0, bytes).await.and(client.0.sync(handle).await).unwrap();
    handle
}

async fn drained(client: &Client) {
    eventually("the backlog drains", async || {
        client.0.get_xattr(InodeId::ROOT, b"user.millrace.backlog").await.unwrap()[..] == *b"0"
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn the_tier_keeps_to_its_size_and_to_the_quota_and_a_larger_file_goes_on_in_the_pool() {
    let bed = Bed::new(3, "2+1", Some(12_000_000)).await;
    let client = tiered(&bed, 3_000_000).await;
    let other = bed.client("other").await;
    let bytes = random_bytes(1, 1_000_000);
    for number in 0..6 {
        client.save(&number.to_string(), &bytes).await.unwrap();
        assert!(
            spools(&bed).iter().flat_map(|file| file.metadata()).map(|file| file.len()).sum::<u64>()
                < 3_100_000
        );
    }
    let large = begin(&client, "large", &bytes).await;
    for number in 1..5 {
        client.write(large, number * bytes.len(), &bytes).await.unwrap();
    }
    client.0.release(large).await.unwrap();
    assert!(other.load("large").await.unwrap() == bytes.repeat(5) && other.load("5").await.unwrap() == bytes);

    let over = begin(&client, "over", &bytes[..600_000]).await;
    client.write(over, 500_000, &bytes).await.unwrap();
    assert_eq!(client.0.release(over).await.unwrap_err().errno(), libc::ENOSPC);
    drained(&client).await;
    assert!(
        client.load("over").await.unwrap() == bytes[..600_000]
            && other.load("over").await.unwrap() == bytes[..600_000]
    );
    assert_eq!(stored_bytes(&bed).await, 11_600_000);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_spool_stays_until_the_backups_know_that_its_local_ownership_has_ended() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = tiered(&bed, 1_500_000).await;
    let bytes = random_bytes(1, 1_000_000);
    let handle = begin(&client, "first", &bytes).await;
    let first = spools(&bed).remove(0).into_path();
    bed.await_backups().await;
    let obstacles = bed.block_backups().await;
    client.0.release(handle).await.unwrap();
    drained(&client).await;
    client.save("second", &bytes).await.unwrap();
    assert!(first.exists() && client.load("second").await.unwrap() == bytes);

    for path in obstacles {
        std::fs::remove_dir(path).unwrap();
    }
    bed.await_backups().await;
    client.save("third", &bytes).await.unwrap();
    assert!(!first.exists());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_backlog_waits_for_its_volume_to_come_back_from_the_trash() {
    let bed = Bed::new(3, "2+1", None).await;
    let bytes = random_bytes(1, 100_000);
    // The node dies with its runtime, and its sessions end.
    tokio::task::block_in_place(|| {
        let node = tokio::runtime::Runtime::new().unwrap();
        node.block_on(async { begin(&tiered(&bed, 1 << 30).await, "held", &bytes).await });
    });
    bed.client("tiered").await.0.unmount().await.unwrap();
    bed.client(&millrace_protocol::metadata::drainer("node")).await.0.unmount().await.unwrap();
    bed.catalog.trash_volume(bed.volume, Duration::from_hours(1)).await.unwrap();

    let pool = bed.pool(Duration::from_secs(60)).await;
    let folder = bed.dir.path().join("tier").join(pool.view().map.pool.uuid.to_string());
    let full_disk = Arc::new(Folder::open(folder, None, 100).unwrap());
    let tier = Tier::open(pool.clone(), full_disk, "node".into()).await.unwrap();
    for _ in 0..3 {
        bed.await_backups().await;
    }
    assert_eq!(tier.backlog().files, 1);

    // Another volume's file, for which the disk has no room, does not wait for it.
    let spec = VolumeSpec::new("other", "2+1".parse().unwrap());
    let volume = bed.catalog.create_volume(spec, None).await.unwrap().volume.id;
    let options = Options { client: "other".into(), journal: None };
    let other = Client(FileSystem::mount(pool, volume, options).await.unwrap());
    other.0.use_tier(LocalTier { tier, limit_bytes: 1 << 30 });
    other.save("f", &bytes).await.unwrap();
    assert!(other.load("f").await.unwrap() == bytes);

    bed.catalog.undelete_volume(bed.volume, "back").await.unwrap();
    assert!(bed.client("reader").await.load("held").await.unwrap() == bytes);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_that_is_leaving_drains_a_file_that_is_being_written_and_owns_no_more() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = tiered(&bed, 1 << 30).await;
    let bytes = random_bytes(1, 1_000_000);
    let handle = begin(&client, "open", &bytes).await;
    bed.catalog.set_leaving(&["node".into()].into()).await.unwrap();
    drained(&client).await;
    client.write(handle, bytes.len(), &bytes).await.and(client.0.sync(handle).await).unwrap();
    begin(&client, "later", &bytes).await;

    let other = bed.client("other").await;
    assert!(!other.stat("later").await.unwrap().ownership.exists());
    assert!(other.load("open").await.unwrap() == bytes.repeat(2));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_spool_that_has_rotted_is_never_read_and_emptying_its_file_ends_its_local_ownership() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = tiered(&bed, 1 << 30).await;
    let other = bed.client("other").await;
    let bytes = random_bytes(2, 4_000_000);
    let rot = |spool: &walkdir::DirEntry| {
        let file = std::fs::File::options().write(true).open(spool.path()).unwrap();
        std::os::unix::fs::FileExt::write_all_at(&file, b"rotten", 3_000_000).unwrap()
    };
    client.save("kept", &bytes).await.unwrap();
    drained(&client).await;
    eventually("the copy is recorded", async || {
        walkdir::WalkDir::new(bed.dir.path().join("tier")).min_depth(2).into_iter().count() == 2
    })
    .await;
    rot(&spools(&bed)[0]);
    eventually("the pool's copy serves", async || {
        client.load("kept").await.is_ok_and(|found| found == bytes)
    })
    .await;

    let handle = begin(&client, "held", &bytes).await;
    rot(&spools(&bed)[0]);
    assert_eq!(client.read(handle).await.unwrap_err().errno(), libc::EIO);
    client.0.release(handle).await.unwrap();
    client.save("later", &bytes).await.unwrap();
    assert!(other.load("later").await.unwrap() == bytes);
    let owned = other.stat("held").await.unwrap();
    assert!(owned.ownership.exists() && owned.size == 4_000_000);

    let handle = other.open("held").await.unwrap();
    other
        .0
        .set_attr(&mut cx(), owned.id, Some(handle), Changes { size: Some(0), ..Changes::default() })
        .await
        .unwrap();
    other.write(handle, 0, b"anew").await.and(other.0.release(handle).await).unwrap();
    eventually("the spool is removed", async || spools(&bed).len() == 1).await;
    assert_eq!((client.load("held").await.unwrap(), stored_bytes(&bed).await), (b"anew".into(), 8_000_004));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_import_borrows_only_the_named_version_from_the_named_volume_and_outlives_it() {
    let bed = Bed::new(3, "2+1", None).await;
    let source = bed.client("a").await;
    let bytes = random_bytes(3, 900_000);
    source.save("f", &bytes).await.unwrap();
    let attr = source.stat("f").await.unwrap();
    let shards = bed.shard_files();
    let spec = VolumeSpec { is_dataset: true, ..VolumeSpec::new("dataset", "2+1".parse().unwrap()) };
    let volume = bed.catalog.create_volume(spec, None).await.unwrap().volume.id;
    let mut identity = bed.keys.identity();
    let mount = async |identity, name: &str| {
        let pool =
            PoolClient::connect(bed.seed(), &identity, Mode::Tcp, Duration::from_secs(60)).await.unwrap();
        Client(FileSystem::mount(pool, volume, Options { client: name.into(), journal: None }).await.unwrap())
    };
    let claims = Permissions::Volume { volume, expires_unix_s: millrace_core::clock::unix_seconds() + 3600 };
    identity.credential = CredentialSource::Fixed(bed.keys.cluster_key.issue(claims));
    let importer = mount(identity, "importer").await;
    let pack = begin(&importer, "pack", b"").await;
    let borrow = async |data_version, offset, len| {
        let version = FileVersion { volume: bed.volume, inode: attr.id, data_version };
        importer.0.borrow(version, offset, HandleOffset { handle: pack, offset }, len).await.unwrap()
    };
    assert!(!borrow(attr.data_version, 0, 500_000).await);
    bed.catalog.update_dataset(volume, DatasetUpdate::Lender(Some(bed.volume))).await.unwrap();
    assert!(!borrow(attr.data_version - 1, 0, 500_000).await && !borrow(attr.data_version, 0, 900_001).await);
    assert!(borrow(attr.data_version, 0, 500_000).await && borrow(attr.data_version, 500_000, 400_000).await);
    assert!(importer.stat("pack").await.unwrap().extents <= attr.extents && bed.shard_files() == shards);

    bed.delete(bed.volume).await;
    assert!(mount(bed.keys.identity(), "reader").await.load("pack").await.unwrap() == bytes);
    bed.catalog.delete_volume(volume).await.unwrap();
    bed.expect_no_shards().await;
}
