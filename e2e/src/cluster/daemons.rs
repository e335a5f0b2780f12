//! Reaching, harming and waiting for Millrace's daemons on the nodes.

use std::{fs, path::PathBuf, thread};

use serde_json::Value;

use super::commands::{get, sh, try_sh};
use crate::shell::eventually;

/// A path of a node, as this process can reach it.
pub fn on_node(node: u32, path: &str) -> PathBuf {
    let pid = sh(&format!("cut -d' ' -f1 $CLUSTER_DIR/live/node-{node}/pid"));
    format!("/proc/{pid}/root{path}").into()
}

/// Signals `millrace ROLE` on a node, whose own PID namespace holds only what the test bed started.
pub fn signal(node: u32, role: &str, signal: &str) {
    let kill = format!("cluster on node-{node} sh -c 'kill -{signal} $(pgrep -f \"^(millrace )?{role} \")'");
    eventually(&format!("{role} runs on node-{node}"), || try_sh(&kill).is_ok());
}

/// Kills a daemon outright. Its pod is replaced too, or the kubelet would restart it ever more slowly.
pub fn crash(node: u32, role: &str) {
    let pods = format!(
        "-n millrace-system pods --field-selector spec.nodeName=node-{node} -l app.kubernetes.io/component={role}"
    );
    signal(node, role, "KILL");
    sh(&format!("kubectl delete {pods} --grace-period=1"));
    // A DaemonSet's counts lag behind its pods, so they cannot show that this one is back.
    eventually("the pod is replaced", || get(&pods)["items"][0].is_object());
    wait_for_pods();
}

pub fn wait_for_pods() {
    let settled = |pod: &Value| {
        pod["metadata"]["deletionTimestamp"].is_null()
            && pod["status"]["containerStatuses"][0]["ready"] == true
    };
    let rolled_out = |set: &Value| {
        let status = &set["status"];
        status["observedGeneration"] == set["metadata"]["generation"]
            && [&status["updatedNumberScheduled"], &status["numberAvailable"]]
                == [&status["desiredNumberScheduled"]; 2]
    };

    assert_pods_are_not_stuck();
    let _marker = MarkStuckOnPanic;
    eventually("Millrace's pods are ready", || {
        let all = get("-n millrace-system pods,daemonsets");
        all["items"]
            .as_array()
            .unwrap()
            .iter()
            .all(|item| if item["kind"] == "Pod" { settled(item) } else { rolled_out(item) })
    });
}

/// Runs `millrace` in a node's storage pod.
pub fn administer(node: u32, arguments: &str) -> Result<String, String> {
    let pod = format!(
        "kubectl -n millrace-system get pods -o name --field-selector spec.nodeName=node-{node} -l app.kubernetes.io/instance=millrace-fast-storage-nvme"
    );
    try_sh(&format!("kubectl -n millrace-system exec $({pod}) -- millrace {arguments}"))
}

/// A file that exists once Millrace's pods have failed to become ready. Each test is a process of its own, and by this
/// file the later ones fail at once, and not each by a timeout. Taking the cluster down deletes it.
fn stuck_marker() -> PathBuf {
    let cluster_dir =
        std::env::var_os("CLUSTER_DIR").expect("CLUSTER_DIR must be set: run this through make");
    PathBuf::from(cluster_dir).join("live/pods-are-stuck")
}

#[track_caller]
pub(super) fn assert_pods_are_not_stuck() {
    assert!(!stuck_marker().exists(), "an earlier test left Millrace's pods stuck");
}

/// Leaves the marker of stuck pods if a panic drops it.
struct MarkStuckOnPanic;

impl Drop for MarkStuckOnPanic {
    fn drop(&mut self) {
        if thread::panicking() {
            let _ = fs::write(stuck_marker(), "");
        }
    }
}
