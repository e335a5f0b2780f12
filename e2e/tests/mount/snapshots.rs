//! The folder `.snapshots`, locks on snapshots, and folders' sizes and quotas.

use millrace_e2e::{
    pool::Pool,
    shell::{eventually, fails_with},
};

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_file_comes_back_from_the_hidden_folder_of_snapshots() {
    let pool = Pool::new(&[]);
    let volume = |arguments: &str| pool.try_sh(&format!("$MILLRACE volume {arguments} --state state"));
    pool.sh("mkdir -p a/run/many; cd a/run; seq 900000 > model; ln -s model link; truncate -s 1G hole; setfacl -m u:7:r model");
    pool.sh("(cd a/run/many; seq 500 | xargs touch); cp -a a/run before; test ! -e a/.snapshots");
    volume("snapshot default monday").unwrap();
    pool.sh("rm -r a/run; echo new > a/other");
    volume("snapshot default tuesday").unwrap();

    assert_eq!(
        pool.sh("ls -A a; ls a/.snapshots a/.snapshots/tuesday | xargs"),
        "other\na/.snapshots: monday tuesday a/.snapshots/tuesday: other"
    );
    assert_eq!(pool.sh("find a | wc -l; find a/.snapshots | wc -l"), "2\n509");
    pool.sh("cp -a a/.snapshots/monday/run a; diff -r -x hole before a/run; cp a/.snapshots/tuesday/other a/other");
    assert_eq!(
        pool.sh("getfacl -cn a/run/model | grep :7:; stat -c '%s %b' a/run/hole"),
        "user:7:r--\n1073741824 0"
    );
    for change in ["touch", "rm", "chmod 0", "truncate -s 0", "mv a/other"] {
        fails_with(pool.try_sh(&format!("{change} a/.snapshots/tuesday/other")), "Read-only");
    }
    fails_with(pool.try_sh("ln a/.snapshots/tuesday/other a/linked"), "cross-device");
    fails_with(pool.try_sh("mkdir a/.snapshots/mine"), "Read-only");

    // A reader does not keep a snapshot from going, and a lock does.
    fails_with(volume("lock monday --until 2100-01-01"), "add --long");
    fails_with(volume("lock monday --until 7d"), "write a date");
    volume("lock monday --long --until 2100-01-01").unwrap();
    fails_with(volume("remove monday"), "locked until 2100-01-01T00:00:00Z");
    fails_with(volume("lock monday --long --until 2099-01-01T00:00:00Z"), "only move later");
    volume("remove tuesday").unwrap();
    assert_eq!(pool.sh("ls a/.snapshots; test ! -e a/.snapshots/tuesday"), "monday");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_folder_of_the_users_own_keeps_the_name_snapshots() {
    let pool = Pool::new(&[]);
    pool.sh("mkdir a/.snapshots; echo own > a/.snapshots/f; $MILLRACE volume snapshot --state state default monday");
    assert_eq!(
        pool.sh("ls -A a; cat a/.snapshots/* a/.millrace-snapshots/monday/.snapshots/f"),
        ".snapshots\nown\nown"
    );
    pool.sh("echo more > a/.snapshots/g; rm -r a/.snapshots");
    eventually("the snapshots have the name", || {
        pool.try_sh("ls a/.snapshots").is_ok_and(|names| names == "monday")
    });
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn df_shows_a_folders_quota() {
    let pool = Pool::new(&[]);
    pool.sh("chmod 755 .; mkdir -pm 777 a/team/run; chmod 777 a/team; head -c 3M /dev/zero > a/team/run/f");
    let shown = pool.sh("$MILLRACE folder a/team --max-bytes 4Mi --max-files 10 | xargs");
    assert_eq!(shown, "SIZE MAX-SIZE FILES MAX-FILES 3.0Mi 4.0Mi 2 10");
    assert_eq!(pool.sh("df -m --output=size,used,itotal,iused a/team/run | tail -1 | xargs"), "4 3 10 2");
    fails_with(pool.try_sh("head -c 2M /dev/zero | dd of=a/team/g conv=fsync"), "No space");
    let lift = "setfattr -x user.millrace.maxBytes a/team";
    fails_with(pool.try_sh(&format!("setpriv --reuid=5 {lift}")), "not permitted");
    pool.sh(&format!(
        "{lift}; head -c 2M /dev/zero | dd of=a/team/g conv=fsync; test -z \"$(getfattr -d a/team)\""
    ));
    for (arguments, expected) in [
        ("a --max-bytes 1Gi", "volume's root"),
        (".", "not a folder of a Millrace"),
        ("a/team --max-files x", "none"),
        ("a/team --max-bytes 500m", "500Gi"),
        ("a/team/g", "is a file"),
    ] {
        fails_with(pool.try_sh(&format!("$MILLRACE folder {arguments}")), expected);
    }
}
