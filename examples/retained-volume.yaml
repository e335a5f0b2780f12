# Claims a volume that the pool already holds: a retained one, or any after a reinstallation.
apiVersion: v1
kind: PersistentVolume
metadata:
  name: old-checkpoints
spec:
  accessModes: [ReadWriteMany]
  capacity: {storage: 1Gi}
  claimRef: {namespace: default, name: old-checkpoints}
  csi:
    driver: csi.millrace.dev
    # CLUSTER/VOLUME, as in the earlier PersistentVolume.
    volumeHandle: fast/pvc-00000000-0000-0000-0000-000000000000
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: old-checkpoints
spec:
  storageClassName: ""
  volumeName: old-checkpoints
  accessModes: [ReadWriteMany]
  resources:
    requests:
      storage: 1Gi
