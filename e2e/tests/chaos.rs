//! `make chaos`: one fault after another, while checkpoints are saved and verified on node 4.
#![cfg(test)]

use std::time::{Duration, Instant};

use millrace_e2e::{
    cluster::{
        Bucket, Checkpoints, administer, crash, edit_spec, etcd_members, get, pod, sh, signal, try_sh,
        wait_for_health, wait_until,
    },
    shell::{eventually, must},
};
use serde_json::{Value, json};

fn setting(name: &str) -> Option<u64> {
    std::env::var(name).ok().map(|text| text.parse().unwrap_or_else(|_| panic!("{name} must be a number")))
}

/// Node 4 keeps its power, and its client daemon is only ever restarted: writes that were still in a dead
/// client's memory are rightly reported as lost.
fn strike(fault: u32, rng: &mut fastrand::Rng) {
    let any = rng.u32(1..=4);
    let other = rng.u32(1..=3);
    let member = rng.choice(etcd_members()).unwrap();
    let seconds = rng.u32(5..45);
    let say = |what: String| println!("{} {what}", sh("date +%T"));
    let run = |script: String| {
        say(script.clone());
        sh(&script);
    };
    let on_node_4 = "kubectl -n millrace-system delete pod --field-selector spec.nodeName=node-4 -l app.kubernetes.io/component";
    match fault {
        0 => run(format!("cluster kill-node {other}; sleep {seconds}; cluster start-node {other}")),
        1 => run(format!("cluster cut-node {other}; sleep {seconds}; cluster heal-node {other}")),
        2 => run(format!("cluster cut-node 4; sleep {}; cluster heal-node 4", seconds / 2)),
        3 => run(format!("cluster kill-node {other}; (cd $CLUSTER_DIR/live/node-{other}; truncate -r nvme0n1.img blank; mv blank nvme0n1.img); cluster start-node {other}")),
        4 => run(format!("{on_node_4}=client")),
        5 => run("kubectl -n millrace-system delete pod --grace-period=0 --force -l app.kubernetes.io/component=operator".into()),
        6..=8 => {
            let (node, role) = [(any, "storage"), (member, "etcd"), (4, "csi")][fault as usize - 6];
            say(format!("kill {role} on node {node}"));
            crash(node, role);
        }
        _ => {
            let (node, role) = if fault == 9 { (any, "storage") } else { (member, "etcd") };
            say(format!("pause {role} on node {node} for {seconds} s"));
            signal(node, role, "STOP");
            std::thread::sleep(Duration::from_secs(seconds.into()));
            // The operator may have replaced it meanwhile.
            let _ = try_sh(&format!("cluster on node-{node} sh -c 'kill -CONT $(pgrep -f \"^(millrace )?{role} \")'"));
        }
    }
}

#[test]
#[ignore = "needs the test cluster: make chaos"]
fn a_cache_that_fills_the_kubelets_disk_gets_no_pod_evicted() {
    let reboot = |settings: &str| {
        sh(&format!("cluster kill-node 4; {settings} cluster start-node 4"));
        wait_for_health();
    };
    let move_caches = |cache: Value| {
        let clients =
            || get("-n millrace-system pods -l app.kubernetes.io/component=client")["items"].to_string();
        edit_spec(json!({"clients": {"cache": cache}}));
        eventually("the caches have moved", || {
            clients().matches("/var/lib/kubelet/cache").count().min(4) == if cache.is_null() { 0 } else { 4 }
        });
        wait_until("UpToDate");
    };
    reboot("KUBELET_DISK=100M");
    move_caches(json!({"directory": "/var/lib/kubelet/cache"}));
    let bucket = Bucket::new("eviction");
    let digest = bucket.edit("head -c 120M /dev/urandom | split -b 1M");
    bucket.apply(json!({}));
    bucket.here.start(&pod("trainer", 4, "d"));
    assert_eq!(bucket.here.digest("trainer"), digest);

    let ask_kubelet = |path: &str| {
        serde_json::from_str::<Value>(&sh(&format!("kubectl get --raw /api/v1/nodes/node-4/proxy/{path}")))
            .unwrap()
    };
    assert_eq!(ask_kubelet("configz")["kubeletconfig"]["evictionHard"]["nodefs.available"], "15%");
    eventually("the kubelet sees its disk fill", || {
        ask_kubelet("stats/summary")["node"]["fs"]["availableBytes"]
            .as_u64()
            .is_some_and(|free| free < 25 << 20)
    });
    // It decides every ten seconds.
    std::thread::sleep(Duration::from_secs(25));
    sh("kubectl wait --for=condition=DiskPressure=false --timeout=0 node/node-4");
    assert_eq!(bucket.here.digest("trainer"), digest);
    drop(bucket);
    move_caches(Value::Null);
    reboot("");
}

#[test]
#[ignore = "needs the test cluster: make chaos"]
fn no_fault_within_tolerance_causes_an_error_or_a_wrong_byte() {
    let seed = setting("CHAOS_SEED").unwrap_or(fastrand::u64(..1_000_000));
    let minutes = setting("CHAOS_MINUTES").unwrap_or(20);
    println!("CHAOS_SEED={seed}");
    // Short enough that some of the faults lead to a rebuild and a new etcd member.
    edit_spec(json!({"repair": {"rebuildDelay": "20s", "scrubInterval": "2m"}}));
    wait_until("UpToDate");
    wait_for_health();
    let checkpoints = Checkpoints::start("chaos", 4);
    let began = Instant::now();
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut deck = Vec::new();
    let mut faults = 0;
    while began.elapsed() < Duration::from_mins(minutes) {
        if deck.is_empty() {
            deck = (0..11).collect();
            rng.shuffle(&mut deck);
        }
        strike(deck.pop().unwrap(), &mut rng);
        checkpoints.expect_progress();
        wait_for_health();
        wait_until("DrainAllowed");
        faults += 1;
    }
    checkpoints.expect_whole();
    println!("{}", must(administer(4, "fsck")));
    println!(
        "measured: {faults} faults and {} verified checkpoints in {:.0?}",
        checkpoints.verified(),
        began.elapsed()
    );
}
