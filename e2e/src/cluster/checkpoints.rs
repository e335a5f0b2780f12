//! A pod that saves checkpoints without pause, and one that verifies each through a mount of its own.

use serde_json::json;

use super::{
    manifests::{claim, pod},
    namespace::Namespace,
};
use crate::shell::eventually;

/// It keeps one descriptor open throughout.
const WRITER: &str =
    "mkdir -p /v/d; exec 3>>/v/log; n=0; while :; do n=$((n + 1)); head -c 5000000 /dev/urandom > /tmp/c; cp /tmp/c /v/d/draft
    mv /v/d/draft /v/$n.$(md5sum < /tmp/c | cut -c1-32); echo $n >&3; sleep 1; done";
/// Every twentieth is kept.
const READER: &str = "set -o pipefail; mkdir -p /v/d; n=1; while :; do stat /v/d > /dev/null; file=$(echo /v/$n.*); if [ \"$file\" != /v/$n.'*' ]; then
    echo ${file#*.}'  '$file | md5sum -c; [ $((n % 20)) = 1 ] || rm $file; n=$((n + 1)); else sleep 1; fi; done";

pub struct Checkpoints(pub Namespace);

impl Checkpoints {
    pub fn start(namespace: &'static str, node: u32) -> Self {
        let here = Namespace::new(namespace);
        here.apply(&claim("v", "fast", "2Gi"));
        for (name, script) in [("writer", WRITER), ("reader", READER)] {
            let mut pod = pod(name, node, "v");
            pod["spec"]["containers"][0]["command"] = json!(["sh", "-ec", script]);
            pod["spec"]["restartPolicy"] = "Never".into();
            here.apply(&pod);
        }
        here.kubectl("wait --for=condition=Ready --timeout=240s pod/writer pod/reader");
        Self(here)
    }

    /// Either pod ends at its first error.
    pub fn verified(&self) -> usize {
        for pod in ["writer", "reader"] {
            assert_eq!(
                self.0.get(&format!("pod/{pod}"))["status"]["phase"],
                "Running",
                "{}",
                self.0.kubectl(&format!("logs --tail=5 {pod}"))
            );
        }
        self.0.kubectl("logs reader").matches(": OK").count()
    }

    pub fn expect_progress(&self) {
        let before = self.verified();
        eventually("checkpoints are saved and verified", || self.verified() > before + 2);
    }

    /// Reads those that were kept again, past the kernel's cache.
    pub fn expect_whole(&self) {
        self.expect_progress();
        let kept = self.verified().div_ceil(20);
        self.0.exec(
            "reader",
            &format!(
                "awk '$1 != NR {{ exit 1 }}' /v/log; for n in $(seq 1 20 {}); do file=$(echo /v/$n.*)
            test $file = /v/$n.$(dd if=$file iflag=direct bs=1M | md5sum | cut -c1-32); done",
                kept * 20
            ),
        );
    }
}
