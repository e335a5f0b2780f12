//! A volume's limits, and what `kubectl millrace` shows to each kind of user.

use std::time::{Duration, Instant};

use millrace_e2e::{
    cluster::{Namespace, claim, kubectl_millrace, pod, sh, storage_class, try_apply, try_sh},
    shell::{fails_with, must},
};
use serde_json::json;

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn a_volumes_limit_holds_across_nodes_and_the_plugin_explains_it() {
    let here = Namespace::new("limits");
    must(try_apply(
        "",
        &storage_class("limited", json!({"cluster": "fast", "maxBandwidth": "4Mi"}), "Delete", "Immediate"),
    ));
    here.apply(&claim("v", "limited", "1Gi"));
    here.apply(&pod("a", 1, "v"));
    here.start(&pod("b", 2, "v"));
    here.kubectl("wait --for=condition=Ready --timeout=240s pod/a");
    // 32 MiB take eight seconds at the limit, and four if each mount had all of it. A busy machine only adds to that.
    let began = Instant::now();
    sh(
        "for pod in a b; do kubectl -n limits exec $pod -- dd if=/dev/zero of=/v/$pod bs=256k count=64 & done; wait -n; wait -n",
    );
    assert!(began.elapsed() > Duration::from_secs(6), "{:?}", began.elapsed());

    assert!(sh("kubectl-millrace profile a -n limits --window 3600").contains("maxBandwidth"));
    assert_eq!(
        kubectl_millrace("top -n limits --interval 1")
            .as_array()
            .unwrap()
            .iter()
            .map(|row| &row["pod"])
            .collect::<Vec<_>>(),
        ["limits/a", "limits/b"]
    );
    assert!(
        sh("kubectl millrace volumes")
            .lines()
            .any(|line| line.contains("limits/v") && line.ends_with("4.0Mi"))
    );
    assert_eq!(kubectl_millrace("stripe -n limits --claim v /a")["bytes"], 16 << 20);
    let findings = sh("kubectl millrace doctor --node node-2");
    assert!(
        findings.contains("4 of 4 storage addresses answer")
            && findings.contains("the CSI plugin is registered"),
        "{findings}"
    );
    fails_with(try_sh("kubectl-millrace profile absent -n limits"), "not found");
    fails_with(try_sh("kubectl-millrace status --cluster absent"), "check --cluster");

    here.kubectl("create rolebinding edit --clusterrole=edit --user=editor");
    here.kubectl("create rolebinding view --clusterrole=view --user=viewer");
    let can = |what: &str| try_sh(&format!("kubectl auth can-i -n limits {what}")).is_ok();
    assert!(can("create datasets --as editor") && can("list datasets --as viewer"));
    assert!(
        !can("create datasets --as viewer")
            && !can("create datasets --as editor -n default")
            && !can("create storageclusters --as editor")
    );

    // An observer gets the figures, and no way to any other port or Secret.
    sh("kubectl -n millrace-system create rolebinding observer --role=millrace-observer --user=observer");
    let as_user = |user: &str, arguments: &str| {
        let config = format!("$CLUSTER_DIR/live/{user}.kubeconfig");
        try_sh(&format!(
            "kubectl config view --raw --flatten -o json | sed 's/\"user\": {{/&\"as\": \"{user}\",/' > {config}; kubectl-millrace {arguments} --kubeconfig {config}"
        ))
    };
    assert!(must(as_user("observer", "top -n limits --interval 1")).contains("limits/a"));
    // The names of a pod's folders take the right to view the pod too.
    let profile = "profile a -n limits --window 3600 -o json";
    fails_with(as_user("observer", profile), "forbidden");
    here.kubectl("create rolebinding observer --clusterrole=view --user=observer");
    assert!(must(as_user("observer", profile)).contains(r#""path": "/""#));
    fails_with(as_user("viewer", "top -n limits --interval 1"), "forbidden");
    for what in [
        "get pods --subresource=proxy",
        "get services --subresource=proxy",
        "create services --subresource=proxy",
        "get secret/millrace-fast-keys",
    ] {
        assert!(!can(&format!("{what} --as observer -n millrace-system")), "{what}");
    }
    sh("kubectl delete storageclass/limited; kubectl -n millrace-system delete rolebinding/observer");
}
