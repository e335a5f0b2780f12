# For a Prometheus with no operator, running in the cluster. It must be allowed to list and watch pods.
rule_files: [rules.yaml]
scrape_configs:
  - job_name: millrace
    scrape_interval: 30s
    # Mount a copy of the Secret millrace-metrics here. Keep this job to Millrace's namespace, since each target is sent the token.
    authorization: {credentials_file: /etc/prometheus/millrace-metrics/token}
    kubernetes_sd_configs:
      - role: pod
        namespaces: {names: [millrace-system]}
    relabel_configs:
      - action: keep
        source_labels: [__meta_kubernetes_pod_label_app_kubernetes_io_name, __meta_kubernetes_pod_container_port_name]
        regex: millrace;metrics
