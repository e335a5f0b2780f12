//! What reads fetch from the drives and ask of the owner, by their pattern.

use std::{
    fs::{self, File},
    os::unix::fs::{FileExt, OpenOptionsExt},
    thread,
    time::Instant,
};

use millrace_e2e::{
    mapping::Mapping,
    mounts::{kernel_is_at_least, pair, read_write},
    pool::{Mount, Pool},
    shell::{eventually, random_bytes},
};

const MIB: usize = 1 << 20;

fn fetched_bytes(mount: &Mount) -> usize {
    mount.metric(&["transport_payload_bytes", "received"]) as usize
}

/// How many requests a mount that only reads has made of the drives.
pub fn drive_requests(mount: &Mount) -> usize {
    mount.metric(&["transport_call_seconds_count"]) as usize
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_random_fault_fetches_a_mebibyte_and_a_mapping_that_is_read_in_order_is_fetched_ahead_and_once() {
    let pool = Pool::new(&[]);
    let bytes = random_bytes(1, 64 * MIB);
    fs::write(pool.path("a/f"), &bytes).unwrap();
    pool.sh("cp --reflink=never a/f a/g");

    // Each read of 2 KiB may fetch 512 times as much.
    pool.assert_fetches(20 * 2048, 512.001, |mount| {
        let mut mapping = Mapping::new(&File::open(mount.join("f")).unwrap(), false);
        for number in 0..20 {
            let at = (number * 7 % 20) * 3 * MIB + MIB + number * 12_288;
            assert!(mapping.bytes()[at..][..2048] == bytes[at..][..2048]);
        }
    });

    // A reader that the machine holds up gets a shorter window.
    assert!(["b0", "b1", "b2", "b3", "b4"].into_iter().any(|name| {
        let mount = pool.mount(&[name]);
        let mut mapping = Mapping::new(&File::open(pool.path(name).join("g")).unwrap(), false);
        assert!(mapping.bytes()[..16 * MIB] == bytes[..16 * MIB]);
        let began = Instant::now();
        let is_well_ahead = || fetched_bytes(&mount) >= 32 * MIB;
        eventually("the client stops fetching", || is_well_ahead() || began.elapsed().as_secs() >= 5);
        let was_well_ahead = is_well_ahead();
        assert!(mapping.bytes() == bytes);
        was_well_ahead
    }));
    pool.assert_fetches(bytes.len(), 1.05, |mount| {
        assert!(Mapping::new(&File::open(mount.join("g")).unwrap(), false).bytes() == bytes);
    });
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_large_file_that_is_opened_once_comes_from_memory_from_the_third_epoch_until_it_changes() {
    let (b, pool) = pair(&[]);
    let mut bytes = random_bytes(2, 33 * MIB + 77);
    fs::write(pool.path("a/f"), &bytes).unwrap();
    let mut rng = fastrand::Rng::with_seed(2);
    let mut offsets: Vec<usize> = (0..100).map(|_| rng.usize(..bytes.len() - 12_345)).collect();
    offsets.push(bytes.len() - 12_345);

    let file = File::open(pool.path("b/f")).unwrap();
    let mut epoch = |bytes: &[u8]| {
        let before = fetched_bytes(&b);
        rng.shuffle(&mut offsets);
        for &at in &offsets {
            let mut found = [0; 12_345];
            file.read_exact_at(&mut found, at as u64).unwrap();
            assert!(found == bytes[at..][..found.len()]);
        }
        fetched_bytes(&b) - before
    };
    for side in ["a/f", "b/f"] {
        let fetched = [(); 3].map(|()| epoch(&bytes));
        assert!(fetched[0] > 0 && fetched[2] == 0, "{fetched:?}");

        let at = bytes.len() - 10;
        bytes[at] ^= 1;
        File::options()
            .write(true)
            .open(pool.path(side))
            .unwrap()
            .write_all_at(&bytes[at..], at as u64)
            .unwrap();
    }
    epoch(&bytes);
    assert_eq!(b.metric(&["client_reread_bytes"]) > 0, kernel_is_at_least([6, 6]));

    // A program that asks for direct I/O gets it.
    let direct = File::options().read(true).custom_flags(libc::O_DIRECT).open(pool.path("b/f")).unwrap();
    let before = fetched_bytes(&b);
    for _ in 0..4 {
        direct.read_exact_at(&mut [0; 4096], 8192).unwrap();
    }
    assert!(fetched_bytes(&b) - before >= 4 * 4096);
}

const RECORD_BYTES: usize = 47_008;

/// Has the ranks write their interleaved records, as IO500's `ior-hard` does. Half of them are on each of two mounts.
fn write_interleaved(pool: &Pool, ranks: usize, records: usize) -> Vec<u8> {
    let bytes = random_bytes(3, records * RECORD_BYTES);
    let mounts = ["w0", "w1"].map(|name| pool.mount(&[name]));
    let files = ["w0/f", "w1/f"].map(|name| read_write(pool, name));
    for (number, record) in bytes.chunks(RECORD_BYTES).enumerate() {
        files[number % ranks * 2 / ranks].write_all_at(record, (number * RECORD_BYTES) as u64).unwrap();
    }
    drop(files);
    for mount in mounts {
        mount.process.terminate();
    }
    bytes
}

fn read_rank(file: &File, bytes: &[u8], rank: usize, ranks: usize) {
    for (number, record) in bytes.chunks(RECORD_BYTES).enumerate().skip(rank).step_by(ranks) {
        let mut found = vec![0; RECORD_BYTES];
        file.read_exact_at(&mut found, (number * RECORD_BYTES) as u64).unwrap();
        assert!(found == record, "{number}");
    }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn ranks_that_read_interleaved_records_share_few_large_requests() {
    let pool = Pool::new(&[]);
    let records = 1200;
    let bytes = write_interleaved(&pool, 4, records);
    let is_thrifty = |attempt: u32| {
        let names = [0, 1].map(|node| format!("r{attempt}-{node}"));
        let mounts = names.each_ref().map(|name| pool.mount(&[name]));
        let files = [0, 0, 1, 1].map(|node| File::open(pool.path(&names[node]).join("f")).unwrap());
        thread::scope(|scope| {
            for (rank, file) in files.iter().enumerate() {
                let bytes = &bytes;
                scope.spawn(move || read_rank(file, bytes, rank, 4));
            }
        });

        mounts.iter().all(|mount| {
            let requests = drive_requests(mount);
            let fetched = fetched_bytes(mount);
            println!("{requests} requests fetched {fetched} bytes of {}", bytes.len());
            // Each mount reads 600 records. At worst its two ranks are too far apart to share any chunk.
            (1..records / 3).contains(&requests) && fetched < bytes.len() * 9 / 4
        })
    };
    // A client that stalls for a second hedges its reads, and so fetches more.
    assert!((0..3).any(is_thrifty));
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_rank_among_many_has_its_own_records_fetched_ahead_and_no_others() {
    let pool = Pool::new(&[]);
    let bytes = write_interleaved(&pool, 16, 16 * 50);
    let is_thrifty = |name: &str| {
        let mount = pool.mount(&[name]);
        let file = File::open(pool.path(name).join("f")).unwrap();
        read_rank(&file, &bytes[..bytes.len() / 2], 5, 16);
        eventually("its next records are fetched", || fetched_bytes(&mount) > 35 * RECORD_BYTES);
        let fetched = fetched_bytes(&mount);
        println!("it fetched {fetched} bytes of {}", bytes.len());
        read_rank(&file, &bytes, 5, 16);
        fetched < bytes.len() / 8
    };
    // A client that stalls for a second hedges its reads, and so fetches more.
    assert!(["r0", "r1", "r2"].into_iter().any(is_thrifty));
}
