//! `millrace export`, to a real S3 server.

use millrace_e2e::{
    pool::{Pool, Process},
    relay::Relay,
    shell::{eventually, fails_with, must},
};
use rustix::process::Signal;

use crate::s3::{KEYS, rclone, s3_server};

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_folder_is_exported_as_plain_objects_once() {
    let pool = Pool::new(&[]);
    let (_server, address) = s3_server(&pool);
    let rclone = rclone(&address);
    eventually("there is a bucket", || pool.try_sh(&format!("{rclone} mkdir s3:out")).is_ok());
    pool.sh("mkdir -p a/run/sub; cd a/run; head -c 35000001 /dev/urandom > sub/large; : > empty; echo one > 'a b+é%'");
    let export = |keys: &str, arguments: &str| {
        pool.try_sh(&format!("env -i {keys} AWS_ENDPOINT_URL=http://{address} $MILLRACE export {arguments}"))
    };
    assert_eq!(must(export(KEYS, "a/run s3://out/run")), "exported 3 files with 33MiB; 0 were unchanged");
    pool.sh("echo two > 'a/run/a b+é%'");
    assert_eq!(must(export(KEYS, "a/run s3://out/run")), "exported 1 files with 4B; 2 were unchanged");
    // Even an empty file is opened, to see that it has not changed since it was listed.
    let unprivileged = format!(
        "{KEYS} AWS_ENDPOINT_URL=http://{address} setpriv --bounding-set=-dac_override,-dac_read_search $MILLRACE"
    );
    fails_with(
        pool.try_sh(&format!(
            "mkdir locked; install -m 0 /dev/null locked/empty; {unprivileged} export locked s3://out/locked"
        )),
        "empty",
    );
    pool.sh(&format!("{rclone} copy s3:out/run back; diff -r back a/run; touch a/run/$'\\xff'"));
    for (keys, arguments, expected) in [
        (KEYS, "a/run s3://out/run", "UTF-8"),
        (KEYS, "a/run s3://absent", "check the bucket"),
        (KEYS, "a/absent s3://out", "is not a folder"),
        ("", "a/run s3://out", "AWS_ACCESS_KEY_ID"),
    ] {
        fails_with(export(keys, arguments), expected);
    }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn an_export_that_is_cut_short_sends_no_marker_and_leaves_no_parts() {
    let pool = Pool::unstarted();
    let (_server, address) = s3_server(&pool);
    let rclone = rclone(&address);
    eventually("there is a bucket", || pool.try_sh(&format!("{rclone} mkdir s3:out")).is_ok());
    pool.sh("mkdir -p run/{1,2}; cd run; truncate -s 40M 2/__0_0.distcp; touch latest 1/{shard,.metadata} 2/{.metadata,_SUCCESS}");
    let objects = || pool.sh(&format!("{rclone} lsf -R --files-only s3:out | LC_ALL=C sort | xargs"));
    let parts = || pool.sh("find s3/.minio.sys/multipart -mindepth 2 -maxdepth 2 | wc -l");
    let export = |address: &str| {
        format!("env -i {KEYS} AWS_ENDPOINT_URL=http://{address} $MILLRACE export run s3://out")
    };

    for signal in [Signal::TERM, Signal::INT, Signal::KILL] {
        let relay = Relay::to(&address);
        relay.stall_uploads_over(1 << 20);
        let mut process =
            Process(pool.command(&format!("exec {} &>/dev/null", export(&relay.address))).spawn().unwrap());
        eventually("the upload has begun", || parts() == "1" && objects() == "1/shard");
        process.signal(signal);
        assert!(!process.0.wait().unwrap().success());
        assert_eq!([objects(), parts()], ["1/shard", if signal == Signal::KILL { "1" } else { "0" }]);
    }

    // A file that cannot be sent holds back the markers above it, and no others.
    pool.sh("touch run/2/$'\\xff'");
    fails_with(pool.try_sh(&export(&address)), "would mark its folder as complete");
    assert_eq!([objects(), parts()], ["1/.metadata 1/shard 2/__0_0.distcp", "0"]);
    pool.sh("rm run/2/$'\\xff'; ln -s absent run/2/shard");
    fails_with(pool.try_sh(&export(&address)), "would mark its folder as complete");
    assert_eq!(objects(), "1/.metadata 1/shard 2/__0_0.distcp");
    pool.sh("rm run/2/shard");
    assert_eq!(pool.sh(&export(&address)), "exported 3 files with 0B; 3 were unchanged");
}
