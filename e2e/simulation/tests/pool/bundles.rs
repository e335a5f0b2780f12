//! Small files that share blobs: as they are synced together, and as the manager moves them later.
//!
//! `SMALL_FILES=1000000` runs the test of their space at full size.

use std::{sync::atomic::Ordering, time::Duration};

use futures::{StreamExt, future::join_all, stream};
use millrace_client::fs::{HandleOffset, Placement};
use millrace_core::{blob::Blob, ids::InodeId};
use millrace_engine::{Batch, Engine, Key, keys::under};
use millrace_protocol::{
    error::Error as MetadataError,
    inode::{Extent, Time},
    metadata::{
        Bundle, Call, Changes, Member, MemberSource, Mutation, Opened, Page, Piece, Request, Ticket, Verdict,
        Written,
    },
    volume::{VolumeCopy, VolumeSpec},
};
use millrace_simulation::{
    bed::{Bed, CELL_BYTES},
    client::{Client, cx},
    helpers::{eventually, in_a_few_tries, random_bytes},
};
use millrace_storage_node::config::Timing;

const FILE_BYTES: usize = 4096;

/// A pool whose manager moves small files within seconds.
async fn eager_bed(nodes: usize, protection: &str) -> Bed {
    let timing = Timing { bundling_delay: Duration::from_millis(1500), ..Timing::default() };
    Bed::timed(nodes, protection, None, timing).await
}

/// A pool whose manager leaves small files as they were written.
async fn idle_bed(quota_bytes: Option<u64>) -> Bed {
    let timing = Timing { bundling_delay: Duration::from_hours(1), ..Timing::default() };
    Bed::timed(3, "2+1", quota_bytes, timing).await
}

fn contents(number: usize) -> Vec<u8> {
    random_bytes(number as u64, FILE_BYTES)
}

async fn blobs(bed: &Bed) -> Vec<Blob> {
    bed.catalog.blobs_of(bed.volume, None).await.unwrap()
}

/// Saves files one after another, so that each has a blob of its own.
async fn save_apart(client: &Client, count: usize) {
    for number in 0..count {
        client.save(&number.to_string(), &contents(number)).await.unwrap();
    }
}

/// Restarts the first so many nodes, with a manager that surveys a second after its election.
async fn hasten(bed: &mut Bed, nodes: usize) {
    bed.timing.bundling_delay = Duration::from_millis(100);
    for node in 0..nodes {
        bed.stop(node).await;
        bed.start(node).await;
    }
}

async fn strike_notes(bed: &Bed) {
    for note in bed.catalog.compaction_notes(None).await.unwrap() {
        bed.catalog.strike_note(note).await.unwrap();
    }
    for note in bed.catalog.bundling_notes().await.unwrap() {
        bed.catalog.strike_bundling_note(note).await.unwrap();
    }
}

/// The extents that the manager would move.
async fn movable(bed: &Bed) -> Vec<Page> {
    let volume = bed.catalog.volume(bed.volume).await.unwrap().volume;
    let candidates = bed.catalog.weigh_blobs(&volume, &blobs(bed).await).await.unwrap().candidates;
    let pages = candidates.into_iter().map(|found| Page {
        attr: found.attr,
        extents: found.extents,
        blobs: vec![found.blob],
        end: u64::MAX,
    });
    pages.collect()
}

/// Moves all of the volume's files into one bundle.
async fn bundle_all(bed: &Bed, client: &Client) -> Blob {
    client.0.rebundle(movable(bed).await).await.unwrap();
    let [bundle] = <[Blob; 1]>::try_from(blobs(bed).await).unwrap();
    bundle
}

async fn has_blob(bed: &Bed, wanted: &Blob) -> bool {
    blobs(bed).await.iter().any(|blob| blob.id == wanted.id)
}

/// Cuts files to nothing. Unlike a removal, that drops their references at once.
async fn empty(client: &Client, numbers: impl Iterator<Item = usize>) {
    for number in numbers {
        let inode = client.stat(&number.to_string()).await.unwrap().id;
        let nothing = Changes { size: Some(0), ..Changes::default() };
        client.0.set_attr(&mut cx(), inode, None, nothing).await.unwrap();
    }
}

/// Makes a clone with the bed's usual cells, which becomes the bed's volume.
async fn switch_to_clone(bed: &mut Bed) {
    let mut spec =
        VolumeSpec { name: "clone".into(), ..bed.catalog.volume(bed.volume).await.unwrap().volume.spec };
    spec.layout.cell_bytes = CELL_BYTES as u32;
    let pool = bed.pool(Duration::from_secs(60)).await;
    let request = VolumeCopy { spec, quota_bytes: None, is_snapshot: false, label: Default::default() };
    bed.volume = pool.metadata.copy_volume(bed.volume, request).await.unwrap().volume.id;
}

/// A key in the namespace of the bed's volume.
fn key(bed: &Bed, parts: &[&[u8]]) -> Key {
    [b"v", &bed.volume.0.to_be_bytes()[..], &parts.concat()].concat()
}

async fn open_new(client: &Client, count: usize) -> Vec<u64> {
    let open = async |number: usize| {
        let attr = client.create(&number.to_string()).await.unwrap();
        client.0.open_created(attr, true).unwrap().handle
    };
    join_all((0..count).map(open)).await
}

async fn expect_contents(client: &Client, numbers: impl Iterator<Item = usize>) {
    let check = async |number: usize| {
        assert!(client.load(&number.to_string()).await.unwrap() == contents(number), "file {number}");
    };
    stream::iter(numbers).for_each_concurrent(16, check).await;
}

/// Waits for the drives to have at most twice the bytes of so many files, for as long as they keep shrinking.
async fn expect_at_most_twice(bed: &Bed, files: usize) {
    let mut bytes = bed.shard_bytes();
    while bytes > (2 * files * FILE_BYTES) as u64 {
        eventually("the drives have less", async || bed.shard_bytes() < bytes).await;
        bytes = bed.shard_bytes();
    }
    println!(
        "measured: {files} files take {:.2} times their bytes",
        bytes as f64 / (files * FILE_BYTES) as f64
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn small_files_take_at_most_twice_their_bytes_and_give_the_space_back() {
    let count = std::env::var("SMALL_FILES").map_or(768, |count| count.parse().unwrap());
    let bed = eager_bed(6, "4+2").await;
    let client = bed.client("a").await;
    let save = async |number: usize| client.save(&number.to_string(), &contents(number)).await.unwrap();
    stream::iter(0..count).for_each_concurrent(16, save).await;
    expect_at_most_twice(&bed, count).await;

    // Its map is of a bundle that is about to go.
    let early = client.open("0").await.unwrap();
    let remove = async |number: usize| client.remove(&number.to_string()).await.unwrap();
    stream::iter((0..count).filter(|number| number % 8 != 0)).for_each_concurrent(16, remove).await;
    expect_at_most_twice(&bed, count.div_ceil(8)).await;
    assert!(client.read(early).await.unwrap() == contents(0));
    client.0.release(early).await.unwrap();

    let checked = client.0.check(|path, finding| panic!("{path}: {finding:?}")).await.unwrap();
    assert_eq!(checked.files, count.div_ceil(8) as u64);
    assert!(
        checked.shards < 2 * checked.files,
        "a bundle is checked once, and not for each file: {checked:?}"
    );
    expect_contents(&client, (0..count).step_by(8)).await;

    stream::iter((0..count).step_by(8)).for_each_concurrent(16, remove).await;
    bed.expect_no_shards().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn files_that_are_synced_together_share_blobs_and_append_once_through_doubt() {
    // Files that a stall of the machine has held up do not wait for each other.
    in_a_few_tries("64 files take at most 16 blobs", async || append_together_twice().await <= 16).await;
}

/// Returns how many blobs the first appends took.
async fn append_together_twice() -> usize {
    let mut count = 0;
    let bed = idle_bed(None).await;
    let client = bed.client("a").await;
    let handles = open_new(&client, 64).await;
    for half in [0..FILE_BYTES / 2, FILE_BYTES / 2..FILE_BYTES] {
        for (number, handle) in handles.iter().enumerate() {
            client
                .0
                .write(&mut cx(), *handle, Placement::End, &contents(number)[half.clone()])
                .await
                .unwrap();
        }
        client.0.flush_all().await.unwrap();
        if half.start == 0 {
            count = blobs(&bed).await.len();
            println!("measured: 64 files that were synced together took {count} blobs");
            // The next commit is applied, and its owner stops before it can say so.
            bed.engine.commits.store(0, Ordering::Relaxed);
            bed.engine.one_in.store(1 << 20, Ordering::Relaxed);
        }
    }
    expect_contents(&bed.client("b").await, 0..64).await;
    count
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_that_is_over_the_quota_fails_alone() {
    let bed = idle_bed(Some(20 * FILE_BYTES as u64)).await;
    let client = bed.client("a").await;
    let handles = open_new(&client, 32).await;
    for (number, handle) in handles.iter().enumerate() {
        client.write(*handle, 0, &contents(number)).await.unwrap();
    }
    let closed = join_all(handles.iter().map(|handle| client.0.release(*handle))).await;
    let saved = Vec::from_iter((0..32).filter(|&number| closed[number].is_ok()));
    assert_eq!(saved.len(), 20);
    assert!(
        closed.iter().filter_map(|closed| closed.as_ref().err()).all(|error| error.errno() == libc::ENOSPC)
    );
    expect_contents(&client, saved.into_iter()).await;

    for number in 0..32 {
        client.remove(&number.to_string()).await.unwrap();
    }
    bed.expect_no_shards().await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_move_passes_over_files_that_have_changed_and_costs_the_others_no_time_or_version() {
    let bed = idle_bed(None).await;
    let client = bed.client("a").await;
    save_apart(&client, 8).await;
    let pages = movable(&bed).await;

    let handle = client.open("0").await.unwrap();
    client.write(handle, 9, b"newer").await.unwrap();
    client.0.release(handle).await.unwrap();
    let shorter = Changes { size: Some(10), ..Changes::default() };
    client.0.set_attr(&mut cx(), client.stat("1").await.unwrap().id, None, shorter).await.unwrap();
    let before = client.stat("2").await.unwrap();

    assert_eq!(client.0.rebundle(pages).await.unwrap(), 6);
    assert_eq!(client.stat("2").await.unwrap(), before);
    assert_eq!(&client.load("0").await.unwrap()[9..14], b"newer");
    assert!(client.load("1").await.unwrap() == contents(1)[..10]);
    expect_contents(&client, 2..8).await;
    let notes = bed.catalog.compaction_notes(None).await.unwrap();
    assert!(notes.iter().all(|note| note.inode != before.id), "a moved file needs no compaction");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_owner_judges_each_member_and_answers_a_repeat_from_its_slot() {
    let bed = idle_bed(None).await;
    let client = bed.client("a").await;
    client.save("model", &contents(0)).await.unwrap();
    let good = client.create("good").await.unwrap().id;
    let overlapping = client.create("overlapping").await.unwrap().id;
    let pool = bed.pool(Duration::from_secs(60)).await;
    let open = Call::Open { client: "raw".into(), resume: false, nonce: 1 };
    let opened: Box<Opened> = pool.metadata.call(Request::Namespace(bed.volume, open)).await.unwrap();

    let mut blob = blobs(&bed).await.remove(0);
    blob.id.writer = opened.tenure.writer;
    let map = bed.catalog.map().await.unwrap();
    let piece =
        |append| Piece { extent: Extent { offset: 0, len: 7, blob: blob.id, blob_offset: 0 }, append };
    let member = |inode, pieces| Member { inode, pieces, source: MemberSource::Writes(Time(5, 0)) };
    let send = async |sequence, members: &[Member]| {
        let generations = blob.generations(&map);
        let written =
            Written { blob: blob.clone(), missing: Vec::new(), generations, targets: blob.targets(&map) };
        let bundle = Mutation::CommitBundle(Bundle { blobs: vec![written], members: members.to_vec() });
        let call =
            Call::Mutate(opened.tenure, Ticket { slot: 0, sequence, origin: None, time: None }, bundle);
        pool.metadata.call::<Vec<Verdict>>(Request::Namespace(bed.volume, call)).await
    };

    let twice = [member(good, vec![piece(true)]), member(good, vec![piece(false)])];
    assert!(matches!(send(1, &twice).await, Err(MetadataError::Invalid(_))));
    let members = [
        member(InodeId(999), vec![piece(false)]),
        member(InodeId::ROOT, vec![piece(false)]),
        member(overlapping, vec![piece(true), piece(false)]),
        member(good, vec![piece(true)]),
    ];
    for _ in 0..2 {
        let verdicts = send(2, &members).await.unwrap();
        let [Verdict::Declined, Verdict::Declined, Verdict::Declined, Verdict::Written(attr)] = verdicts[..]
        else {
            panic!("{verdicts:?}");
        };
        assert_eq!((attr.size, attr.modified), (7, Time(5, 0)));
    }
    assert_eq!(client.stat("good").await.unwrap().size, 7);
    assert_eq!(client.stat("overlapping").await.unwrap().size, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn files_that_a_snapshot_shares_stay_until_a_survey_finds_that_it_has_gone() {
    let mut bed = idle_bed(None).await;
    let client = bed.client("a").await;
    save_apart(&client, 16).await;
    client.create("copy").await.unwrap();
    let [from, to] = [client.open("0").await.unwrap(), client.open("copy").await.unwrap()];
    let start = |handle| HandleOffset { handle, offset: 0 };
    client.0.copy(&mut cx(), start(from), start(to), FILE_BYTES as u64).await.unwrap();

    let volume = bed.catalog.volume(bed.volume).await.unwrap().volume;
    let spec = VolumeSpec { name: "snapshot".into(), ..volume.spec.clone() };
    let pool = bed.pool(Duration::from_secs(60)).await;
    let request = VolumeCopy { spec, quota_bytes: None, is_snapshot: true, label: Default::default() };
    let snapshot = pool.metadata.copy_volume(bed.volume, request).await.unwrap().volume;
    for volume in [&volume, &snapshot] {
        assert!(bed.catalog.weigh_blobs(volume, &blobs(&bed).await).await.unwrap().candidates.is_empty());
    }

    // With no notes, the files are as an earlier release would have left them.
    strike_notes(&bed).await;
    bed.delete(snapshot.id).await;
    bed.timing.sweep_interval = Duration::from_secs(1);
    hasten(&mut bed, 3).await;
    eventually("the files share one blob", async || blobs(&bed).await.len() == 1).await;
    bed.stop((bed.owner().await + 1) % 3).await;
    expect_contents(&client, 0..16).await;
    assert!(client.load("copy").await.unwrap() == contents(0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bundle_whose_files_are_all_cut_short_gives_its_space_back() {
    let bed = eager_bed(3, "2+1").await;
    let client = bed.client("a").await;
    save_apart(&client, 32).await;
    let stored = async || blobs(&bed).await.iter().map(|blob| blob.len).collect::<Vec<_>>();
    eventually("the files are in few blobs", async || stored().await.len() < 8).await;

    let shorter = Changes { size: Some(100), ..Changes::default() };
    for number in 0..32 {
        let inode = client.stat(&number.to_string()).await.unwrap().id;
        client.0.set_attr(&mut cx(), inode, None, shorter).await.unwrap();
    }
    eventually("only the live bytes are stored", async || stored().await.iter().sum::<u64>() < 8192).await;
    eventually("every note is struck", async || {
        bed.engine.scan(b"Y".to_vec()..b"[".to_vec(), 1).await.unwrap().is_empty()
    })
    .await;
    assert!(client.load("31").await.unwrap() == contents(31)[..100]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_last_file_of_a_bundle_is_compacted_if_it_has_grown_large() {
    let mut bed = idle_bed(None).await;
    let client = bed.client("a").await;
    save_apart(&client, 32).await;
    let bundle = bundle_all(&bed, &client).await;
    let handle = client.open("0").await.unwrap();
    client.write(handle, FILE_BYTES, &random_bytes(99, 2 * CELL_BYTES)).await.unwrap();
    client.0.release(handle).await.unwrap();
    let grown = client.stat("0").await.unwrap().id;
    empty(&client, 1..32).await;

    strike_notes(&bed).await;
    hasten(&mut bed, 3).await;
    eventually("the file is noted for compaction, or compacted", async || {
        let notes = bed.catalog.compaction_notes(None).await.unwrap();
        notes.iter().any(|note| note.inode == grown) || !has_blob(&bed, &bundle).await
    })
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_clone_with_smaller_cells_gives_back_the_space_of_a_thinned_bundle() {
    let mut bed = idle_bed(None).await;
    let mut spec = VolumeSpec::new("source", "2+1".parse().unwrap());
    spec.layout.cell_bytes = 4 * CELL_BYTES as u32;
    let source = bed.catalog.create_volume(spec, None).await.unwrap().volume.id;
    bed.volume = source;
    let client = bed.client("a").await;
    let bytes = |number: usize| random_bytes(number as u64, 100 << 10);
    for number in 0..16 {
        client.save(&number.to_string(), &bytes(number)).await.unwrap();
    }
    let bundle = bundle_all(&bed, &client).await;
    client.0.unmount().await.unwrap();

    switch_to_clone(&mut bed).await;
    bed.delete(source).await;
    let client = bed.client("b").await;
    assert!(movable(&bed).await.is_empty(), "a full bundle stays");
    empty(&client, 2..16).await;
    hasten(&mut bed, 3).await;
    eventually("the bundle has gone", async || !has_blob(&bed, &bundle).await).await;
    for number in 0..2 {
        assert!(client.load(&number.to_string()).await.unwrap() == bytes(number));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_file_with_a_damaged_map_fails_alone() {
    const DAMAGED: usize = 20;
    let mut bed = idle_bed(None).await;
    let client = bed.client("a").await;
    save_apart(&client, 32).await;
    let inode = client.stat(&DAMAGED.to_string()).await.unwrap().id;
    let blob = movable(&bed).await.iter().find(|page| page.attr.id == inode).unwrap().blobs[0].id;

    // A clone's owner has read nothing yet, so it will miss the file's reference.
    switch_to_clone(&mut bed).await;
    let mut damage = Batch::default();
    // A record of nothing hides the key that the clone inherits.
    damage.put(key(&bed, &[b"r", &blob.to_bytes(), &inode.0.to_be_bytes()]), &());
    assert!(bed.engine.commit(damage).await.unwrap());

    let client = bed.client("b").await;
    let mut handles = Vec::new();
    for number in 0..32 {
        handles.push(client.open(&number.to_string()).await.unwrap());
    }
    for (number, handle) in handles.iter().enumerate() {
        client.write(*handle, 0, &contents(100 + number)).await.unwrap();
    }
    let closed = join_all(handles.iter().map(|handle| client.0.release(*handle))).await;
    assert_eq!(Vec::from_iter((0..32).filter(|&number| closed[number].is_err())), [DAMAGED]);

    let reader = bed.client("c").await;
    for number in 0..32 {
        let expected = contents(if number == DAMAGED { number } else { 100 + number });
        assert!(reader.load(&number.to_string()).await.unwrap() == expected, "file {number}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn records_that_cannot_be_decoded_keep_no_other_file_from_being_bundled() {
    let mut bed = idle_bed(None).await;
    let client = bed.client("a").await;
    save_apart(&client, 16).await;
    let pages = movable(&bed).await;
    let record = key(&bed, &[b"b", &pages[0].blobs[0].id.to_bytes()]);
    let extent =
        key(&bed, &[b"i", &pages[1].attr.id.0.to_be_bytes(), b"e", &pages[1].attr.size.to_be_bytes()]);
    let mut damage = Batch::default();
    damage.writes.extend([record, extent].map(|key| (key, Some(vec![0xc1]))));
    assert!(bed.engine.commit(damage).await.unwrap());

    hasten(&mut bed, 3).await;
    eventually("the notes are struck, and the sound files share one blob", async || {
        bed.catalog.bundling_notes().await.unwrap().is_empty()
            && bed.engine.scan(under(&key(&bed, &[b"b"])), 99).await.unwrap().len() == 3
    })
    .await;

    // A survey gets past a whole page of damage too.
    let mut damage = Batch::default();
    let before_all = |serial: u64| key(&bed, &[b"b", &[0; 20], &serial.to_be_bytes()]);
    damage.writes.extend((0..600).map(|serial| (before_all(serial), Some(vec![0xc1]))));
    assert!(bed.engine.commit(damage).await.unwrap());
    let first = bed.catalog.survey_page(bed.volume, None).await.unwrap();
    assert!(first.blobs.is_empty());
    let second = bed.catalog.survey_page(bed.volume, first.next).await.unwrap();
    assert_eq!((second.blobs.len(), second.next), (2, None));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_files_of_a_writer_that_never_pauses_are_bundled() {
    // The writer gives up before the first survey, which comes after ten delays.
    let timing = Timing { bundling_delay: Duration::from_secs(2), ..Timing::default() };
    let bed = Bed::timed(3, "2+1", None, timing).await;
    let client = bed.client("a").await;
    let mut count = 0;
    while blobs(&bed).await.len() >= count {
        assert!(count < 60, "no file has been bundled");
        client.save(&count.to_string(), &contents(count)).await.unwrap();
        count += 1;
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
    expect_contents(&client, 0..count).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_survey_that_meets_an_error_goes_on_when_it_can() {
    let mut bed = idle_bed(None).await;
    let client = bed.client("a").await;
    save_apart(&client, 16).await;
    strike_notes(&bed).await;

    // The day's survey begins while too few drives are up for a bundle.
    bed.stop(2).await;
    hasten(&mut bed, 2).await;
    tokio::time::sleep(Duration::from_secs(3)).await;
    assert_eq!(blobs(&bed).await.len(), 16);
    bed.start(2).await;
    eventually("the files share one blob", async || blobs(&bed).await.len() == 1).await;
    expect_contents(&client, 0..16).await;
}
