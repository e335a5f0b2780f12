//! A mount whose daemons are killed again and again.

use std::{fs, fs::File, io::Write, os::unix::fs::FileExt};

use millrace_e2e::{
    cluster::{Namespace, claim, crash, pod, sh},
    mapping::Mapping,
    shell::random_bytes,
};

#[test]
#[ignore = "needs the test cluster: make test-long"]
fn descriptors_outlive_five_kills_of_each_daemon() {
    const PART: usize = 8 << 20;
    let here = Namespace::new("m1");
    let bytes = random_bytes(1, 10 * PART);
    here.apply(&claim("v", "fast", "1Gi"));
    here.start(&pod("p", 1, "v"));
    let mount = here.mount_of("p", 1, "v");
    for name in ["read", "mapped"] {
        fs::write(mount.join(name), &bytes).unwrap();
    }
    let reader = File::open(mount.join("read")).unwrap();
    let mut writer = File::create(mount.join("written")).unwrap();
    let mut mapping = Mapping::new(&File::open(mount.join("mapped")).unwrap(), false);
    fs::remove_file(mount.join("mapped")).unwrap();

    for (round, role) in ["csi", "client"].repeat(5).into_iter().enumerate() {
        let range = round * PART..(round + 1) * PART;
        let mut read = vec![0; PART];
        let mut unsynced = File::create(mount.join("unsynced")).unwrap();
        // Requests are in flight when the daemon dies, and each must apply exactly once.
        let stop = std::sync::atomic::AtomicBool::new(false);
        let made = std::thread::scope(|scope| {
            let folders = scope.spawn(|| {
                let going = (0..).take_while(|_| !stop.load(std::sync::atomic::Ordering::Relaxed));
                let pause = |path| {
                    let began = std::time::Instant::now();
                    fs::create_dir(&path).and_then(|()| fs::remove_dir(&path)).map(|()| began.elapsed())
                };
                going.map(|n| pause(mount.join(format!("d{n}")))).collect::<Result<Vec<_>, _>>()
            });
            unsynced.write_all(b"unsynced").unwrap();
            crash(1, role);
            stop.store(true, std::sync::atomic::Ordering::Relaxed);
            folders.join().unwrap()
        });
        println!(
            "measured: the longest pause when {role} is killed: {:.1?}",
            made.unwrap().iter().max().unwrap()
        );
        match unsynced.sync_all() {
            Ok(()) => assert_eq!(fs::read(mount.join("unsynced")).unwrap(), b"unsynced"),
            Err(error) => assert!(role == "client" && error.raw_os_error() == Some(libc::EIO), "{error}"),
        }
        reader.read_exact_at(&mut read, range.start as u64).unwrap();
        assert!(read == bytes[range.clone()] && mapping.bytes()[range.clone()] == read);
        writer.write_all(&read).and_then(|()| writer.sync_all()).unwrap();
    }
    assert!(fs::read(mount.join("written")).unwrap() == bytes);
    assert_eq!(sh(&format!("cluster on node-1 grep -c {}/mount /proc/mounts", here.bound("v"))), "1");
}
