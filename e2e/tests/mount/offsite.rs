//! `millrace offsite`, with a real S3 server.

use millrace_e2e::{
    pool::{Pool, Process},
    shell::{eventually, fails_with, must},
};
use serde_json::Value;

use crate::s3::{KEYS, rclone, s3_server};

const TREE: &str = "$REPOSITORY/e2e/programs/tree.sh";
const URL: &str = "s3://safe/team";
const OBJECTS: &str = "s3:safe/team/millrace-backup-v1";

/// A pool, and a server with the bucket `safe`.
struct Site {
    pool: Pool,
    address: String,
    _server: Process,
}

impl Site {
    fn new() -> Self {
        let pool = Pool::new(&[]);
        let (_server, address) = s3_server(&pool);
        eventually("there is a bucket", || {
            pool.try_sh(&format!("{} mkdir s3:safe", rclone(&address))).is_ok()
        });
        Self { pool, address, _server }
    }

    fn command(&self, arguments: &str) -> String {
        format!(
            "env {KEYS} AWS_ENDPOINT_URL=http://{} MILLRACE_BACKUP_KEY=${{KEY-a-key-of-some-length}} $MILLRACE offsite {arguments}",
            self.address
        )
    }

    fn offsite(&self, arguments: &str) -> Result<String, String> {
        self.pool.try_sh(&self.command(arguments))
    }

    fn rclone(&self, arguments: &str) -> String {
        self.pool.sh(&format!("{} {arguments}", rclone(&self.address)))
    }

    /// Takes a snapshot of this name, backs it up, and returns the summary.
    fn back_up(&self, snapshot: &str, arguments: &str) -> Value {
        self.pool.sh(&format!("$MILLRACE volume snapshot --state state default {snapshot}"));
        serde_json::from_str(&must(
            self.offsite(&format!("send --state state -o json {snapshot} {arguments}")),
        ))
        .unwrap()
    }

    fn describe(&self, folder: &str) -> String {
        self.pool.sh(&format!("{TREE} describe {folder} | cat -v"))
    }

    fn restored(&self, arguments: &str) -> String {
        self.pool.sh("rm -rf back");
        must(self.offsite(&format!("restore {arguments} back")));
        self.describe("back")
    }
}

fn sent(summary: &Value) -> u64 {
    summary["sentBytes"].as_u64().unwrap()
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn every_byte_and_attribute_comes_back_after_the_pool_has_gone() {
    let mut site = Site::new();
    site.pool.sh(&format!("{TREE} make a"));
    let at_first = site.describe("a");
    let first = site.back_up("first", URL);

    site.pool.sh("cd a; for at in 1 900 7000; do dd if=/dev/urandom of=run/model bs=4k count=25 seek=$at conv=notrunc status=none; done");
    site.pool.sh("cd a; mv many run/logs/; rm run/logs/many/1?; mkdir -p new/inner; seq 9 > new/inner/f; ln empty new/e; chmod 600 fifo");
    let then = site.describe("a");
    let second = site.back_up("second", URL);
    assert!(sent(&first) > 70_000_000 && sent(&second) < 400_000, "{first} {second}");

    // With the last snapshot gone, the pool cannot say what has changed.
    site.pool.sh("for step in remove purge; do $MILLRACE volume $step --state state second; done; rm -r a/new; truncate -s 9999 a/hard");
    let at_last = site.describe("a");
    assert!(sent(&site.back_up("third", URL)) < 100_000);
    assert!(
        !site.rclone(&format!("cat {OBJECTS} | grep -ac -e secret -e dangling || true")).contains(['1', '2'])
    );

    site.pool.stop();
    site.pool.sh("rm -r state");
    assert_eq!(site.restored(&format!("{URL} --backup {}", first["name"])), at_first);
    assert_eq!(site.restored(&format!("{URL} --backup {}", second["name"])), then);
    assert!(must(site.offsite(&format!("prune {URL} --keep 1"))).starts_with("removed 2 backups"));
    assert_eq!(site.restored(URL), at_last);
    let kept: u64 = site.rclone(&format!("size --json {OBJECTS} | jq .bytes")).parse().unwrap();
    assert!(kept < 40_000_000, "{kept} bytes are left");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_new_volumes_backups_do_not_displace_those_of_the_one_that_was_lost() {
    let site = Site::new();
    site.pool.sh("echo precious > a/f");
    let lost = site.back_up("lost", URL);
    site.pool.sh(
        "$MILLRACE volume create --state state again; $MILLRACE volume snapshot --state state again empty",
    );
    must(site.offsite(&format!("send --state state empty {URL}")));
    assert!(must(site.offsite(&format!("prune {URL} --keep 1"))).starts_with("removed 0 backups"));
    fails_with(site.offsite(&format!("restore {URL} back")), lost["name"].as_str().unwrap());
    must(site.offsite(&format!("verify {URL}")));
    must(site.offsite(&format!("restore {URL} --backup {} back", lost["name"])));
    assert_eq!(site.pool.sh("cat back/f"), "precious");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_wrong_key_or_a_damaged_object_is_named_and_changes_nothing() {
    let site = Site::new();
    site.pool.sh("mkdir a/d; head -c 3M /dev/urandom > a/d/f; ln a/d/f a/g; seq 9 > a/whole; mkdir full; touch full/own");
    site.back_up("first", URL);
    let listing = site.rclone("lsl s3:safe");
    for arguments in [
        format!("restore {URL} back"),
        format!("send --state state first {URL}"),
        format!("prune {URL} --keep 1"),
    ] {
        fails_with(
            site.pool.try_sh(&format!("KEY=another-key-of-some-length; {}", site.command(&arguments))),
            "is not the key",
        );
    }
    for (key, expected) in [("", "give the key"), ("short", "at least 16")] {
        fails_with(
            site.pool.try_sh(&format!("KEY={key}; {}", site.command(&format!("list {URL}")))),
            expected,
        );
    }
    for (arguments, expected) in [
        (format!("restore {URL} full"), "full: it is not empty"),
        (format!("restore {URL} back --backup monday"), "no backup monday"),
        ("restore s3://safe/other back".into(), "has no backup"),
        ("prune s3://safe/other --keep 1".into(), "has no backup"),
        ("list s3://absent".into(), "check the bucket"),
        (format!("send --state state default {URL}"), "back up a snapshot"),
    ] {
        fails_with(site.offsite(&arguments), expected);
    }
    assert_eq!(site.rclone("lsl s3:safe"), listing);

    let pack = site.rclone(&format!("lsf {OBJECTS}/packs | grep -- '-0$'"));
    site.rclone(&format!(
        "copyto {OBJECTS}/packs/{pack} pack; printf 'damage' | dd of=pack bs=1 seek=2000000 conv=notrunc"
    ));
    site.rclone(&format!("copyto --ignore-times pack {OBJECTS}/packs/{pack}"));
    for arguments in [format!("verify {URL}"), format!("restore {URL} back")] {
        fails_with(site.offsite(&arguments), &format!("packs/{pack} is damaged"));
    }
    site.pool.sh("test ! -e back -a -e full/own");
    fails_with(
        site.offsite(&format!("restore {URL} rest --skip-damaged")),
        "left out d/f: it is damaged\nleft out g: it is damaged\nmillrace: restored",
    );
    assert_eq!(site.pool.sh("cmp rest/whole a/whole; find rest | sort | xargs"), "rest rest/d rest/whole");

    // The next backup sends again what the bucket has damaged or lost, and not what it has only stored anew.
    assert!(sent(&site.back_up("second", URL)) > 3 << 20);
    site.rclone(&format!("delete {OBJECTS}/packs/{pack}"));
    let pack = site.rclone(&format!("lsf {OBJECTS}/packs | grep -- '-0$'"));
    site.rclone(&format!("copyto {OBJECTS}/packs/{pack} whole"));
    site.rclone(&format!("copyto --ignore-times --s3-upload-cutoff 0 whole {OBJECTS}/packs/{pack}"));
    site.rclone(&format!("copyto whole {OBJECTS}/backups/notes.txt"));
    assert!(sent(&site.back_up("third", URL)) < 10_000);
    site.rclone(&format!("delete {OBJECTS}/packs/{pack}"));
    assert!(sent(&site.back_up("fourth", URL)) > 3 << 20);
    must(site.offsite(&format!("restore {URL} back && cmp back/d/f a/d/f")));
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_pool_that_is_rolled_back_has_its_own_bytes_backed_up() {
    let mut site = Site::new();
    site.pool.stop();
    site.pool.sh("cp -a state saved");
    for day in ["monday", "tuesday"] {
        site.pool.sh("rm -r state; cp -a saved state");
        site.pool.start(&[]);
        site.pool.sh(&format!("seq -f {day}%g 30000 > a/f; touch a/{day}; sleep 1"));
        site.back_up(day, URL);
        assert_eq!(
            site.pool.sh(&format!(
                "rm -rf back; {}; diff -r a back",
                site.command(&format!("restore {URL} back >&2"))
            )),
            ""
        );
        site.pool.stop();
    }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn the_newest_backup_is_of_the_newest_snapshot_whenever_it_was_sent() {
    let site = Site::new();
    site.pool
        .sh("echo old > a/f; $MILLRACE volume snapshot --state state default old; sleep 1; echo new > a/f");
    site.back_up("new", URL);
    must(site.offsite(&format!("send --state state old {URL}")));
    assert!(must(site.offsite(&format!("prune {URL} --keep 1"))).starts_with("removed 1 backups"));
    must(site.offsite(&format!("restore {URL} back")));
    assert_eq!(site.pool.sh("cat back/f"), "new");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_restore_lists_what_its_folder_will_not_take_and_keeps_the_rest() {
    let site = Site::new();
    site.pool.sh("cd a; seq 9 > f; setfacl -m u:7:-,g:8:rw f; setfattr -n trusted.x -v 1 f; mknod null c 1 3; ln null twin");
    site.back_up("first", URL);
    site.pool
        .sh("chmod 755 .; cp $MILLRACE millrace; mkdir -m 777 open open/theirs plain; chmod 777 open/theirs");
    let as_user = |folder: &str| {
        let restore = site.command(&format!("restore {URL} {folder}"));
        site.pool
            .try_sh(&format!("MILLRACE=./millrace; setpriv --reuid=5 --regid=5 --clear-groups {restore}"))
    };
    fails_with(as_user("open/theirs"), "belongs to another user");
    let said = as_user("open/back").unwrap_err();
    for expected in ["a special file", "its attribute trusted.x", "except for what is listed"] {
        assert!(said.contains(expected), "{said}");
    }
    assert_eq!(site.pool.sh("cmp a/f open/back/f; ls open/back"), "f");

    let restore = site.command(&format!("restore {URL} plain"));
    let without_acls = format!("mount -t ramfs none plain; ! {restore} && stat -c %a plain/f; umount plain");
    assert_eq!(site.pool.sh(&without_acls), "600");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_restore_that_is_cut_short_does_not_pass_for_a_whole_one() {
    let site = Site::new();
    site.pool.sh("head -c 100M /dev/urandom > a/f");
    site.back_up("first", URL);
    let cut_short = |signal: &str| {
        // It runs in short steps, so that it cannot end before it is seen to have begun.
        let restore = site.command(&format!("restore {URL} back"));
        site.pool.sh(&format!(
            "{restore} & until kill -STOP $!; [ -e back/f ]; do kill -CONT $!; sleep 0.005; done
             kill -{signal} $!; kill -CONT $! || true; ! wait $!"
        ));
    };
    cut_short("TERM");
    site.pool.sh("test ! -e back");
    cut_short("KILL");
    site.pool.sh("ls back/RESTORE-UNFINISHED-*");
    fails_with(site.offsite(&format!("restore {URL} back")), "has an unfinished restore");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_backup_that_is_killed_goes_on_and_pruning_meanwhile_takes_nothing_from_it() {
    let site = Site::new();
    site.pool.sh("head -c 5M /dev/urandom > a/old");
    site.back_up("first", URL);
    // The file is not a new one, so that the run's first save has some of its bytes, and not only its name.
    site.pool
        .sh("head -c 200M /dev/urandom >> a/old; $MILLRACE volume snapshot --state state default second");
    let send = site.command(&format!("send --state state -o json second {URL} --save-interval 1ms"));
    let killed = Process(site.pool.command(&format!("exec {send}")).spawn().unwrap());
    let packs = || site.rclone(&format!("lsf {OBJECTS}/packs | wc -l")).parse::<u32>().unwrap();
    eventually("it has saved something", || packs() >= 5);
    drop(killed);

    let prune = site.command(&format!("prune {URL} --keep 1"));
    let resumed =
        site.pool.sh(&format!("(while [ ! -e sent ]; do {prune} >&2; done) & {send}; touch sent; wait $!"));
    assert!(sent(&serde_json::from_str(&resumed).unwrap()) < 200 << 20, "{resumed}");
    site.pool.sh(&prune);
    must(site.offsite(&format!("restore {URL} back && diff -r back a")));
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn object_lock_keeps_a_backup_and_all_that_it_builds_on() {
    let site = Site::new();
    site.pool.sh(&format!(
        "curl -fsS -X PUT --aws-sigv4 aws:amz:us-east-1:s3 -u millrace:millrace-test -H 'x-amz-content-sha256: UNSIGNED-PAYLOAD' \
         -H 'x-amz-bucket-object-lock-enabled: true' http://{}/locked",
        site.address
    ));
    site.pool.sh("seq 1000 > a/f");
    site.back_up("first", "s3://locked");
    site.back_up("second", "s3://locked --lock-for 1h");
    site.back_up("third", "s3://locked");
    assert!(must(site.offsite("prune s3://locked --keep 1")).starts_with("removed 1 backups"));
    assert_eq!(must(site.offsite("list s3://locked")).lines().count(), 3);

    let pack = site.rclone("lsf s3:locked/millrace-backup-v1/packs | grep -- '-0$'");
    let before = site.pool.sh("sleep 1; date -u +%FT%TZ; sleep 1");
    let purge = format!("{} purge --retries 1 --low-level-retries 1 s3:locked", rclone(&site.address));
    assert!(site.pool.try_sh(&purge).is_err());
    assert!(site.rclone("lsf --s3-versions s3:locked/millrace-backup-v1/packs").contains(&pack));
    site.rclone("delete s3:locked");
    fails_with(site.offsite("list s3://locked"), "has no backup");
    site.rclone(&format!("copy s3,version_at=\\'{before}\\':locked s3:safe/recovered"));
    must(site.offsite("restore s3://safe/recovered back && cmp back/f a/f"));
    fails_with(site.offsite(&format!("send --state state third {URL} --lock-for 1h")), "Object Lock");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_datasets_revisions_are_backed_up_as_plain_files() {
    let site = Site::new();
    let manifest = "{apiVersion: storage.millrace.dev/v1alpha1, kind: Dataset, metadata: {name: d}, spec: {source: {directory: {path: source}}}}";
    site.pool.sh(&format!("echo '{manifest}' > d.yaml; mkdir -p source/sub; head -c 34M /dev/urandom > source/sub/large; : > source/empty"));
    let stage = "$MILLRACE dataset stage --state state -f d.yaml";
    let send = || {
        serde_json::from_str::<Value>(&must(site.offsite(&format!("send --state state -o json d {URL}"))))
            .unwrap()
    };
    site.pool.sh(stage);
    assert!(sent(&send()) > 34 << 20);
    site.pool.sh("seq 9 > source/new; chmod +x source/new; rm source/empty");
    site.pool.sh(&format!("sed -i 's/spec: {{/&refresh: {{request: now}}, /' d.yaml; {stage}"));
    assert!(sent(&send()) < 10_000);
    must(site.offsite(&format!("restore {URL} back && diff -r back source && test -x back/new")));
}
