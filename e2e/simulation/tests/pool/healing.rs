//! Rebuilding, scrubbing, sweeping, growing and shrinking, on real folders and sockets.

use std::{collections::BTreeSet, fs, os::unix::fs::FileExt, sync::atomic::Ordering, time::Duration};

use millrace_client::fs::{Checked, HandleOffset};
use millrace_core::{ids::TargetId, record};
use millrace_engine::{Batch, Engine};
use millrace_protocol::{
    metadata::Allocation,
    report::Standing,
    view::{DriveState, PoolView},
};
use millrace_simulation::{
    bed::{Bed, CELL_BYTES},
    client::cx,
    helpers::{eventually, random_bytes},
};

fn rot(path: &std::path::Path, at: u64) {
    fs::File::options().write(true).open(path).unwrap().write_all_at(b"rot", at).unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn a_node_is_waited_for_and_then_rebuilt() {
    let mut bed = Bed::new(4, "2+1", None).await;
    bed.fill(&bed.client("a").await, 20).await;
    let before = bed.catalog.map().await.unwrap().generations();
    bed.stop(3).await;
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert_eq!(bed.catalog.map().await.unwrap().generations(), before, "a reboot must not start a rebuild");

    bed.timing.rebuild_delay = Duration::from_secs(2);
    for node in 0..3 {
        bed.stop(node).await;
        bed.start(node).await;
    }
    bed.settle().await;
    bed.stop(0).await;
    bed.expect_all(20).await;
    bed.start(0).await;
    bed.start(3).await;
    eventually("it takes its share again", async || bed.catalog.view().await.unwrap().is_needed(TargetId(3)))
        .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_drive_takes_a_share_and_a_drained_one_ends_empty_while_a_client_writes() {
    let mut bed = Bed::new(4, "2+1", None).await;
    let client = bed.client("a").await;
    bed.fill(&client, 40).await;
    bed.nodes.push(None);
    fs::create_dir(bed.drive(4)).unwrap();
    bed.start(4).await;
    eventually("it has a share of the old data", async || bed.blobs_on(4) > 15).await;

    // Written before the drain begins, and committed after.
    let long = random_bytes(1, 16 * CELL_BYTES);
    client.create("long").await.unwrap();
    let handle = client.open("long").await.unwrap();
    client.write(handle, 0, &long).await.unwrap();
    bed.catalog
        .update_map(|map| {
            for group in map.groups.iter_mut() {
                group.generation += 1;
            }
            Ok(())
        })
        .await
        .unwrap();
    bed.pool(Duration::from_secs(60))
        .await
        .metadata
        .set_draining(BTreeSet::from([TargetId(0)]))
        .await
        .unwrap();
    client.0.release(handle).await.unwrap();
    eventually("it is drained and empty", async || {
        client.save("more", &long).await.and(client.remove("more").await).unwrap();
        bed.catalog.view().await.unwrap().drives()[0].state == Standing::Drained && bed.blobs_on(0) == 0
    })
    .await;
    bed.stop(0).await;
    bed.settle().await;
    bed.stop(1).await;
    bed.expect_all(40).await;
    assert!(client.load("long").await.unwrap() == long);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_scrub_repairs_rot_and_missing_files_that_nobody_reads() {
    let mut bed = Bed::new(3, "2+1", None).await;
    bed.fill(&bed.client("a").await, 12).await;
    bed.stop(0).await;
    let files = bed.files_on(0);
    let before: Vec<_> = files.iter().map(|path| fs::read(path).unwrap()).collect();
    for (number, (path, bytes)) in files.iter().zip(&before).enumerate() {
        match number % 2 {
            0 => fs::remove_file(path).unwrap(),
            _ => rot(path, bytes.len() as u64 - 4096),
        }
    }
    bed.timing.scrub_interval = Duration::from_secs(1);
    bed.start(0).await;
    eventually("every file is as it was", async || {
        files.iter().zip(&before).all(|(path, bytes)| fs::read(path).is_ok_and(|now| now == *bytes))
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_scrub_repairs_rot_in_the_shard_log() {
    let mut bed = Bed::new(3, "1+2", None).await;
    let client = bed.client("a").await;
    for number in 0..6 {
        client.save(&number.to_string(), &random_bytes(number, 9000)).await.unwrap();
    }
    bed.stop(0).await;
    // Two records lose their descriptions, two lose data, and two stay sound.
    let logged = bed.logged_on(0);
    assert_eq!(logged.len(), 6);
    for (shard, at) in logged.iter().zip([30, 5000, 0, 9000]) {
        rot(&shard.segment, shard.offset + at);
    }
    bed.timing.scrub_interval = Duration::from_secs(1);
    bed.start(0).await;
    eventually("the four are in files", async || {
        // The sound two follow them after a minute.
        let left = bed.logged_on(0);
        bed.files_on(0).len() + left.len() == 6 && (left == logged[4..] || left.is_empty())
    })
    .await;

    bed.settle().await;
    let reader = bed.client("b").await;
    bed.stop(1).await;
    bed.stop(2).await;
    for number in 0..6 {
        assert!(reader.load(&number.to_string()).await.unwrap() == random_bytes(number, 9000));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn fsck_names_damaged_files_and_a_lost_one_holds_up_no_rebuild_and_returns_with_its_drive() {
    let mut bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    client.save("doomed", &random_bytes(1, 2 * CELL_BYTES)).await.unwrap();
    let doomed = [0, 1].map(|node| bed.files_on(node).remove(0));
    bed.fill(&client, 5).await;
    assert_eq!(bed.check().await.0.files, 6);

    // Two shards of a stripe, in different blocks.
    rot(&doomed[0], 4096);
    rot(&doomed[1], 40_960);
    assert_eq!(bed.check().await.1, ["/doomed"]);
    eventually("the drives have repaired it", async || bed.check().await.1.is_empty()).await;

    let name = doomed[0].strip_prefix(bed.drive(0)).unwrap();
    let other_shard = fs::read(bed.drive(2).join(name)).unwrap();
    let pulled = bed.dir.path().join("pulled");
    fs::rename(bed.drive(0), &pulled).unwrap();
    // Until then, it serves the files that it has open.
    eventually("the drive is missed", async || bed.catalog.view().await.unwrap().is_lost(TargetId(0))).await;
    fs::remove_file(&doomed[1]).unwrap();
    bed.nodes.push(None);
    fs::create_dir(bed.drive(3)).unwrap();
    bed.start(3).await;
    eventually("the rest is rebuilt, and status says what is not", async || {
        let view = bed.catalog.view().await.unwrap();
        !view.is_needed(TargetId(0)) && view.trouble().is_some_and(|text| text.contains("fsck"))
    })
    .await;
    assert_eq!(
        bed.check().await,
        (Checked { files: 6, unreadable: 1, ..bed.check().await.0 }, vec!["/doomed".into()])
    );

    // The drive returns while its successor is away, and is given another place before it can hand its shard back.
    bed.stop(3).await;
    bed.stop(0).await;
    bed.catalog.set_draining(&[TargetId(2)].into()).await.unwrap();
    fs::rename(pulled, bed.drive(0)).unwrap();
    bed.start(0).await;
    eventually("the moves have got as far as they can", async || {
        let view = bed.catalog.view().await.unwrap();
        view.activities().any(|activity| activity.stuck_move.is_some()) || !view.is_needed(TargetId(2))
    })
    .await;

    // The successor has another shard in the slot, as it would had an earlier move taken it out of the group.
    fs::create_dir_all(bed.drive(3).join(name).parent().unwrap()).unwrap();
    fs::write(bed.drive(3).join(name), other_shard).unwrap();
    bed.start(3).await;
    eventually("the file is whole again", async || bed.check().await.1.is_empty()).await;
    assert!(client.load("doomed").await.unwrap() == random_bytes(1, 2 * CELL_BYTES));
    bed.settle().await;
    bed.stop(1).await;
    bed.expect_all(5).await;
}

/// By an old copy of the metadata, the shard that belongs in a slot looks like that of another place.
#[tokio::test(flavor = "multi_thread")]
async fn another_positions_shard_is_overwritten_only_once_the_drives_vouch_for_the_metadata() {
    let mut bed = Bed::new(3, "2+1", None).await;
    bed.client("a").await.save("file", &random_bytes(1, 2 * CELL_BYTES)).await.unwrap();
    bed.stop(0).await;
    let slot = bed.files_on(0).remove(0);
    let own_shard = fs::read(&slot).unwrap();
    let other_shard = fs::read(bed.files_on(1).remove(0)).unwrap();
    fs::write(&slot, &other_shard).unwrap();

    bed.engine.is_unvouched.store(true, Ordering::Relaxed);
    bed.timing.scrub_interval = Duration::from_secs(1);
    bed.start(0).await;
    eventually("the repair has been tried", async || {
        assert!(fs::read(&slot).unwrap() == other_shard, "the slot was overwritten");
        let view = bed.catalog.view().await.unwrap();
        view.activities().any(|activity| activity.stuck_repair.is_some())
    })
    .await;

    bed.engine.is_unvouched.store(false, Ordering::Relaxed);
    eventually("it is repaired", async || fs::read(&slot).is_ok_and(|now| now == own_shard)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn fsck_finds_a_lost_stripe_that_only_a_later_page_of_extents_uses() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    eventually("the pieces are in one blob, which a slow moment can prevent", async || {
        let _ = client.remove("f").await;
        bed.expect_no_shards().await;
        let handle = client.create("f").await.and(client.open("f").await).unwrap();
        for piece in 0..400 {
            client.write(handle, 1024 * piece, &[7; 512]).await.unwrap();
        }
        client.0.release(handle).await.unwrap();
        bed.shard_files() == 3
    })
    .await;
    for node in 0..2 {
        rot(&bed.files_on(node)[0], CELL_BYTES as u64 + 2 * 4096);
    }
    assert_eq!(bed.check().await.0.unreadable, 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_repair_that_is_stuck_lowers_can_lose() {
    let view = Bed::new(4, "2+2", None).await.catalog.view().await.unwrap();
    let can_lose = |stuck: Option<&str>| {
        let mut members = view.nodes.clone();
        let DriveState::Up { activity, .. } = &mut std::sync::Arc::make_mut(&mut members[0]).drives[0].state
        else {
            panic!()
        };
        activity.stuck_repair = stuck.map(Into::into);
        let incomplete = [TargetId(0), TargetId(1)].into();
        PoolView::new(view.map.clone(), members, incomplete, vec!["2+2".parse().unwrap()], view.notices)
            .can_lose()
    };
    assert_eq!([can_lose(None), can_lose(Some("rot"))], [Some(1), Some(0)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_reader_has_a_missing_file_repaired() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    let bytes = random_bytes(1, 2 * CELL_BYTES);
    client.save("f", &bytes).await.unwrap();
    // Two of the three hold data, which a read asks for.
    let mut repaired = 0;
    for node in 0..3 {
        let path = bed.files_on(node).remove(0);
        let kept = fs::read(&path).unwrap();
        fs::remove_file(&path).unwrap();
        assert!(bed.client("b").await.load("f").await.unwrap() == bytes);
        let blob: millrace_core::blob::Blob = record::decode(&bed.stored(b"b").await).unwrap();
        if blob.target(&bed.catalog.map().await.unwrap(), 0, 2) == Some(TargetId(node as u32)) {
            fs::write(&path, kept).unwrap();
        } else {
            eventually("it is back", async || fs::read(&path).is_ok_and(|now| now == kept)).await;
            repaired += 1;
        }
    }
    assert_eq!(repaired, 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn fsck_does_not_call_a_file_lost_because_its_nodes_are_away() {
    let mut bed = Bed::new(3, "2+1", None).await;
    bed.client("a").await.save("f", &random_bytes(1, 2 * CELL_BYTES)).await.unwrap();
    bed.stop(1).await;
    bed.stop(2).await;
    let checked = bed.check().await.0;
    assert_eq!((checked.unreadable, checked.unreachable), (0, 1));
}

#[tokio::test(flavor = "multi_thread")]
async fn an_extent_that_the_engine_has_lost_is_an_error_and_not_a_hole() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    let reader = bed.client("reader").await;
    for (name, gap, pieces) in [("dense", 0, 3), ("sparse", 9, 3), ("long", 9, 700)] {
        let inode = client.create(name).await.unwrap().id;
        let handle = client.open(name).await.unwrap();
        // Backwards, so that no two are merged.
        for piece in (0..pieces).rev() {
            client.write(handle, piece * (10 + gap), &[7; 10]).await.unwrap();
        }
        client.0.sync(handle).await.unwrap();
        let copy = client.create(&format!("copy of {name}")).await.unwrap().id;
        let copy = client.0.open(copy, true).await.unwrap().handle;
        let extents = |kind: u8| {
            [b"v", &bed.volume.0.to_be_bytes()[..], b"i", &inode.0.to_be_bytes(), &[kind]].concat()
        };
        let mut batch = Batch::default();
        batch.delete(bed.engine.scan(extents(b'e')..extents(b'f'), 2).await.unwrap().remove(1).0);
        bed.engine.commit(batch).await.unwrap();
        // An owner that remembers the extent still gives the right bytes.
        bed.restart_owner(&client).await;
        let read = reader.load(name).await;
        assert_eq!(read.map_err(|error| error.errno()), Err(libc::EIO), "{name}");
        let copied = client
            .0
            .copy(
                &mut cx(),
                HandleOffset { handle, offset: 0 },
                HandleOffset { handle: copy, offset: 0 },
                1 << 20,
            )
            .await;
        assert_eq!(copied.map_err(|error| error.errno()), Err(libc::EIO), "{name}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_extent_that_is_lost_after_its_long_map_was_read_is_an_error_too() {
    const PIECES: usize = 700;
    let bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    // The lost extent was there at the first read, or has since filled one of that read's holes.
    for (name, lost_end) in [("old", 40 + 10), ("new", 25_u64)] {
        let inode = client.create(name).await.unwrap().id;
        let handle = client.open(name).await.unwrap();
        let mut expected = vec![0; (PIECES - 1) * 40 + 10];
        for piece in (0..PIECES).rev() {
            client.write(handle, piece * 40, &[7; 10]).await.unwrap();
            expected[piece * 40..][..10].fill(7);
        }
        client.0.sync(handle).await.unwrap();
        assert_eq!(bed.client("first").await.load(name).await.unwrap(), expected);

        client.write(handle, 20, &[8; 5]).await.unwrap();
        expected[20..25].fill(8);
        client
            .0
            .allocate(&mut cx(), handle, Allocation { offset: 82, len: 40, punch: true, keep_size: true })
            .await
            .unwrap();
        expected[82..122].fill(0);
        client.0.sync(handle).await.unwrap();
        assert_eq!(bed.client("second").await.load(name).await.unwrap(), expected);

        let file = [b"v", &bed.volume.0.to_be_bytes()[..], b"i", &inode.0.to_be_bytes()].concat();
        let key = [&file[..], b"e", &lost_end.to_be_bytes()].concat();
        assert!(bed.engine.get(&key).await.unwrap().is_some());
        let mut batch = Batch::default();
        batch.delete(key);
        bed.engine.commit(batch).await.unwrap();
        let read = bed.client("third").await.load(name).await;
        assert!(
            read.as_ref().is_ok_and(|read| *read == expected) || read.is_err(),
            "the owner may still have it"
        );
        bed.restart_owner(&client).await;
        let read = bed.client("fourth").await.load(name).await;
        assert_eq!(read.map(drop).map_err(|error| error.errno()), Err(libc::EIO), "{name}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_drive_that_has_been_rebuilt_leaves_no_list_of_repairs() {
    let mut bed = Bed::new(4, "2+2", None).await;
    bed.stop(3).await;
    bed.fill(&bed.client("a").await, 4).await;
    assert!(bed.catalog.view().await.unwrap().incomplete.contains(&TargetId(3)));
    bed.catalog.set_draining(&BTreeSet::from([TargetId(3)])).await.unwrap();
    bed.nodes.push(None);
    fs::create_dir(bed.drive(4)).unwrap();
    bed.start(4).await;
    bed.settle().await;
    // A new manager does its maintenance at once.
    for node in [0, 1, 2] {
        bed.stop(node).await;
        bed.start(node).await;
    }
    eventually("the list is empty", async || bed.catalog.view().await.unwrap().incomplete.is_empty()).await;
}
