//! `millrace volume`.

use crate::{
    pool::Pool,
    shell::{eventually, fails_with},
};

cases! { "needs root and FUSE: make test-mount";

fn a_snapshot_and_its_clone_survive_the_source_a_crash_and_a_restore() {
    let mut pool = Pool::new(&[]);
    let volume = |pool: &Pool, arguments: &str| pool.try_sh(&format!("$MILLRACE volume {arguments} --state state"));
    pool.sh("mkdir -p tree/d; head -c 9M /dev/urandom > tree/d/f; ln -s d/f tree/last; ln tree/d/f tree/hard; cp -a tree a/");
    let stored = pool.drive_bytes();
    assert!(volume(&pool, "snapshot default s").unwrap().contains("changes waited for") && volume(&pool, "clone s c").is_ok());
    assert_eq!(pool.drive_bytes(), stored);
    for (arguments, expected) in [("snapshot default s", "is taken"), ("clone absent x", "there is no volume absent"), ("clone s a/b", "letters"), ("remove default", "has default mounted")] {
        fails_with(volume(&pool, arguments), expected);
    }
    pool.sh("rm -r a/tree; $MILLRACE backup --state state");
    pool.kill();
    pool.sh("rm state/metadata.redb; $MILLRACE restore --state state");
    pool.start(&[]);

    let _mounts = [pool.mount(&["s", "--volume", "s"]), pool.mount(&["c", "--volume", "c"])];
    pool.sh("$MILLRACE fsck --state state --reclaim; diff -r tree c/tree; echo more >> c/tree/last; cmp c/tree/hard c/tree/d/f; diff -r tree s/tree");
    fails_with(pool.try_sh("echo more >> s/tree/last"), "Read-only");
    fails_with(pool.try_sh("mkdir s/new"), "Read-only");
    assert!(volume(&pool, "remove s").and(volume(&pool, "remove c")).is_ok());
    eventually("the shards are deleted", || pool.drive_bytes() == 0);
}

}
