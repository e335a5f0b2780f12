//! Claiming block devices.

use std::{fs::File, os::unix::fs::FileExt};

use millrace_e2e::{
    pool::{Pool, Process},
    shell::{bash, eventually, fails_with, outcome},
};

struct Loop(String);

impl Loop {
    fn new(pool: &Pool, name: &str, size: &str, prepare: &str) -> Self {
        let device =
            Self(pool.sh(&format!("truncate -s {size} {name}.img && losetup --find --show {name}.img")));
        pool.sh(&format!("D={}; {prepare}", device.0));
        device
    }
}

impl Drop for Loop {
    fn drop(&mut self) {
        let _ = outcome(&mut bash(&format!("losetup --detach {}", self.0)));
    }
}

/// An md version 1.2 superblock. `mdadm` cannot write one without the kernel's md driver.
fn write_raid_superblock(device: &str) {
    let mut words = [0u32; 64];
    words[0] = 0xa92b_4efc;
    words[1] = 1;
    words[36] = 8;
    words[54] = words.iter().sum();
    File::options()
        .write(true)
        .open(device)
        .unwrap()
        .write_all_at(&words.map(u32::to_le_bytes).concat(), 4096)
        .unwrap();
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn only_blank_drives_are_formatted() {
    let mut pool = Pool::unstarted();
    let cases = [
        ("ext4", "mkfs.ext4 -q -E lazy_itable_init=0,lazy_journal_init=0 $D"),
        ("MBR", "echo , | sfdisk -q --no-reread --no-tell-kernel $D"),
        ("gpt", "echo , | sfdisk -q --no-reread --no-tell-kernel --label gpt $D"),
        ("LVM2", "pvcreate -q --devices $D $D"),
        ("raid", ""),
        ("LUKS", "echo secret | cryptsetup luksFormat --pbkdf pbkdf2 --pbkdf-force-iterations 1000 $D -"),
        ("unknown data", "echo precious | dd of=$D bs=1M seek=171 conv=fsync"),
        (
            "another pool",
            "mkdir other && { $MILLRACE local --state other/state --mount other/m --protection 1+0 --drive-path $D & \
            until [ -e other/state/pool.json ]; do sleep 0.1; done; kill $!; wait $!; }",
        ),
        ("in use", "mkfs.xfs -q $D"),
    ];
    let devices: Vec<Loop> = (0..)
        .zip(cases)
        .map(|(n, (_, prepare))| Loop::new(&pool, &format!("used{n}"), "320M", prepare))
        .collect();
    write_raid_superblock(&devices[4].0);
    let hold = format!(
        "mkdir held && exec unshare --mount sh -c 'mount -o ro {} held && touch mounted && exec sleep 600'",
        devices[8].0
    );
    let _elsewhere = Process(pool.command(&hold).spawn().unwrap());
    eventually("it is mounted elsewhere", || pool.path("mounted").exists());
    let blank = ["blank0", "blank1", "unnamed"].map(|name| Loop::new(&pool, name, "320M", ""));
    let digests = |pool: &Pool| pool.sh("sync && cksum used*.img unnamed.img");
    let before = digests(&pool);

    let named = devices.iter().chain(&blank[..2]).flat_map(|device| ["--drive-path", &device.0]);
    fails_with(
        pool.try_sh("$MILLRACE local --state none --mount a --protection 1+1 --drive-model 'no such model'"),
        "the pool has 0",
    );
    pool.start(&named.chain(["--protection", "1+1"]).collect::<Vec<_>>());
    pool.sh("echo kept > a/f");
    let status = pool.status();
    let drive = |device: &Loop| {
        status["drives"].as_array().unwrap().iter().find(|drive| drive["path"] == *device.0).unwrap().clone()
    };
    for (device, (reason, _)) in devices.iter().zip(cases) {
        assert!(
            drive(device)["state"] == "Refused" && drive(device)["reason"].as_str().unwrap().contains(reason),
            "{reason}: {}",
            drive(device)
        );
    }
    assert!(blank[..2].iter().all(|device| drive(device)["state"] == "Up"));

    pool.kill();
    pool.start(&[]);
    assert_eq!(pool.sh("cat a/f"), "kept");
    pool.stop();
    assert_eq!(digests(&pool), before);
}
