//! The native path keeps the mount's rules, whatever its callers do.

use std::{
    fs,
    os::unix::fs::{FileExt, fchown},
    sync::atomic::{AtomicBool, Ordering},
    thread,
};

use millrace_e2e::{
    mapping::Mapping,
    native::{call, call_with, channel, create, open, read_all, ticket},
    node::{Node, Pod},
    pool::{Pool, Process},
    shell::{errno, eventually, random_bytes},
};
use millrace_native::{
    File, Read,
    channel::{Channel, Window},
    rings::RINGS_BYTES,
    wire::{MAX_IN_FLIGHT, MAX_PIECE_BYTES, NO_TICKET, Request, Ticket, operation},
};
use millrace_protocol::volume::VolumeSpec;
use rustix::fs::{FallocateFlags, fallocate};

const MIB: usize = 1 << 20;

fn request(operation: u32, Ticket { handle, secret, .. }: Ticket, len: usize) -> Request {
    Request { operation, handle, secret, len: len as u32, ..Request::default() }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_native_caller_reaches_only_what_it_has_open_and_only_as_it_opened_it() {
    let pool = Pool::new(&[]);
    for name in ["mine", "theirs"] {
        fs::write(pool.path("a").join(name), name).unwrap();
    }
    let mine = fs::File::open(pool.path("a/mine")).unwrap();
    let theirs = fs::File::open(pool.path("a/theirs")).unwrap();
    let output = fs::File::create(pool.path("a/output")).unwrap();
    let [to_read, of_another, to_write] = [&mine, &theirs, &output].map(|file| ticket(file).unwrap());
    let any = open(pool.path("a/mine"));
    let (mut channel, memory) = channel(&any, 5 * MIB).unwrap();

    let good = request(operation::READ, to_read, 100);
    assert_eq!(call(&mut channel, good), 4);
    for (refused, result) in [
        (Request { handle: of_another.handle, ..good }, NO_TICKET),
        (Request { secret: 0, ..good }, NO_TICKET),
        (request(operation::WRITE, to_read, 4), NO_TICKET),
        (request(operation::READ, to_write, 4), NO_TICKET),
        (Request { start: 5 * MIB as u32 - 99, ..good }, -libc::EINVAL),
        (Request { start: u32::MAX, ..good }, -libc::EINVAL),
        (Request { len: MAX_PIECE_BYTES as u32 + 1, ..good }, -libc::EINVAL),
        (Request { offset: u64::MAX - 9, ..good }, -libc::EINVAL),
        (Request { operation: 99, ..good }, -libc::EINVAL),
    ] {
        assert_eq!(call(&mut channel, refused), result);
    }
    let mut shown = vec![0; 5 * MIB];
    memory.read_exact_at(&mut shown, RINGS_BYTES as u64).unwrap();
    assert!(shown.starts_with(b"mine") && shown[4..].iter().all(|byte| *byte == 0));

    assert_eq!(call(&mut channel, request(operation::WRITE, to_write, 4)), 4);
    drop((output, mine));
    assert_eq!(call(&mut channel, request(operation::WRITE, to_write, 9)), NO_TICKET);
    eventually("a closed file's ticket ends", || call(&mut channel, good) == NO_TICKET);
    assert_eq!(fs::read(pool.path("a/output")).unwrap(), b"mine");

    // The daemon would be charged for filling a hole, and killed by touching a page that has been cut off.
    let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    assert!(memory.set_len(0).is_err() && fallocate(&memory, hole, 0, 4096).is_err());
    let spoilt = |spoil: &dyn Fn(&fs::File)| {
        let memory = fs::File::from(Window::new(MIB).unwrap().1);
        spoil(&memory);
        memory
    };
    let offer = |memory: &fs::File| Channel::attach(&any, Window::new(0).unwrap().0, memory).is_ok();
    assert!(offer(&spoilt(&|_| ())));
    for unfit in [
        spoilt(&|memory| fallocate(memory, hole, MIB as u64, 4096).unwrap()),
        spoilt(&|memory| memory.set_len(4096).unwrap()),
        spoilt(&|memory| fchown(memory, Some(1000), None).unwrap()),
        tempfile::tempfile().unwrap(),
        theirs,
    ] {
        assert!(!offer(&unfit));
    }
    assert!(ticket(&fs::File::open(pool.path("a")).unwrap()).is_err());
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn native_callers_that_scribble_flood_or_never_listen_harm_no_other_pod() {
    let pool = Pool::new(&[]);
    let node = Node::new(&pool);
    node.publish(Pod::named("hostile"));
    node.publish(Pod { namespace: "other", ..Pod::named("honest") });
    let daemon = node.client.as_ref().unwrap();
    let bytes = random_bytes(1, 8 * MIB);
    fs::write(pool.path("a/shared"), &bytes).unwrap();
    let shared = fs::File::open(pool.path("hostile/shared")).unwrap();
    let output = fs::File::create(pool.path("hostile/output")).unwrap();
    let read = request(operation::READ, ticket(&shared).unwrap(), MIB);
    let write = request(operation::WRITE, ticket(&output).unwrap(), MIB);

    let any = open(pool.path("hostile/shared"));
    let hoard = Vec::from_iter(std::iter::from_fn(|| channel(&any, 0).ok()).take(300));
    assert_eq!(hoard.len(), 256);
    assert!(
        read_all(&any, bytes.len()).unwrap() == bytes,
        "beyond its limit, a pod reads through the kernel"
    );
    assert!(channel(&open(pool.path("honest/shared")), 0).is_ok());
    drop(hoard);
    eventually("closed channels are freed", || daemon.metric(&["native_channels"]) == 0);

    // One never takes its replies, one sends more than it may, and one has nonsense for its rings.
    let [mut deaf, mut flooding, garbled] = [(); 3].map(|()| channel(&any, MIB).unwrap().0);
    deaf.send([Request { len: 4096, ..read }; MAX_IN_FLIGHT]);
    flooding.send([read; 2 * MAX_IN_FLIGHT]);
    let mut random = fastrand::Rng::with_seed(1);
    for number in 0..MAX_IN_FLIGHT as u32 {
        let mut any_size = || random.u64(..) >> random.u8(..64);
        let [start, len, operation] = [(); 3].map(|()| any_size() as u32);
        garbled.window.rings().put_request(
            number,
            Request { operation: operation % 4, start, len, offset: any_size(), ..read },
        );
    }
    garbled.window.rings().submitted.publish(MAX_IN_FLIGHT as u32);
    eventually("the flood is cut off, and the rest is answered", || {
        let is_answered = |channel: &Channel| channel.window.rings().answered.get() == MAX_IN_FLIGHT as u32;
        flooding.window.rings().is_closed() && is_answered(&deaf) && is_answered(&garbled)
    });

    let (window, memory) = Window::new(MIB).unwrap();
    let memory = fs::File::from(memory);
    let mut scribbled = Mapping::new(&memory, true);
    let scribbled = &mut scribbled.bytes()[RINGS_BYTES..];
    let mut channel = Channel::attach(&any, window, &memory).unwrap();
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Ordering::Relaxed) {
                scribbled[fastrand::usize(..MIB)] = fastrand::u8(..);
            }
        });
        let results = Vec::from_iter((0..8).flat_map(|number| {
            [read, write]
                .map(|request| call(&mut channel, Request { offset: number * MIB as u64, ..request }))
        }));
        let honest = read_all(&open(pool.path("honest/shared")), bytes.len());
        is_done.store(true, Ordering::Relaxed);
        assert!(results == [MIB as i32; 16] && honest.unwrap() == bytes);
    });

    // What it wrote is nonsense, but has the right checksums and parity.
    output.sync_all().unwrap();
    assert!(fs::read(pool.path("honest/shared")).unwrap() == bytes);
    assert_eq!(fs::read(pool.path("honest/output")).unwrap().len(), 8 * MIB);
    assert_eq!(daemon.metric(&["client_corrupt_shards"]), 0);
    pool.sh("$MILLRACE fsck --state state");
}

#[test]
#[ignore = "needs root, FUSE and the Python package: make test-mount"]
fn a_killed_native_caller_is_freed_even_if_its_child_lives_on() {
    let pool = Pool::new(&[]);
    let program = "
import millrace, os, time
file = millrace.open('a/output', 'wb')
data = bytes(range(256)) * 40_000
file.write(data)
if os.fork() == 0:
    os.read(0, 1)
    os._exit(0)
while True:
    file.seek(0)
    file.write(data)
";
    fs::write(pool.path("writer.py"), program).unwrap();
    let mut command = pool
        .command("PYTHONPATH=$MILLRACE_CACHE/package exec $MILLRACE_CACHE/conda/python/bin/python writer.py");
    let mut writer = Process(command.stdin(std::process::Stdio::piped()).spawn().unwrap());
    // The child ends when this is dropped.
    let _input = writer.0.stdin.take();
    eventually("it is writing", || pool.local().metric(&["native_bytes"]) > 30_000_000);
    let maps = format!("/proc/{}/maps", pool.local().process.0.id());
    let has_window = || fs::read_to_string(&maps).unwrap().contains("millrace-window");
    assert!(has_window());

    drop(writer);
    eventually("its window is freed", || !has_window() && pool.local().metric(&["native_channels"]) == 0);
    let written = fs::read(pool.path("a/output")).unwrap();
    assert!(written.len() == 10_240_000 && written.iter().zip(0_usize..).all(|(byte, at)| *byte == at as u8));
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn native_calls_keep_to_the_quota_and_limits_and_survive_rot_and_lost_drives() {
    let pool = Pool::new(&[]);
    let bytes = random_bytes(1, 12 * MIB + 77);
    let mut spec = VolumeSpec::new("small", "4+2".parse().unwrap());
    spec.limits.bytes_per_second = Some(8 * MIB as u64);
    pool.administer(async |metadata| metadata.create_volume(spec, Some(8 * MIB as u64)).await.unwrap());
    let small = pool.mount(&["small", "--volume", "small"]);
    let file = create(pool.path("small/f"));
    let outcome = millrace_native::write(&file, 0, &bytes).and_then(|()| file.as_std().sync_all());
    assert_eq!(errno(outcome), Some(libc::ENOSPC));
    assert!(
        small.metric(&["native_bytes"]) > 0 && small.fractional_metric(&["mount_throttled_seconds"]) > 0.0
    );

    let file = create(pool.path("a/f"));
    millrace_native::write(&file, 0, &bytes).and_then(|()| file.as_std().sync_all()).unwrap();
    let second = pool.mount(&["b"]);
    pool.sh("for drive in 0 1; do find state/drives/$drive/shards/[0-9]* -type f -exec dd if=/dev/urandom of={} bs=4k seek=9 count=1 conv=notrunc status=none \\; ; done");
    assert!(read_all(&open(pool.path("b/f")), 13 * MIB).unwrap() == bytes);
    pool.delete_drives(&[0, 1]);
    assert!(read_all(&open(pool.path("b/f")), 13 * MIB).unwrap() == bytes);
    assert!(second.metric(&["client_rebuilt_bytes"]) > 0);
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn native_calls_work_on_a_local_tier_and_on_a_relaxed_volume() {
    let pool = Pool::new(&[]);
    pool.sh("$MILLRACE volume create relaxed --state state --durability relaxed");
    let mounts =
        [pool.mount(&["tier", "--local-tier", "disk"]), pool.mount(&["relaxed", "--volume", "relaxed"])];
    for (name, mount) in ["tier", "relaxed"].into_iter().zip(&mounts) {
        for len in [100, 5 * MIB + 1] {
            let bytes = random_bytes(1, len);
            let path = pool.path(name).join(len.to_string());
            millrace_native::write(&create(&path), 0, &bytes).unwrap();
            assert!(read_all(&open(&path), 6 * MIB).unwrap() == bytes && fs::read(&path).unwrap() == bytes);
        }
        assert_eq!(mount.metric(&["native_bytes"]), 2 * (5 * MIB as u64 + 101));
    }
    pool.sh("$MILLRACE wait tier && cmp a/100 tier/100 && cmp a/5242881 relaxed/5242881");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn requests_of_any_size_and_place_move_the_bytes_that_a_plain_file_would() {
    let pool = Pool::new(&[]);
    let _tier = pool.mount(&["tier", "--local-tier", "disk"]);
    let mut random = fastrand::Rng::with_seed(1);
    let mut any_range = || {
        let unit = if random.bool() { MIB } else { 1 };
        (random.usize(..12 * MIB / unit) * unit, random.usize(1..=MAX_PIECE_BYTES / unit) * unit)
    };
    for path in ["a/pooled", "tier/spooled"].map(|name| pool.path(name)) {
        let output = create(&path);
        let (mut channel, _) = channel(&output, MAX_PIECE_BYTES).unwrap();
        let mut send = |operation, file: &File, offset: usize, bytes: &mut [u8]| {
            let request = request(operation, ticket(file.as_std()).unwrap(), bytes.len());
            call_with(&mut channel, Request { offset: offset as u64, ..request }, bytes) as usize
        };

        let mut expected = Vec::new();
        for seed in 0..8 {
            let (offset, len) = any_range();
            let mut bytes = random_bytes(seed, len);
            expected.resize(expected.len().max(offset + len), 0);
            expected[offset..][..len].copy_from_slice(&bytes);
            assert_eq!(send(operation::WRITE, &output, offset, &mut bytes), len);
        }
        drop(output);
        assert!(fs::read(&path).unwrap() == expected);

        let input = open(&path);
        let at_the_end = (0..5).map(|cells| (expected.len() - cells * MIB, MAX_PIECE_BYTES));
        for (offset, len) in (0..20).map(|_| any_range()).chain(at_the_end) {
            let mut bytes = vec![1; len];
            let moved = send(operation::READ, &input, offset, &mut bytes);
            let rest = expected.get(offset..).unwrap_or_default();
            assert!(bytes[..moved] == rest[..len.min(rest.len())], "{len} bytes at {offset}");
        }
    }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_large_call_on_a_fast_node_is_sent_in_large_requests() {
    let pool = Pool::new(&[]);
    let fast = pool.daemon(&["--buffers", "1Gi", "mount", "fast", "--state", "state"]).start(|| ());
    let bytes = random_bytes(1, 33 * MIB + 5);
    fs::write(pool.path("a/f"), &bytes).unwrap();

    // The buffers are longer than the file, and what is not filled takes no memory.
    let file = open(pool.path("fast/f"));
    let mut buffers = [0, 7].map(|offset| (offset, vec![0; 600 * MIB]));
    let reads =
        buffers.iter_mut().map(|(offset, buffer)| Read { file: &file, offset: *offset as u64, buffer });
    let lens = millrace_native::read(reads.collect(), &mut || Ok(())).unwrap();
    assert!(buffers.iter().zip(lens).all(|((offset, buffer), len)| buffer[..len] == bytes[*offset..]));
    assert_eq!(
        fast.metric(&["mount_request_bytes_count", "read"]),
        300 + 301,
        "each has 2 MiB, and is aligned"
    );
}
