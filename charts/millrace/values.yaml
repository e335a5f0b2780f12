image:
  # Where your nodes pull the image from, such as registry.example.com/millrace.
  repository: localhost/millrace
  # Empty means the chart's appVersion.
  tag: ""
  # For every Millrace pod.
  pullPolicy: IfNotPresent
  # Secrets for a private registry, as [{name: NAME}]. Imports run in their Dataset's namespace, and look for the same names there.
  pullSecrets: []

# RUST_LOG for every Millrace process.
logLevel: info

operator:
  # One leads; the others stand by.
  replicas: 2
  # The labels that its nodes must have.
  nodeSelector: {}
  # Taints that it tolerates, besides millrace.dev/not-ready.
  tolerations: []
  # Its PriorityClass.
  priorityClassName: system-cluster-critical
  # Its requests and limits.
  resources: {requests: {cpu: 50m, memory: 128Mi}}

csi:
  # The kubelet's --root-dir, such as /var/lib/k0s/kubelet or /var/snap/microk8s/common/var/lib/kubelet.
  kubeletDir: /var/lib/kubelet
  # Where the plugin and the client daemons meet. It should be on a memory file system.
  runDir: /run/millrace
  # The plugin must run on every node that mounts.
  nodeSelector: {}
  # Taints that the plugin tolerates.
  tolerations: [{operator: Exists}]
  # The plugin's PriorityClass.
  priorityClassName: system-node-critical
  # The plugin's requests and limits.
  resources: {requests: {cpu: 10m, memory: 32Mi}}

dataPlane:
  # The PriorityClass of storage, client, etcd and guard pods.
  priorityClassName: system-node-critical
  resources:
    # For storage pods. Empty requests 100m and 512Mi, with no limit.
    storage: {}
    # For client pods. Empty requests 100m and 512Mi, with no limit.
    client: {}
    # For etcd members. Empty requests 100m and 128Mi, with no limit.
    etcd: {}
    # For import Jobs. Empty requests 100m and 512Mi, with no limit.
    import: {}

rbac:
  # Lets whoever has the role edit or admin in a namespace manage its Datasets, and view read them.
  aggregate: true

monitoring:
  # Adds a PodMonitor and a PrometheusRule, which need the Prometheus Operator, and a Grafana dashboard in a ConfigMap.
  enabled: false
  # Labels by which your Prometheus selects them, such as {release: kube-prometheus-stack}.
  labels: {}
  # How often pods are scraped.
  interval: 30s
  # Where your copy of docs/runbooks.md is published. Each alert's runbook_url is this and a section.
  runbookUrl: docs/runbooks.md
  # MillraceSlowCheckpointWrites fires for a pod that writes more slowly than this, in bytes a second.
  slowWriteBytesPerSecond: 104857600
  # Labels by which Grafana's sidecar finds the dashboard.
  dashboardLabels: {grafana_dashboard: "1"}

sidecars:
  # Provision and resize with the upstream sidecars, in place of the operator's own code.
  enabled: false
  # The provisioner's image.
  provisionerImage: registry.k8s.io/sig-storage/csi-provisioner:v5.3.0
  # The resizer's image.
  resizerImage: registry.k8s.io/sig-storage/csi-resizer:v1.14.0
  # With enabled, also take VolumeSnapshots. The cluster needs their CRDs and the snapshot controller.
  snapshots: false
  # The snapshotter's image.
  snapshotterImage: registry.k8s.io/sig-storage/csi-snapshotter:v8.2.0
