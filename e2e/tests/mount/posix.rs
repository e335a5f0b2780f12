//! One mount behaves like a local disk.

use std::{
    collections::HashSet,
    ffi::OsStr,
    fs,
    fs::File,
    os::unix::{
        ffi::OsStrExt,
        fs::{FileExt, MetadataExt, OpenOptionsExt},
    },
    time::SystemTime,
};

use millrace_e2e::{
    mapping::Mapping,
    mounts::read_write,
    pool::Pool,
    shell::{eventually, random_bytes},
};
use rustix::{
    fs::{
        AtFlags, CWD, FallocateFlags, RenameFlags, SeekFrom, XattrFlags, fallocate, fsetxattr, getxattr,
        linkat, listxattr, removexattr, renameat_with, seek, setxattr,
    },
    io::Errno,
};

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn pjdfstest_passes() {
    let pool = Pool::new(&[]);
    println!("{}", pool.sh("mkdir a/t other && pjdfstest -c $REPOSITORY/e2e/pjdfstest.toml -p $PWD/a/t -s $PWD/other 2>&1 | grep -v ' ok$'"));
}

/// A second client keeps the kernel from caching, which is the other half of the code.
#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn fsx_survives() {
    let pool = Pool::new(&[]);
    let operations = setting("FSX_OPERATIONS", 5000);
    let fsx = |seed| {
        pool.sh(&format!(
            "fsx -f $REPOSITORY/e2e/fsx.toml -N {operations} -S {seed} -P . a/fsx{seed} 2>&1 | tail -n 30"
        ))
    };
    assert!(fsx(1).contains("All operations completed A-OK"));
    let _second = pool.mount(&["b"]);
    assert!(fsx(2).contains("All operations completed A-OK"));
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn holes_stay_holes() {
    let pool = Pool::new(&[]);
    let file = File::create_new(pool.path("a/sparse")).unwrap();
    file.write_all_at(&[1; 16_000], 1 << 40).unwrap();
    fallocate(&file, FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE, (1 << 40) + 1000, 9000).unwrap();
    fallocate(&file, FallocateFlags::empty(), 0, 1 << 41).unwrap();
    let places = [
        SeekFrom::Hole(5),
        SeekFrom::Data(0),
        SeekFrom::Hole(1 << 40),
        SeekFrom::Data((1 << 40) + 4096),
        SeekFrom::Data((1 << 40) + 16_384),
    ];
    assert_eq!(
        places.map(|place| seek(&file, place)),
        [Ok(5), Ok(1 << 40), Ok((1 << 40) + 4096), Ok((1 << 40) + 8192), Err(Errno::NXIO)]
    );
    assert_eq!((file.metadata().unwrap().len(), file.metadata().unwrap().blocks()), (1 << 41, 14));

    let mapped = read_write(&pool, "a/mapped");
    mapped.set_len(1 << 20).unwrap();
    let mut mapping = Mapping::new(&mapped, true);
    mapping.bytes()[500_000] = 1;
    assert!(
        seek(&mapped, SeekFrom::Data(0)).is_ok_and(|data| data <= 500_000),
        "a copy would leave out what is still mapped"
    );
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn rename_flags_xattrs_and_odd_names_work() {
    let pool = Pool::new(&[]);
    let odd = pool.path("a").join(OsStr::from_bytes(b"\xff\n\x01"));
    let plain = pool.path("a/plain");
    fs::write(&odd, "odd").and(fs::create_dir(&plain)).unwrap();
    assert_eq!(renameat_with(CWD, &odd, CWD, &plain, RenameFlags::NOREPLACE), Err(Errno::EXIST));
    renameat_with(CWD, &odd, CWD, &plain, RenameFlags::EXCHANGE).unwrap();
    assert!(odd.is_dir() && fs::read(&plain).unwrap() == b"odd");

    let value = random_bytes(1, 65536);
    let mut buffer = vec![0; 65536];
    assert_eq!(setxattr(&plain, "user.k", b"", XattrFlags::REPLACE), Err(Errno::NODATA));
    setxattr(&plain, "user.k", &value, XattrFlags::CREATE).unwrap();
    assert_eq!(setxattr(&plain, "user.k", b"", XattrFlags::CREATE), Err(Errno::EXIST));
    assert_eq!(getxattr(&plain, "user.k", &mut buffer[..9]), Err(Errno::RANGE));
    assert!(getxattr(&plain, "user.k", &mut buffer[..]) == Ok(65536) && buffer == value);
    assert!(listxattr(&plain, &mut buffer[..]) == Ok(7) && buffer.starts_with(b"user.k\0"));
    assert_eq!([(); 2].map(|()| removexattr(&plain, "user.k")), [Ok(()), Err(Errno::NODATA)]);
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn nameless_files_handles_birth_times_and_many_xattrs_work() {
    let pool = Pool::new(&[]);
    let _b = pool.mount(&["b"]);
    let began = SystemTime::now();
    let file =
        File::options().read(true).write(true).custom_flags(libc::O_TMPFILE).open(pool.path("a")).unwrap();
    file.write_all_at(b"whole", 0).and_then(|()| file.sync_all()).unwrap();
    assert_eq!((file.metadata().unwrap().nlink(), pool.sh("ls -A b")), (0, String::new()));
    for number in 0..1000 {
        fsetxattr(&file, format!("user.{number}"), b"small", XattrFlags::CREATE).unwrap();
    }
    assert_eq!(fsetxattr(&file, "user.large", &[0; 2000], XattrFlags::CREATE), Err(Errno::NOSPC));
    linkat(&file, "", CWD, pool.path("a/named"), AtFlags::EMPTY_PATH).unwrap();
    drop(file);
    let named = fs::metadata(pool.path("b/named")).unwrap();
    assert!((began..named.modified().unwrap()).contains(&named.created().unwrap()));
    assert_eq!(listxattr(pool.path("b/named"), &mut vec![0; 65536][..]), Ok(8890));
    assert!(pool.sh("findmnt -no options b").contains("noatime"));

    // The handle comes from one kernel mount and is opened through another, which has never seen the file.
    let _c = pool.mount(&["c"]);
    let by_handle = "import ctypes, os
libc, handle = ctypes.CDLL(None), ctypes.create_string_buffer(b'\\x80', 136)
assert libc.name_to_handle_at(-100, b'b/named', handle, ctypes.byref(ctypes.c_int()), 0) == 0
print(os.read(libc.open_by_handle_at(os.open('c', 0), handle, 0), 9))";
    assert_eq!(pool.sh(&format!("python3 -c \"{by_handle}\"")), "b'whole'");
    fs::remove_file(pool.path("a/named")).unwrap();
    eventually("the inode is gone", || pool.sh("df --output=iused a | tail -n 1") == "1");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_directory_sets_the_striping_of_new_files() {
    let pool = Pool::new(&["--drives", "12"]);
    let drives_used =
        || pool.sh("find state/drives -path '*/shards/*' -type f | cut -d/ -f3 | sort -u | wc -l");
    pool.sh("mkdir a/narrow");
    assert_eq!(
        setxattr(pool.path("a/narrow"), "user.millrace.stripeSize", b"3Mi", XattrFlags::empty()),
        Err(Errno::INVAL)
    );
    setxattr(pool.path("a/narrow"), "user.millrace.stripeSize", b"64Ki", XattrFlags::empty()).unwrap();
    setxattr(pool.path("a/narrow"), "user.millrace.stripeCount", b"1", XattrFlags::empty()).unwrap();
    // With 1 MiB cells this would be one cell and its parity; with eight groups it would be on more drives.
    pool.sh("mkdir a/narrow/sub && head -c 1M /dev/urandom > f && dd if=f of=a/narrow/sub/f bs=1M && cmp f a/narrow/sub/f");
    assert_eq!(drives_used(), "6");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn copy_file_range_shares_blobs() {
    let pool = Pool::new(&[]);
    let bytes = random_bytes(2, 50 << 20);
    fs::write(pool.path("a/source"), &bytes).unwrap();
    let before = pool.drive_bytes();
    fs::copy(pool.path("a/source"), pool.path("a/copy")).unwrap();
    assert_eq!(pool.drive_bytes(), before);
    pool.sh("head -c 9M /dev/zero > a/marker && rm a/source a/marker");
    eventually("the collector has run", || pool.drive_bytes() <= before);
    assert!(fs::read(pool.path("a/copy")).unwrap() == bytes);
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_large_directory_lists_each_entry_once_while_it_shrinks() {
    let pool = Pool::new(&[]);
    let count = setting("DIRECTORY_ENTRIES", 10_000);
    pool.sh(&format!("mkdir a/d && cd a/d && seq {count} | xargs -P 8 -n 1000 touch"));
    let mut seen = HashSet::new();
    for entry in fs::read_dir(pool.path("a/d")).unwrap().map(Result::unwrap) {
        assert!(seen.insert(entry.file_name()));
        if seen.len() % 10 == 0 {
            fs::remove_file(entry.path()).unwrap();
        }
    }
    assert_eq!(
        (seen.len() as u64, fs::read_dir(pool.path("a/d")).unwrap().count() as u64),
        (count, count - count / 10)
    );
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn git_rsync_hard_links_and_shared_objects_work() {
    let pool = Pool::new(&[]);
    pool.sh(
        "cp -r $REPOSITORY/dataplane source && ln -s core/src source/link && ln source/core/Cargo.toml source/hard
        rsync -aH source/ a/tree && test -z \"$(rsync -aHinc source/ a/tree)\"
        git() { command git -c user.name=test -c user.email=test@example.com \"$@\"; }
        cd a/tree && git init -q && git add -A && git commit -qm first && git gc -q && cd ..
        git clone -q tree clone && git -C clone fsck && test -z \"$(git -C clone status --porcelain)\"
        echo 'int answer(void) { return 42; }' | cc -shared -xc - -o libanswer.so
        echo 'int answer(void); int main(void) { return answer() != 42; }' | cc -xc - -L. -lanswer -o ask && LD_LIBRARY_PATH=. ./ask
        echo one > step-1 && ln step-1 last && echo two > step-2 && ln -f step-2 last && rm step-2 && grep -q two last && grep -q one step-1",
    );
}
