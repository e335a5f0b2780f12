//! Set-id bits are cleared as on a local disk, at no cost to other writes.

use std::{
    fs,
    os::unix::fs::{FileExt, MetadataExt},
};

use millrace_e2e::{
    mounts::read_write,
    node::{Node, Pod},
    pool::Pool,
};

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn set_id_bits_are_cleared_by_the_calls_that_must_clear_them_and_no_others() {
    let pool = Pool::new(&[]);
    let root = "env";
    let owner = "setpriv --reuid=1000 --regid=1000 --clear-groups";
    let other = "setpriv --reuid=2000 --regid=1000 --clear-groups";
    let chown_nothing = "python3 -c 'import os; os.chown(\\\"f\\\", -1, -1)'";
    let cases = [
        (other, "echo x 1<> f", 0o6777, 0o777),
        (other, "echo x >> f", 0o6777, 0o777),
        (other, "echo x | dd of=f conv=notrunc", 0o6777, 0o777),
        (other, "dd if=/dev/zero of=f bs=4k count=1 oflag=direct conv=notrunc", 0o6777, 0o777),
        (other, ": > f", 0o6777, 0o777),
        (other, "truncate -s 1 f", 0o6777, 0o777),
        (other, "fallocate -l 8192 f", 0o6777, 0o777),
        (other, "echo x 1<> f", 0o6767, 0o2767),
        (other, "cat f; touch f", 0o6777, 0o6777),
        (other, &format!("! {chown_nothing}"), 0o6777, 0o6777),
        (owner, chown_nothing, 0o6777, 0o777),
        (root, "chown 3000 f", 0o6777, 0o777),
        (root, "echo x 1<> f; echo x >> f; truncate -s 1 f; fallocate -l 8192 f", 0o6777, 0o6777),
    ];
    for (user, script, before, after) in cases {
        pool.sh(&format!(
            "cd a; rm -f f; echo old > f; chown 1000:1000 f; chmod {before:o} f; PATH=/usr/bin:/bin {user} sh -ec \"{script}\""
        ));
        let mode = fs::metadata(pool.path("a/f")).unwrap().mode() & 0o7777;
        assert_eq!(mode, after, "{script} left {mode:o}");
    }
    assert_eq!(pool.sh("mkdir -m 2775 a/d; chown 1000 a/d; stat -c %a a/d"), "2775");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_write_through_the_page_cache_is_one_request() {
    let pool = Pool::new(&[]);
    let file = read_write(&pool, "a/f");
    let requests = || pool.local().metric(&["fuse_requests"]);
    let before = requests();
    for page in 0..100 {
        file.write_all_at(&[1; 4096], page * 4096).unwrap();
    }
    let made = requests() - before;
    assert!((100..105).contains(&made), "{made}");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_file_that_was_opened_before_a_restart_of_the_client_still_loses_its_bits() {
    let pool = Pool::new(&[]);
    let mut node = Node::new(&pool);
    node.publish(Pod::named("pod"));
    pool.sh("echo old > pod/f; chmod 6777 pod/f");
    let user = ["setpriv", "--reuid=2000", "--regid=2000", "--clear-groups"];
    let script = "exec 3>> pod/f; echo; read -r _; echo new >&3";
    let writer = pool.prepared_program(&[&user[..], &["/bin/sh", "-ec", script]].concat());
    node.client.take().unwrap().process.terminate();
    node.start_client();
    writer.run();
    assert_eq!(pool.sh("stat -c %a a/f"), "777");
}
