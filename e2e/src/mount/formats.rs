//! Pools that earlier versions stored. A fixture is never made again once its version is released.

use crate::{pool::Pool, shell::eventually};

/// Four drives at 2+1, of which the last was drained, with a backup and a staged Dataset.
fn version_1() -> Pool {
    let pool = Pool::unstarted();
    pool.sh("tar -xJf $REPOSITORY/e2e/fixtures/pool-v1.tar.xz");
    pool
}

fn expect_whole(pool: &Pool) {
    pool.sh("cmp a/link <(seq 20000); cmp a/striped <(yes stripe | head -c 5000000); test -d a/d/empty -a a/small -ef a/hard");
    assert_eq!(
        pool.sh("cat a/hard; tail -c 4 a/sparse; stat -c '%a %s' a/d/numbers a/sparse"),
        "small\nend\n640 108894\n644 1073741828"
    );
    let mut note = [0; 4];
    rustix::fs::getxattr(pool.path("a/small"), "user.note", &mut note).unwrap();
    assert_eq!(&note, b"kept");
    let spec = "{source: {directory: {path: gone}}, revision: 3d7284de6219}";
    let manifest = format!(
        "{{apiVersion: storage.millrace.dev/v1alpha1, kind: Dataset, metadata: {{name: d}}, spec: {spec}}}"
    );
    pool.sh(&format!(
        "echo '{manifest}' > d.yaml; cmp $($MILLRACE dataset stage --state state -f d.yaml)/sub/f <(seq 1000)"
    ));
}

cases! { "needs root and FUSE: make test-mount";

fn a_pool_of_version_1_opens_whole_and_can_be_written() {
    let mut pool = version_1();
    pool.start(&[]);
    expect_whole(&pool);
    assert_eq!(pool.status()["health"], "Healthy");
    pool.sh("echo more >> a/small; $MILLRACE fsck --state state");
}

fn its_backup_restores_and_its_parity_rebuilds() {
    let mut pool = version_1();
    pool.sh("rm -r state/{metadata.redb,cache,drives/0}; $MILLRACE restore --state state");
    pool.start(&[]);
    expect_whole(&pool);
    eventually("it is rebuilt", || pool.status()["health"] == "Healthy");
}

}
