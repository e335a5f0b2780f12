//! What ordinary work costs in FUSE requests and round trips, beside a second mount and without one.

use std::{fs, io::Write, time::Instant};

use millrace_e2e::{
    pool::{Mount, Pool},
    shell::eventually,
};

use crate::{
    profile::{calls, profile},
    reads::drive_requests,
};

const FILES: u64 = 200;

struct Cost {
    requests: u64,
    queries: u64,
    mutations: u64,
    /// How many terms of a second the work was spread over. Each costs a round trip, and a path's lookups.
    terms: u64,
}

fn cost(mount: &Mount, work: impl FnOnce()) -> Cost {
    let count = || {
        [&["fuse_requests"][..], &["client_round_trips", "query"], &["client_round_trips", "mutation"]]
            .map(|words| mount.metric(words))
    };
    let before = count();
    let began = Instant::now();
    work();
    let terms = began.elapsed().as_secs() + 1;
    let after = count();
    Cost {
        requests: after[0] - before[0],
        queries: after[1] - before[1],
        mutations: after[2] - before[2],
        terms,
    }
}

/// Makes, walks and removes a folder of empty files.
fn work(pool: &Pool, folder: &str) {
    let paths: Vec<_> = (0..FILES).map(|number| pool.path(&format!("{folder}/{number}"))).collect();
    fs::create_dir(pool.path(folder)).unwrap();
    for path in &paths {
        fs::write(path, "").unwrap();
    }
    for _ in 0..10 {
        assert!(paths.iter().all(|path| path.exists()));
    }
    for path in &paths {
        fs::remove_file(path).unwrap();
    }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_second_mount_adds_nothing_to_work_that_it_does_not_touch() {
    let pool = Pool::new(&[]);
    pool.sh("$MILLRACE volume create --state state work");
    let first = pool.mount(&["--volume", "work", "first"]);
    let alone = cost(&first, || work(&pool, "first/one"));
    let _second = pool.mount(&["--volume", "work", "second"]);
    pool.sh("ls -l second");
    let beside = cost(&first, || work(&pool, "first/two"));

    for Cost { requests, queries, mutations, terms } in [alone, beside] {
        assert_eq!(mutations, 2 * FILES + 1);
        assert!(queries <= 8 + 2 * terms, "{queries} queries in {terms} terms");
        // A create is five requests, the first look one, and an unlink two. Each term may look every name up again.
        assert!(requests <= (8 + terms) * FILES + 20, "{requests} requests in {terms} terms");
    }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_second_mount_adds_under_a_fifth_to_the_requests_of_unpacking_walking_and_reading() {
    let pool = Pool::new(&[]);
    pool.sh("$MILLRACE volume create --state state work; mkdir -p tree/{1..5}
        for file in tree/{1..5}/{1..20}; do echo $file > $file; done; tar cf tree.tar tree");
    let first = pool.mount(&["--volume", "work", "first"]);
    let script = "cd $(mktemp -dp first); tar xf ../../tree.tar
        for _ in 1 2 3; do du -s .; ls -lR; cat tree/*/*; done; rm -r tree";
    let requests = || cost(&first, || drop(pool.sh(script))).requests;
    // A slow run looks its names up again in each term.
    let is_thrifty = |_| {
        let alone = requests();
        let second = pool.mount(&["--volume", "work", "second"]);
        pool.sh("ls -l second");
        let beside = requests();
        second.process.terminate();
        println!("measured: {alone} requests alone, and {beside} beside a second mount");
        5 * beside < 6 * alone
    };
    assert!((0..4).any(is_thrifty));
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn writing_appending_to_and_reading_small_files_take_few_requests_and_trips() {
    let pool = Pool::new(&[]);
    let writer = pool.mount(&["w"]);
    let bytes = vec![7; 32 << 10];
    let is_within =
        |Cost { requests, queries, mutations, terms }, requests_each: u64, mutations_each: u64| {
            println!(
                "measured: {requests} requests, {queries} queries and {mutations} mutations in {terms} terms"
            );
            requests <= requests_each * FILES + 20 + 6 * terms
            && queries <= 20 + 4 * terms
            // A mount merges its appends now and then.
            && (mutations_each * FILES..=mutations_each * (FILES + FILES / 10)).contains(&mutations)
        };

    fs::create_dir(pool.path("w/d")).unwrap();
    let write = || {
        for number in 0..FILES {
            fs::write(pool.path(&format!("w/d/{number}")), &bytes).unwrap();
        }
    };
    assert!(is_within(cost(&writer, write), 7, 2));

    // The manager may compact the file meanwhile, which makes it contended.
    assert!((0..5).any(|attempt| {
        let log = pool.path(&format!("w/log-{attempt}"));
        fs::write(&log, "").unwrap();
        let append = || {
            for _ in 0..FILES {
                fs::File::options().append(true).open(&log).unwrap().write_all(b"event").unwrap();
            }
        };
        is_within(cost(&writer, append), 6, 1)
    }));
    writer.process.terminate();

    // The manager may move the files meanwhile, and a stall makes a client hedge its reads.
    let is_thrifty = |name: &str| {
        let reader = pool.mount(&[name]);
        let read = || {
            for number in 0..FILES {
                assert!(fs::read(pool.path(&format!("{name}/d/{number}"))).unwrap() == bytes);
            }
        };
        let Cost { requests, queries, terms, .. } = cost(&reader, read);
        let reads = drive_requests(&reader) as u64;
        println!("measured: {requests} requests, {queries} queries and {reads} drive reads in {terms} terms");
        requests <= 6 * FILES + 20 + 6 * terms && queries <= 20 + 4 * terms && reads == FILES
    };
    assert!(["r0", "r1", "r2"].into_iter().any(is_thrifty));
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn the_kernel_keeps_a_snapshots_names_and_listings_for_good() {
    let pool = Pool::new(&[]);
    pool.sh("mkdir a/d; echo kept >a/d/f; $MILLRACE volume snapshot --state state default frozen");
    let _other = pool.mount(&["--volume", "frozen", "other"]);
    let mount = pool.mount(&["--volume", "frozen", "frozen"]);
    assert!(pool.sh("findmnt --noheadings --output OPTIONS frozen").starts_with("ro,"));
    let look = || assert!(pool.path("frozen/d/f").exists() && !pool.path("frozen/d/missing").exists());
    let list = || assert_eq!(fs::read_dir(pool.path("frozen/d")).unwrap().count(), 1);
    list();
    look();
    let began = Instant::now();
    eventually("a cache grant would have run out", || began.elapsed().as_secs() >= 2);
    assert_eq!(cost(&mount, look).requests, 0);
    // The folder is opened and released.
    let Cost { requests, queries, .. } = cost(&mount, list);
    assert!(requests <= 2 && queries == 0, "{requests} requests and {queries} queries");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_cold_walk_fetches_each_folder_once_and_ahead_and_sees_later_changes() {
    let pool = Pool::new(&[]);
    // What a mount has changed is contended no longer once that mount has gone.
    let writer = pool.mount(&["w"]);
    pool.sh("mkdir -p w/tree/{1..40}; touch w/tree/{1..40}/{1..5}");
    writer.process.terminate();
    let mount = pool.mount(&["b"]);

    let count = || pool.sh("find b/tree -type f -size 0 | wc -l");
    let Cost { queries, terms, .. } = cost(&mount, || assert_eq!(count().trim(), "200"));
    assert!(queries <= 41 + 8 + 4 * terms, "{queries} queries in {terms} terms");
    let seen = profile(&pool, "b");
    let listings = calls(&seen, "readdir");
    let with_trips = listings["requests"].as_u64().unwrap() - listings["cacheHits"].as_u64().unwrap();
    assert!(with_trips <= 4 + 4 * terms, "{listings} in {terms} terms");

    pool.sh("touch a/tree/{1..40}/new");
    assert_eq!(count().trim(), "240");
}
