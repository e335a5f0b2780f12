//! What the command line does with mistakes.

use millrace_e2e::{pool::Pool, shell::fails_with};

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn mistakes_are_named_and_lose_nothing() {
    let mut pool = Pool::unstarted();
    let refused = |pool: &Pool, arguments: &str, expected| {
        fails_with(pool.try_sh(&format!("timeout 60 $MILLRACE {arguments}")), expected)
    };
    refused(&pool, "status --state state", "holds no pool");
    refused(&pool, "mount --state state b", "holds no pool");
    refused(&pool, "local --state state --mount a --drives 5", "needs 6 drives");
    refused(&pool, "local --state state --mount a --protection raid6", "such as 4+2");
    refused(&pool, "local --state a/state --mount a", "would hide");
    refused(&pool, "local --state state --mount /dev/null", "cannot mount on /dev/null: it is not a folder");

    pool.start(&["--drives", "3", "--protection", "2+1"]);
    pool.sh("echo kept > a/f");
    refused(&pool, "local --state state --mount b", "already running");
    refused(&pool, "mount --state state a", "another Millrace process");
    refused(&pool, "mount --state state b --transport RDMA", "cannot reach the drives");
    pool.stop();
    assert_eq!(pool.status()["health"], "Unavailable");
    refused(&pool, "mount --state state b", "not running");
    refused(&pool, "local --state state --mount a --drives 2", "--drives 3");
    pool.sh("mv state/metadata.redb state/pool.json .");
    refused(&pool, "local --state state --mount a", "they are untouched");
    pool.sh("mv metadata.redb state");
    refused(&pool, "local --state state --mount a", "pool.json is missing");
    pool.sh("mv pool.json state");

    pool.start(&[]);
    let _other = pool.mount(&["b", "--volume", "other"]);
    assert_eq!(pool.sh("cat a/f; ls -A b"), "kept");
    let status = pool.status();
    assert_eq!(
        (&status["health"], &status["volumes"][1]["name"], &status["capacity"]["usedBytes"]),
        (&"Healthy".into(), &"other".into(), &5.into())
    );
}
