//! A checkpoint's life: saved to the local tier, drained, published, exported and archived.

use millrace_e2e::{
    cluster::{
        Namespace, S3_ADDRESS, administer, claim, client_metric, crash, dataset, edit_spec, expect_condition,
        get, pod, sh, try_evicting, try_sh, wait_for_health,
    },
    shell::{eventually, fails_with, must},
};
use serde_json::{Value, json};

/// While one exists, node 4 reaches metadata and no other node's drive.
struct Blockade;

impl Blockade {
    fn rule(verb: &str) -> Result<String, String> {
        try_sh(&format!(
            "nsenter --net=/proc/$(cut -d' ' -f1 $CLUSTER_DIR/live/node-4/pid)/ns/net ip rule {verb} dport 7400 prohibit"
        ))
    }

    fn new() -> Self {
        must(Self::rule("add"));
        Self
    }
}

impl Drop for Blockade {
    fn drop(&mut self) {
        let _ = Self::rule("delete");
    }
}

fn mark_time() {
    sh("for node in 1 2 3 4; do cluster on node-$node touch /run/mark; done");
}

/// What the pool's drives have been given in shard files since [`mark_time`]. Small shards go to the logs, and do not count.
fn new_bytes() -> u64 {
    let sizes = "find /proc/$(pgrep -f \"^millrace storage \")/root/drives/ -path \"*/shards/[0-9]*\" -type f -newer /run/mark -printf \"%b\\n\"";
    sh(&format!("for node in 1 2 3 4; do cluster on node-$node sh -c '{sizes}'; done | awk '{{ sum += $1 }} END {{ printf \"%.0f\", sum * 512 }}'")).parse().unwrap()
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn a_checkpoint_is_saved_locally_keeps_its_pod_and_is_published_exported_and_archived() {
    let here = Namespace::new("tiers");
    let rclone = format!("cluster run e2e/testbed/s3.sh rclone {S3_ADDRESS}");
    let keys = "--from-literal=AWS_ACCESS_KEY_ID=millrace --from-literal=AWS_SECRET_ACCESS_KEY=millrace-test";
    sh(&format!(
        "{rclone} mkdir s3:checkpoints; kubectl -n millrace-system create secret generic archive {keys}; kubectl -n tiers create secret generic s3-write {keys}"
    ));
    let parameters = |tiers: Value| json!({"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": tiers.as_object().unwrap().keys().next().unwrap().to_lowercase()}, "provisioner": "csi.millrace.dev", "parameters": tiers});
    here.apply(&parameters(json!({"localTier": "256Mi"})));
    here.apply(&claim("checkpoints", "localtier", "1Gi"));
    here.start(&pod("writer", 4, "checkpoints"));
    here.start(&pod("reader", 2, "checkpoints"));

    mark_time();
    let blockade = Blockade::new();
    let sum =
        here.exec("writer", "mkdir /v/step; head -c 20000000 /dev/urandom | tee /v/step/model | md5sum");
    eventually("the backlog shows", || client_metric(4, "millrace_local_tier_backlog_bytes") >= 20_000_000);
    crash(4, "client");
    assert_eq!(here.exec("writer", "md5sum < /v/step/model"), sum);
    assert_eq!(here.exec("reader", "stat -c %s /v/step/model"), "20000000");
    eventually("the node is held", || {
        try_evicting(4).is_err_and(|error| error.contains("disruption budget"))
    });
    edit_spec(json!({"clients": {"cache": {"directory": "/var/lib/elsewhere"}}}));
    expect_condition("msc/fast", "changes once no local tier is in use");
    edit_spec(json!({"clients": {"cache": null}}));
    // It is for this that a node's drain waits.
    fails_with(try_sh("kubectl -n tiers delete pod writer --timeout=15s"), "timed out");
    drop(blockade);
    assert_eq!(here.exec("reader", "md5sum < /v/step/model"), sum);
    eventually("the pod has gone", || here.get("pod/writer").is_null());
    assert!(new_bytes() >= 20_000_000, "the checkpoint has drained to shard files");

    edit_spec(
        json!({"archive": {"url": "s3://checkpoints/archive", "endpoint": format!("http://{S3_ADDRESS}"), "secretName": "archive"}}),
    );
    fails_with(
        try_sh(r#"kubectl patch msc/fast --type=merge -p '{"spec": {"archive": null}}'"#),
        "cannot be removed",
    );
    eventually("every storage pod has the archive", || {
        let pods = get("-n millrace-system pods -l app.kubernetes.io/component=storage");
        pods["items"]
            .as_array()
            .unwrap()
            .iter()
            .filter(|pod| pod["spec"].to_string().contains("--archive="))
            .count()
            == 4
    });
    wait_for_health();
    sh("kubectl wait --for=condition=ArchiveReady --timeout=120s msc/fast");
    here.apply(&parameters(json!({"archiveAfter": "10s"})));
    let mut branch = claim("branch", "archiveafter", "1Gi");
    branch["spec"]["dataSource"] = json!({"kind": "PersistentVolumeClaim", "name": "checkpoints"});
    here.apply(&branch);

    mark_time();
    here.apply(&dataset(
        "d",
        json!({"source": {"pvc": {"claimName": "checkpoints", "path": "step", "waitForWriters": false}}}),
    ));
    sh(&format!(
        "sed -e 's|image: .*|image: localhost/millrace:0.1.0|' -e 's|value: https.*|value: http://{S3_ADDRESS}|' examples/export.yaml | kubectl -n tiers apply -f -"
    ));
    here.kubectl("create job now --from=cronjob/export");
    here.kubectl("wait --for=condition=Ready --timeout=240s mds/d");
    here.kubectl("wait --for=condition=Complete --timeout=240s job/now");
    assert_eq!(sh(&format!("{rclone} cat s3:checkpoints/exported/step/model | md5sum")), sum);
    let stripe = format!("stripe --volume {} -o json step/model", here.bound("branch"));
    eventually("the clone is archived", || {
        administer(1, &stripe).is_ok_and(|layout| layout.contains("\"archivedBytes\": 20000000"))
    });

    assert!(new_bytes() < 2_000_000, "the Dataset has no copy of its own");
    here.exec("reader", "rm -r /v/step");
    here.start(&pod("cold", 3, "branch"));
    here.start(&pod("serving", 1, "d"));
    assert_eq!(
        [here.exec("cold", "md5sum < /v/step/model"), here.exec("serving", "md5sum < /v/model")],
        [sum.clone(), sum]
    );
    assert!(sh("kubectl millrace volume recall tiers/branch").contains("recalled 19MiB"));
}
