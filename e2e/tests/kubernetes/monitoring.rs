//! What an engineer on call and a researcher see: alerts, the dashboard, and `kubectl millrace`.

use millrace_e2e::{
    cluster::{Checkpoints, dataset, kubectl_millrace, pod, resource, sh, try_sh, wait_for_health},
    shell::{eventually, read_file},
};
use serde_json::{Value, json};

/// With the chart's own configuration and rules, but quicker.
struct Prometheus;

impl Prometheus {
    fn start() -> Self {
        sh(
            r#"mkdir -p $CLUSTER_DIR/live/prometheus; from=$PWD/charts/millrace/monitoring; cluster=$PWD/e2e/testbed/cluster.sh; cd $CLUSTER_DIR/live/prometheus
            sed -E '/alert: Millrace(StorageNodeDown|RedundancyReduced)$/,/for:/s/for: .*/for: 4s/' $from/rules.yaml > rules.yaml
            kubectl -n millrace-system get secret/millrace-metrics -o go-template='{{.data.token | base64decode}}' > token
            sed "s/30s/2s/; s|/etc/prometheus/millrace-metrics|$PWD|; 1i global: {evaluation_interval: 2s}
                /role: pod/a\        kubeconfig_file: $CLUSTER_DIR/live/shared/admin.kubeconfig" $from/prometheus.yaml > config.yaml
            $cluster run setsid --fork bash -c 'echo $$ >$0.pid && exec env -i $(command -v prometheus) --config.file=$0/config.yaml --storage.tsdb.path=$0/data \
                --web.listen-address=127.0.0.1:9090' $PWD </dev/null &>../prometheus.log"#,
        );
        Self
    }

    /// An invalid query is an error.
    fn query(&self, query: &str) -> Result<Vec<Value>, String> {
        let ask = "cluster run curl -sS --fail-with-body --noproxy '*' http://127.0.0.1:9090/api/v1/query --data-urlencode query@-";
        let reply: Value = serde_json::from_str(&try_sh(&format!("{ask} <<'END'\n{query}\nEND"))?).unwrap();
        Ok(reply["data"]["result"].as_array().unwrap().clone())
    }

    fn has(&self, query: &str) -> bool {
        self.query(query).is_ok_and(|series| !series.is_empty())
    }
}

impl Drop for Prometheus {
    fn drop(&mut self) {
        let _ = try_sh("kill $(<$CLUSTER_DIR/live/prometheus.pid) && rm $CLUSTER_DIR/live/prometheus.pid");
    }
}

#[test]
#[ignore = "needs the test cluster: make test-kubernetes"]
fn a_dead_node_fires_its_alerts_until_it_is_back_and_every_panel_has_data() {
    let prometheus = Prometheus::start();
    let checkpoints = Checkpoints::start("alerts", 1);
    let here = &checkpoints.0;
    here.kubectl("create secret generic keys --from-literal=AWS_ACCESS_KEY_ID=millrace --from-literal=AWS_SECRET_ACCESS_KEY=millrace-test");
    let source = json!({"s3": {"url": "s3://training/corpus", "endpoint": "http://10.200.0.1:9000", "secretName": "keys"}});
    here.apply(&dataset("d", json!({"source": source, "include": ["etc/*.py"], "warm": {"nodeSelector": {"kubernetes.io/hostname": "node-2"}}})));
    here.apply(&resource(
        "SnapshotSchedule",
        "daily",
        json!({"claimName": "v", "interval": "24h", "keep": 1}),
    ));
    here.start(&pod("cold", 1, "d"));
    here.exec("cold", "cat /v/etc/*.py > /dev/null");
    assert_eq!(
        kubectl_millrace("profile cold -n alerts")["mounts"][0]["advice"][0]["topic"],
        "DatasetNotWarm"
    );
    assert!(sh("kubectl-millrace datasets").contains("alerts/d "));
    assert!(sh("kubectl-millrace datasets -n alerts").contains("alerts/d "));
    assert_eq!(kubectl_millrace("datasets -n alert"), json!([]));
    let firing = r#"ALERTS{alertstate="firing"}"#;
    eventually("all is quiet", || {
        prometheus.has(r#"millrace_pool_health{health="Healthy"} == 1"#) && !prometheus.has(firing)
    });

    sh("cluster kill-node 3");
    eventually("the alerts fire", || {
        let alerts = prometheus.query(firing).unwrap();
        let mut names: Vec<String> = alerts
            .iter()
            .map(|alert| {
                ["alertname", "storage_cluster", "drive_node"]
                    .map(|label| alert["metric"][label].as_str().unwrap_or("-"))
                    .join(" ")
            })
            .collect();
        names.sort();
        names == ["MillraceRedundancyReduced fast -", "MillraceStorageNodeDown fast node-3"]
    });
    let status = kubectl_millrace("status");
    assert!(
        status["health"] == "Degraded"
            && status["drives"][3]["node"] == "node-3"
            && status["drives"][3]["state"] == "Away",
        "{status}"
    );
    checkpoints.expect_progress();
    sh("cluster start-node 3");
    eventually("the alerts clear", || {
        prometheus.has(r#"millrace_pool_health{health="Healthy"} == 1"#) && !prometheus.has(firing)
    });

    let dashboard: Value =
        serde_json::from_str(&read_file("charts/millrace/monitoring/dashboard.json")).unwrap();
    let mut has_source = true;
    for panel in dashboard["panels"].as_array().unwrap() {
        // These nodes have no NVMe, RDMA or power meter, and whether they have had to move data is up to chance.
        let title = panel["title"].as_str().unwrap();
        if panel["type"] == "row" {
            has_source = !title.starts_with("Hardware");
        }
        let queries =
            panel["targets"].as_array().into_iter().flatten().map(|target| target["expr"].as_str().unwrap());
        let queries: Vec<String> = queries
            .map(|query| query.replace("$cluster", "fast").replace("$__rate_interval", "10m"))
            .collect();
        let may_be_empty = queries.is_empty()
            || !has_source
            || ["Rebuild and scrub", "Moves between tiers"].contains(&title);
        // One late scrape hides a target's series until the next.
        eventually(&format!("{title} has data"), || {
            let found: usize = queries.iter().map(|query| prometheus.query(query).unwrap().len()).sum();
            found > 0 || may_be_empty
        });
    }
    let own = r#"millrace_mount_request_bytes_sum{workload_namespace="alerts", workload_pod="writer", operation="write"} > 5e6"#;
    eventually("the writer has series of its own", || prometheus.has(own));
    here.kubectl("delete pod/writer");
    eventually("its series end with it", || !prometheus.has(own));
    wait_for_health();
}
