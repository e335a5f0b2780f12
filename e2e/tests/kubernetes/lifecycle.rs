//! The installation as a whole: upgrades, lost nodes, and starting over.

use millrace_core::clock::{date, unix_seconds};
use millrace_e2e::{
    cluster::{
        Checkpoints, Namespace, administer, claim, claim_again, dataset, edit_spec, expect_condition, get,
        kubectl_millrace, pod, resource, sh, shard_files, try_sh, wait_for_health, wait_until,
    },
    shell::{eventually, fails_with, must, timed},
};
use serde_json::{Value, json};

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

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn upgrading_waits_for_a_lost_node_brings_its_fields_and_rolls_back_with_no_error() {
    let checkpoints = Checkpoints::start("o5", 4);
    let older = json!([{"op": "remove", "path": "/spec/versions/0/schema/openAPIV3Schema/properties/spec/properties/drain"}]);
    sh(&format!("kubectl patch crd/storageclusters.storage.millrace.dev --type=json -p '{older}'"));
    let use_field = || {
        try_sh(
            r#"kubectl patch msc/fast --dry-run=server --type=merge -p '{"spec": {"drain": [{"node": "x"}]}}' -o jsonpath={.spec.drain}"#,
        )
    };
    eventually("the field is unknown", || use_field() == Ok(String::new()));

    sh("cluster kill-node 1");
    eventually("the pool has noticed", || {
        administer(4, "status").is_ok_and(|status| status.contains("Away"))
    });
    // Kubernetes takes longer to notice, so the plugin asks the dead node's pod first.
    assert_eq!(kubectl_millrace("status")["health"], "Degraded");
    fails_with(try_sh("kubectl-millrace volume snapshot absent copy"), "no volume");
    sh("kubectl wait --for=condition=Ready=Unknown --timeout=240s node/node-1");
    checkpoints.expect_progress();
    eventually("status tells the truth", || {
        let status = &get("msc/fast")["status"];
        [&status["health"], &status["drives"], &status["canLose"], &status["troubledDrives"][0]["state"]]
            == ["Degraded", "3/4", "0 nodes", "Away"]
    });
    let before = storage_pods();
    sh(
        "helm upgrade millrace charts/millrace -n millrace-system --reuse-values --set 'logLevel=info\\,h2=warn'",
    );
    wait_for_templates("info,h2=warn");
    expect_condition("msc/fast", "outdated, and wait while node-1 has a drive that is down");
    assert_ne!(must(use_field()), "");
    checkpoints.expect_progress();
    assert_eq!(storage_pods(), before);

    sh("kubectl -n millrace-system scale deployment/millrace-operator --replicas=0; cluster start-node 1");
    checkpoints.expect_progress();
    sh("kubectl -n millrace-system scale deployment/millrace-operator --replicas=2");
    timed("a rollout", wait_for_health);
    assert!(storage_pods().split(' ').all(|uid| !before.contains(uid)));
    sh("helm rollback millrace -n millrace-system");
    wait_for_templates("info");
    wait_for_health();
    checkpoints.expect_whole();
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn keys_rotate_with_no_error() {
    let checkpoints = Checkpoints::start("rotation", 2);
    let keys = || {
        ["ca.crt", "cluster.key"].map(|file| sh(&format!("kubectl -n millrace-system get secret/millrace-fast-keys -o go-template='{{{{index .data \"{file}\" | base64decode}}}}'")))
    };
    let before = keys();
    edit_spec(json!({"keyGeneration": 1}));
    timed("a rotation of keys", || {
        eventually("the new keys are in use", || !keys()[1].starts_with(&before[1]));
        eventually("the old keys are gone", || {
            keys().iter().zip(&before).all(|(now, old)| !now.contains(old))
        });
        wait_until("UpToDate");
    });
    wait_for_health();
    checkpoints.expect_whole();
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn deleted_keys_are_replaced() {
    let authority = || get("-n millrace-system secret/millrace-fast-keys")["data"]["ca.crt"].clone();
    let digest = || {
        get("-n millrace-system daemonset/millrace-fast-storage-nvme")["spec"]["template"]["metadata"]["annotations"].clone()
    };
    let before = (authority(), digest());
    sh("kubectl -n millrace-system delete secret/millrace-fast-keys");
    eventually("there are new keys", || {
        ![&before.0, &Value::Null].contains(&&authority()) && digest() != before.1
    });
    wait_for_health();
    Checkpoints::start("keys", 2).expect_progress();
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn uninstalling_everything_erases_nothing_and_erasing_needs_the_pools_id() {
    let here = Namespace::new("reinstall");
    here.apply(&claim("v", "fast", "1Gi"));
    here.start(&pod("writer", 1, "v"));
    let digest = here.exec("writer", "head -c 9000000 /dev/urandom | tee /v/f | sha256sum");
    let volume = here.bound("v");
    let pool = get("msc/fast")["status"]["poolId"].clone();
    here.kubectl("create secret generic keys --from-literal=AWS_ACCESS_KEY_ID=millrace --from-literal=AWS_SECRET_ACCESS_KEY=millrace-test");
    let source = json!({"s3": {"url": "s3://training/corpus", "endpoint": "http://10.200.0.1:9000", "secretName": "keys"}});
    let datasets = [
        dataset("same", json!({"source": source, "include": ["etc/*.py"]})),
        dataset("published", json!({"source": {"pvc": {"claimName": "v", "waitForWriters": false}}})),
    ];
    for dataset in &datasets {
        here.apply(dataset);
    }
    here.apply(&resource("Snapshot", "monday", json!({"claimName": "v"})));
    here.kubectl("wait --for=condition=Ready --timeout=240s mds/same mds/published snapshot/monday");
    let snapshot = here.get("snapshot/monday")["status"]["handle"].as_str().unwrap().replace("fast/", "");
    let published = here.bound("published");
    let mut old_claim = here.get("pvc/same");
    here.kubectl("delete pod/writer");
    eventually("the imports have ended", || here.get("pods")["items"] == json!([]));
    eventually("no pod has a mount", || {
        (1..=4).all(|node| !sh(&format!("cluster on node-{node} cat /proc/mounts")).contains("fuse.millrace"))
    });
    sh(
        "helm uninstall millrace -n millrace-system; kubectl delete -f charts/millrace/crds; kubectl delete namespace millrace-system --timeout=240s",
    );

    sh("e2e/flow.sh install");
    assert_eq!(get("msc/fast")["status"]["poolId"], pool);
    claim_again(&here, &format!("fast/{volume}"));
    here.start(&pod("reader", 2, "old-checkpoints"));
    assert_eq!(here.exec("reader", "sha256sum < /v/f"), digest);

    let orphans = || {
        kubectl_millrace("datasets")
            .as_array()
            .unwrap()
            .iter()
            .filter(|it| {
                it["revision"].is_string()
                    && it["lastObject"].as_str().is_some_and(|name| name.starts_with("reinstall/"))
            })
            .count()
    };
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

    // A snapshot whose object went with its definition stays, until an object that has adopted it is deleted.
    let is_in_trash = || {
        let volumes = kubectl_millrace("volumes");
        volumes.as_array().unwrap().iter().find(|it| it["name"] == *snapshot).unwrap()["trash"].is_object()
    };
    assert!(!is_in_trash());
    here.apply(&resource("Snapshot", "monday", json!({"claimName": "v", "adopt": true})));
    here.kubectl("wait --for=condition=Ready --timeout=240s snapshot/monday");
    here.kubectl("delete snapshot/monday");
    eventually("the adopted snapshot is in the trash", is_in_trash);

    here.kubectl("delete pod/reader pod/serving mds/same mds/model");
    fails_with(
        try_sh(r#"kubectl patch msc/fast --type=merge -p '{"spec": {"deletionPolicy": "Erase"}}'"#),
        "erasePoolId",
    );
    edit_spec(json!({"deletionPolicy": "Erase", "erasePoolId": "00000000-0000-0000-0000-000000000000"}));
    expect_condition("msc/fast", "keeps the pool");
    edit_spec(json!({"erasePoolId": pool}));
    expect_condition("msc/fast", "destroys the pool");
    // A lock outlasts its object, and holds the erasing up.
    let until_s = unix_seconds() + 40;
    here.apply(&resource(
        "Snapshot",
        "audit",
        json!({"claimName": "old-checkpoints", "lockedUntil": date(until_s)}),
    ));
    here.kubectl("wait --for=condition=Ready --timeout=240s snapshot/audit");
    here.kubectl("delete snapshot/audit");
    sh("kubectl delete msc/fast --timeout=240s");
    assert!(unix_seconds() >= until_s);
    sh(
        "for image in $CLUSTER_DIR/live/node-*/nvme*.img; do cmp -n $(stat -c %s $image) $image /dev/zero; done",
    );
    assert_eq!(
        sh(
            "for n in 1 2 3 4; do cluster on node-$n find /var/lib/millrace/metadata/fast /var/lib/millrace/cache/fast -type f; done"
        ),
        ""
    );
    sh("e2e/flow.sh install");
    assert!(get("msc/fast")["status"]["poolId"] != pool && shard_files() == 0);
}
