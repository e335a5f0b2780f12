//! What an administrator allows each namespace.

use std::time::Instant;

use millrace_core::clock::{date, unix_seconds};
use millrace_e2e::{
    cluster::{
        Bucket, Namespace, Team, claim, crash, edit_spec, get, kubectl_millrace, only_node, pod, resource, sh,
    },
    shell::eventually,
};
use serde_json::{Value, json};

/// The StorageCluster's `spec.namespaces`, until this is dropped.
struct Policy;

impl Policy {
    fn set(&self, namespaces: Value) {
        edit_spec(json!({"namespaces": namespaces}));
    }
}

impl Drop for Policy {
    fn drop(&mut self) {
        self.set(Value::Null);
    }
}

/// Whether writing 6 MiB through each of some pods, all at once, takes at least this long.
fn takes_at_least(seconds: f64, here: &Namespace, pods: &[&str]) -> bool {
    let began = Instant::now();
    std::thread::scope(|scope| {
        for pod in pods {
            scope.spawn(|| here.exec(pod, "dd if=/dev/zero of=/v/f bs=128k count=48 conv=fsync 2>/dev/null"));
        }
    });
    began.elapsed().as_secs_f64() >= seconds
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn limits_of_a_namespace_and_of_a_volume_change_under_running_pods() {
    let policy = Policy;
    let [here, other] = ["limited", "unlimited"].map(Namespace::new);
    let team = Team::of(&here);
    for (namespace, name, node) in [(&here, "a", 1), (&here, "b", 2), (&other, "c", 1)] {
        namespace.apply(&claim(name, "fast", "1Gi"));
        namespace.start(&pod(name, node, name));
    }
    policy.set(json!([{"name": "limited", "maxBandwidth": "2Mi"}]));
    // If each volume had the whole limit, this would take 3 s.
    eventually("two volumes share the limit", || takes_at_least(4.5, &here, &["a", "b"]));
    eventually("another namespace has none", || !takes_at_least(2.0, &other, &["c"]));
    policy.set(Value::Null);
    eventually("the limit is lifted", || !takes_at_least(2.0, &here, &["a"]));

    let change = |name: &str, parameters: Value| {
        let class = json!({"apiVersion": "storage.k8s.io/v1", "kind": "VolumeAttributesClass", "metadata": {"name": name}, "driverName": "csi.millrace.dev", "parameters": parameters});
        here.apply(&class);
        team.kubectl(&format!("patch pvc a -p '{}'", json!({"spec": {"volumeAttributesClassName": name}})));
    };
    let await_class = |name: &str| {
        eventually("the claim has its class", || {
            here.get("pvc/a")["status"]["currentVolumeAttributesClassName"] == name
        })
    };
    change("wrong", json!({"protection": "8+2"}));
    here.expect_event("a", "cannot change");
    change("slow", json!({"maxBandwidth": "2Mi"}));
    await_class("slow");
    eventually("the volume is limited", || takes_at_least(2.5, &here, &["a"]));

    change("local", json!({"maxBandwidth": "none", "localTier": "256Mi"}));
    await_class("local");
    let backlog = here.mount_of("a", 1, "a").join("open");
    eventually("new files go to the local tier", || {
        let script =
            "exec 3>$0; echo data >&3; sync $0; getfattr --only-values -n user.millrace.backlog $0; rm $0";
        sh(&format!("bash -c '{script}' {}", backlog.display())) == "1"
    });
    sh("kubectl delete volumeattributesclass wrong slow local --wait=false");
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn pins_cache_and_locks_are_the_administrators_to_allow() {
    let policy = Policy;
    let bucket = Bucket::new("cached");
    let team = Team::of(&bucket.here);
    let cached_bytes = || kubectl_millrace("usage -n cached")[0]["cacheBytes"].as_u64();
    policy.set(json!([{"name": "*", "mayPin": false}, {"name": "cached", "cacheSize": "4Mi"}]));
    bucket.edit("for name in 1 2 3 4 5 6 7 8; do head -c 1M /dev/urandom > $name; done");
    let mut warm = only_node(3);
    warm["pinned"] = true.into();
    bucket.apply(json!({"warm": warm, "revisionHistoryLimit": 0}));
    team.expect("dataset/d", "does not let this namespace pin");
    team.expect("dataset/d", "CacheFull");
    policy.set(
        json!([{"name": "*", "mayPin": false}, {"name": "cached", "cacheSize": "16Mi", "mayPin": true}]),
    );
    bucket.here.wait_for_dataset("Warm");
    bucket.here.wait_for_dataset("UpToDate");
    assert_eq!(cached_bytes(), Some(8 << 20));

    let first = bucket.here.dataset_status()["revision"].clone();
    let until = date(unix_seconds() + 45);
    bucket.edit("rm 1");
    bucket.apply(json!({"revisionHistoryLimit": 0, "locks": [{"revision": first, "until": until}], "refresh": {"request": "now"}}));
    eventually("the pool knows of the lock", || get("msc/fast")["status"]["lockedUntil"] == *until);
    team.kubectl("delete dataset d");
    let is_in_trash = || kubectl_millrace("volumes -n cached")[0]["trash"].is_object();
    eventually("the Dataset goes to the trash", is_in_trash);
    assert!(date(unix_seconds()) >= until);
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn a_snapshots_file_stays_open_while_the_client_daemon_crashes() {
    let here = Namespace::new("browsing");
    here.apply(&claim("v", "fast", "1Gi"));
    here.start(&pod("main", 4, "v"));
    let digest = here.exec("main", "mkdir /v/run; seq 500000 | tee /v/run/f | sha256sum");
    here.apply(&resource("Snapshot", "monday", json!({"claimName": "v"})));
    here.kubectl("wait --for=condition=Ready --timeout=240s snapshot/monday");
    std::thread::scope(|scope| {
        let script = "rm -r /v/run; cd /v/.snapshots/monday/run; exec 3<f; touch /v/open; until [ -e /v/go ]; do sleep 0.2; done; sha256sum <&3; ls";
        let reader = scope.spawn(|| here.exec("main", script));
        eventually("the file is open", || here.try_exec("main", "test -e /v/open").is_ok());
        crash(4, "client");
        here.exec("main", "touch /v/go");
        assert_eq!(reader.join().unwrap(), format!("{digest}\nf"));
    });
}
