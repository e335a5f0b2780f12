//! What each crate may link, directly or through others.

use std::{collections::BTreeSet, process::Command};

use crate::source::{assert_none, repository};

const ENGINES: &[&str] = &["millrace-engine", "millrace-metadata", "etcd-client", "tokio-postgres", "redb"];
const FUSE: &[&str] = &["millrace-fuse"];
const DATA_PATH: &[&str] = &["millrace-client", "rdma-mummy-sys"];
const DRIVES: &[&str] = &["millrace-target", "io-uring"];
const KUBERNETES: &[&str] = &["kube", "k8s-openapi", "millrace-crds", "csi-proto"];
const NETWORK: &[&str] = &["millrace-transport", "rustls", "reqwest"];

/// Each crate, and the sets of packages that it must not link.
const FORBIDDEN: &[(&str, &[&[&str]])] = &[
    ("millrace-protocol", &[ENGINES, FUSE, DATA_PATH, DRIVES, KUBERNETES, NETWORK]),
    ("millrace-admin", &[ENGINES, FUSE, DATA_PATH, DRIVES, KUBERNETES]),
    ("millrace-operator", &[ENGINES, FUSE, DATA_PATH, DRIVES]),
    ("millrace-csi", &[ENGINES, FUSE, DATA_PATH, DRIVES]),
    ("millrace-client", &[ENGINES, FUSE, DRIVES, KUBERNETES]),
    ("millrace-client-node", &[ENGINES, DRIVES, KUBERNETES]),
    ("millrace-offsite", &[ENGINES, FUSE, DRIVES, KUBERNETES]),
    ("millrace-metadata", &[FUSE, DATA_PATH, DRIVES, KUBERNETES]),
    ("millrace-storage-node", &[FUSE, KUBERNETES]),
];

/// The packages that a build of this one alone would link.
fn linked_by(package: &str) -> BTreeSet<String> {
    let output = Command::new(env!("CARGO"))
        .args(["tree", "--locked", "--offline", "--edges=normal", "--prefix=none", "--package", package])
        .current_dir(repository())
        .output()
        .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let tree = String::from_utf8(output.stdout).unwrap();
    tree.lines().filter_map(|line| line.split(' ').next()).map(String::from).collect()
}

#[test]
fn no_crate_links_what_it_must_do_without() {
    let in_binary = linked_by("millrace");
    let mut findings = Vec::new();
    for (package, sets) in FORBIDDEN {
        let linked = linked_by(package);
        for forbidden in sets.concat() {
            assert!(in_binary.contains(forbidden), "nothing links {forbidden} any more: correct this list");
            if linked.contains(forbidden) {
                findings
                    .push(format!("{package} links {forbidden}: see cargo tree -p {package} -i {forbidden}"));
            }
        }
    }
    assert_none(&findings);
}
