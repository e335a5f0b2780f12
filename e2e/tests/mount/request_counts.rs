//! What ordinary work costs in FUSE requests and round trips, beside a second mount and without one.

use std::{fs, time::Instant};

use millrace_e2e::{
    pool::{Mount, Pool},
    shell::eventually,
};

use crate::profile::{calls, profile};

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
fn the_kernel_keeps_a_snapshots_names_for_good() {
    let pool = Pool::new(&[]);
    pool.sh("mkdir a/d; echo kept >a/d/f; $MILLRACE volume snapshot --state state default frozen");
    let _other = pool.mount(&["--volume", "frozen", "other"]);
    let mount = pool.mount(&["--volume", "frozen", "frozen"]);
    let look = || assert!(pool.path("frozen/d/f").exists() && !pool.path("frozen/d/missing").exists());
    look();
    let began = Instant::now();
    eventually("a cache grant would have run out", || began.elapsed().as_secs() >= 2);
    assert_eq!(cost(&mount, look).requests, 0);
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
