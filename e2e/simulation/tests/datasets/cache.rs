//! A node's cache, and the stager that keeps it.

use std::{
    fs,
    os::unix::fs::{FileExt, MetadataExt, PermissionsExt},
    path::Path,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use millrace_client_node::staging::Stager;
use millrace_dataset::{
    cache::{Cache, Contents, Pace},
    source::directory::Directory,
};
use millrace_protocol::dataset::{
    DatasetUpdate, Policy, Revision, Standing, cache_report::StagedCopy, node_key,
};
use millrace_simulation::{
    bed::Bed,
    helpers::{eventually, random_bytes},
};
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    dataset::{Dataset, cache_folder, dataset_bed, imported, open_cache},
    trees::{Files, files, read_tree, write_tree},
};

const FILE_BYTES: usize = 64 << 10;
const NEVER: Duration = Duration::from_secs(1 << 30);

fn shards(seed: u64, count: u64) -> Files {
    (0..count)
        .map(|number| (format!("{}/{number}", number % 3), random_bytes(seed << 32 | number, FILE_BYTES)))
        .collect()
}

fn bytes_of(count: u64) -> u64 {
    count * FILE_BYTES as u64
}

/// Reads every file, in an order that `seed` shuffles, and returns the share that was staged already.
async fn epoch(contents: &Arc<Contents>, data: &Files, seed: u64) -> f64 {
    let mut order = Vec::from_iter(data);
    let mut hits = 0;
    fastrand::Rng::with_seed(seed).shuffle(&mut order);
    for (path, bytes) in order {
        let read = contents.read(contents.index.find(path.as_bytes()).unwrap(), 0, u32::MAX).await.unwrap();
        assert!(read.parts.concat() == *bytes, "{path}");
        hits += u32::from(read.is_hit);
    }
    f64::from(hits) / data.len() as f64
}

/// As a disk would, leaving no other trace.
fn damage(path: &Path, offset: u64) {
    let before = path.metadata().unwrap();
    fs::set_permissions(path, PermissionsExt::from_mode(0o644)).unwrap();
    let file = fs::File::options().write(true).open(path).unwrap();
    file.write_all_at(b"rot", offset).unwrap();
    file.set_modified(before.modified().unwrap())
        .and_then(|()| file.set_permissions(before.permissions()))
        .unwrap();
}

/// The client daemon's part, which runs until it is dropped.
async fn start_warmer(
    bed: &Bed,
    size_bytes: Option<u64>,
    scrub_interval: Duration,
) -> (Arc<Cache>, AbortOnDropHandle<anyhow::Error>) {
    let cache = open_cache(bed, size_bytes).await;
    let stager = Stager::new(
        bed.pool(Duration::from_secs(60)).await,
        cache.clone(),
        None,
        "node".into(),
        scrub_interval,
    );
    (cache, AbortOnDropHandle::new(tokio::spawn(stager.run(Arc::new(Notify::new())))))
}

fn cache_bytes(bed: &Bed) -> u64 {
    let mut seen = std::collections::HashSet::new();
    let found =
        walkdir::WalkDir::new(cache_folder(bed)).into_iter().filter_map(|entry| entry.ok()?.metadata().ok());
    found.filter(|file| file.is_file() && seen.insert(file.ino())).map(|file| file.len()).sum()
}

impl Dataset<'_> {
    async fn want(&self, policy: Policy) {
        self.update(DatasetUpdate::Policy { claim: "claim".into(), policy }).await;
    }

    async fn expect_report(&self, revision: &Revision, check: impl Fn(Option<&StagedCopy>) -> bool) {
        let reported = async || {
            self.bed
                .pool(Duration::from_secs(60))
                .await
                .metadata
                .cache_reports()
                .await
                .unwrap()
                .iter()
                .any(|report| check(report.staged_copy(self.volume, &revision.digest)))
        };
        eventually("the node reports it", reported).await;
    }
}

fn warm() -> Policy {
    Policy { warm_nodes: vec![node_key("node")], ..Policy::default() }
}

fn is_whole(copy: Option<&StagedCopy>) -> bool {
    copy == Some(&StagedCopy::Whole)
}

fn is_short(copy: Option<&StagedCopy>) -> bool {
    matches!(copy, Some(StagedCopy::Short(_)))
}

#[tokio::test(flavor = "multi_thread")]
async fn half_a_cache_gives_half_the_hits_and_a_scan_takes_none_of_them() {
    let bed = dataset_bed().await;
    let data = shards(1, 200);
    let other = shards(2, 200);
    let (dataset, revision) = imported(&bed, "a", &data).await;
    let (scanned, scanned_revision) = imported(&bed, "b", &other).await;
    dataset.want(Policy::default()).await;
    scanned.want(Policy { priority: 9, ..Policy::default() }).await;
    let (cache, _warmer) = start_warmer(&bed, Some(bytes_of(100)), NEVER).await;
    cache.relieve();
    let (tree, contents) = dataset.open(&cache, &revision).await;
    assert!(!cache.add_mount_reference(&tree, "pod").unwrap());
    assert_eq!(epoch(&contents, &data, 0).await, 0.0);
    let (scan_tree, scan) = scanned.open(&cache, &scanned_revision).await;
    cache.add_mount_reference(&scan_tree, "scanner").unwrap();
    for seed in 1..3 {
        epoch(&scan, &other, seed).await;
        assert!(epoch(&contents, &data, seed).await >= 0.45);
        assert!(cache_bytes(&bed) <= bytes_of(100));
    }
    // Once its pod has gone, it gives way.
    fs::remove_file(bed.dir.path().join("references/pod")).unwrap();
    eventually("the other Dataset has the cache", async || epoch(&scan, &other, 0).await >= 0.45).await;
    assert!(cache_bytes(&bed) <= bytes_of(100));
}

#[tokio::test(flavor = "multi_thread")]
async fn use_alone_makes_a_tree_whole() {
    let bed = dataset_bed().await;
    let data = files(&[("large", &random_bytes(1, (33 << 20) + 1)), ("a/small", b"x"), ("b/zero", b"")]);
    let (dataset, revision) = imported(&bed, "a", &data).await;
    let (cache, _warmer) = start_warmer(&bed, None, NEVER).await;
    let (tree, contents) = dataset.open(&cache, &revision).await;
    cache.add_mount_reference(&tree, "pod").unwrap();
    epoch(&contents, &data, 0).await;
    dataset.expect_report(&revision, is_whole).await;
    assert!(epoch(&contents, &data, 1).await == 1.0 && read_tree(&tree.files()) == data);
}

#[tokio::test(flavor = "multi_thread")]
async fn rank_decides_who_fits_and_what_is_pinned_says_what_it_lacks() {
    let bed = dataset_bed().await;
    let limit = bytes_of(60);
    let [low, high, pinned] = [
        imported(&bed, "low", &shards(1, 40)).await,
        imported(&bed, "high", &shards(2, 40)).await,
        imported(&bed, "pinned", &shards(3, 180)).await,
    ];
    let (cache, _warmer) = start_warmer(&bed, Some(limit), NEVER).await;
    low.0.want(warm()).await;
    low.0.expect_report(&low.1, is_whole).await;

    // A tree that is mounted is not touched, whoever asks.
    let tree = cache.tree(low.0.volume, &low.1).unwrap();
    assert!(cache.add_mount_reference(&tree, "pod").unwrap());
    high.0.want(Policy { priority: 1, ..warm() }).await;
    high.0.expect_report(&high.1, is_short).await;
    assert!(read_tree(&tree.files()) == shards(1, 40));
    fs::remove_file(bed.dir.path().join("references/pod")).unwrap();
    high.0.expect_report(&high.1, is_whole).await;
    low.0.expect_report(&low.1, is_short).await;

    pinned.0.want(Policy { pinned: true, priority: -1, ..warm() }).await;
    pinned.0.expect_report(&pinned.1, |copy| matches!(copy, Some(StagedCopy::Short(lacking)) if (bytes_of(120)..bytes_of(130)).contains(lacking))).await;
    assert!(cache_bytes(&bed) <= limit);
    assert!(epoch(&pinned.0.open(&cache, &pinned.1).await.1, &shards(3, 180), 0).await > 0.25);

    bed.catalog.delete_volume(pinned.0.volume).await.unwrap();
    high.0.expect_report(&high.1, is_whole).await;
    assert!(cache_bytes(&bed) <= limit);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_team_takes_anothers_room_only_with_precedence_and_keeps_to_its_part() {
    let bed = dataset_bed().await;
    let [first, second] =
        [imported(&bed, "first", &shards(1, 40)).await, imported(&bed, "second", &shards(2, 40)).await];
    let (_cache, _warmer) = start_warmer(&bed, Some(bytes_of(60)), NEVER).await;
    let of = |team: &str, precedence, cache_bytes| Policy {
        standing: Standing { team: team.into(), precedence, cache_bytes },
        ..warm()
    };
    first.0.want(of("a", 0, None)).await;
    first.0.expect_report(&first.1, is_whole).await;
    second.0.want(Policy { pinned: true, priority: 1000, ..of("b", 0, None) }).await;
    second.0.expect_report(&second.1, is_short).await;
    first.0.expect_report(&first.1, is_whole).await;

    second.0.want(of("b", 1, None)).await;
    second.0.expect_report(&second.1, is_whole).await;
    first.0.expect_report(&first.1, is_short).await;

    second.0.want(of("b", 1, Some(bytes_of(10)))).await;
    first.0.expect_report(&first.1, is_whole).await;
    eventually("the team has only its part", async || cache_bytes(&bed) <= bytes_of(51)).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cache_outlives_restarts_rot_and_wipes() {
    let bed = dataset_bed().await;
    let mut data = shards(1, 20);
    data.insert("large".into(), random_bytes(1, (33 << 20) + 1));
    let (dataset, revision) = imported(&bed, "a", &data).await;
    let limit = Some(40 << 20);
    dataset.want(warm()).await;
    let (cache, stager) = start_warmer(&bed, limit, NEVER).await;
    dataset.expect_report(&revision, is_whole).await;
    let root = cache.tree(dataset.volume, &revision).unwrap().files();
    let open_file = fs::File::open(root.join("large")).unwrap();

    drop(stager);
    damage(&root.join("large"), 32 << 20);
    damage(&root.join("1/1"), 9);
    fs::remove_file(root.join("2/2")).unwrap();
    let (_, stager) = start_warmer(&bed, limit, Duration::ZERO).await;
    eventually("the scrub has repaired it", async || {
        root.join("2/2").metadata().is_ok_and(|file| file.mode() & 0o777 == 0o444)
    })
    .await;
    assert!(
        read_tree(&root) == data && open_file.metadata().unwrap().nlink() == 1,
        "in place, and not staged again"
    );

    drop(stager);
    let (cache, _warmer) = start_warmer(&bed, limit, NEVER).await;
    let tree = cache.tree(dataset.volume, &revision).unwrap();
    eventually("it is whole", async || tree.is_whole()).await;
    for wiped in [cache_folder(&bed), root.clone()] {
        dataset.expect_report(&revision, is_whole).await;
        fs::rename(&wiped, bed.dir.path().join(fastrand::u64(..).to_string())).unwrap();
        eventually("it is staged again", async || tree.is_whole()).await;
        assert!(read_tree(&root) == data);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn what_a_power_cut_may_have_torn_is_not_served() {
    let bed = dataset_bed().await;
    let data = shards(1, 20);
    let (dataset, revision) = imported(&bed, "a", &data).await;
    let (tree, contents) = dataset.open(&open_cache(&bed, None).await, &revision).await;
    epoch(&contents, &data, 0).await;
    damage(&tree.files().join("1/1"), 0);
    fs::write(tree.files().with_file_name("boot"), "an earlier one").unwrap();

    let (tree, contents) = dataset.open(&open_cache(&bed, None).await, &revision).await;
    assert_eq!(epoch(&contents, &data, 0).await, 0.0);
    dataset.want(warm()).await;
    let _warmer = start_warmer(&bed, None, NEVER).await;
    dataset.expect_report(&revision, is_whole).await;
    assert!(read_tree(&tree.files()) == data);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_new_revision_stages_only_what_changed_and_no_faster_than_it_may() {
    let bed = dataset_bed().await;
    let mut data = shards(1, 40);
    let (dataset, old) = imported(&bed, "a", &data).await;
    // There is no room for two whole copies.
    let (cache, _warmer) = start_warmer(&bed, Some(bytes_of(50)), NEVER).await;
    let began = Instant::now();
    dataset.want(Policy { bytes_per_second: Some(bytes_of(8)), ..warm() }).await;
    dataset.update(DatasetUpdate::Serve { claim: "claim".into(), digest: Some(old.digest.clone()) }).await;
    dataset.expect_report(&old, is_whole).await;
    assert!(began.elapsed() >= Duration::from_secs(5));

    let change = files(&[("0/0", &random_bytes(9, FILE_BYTES))]);
    let folder = bed.dir.path().join("source-a");
    write_tree(&folder, &change);
    let new = dataset.import(Directory::local(folder.to_str().unwrap()).unwrap()).await.unwrap();
    dataset.expect_report(&new, is_whole).await;
    let [old_root, new_root] =
        [&old, &new].map(|revision| cache.tree(dataset.volume, revision).unwrap().files());
    assert!(read_tree(&old_root) == data);
    data.extend(change);
    assert!(read_tree(&new_root) == data);
    let stat = |path: &str| [&old_root, &new_root].map(|root| root.join(path).metadata().unwrap());
    assert!(stat("1/1")[0].ino() == stat("1/1")[1].ino() && stat("0/0")[0].mtime() != stat("0/0")[1].mtime());

    dataset.update(DatasetUpdate::Serve { claim: "claim".into(), digest: Some(new.digest.clone()) }).await;
    eventually("the old tree is removed", async || !old_root.parent().unwrap().exists()).await;
    assert!(read_tree(&new_root) == data);
}

#[tokio::test(flavor = "multi_thread")]
async fn staging_passes_over_what_a_reader_has_staged_meanwhile() {
    let bed = dataset_bed().await;
    let data = shards(1, 30);
    let (dataset, revision) = imported(&bed, "a", &data).await;
    let told = Arc::new(std::sync::atomic::AtomicU64::new(0));
    let (_, contents) = dataset.open(&open_cache(&bed, None).await, &revision).await;
    let counter = told.clone();
    let pace = Pace::new(None, move |bytes| _ = counter.fetch_add(bytes, Ordering::Relaxed));
    // The first poll asks what is missing, of a disk thread that is kept busy until that poll is over.
    let disk = tokio::runtime::Builder::new_current_thread().max_blocking_threads(1).build().unwrap();
    let (release, gate) = std::sync::mpsc::channel::<()>();
    disk.spawn_blocking(move || gate.recv());
    let mut fill = std::pin::pin!(contents.fill(&pace));
    let entered = disk.enter();
    assert!(futures::FutureExt::now_or_never(&mut fill).is_none());
    drop((entered, release));
    disk.spawn_blocking(|| ()).await.unwrap();
    disk.shutdown_background();
    epoch(&contents, &data, 0).await;
    assert_eq!((fill.await.unwrap(), told.load(Ordering::Relaxed)), (0, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_bind_mounted_tree_is_made_whole_again_on_any_node() {
    let bed = dataset_bed().await;
    let data = shards(1, 9);
    let (dataset, revision) = imported(&bed, "a", &data).await;
    let (cache, _warmer) = start_warmer(&bed, None, NEVER).await;
    let (tree, contents) = dataset.open(&cache, &revision).await;
    contents.fill(&Pace::default()).await.unwrap();
    assert!(cache.add_mount_reference(&tree, "pod").unwrap());
    fs::rename(tree.files().join("1"), bed.dir.path().join("lost")).unwrap();
    eventually("it is whole", async || tree.is_whole()).await;
    assert!(read_tree(&tree.files()) == data);
}
