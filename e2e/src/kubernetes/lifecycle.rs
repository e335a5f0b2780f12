//! The installation as a whole: upgrades, lost nodes, and starting over.

use super::{checkpoints::Checkpoints, volumes::claim_again, *};
use crate::shell::fails_with;

fn storage_pods() -> String {
    sh(
        "kubectl -n millrace-system get pods -l 'app.kubernetes.io/component in (storage, etcd)' -o jsonpath='{.items[*].metadata.uid}'",
    )
}

fn wait_for_templates(log_level: &str) {
    eventually("every DaemonSet has changed", || {
        let sets = get("-n millrace-system daemonsets");
        sets["items"]
            .as_array()
            .unwrap()
            .iter()
            .all(|set| set["spec"].to_string().contains(&format!("\"{log_level}\"")))
    });
}

cases! { "needs the test cluster: make test-kubernetes";

fn o5_an_upgrade_waits_for_a_lost_node_brings_its_fields_and_rolls_back_with_no_error() {
    let checkpoints = Checkpoints::start("o5", 4);
    let older = json!([{"op": "remove", "path": "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/drain"}]);
    sh(&format!("kubectl patch crd/storageclusters.storage.millrace.dev --type=json -p '{older}'"));
    let use_field = || try_sh(r#"kubectl patch msc/fast --dry-run=server --type=merge -p '{"spec": {"drain": [{"node": "x"}]}}' -o jsonpath={.spec.drain}"#);
    eventually("the field is unknown", || use_field() == Ok(String::new()));

    sh("cluster kill-node 1; kubectl wait --for=condition=Ready=Unknown --timeout=240s node/node-1");
    checkpoints.expect_progress();
    eventually("status tells the truth", || {
        let status = &get("msc/fast")["status"];
        [&status["health"], &status["drives"], &status["canLose"], &status["troubledDrives"][0]["state"]] == ["Degraded", "3/4", "0 nodes", "Away"]
    });
    let before = storage_pods();
    sh("helm upgrade millrace charts/millrace -n millrace-system --reuse-values --set 'logLevel=info\\,h2=warn'");
    wait_for_templates("info,h2=warn");
    expect_condition("msc/fast", "outdated, and wait while node-1 has a drive that is down");
    assert_ne!(must(use_field()), "");
    checkpoints.expect_progress();
    assert_eq!(storage_pods(), before);

    sh("kubectl -n millrace-system scale deployment/millrace-operator --replicas=0; cluster start-node 1");
    checkpoints.expect_progress();
    sh("kubectl -n millrace-system scale deployment/millrace-operator --replicas=2");
    timed("O5, a rollout", wait_for_health);
    assert!(storage_pods().split(' ').all(|uid| !before.contains(uid)));
    sh("helm rollback millrace -n millrace-system");
    wait_for_templates("info");
    wait_for_health();
    checkpoints.expect_whole();
}

fn o6_a_second_drain_waits_until_the_first_node_is_back_and_repaired() {
    let checkpoints = Checkpoints::start("o6", 1);
    let drain = |node: u32, seconds: u32| try_sh(&format!("kubectl drain node-{node} --ignore-daemonsets --delete-emptydir-data --timeout={seconds}s"));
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

fn keys_rotate_with_no_error() {
    let checkpoints = Checkpoints::start("rotation", 2);
    let keys = || ["ca.crt", "cluster.key"].map(|file| sh(&format!("kubectl -n millrace-system get secret/millrace-fast-keys -o go-template='{{{{index .data \"{file}\" | base64decode}}}}'")));
    let before = keys();
    edit_spec(json!({"keyGeneration": 1}));
    timed("a rotation of keys", || {
        eventually("the new keys are in use", || !keys()[1].starts_with(&before[1]));
        eventually("the old keys are gone", || keys().iter().zip(&before).all(|(now, old)| !now.contains(old)));
        wait_until("UpToDate");
    });
    wait_for_health();
    checkpoints.expect_whole();
}

fn deleted_keys_are_replaced() {
    let authority = || get("-n millrace-system secret/millrace-fast-keys")["data"]["ca.crt"].clone();
    let digest = || get("-n millrace-system daemonset/millrace-fast-storage-nvme")["spec"]["template"]["metadata"]["annotations"].clone();
    let before = (authority(), digest());
    sh("kubectl -n millrace-system delete secret/millrace-fast-keys");
    eventually("there are new keys", || ![&before.0, &Value::Null].contains(&&authority()) && digest() != before.1);
    wait_for_health();
    Checkpoints::start("keys", 2).expect_progress();
}

fn o3_uninstalling_everything_erases_nothing_and_erasing_needs_the_pools_id() {
    let here = Namespace::new("reinstall");
    here.apply(&claim("v", "fast", "1Gi"));
    here.start(&pod("writer", 1, "v"));
    let digest = here.exec("writer", "head -c 9000000 /dev/urandom | tee /v/f | sha256sum");
    let volume = here.bound("v");
    let pool = get("msc/fast")["status"]["poolId"].clone();
    here.kubectl("create secret generic keys --from-literal=AWS_ACCESS_KEY_ID=millrace --from-literal=AWS_SECRET_ACCESS_KEY=millrace-test");
    let source = json!({"s3": {"url": "s3://training/corpus", "endpoint": "http://10.200.0.1:9000", "secretName": "keys"}});
    let datasets = [dataset("same", json!({"source": source, "include": ["etc/*.py"]})), dataset("published", json!({"source": {"pvc": {"claimName": "v", "waitForWriters": false}}}))];
    for dataset in &datasets {
        here.apply(dataset);
    }
    here.kubectl("wait --for=condition=Ready --timeout=240s mds/same mds/published");
    let published = here.bound("published");
    let mut old_claim = here.get("pvc/same");
    here.kubectl("delete pod/writer");
    eventually("the imports have ended", || here.get("pods")["items"] == json!([]));
    eventually("no pod has a mount", || (1..=4).all(|node| !sh(&format!("cluster on node-{node} cat /proc/mounts")).contains("fuse.millrace")));
    sh("helm uninstall millrace -n millrace-system; kubectl delete -f charts/millrace/crds; kubectl delete namespace millrace-system --timeout=240s");

    sh("e2e/flow.sh install");
    assert_eq!(get("msc/fast")["status"]["poolId"], pool);
    claim_again(&here, &format!("fast/{volume}"));
    here.start(&pod("reader", 2, "old-checkpoints"));
    assert_eq!(here.exec("reader", "sha256sum < /v/f"), digest);

    let orphans = || monitoring::plugin("datasets").as_array().unwrap().iter().filter(|it| it["revision"].is_string() && it["lastObject"].as_str().is_some_and(|name| name.starts_with("reinstall/"))).count();
    assert_eq!(orphans(), 2);
    // As a backup tool restores it: with its labels, and without its owner.
    old_claim["metadata"] = json!({"name": "same", "labels": old_claim["metadata"]["labels"], "annotations": {"millrace.dev/plan": "old"}});
    eventually("the earlier claim has gone", || here.get("pvc/same").is_null());
    here.apply(&old_claim);
    // Without the credentials, the name and the source are not enough.
    here.kubectl("patch secret keys -p '{\"stringData\": {\"AWS_SECRET_ACCESS_KEY\": \"wrong\"}}'");
    here.apply(&datasets[0]);
    expect_condition("-n reinstall mds/same", "cannot list");
    assert_eq!(orphans(), 2);
    here.kubectl("patch secret keys -p '{\"stringData\": {\"AWS_SECRET_ACCESS_KEY\": \"millrace-test\"}}' && kubectl -n reinstall delete pods -l app.kubernetes.io/component=import");
    here.expect_event("same", "adopted dataset-");
    here.apply(&dataset("model", json!({"source": {"pvc": {"claimName": "gone"}}})));
    sh(&format!("kubectl millrace dataset adopt {published} reinstall/model"));
    here.bound("same");
    here.start(&pod("serving", 3, "model"));
    assert_eq!((here.exec("serving", "sha256sum < /v/f"), orphans()), (digest, 0));

    here.kubectl("delete pod/reader pod/serving mds/same mds/model");
    fails_with(try_sh(r#"kubectl patch msc/fast --type=merge -p '{"spec": {"deletionPolicy": "Erase"}}'"#), "erasePoolId");
    edit_spec(json!({"deletionPolicy": "Erase", "erasePoolId": "00000000-0000-0000-0000-000000000000"}));
    expect_condition("msc/fast", "keeps the pool");
    edit_spec(json!({"erasePoolId": pool}));
    expect_condition("msc/fast", "destroys the pool");
    sh("kubectl delete msc/fast --timeout=240s");
    sh("for image in $CLUSTER_DIR/live/node-*/nvme*.img; do cmp -n $(stat -c %s $image) $image /dev/zero; done");
    assert_eq!(sh("for n in 1 2 3 4; do cluster on node-$n find /var/lib/millrace/metadata/fast /var/lib/millrace/cache/fast -type f; done"), "");
    sh("e2e/flow.sh install");
    assert!(get("msc/fast")["status"]["poolId"] != pool && shard_files() == 0);
}

fn o4_no_order_of_deletions_hangs() {
    sh("kubectl label node node-1 node-2 small=yes --overwrite");
    let spec = json!({
        "storage": [{"name": "s", "nodeSelector": {"small": "yes"}, "drives": {"directories": ["/var/lib/doomed"]}}],
        "clients": {"nodeSelector": {"kubernetes.io/hostname": "node-1"}}, "protection": {"data": 1, "parity": 1}, "network": {"port": 7600},
    });
    for (seed, name) in [(1, "o4-a"), (2, "o4-b")] {
        must(try_apply("", &api::cluster("doomed", spec.clone())));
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
        let mut objects = ["node/node-2", "-n millrace-system secret/millrace-doomed-keys", &dataset, "msc/doomed", &namespace];
        fastrand::Rng::with_seed(seed).shuffle(&mut objects);
        for object in objects {
            timed(&format!("O4, deleting {object}"), || sh(&format!("kubectl delete {object} --ignore-not-found --timeout=240s")));
        }
        sh(&format!("kubectl delete pv/{volume} --ignore-not-found --timeout=240s"));
        // A kubelet registers its node only as it starts.
        sh("cluster kill-node 2; cluster start-node 2; kubectl label node node-2 small=yes millrace.dev/storage=true");
        eventually("the cluster's objects are gone", || get("-A pods,daemonsets,pdb,secrets -l millrace.dev/cluster=doomed")["items"] == json!([]));
        wait_for_health();
    }
}

}
