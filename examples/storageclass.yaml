# Another class on the same pool: three full copies, narrow stripes, and volumes that outlive their claims.
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: fast-replicated
provisioner: csi.millrace.dev
parameters:
  cluster: fast
  protection: 1+2
  stripeCount: "2"
  stripeSize: 256Ki
reclaimPolicy: Retain
volumeBindingMode: WaitForFirstConsumer
allowVolumeExpansion: true
