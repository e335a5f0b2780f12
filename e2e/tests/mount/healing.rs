//! A pool on one machine that loses, gains and gives up drives, and loses its metadata.

use millrace_e2e::{
    pool::Pool,
    shell::{eventually, fails_with, timed},
    staging::stage,
};

fn settle(pool: &Pool, up: usize) {
    eventually("the pool is healthy and still", || {
        let status = pool.status();
        let drives = status["drives"].as_array().unwrap().iter().filter(|drive| drive["state"] == "Up");
        status["health"] == "Healthy" && status["progress"].is_null() && drives.count() == up
    });
}

fn fill(pool: &Pool, mebibytes: u32) {
    pool.sh(&format!(
        "mkdir source && head -c {mebibytes}M /dev/urandom > source/large
        head -c 3M /dev/urandom | split -b 31k - source/small && cp -r source a/"
    ));
}

/// A fresh mount has nothing in the kernel's cache.
fn compare(pool: &Pool) {
    let reader = pool.mount(&["b"]);
    pool.sh("diff -r source b/source");
    reader.process.terminate();
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn eight_drives_lose_two_heal_and_lose_two_more() {
    let pool = Pool::new(&["--drives", "8"]);
    fill(&pool, 300);
    pool.delete_drives(&[1, 6]);
    timed("from losing two of eight drives with 303 MiB to Healthy", || settle(&pool, 6));
    assert_eq!(pool.status()["canLose"], 2);
    pool.delete_drives(&[0, 4]);
    compare(&pool);
    eventually("status says what it waits for", || {
        pool.status()["progress"].to_string().contains("waiting for a drive")
    });
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_pool_gains_a_drive_and_gives_up_another() {
    let mut pool = Pool::new(&["--drives", "3", "--protection", "2+1"]);
    fill(&pool, 40);
    fails_with(pool.try_sh("$MILLRACE drain --state state state/drives/0"), "raising --drives");
    fails_with(pool.try_sh("$MILLRACE drain --state state state/drives/9"), "not one of the pool's drives");
    pool.stop();
    pool.start(&["--drives", "4"]);
    let said = pool.sh("$MILLRACE drain --state state state/drives/0 2>&1");
    assert!(said.contains("can be removed") && !said.contains("waiting for a drive"), "{said}");
    pool.delete_drives(&[0]);
    eventually("it is missed", || pool.status()["drives"][0]["state"] == "Retired");
    settle(&pool, 3);
    fails_with(pool.try_sh("$MILLRACE drain --state state state/drives/0 --undo"), "is not working");
    pool.sh("$MILLRACE fsck --state state");
    pool.delete_drives(&[1]);
    compare(&pool);
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn an_old_copy_of_metadata_is_refused_and_erases_nothing() {
    let mut pool = Pool::new(&[]);
    pool.await_first_backup();
    pool.local().process.signal(rustix::process::Signal::STOP);
    pool.sh("mkdir old current && cp state/metadata.redb* old");
    pool.local().process.signal(rustix::process::Signal::CONT);
    fill(&pool, 5);
    pool.stop();
    pool.sh("mv state/metadata.redb* current && cp old/* state");
    fails_with(pool.try_sh("timeout 60 $MILLRACE local --state state --mount a"), "is an old copy");
    pool.sh("rm state/metadata.redb* && mv current/* state");
    pool.start(&[]);
    compare(&pool);
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn rot_in_the_metadata_stops_the_pool_and_a_restore_repairs_it() {
    let mut pool = Pool::new(&[]);
    fill(&pool, 5);
    pool.await_first_backup();
    pool.stop();
    pool.sh("grep -abo large state/metadata.redb | cut -d: -f1 | while read -r at; do printf m | dd of=state/metadata.redb bs=1 seek=$at conv=notrunc status=none; done");
    fails_with(pool.try_sh("timeout 60 $MILLRACE local --state state --mount a"), "run `millrace restore");
    pool.sh("rm state/metadata.redb; $MILLRACE restore --state state");
    pool.start(&[]);
    compare(&pool);
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn mistakes_that_would_harm_the_pool_are_refused() {
    let pool = Pool::new(&[]);
    fails_with(
        pool.try_sh("timeout 20 $MILLRACE local --state nowhere/../m/pool --mount m"),
        "would hide the pool's own files",
    );
    fails_with(
        pool.try_sh("timeout 20 $MILLRACE local --state p --mount m --scrub-interval 4000000000000000h"),
        "at most 100 years",
    );
    fails_with(stage(&pool, "", "{source: {directory: {path: .}}}"), "holds the pool's own files");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_pinned_revision_that_is_in_the_trash_is_named_and_comes_back() {
    let pool = Pool::new(&[]);
    let stage = |pin: &str| stage(&pool, "", &format!("{{source: {{directory: {{path: source}}}}, {pin}}}"));
    pool.sh("mkdir source; echo old > source/f");
    let path = stage("").unwrap();
    let pin = format!("revision: '{}'", path.rsplit('/').nth(1).unwrap());
    pool.sh("echo new > source/f; $MILLRACE dataset remove --state state d");
    fails_with(stage(&pin), "`millrace volume undelete default/d --id 2`");
    pool.sh("$MILLRACE dataset remove --state state d; $MILLRACE volume undelete --state state d --id 2");
    assert_eq!(pool.sh(&format!("cat {}/f", stage(&pin).unwrap())), "old");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_dataset_that_was_removed_after_the_full_backup_is_staged_again_after_a_restore() {
    let mut pool = Pool::new(&[]);
    let stage = |pool: &Pool| stage(pool, "", "{source: {directory: {path: source}}}").unwrap();
    pool.sh("mkdir source; head -c 2M /dev/urandom > source/f");
    stage(&pool);
    pool.sh("$MILLRACE backup --state state; $MILLRACE dataset remove --state state d; $MILLRACE volume undelete --state state default/d");
    pool.sh("$MILLRACE dataset remove --state state d; $MILLRACE volume purge --state state default/d");
    eventually("its shards are gone", || pool.drive_bytes() == 0);
    pool.kill();
    pool.sh("rm state/metadata.redb; $MILLRACE restore --state state");
    pool.start(&[]);
    pool.sh(&format!("diff -r source {}", stage(&pool)));
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn lost_metadata_is_restored_with_all_that_followed_the_backup() {
    let mut pool = Pool::new(&[]);
    fill(&pool, 20);
    pool.await_first_backup();
    let kept = pool.drive_bytes();
    pool.sh("head -c 1M /dev/urandom > a/deleted && $MILLRACE backup --state state && rm a/deleted");
    eventually("its shards are gone", || pool.drive_bytes() == kept);
    // Enough appends for the file to be compacted.
    pool.sh("for line in $(seq 40); do echo $line | tee -a source/log >> a/source/log; done");
    fails_with(pool.try_sh("$MILLRACE restore --state state"), "stop it first");
    pool.sh("sleep 5");
    pool.kill();
    fails_with(pool.try_sh("$MILLRACE restore --state state"), "move it away first");

    pool.sh("rm -r state/metadata.redb state/drives/0");
    fails_with(pool.try_sh("$MILLRACE local --state state --mount a"), "millrace restore");
    pool.sh("$MILLRACE restore --state state");
    pool.start(&[]);
    compare(&pool);
    pool.sh("test ! -e a/deleted && $MILLRACE fsck --state state --reclaim");
    compare(&pool);
}
