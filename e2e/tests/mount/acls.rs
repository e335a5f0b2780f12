//! POSIX ACLs, against the file system that the pool's folder is on.

use millrace_e2e::{pool::Pool, shell::fails_with};
use millrace_protocol::acl::MAX_ENTRIES;

/// Prints all that it does to ACLs and modes.
const SCRIPT: &str = r"
    as() { setpriv --reuid=$1 --regid=$1 --clear-groups ${@:2} 2>/dev/null && echo allowed || echo denied; }
    mkdir -m 755 work; cd work; umask 077
    echo secret > f; as 1000 cat f; setfacl -m u:1000:r,g:2000:rw f; as 1000 cat f; as 2000 touch f; as 1000 touch f
    chmod g-r f; as 1000 cat f; cp -a f copied; cp f plain; setfacl -x u:1000 f
    mkdir -m 755 d; setfacl -d -m u:1000:rwx,o::- d; touch d/f; mkdir d/inner; mkfifo d/fifo; ln -s f d/link
    as 1000 touch d/inner/own; (umask 000; install -m 640 /dev/null d/installed); rsync -aA d/ synced; cp -a d twin
    setfacl -k d; touch d/later; setfacl -b twin/f; setfacl -m u::rwx,g::r,o::r plain
    for group in 1000 3000; do
        touch $group; chown 1000:$group $group; chmod 2775 $group; as 1000 setfacl -m u:7:r $group
    done
    setfacl -d -m u:1:r f 2>/dev/null || echo refused
    find . ! -type l | sort | xargs getfacl -n; find . | sort | xargs stat -c '%n %a'";

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn acls_are_enforced_inherited_and_copied_as_on_a_local_disk() {
    let pool = Pool::new(&[]);
    pool.sh(
        "chmod 755 .; mkdir -m 755 local; $MILLRACE volume create --state state relaxed --durability relaxed",
    );
    let _relaxed = pool.mount(&["--volume", "relaxed", "r"]);
    let expected = pool.sh(&format!("cd local; {SCRIPT}"));
    assert!(expected.contains("default:user:1000:rwx") && expected.contains("allowed"), "{expected}");
    for mount in ["a", "r"] {
        assert_eq!(pool.sh(&format!("cd {mount}; {SCRIPT}")), expected, "{mount}");
    }

    let _other = pool.mount(&["b"]);
    let read = "setpriv --reuid=5 --regid=5 --clear-groups cat b/work/f";
    pool.sh(&format!("setfacl -m u:5:r a/work/f; {read}; setfacl -m u:5:- a/work/f"));
    fails_with(pool.try_sh(read), "Permission denied");

    // Four entries are the owner's, the group's, the mask and the others'.
    let fill = |entries: usize| format!("touch a/long; seq -f u:%g:r {} | setfacl -M - a/long", entries - 4);
    pool.sh(&fill(MAX_ENTRIES));
    fails_with(pool.try_sh(&fill(MAX_ENTRIES + 1)), "too long");
    assert_eq!(pool.sh("getfacl -cn b/long | grep -c :"), MAX_ENTRIES.to_string());
}
