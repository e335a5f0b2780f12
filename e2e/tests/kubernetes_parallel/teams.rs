//! What teams do for themselves, with only their namespaces' rights: quotas, sharing, snapshots and backups.

use millrace_core::{
    clock::{date, unix_seconds},
    size,
};
use millrace_e2e::{
    cluster::{
        Bucket, Namespace, S3_ADDRESS, Team, claim, claim_from, kubectl_millrace, pod, resource, sh, try_sh,
    },
    shell::{eventually, fails_with},
};
use serde_json::{Value, json};

fn snapshot(name: &str, claim: &str) -> Value {
    resource("Snapshot", name, json!({"claimName": claim}))
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn datasets_imports_and_snapshots_count_against_the_resource_quota() {
    let bucket = Bucket::new("quota");
    let here = &bucket.here;
    let team = Team::of(here);
    let allow = |size: &str| {
        let spec = json!({"hard": {"requests.storage": size}});
        here.apply(&json!({"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "space"}, "spec": spec}));
    };
    let await_used = |size: &str| {
        eventually(&format!("the quota shows {size}"), || {
            // Kubernetes gives the sum in the units of whichever claim it counted first.
            let used = &here.get("quota/space")["status"]["used"]["requests.storage"];
            used.as_str().map(size::parse) == Some(size::parse(size))
        })
    };
    allow("10Mi");
    bucket.edit("head -c 20M /dev/urandom > large");
    bucket.apply(json!({}));
    team.expect("dataset/d", "11Mi more than the ResourceQuota space has left");
    let listed = &kubectl_millrace("datasets -n quota")[0];
    assert!(listed["name"] == "quota/d" && listed["storedBytes"] == 0, "{listed}");

    allow("64Mi");
    bucket.here.wait_for_dataset("Ready");
    await_used("22Mi");
    fails_with(team.try_apply(&claim("v", "fast", "43Mi")), "exceeded quota");
    team.apply(&claim("v", "fast", "30Mi"));
    here.start(&pod("writer", 1, "v"));
    here.exec("writer", "head -c 8388608 /dev/urandom > /v/f");
    team.apply(&snapshot("first", "v"));
    team.apply(&snapshot("alike", "v"));
    team.expect("snapshot/first", "Taken");
    team.expect("snapshot/alike", "Taken");
    await_used("60Mi");

    here.exec("writer", "head -c 8388608 /dev/urandom > /v/f");
    team.apply(&snapshot("second", "v"));
    team.expect("snapshot/second", "more than the ResourceQuota space has left");
    // Deleting the ledger gains nothing.
    team.kubectl("delete pvc -l millrace.dev/usage-of");
    eventually("the ledger is back", || here.get("pvc -l millrace.dev/usage-of")["items"][0].is_object());
    let usage = &kubectl_millrace("usage -n quota")[0];
    let sizes = ["claimedBytes", "usedBytes", "datasetBytes", "snapshotBytes"]
        .map(|name| usage[name].as_u64().unwrap() >> 20);
    assert!(sizes == [30, 8, 20, 8] && usage["io"].is_object(), "{usage}");

    // A ledger that cannot be replaced stays.
    let ledgers = || here.kubectl("get pvc -l millrace.dev/usage-of -o name");
    let before = ledgers();
    let limits = json!([{"type": "PersistentVolumeClaim", "min": {"storage": "1Gi"}}]);
    here.apply(&json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "large"}, "spec": {"limits": limits}}));
    team.kubectl("delete snapshot first alike");
    team.expect("snapshot/second", "Taken");
    team.kubectl("delete snapshot second");
    eventually("the operator is refused", || {
        sh("kubectl -n millrace-system logs --tail=-1 -l app.kubernetes.io/component=operator")
            .contains("minimum storage usage")
    });
    assert_eq!(ledgers(), before);
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn a_folder_is_granted_narrowed_and_taken_back() {
    let [owner, guest] = ["grants-owner", "grants-guest"].map(Namespace::new);
    let [owners, guests] = [&owner, &guest].map(Team::of);
    owners.apply(&claim("v", "fast", "1Gi"));
    owner.start(&pod("owner", 1, "v"));
    owner.exec(
        "owner",
        "mkdir -p /v/models/open; echo weights > /v/models/open/m; echo private > /v/secret; ln -s / /v/link",
    );
    owners.apply(&snapshot("monday", "v"));
    let grant = |path: &str, namespace: &str, writable: bool| {
        let spec = json!({"claimName": "v", "path": path, "namespaces": [namespace], "writable": writable});
        owners.apply(&resource("VolumeGrant", "models", spec));
    };
    guests.apply(&resource(
        "SharedVolume",
        "models",
        json!({"grant": {"namespace": owner.0, "name": "models"}}),
    ));
    for (path, namespace, expected) in [
        ("absent", guest.0, "has no folder"),
        ("link", guest.0, "is no folder"),
        ("models", "nobody", "no namespace nobody"),
    ] {
        grant(path, namespace, true);
        owners.expect("volumegrant/models", expected);
    }
    guests.expect("sharedvolume/models", "NotShared");
    assert!(guest.get("pvc/models").is_null());

    grant("/models/open/", guest.0, true);
    guest.start(&pod("guest", 1, "models"));
    owners.expect("snapshot/monday", "Taken");
    assert_eq!(
        guest.exec("guest", "ls -A /v /v/.snapshots/monday | xargs; echo notes > /v/n; mv /v/n /v/notes"),
        "/v: m /v/.snapshots/monday: m"
    );
    assert_eq!(owner.exec("owner", "cat /v/models/open/notes; rm /v/models/open/m"), "notes");
    assert_eq!(guest.exec("guest", "test ! -e /v/m; cat /v/.snapshots/monday/m"), "weights");
    guests.apply(&snapshot("theirs", "models"));
    guests.expect("snapshot/theirs", "NoSuchClaim");

    grant("models/open", guest.0, false);
    eventually("it is read-only", || {
        guest.try_exec("guest", "touch /v/notes").is_err_and(|error| error.contains("Read-only"))
    });
    assert_eq!(guest.exec("guest", "cat /v/notes"), "notes");
    owners.kubectl("delete volumegrant models");
    eventually("it is taken back", || {
        guest.try_exec("guest", "cat /v/notes").is_err_and(|error| error.contains("denied"))
    });

    let volume = guest.bound("models");
    guests.kubectl("delete pod/guest sharedvolume/models");
    sh(&format!("kubectl wait --for=delete --timeout=240s pv/{volume}"));
    assert_eq!(owner.exec("owner", "cat /v/models/open/notes"), "notes");
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn snapshots_come_on_a_schedule_become_claims_and_outlast_their_claim_while_locked() {
    let here = Namespace::new("undo");
    let team = Team::of(&here);
    team.apply(&claim("v", "fast", "1Gi"));
    here.start(&pod("writer", 2, "v"));
    here.exec("writer", "echo precious > /v/f");
    team.apply(&resource(
        "SnapshotSchedule",
        "often",
        json!({"claimName": "v", "interval": "10s", "keep": 1}),
    ));
    let locked =
        |until_s| resource("Snapshot", "audit", json!({"claimName": "v", "lockedUntil": date(until_s)}));
    team.apply(&locked(unix_seconds() + 400 * 86_400));
    team.expect("snapshot/audit", "longestLock");
    let until_s = unix_seconds() + 120;
    team.apply(&locked(until_s));
    team.expect("snapshot/audit", "Taken");
    fails_with(team.try_apply(&locked(until_s - 1)), "only move later");
    team.kubectl("delete snapshot/audit");
    team.apply(&snapshot("audit", "v"));
    team.expect("snapshot/audit", "set spec.adopt");
    team.apply(&resource("Snapshot", "audit", json!({"claimName": "v", "adopt": true})));
    team.expect("snapshot/audit", "Taken");
    assert_eq!(here.get("snapshot/audit")["status"]["volume"], here.bound("v"));

    team.expect("snapshotschedule/often", "Taken");
    let scheduled = || here.exec("writer", "ls /v/.snapshots | grep often");
    let first = scheduled();
    eventually("the oldest has gone", || !scheduled().contains(first.lines().next().unwrap()));
    team.kubectl("delete snapshotschedule often");
    assert_eq!(here.exec("writer", "rm /v/f; cp /v/.snapshots/audit/f /v/f; cat /v/f"), "precious");
    sh("kubectl millrace snapshot claim -n undo audit again");
    here.bound("again");

    let volume = here.bound("v");
    let name = here.get("snapshot/audit")["status"]["handle"].as_str().unwrap().replace("fast/", "");
    team.kubectl("delete pod/writer pvc/v snapshot/audit");
    sh(&format!(
        "kubectl wait --for=delete --timeout=240s pv/{volume}; kubectl millrace volume purge {volume}"
    ));
    assert!(try_sh(&format!("kubectl millrace volume remove {name}")).is_err());
    // On a slow machine the lock may have ended, and the snapshot is then in the trash.
    team.apply(&resource("Snapshot", "audit", json!({"claimName": "v", "adopt": true})));
    if unix_seconds() + 10 > until_s {
        let _ = try_sh(&format!("kubectl millrace volume undelete {name}"));
    }
    team.apply(&claim_from("restored", "Snapshot", "audit"));
    here.start(&pod("reader", 3, "restored"));
    assert_eq!(here.exec("reader", "cat /v/f"), "precious");
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn a_claim_is_backed_up_and_restored_into_another_namespace() {
    let [here, there] = ["backups", "restores"].map(Namespace::new);
    let [team, others] = [&here, &there].map(Team::of);
    sh(&format!("cluster run e2e/testbed/s3.sh rclone {S3_ADDRESS} mkdir s3:backups"));
    let secret = |team: &Team, name: &str, key: &str| {
        let keys =
            "--from-literal=AWS_ACCESS_KEY_ID=millrace --from-literal=AWS_SECRET_ACCESS_KEY=millrace-test";
        team.kubectl(&format!(
            "create secret generic {name} {keys} --from-literal=MILLRACE_BACKUP_KEY={key}"
        ));
        json!({"url": "s3://backups/v", "endpoint": format!("http://{S3_ADDRESS}"), "secretName": name})
    };
    let tree = |verb: &str, namespace: &Namespace| {
        sh(&format!("e2e/programs/tree.sh {verb} {} | cat -v", namespace.mount_of("main", 2, "v").display()))
    };
    team.apply(&claim("v", "fast", "1Gi"));
    here.start(&pod("main", 2, "v"));
    tree("make", &here);
    let bucket = secret(&team, "backup", "a-key-of-some-length");
    team.apply(&resource(
        "Backup",
        "nightly",
        json!({"claimName": "v", "bucket": bucket, "interval": "10s", "keep": 1}),
    ));
    let status = || here.get("backup/nightly")["status"].clone();
    eventually("there is a backup", || status()["lastBackup"].is_string());

    here.exec("main", "echo more >> /v/many/1");
    let changed = date(unix_seconds() + 1);
    eventually("a later backup is good", || status()["lastBackupTime"].as_str() > Some(&changed));
    assert!(!status()["sent"].as_str().unwrap().ends_with("Mi"), "{}", status());
    team.kubectl("delete backup nightly --cascade=foreground");
    eventually("its snapshots go with it", || here.get("snapshots")["items"][0].is_null());

    let restore = |bucket: Value| others.apply(&resource("Restore", "latest", json!({"bucket": bucket})));
    restore(secret(&others, "wrong", "another-key-of-some-length"));
    others.apply(&claim_from("v", "Restore", "latest"));
    there.expect_event("v", "MILLRACE_BACKUP_KEY is not the key");
    assert_eq!(there.get("pvc/v")["status"]["phase"], "Pending");
    restore(secret(&others, "right", "a-key-of-some-length"));
    there.start(&pod("main", 2, "v"));
    assert_eq!(tree("describe", &there), tree("describe", &here));
}
