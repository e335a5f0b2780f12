//! The kernel's cached pages are never stale, between two clients at `a` and `b`.

use std::{
    fs,
    fs::{File, FileTimes},
    io::Read,
    os::unix::fs::FileExt,
};

use millrace_e2e::{
    mapping::Mapping,
    mounts::{on_both, pair, read_write},
    shell::random_bytes,
};
use rustix::fs::sendfile;

/// What the kernel sends from its cache, without asking for the file's attributes.
fn spliced(file: &File, len: usize) -> Vec<u8> {
    let (mut reader, writer) = std::io::pipe().unwrap();
    let mut bytes = vec![0; sendfile(&writer, file, Some(&mut 0), len).unwrap()];
    reader.read_exact(&mut bytes).unwrap();
    bytes
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn mappings_write_back_only_the_bytes_that_they_changed() {
    let (_b, pool) = pair(&[]);
    let len = (5 << 20) + 1234;
    for (seed, run) in [(1, 1), (2, 3001), (3, len / 2)] {
        let wanted = random_bytes(seed, len);
        // Over a hole the first time, and then over the last round's bytes.
        read_write(&pool, "a/f").set_len(len as u64).unwrap();
        let files = ["a/f", "b/f"].map(|name| read_write(&pool, name));
        let mut mappings = files.each_ref().map(|file| Mapping::new(file, true));
        let len = if run == 1 { 50_000 } else { len };
        for (number, part) in wanted[..len].chunks(run).enumerate() {
            mappings[number % 2].bytes()[number * run..][..part.len()].copy_from_slice(part);
        }
        on_both(|side| files[usize::from(side == "b")].sync_all().unwrap());
        assert!(mappings.iter_mut().all(|mapping| mapping.bytes()[..len] == wanted[..len]), "runs of {run}");
        assert!(fs::read(pool.path("a/f")).unwrap()[..len] == wanted[..len]);
    }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn no_way_of_reading_returns_bytes_that_were_overwritten_and_synced() {
    let (_b, pool) = pair(&[]);
    fs::write(pool.path("a/f"), "0000").unwrap();
    let writer = read_write(&pool, "a/f");
    let times = FileTimes::new().set_modified(writer.metadata().unwrap().modified().unwrap());
    let reader = File::open(pool.path("b/f")).unwrap();
    let mut mapping = Mapping::new(&reader, false);
    for round in 0..30 {
        let text = format!("{round:04}").into_bytes();
        writer.write_all_at(&text, 0).unwrap();
        writer.set_times(times).and_then(|()| writer.sync_all()).unwrap();
        let mut found = vec![0; 4];
        match round % 3 {
            0 => found = spliced(&reader, 4),
            1 => found.copy_from_slice(mapping.bytes()),
            _ => reader.read_exact_at(&mut found, 0).unwrap(),
        }
        assert_eq!(found, text, "round {round}");
    }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn no_way_of_reading_or_writing_stops_at_a_size_that_another_mount_has_outgrown() {
    let (_b, pool) = pair(&[]);
    for growth in ["head -c 8900 /dev/zero >> a/f", "truncate -s 9000 a/f", "fallocate -l 9000 a/f"] {
        fs::write(pool.path("a/f"), [1; 100]).unwrap();
        let other = pool.prepared(growth);
        let file = read_write(&pool, "b/f");
        let mut mapping = Mapping::with_len(&file, 9000, true);
        assert_eq!(mapping.bytes()[0], 1);
        other.run();
        assert_eq!(spliced(&file, 9000).len(), 9000, "{growth}");
        mapping.bytes()[2000] = 7;
        mapping.bytes()[8999] = 8;
        file.sync_all().unwrap();
        let found = fs::read(pool.path("a/f")).unwrap();
        assert_eq!([found[0], found[2000], found[8999]], [1, 7, 8], "{growth}");
    }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn no_way_of_reading_stops_short_of_the_size_that_stat_has_shown() {
    let (_b, pool) = pair(&[]);
    fs::write(pool.path("a/f"), [1]).unwrap();
    let writer = read_write(&pool, "a/f");
    let reader = File::open(pool.path("b/f")).unwrap();
    std::thread::scope(|scope| {
        let writing = scope.spawn(|| {
            for round in 0..150 {
                writer.write_all_at(&[1; 300], round * 300).and_then(|()| writer.sync_all()).unwrap();
            }
        });
        while !writing.is_finished() {
            let size = reader.metadata().unwrap().len() as usize;
            let found = spliced(&reader, size);
            assert!(found.len() == size && !found.contains(&0), "{} of {size} bytes", found.len());
        }
    });
}
