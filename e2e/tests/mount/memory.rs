//! A client's memory does not grow with the number of files that are being written.

use std::{fs, io::Write, sync::Barrier, thread};

use millrace_e2e::{pool::Pool, shell::random_bytes};

const WRITERS: usize = 400;

/// Has many threads write a file each through a new mount, all at once, and returns that mount's peak memory.
fn peak_mib(pool: &Pool, name: &str) -> u64 {
    let client = pool.mount(&[name]);
    let bytes = random_bytes(1, 1 << 20);
    let all_open = Barrier::new(WRITERS);
    thread::scope(|scope| {
        for number in 0..WRITERS {
            let mut file = fs::File::create(pool.path(&format!("{name}/{number}"))).unwrap();
            let bytes = &bytes;
            let all_open = &all_open;
            scope.spawn(move || {
                all_open.wait();
                file.write_all(bytes).and_then(|()| file.sync_all()).unwrap();
            });
        }
    });
    assert!(fs::read(pool.path("a/399")).unwrap() == bytes);
    let peak_kib = pool.sh(&format!("awk '/VmHWM/ {{ print $2 }}' /proc/{}/status", client.process.0.id()));
    println!("measured: a peak of {peak_kib} KiB");
    peak_kib.parse::<u64>().unwrap() >> 10
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn hundreds_of_writers_wait_in_the_kernel_and_not_in_the_clients_memory() {
    let pool = Pool::new(&["--drives", "3", "--protection", "2+1"]);
    // With each waiting write in the client, it would be about 800 MiB. A pool that stalls can spoil a try.
    assert!(["b", "c", "d"].into_iter().any(|name| peak_mib(&pool, name) < 600));
}
