//! Volumes of relaxed durability: what their changes cost, who sees them, and what each failure leaves of them.

mod equivalence;
mod failures;

use std::{
    sync::atomic::Ordering,
    time::{Duration, Instant},
};

use futures::FutureExt;
use millrace_client::{error::Result, fs::Placement};
use millrace_core::{
    ids::{InodeId, VolumeId},
    record,
};
use millrace_engine::{Engine, keys::under};
use millrace_protocol::{
    metadata::{Changes, DirectoryName, NewInode},
    volume::{Durability, VolumeCopy, VolumeSpec},
};
use millrace_simulation::{
    bed::Bed,
    client::{Client, cx},
    helpers::{eventually, in_a_few_tries, random_bytes},
};
use tokio::time::{error::Elapsed, timeout};

const FILE: NewInode = NewInode::with_mode(libc::S_IFREG | 0o644);
/// A log takes no more changes once one has waited for 2 s, so a test whose machine stalls must start again after this.
const STUCK_AFTER: Duration = Duration::from_secs(10);

async fn relaxed_bed(quota_bytes: Option<u64>) -> Bed {
    let mut bed = Bed::new(3, "2+1", None).await;
    bed.use_new_volume("relaxed", quota_bytes, |spec| spec.tiers.durability = Durability::Relaxed).await;
    bed
}

async fn is_delegated(bed: &Bed, volume: VolumeId) -> bool {
    let key = [&b"v"[..], &volume.0.to_be_bytes(), b"d"].concat();
    bed.engine.get(&key).await.unwrap().is_some()
}

/// Makes changes until the client has the delegation.
async fn delegate(bed: &Bed, volume: VolumeId, client: &Client) {
    eventually("the volume is delegated", async || {
        client.0.set_attr(&mut cx(), InodeId::ROOT, None, Changes::default()).await.unwrap();
        is_delegated(bed, volume).await
    })
    .await;
}

/// How many batches the volume's owners have committed.
async fn commits(bed: &Bed) -> u64 {
    record::decode(&bed.stored(b"n").await).unwrap()
}

fn in_root(name: &str) -> DirectoryName<'_> {
    DirectoryName { parent: InodeId::ROOT, name: name.as_bytes() }
}

/// Creates, writes and closes a file, with the calls that a kernel would make.
async fn save(client: &Client, at: DirectoryName<'_>, bytes: &[u8]) -> Result<()> {
    let fs = &client.0;
    let attr = fs.create(&mut cx(), at, FILE, 0, None).await?;
    let handle = fs.open_created(attr, true)?.handle;
    fs.write(&mut cx(), handle, Placement::At(0), bytes).await?;
    let closed = fs.close(handle, 0).await;
    closed.and(fs.release(handle).await)
}

async fn names(client: &Client) -> Vec<String> {
    let entries = client.0.list(InodeId::ROOT, 0, 4096).await.unwrap().entries;
    let mut names =
        Vec::from_iter(entries.iter().map(|entry| String::from_utf8_lossy(&entry.name).into_owned()));
    names.sort();
    names
}

#[tokio::test(flavor = "multi_thread")]
async fn changes_return_while_nothing_can_commit_and_hundreds_share_a_commit_and_a_blob() {
    eventually("a run is not held up", async || change_while_stalled().await.is_ok()).await;
}

async fn change_while_stalled() -> std::result::Result<(), Elapsed> {
    let bed = relaxed_bed(None).await;
    let client = bed.client("a").await;
    let idle = bed.client("b").await;
    assert!(names(&idle).await.is_empty());
    delegate(&bed, bed.volume, &client).await;
    client.create("first").await.unwrap();
    client.0.sync_names().await.unwrap();

    let before = commits(&bed).await;
    let stall = bed.engine.stall.write().await;
    let changes = async {
        for n in 0..100 {
            save(&client, in_root(&format!("small{n}")), &random_bytes(n, 500)).await.unwrap();
            client.create(&format!("empty{n}")).await.unwrap();
            assert_eq!(client.stat(&format!("small{n}")).await.unwrap().size, 500);
            assert_eq!(client.stat("missing").await.unwrap_err().errno(), libc::ENOENT);
        }
    };
    timeout(STUCK_AFTER, changes).await?;
    let mut sync = Box::pin(client.0.sync_names());
    assert!((&mut sync).now_or_never().is_none(), "a sync must wait for the commit");
    drop(stall);
    sync.await.unwrap();

    // One batch was on its way when the engine stalled, and the rest of the 300 changes make one more.
    assert!(commits(&bed).await - before <= 2);
    assert!(bed.shard_files() <= 2 * 3, "{} shards", bed.shard_files());
    assert_eq!(idle.load("small99").await.unwrap(), random_bytes(99, 500));
    assert_eq!(names(&idle).await.len(), 201);
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_busy_mounts_changes_become_durable_within_five_seconds_with_no_sync() {
    let bed = relaxed_bed(None).await;
    let client = bed.client("a").await;
    in_a_few_tries("a change reaches the engine in time", async || {
        delegate(&bed, bed.volume, &client).await;
        let inode = client.create(&fastrand::u64(..).to_string()).await.unwrap().id;
        let began = Instant::now();
        let key = [&b"v"[..], &bed.volume.0.to_be_bytes(), b"i", &inode.0.to_be_bytes()].concat();
        // Each look comes with a change, so the delegation is never idle.
        eventually("the engine has the file", async || {
            client.0.set_attr(&mut cx(), InodeId::ROOT, None, Changes::default()).await.unwrap();
            !bed.engine.scan(under(&key), 1).await.unwrap().is_empty()
        })
        .await;
        began.elapsed() < Duration::from_secs(5) && is_delegated(&bed, bed.volume).await
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn files_from_before_the_delegation_are_removed_in_batches_and_their_space_comes_back() {
    // A stall of the machine can end the delegation.
    in_a_few_tries("no removal makes a round trip", async || remove_old_files().await == 0).await;
}

/// Returns how many of the removals had to wait.
async fn remove_old_files() -> usize {
    let bed = relaxed_bed(None).await;
    let client = bed.client("a").await;
    for n in 0..600 {
        save(&client, in_root(&n.to_string()), b"bytes").await.unwrap();
    }
    eventually("an idle delegation is given back", async || !is_delegated(&bed, bed.volume).await).await;

    delegate(&bed, bed.volume, &client).await;
    for n in 0..3 {
        client.remove(&n.to_string()).await.unwrap();
    }
    // By now the whole directory has been fetched, and the owner is not needed.
    let mut waits = 0;
    for name in (3..600).map(|n| n.to_string()) {
        let mut removal = Box::pin(tokio::task::unconstrained(client.remove(&name)));
        match (&mut removal).now_or_never() {
            Some(removed) => removed.unwrap(),
            None => {
                removal.await.unwrap();
                waits += 1;
            }
        }
    }
    let other = bed.client("b").await;
    assert!(names(&other).await.is_empty());
    bed.expect_no_shards().await;
    waits
}

#[tokio::test(flavor = "multi_thread")]
async fn a_strict_volume_is_never_delegated() {
    let bed = Bed::new(3, "2+1", None).await;
    let client = bed.client("a").await;
    for n in 0..5 {
        let before = commits(&bed).await;
        client.create(&n.to_string()).await.unwrap();
        assert!(commits(&bed).await > before);
    }
    assert!(!is_delegated(&bed, bed.volume).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_snapshot_has_everything_that_had_returned() {
    let mut bed = relaxed_bed(None).await;
    let client = bed.client("a").await;
    let spec =
        VolumeSpec { name: "snapshot".into(), ..bed.catalog.volume(bed.volume).await.unwrap().volume.spec };
    let pool = bed.pool(Duration::from_secs(60)).await;
    delegate(&bed, bed.volume, &client).await;
    save(&client, in_root("before"), b"bytes").await.unwrap();

    let copy = VolumeCopy { spec, quota_bytes: None, is_snapshot: true, label: Default::default() };
    bed.volume = pool.metadata.copy_volume(bed.volume, copy).await.unwrap().volume.id;
    save(&client, in_root("after"), b"bytes").await.unwrap();
    let reader = bed.client("reader").await;
    assert_eq!(names(&reader).await, ["before"]);
    assert_eq!(reader.load("before").await.unwrap(), b"bytes");
    assert_eq!(reader.create("new").await.unwrap_err().errno(), libc::EROFS);
}

#[tokio::test(flavor = "multi_thread")]
async fn two_mounts_that_race_for_the_same_names_each_win_a_name_once() {
    let bed = relaxed_bed(None).await;
    let race = async |name| {
        let client = bed.client(name).await;
        let mut won = 0;
        for n in 0..100 {
            match client.create(&n.to_string()).await {
                Ok(_) => won += 1,
                Err(error) => assert_eq!(error.errno(), libc::EEXIST),
            }
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
        won
    };
    let won = futures::future::join_all(["a", "b"].map(race)).await;
    assert_eq!(won.iter().sum::<u32>(), 100);
    assert_eq!(names(&bed.client("c").await).await.len(), 100);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_quota_fails_the_close_that_exceeds_it_and_a_full_engine_loses_nothing() {
    let bed = relaxed_bed(Some(105_000)).await;
    let client = bed.client("a").await;
    delegate(&bed, bed.volume, &client).await;
    for n in 0..12 {
        let saved = save(&client, in_root(&n.to_string()), &random_bytes(n, 10_000)).await;
        assert_eq!(saved.err().map(|error| error.errno()), (n >= 10).then_some(libc::ENOSPC), "file {n}");
    }

    delegate(&bed, bed.volume, &client).await;
    client.create("accepted").await.unwrap();
    bed.engine.is_full.store(true, Ordering::Relaxed);
    client.0.sync_names().await.unwrap();
    eventually("the delegation is recalled", async || !is_delegated(&bed, bed.volume).await).await;
    assert_eq!(client.create("refused").await.unwrap_err().errno(), libc::ENOSPC);

    let reader = bed.client("b").await;
    reader.stat("accepted").await.unwrap();
    assert_eq!(reader.load("9").await.unwrap(), random_bytes(9, 10_000));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_busy_mount_sees_the_blocks_that_an_edit_of_many_steps_has_freed() {
    let bed = relaxed_bed(None).await;
    let client = bed.client("a").await;
    let fs = &client.0;
    let file = fs.create(&mut cx(), in_root("sparse"), FILE, 0, None).await.unwrap();
    let handle = fs.open_created(file, true).unwrap().handle;
    for n in 0..1000 {
        fs.write(&mut cx(), handle, Placement::At(100 * n), b"x").await.unwrap();
    }
    fs.sync(handle).await.unwrap();

    delegate(&bed, bed.volume, &client).await;
    let shorten = Changes { size: Some(250), ..Changes::default() };
    fs.set_attr(&mut cx(), file.id, None, shorten).await.unwrap();
    eventually("only three bytes are stored", async || {
        fs.set_attr(&mut cx(), InodeId::ROOT, None, Changes::default()).await.unwrap();
        client.stat("sparse").await.unwrap().stored_bytes == 3
    })
    .await;
}
