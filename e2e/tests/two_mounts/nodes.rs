//! Pods of one node, whose mounts come from the real CSI plugin and client daemon. The pool's own mount, at `a`,
//! stands for another node.

use std::{fs, fs::File, os::unix::fs::MetadataExt};

use millrace_e2e::{
    mapping::Mapping,
    mounts::read_write,
    node::{Node, Pod},
    pool::Pool,
    shell::{errno, eventually},
};

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn pods_that_see_a_volume_alike_share_a_page_cache_and_keep_their_own_flags() {
    let pool = Pool::new(&[]);
    let mut node = Node::new(&pool);
    node.publish(Pod { is_read_only: true, ..Pod::named("reader") });
    node.publish(Pod::named("one"));
    node.plugin = None;
    node.start_plugin();
    node.publish(Pod::named("two"));
    node.publish(Pod { namespace: "other", ..Pod::named("stranger") });
    node.publish(Pod { group: "2000", ..Pod::named("grouped") });
    let device = |name| fs::metadata(pool.path(name)).unwrap().dev();
    assert_eq!(
        ["reader", "two", "stranger", "grouped"].map(|name| device(name) == device("one")),
        [true, true, false, false]
    );
    assert_eq!(errno(fs::write(pool.path("reader/f"), "")), Some(libc::EROFS));

    fs::write(pool.path("one/f"), "old").unwrap();
    let file = read_write(&pool, "two/f");
    let mut written = Mapping::new(&file, true);
    let mut seen = Mapping::new(&File::open(pool.path("reader/f")).unwrap(), false);
    written.bytes().copy_from_slice(b"new");
    assert_eq!(seen.bytes(), b"new");
    drop(seen);

    node.unpublish("reader");
    node.unpublish("one");
    file.sync_all().unwrap();
    assert_eq!(fs::read(pool.path("stranger/f")).unwrap(), b"new");
    drop((written, file));

    // The only mount that a new pod could be given a twin of has gone, and left a bare folder.
    let lingering = File::open(pool.path("two/f")).unwrap();
    pool.sh("umount --lazy two");
    node.publish(Pod::named("three"));
    assert_eq!(fs::read(pool.path("three/f")).unwrap(), b"new");
    drop(lingering);
    for name in ["two", "three", "stranger", "grouped"] {
        node.unpublish(name);
    }
    eventually("the connections have ended", || {
        node.client.as_ref().unwrap().metric(&["client_mounts"]) == 0
    });
}
