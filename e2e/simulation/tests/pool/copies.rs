//! Snapshots and clones.

use std::{
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use futures::future::try_join_all;
use millrace_client::fs::{FileSystem, Options};
use millrace_core::ids::{InodeId, VolumeId};
use millrace_engine::{
    Batch, Engine,
    keys::{under, with},
};
use millrace_protocol::{
    error::{Error as MetadataError, Result as MetadataResult},
    metadata::Changes,
    volume::{VolumeCopy, VolumeSpec},
};
use millrace_simulation::{
    bed::Bed,
    client::{Client, cx},
    helpers::{eventually, random_bytes},
};

async fn copy_volume_as(
    bed: &Bed,
    source: VolumeId,
    name: &str,
    is_snapshot: bool,
) -> MetadataResult<VolumeId> {
    let spec = VolumeSpec { name: name.into(), ..bed.catalog.volume(source).await?.volume.spec };
    let pool = bed.pool(Duration::from_secs(60)).await;
    Ok(pool
        .metadata
        .copy_volume(source, VolumeCopy { spec, quota_bytes: None, is_snapshot, label: Default::default() })
        .await?
        .volume
        .id)
}

async fn reader_of(bed: &Bed, volume: VolumeId) -> Client {
    let options = Options { client: "reader".into(), journal: None };
    Client(FileSystem::mount(bed.pool(Duration::from_secs(60)).await, volume, options).await.unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn copies_share_shards_diverge_outlive_their_source_are_rebuilt_and_leave_nothing() {
    let mut bed = Bed::new(4, "2+1", None).await;
    let client = bed.client("a").await;
    let bytes = random_bytes(1, 900_000);
    client.save("f", &bytes).await.unwrap();
    let shards = bed.shard_files();
    let snapshot = copy_volume_as(&bed, bed.volume, "snapshot", true).await.unwrap();
    let clone = copy_volume_as(&bed, snapshot, "clone", false).await.unwrap();
    assert_eq!(
        (copy_volume_as(&bed, snapshot, "clone", false).await, bed.shard_files()),
        (Ok(clone), shards)
    );
    assert!(matches!(
        copy_volume_as(&bed, bed.volume, "clone", false).await,
        Err(MetadataError::Conflict(_))
    ));

    let frozen = reader_of(&bed, snapshot).await;
    let branch = reader_of(&bed, clone).await;
    assert_eq!(
        [frozen.remove("f").await.unwrap_err().errno(), frozen.open("f").await.unwrap_err().errno()],
        [libc::EROFS; 2]
    );
    let handle = branch.open("f").await.unwrap();
    branch.write(handle, 0, b"changed").await.and(branch.0.release(handle).await).unwrap();
    assert!(client.load("f").await.unwrap() == bytes);

    bed.delete(bed.volume).await;
    bed.delete(snapshot).await;
    std::fs::remove_dir_all(bed.drive(0).join("shards")).unwrap();
    eventually("the drive is rebuilt", async || {
        !bed.catalog.view().await.unwrap().is_needed(millrace_core::ids::TargetId(0))
    })
    .await;
    bed.stop(1).await;
    assert!(branch.load("f").await.unwrap() == [b"changed", &bytes[7..]].concat());
    bed.start(1).await;
    branch.remove("f").await.unwrap();
    bed.expect_no_shards().await;
    assert!(!bed.has_keys(b"H"..b"I").await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_of_a_changing_volume_is_one_instant_even_if_commits_are_in_doubt() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    try_join_all((0..1500).map(async |number| client.create(&format!("old{number}")).await)).await.unwrap();
    let made = AtomicU32::new(0);
    let stop = tokio_util::sync::CancellationToken::new();
    let write = async {
        while !stop.is_cancelled() {
            client.create(&format!("new{}", made.load(Ordering::SeqCst))).await.unwrap();
            made.fetch_add(1, Ordering::SeqCst);
        }
    };
    let copy = async {
        let mut copies = Vec::new();
        for (name, one_in) in [("calm", 0), ("doubtful", 9), ("again", 11)] {
            bed.engine.commits.store(2 * one_in.max(1) - 2, Ordering::Relaxed);
            bed.engine.one_in.store(one_in, Ordering::Relaxed);
            let before = made.load(Ordering::SeqCst);
            let copy = copy_volume_as(&bed, bed.volume, name, false);
            // Doubt must end, or no copy might ever be whole.
            let calm = async {
                (
                    tokio::time::sleep(Duration::from_millis(300)).await,
                    bed.engine.one_in.store(0, Ordering::Relaxed),
                )
            };
            copies.push((before, tokio::join!(copy, calm).0.unwrap()));
        }
        stop.cancel();
        copies
    };
    let copies = tokio::join!(write, copy).1;
    for &(before, copy) in &copies {
        let reader = reader_of(&bed, copy).await;
        let mut names = Vec::new();
        let mut after = 0;
        while let entries @ [.., last] =
            &reader.0.list_with_attrs(&mut cx(), InodeId::ROOT, after, 256).await.unwrap().entries[..]
        {
            after = millrace_protocol::inode::cookie(&last.name);
            names.extend(entries.iter().map(|entry| String::from_utf8_lossy(&entry.name).into_owned()));
        }
        let count = names.len() as u64;
        let root = reader.0.attr(&mut cx(), InodeId::ROOT).await.unwrap();
        assert_eq!([root.size, bed.catalog.volume(copy).await.unwrap().usage.inodes], [count, count + 1]);
        assert!(
            count - 1500 >= before.into()
                && (0..count - 1500).all(|number| names.contains(&format!("new{number}")))
        );
    }
    assert_eq!(bed.engine.scan(b"V".to_vec()..b"W".to_vec(), 99).await.unwrap().len(), 4);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_is_refused_while_the_engine_is_nearly_full() {
    let bed = Bed::new(3, "2+1", None).await;
    bed.engine.is_full.store(true, Ordering::Relaxed);
    let refusal = copy_volume_as(&bed, bed.volume, "first", true).await.unwrap_err().to_string();
    assert!(refusal.contains("nearly full"), "{refusal}");
    bed.engine.is_full.store(false, Ordering::Relaxed);
    copy_volume_as(&bed, bed.volume, "first", true).await.unwrap();
}

async fn count_keys(bed: &Bed) -> usize {
    bed.engine.scan(vec![0]..vec![0xff], 1 << 20).await.unwrap().len()
}

#[tokio::test(flavor = "multi_thread")]
async fn snapshots_cost_a_few_keys_and_no_reads_and_each_keeps_what_it_had() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    try_join_all((0..1000).map(async |number| client.create(&format!("old{number}")).await)).await.unwrap();
    let cold_reads = async || {
        bed.restart_owner(&client).await;
        let reader = bed.client("cold").await;
        bed.engine.take_counts();
        reader.stat("old500").await.unwrap();
        let reads = bed.engine.take_counts().reads;
        reader.0.unmount().await.unwrap();
        reads
    };
    let reads = cold_reads().await;

    let before = count_keys(&bed).await;
    let mut snapshots = Vec::new();
    for number in 0..40 {
        snapshots.push(copy_volume_as(&bed, bed.volume, &format!("s{number}"), true).await.unwrap());
    }
    assert!(count_keys(&bed).await - before < 40 * 8);
    assert_eq!(cold_reads().await, reads);

    // A file that comes and goes between two snapshots is in neither.
    client.save("passing", &random_bytes(1, 900_000)).await.unwrap();
    client.remove("passing").await.unwrap();
    bed.expect_no_shards().await;

    client.save("kept", b"first").await.unwrap();
    let first = copy_volume_as(&bed, bed.volume, "first", true).await.unwrap();
    client.remove("kept").await.and(client.remove("old7").await).unwrap();
    let frozen = reader_of(&bed, first).await;
    assert_eq!(frozen.load("kept").await.unwrap(), b"first");
    assert!(reader_of(&bed, snapshots[20]).await.stat("old7").await.is_ok());
    bed.delete(first).await;
    bed.expect_no_shards().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_clone_gives_back_what_both_it_and_its_source_have_removed() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    client.save("f", &random_bytes(1, 900_000)).await.unwrap();
    client.create("empty").await.unwrap();
    let branch = reader_of(&bed, copy_volume_as(&bed, bed.volume, "clone", false).await.unwrap()).await;
    client.remove("f").await.and(branch.remove("f").await).unwrap();
    bed.expect_no_shards().await;
    assert!(branch.stat("empty").await.is_ok() && branch.stat("f").await.is_err());
}

#[tokio::test(flavor = "multi_thread")]
async fn clones_of_clones_go_on_for_ever() {
    let bed = Bed::new(3, "2+1", None).await;
    let mut volume = bed.volume;
    for depth in 0..24 {
        let client = reader_of(&bed, volume).await;
        client.save(&depth.to_string(), b"bytes").await.unwrap();
        client.0.unmount().await.unwrap();
        volume = copy_volume_as(&bed, volume, &format!("clone{depth}"), false).await.unwrap();
    }
    let last = reader_of(&bed, volume).await;
    for depth in 0..24 {
        assert_eq!(last.load(&depth.to_string()).await.unwrap(), b"bytes");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_copy_is_not_charged_for_what_an_unfinished_edit_frees() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    let inode = client.create("f").await.unwrap().id;
    let handle = client.open("f").await.unwrap();
    for piece in (0..700).rev() {
        client.write(handle, piece * 40, &[7; 10]).await.unwrap();
    }
    client.0.release(handle).await.unwrap();

    let spec =
        VolumeSpec { name: "copy".into(), ..bed.catalog.volume(bed.volume).await.unwrap().volume.spec };
    let pool = bed.pool(Duration::from_secs(60)).await;
    client.0.set_attr(&mut cx(), inode, None, Changes { size: Some(5), ..Changes::default() }).await.unwrap();
    let request = VolumeCopy { spec, quota_bytes: None, is_snapshot: false, label: Default::default() };
    assert_eq!(pool.metadata.copy_volume(bed.volume, request).await.unwrap().usage.stored_bytes, 5);
}

#[tokio::test(flavor = "multi_thread")]
async fn damaged_records_fail_only_their_own_files_in_a_copy_and_hold_up_no_deletion() {
    let bed = Bed::new(3, "2+1", None).await;
    let writer = bed.client("a").await;
    for name in ["0", "1", "2"] {
        writer.save(name, &random_bytes(1, 200_000)).await.unwrap();
    }
    let damaged_inode = writer.stat("1").await.unwrap().id;
    writer.0.unmount().await.unwrap();
    let source = bed.volume;
    let clone = copy_volume_as(&bed, source, "clone", false).await.unwrap();

    let prefix = |kind: &[u8]| [&with(b"v", source.0)[..], kind].concat();
    let mut damage = Batch::default();
    for under_which in [prefix(b"b"), with(&prefix(b"i"), damaged_inode.0)] {
        let (key, _) = bed.engine.scan(under(&under_which), 1).await.unwrap().remove(0);
        damage.writes.insert(key, Some(vec![0xc1]));
    }
    damage.writes.insert(b"G".to_vec(), Some(vec![0xc1]));
    assert!(bed.engine.commit(damage).await.unwrap());

    let reader = reader_of(&bed, clone).await;
    assert!(reader.load("2").await.unwrap() == random_bytes(1, 200_000));
    assert_eq!(reader.load("0").await.unwrap_err().errno(), libc::EIO);
    assert_eq!(reader.load("1").await.unwrap_err().errno(), libc::EIO);

    bed.delete(source).await;
    eventually("the clone is flattened", async || !bed.has_keys(&prefix(b"")..&prefix(b"z")).await).await;
    assert!(reader.load("2").await.unwrap() == random_bytes(1, 200_000));
    bed.delete(clone).await;
    eventually("only the damaged blob's shards are left", async || bed.shard_files() == 3).await;
}
