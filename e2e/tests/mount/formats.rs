//! Pools that earlier versions stored. A fixture is never made again once its version is released.

use millrace_e2e::{
    pool::{Pool, Process, free_address},
    shell::eventually,
};

/// Four drives at 2+1, of which the last was drained, with a backup and a staged Dataset.
fn version_1() -> Pool {
    let pool = Pool::unstarted();
    pool.sh("tar -xJf $REPOSITORY/e2e/fixtures/pool-v1.tar.xz");
    pool
}

fn expect_whole(pool: &Pool, revision: &str) {
    pool.sh("cmp a/link <(seq 20000); cmp a/striped <(yes stripe | head -c 5000000); test -d a/d/empty -a a/small -ef a/hard");
    assert_eq!(
        pool.sh("cat a/hard; tail -c 4 a/sparse; stat -c '%a %s' a/d/numbers a/sparse"),
        "small\nend\n640 108894\n644 1073741828"
    );
    let size = |folder: &str| pool.sh(&format!("getfattr --only-values -n user.millrace.bytes {folder}"));
    assert_eq!([size("a/d"), size("a/d/empty")], ["108894", "0"]);
    let mut note = [0; 4];
    rustix::fs::getxattr(pool.path("a/small"), "user.note", &mut note).unwrap();
    assert_eq!(&note, b"kept");
    let spec = format!("{{source: {{directory: {{path: gone}}}}, revision: {revision}}}");
    let manifest = format!(
        "{{apiVersion: storage.millrace.dev/v1alpha1, kind: Dataset, metadata: {{name: d}}, spec: {spec}}}"
    );
    pool.sh(&format!(
        "echo '{manifest}' > d.yaml; cmp $($MILLRACE dataset stage --state state -f d.yaml)/sub/f <(seq 1000)"
    ));
}

/// Commit 5fe7dad made these two with `e2e/testbed/node.sh`, on etcd 3.4.23 and PostgreSQL 15. It was given the files
/// and the Dataset of `expect_whole`, and the file `earlier`. Then came a snapshot and a clone of that, `earlier` was
/// removed from `default` and extended in the clone, and a backup was made. Once the node had stopped, etcd was
/// killed and its folder kept; PostgreSQL's schema was kept by `pg_dump --no-owner`.
fn expect_version_1_opens_on(engine: &str) {
    let pool = Pool::unstarted();
    let address = free_address();
    pool.sh(&format!("tar -xJf $REPOSITORY/e2e/fixtures/pool-v1-{engine}.tar.xz"));
    let start =
        format!("exec $REPOSITORY/e2e/testbed/node.sh {engine} {}", address.split(':').next().unwrap());
    let mut node = Process(pool.command(&start).spawn().unwrap());
    eventually("the pool is healthy", || {
        assert!(node.0.try_wait().unwrap().is_none(), "the node exited");
        pool.try_sh("$MILLRACE status --state state").is_ok_and(|status| status.contains("Healthy"))
    });
    let _mounts = [
        pool.mount(&["a"]),
        pool.mount(&["--volume", "snapshot", "s"]),
        pool.mount(&["--volume", "clone", "c"]),
    ];
    expect_whole(&pool, "25e6bf8a1585");
    pool.sh("cmp -n 1G a/sparse /dev/zero; test ! -e a/earlier");
    pool.sh("for copy in s c; do diff -r --exclude=earlier --exclude=sparse a $copy; cmp a/sparse $copy/sparse; done");
    pool.sh("cmp s/earlier <(yes earlier | head -c 3000000); cmp c/earlier <(cat s/earlier; seq 1000)");
    pool.sh(
        "echo more >> a/small; seq 500000 > c/new; cmp c/new <(seq 500000); $MILLRACE fsck --state state",
    );
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_pool_of_version_1_opens_whole_and_can_be_written() {
    let mut pool = version_1();
    pool.start(&[]);
    expect_whole(&pool, "3d7284de6219");
    assert_eq!(pool.status()["health"], "Healthy");
    pool.sh("echo more >> a/small; $MILLRACE fsck --state state");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_pool_of_version_1_is_restored_from_its_backup_and_rebuilt_from_its_parity() {
    let mut pool = version_1();
    pool.sh("rm -r state/{metadata.redb,cache,drives/0}; $MILLRACE restore --state state");
    pool.start(&[]);
    expect_whole(&pool, "3d7284de6219");
    eventually("it is rebuilt", || pool.status()["health"] == "Healthy");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_pool_of_version_1_on_etcd_opens_whole_and_can_be_written() {
    expect_version_1_opens_on("etcd");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_pool_of_version_1_on_postgres_opens_whole_and_can_be_written() {
    expect_version_1_opens_on("postgres");
}
