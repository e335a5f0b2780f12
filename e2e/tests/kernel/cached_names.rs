//! The kernel keeps names and attributes however many mounts there are, and they are never stale. The clients are at
//! `a` and `b`.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    sync::Barrier,
};

use millrace_e2e::{
    mounts::{on_both, pair},
    pool::{Mount, Pool},
    shell::eventually,
};

const LOOKS: u64 = 50;

fn name_requests(mount: &Mount) -> u64 {
    mount.metric(&["fuse_requests", "\"lookup\""]) + mount.metric(&["fuse_requests", "\"getattr\""])
}

/// Returns once the kernel answers most looks at these paths by itself.
fn await_caching(pool: &Pool, mount: &Mount, paths: &[&str]) {
    eventually("the kernel has the answers", || {
        let before = name_requests(mount);
        for _ in 0..LOOKS {
            for path in paths {
                let _ = fs::symlink_metadata(pool.path(path));
            }
        }
        let is_cached = name_requests(mount) - before < LOOKS / 2;
        // Reading the metrics takes a while, so the answers are renewed after it.
        for path in [paths; 3].concat() {
            let _ = fs::symlink_metadata(pool.path(path));
        }
        is_cached
    });
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn cached_names_and_attributes_give_way_to_every_change_by_another_mount() {
    let (b, pool) = pair(&[]);
    let a = |case: usize, name: &str| pool.path(&format!("a/{case}/{name}"));
    let names = ["", "file", "other", "new", "folder", "folder/inner"];
    type Change<'a> = &'a dyn Fn(usize) -> std::io::Result<()>;
    let changes: [Change; 9] = [
        &|case| fs::write(a(case, "new"), ""),
        &|case| fs::create_dir(a(case, "new")),
        &|case| fs::hard_link(a(case, "file"), a(case, "new")),
        &|case| fs::remove_file(a(case, "file")),
        &|case| fs::rename(a(case, "file"), a(case, "other")),
        &|case| fs::rename(a(case, "folder"), a(case, "new")),
        &|case| fs::remove_dir(a(case, "folder/inner")),
        &|case| fs::set_permissions(a(case, "file"), PermissionsExt::from_mode(0o600)),
        &|case| fs::write(a(case, "file"), "longer"),
    ];
    for case in 0..changes.len() {
        fs::create_dir_all(a(case, "folder/inner")).unwrap();
        fs::write(a(case, "file"), "one").unwrap();
        fs::write(a(case, "other"), "").unwrap();
    }

    for (case, change) in changes.iter().enumerate() {
        let look = |side: &str| {
            names.map(|name| {
                let found = fs::symlink_metadata(pool.path(&format!("{side}/{case}/{name}"))).ok()?;
                Some((
                    found.ino(),
                    found.mode(),
                    found.nlink(),
                    found.len(),
                    found.ctime(),
                    found.ctime_nsec(),
                ))
            })
        };
        let paths = names.map(|name| format!("b/{case}/{name}"));
        await_caching(&pool, &b, &paths.each_ref().map(String::as_str));
        let before = look("b");
        change(case).unwrap();
        let after = look("b");
        assert_ne!(after, before, "change {case}");
        assert_eq!(after, look("a"), "change {case}");
    }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_name_that_the_kernel_has_moved_into_a_contended_folder_is_recalled() {
    let (b, pool) = pair(&[]);
    pool.sh("mkdir b/mine b/shared; touch b/mine/f");
    await_caching(&pool, &b, &["b/mine/f"]);
    fs::write(pool.path("a/shared/busy"), "").unwrap();
    fs::rename(pool.path("b/mine/f"), pool.path("b/shared/f")).unwrap();
    fs::remove_file(pool.path("a/shared/f")).unwrap();
    assert!(!pool.path("b/shared/f").exists());
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn two_kernels_that_recall_names_of_one_folder_from_each_other_both_finish() {
    let (b, pool) = pair(&[]);
    pool.sh("mkdir a/d; touch a/d/a a/d/b");
    await_caching(&pool, &b, &["b/d/a", "b/d/b", "a/d/a", "a/d/b"]);
    let start = Barrier::new(2);
    on_both(|side| {
        start.wait();
        fs::remove_file(pool.path(&format!("{side}/d/{side}"))).unwrap();
    });
    for path in ["a/d/a", "a/d/b", "b/d/a", "b/d/b"] {
        assert!(!pool.path(path).exists(), "{path}");
    }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_change_that_is_refused_unmounts_nothing_on_another_mount() {
    let (b, pool) = pair(&[]);
    pool.sh("mkdir -p a/d/secrets; mount -t tmpfs none b/d/secrets; touch b/d/secrets/key");
    await_caching(&pool, &b, &["b/d/secrets/key"]);
    assert!(fs::remove_dir(pool.path("a/d")).is_err());
    fs::write(pool.path("a/d/beside"), "").unwrap();
    assert!(pool.path("b/d/secrets/key").exists());
    pool.sh("umount b/d/secrets");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_folder_that_another_mount_has_moved_can_be_moved_on_or_back() {
    let (_b, pool) = pair(&[]);
    for (case, destination) in ["third", "first"].into_iter().enumerate() {
        let path = |side: &str, name: &str| pool.path(&format!("{side}/{case}/{name}"));
        for folder in ["first/old/inner", "second", "third"] {
            fs::create_dir_all(path("b", folder)).unwrap();
        }
        fs::metadata(path("a", "first/old/inner")).unwrap();
        fs::rename(path("b", "first/old"), path("b", "second/moved")).unwrap();
        fs::rename(path("a", "second/moved"), path("a", destination).join("last")).unwrap();
        assert!(path("b", destination).join("last/inner").is_dir());
    }
}
