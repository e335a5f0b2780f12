apiVersion: v2
name: millrace
description: Storage for GPU training on Kubernetes
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.30.0-0"
keywords: [storage, csi, nvme, rdma, machine-learning]
annotations:
  artifacthub.io/license: Apache-2.0
