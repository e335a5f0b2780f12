//! Nodes that autoscalers remove, and nodes that are merely tainted.

use millrace_e2e::{
    cluster::{
        Checkpoints, Namespace, claim, claim_again, etcd_members, expect_condition, expect_drained, get,
        guard_on, kubectl_millrace, pod, sh, try_evicting, try_sh, wait_for_health, wait_until,
    },
    shell::{eventually, fails_with, must},
};
use serde_json::Value;

fn storage_pod(node: u32) -> String {
    format!(
        "-n millrace-system pods -l app.kubernetes.io/component=storage --field-selector spec.nodeName=node-{node}"
    )
}

/// A node that Karpenter manages, until this is dropped.
struct Managed(u32);

impl Managed {
    fn new(node: u32) -> Self {
        sh(&format!("kubectl label node node-{node} karpenter.sh/nodepool=gpu"));
        Self(node)
    }
}

impl Drop for Managed {
    fn drop(&mut self) {
        let _ = try_sh(&format!("kubectl taint node node-{} karpenter.sh/disrupted-", self.0));
        let _ = try_sh(&format!("kubectl label node node-{} karpenter.sh/nodepool-", self.0));
    }
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn a_node_that_an_autoscaler_removes_is_emptied_before_its_guard_lets_go() {
    let checkpoints = Checkpoints::start("removal", 4);
    let node = etcd_members().into_iter().find(|node| *node != 4).unwrap();
    wait_until("DrainAllowed");
    eventually("a plain drain is allowed", || try_evicting(node).is_ok());
    let guard = guard_on(node);
    // Karpenter would pass over a pod that tolerated its taint.
    assert!(
        guard["spec"]["tolerations"].as_array().unwrap().iter().all(|it| it["effect"] == "NoExecute"),
        "{guard}"
    );
    let annotations = &guard["metadata"]["annotations"];
    assert_eq!(
        [
            &annotations["karpenter.sh/do-not-disrupt"],
            &annotations["cluster-autoscaler.kubernetes.io/safe-to-evict"]
        ],
        ["true", "false"]
    );

    let managed = Managed::new(node);
    eventually("the node is held", || {
        try_evicting(node).is_err_and(|error| error.contains("disruption budget"))
    });
    sh(&format!("kubectl taint node node-{node} karpenter.sh/disrupted:NoSchedule"));
    expect_condition("msc/fast", &format!("node-{node} must not be deleted yet"));
    // The budget releases a guard a moment before the guard is deleted.
    eventually("the guard lets go", || try_evicting(node).is_ok() || guard_on(node).is_null());
    // Storage pods are restarting. While its own does, a drive is listed only if the pool needs it.
    let mut listing = Err(String::new());
    eventually("a storage pod answers", || {
        listing = try_sh("kubectl millrace drives -o json");
        listing.is_ok()
    });
    let drives: Vec<Value> = serde_json::from_str(&must(listing)).unwrap();
    assert!(
        drives.iter().all(|drive| drive["node"] != format!("node-{node}") || drive["state"] == "Drained"),
        "{drives:?}"
    );
    assert!(!etcd_members().contains(&node));
    eventually("the guard has gone", || guard_on(node).is_null());
    // The new member's address restarts the storage pods.
    wait_until("UpToDate");
    eventually("the tainted node is still in the pool", || get("msc/fast")["status"]["nodes"] == "4/4");
    expect_drained(node);

    // The taint keeps the DaemonSet from replacing a pod, as a rollout needs.
    let before = get(&storage_pod(node))["items"][0]["metadata"]["uid"].clone();
    sh(&format!("kubectl delete {}", storage_pod(node)));
    eventually("the storage pod is back", || {
        let pod = &get(&storage_pod(node))["items"][0];
        pod["metadata"]["uid"] != before
            && pod["status"]["containerStatuses"][0]["ready"] == true
            && pod["metadata"]["ownerReferences"][0]["kind"] == "DaemonSet"
    });
    drop(managed);
    sh(&format!("kubectl delete {}", storage_pod(node)));
    eventually("it takes a share again", || guard_on(node).is_object());
    wait_for_health();
    checkpoints.expect_whole();
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn a_deleted_claim_comes_back_and_a_volume_that_another_names_is_kept() {
    let here = Namespace::new("undelete");
    here.apply(&claim("v", "fast", "1Gi"));
    here.start(&pod("writer", 1, "v"));
    here.exec("writer", "echo kept > /v/f");
    let volume = here.bound("v");
    here.kubectl(&format!("delete pod/writer pvc/v && kubectl wait --for=delete --timeout=240s pv/{volume}"));
    assert!(kubectl_millrace("volumes -n undelete")[0]["trash"]["keptUntil"].is_u64());
    fails_with(
        try_sh("kubectl millrace volume undelete undelete/v --claim absent/v"),
        "make the claim's namespace",
    );
    sh("kubectl millrace volume undelete undelete/v");
    let first = here.bound("v");

    claim_again(&here, &format!("fast/{volume}"));
    here.kubectl(&format!("delete pvc/v && kubectl wait --for=delete --timeout=240s pv/{first}"));
    here.start(&pod("reader", 2, "old-checkpoints"));
    assert_eq!(here.exec("reader", "cat /v/f"), "kept");
    here.kubectl("delete pod/reader pvc/old-checkpoints pv/undelete");
}
