//! A bucket to import from, and the state of a namespace's Dataset. The Dataset is always named `d`.

use serde_json::{Value, json};

use super::{
    commands::{expect_condition, sh},
    manifests::dataset,
    namespace::Namespace,
};

pub const S3_ADDRESS: &str = "10.200.0.1:9000";

pub const DIGEST: &str = "find . -type f | LC_ALL=C sort | xargs sha256sum | sha256sum";

/// A bucket of the test's own, which mirrors a folder, and a namespace that can read it.
pub struct Bucket {
    pub here: Namespace,
    folder: tempfile::TempDir,
}

impl Bucket {
    pub fn new(namespace: &'static str) -> Self {
        let here = Namespace::new(namespace);
        here.kubectl("create secret generic keys --from-literal=AWS_ACCESS_KEY_ID=millrace --from-literal=AWS_SECRET_ACCESS_KEY=millrace-test");
        Self { here, folder: tempfile::tempdir().unwrap() }
    }

    /// Runs a script in the folder, and returns the digest of what the bucket then holds.
    pub fn edit(&self, script: &str) -> String {
        let folder = self.folder.path().display();
        let name = self.here.0;
        sh(&format!(
            "(cd {folder} && {script}); cluster run e2e/testbed/s3.sh rclone {S3_ADDRESS} sync --checksum {folder} s3:{name}; cd {folder}; {DIGEST}"
        ))
    }

    /// Applies the Dataset `d`, with these fields besides its source.
    pub fn apply(&self, mut spec: Value) {
        spec["source"] = json!({"s3": {"url": format!("s3://{}", self.here.0), "endpoint": format!("http://{S3_ADDRESS}"), "secretName": "keys"}});
        self.here.apply(&dataset("d", spec));
    }
}

impl Namespace {
    pub fn wait_for_dataset(&self, condition: &str) {
        self.kubectl(&format!("wait --for=condition={condition} --timeout=240s mds/d"));
    }

    pub fn dataset_status(&self) -> Value {
        self.get("mds/d")["status"].take()
    }

    pub fn expect_dataset_condition(&self, text: &str) {
        expect_condition(&format!("-n {} mds/d", self.0), text);
    }

    pub fn digest(&self, pod: &str) -> String {
        self.exec(pod, &format!("cd /v; {DIGEST}"))
    }

    pub fn file_system(&self, pod: &str) -> String {
        self.exec(pod, "awk '$2 == \"/v\" { print $3 }' /proc/mounts")
    }

    pub fn warm_nodes(&self) -> String {
        sh(&format!(
            "kubectl get nodes -l {}=true -o jsonpath='{{.items[*].metadata.name}}'",
            self.dataset_status()["nodeLabel"].as_str().unwrap()
        ))
    }
}
