image:
  # Build it with `make image`, and push it where your nodes can pull it.
  repository: localhost/millrace
  # Empty means the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent

# RUST_LOG for every Millrace process.
logLevel: info

operator:
  # One leads; the others stand by.
  replicas: 2
  nodeSelector: {}
  tolerations: []
  resources:
    requests: {cpu: 50m, memory: 128Mi}

csi:
  # The kubelet's --root-dir.
  kubeletDir: /var/lib/kubelet
  # Where the plugin and the client daemons meet. It should be on a memory file system.
  runDir: /run/millrace
  # The plugin must run on every node that mounts.
  nodeSelector: {}
  tolerations:
    - operator: Exists
  resources:
    requests: {cpu: 10m, memory: 32Mi}

# Provision and resize with the upstream sidecars, in place of the operator's own code.
sidecars:
  enabled: false
  provisionerImage: registry.k8s.io/sig-storage/csi-provisioner:v5.3.0
  resizerImage: registry.k8s.io/sig-storage/csi-resizer:v1.14.0
