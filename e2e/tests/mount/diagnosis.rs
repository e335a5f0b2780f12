//! The commands that say what a pool holds and how it is used.

use millrace_e2e::{
    pool::{Pool, Process},
    shell::{eventually, fails_with},
};
use serde_json::Value;

fn json(pool: &Pool, arguments: &str) -> Value {
    serde_json::from_str(&pool.sh(&format!("$MILLRACE {arguments} --state state -o json"))).unwrap()
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn lists_and_stripes_follow_the_pool() {
    let pool = Pool::new(&["--data-tls"]);
    let other = Pool::new(&[]);
    pool.sh("mkdir a/d; dd if=/dev/urandom of=a/d/f bs=1M count=9 iflag=fullblock status=none; $MILLRACE dataset stage --state state -f $REPOSITORY/examples/local-dataset.yaml");
    let layout = json(&pool, "stripe a/d/f");
    let sum = |field: &str| {
        layout["drives"].as_array().unwrap().iter().map(|drive| drive[field].as_u64().unwrap()).sum::<u64>()
    };
    assert_eq!(
        [sum("dataBytes"), sum("parityBytes")],
        [9 << 20, (2 * layout["stripes"].as_u64().unwrap()) << 20]
    );
    assert_eq!(json(&pool, "stripe --volume default /d/f"), layout);
    assert_eq!(json(&pool, "volumes")[0]["usedBytes"], 9 << 20);
    assert!(
        pool.sh("$MILLRACE datasets --state state").starts_with("DATASET")
            && json(&pool, "datasets")[0]["files"] != 0
    );

    assert!(pool.sh("$MILLRACE doctor --state state --kubelet-dir /absent").contains("over TCP with TLS"));

    pool.delete_drives(&[2]);
    eventually("the drive is listed as lost", || json(&pool, "drives")[2]["state"] == "Lost");
    assert!(pool.sh("$MILLRACE stripe --state state a/d/f").contains("drives/2   Down"));
    other.sh("touch a/f");
    for (arguments, expected) in [
        ("stripe a/d".into(), "only a regular file"),
        ("stripe a/absent".into(), "No such file"),
        (format!("stripe {}", other.path("a/f").display()), "on another file system"),
        ("stripe --volume absent f".into(), "there is no volume absent"),
        ("profile state".into(), "not the top folder of a running mount"),
        ("drives --cluster x".into(), "cannot be used with"),
    ] {
        fails_with(pool.try_sh(&format!("$MILLRACE {arguments} --state state")), expected);
    }
    fails_with(
        pool.try_sh("KUBECONFIG=/absent KUBERNETES_SERVICE_HOST= $MILLRACE fsck --reclaim"),
        "say where",
    );
    fails_with(
        pool.try_sh("KUBECONFIG=/absent KUBERNETES_SERVICE_HOST= $MILLRACE drives"),
        "give --state DIR",
    );
    assert_eq!(
        pool.sh("PATH=${MILLRACE%/*}:$PATH $REPOSITORY/scripts/kubectl_complete-millrace doc"),
        "doctor"
    );
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn top_profile_and_doctor_see_what_mounts_do() {
    let mut pool = Pool::new(&[]);
    let second = pool.mount(&["b"]);
    let topics = |mount: &str| {
        let advice = json(&pool, &format!("profile {mount} --window 119"))["mounts"][0]["advice"].clone();
        advice
            .as_array()
            .unwrap()
            .iter()
            .map(|advice| advice["topic"].as_str().unwrap())
            .collect::<Vec<_>>()
            .join(" ")
    };
    assert_eq!(topics("a"), "");
    pool.sh("dd if=/dev/zero of=a/checkpoint bs=1M count=70 status=none; dd if=/dev/zero of=a/log bs=100 count=1500 status=none");
    pool.sh("for n in $(seq 200); do echo $n > b/$n; done");
    assert_eq!([topics("a"), topics("b")], ["SmallRequests OneWriter", "TinyFiles OneWriter"]);
    assert_eq!(json(&pool, "profile a --window 3600")["mounts"][0]["write"]["bytes"], (70 << 20) + 150_000);

    let reader = Process(pool.command("while :; do read -r line < b/1; done").spawn().unwrap());
    eventually("the reader leads", || {
        let rows = json(&pool, "top --interval 1");
        rows[0]["pod"].as_str().unwrap().ends_with("/b")
            && rows[0]["waitingRatio"].as_f64() > Some(0.0)
            && rows[1]["requestsPerSecond"] == 0.0
    });
    drop(reader);
    assert_eq!(json(&pool, "top --interval 1 --by volume").as_array().unwrap().len(), 1);
    let findings = pool.sh("$MILLRACE doctor --state state --kubelet-dir /absent");
    assert!(
        findings.contains("1 of 1 storage addresses answer") && findings.contains("over TCP, MTU"),
        "{findings}"
    );

    pool.kill();
    fails_with(pool.try_sh("$MILLRACE doctor --state state"), "the pool is not running");
    fails_with(pool.try_sh("$MILLRACE volumes --state state"), "the pool is not running");
    let _waiter = Process(pool.command("exec stat b/absent 2>/dev/null").spawn().unwrap());
    eventually("the unanswered request shows", || second.metric(&["mount_oldest_request_seconds"]) >= 2);
    drop(second);
}

#[test]
#[ignore = "needs root and FUSE: make test-mount"]
fn every_request_and_every_round_trip_is_counted() {
    let pool = Pool::new(&[]);
    let mount = pool.mount(&["b"]);
    let requests = |operation: &str| mount.metric(&["fuse_requests", &format!("\"{operation}\"")]);
    let trips = |kind: &str| mount.metric(&["client_round_trips", &format!("\"{kind}\"")]);

    pool.sh("mkdir b/one b/two b/three; ! test -e b/absent");
    assert_eq!([requests("create"), trips("mutation")], [3, 3]);
    assert!(trips("query") > 0 && trips("session") > 0);

    // This one is refused at once, on the thread that read it.
    let before = requests("getxattr");
    for _ in 0..5 {
        rustix::fs::getxattr(pool.path("b/one"), "security.absent", &mut [0; 8]).unwrap_err();
    }
    assert_eq!(requests("getxattr") - before, 5);
}
