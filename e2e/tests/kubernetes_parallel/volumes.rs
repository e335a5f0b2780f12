//! Claims, classes and PersistentVolumes.

use millrace_e2e::{
    cluster::{
        Namespace, administer, claim, claim_again, get, kubectl_millrace, pod, sh, storage_class,
        try_client_metric, try_sh,
    },
    shell::{eventually, fails_with, must},
};
use serde_json::json;

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn a_claim_is_cloned_from_another_and_outlives_it() {
    let here = Namespace::new("clones");
    here.apply(&claim("v", "fast", "1Gi"));
    here.start(&pod("writer", 1, "v"));
    let digest = here.exec("writer", "head -c 9000000 /dev/urandom | tee /v/f | sha256sum");
    for (name, size) in [("small", "1Mi"), ("fork", "2Gi")] {
        let mut clone = claim(name, "fast", size);
        clone["spec"]["dataSource"] = json!({"kind": "PersistentVolumeClaim", "name": "v"});
        here.apply(&clone);
    }
    here.expect_event("small", "ask for at least that");
    here.bound("fork");
    let source = here.bound("v");
    sh(&format!("kubectl millrace volume snapshot {source} kept && kubectl millrace volume remove kept"));
    fails_with(
        try_sh(&format!("kubectl millrace volume snapshot {source} snapshot-1")),
        "are for Kubernetes",
    );
    fails_with(try_sh(&format!("kubectl millrace volume remove {source}")), "delete its claim");
    here.kubectl(&format!("delete pod/writer pvc/v && kubectl wait --for=delete --timeout=240s pv/{source}"));
    here.start(&pod("reader", 2, "fork"));
    assert_eq!(
        here.exec("reader", "sha256sum < /v/f; echo new > /v/g; df -Pk /v | awk 'NR == 2 { print $2 }'"),
        format!("{digest}\n2097152")
    );
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn a_claims_size_is_a_quota_that_can_be_raised_in_use() {
    let here = Namespace::new("m8");
    here.apply(&claim("v", "fast", "1Gi"));
    here.start(&pod("p", 1, "v"));
    let size_kib = || here.exec("p", "df -Pk /v | awk 'NR == 2 { print $2 }'");
    assert_eq!(size_kib(), "1048576");
    let series =
        "kubelet_volume_stats_capacity_bytes{namespace=\"m8\",persistentvolumeclaim=\"v\"} 1.073741824e+09";
    eventually("the kubelet reports it", || {
        sh("kubectl get --raw /api/v1/nodes/node-1/proxy/metrics").contains(series)
    });

    let write = |name: &str, mib: u32| {
        here.try_exec("p", &format!("dd if=/dev/zero of=/v/{name} bs=1M count={mib} conv=fsync"))
    };
    must(write("large", 1000).and(write("small", 24)));
    fails_with(write("over", 8), "No space left");
    here.exec("p", "rm /v/small");
    eventually("its space is back", || write("over", 8).is_ok());
    fails_with(write("more", 100), "No space left");
    here.apply(&claim("v", "fast", "2Gi"));
    eventually("it has grown", || here.get("pvc/v")["status"]["capacity"]["storage"] == "2Gi");
    assert_eq!(size_kib(), "2097152");
    must(write("more", 100));
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn a_relaxed_class_logs_changes_and_another_node_sees_them_at_once() {
    let here = Namespace::new("relaxed");
    let parameters = json!({"cluster": "fast", "durability": "relaxed"});
    here.apply(&storage_class("relaxed", parameters, "Delete", "Immediate"));
    here.apply(&claim("v", "relaxed", "1Gi"));
    here.start(&pod("writer", 1, "v"));
    here.start(&pod("reader", 2, "v"));
    // No other test has a relaxed volume.
    eventually("the writer's changes return before they are durable", || {
        here.exec("writer", "rm -rf /v/d; mkdir /v/d; for n in $(seq 50); do echo $n > /v/d/$n; done");
        try_client_metric(1, "millrace_client_logged_changes_total") > Some(0)
    });
    assert_eq!(here.exec("reader", "ls /v/d | wc -l; cat /v/d/50"), "50\n50");
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn what_cannot_be_honoured_is_refused_with_an_event() {
    let here = Namespace::new("refused");
    here.apply(&storage_class("misspelt", json!({"stripecount": "4"}), "Delete", "Immediate"));
    here.apply(&storage_class(
        "too-wide",
        json!({"cluster": "fast", "protection": "8+2"}),
        "Delete",
        "Immediate",
    ));
    let cases = [
        ("misspelt", "misspelt", "volumeMode", json!("Filesystem"), "\"stripecount\" is unknown"),
        ("wide", "too-wide", "volumeMode", json!("Filesystem"), "needs drives in 10 failure domains"),
        ("block", "fast", "volumeMode", json!("Block"), "set volumeMode to Filesystem"),
        (
            "clone",
            "fast",
            "dataSource",
            json!({"kind": "PersistentVolumeClaim", "name": "absent"}),
            "the dataSource absent does not exist",
        ),
    ];
    for (name, class, field, value, expected) in cases {
        let mut claim = claim(name, class, "1Gi");
        claim["spec"][field] = value;
        here.apply(&claim);
        here.expect_event(name, expected);
        assert_eq!(here.get(&format!("pvc/{name}"))["status"]["phase"], "Pending");
    }
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn a_retained_volume_waits_for_its_consumer_and_can_be_claimed_again() {
    let here = Namespace::new("retained");
    let parameters =
        json!({"cluster": "fast", "protection": "1+2", "stripeCount": "2", "stripeSize": "256Ki"});
    here.apply(&storage_class("retained", parameters, "Retain", "WaitForFirstConsumer"));
    here.apply(&claim("v", "retained", "1Gi"));
    here.expect_event("v", "waiting for first consumer");
    here.start(&pod("writer", 1, "v"));
    here.exec("writer", "echo kept > /v/f");
    let mut size = [0; 16];
    let len = rustix::fs::getxattr(
        here.mount_of("writer", 1, "v").join("f"),
        "user.millrace.stripeSize",
        &mut size,
    )
    .unwrap();
    assert_eq!(&size[..len], b"262144");

    let volume = here.bound("v");
    here.kubectl(&format!("delete pod/writer pvc/v pv/{volume}"));
    claim_again(&here, &format!("fast/{volume}"));
    let mut reader = pod("reader", 2, "old-checkpoints");
    reader["spec"]["volumes"][0]["persistentVolumeClaim"]["readOnly"] = true.into();
    here.start(&reader);
    assert_eq!(here.exec("reader", "cat /v/f"), "kept");
    assert!(sh("cluster on node-2 cat /proc/mounts").contains("retained/mount fuse.millrace ro,"));
    fails_with(here.try_exec("reader", "touch /v/g"), "Read-only");

    // Its new PersistentVolume has another name than it has.
    let listed = kubectl_millrace("volumes -n retained");
    assert!(
        listed[0]["name"] == *volume
            && listed[0]["claim"] == "retained/old-checkpoints"
            && listed[1].is_null(),
        "{listed}"
    );
    // One who can reach the pool, and cannot see claims, must not be told that there are none.
    sh(r"kubectl -n millrace-system create rolebinding on-call --clusterrole=edit --user=on-call
        kubectl config view --raw --flatten | sed '/client-key-data/a\    as: on-call' > $CLUSTER_DIR/live/on-call.kubeconfig");
    for command in ["volumes -n retained", &format!("volume remove {volume}")] {
        fails_with(
            try_sh(&format!("kubectl millrace {command} --kubeconfig $CLUSTER_DIR/live/on-call.kubeconfig")),
            "cannot list resource \"persistentvolumeclaims\"",
        );
    }
    let remove = || try_sh(&format!("kubectl millrace volume remove {volume} 2>&1"));
    fails_with(remove(), "the PersistentVolume retained names");
    fails_with(administer(1, &format!("volume remove {volume}")), "use `kubectl millrace volume remove`");
    assert_eq!(here.exec("reader", "cat /v/f"), "kept");
    here.kubectl("delete pod/reader pvc/old-checkpoints pv/retained");
    // As when claims are restored ahead of their PersistentVolumes.
    let mut early = claim("early", "", "1Gi");
    early["spec"]["volumeName"] = volume.as_str().into();
    here.apply(&early);
    fails_with(remove(), "belongs to retained/early");
    here.kubectl("delete pvc/early");
    assert!(!must(remove()).contains("INFO"));
    fails_with(remove(), "there is no volume");
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn every_access_mode_mounts_and_ephemeral_volumes_go_with_their_pod() {
    let here = Namespace::new("modes");
    let modes = ["ReadWriteOnce", "ReadWriteOncePod", "ReadWriteMany", "ReadOnlyMany"];
    let mut pod = pod("p", 4, "");
    let volume = |mode: &str| {
        let mut spec = claim("", "fast", "1Gi")["spec"].take();
        spec["accessModes"] = json!([mode]);
        json!({"name": mode.to_lowercase(), "ephemeral": {"volumeClaimTemplate": {"spec": spec}}})
    };
    pod["spec"]["volumes"] = json!(modes.map(volume));
    pod["spec"]["containers"][0]["volumeMounts"] =
        json!(modes.map(|mode| json!({"name": mode.to_lowercase(), "mountPath": format!("/{mode}")})));
    here.start(&pod);
    assert_eq!(
        modes.map(|mode| here.try_exec("p", &format!("echo x > /{mode}/f")).is_ok()),
        [true, true, true, false]
    );
    let volumes = modes.map(|mode| here.bound(&format!("p-{}", mode.to_lowercase())));
    // One PersistentVolume is deleted before its claim, which must not leak it or leave it stuck.
    here.kubectl(&format!("delete --wait=false pv/{} pod/p", volumes[0]));
    eventually("the volumes are deleted", || {
        volumes.iter().all(|volume| get(&format!("pv/{volume}")).is_null())
    });
}
