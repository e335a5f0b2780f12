//! What `millrace profile` makes of real work on real mounts.

use std::{
    ffi::OsStr,
    fs::{self, File},
    os::unix::{
        ffi::OsStrExt,
        fs::{FileExt, OpenOptionsExt},
    },
};

use millrace_e2e::{
    pool::Pool,
    shell::{eventually, fails_with},
};
use serde_json::{Value, json};

pub fn profile(pool: &Pool, arguments: &str) -> Value {
    let report = pool.sh(&format!("$MILLRACE profile {arguments} --state state -o json"));
    serde_json::from_str::<Value>(&report).unwrap()["mounts"][0].take()
}

fn topics(profile: &Value) -> Vec<&str> {
    profile["advice"].as_array().unwrap().iter().map(|advice| advice["topic"].as_str().unwrap()).collect()
}

pub fn calls<'a>(profile: &'a Value, kind: &str) -> &'a Value {
    profile["calls"].as_array().unwrap().iter().find(|calls| calls["kind"] == kind).unwrap()
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn stats_show_by_kind_and_by_folder_until_they_leave_the_window() {
    let pool = Pool::new(&[]);
    fs::create_dir_all(pool.path("a/draft/deep")).unwrap();
    let folder = pool.path("a/runs").join(OsStr::from_bytes(b"a\n\x1b[2J\xff"));
    fs::create_dir(pool.path("a/runs")).unwrap();
    fs::rename(pool.path("a/draft"), &folder).unwrap();
    // Each name is new, so no cache in the kernel can answer for it.
    for number in 0..2500 {
        assert!(!folder.join(format!("deep/{number}")).exists());
    }

    let seen = profile(&pool, "a --window 119");
    let lookups = calls(&seen, "lookup");
    assert!(
        lookups["requests"].as_u64() >= Some(2500) && seen["missingNames"].as_u64() >= Some(2500),
        "{seen}"
    );
    assert!(
        lookups["meanSeconds"].as_f64() > Some(0.0) && lookups["p99Seconds"].as_f64() > Some(0.0),
        "{seen}"
    );
    assert_eq!([&calls(&seen, "create")["requests"], &calls(&seen, "create")["cacheHits"]], [3, 0]);
    let path = r"/runs/a\n\u{1b}[2J\xff/deep";
    assert_eq!(seen["folders"][0]["path"], path, "{seen}");
    assert_eq!(topics(&seen), ["ManyStats"]);

    let text = pool.sh("$MILLRACE profile a --state state --window 119");
    assert!(text.contains(path) && !text.contains('\x1b'), "{text}");
    assert_eq!(pool.local.as_ref().unwrap().metric(&["deep"]), 0, "no metric names a folder");

    eventually("the lookups leave the window", || profile(&pool, "a --window 1")["missingNames"] == 0);
    assert_eq!(profile(&pool, "a --window 3600")["missingNames"], seen["missingNames"]);
    for window in [0, 3601] {
        fails_with(pool.try_sh(&format!("$MILLRACE profile a --state state --window {window}")), "1..=3600");
    }
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn a_cache_hit_is_a_request_that_made_no_round_trip() {
    let pool = Pool::new(&[]);
    // The files are too large for their maps to come with a lookup or a listing, so each first open makes a trip.
    pool.sh("mkdir a/d; for n in {1..20}; do echo > a/d/$n; truncate -s 1G a/d/$n; done");
    let mount = pool.mount(&["b"]);
    let queries = || mount.metric(&["client_round_trips", "\"query\""]);
    for _ in 0..10 {
        for entry in fs::read_dir(pool.path("b/d")).unwrap() {
            File::open(entry.unwrap().path()).unwrap();
        }
    }

    let seen = profile(&pool, "b");
    let misses = seen["metadataRequests"].as_u64().unwrap() - seen["cacheHits"].as_u64().unwrap();
    assert!(seen["cacheHits"].as_u64() > Some(0) && (1..=queries()).contains(&misses), "{seen}");
    let opens = calls(&seen, "open");
    assert!(opens["requests"] == 200 && opens["cacheHits"].as_u64() <= Some(180), "{seen}");
    assert_eq!(seen["folders"][0]["path"], "/d");
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn each_kind_of_work_gets_its_own_advice() {
    let pool = Pool::new(&[]);
    pool.sh("mkdir a/{site,lib,images,out}; dd if=/dev/zero of=a/records bs=1M count=16 status=none");
    // A folder that is read just after it was filled counts as contended, for as long as its writer is mounted.
    let writer = pool.mount(&["writer"]);
    for number in 0..210 {
        fs::write(pool.path(&format!("writer/images/{number}.jpg")), "image").unwrap();
    }
    assert_eq!(topics(&profile(&pool, "writer --window 119")), ["TinyFiles"]);
    pool.sh("for n in {1..110}; do echo pass > writer/lib/$n.py; done");
    writer.process.terminate();

    // Each mount is new, since what counts as many grows with a mount's age.
    let advice = |name: &str| topics(&profile(&pool, &format!("{name} --window 119"))).join(" ");
    for (script, expected) in [
        ("for n in {1..110}; do echo pass > m/site/$n.py; done", "Environment"),
        ("cat m/lib/*.py", "Environment"),
        ("cat m/images/*", "SmallSamples"),
        ("for n in {1..110}; do echo $n >> m/log; done", "AppendLoop"),
    ] {
        let mount = pool.mount(&["m"]);
        pool.sh(script);
        assert_eq!(advice("m"), expected, "{script}");
        mount.process.terminate();
    }

    #[repr(align(4096))]
    struct Page([u8; 4096]);
    let _mounts = ["random", "one", "two"].map(|name| pool.mount(&[name]));
    let records =
        File::options().read(true).custom_flags(libc::O_DIRECT).open(pool.path("random/records")).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..1100 {
        records.read_exact_at(&mut Page([0; 4096]).0, 4096 * random.u64(..4096)).unwrap();
    }
    assert_eq!(advice("random"), "RandomReads");

    pool.sh("for n in {1..110}; do : > one/out/one-$n; : > two/out/two-$n; done");
    assert_eq!(["one", "two"].map(advice), ["ContendedFolder"; 2]);
    let folder = &profile(&pool, "one --window 3600")["folders"][0];
    assert_eq!(json!([folder["path"], folder["changes"]]), json!(["/out", 110]));
}
