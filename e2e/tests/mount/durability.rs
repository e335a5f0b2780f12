//! Never a lost or wrong byte.

use std::{fs, fs::File, io::Write, os::unix::fs::FileExt, path::Path, time::Instant};

use millrace_e2e::{
    pool::Pool,
    shell::{eventually, fails_with, random_bytes},
};
use millrace_target::log_folder::logged_shards;

/// Flips bytes in every shard file of a drive and in every record of its log, in headers and data alike.
fn rot(pool: &Pool, drive: u64) {
    let mut rng = fastrand::Rng::with_seed(drive);
    let mut flip = |path: &Path, start: u64, len: u64| {
        let file = File::options().read(true).write(true).open(path).unwrap();
        for _ in 0..2 + len / 500_000 {
            let offset = start + rng.u64(..len);
            let mut byte = [0];
            file.read_exact_at(&mut byte, offset).unwrap();
            file.write_all_at(&[byte[0] ^ rng.u8(1..)], offset).unwrap();
        }
    };
    let root = pool.path(&format!("state/drives/{drive}"));
    for entry in walkdir::WalkDir::new(root.join("shards")).min_depth(2) {
        let path = entry.unwrap().into_path();
        let len = path.metadata().unwrap().len();
        if len > 0 && !path.starts_with(root.join("shards/log")) {
            flip(&path, 0, len);
        }
    }
    for shard in logged_shards(&root).unwrap() {
        flip(&shard.segment, shard.offset, shard.stored_bytes);
    }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn the_toolchain_survives_two_lost_drives_and_two_rotten_ones() {
    // Eight at a time, as a small file costs a round trip and a flush.
    const DIGESTS: &str = "xargs -0 -P 8 -n 16 b2sum -l 128 | sort";
    let mut pool = Pool::new(&[]);
    let source = pool.sh("cd $REPOSITORY && rustc --print sysroot");
    // Its 50,000 pages of documentation would take a quarter of CI's time, so most are left out unless asked for.
    let files = format!(
        "find . -type f {} -print0",
        if std::env::var("WHOLE_TOOLCHAIN").is_ok() {
            ""
        } else {
            "! -path '*/html/core/*' ! -path '*/html/s*'"
        }
    );
    pool.sh(&format!(
        "to=$PWD/a && cd '{source}' && find . -type d -print0 | (cd $to && xargs -0 mkdir -p)
        {files} | xargs -0 -P 8 -n 200 cp --parents -t $to"
    ));
    let expected = pool.sh(&format!("cd '{source}' && {files} | {DIGESTS}"));
    let compare =
        |pool: &Pool| assert!(pool.sh(&format!("cd a && find . -type f -print0 | {DIGESTS}")) == expected);
    pool.kill();
    pool.sh("mv state/drives/1 state/drives/4 .");
    pool.start(&[]);
    assert_eq!((&pool.status()["health"], &pool.status()["canLose"]), (&"Degraded".into(), &0.into()));
    compare(&pool);

    pool.kill();
    pool.sh("mv 1 4 state/drives");
    rot(&pool, 0);
    rot(&pool, 3);
    pool.start(&[]);
    compare(&pool);
    assert!(pool.local().metric(&["client_corrupt_shards"]) > 0);
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_stream_with_two_drives_lost_fetches_each_shard_about_once() {
    let pool = Pool::new(&[]);
    let bytes = random_bytes(9, 96 << 20);
    std::fs::write(pool.path("a/f"), &bytes).unwrap();
    pool.delete_drives(&[1, 4]);
    eventually("they are missed", || pool.status()["canLose"] == 0);
    // Rebuilding each lost cell by itself would fetch twice the file.
    pool.assert_fetches(bytes.len(), 1.6, |mount| assert!(std::fs::read(mount.join("f")).unwrap() == bytes));
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn beyond_its_parity_a_pool_gives_errors_and_never_wrong_bytes() {
    let mut pool = Pool::new(&[]);
    let bytes = random_bytes(1, 24 << 20);
    fs::write(pool.path("a/f"), &bytes).unwrap();
    pool.stop();
    pool.sh("rm -r state/drives/0 state/drives/1/*");
    rot(&pool, 2);
    pool.start(&[]);
    let file = File::open(pool.path("a/f")).unwrap();
    let mut block = [0; 4096];
    let reads = (0..bytes.len())
        .step_by(4096)
        .map(|at| file.read_exact_at(&mut block, at as u64).map(|()| assert!(block == bytes[at..at + 4096])));
    let errors: Vec<_> = reads.filter_map(Result::err).collect();
    assert!(!errors.is_empty() && errors.iter().all(|error| error.raw_os_error() == Some(libc::EIO)));
    // Four drives still take stripes with two parity cells, and two do not.
    pool.sh("head -c 8M /dev/urandom | tee narrow > a/narrow");
    pool.delete_drives(&[3, 4]);
    eventually("status notices", || {
        pool.status()["health"] == "Unavailable" && pool.status()["unwritable"].is_string()
    });
    pool.sh("dd if=a/narrow iflag=direct bs=1M status=none | cmp - narrow");

    // A client that last saw three drives up can store stripes of 1+2 one shard short, until it next looks.
    let began = Instant::now();
    let write = || pool.try_sh("dd if=narrow of=a/late bs=1M conv=fsync");
    while write().is_ok() {
        assert!(began.elapsed().as_secs() < 30, "two drives go on taking writes");
        pool.sh("dd if=a/late iflag=direct bs=1M status=none | cmp - narrow");
    }
    fails_with(write(), "Input/output error");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn large_files_take_half_as_much_again_and_deleting_gives_it_back() {
    let pool = Pool::new(&[]);
    let len = 600 << 20;
    let empty = pool.drive_bytes();
    pool.sh("dd if=/dev/zero of=a/large bs=1M count=600 && cmp -n 600M a/large /dev/zero");
    let ratio = (pool.drive_bytes() - empty) as f64 / f64::from(len);
    assert!((1.5..1.55).contains(&ratio), "{ratio}");
    let peak_kib: u64 = pool
        .sh(&format!("awk '/VmHWM/ {{ print $2 }}' /proc/{}/status", pool.local().process.0.id()))
        .parse()
        .unwrap();
    assert!(peak_kib < 560 << 10, "memory must not follow the file's size: {peak_kib} KiB");

    pool.sh(
        "dd if=/dev/zero of=a/large bs=1M count=600 conv=notrunc && truncate -s 1M a/large && rm a/large",
    );
    eventually("the space is back", || pool.drive_bytes() == empty);
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_stop_flushes_and_a_kill_keeps_what_was_synced() {
    let mut pool = Pool::new(&[]);
    let bytes = random_bytes(2, 5_000_001);
    let mut open = File::create(pool.path("a/unsynced")).unwrap();
    open.write_all(&bytes).unwrap();
    pool.stop();
    assert_eq!(pool.sh("ls -A a; grep -c \"$PWD\" /proc/mounts || true"), "0");

    pool.start(&[]);
    let _second = pool.mount(&["b"]);
    assert!(fs::read(pool.path("a/unsynced")).unwrap() == bytes);
    let mut synced = File::create(pool.path("a/synced")).unwrap();
    let survivor = File::open(pool.path("b/unsynced")).unwrap();
    synced.write_all(&bytes).and_then(|()| synced.sync_all()).unwrap();
    pool.kill();
    pool.start(&[]);
    assert!(fs::read(pool.path("a/synced")).unwrap() == bytes);
    let mut again = vec![0; bytes.len()];
    survivor.read_exact_at(&mut again, 0).unwrap();
    assert!(again == bytes, "another client's descriptor must outlive the pool's restart");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_power_cut_keeps_what_was_synced_in_the_pool_and_in_the_local_tier() {
    let mut pool = Pool::unstarted();
    let tiered = ["b", "--local-tier", "tier"];
    pool.sh("mkdir expected; for disk in state tier; do mkdir $disk; truncate -s 4G $disk.img; mkfs.xfs -q $disk.img; mount -o loop $disk.img $disk; done");
    pool.start(&[]);
    let mut writer = pool.mount(&tiered);
    for (round, len) in [100, 70_000, 9_000_001].into_iter().enumerate() {
        let save = |mount: &str| {
            let name = format!("{mount}-{round}");
            let bytes = random_bytes(round as u64, len);
            fs::write(pool.path(&format!("expected/{name}")), &bytes).unwrap();
            let mut file = File::create(pool.path(&format!("{mount}/{name}"))).unwrap();
            file.write_all(&bytes).and_then(|()| file.sync_all()).unwrap();
            file
        };
        // While it is open, a file stays in the tier.
        let open = [save("b"), save("a")];
        pool.kill();
        drop((writer, open));
        // XFS drops its cache and its unwritten log. ext4 would obey too, so the path must be the test's own mount.
        pool.sh("for disk in state tier; do findmnt -t xfs -M $PWD/$disk; echo unsynced > $disk/witness; xfs_io -x -c shutdown $disk; done");
        for disk in ["state", "tier"] {
            eventually("the disk is free", || pool.try_sh(&format!("umount {disk}")).is_ok());
            pool.sh(&format!(
                "mount -o loop {disk}.img {disk}; test ! -s {disk}/witness; rm -f {disk}/witness"
            ));
        }
        pool.start(&[]);
        writer = pool.mount(&tiered);
        pool.sh("$MILLRACE wait --timeout 100 a; diff -r expected a");
    }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_full_disk_is_enospc_and_deleting_makes_room() {
    let mut pool = Pool::unstarted();
    pool.sh("mkdir -p state/drives && mount -t tmpfs -o size=96M tmpfs state/drives");
    pool.start(&[]);
    pool.sh("head -c 20M /dev/urandom | tee kept > a/kept");
    fails_with(pool.try_sh("dd if=/dev/zero of=a/flood bs=1M count=200 conv=fsync"), "No space left");
    pool.sh("rm a/flood");
    eventually("there is room", || pool.try_sh("cp kept a/again").is_ok());
    pool.sh("cmp kept a/kept && cmp kept a/again");
}
