//! Deletions in any order, and one drain after another.

use millrace_e2e::{
    cluster::{
        Checkpoints, Namespace, claim, dataset, expect_condition, get, pod, sh, storage_cluster, try_apply,
        try_sh, wait_for_health, wait_until,
    },
    shell::{eventually, fails_with, must, timed},
};
use serde_json::json;

#[test]
#[ignore = "needs the test cluster: make test-long"]
fn no_order_of_deletions_hangs() {
    sh("kubectl label node node-1 node-2 small=yes --overwrite");
    let spec = json!({
        "storage": [{"name": "s", "nodeSelector": {"small": "yes"}, "drives": {"directories": ["/var/lib/doomed"]}}],
        "clients": {"nodeSelector": {"kubernetes.io/hostname": "node-1"}}, "protection": {"data": 1, "parity": 1}, "network": {"port": 7600},
    });
    for (seed, name) in [(1, "o4-a"), (2, "o4-b")] {
        must(try_apply("", &storage_cluster("doomed", spec.clone())));
        let here = Namespace::new(name);
        here.kubectl("create secret generic keys --from-literal=AWS_ACCESS_KEY_ID=millrace --from-literal=AWS_SECRET_ACCESS_KEY=millrace-test");
        let source = json!({"s3": {"url": "s3://training/corpus", "endpoint": "http://10.200.0.1:9000", "secretName": "keys"}});
        here.apply(&dataset("d", json!({"cluster": "doomed", "source": source, "include": ["etc/*.py"]})));
        here.apply(&claim("v", "doomed", "1Gi"));
        here.apply(&pod("reader", 1, "d"));
        here.start(&pod("writer", 1, "v"));
        here.kubectl("wait --for=condition=Ready --timeout=240s pod/reader");
        let volume = here.bound("v");

        let dataset = format!("-n {name} mds/d");
        let namespace = format!("namespace/{name}");
        let mut objects = [
            "node/node-2",
            "-n millrace-system secret/millrace-doomed-keys",
            &dataset,
            "msc/doomed",
            &namespace,
        ];
        fastrand::Rng::with_seed(seed).shuffle(&mut objects);
        for object in objects {
            timed(&format!("deleting {object}"), || {
                sh(&format!("kubectl delete {object} --ignore-not-found --timeout=240s"))
            });
        }
        sh(&format!("kubectl delete pv/{volume} --ignore-not-found --timeout=240s"));
        // A kubelet registers its node only as it starts.
        sh(
            "cluster kill-node 2; cluster start-node 2; kubectl label node node-2 small=yes millrace.dev/storage=true",
        );
        eventually("the cluster's objects are gone", || {
            get("-A pods,daemonsets,pdb,secrets -l millrace.dev/cluster=doomed")["items"] == json!([])
        });
        wait_for_health();
    }
}

#[test]
#[ignore = "needs the test cluster: make test-long"]
fn the_second_of_two_drains_waits_until_the_first_node_is_back_and_repaired() {
    let checkpoints = Checkpoints::start("o6", 1);
    let drain = |node: u32, seconds: u32| {
        try_sh(&format!(
            "kubectl drain node-{node} --ignore-daemonsets --delete-emptydir-data --timeout={seconds}s"
        ))
    };
    wait_until("DrainAllowed");
    must(drain(3, 200));
    fails_with(drain(4, 3), "disruption budget");
    expect_condition("msc/fast", "waits while node-3 has been drained");
    sh("cluster kill-node 3; kubectl uncordon node-3");
    expect_condition("msc/fast", "waits while node-3 has a drive that is down");
    fails_with(drain(4, 3), "disruption budget");
    checkpoints.expect_progress();
    sh("cluster start-node 3");
    must(drain(4, 200));
    assert_eq!(get("msc/fast")["status"]["health"], "Healthy");
    sh("kubectl uncordon node-4");
    wait_until("DrainAllowed");
    wait_for_health();
    checkpoints.expect_whole();
}
