//! The installation as a whole: upgrades, lost nodes, and starting over.

use super::{volumes::claim_again, *};

/// Saves and verifies checkpoints without pause, keeping one descriptor open throughout.
const LOOP: &str = "exec 3>>/v/log; n=0; while :; do n=$((n + 1))
    head -c 6000000 /dev/urandom > /tmp/c; cp /tmp/c /v/c$((n % 3)); cmp /tmp/c /v/c$((n % 3)); echo $n >&3; sleep 0.5; done";

fn start_loop(here: &Namespace, node: u32) -> impl Fn() {
    here.apply(&claim("v", "fast", "1Gi"));
    let mut pod = pod("loop", node, "v");
    pod["spec"]["containers"][0]["command"] = json!(["sh", "-ec", LOOP]);
    pod["spec"]["restartPolicy"] = "Never".into();
    here.start(&pod);
    let rounds = || {
        assert_eq!(here.get("pod/loop")["status"]["phase"], "Running", "{}", here.kubectl("logs loop"));
        here.exec("loop", "touch /v/log; awk '$1 != NR { exit 1 } END { print NR }' /v/log")
            .parse::<u32>()
            .unwrap()
    };
    move || {
        let before = rounds();
        eventually("the loop goes on", || rounds() > before + 2);
    }
}

cases! { "needs the test cluster: make test-kubernetes";

fn an_upgrade_that_restarts_every_pod_causes_no_error() {
    let here = Namespace::new("upgrade");
    let expect_progress = start_loop(&here, 1);
    sh("helm upgrade millrace charts/millrace -n millrace-system --reuse-values --set 'logLevel=info\\,h2=warn'");
    eventually("every DaemonSet has changed", || {
        get("-n millrace-system daemonsets")["items"].as_array().unwrap().iter().all(|set| set["spec"].to_string().contains("h2=warn"))
    });
    wait_for_health();
    expect_progress();
}

fn deleted_keys_are_replaced() {
    let here = Namespace::new("keys");
    let authority = || get("-n millrace-system secret/millrace-fast-keys")["data"]["ca.crt"].clone();
    let digest = || get("-n millrace-system daemonset/millrace-fast-storage-nvme")["spec"]["template"]["metadata"]["annotations"].clone();
    let before = (authority(), digest());
    sh("kubectl -n millrace-system delete secret/millrace-fast-keys");
    eventually("there are new keys", || ![&before.0, &Value::Null].contains(&&authority()) && digest() != before.1);
    wait_for_health();
    start_loop(&here, 2)();
}

fn training_goes_on_without_a_node_and_without_the_operator() {
    let here = Namespace::new("outage");
    let expect_progress = start_loop(&here, 4);
    sh("cluster kill-node 1");
    expect_progress();
    eventually("status tells the truth", || {
        let status = &get("msc/fast")["status"];
        [&status["health"], &status["drives"], &status["canLose"]] == ["Degraded", "3/4", "0 nodes"]
    });
    sh("kubectl -n millrace-system scale deployment/millrace-operator --replicas=0; cluster start-node 1");
    expect_progress();
    sh("kubectl -n millrace-system scale deployment/millrace-operator --replicas=2");
    wait_for_health();
}

fn uninstalling_everything_erases_nothing() {
    let here = Namespace::new("reinstall");
    here.apply(&claim("v", "fast", "1Gi"));
    here.start(&pod("writer", 1, "v"));
    let digest = here.exec("writer", "head -c 9000000 /dev/urandom | tee /v/f | sha256sum");
    let (volume, pool) = (here.bound("v"), get("msc/fast")["status"]["poolId"].clone());
    here.kubectl("delete pod/writer");
    eventually("no pod has a mount", || (1..=4).all(|node| !sh(&format!("cluster on node-{node} cat /proc/mounts")).contains("fuse.millrace")));
    sh("helm uninstall millrace -n millrace-system; kubectl delete -f charts/millrace/crds; kubectl delete namespace millrace-system --timeout=240s");

    sh("e2e/flow.sh install");
    assert_eq!(get("msc/fast")["status"]["poolId"], pool);
    claim_again(&here, &format!("fast/{volume}"));
    here.start(&pod("reader", 2, "old-checkpoints"));
    assert_eq!(here.exec("reader", "sha256sum < /v/f"), digest);
}

}
