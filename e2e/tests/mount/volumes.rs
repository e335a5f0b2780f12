//! `millrace volume`.

use millrace_e2e::{
    pool::Pool,
    shell::{eventually, fails_with, must},
};

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_snapshot_and_its_clone_survive_the_source_a_crash_and_a_restore() {
    let mut pool = Pool::new(&[]);
    let volume =
        |pool: &Pool, arguments: &str| pool.try_sh(&format!("$MILLRACE volume {arguments} --state state"));
    pool.sh("mkdir -p tree/d; head -c 9M /dev/urandom > tree/d/f; ln -s d/f tree/last; ln tree/d/f tree/hard; cp -a tree a/");
    let stored = pool.drive_bytes();
    assert!(
        volume(&pool, "snapshot default s").unwrap().contains("changes waited for")
            && volume(&pool, "clone s c").is_ok()
    );
    assert_eq!(pool.drive_bytes(), stored);
    for (arguments, expected) in [
        ("snapshot default s", "is taken"),
        ("clone absent x", "there is no volume absent"),
        ("clone s a/b", "letters"),
        ("remove default", "has default mounted"),
    ] {
        fails_with(volume(&pool, arguments), expected);
    }
    pool.sh("rm -r a/tree; $MILLRACE backup --state state");
    pool.kill();
    pool.sh("rm state/metadata.redb; $MILLRACE restore --state state");
    pool.start(&[]);

    let mounts = [pool.mount(&["s", "--volume", "s"]), pool.mount(&["c", "--volume", "c"])];
    pool.sh("$MILLRACE fsck --state state --reclaim; diff -r tree c/tree; echo more >> c/tree/last; cmp c/tree/hard c/tree/d/f; diff -r tree s/tree");
    fails_with(pool.try_sh("echo more >> s/tree/last"), "Read-only");
    fails_with(pool.try_sh("mkdir s/new"), "Read-only");
    fails_with(volume(&pool, "remove c"), "is mounted by");
    for mount in mounts {
        mount.process.terminate();
    }
    for arguments in ["remove s", "remove c", "purge s", "purge c"] {
        must(volume(&pool, arguments));
    }
    eventually("the shards are deleted", || pool.drive_bytes() == 0);
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn the_trash_gives_volumes_back_and_gives_way_oldest_first_before_a_write_fails() {
    let mut pool = Pool::unstarted();
    pool.sh("mkdir -p state/drives && mount -t tmpfs -o size=128M tmpfs state/drives; head -c 20M /dev/urandom > expected");
    pool.start(&[]);
    let volume = |arguments: &str| pool.try_sh(&format!("$MILLRACE volume {arguments} --state state"));
    for name in ["older", "twice", "twice"] {
        let mount = pool.mount(&["b", "--volume", name]);
        pool.sh("test -z \"$(ls b)\"; cp expected b/f; sleep 1");
        mount.process.terminate();
        must(volume(&format!("remove {name}")));
    }
    let listed = pool.sh("$MILLRACE volumes --state state");
    assert!(listed.contains("IN-TRASH-UNTIL") && listed.matches("twice").count() == 2, "{listed}");
    eventually("the trash counts as free", || {
        pool.status()["capacity"]["freeBytes"].as_u64() > Some(60 << 20)
    });
    fails_with(volume("undelete twice"), "choose with --id");
    fails_with(volume("purge twice --id 99"), "only with 3, 4");
    fails_with(volume("clone twice copy"), "is in the trash");
    fails_with(volume("purge default"), "is not in the trash");
    fails_with(volume("undelete older --as default"), "give --as NAME");

    pool.sh("head -c 30M /dev/urandom | tee new > a/new; cmp new a/new");
    fails_with(volume("undelete older"), "is not in the trash");
    must(volume("undelete twice --id 4"));
    let _mount = pool.mount(&["b", "--volume", "twice"]);
    pool.sh("cmp expected b/f");
}
